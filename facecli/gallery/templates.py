"""The stored templates, which a search compares with a probe, and the serialization of vectors."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from facecli.arrays import FloatArray
from facecli.database import Database
from facecli.matching.scores import get_distance_scales
from facecli.matching.search import TemplateBlock

PEOPLE_PER_BLOCK = 4096  # 2 MB of SFace templates, which fits in a CPU cache
# Distance scales are about 1, so a stored vector with a norm outside this range is corrupt.
VALID_NORM_RANGE = (0.8, 4)
_SELECT_PEOPLE = "SELECT templates, name, photos, id FROM people"


class TemplateStore:
    """Queries on `people.templates`. Arrays have the shape (n_templates, `dimension_count`)."""

    def __init__(self, database: Database) -> None:
        self._database, self._query = database, database.execute_query

    def load_for_person(self, person_id: int, dimension_count: int) -> FloatArray:
        rows = self._query("SELECT templates FROM people WHERE id = ?", person_id)
        return decode_vectors(self._database, rows, dimension_count)

    def set_for_person(self, person_id: int, templates: FloatArray, image_count: int) -> None:
        update = "UPDATE people SET templates = ?, photos = ? WHERE id = ?"
        self._query(update, encode_vectors(templates), image_count, person_id)

    def get_max_person_id(self) -> int:
        [(max_id,)] = self._query("SELECT coalesce(max(id), 0) FROM people")
        return int(max_id)

    def iterate_blocks(self, dimension_count: int) -> Iterator[TemplateBlock]:
        """Yield all people's names and templates, `PEOPLE_PER_BLOCK` people at a time."""
        for rows in self._database.iterate_batches(_SELECT_PEOPLE, PEOPLE_PER_BLOCK):
            yield self._build_block(rows, dimension_count)

    def load_block(self, person_ids: range, dimension_count: int) -> TemplateBlock:
        """Return the names and templates of `person_ids`, of which at least one must exist."""
        select = f"{_SELECT_PEOPLE} WHERE id >= ? AND id < ?"
        rows = self._query(select, person_ids.start, person_ids.stop)
        return self._build_block(rows, dimension_count)

    def can_concatenate(self) -> bool:
        """Return whether `load_concatenated` works: old SQLite versions stop at a zero byte."""
        return self._query("SELECT CAST(group_concat(x'0001') AS BLOB)") == [(b"\0\1",)]

    def load_concatenated(self, person_ids: range, dimension_count: int) -> FloatArray:
        """Return only the templates of `person_ids`, without a Python object for each person."""
        rows = self._query(
            "SELECT CAST(coalesce(group_concat(templates, ''), '') AS BLOB) FROM people "
            "WHERE id >= ? AND id < ?",
            person_ids.start,
            person_ids.stop,
        )
        return decode_vectors(self._database, rows, dimension_count)

    def sample_people(self, max_count: int, dimension_count: int) -> FloatArray:
        """Return the first template of at most `max_count` people, evenly spaced by id."""
        select = f"SELECT substr(templates, 1, {4 * dimension_count}) FROM people"
        rows = self._query(f"{select} LIMIT {max_count + 1}")
        if len(rows) > max_count:
            spaced_ids = np.linspace(1, self.get_max_person_id(), max_count).astype(int).tolist()
            next_ids = "SELECT (SELECT min(id) FROM people WHERE id >= value) FROM json_each(?)"
            rows = self._query(f"{select} WHERE id IN ({next_ids})", json.dumps(spaced_ids))
        return decode_vectors(self._database, rows, dimension_count)

    def _build_block(self, rows: Sequence[Any], dimension_count: int) -> TemplateBlock:
        templates = decode_vectors(self._database, rows, dimension_count)
        blobs, names, image_counts, row_ids = zip(*rows)
        template_counts = np.fromiter(map(len, blobs), int) // (4 * dimension_count)
        return TemplateBlock(
            names=list(names),
            image_counts=np.array(image_counts),
            templates=templates,
            template_offsets=template_counts.cumsum() - template_counts,
            row_ids=np.fromiter(row_ids, int),
        )


def encode_vectors(vectors: FloatArray) -> bytes:
    return vectors.astype("<f4").tobytes()


def decode_vectors(database: Database, rows: Sequence[Any], dimension_count: int) -> FloatArray:
    """Decode the first column of `rows`, giving the shape (n_vectors, `dimension_count`).

    Raises:
        GalleryError: If a vector's size or norm shows that `database` is corrupt.
    """
    try:
        content = b"".join([row[0] for row in rows])
        vectors = np.frombuffer(content, "<f4").reshape(-1, dimension_count)
    except (TypeError, ValueError) as error:
        raise database.create_corruption_error("an embedding has the wrong size") from error
    with np.errstate(all="ignore"):
        norms = get_distance_scales(vectors)
    min_norm, max_norm = VALID_NORM_RANGE
    if not ((norms > min_norm) & (norms < max_norm)).all():
        raise database.create_corruption_error("an embedding is not valid")
    return vectors
