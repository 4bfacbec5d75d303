"""The face index: an SQLite cache of each file's analyzed faces, keyed by content digest.

The faces of one file are stored in a binary format: a CRC-32, then a record for each face.
"""

import math
import os
import struct
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from facecli.database import Database, DatabaseFormat
from facecli.embedding.base import Covariate, Embedding
from facecli.embedding.quality import Quality
from facecli.embedding.records import AnalyzedFace, TrackInterval
from facecli.embedding.spec import ModelSpec
from facecli.errors import IndexFileError
from facecli.media.foreign_directories import check_output_path
from facecli.media.volumes import DeletionDetector, DirectoryState, read_directory_states
from facecli.types import Box

# Increment it when detection or tracking would give different faces for the same file.
DETECTION_REVISION = 3
SAVE_INTERVAL_SECONDS = 2.0  # bounds the work that is lost when the process is killed
MAX_READ_AHEAD_ROW_COUNT = 256  # bounds the rows in memory; more saves no measurable time

_VERSION_1_TABLES = (
    "CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, "
    "digest BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE contents (digest BLOB NOT NULL, models TEXT NOT NULL, "
    "faces BLOB NOT NULL, PRIMARY KEY (digest, models))",
)
_DIRECTORIES_TABLE = (
    "CREATE TABLE directories (path BLOB PRIMARY KEY, inode TEXT NOT NULL, "
    "is_mount_point INTEGER NOT NULL) WITHOUT ROWID"
)
_DATES_TABLE = (
    "CREATE TABLE dates (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, "
    "taken TEXT NOT NULL) WITHOUT ROWID"
)
_VERSION_2_TABLES = (_DIRECTORIES_TABLE, _DATES_TABLE)

# The box; confidence, width and sharpness; start, end and time in seconds, or NaN for an image; the
# dimension count and the embedding count. The landmarks follow, and then the embeddings.
_FACE_STRUCT = struct.Struct("<4i3d3dHB")
_LANDMARK_DTYPE = np.dtype("<f4")
_EMBEDDING_STRUCT = struct.Struct("<2dB")  # distance scale, kin offset and covariate index
_COVARIATES: tuple[Covariate | None, ...] = (None, "young", "covered", "blurred", "small", "light")
_VECTOR_DTYPE = np.dtype("<f2")


def _migrate_from_version_1(database: Database) -> None:
    for statement in _VERSION_2_TABLES:
        database.execute_query(statement)


INDEX_FORMAT = DatabaseFormat(
    noun="index",
    application_id=int.from_bytes(b"fidx"),
    schemas={1: _VERSION_1_TABLES, 2: (*_VERSION_1_TABLES, *_VERSION_2_TABLES)},
    migrations={1: _migrate_from_version_1},
    error_class=IndexFileError,
    recovery_hint="delete it, and the next run rebuilds it",
)
AnalyzedFaces = tuple[AnalyzedFace, ...]


