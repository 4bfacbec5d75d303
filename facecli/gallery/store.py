"""The SQL queries on a gallery's people, images and settings."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
lazy import difflib
lazy import secrets

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.database import Database, DatabaseNotFoundError
from facecli.errors import EmptyGalleryError, FacecliError
from facecli.gallery.identity import GalleryIdentity
from facecli.gallery.rejections import RejectionStore
from facecli.gallery.schema import GALLERY_FORMAT, read_settings, write_settings
from facecli.gallery.settings import GallerySettings
from facecli.gallery.templates import TemplateStore, decode_vectors, encode_vectors
from facecli.hints import Argument, format_command
from facecli.names import compute_name_key, normalize_name
from facecli.types import EnrolledPerson

# Bounds the names that are compared with a misspelled one.
MAX_SUGGESTION_CANDIDATE_COUNT = 20_000
_VACUUM_MARKER = b""  # in removed_photos.digest; no file has this digest
_SELECT_IMAGES = (
    "SELECT photos.id, person, name, digest, path FROM photos JOIN people ON people.id = person"
)


class Person(NamedTuple):
    id: int
    name: str


class ImageRecord(NamedTuple):
    id: int
    person: Person
    digest: bytes
    path: str


@dataclass(frozen=True)
class StoredFace:
    """The stored data of one enrolled image."""

    digest: bytes  # the SHA-256 of the image file
    path: str
    quality_scale: float  # stored because it depends on the face's size, which the crop loses
    vector: FloatArray  # the scaled embedding, of shape (n_dimensions,)
    crop: bytes  # the aligned face, as JPEG


class Gallery:
    """An open gallery. A method that writes must be called inside `begin_write`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute_query = database.execute_query
        self.path = database.path
        self.rejections = RejectionStore(database)
        self.templates = TemplateStore(database)
        self._has_id_range = False

    @classmethod
    def open(
        cls,
        path: Path | None,
        *,
        create: bool = False,
        read_only: bool = False,
        on_wait: Callable[[str], None] | None = None,
    ) -> Gallery:
        """Open the gallery at `path`. The arguments are those of `Database`.

        Raises:
            EmptyGalleryError: If there is none and `create` is false.
            GalleryError: If the file is not a usable gallery.
        """
        try:
            return cls(
                Database(GALLERY_FORMAT, path, create=create, read_only=read_only, on_wait=on_wait)
            )
        except DatabaseNotFoundError as error:
            raise EmptyGalleryError(
                f"There is no gallery at {path}: create one with {format_command('enroll')}, "
                f"or pass another path as {Argument('gallery')}."
            ) from error

    @property
    def label(self) -> str:
        return str(self.path or "this gallery")

    @property
    def is_writable(self) -> bool:
        return self._database.is_writable

    @property
    def is_file_backed(self) -> bool:
        return self._database.is_file_backed

    def get_change_token(self) -> object:
        return self._database.get_change_token()

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin_read(self) -> AbstractContextManager[None]:
        return self._database.begin_transaction(write=False)

    def begin_write(self) -> AbstractContextManager[None]:
        return self._database.begin_transaction(write=True)

    def copy_to_memory(self) -> Gallery:
        return Gallery(self._database.copy_to_memory())

    def vacuum(self) -> None:
        """Rewrite the file, since secure_delete misses copies that page rebalancing leaves."""
        self._database.vacuum()
        if self._execute_query("SELECT 1 FROM removed_photos WHERE digest = ?", _VACUUM_MARKER):
            self._execute_query("DELETE FROM removed_photos WHERE digest = ?", _VACUUM_MARKER)

    def mark_vacuum_pending(self, name: str) -> None:
        """Record, in the transaction of a removal, that `vacuum` has yet to succeed."""
        self.exclude_image(name, _VACUUM_MARKER)

    def is_vacuum_pending(self, name: str) -> bool:
        return self.is_excluded(name, _VACUUM_MARKER)

    def is_empty(self) -> bool:
        return not self._execute_query("SELECT 1 FROM people LIMIT 1")

    def load_settings(self) -> GallerySettings:
        if self.is_empty():
            raise EmptyGalleryError(
                f"Nobody is enrolled in {self.label}: add people with {format_command('enroll')}."
            )
        return read_settings(self._database)

    def save_settings(self, settings: GallerySettings) -> None:
        if self.is_empty():
            self._execute_query("DELETE FROM settings")
        else:
            write_settings(self._database, settings)

    def find_person(self, name: str) -> Person | None:
        rows = self._execute_query(
            "SELECT id, name FROM people WHERE key = ?", compute_name_key(name)
        )
        return Person(*rows[0]) if rows else None

    def get_person(self, name: str) -> Person:
        """Return the person, or raise a FacecliError that suggests a similar name."""
        if person := self.find_person(name):
            return person
        key = compute_name_key(name)
        select = "SELECT key, name FROM people ORDER BY substr(key, 1, 2) != ? LIMIT ?"
        names_by_key = dict(self._execute_query(select, key[:2], MAX_SUGGESTION_CANDIDATE_COUNT))
        similar_keys = difflib.get_close_matches(key, names_by_key, n=1, cutoff=0.7) or [
            other_key for other_key in names_by_key if key in other_key.split()
        ]
        hint = "`facecli list` shows who is."
        if similar_keys:
            hint = f"did you mean {names_by_key[similar_keys[0]]}?"
        raise FacecliError(f"{normalize_name(name)} is not enrolled in {self.label}: {hint}")

    def find_by_former_name(self, name: str) -> Person | None:
        """Return the person who had `name` before a rename or merge."""
        select = (
            "SELECT id, name FROM people WHERE id = (SELECT person FROM former_names WHERE key = ?)"
        )
        rows = self._execute_query(select, compute_name_key(name))
        return Person(*rows[0]) if rows else None

    def get_image_counts(self) -> list[EnrolledPerson]:
        """Return each person's name and image count, ordered by name key."""
        # Two JSON arrays cross from SQLite to Python twice as fast as a row for each person.
        [(names, image_counts)] = self._execute_query(
            "SELECT json_group_array(name), json_group_array(photos) "
            "FROM (SELECT name, photos FROM people ORDER BY key)"
        )
        return list(map(EnrolledPerson, json.loads(names), json.loads(image_counts)))

    def list_person_ids(self) -> list[int]:
        return [
            person_id for (person_id,) in self._execute_query("SELECT id FROM people ORDER BY key")
        ]

    def add_person(self, name: str) -> Person:
        insert = "INSERT INTO people VALUES (NULL, ?, ?, 0, x'')"
        self._execute_query(insert, compute_name_key(name), normalize_name(name))
        person = self.get_person(name)
        if not self._has_id_range:
            self._execute_query(
                "INSERT INTO person_id_ranges VALUES (?, ?)", person.id, secrets.token_hex(4)
            )
            self._has_id_range = True
        return person

    def read_identity(
        self, name_blocks: Sequence[tuple[IntArray, Sequence[str]]]
    ) -> GalleryIdentity:
        """Return the identifiers, given the `name_blocks` of a search from the same transaction."""
        gallery_ids = self._execute_query("SELECT CAST(gallery_id AS TEXT) FROM gallery_identity")
        if len(gallery_ids) != 1:
            raise self._database.create_corruption_error(f"it has {len(gallery_ids)} gallery ids")
        return GalleryIdentity(
            gallery_id=gallery_ids[0][0] if self.path else None,
            name_blocks=name_blocks,
            former_names=dict(self._execute_query("SELECT key, person FROM former_names")),
            merged_people=dict(self._execute_query("SELECT source, target FROM merged_people")),
            id_ranges=self._execute_query(
                "SELECT first_person, nonce FROM person_id_ranges ORDER BY 1"
            ),
        )

    def rename_person(self, person: Person, name: str) -> None:
        update = "UPDATE people SET key = ?, name = ? WHERE id = ?"
        self._execute_query(update, compute_name_key(name), normalize_name(name), person.id)
        self._transfer_name_history(person, Person(person.id, name))

    def merge_people(self, source: Person, target: Person) -> None:
        self._execute_query(
            "UPDATE OR IGNORE photos SET person = ? WHERE person = ?", target.id, source.id
        )
        # The remaining rows are of images that `target` already has.
        self._execute_query("DELETE FROM photos WHERE person = ?", source.id)
        self._execute_query(
            "UPDATE merged_people SET target = ? WHERE target = ?", target.id, source.id
        )
        self._execute_query("INSERT INTO merged_people VALUES (?, ?)", source.id, target.id)
        self._transfer_name_history(source, target)

    def exclude_image(self, name: str, digest: bytes) -> None:
        """Keep later enrollments from adding the removed image to its person again."""
        insert = "INSERT OR IGNORE INTO removed_photos VALUES (?, ?)"
        self._execute_query(insert, _hash_name(name), digest)

    def is_excluded(self, name: str, digest: bytes) -> bool:
        select = "SELECT 1 FROM removed_photos WHERE owner = ? AND digest = ?"
        return bool(self._execute_query(select, _hash_name(name), digest))

    def list_excluded_digests(self, name: str) -> list[bytes]:
        select = "SELECT digest FROM removed_photos WHERE owner = ? AND digest != ?"
        rows = self._execute_query(select, _hash_name(name), _VACUUM_MARKER)
        return [digest for (digest,) in rows]

    def has_excluded_images(self) -> bool:
        return bool(self._execute_query("SELECT 1 FROM removed_photos LIMIT 1"))

    def clear_excluded_images(self, name: str) -> None:
        self._execute_query("DELETE FROM removed_photos WHERE owner = ?", _hash_name(name))

    def list_images(self, person: Person) -> list[ImageRecord]:
        return self._query_records("person = ? ORDER BY path", person.id)

    def find_images_by_digest(self, digest: bytes) -> list[ImageRecord]:
        return self._query_records("digest = ?", digest)

    def add_image(self, person: Person, face: StoredFace) -> None:
        self._execute_query(
            "INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            *(person.id, face.digest, os.fsencode(face.path), face.quality_scale),
            *(encode_vectors(face.vector), face.crop),
        )

    def remove_image(self, image_id: int) -> None:
        self._execute_query("DELETE FROM photos WHERE id = ?", image_id)

    def set_path(self, image_id: int, path: str) -> None:
        self._execute_query("UPDATE photos SET path = ? WHERE id = ?", os.fsencode(path), image_id)

    def set_embedding(self, image_id: int, embedding: FloatArray) -> None:
        self._execute_query(
            "UPDATE photos SET encoding = ? WHERE id = ?", encode_vectors(embedding), image_id
        )

    def load_crop(self, image_id: int) -> tuple[bytes, float]:
        """Return the JPEG crop and its quality scale."""
        [(crop, quality_scale)] = self._execute_query(
            "SELECT crop, doubt FROM photos WHERE id = ?", image_id
        )
        return crop, quality_scale

    def list_face_ids(self) -> list[tuple[int, int]]:
        """Return (image id, person id) pairs, in an order independent of enrollment order."""
        return self._execute_query(
            "SELECT photos.id, person FROM people JOIN photos ON person = people.id "
            "ORDER BY key, digest"
        )

    def load_embedding(self, image_id: int) -> FloatArray | None:
        rows = self._execute_query("SELECT encoding FROM photos WHERE id = ?", image_id)
        return decode_vectors(self._database, rows, len(rows[0][0]) // 4)[0] if rows else None

    def load_embeddings(self, person_id: int) -> FloatArray:
        """Return the person's scaled embeddings, of shape (n_images, n_dimensions)."""
        rows = self._execute_query(
            "SELECT encoding FROM photos WHERE person = ? ORDER BY digest", person_id
        )
        return (
            decode_vectors(self._database, rows, len(rows[0][0]) // 4)
            if rows
            else np.zeros((0, 1), np.float32)
        )

    def remove_person(self, person_id: int) -> None:
        self._execute_query("DELETE FROM people WHERE id = ?", person_id)
        self._execute_query("DELETE FROM former_names WHERE person = ?", person_id)
        self._execute_query("DELETE FROM merged_people WHERE target = ?", person_id)

    def _transfer_name_history(self, old: Person, new: Person) -> None:
        """Move the former names, excluded images and rejections of `old` to `new`."""
        self._execute_query("UPDATE former_names SET person = ? WHERE person = ?", new.id, old.id)
        self._execute_query(
            "INSERT OR REPLACE INTO former_names VALUES (?, ?)", compute_name_key(old.name), new.id
        )
        update = "UPDATE OR REPLACE removed_photos SET owner = ? WHERE owner = ?"
        self._execute_query(update, _hash_name(new.name), _hash_name(old.name))
        self.rejections.transfer_rejections(old.name, new.name)

    def _query_records(self, condition: str, value: object) -> list[ImageRecord]:
        return [
            ImageRecord(image_id, Person(person_id, name), digest, os.fsdecode(path))
            for image_id, person_id, name, digest, path in self._execute_query(
                f"{_SELECT_IMAGES} WHERE {condition}", value
            )
        ]


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(compute_name_key(name).encode()).digest()
