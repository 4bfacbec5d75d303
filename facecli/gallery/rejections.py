"""The gallery's record of faces that the user says are not a given person."""

import os
from dataclasses import dataclass

import numpy as np

from facecli.arrays import FloatArray
from facecli.database import Database
from facecli.detection.face_identity import FaceIdentity
from facecli.names import compute_name_key
from facecli.types import Box


@dataclass(frozen=True, eq=False)
class FaceRejection:
    """One face that must not be given one name.

    Attributes:
        identity: The face's file content and position.
        path: The file's path when the face was rejected.
        embedding: The scaled embedding, of shape (n_dimensions,), or None if the file was gone.
        crop_digest: None if `reject` made it. For a crop that was deleted from a group directory,
            the crop file's SHA-256, or empty if that is unknown.
        is_active: False once a deleted crop's rejection is undone.
        id: The primary key, once it is stored.
    """

    identity: FaceIdentity
    path: str
    embedding: FloatArray | None = None
    crop_digest: bytes | None = None
    is_active: bool = True
    id: int | None = None


class RejectionStore:
    """Rejections by name key, so that they can outlast a person's last enrolled image."""

    def __init__(self, database: Database) -> None:
        self._database, self._query = database, database.execute_query

    def is_empty(self) -> bool:
        return not self._query("SELECT 1 FROM rejections LIMIT 1")

    def list_people(self) -> list[tuple[int, str]]:
        """Return the row id and name of each enrolled person who has an active rejection."""
        return self._query(
            "SELECT id, name FROM people "
            "WHERE key IN (SELECT owner FROM rejections WHERE is_active)"
        )

    def list_name_keys(self) -> list[str]:
        """Return the key of each name with an active rejection, whether or not it is enrolled."""
        rows = self._query("SELECT DISTINCT owner FROM rejections WHERE is_active")
        return [key for (key,) in rows]

    def list_rejections(self, name: str, *, include_undone: bool = False) -> list[FaceRejection]:
        rows = self._query(
            "SELECT id, digest, x, y, width, height, time, path, embedding, crop_digest, is_active "
            "FROM rejections WHERE owner = ? AND (is_active OR ?) ORDER BY path, time, x",
            compute_name_key(name),
            include_undone,
        )
        try:
            return [
                FaceRejection(
                    FaceIdentity(digest, Box(*map(int, box)), time),
                    os.fsdecode(path),
                    embedding=None if blob is None else np.frombuffer(blob, "<f4"),
                    crop_digest=crop_digest,
                    is_active=bool(is_active),
                    id=row_id,
                )
                for row_id, digest, *box, time, path, blob, crop_digest, is_active in rows
            ]
        except (TypeError, ValueError) as error:
            raise self._database.create_corruption_error("a rejection is not valid") from error

    def add_rejection(
        self, name: str, rejection: FaceRejection, crop: bytes | None, quality_scale: float
    ) -> None:
        """Store `rejection`, with the JPEG crop and quality scale that re-embedding needs."""
        identity, embedding = rejection.identity, rejection.embedding
        self._query(
            "INSERT INTO rejections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1)",
            *(compute_name_key(name), identity.digest, *map(int, identity.box), identity.time),
            *(os.fsencode(rejection.path), float(quality_scale)),
            None if embedding is None else embedding.astype("<f4").tobytes(),
            *(crop, rejection.crop_digest),
        )

    def undo_rejection(self, rejection: FaceRejection) -> None:
        """Erase it, but keep a deleted crop's identity so that `enroll` does not redo it."""
        self._query("DELETE FROM rejections WHERE id = ? AND crop_digest IS NULL", rejection.id)
        self._query(
            "UPDATE rejections SET is_active = 0, embedding = NULL, crop = NULL WHERE id = ?",
            rejection.id,
        )

    def delete_for_crop(self, name: str, crop_digest: bytes) -> None:
        delete = "DELETE FROM rejections WHERE owner = ? AND crop_digest = ?"
        self._query(delete, compute_name_key(name), crop_digest)

    def delete_for_name(self, name: str) -> None:
        self._query("DELETE FROM rejections WHERE owner = ?", compute_name_key(name))

    def transfer_rejections(self, old_name: str, new_name: str) -> None:
        update = "UPDATE rejections SET owner = ? WHERE owner = ?"
        self._query(update, compute_name_key(new_name), compute_name_key(old_name))

    def list_crop_ids(self) -> list[int]:
        """Return the ids of the rejections that have a crop."""
        rows = self._query("SELECT id FROM rejections WHERE crop IS NOT NULL")
        return [rejection_id for (rejection_id,) in rows]

    def get_crop(self, rejection_id: int) -> tuple[bytes, float]:
        """Return the JPEG crop and its quality scale."""
        select = "SELECT crop, quality_scale FROM rejections WHERE id = ?"
        [(crop, quality_scale)] = self._query(select, rejection_id)
        return crop, quality_scale

    def set_embedding(self, rejection_id: int, embedding: FloatArray) -> None:
        update = "UPDATE rejections SET embedding = ? WHERE id = ?"
        self._query(update, embedding.astype("<f4").tobytes(), rejection_id)