def get_stat_signature(status: os.stat_result) -> str:
    """Return a value that changes with the file. A program can reset mtime, but not ctime."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_outdated(stored_key: str, current_key: str) -> bool:
    """Compare two keys of the form "DETECTOR DETECTION_REVISION ENCODER ENCODER_REVISION".

    The entries of another detector or encoder stay valid, because another gallery may use them.
    """
    stored, current = stored_key.split(" "), current_key.split(" ")
    is_same_encoder = stored[2:-1] == current[2:-1]
    return stored[1] != current[1] or (is_same_encoder and stored[-1] != current[-1])


class _ReadAheadQuery:
    """Looks up rows by path, with one statement for many paths if they arrive in sorted order.

    The rows may be older than the table. That is safe, because each holds its stat signature.

    Args:
        database: The index.
        select: A query for the rows from the path ?1 on, sorted by path, with the limit ?2. The
            first two columns are the path and the stat signature.
        values: The parameters of `select` from ?3 on.
    """

    def __init__(self, database: Database, select: str, *values: object) -> None:
        self._database, self._select, self._values = database, select, values
        self._rows_by_path: dict[bytes, Any] = {}
        self._first_path = self._last_path = b""
        self._row_limit, self._hit_count = 1, 0

    def find_row(self, path: str, stat_signature: str) -> Any:
        """Return the row of `path`, or None if there is none with `stat_signature`."""
        key = os.fsencode(path)
        if self._first_path <= key <= self._last_path:
            self._hit_count += 1
        else:
            self._load_rows(key)
        row = self._rows_by_path.get(key)
        return row if row and row[1] == stat_signature else None

    def _load_rows(self, first_path: bytes) -> None:
        # The limit follows the recent hits, so paths in random order cost four rows each.
        row_limit = max(4 * self._hit_count + 4, self._row_limit // 2)
        self._row_limit, self._hit_count = min(row_limit, MAX_READ_AHEAD_ROW_COUNT), 0
        rows = self._database.execute_query(
            self._select, first_path, self._row_limit, *self._values
        )
        self._rows_by_path = {row[0]: row for row in rows}
        self._first_path, self._last_path = first_path, rows[-1][0] if rows else first_path


class FaceIndex:
    """An open index. Any thread may call `find_by_digest`, but only one may call other methods.

    All paths of indexed files are absolute. Leaving the context saves the pending additions.

    Args:
        path: The index file, which is created if it does not exist.
        spec: The models whose entries are read and written.

    Raises:
        IndexFileError: The file is damaged, inaccessible or not an index.
    """

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        check_output_path(path)
        self._database = Database(INDEX_FORMAT, path, create=True)
        self._models_key = (
            f"{spec.detector} {DETECTION_REVISION} {spec.encoder[:16]} {spec.revision}"
        )
        self._file_query = _ReadAheadQuery(
            self._database,
            "SELECT path, stamp, files.digest, faces FROM files LEFT JOIN contents "
            "ON contents.digest = files.digest AND models = ?3 "
            "WHERE path >= ?1 ORDER BY path LIMIT ?2",
            self._models_key,
        )
        self._date_query = _ReadAheadQuery(
            self._database,
            "SELECT path, stamp, taken FROM dates WHERE path >= ?1 ORDER BY path LIMIT ?2",
        )
        self._is_writable = self._database.is_writable
        self._pending_files: list[tuple[bytes, str, bytes]] = []
        self._pending_contents: dict[bytes, bytes] = {}
        self._pending_dates: list[tuple[bytes, str, str]] = []
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.save_pending()
        finally:
            self._database.close()

    def find_by_stat_signature(
        self, path: str, stat_signature: str
    ) -> tuple[bytes, AnalyzedFaces] | None:
        """Return the content digest and the faces of a file whose stat signature is unchanged."""
        row = self._file_query.find_row(path, stat_signature)
        return (row[2], self._decode_faces(row[3])) if row and row[3] is not None else None

    def find_by_digest(self, digest: bytes) -> AnalyzedFaces | None:
        """Return the faces of the content with the SHA-256 `digest`, or None if it is new."""
        select = "SELECT faces FROM contents WHERE digest = ? AND models = ?"
        rows = self._database.execute_query(select, digest, self._models_key)
        return self._decode_faces(rows[0][0]) if rows else None

    def find_capture_date(self, path: str, stat_signature: str) -> str | None:
        """Return the date stored for an unchanged file, "" if it is undated, or None if unknown."""
        row = self._date_query.find_row(path, stat_signature)
        return row[2] if row else None

    def add_capture_date(self, path: str, stat_signature: str, capture_date: str) -> None:
        """Queue the date of a media file or a sidecar, unless the index is read-only."""
        if self._is_writable:
            self._pending_dates.append((os.fsencode(path), stat_signature, capture_date))
            self._save_if_due()

    def add_file(
        self, path: str, stat_signature: str, digest: bytes, faces: Sequence[AnalyzedFace]
    ) -> None:
        """Queue a file's entry, and save the queue at most every `SAVE_INTERVAL_SECONDS`."""
        self._pending_files.append((os.fsencode(path), stat_signature, digest))
        self._pending_contents[digest] = encode_faces(faces)
        self._save_if_due()

    def save_pending(self) -> None:
        """Write the queued entries in one transaction."""
        database = self._database
        files, contents, dates = self._pending_files, self._pending_contents, self._pending_dates
        self._pending_files, self._pending_contents, self._pending_dates = [], {}, []
        if files or dates:
            with database.begin_transaction(write=True):
                for file_row in files:
                    insert = "INSERT OR REPLACE INTO files VALUES (?, ?, ?)"
                    database.execute_query(insert, *file_row)
                for date_row in dates:
                    insert = "INSERT OR REPLACE INTO dates VALUES (?, ?, ?)"
                    database.execute_query(insert, *date_row)
                for digest, faces in contents.items():
                    self._replace_contents(digest, faces)
        self._saved_at = time.monotonic()

    def remove_deleted_files(self, roots: Iterable[str], seen_paths: set[str]) -> None:
        """Erase the faces of deleted or changed files, but not of those on an unmounted volume.

        Args:
            roots: The absolute paths of the directories that a complete run searched.
            seen_paths: The absolute paths of the files that it found.
        """
        self.save_pending()
        if not self._is_writable:
            return
        select = (
            "SELECT path FROM files WHERE path BETWEEN ?1 AND ?2 "
            "UNION SELECT path FROM dates WHERE path BETWEEN ?1 AND ?2"
        )
        unseen_paths = [
            path
            for prefix in {os.fsencode(root.rstrip(os.sep) + os.sep) for root in roots}
            for (path,) in self._database.execute_query(select, prefix, prefix + b"\xff\xff")
            if os.fsdecode(path) not in seen_paths
        ]
        prefixes = {path[: path.rfind(os.sep) + 1] for path in seen_paths}
        self._save_directory_states({os.path.split(prefix)[0] for prefix in prefixes})
        detector = DeletionDetector(self._load_directory_states() if unseen_paths else {})
        deleted_paths = [path for path in unseen_paths if detector.is_deleted(os.fsdecode(path))]
        if deleted_paths or self._database.has_written:
            with self._database.begin_transaction(write=True):
                for path in deleted_paths:
                    self._database.execute_query("DELETE FROM files WHERE path = ?", path)
                    self._database.execute_query("DELETE FROM dates WHERE path = ?", path)
                self._database.execute_query(
                    "DELETE FROM contents WHERE digest NOT IN (SELECT digest FROM files)"
                )

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_INTERVAL_SECONDS:
            self.save_pending()

    def _replace_contents(self, digest: bytes, faces: bytes) -> None:
        """Store the faces of `digest`, and delete its entries from earlier revisions."""
        database = self._database
        select = "SELECT models FROM contents WHERE digest = ?"
        for (models_key,) in database.execute_query(select, digest):
            if _is_outdated(models_key, self._models_key):
                delete = "DELETE FROM contents WHERE digest = ? AND models = ?"
                database.execute_query(delete, digest, models_key)
        insert = "INSERT OR IGNORE INTO contents VALUES (?, ?, ?)"
        database.execute_query(insert, digest, self._models_key, faces)

    def _load_directory_states(self) -> dict[str, DirectoryState]:
        rows = self._database.execute_query("SELECT path, inode, is_mount_point FROM directories")
        return {os.fsdecode(path): DirectoryState(*state) for path, *state in rows}

    def _save_directory_states(self, directories: Iterable[str]) -> None:
        select = "SELECT inode, is_mount_point FROM directories WHERE path = ?"
        changed_rows = [
            (os.fsencode(path), *state)
            for path, state in read_directory_states(directories).items()
            if self._database.execute_query(select, os.fsencode(path)) != [state]
        ]
        if changed_rows:
            with self._database.begin_transaction(write=True):
                for row in changed_rows:
                    self._database.execute_query(
                        "INSERT OR REPLACE INTO directories VALUES (?, ?, ?)", *row
                    )

    def _decode_faces(self, content: bytes) -> AnalyzedFaces:
        try:
            return decode_faces(content)
        except ValueError as error:
            raise self._database.create_corruption_error(error) from error


