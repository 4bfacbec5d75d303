"""An exact search that reads the templates from the gallery file instead of holding them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from facecli.arrays import FloatArray
from facecli.database import MAX_INTEGRITY_CHECK_BYTES
from facecli.errors import GalleryError
from facecli.gallery.settings import GallerySettings
from facecli.gallery.store import Gallery
from facecli.matching.scores import compute_score_matrix
from facecli.matching.search import Neighbor, TemplateBlock, TemplateSearch
from facecli.parallel import map_ordered
from facecli.pipeline.session import Session

# Below these, loading every template takes at most a tenth of a second. A smaller file would also
# repeat its integrity check for each connection.
MIN_STREAMED_PERSON_COUNT = 20_000
MIN_STREAMED_FILE_BYTES = MAX_INTEGRITY_CHECK_BYTES
PEOPLE_PER_CHUNK = 512  # 256 KB of SFace templates, so that SQLite's copies stay in a CPU cache


class StreamingSearch(TemplateSearch):
    """A `TemplateSearch` for a single probe in a large gallery, in constant memory.

    Each call reads the file as it is at that moment, and raises a GalleryError if the templates are
    no longer in the space of `settings`.
    """

    def __init__(self, path: Path, settings: GallerySettings, session: Session) -> None:
        super().__init__([])
        self._path, self._settings, self._session = path, settings, session

    @staticmethod
    def is_suitable(gallery: Gallery, settings: GallerySettings) -> bool:
        """Return whether streaming is both possible and faster than loading `gallery`."""
        return (
            gallery.is_file_backed
            and settings.matcher is not None
            and not settings.is_stale
            and not settings.spec.encoder_class.is_pixel_based  # every enrollment refits those
            and gallery.templates.get_max_person_id() >= MIN_STREAMED_PERSON_COUNT
            and gallery.templates.can_concatenate()
        )

    def score_claim(self, name: str, vector: FloatArray) -> Neighbor | None:
        """Score `vector` against one person, reading only that person's row."""
        with self._read_gallery() as gallery:
            person = gallery.find_person(name)
            if person is None:
                return None
            person_ids = range(person.id, person.id + 1)
            block = gallery.templates.load_block(person_ids, self._settings.dimension_count)
        return TemplateSearch([block]).score_claim(name, vector)

    def find_nearest(self, vectors: FloatArray, count: int) -> list[list[Neighbor]]:
        """Scan all templates, with the person ids divided among the worker threads."""
        with self._read_gallery() as gallery:
            max_id = gallery.templates.get_max_person_id()
        chunks = [
            range(start, start + PEOPLE_PER_CHUNK)
            for start in range(0, max_id + 1, PEOPLE_PER_CHUNK)
        ]
        job_count = self._session.job_count
        partitions = [chunks[index::job_count] for index in range(min(job_count, len(chunks)))]
        scan = partial(self._find_best_blocks, vectors=vectors, count=count)
        blocks = [block for best in map_ordered(scan, partitions, job_count) for block in best]
        return TemplateSearch(blocks).find_nearest(vectors, count)

    def _find_best_blocks(
        self, chunks: list[range], *, vectors: FloatArray, count: int
    ) -> list[TemplateBlock]:
        """Load each vector's `count` best-scoring chunks, which contain its nearest people."""
        dimension_count = self._settings.dimension_count
        scored_chunks, best_scores = [], []
        with self._read_gallery() as gallery:
            for chunk in chunks:
                templates = gallery.templates.load_concatenated(chunk, dimension_count)
                if len(templates):
                    scored_chunks.append(chunk)
                    best_scores.append(compute_score_matrix(vectors, templates).max(axis=1))
            best_indices = np.unique(np.argsort(best_scores, axis=0)[-count:])
            return [
                gallery.templates.load_block(scored_chunks[index], dimension_count)
                for index in best_indices
            ]

    @contextmanager
    def _read_gallery(self) -> Iterator[Gallery]:
        """Begin a read transaction on a new connection, so that threads read in parallel."""
        on_wait = self._session.observer.note
        with Gallery.open(self._path, on_wait=on_wait) as gallery, gallery.begin_read():
            if not _has_same_space(gallery.load_settings(), self._settings):
                raise GalleryError(f"Another process trained {gallery.label}: run this again.")
            yield gallery


def is_large_file(path: Path) -> bool:
    """Return whether the gallery at `path` is large enough to be worth streaming."""
    with suppress(OSError):
        return path.stat().st_size > MIN_STREAMED_FILE_BYTES
    return False


def _has_same_space(first: GallerySettings, second: GallerySettings) -> bool:
    first_matrix, second_matrix = first.projection.matrix, second.projection.matrix
    if first_matrix is None or second_matrix is None:
        return first.spec == second.spec and first_matrix is second_matrix
    return first.spec == second.spec and np.array_equal(first_matrix, second_matrix)