def encode_faces(faces: Sequence[AnalyzedFace]) -> bytes:
    """Serialize `faces` without their crops, features and trajectories."""
    parts = []
    for face in faces:
        embeddings = [face.embedding]
        if face.best_embedding is not face.embedding:
            embeddings.append(face.best_embedding)
        interval = face.interval or TrackInterval(math.nan, math.nan, math.nan)
        measurements = face.confidence, face.quality.width, face.quality.sharpness
        times = interval.start, interval.end, interval.time
        shape = len(face.embedding.unit_vector), len(embeddings)
        parts.append(_FACE_STRUCT.pack(*face.box, *measurements, *times, *shape))
        parts.append(face.landmarks.astype(_LANDMARK_DTYPE).tobytes())
        for embedding in embeddings:
            parts.append(
                _EMBEDDING_STRUCT.pack(
                    embedding.distance_scale,
                    embedding.kin_offset,
                    _COVARIATES.index(embedding.covariate),
                )
            )
            parts.append(embedding.unit_vector.astype(_VECTOR_DTYPE).tobytes())
    content = b"".join(parts)
    return zlib.crc32(content).to_bytes(4) + content


def decode_faces(content: bytes) -> tuple[AnalyzedFace, ...]:
    """Invert `encode_faces`, or raise `ValueError` if `content` fails its checksum."""
    if not isinstance(content, bytes) or zlib.crc32(content[4:]).to_bytes(4) != content[:4]:
        raise ValueError("a face fails its checksum")
    faces, offset = [], 4
    while offset < len(content):
        *box, confidence, width, sharpness, start, end, time, dimension_count, embedding_count = (
            _FACE_STRUCT.unpack_from(content, offset)
        )
        landmarks = np.frombuffer(content, _LANDMARK_DTYPE, 10, offset + _FACE_STRUCT.size)
        offset += _FACE_STRUCT.size + landmarks.nbytes
        embeddings = []
        for _ in range(embedding_count):
            distance_scale, kin_offset, covariate = _EMBEDDING_STRUCT.unpack_from(content, offset)
            unit_vector = np.frombuffer(
                content, _VECTOR_DTYPE, dimension_count, offset + _EMBEDDING_STRUCT.size
            )
            offset += _EMBEDDING_STRUCT.size + unit_vector.nbytes
            embeddings.append(
                Embedding(unit_vector, distance_scale, kin_offset, _COVARIATES[covariate])
            )
        face = AnalyzedFace(
            box=Box(*box),
            landmarks=landmarks.reshape(5, 2),
            confidence=confidence,
            quality=Quality(width, sharpness),
            embedding=embeddings[0],
            tta_embedding=embeddings[-1],
            interval=None if math.isnan(start) else TrackInterval(start, end, time),
        )
        faces.append(face)
    return tuple(faces)
