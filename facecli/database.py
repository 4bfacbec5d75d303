"""SQLite access for galleries and indexes: file validation, migration and transactions."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from facecli.errors import FacecliError
from facecli.hints import Argument

# Larger files skip `PRAGMA quick_check`, which reads every page. Rows are validated on use.
MAX_INTEGRITY_CHECK_BYTES = 64 << 20
_SQLITE_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID_OFFSET = 68  # in the file header
LOCK_TIMEOUT_SECONDS = 1800
# SQLite's busy handler cannot be interrupted, so this bounds the response time to Ctrl-C.
_BUSY_TIMEOUT_SECONDS = 0.2
_RETRIES_BEFORE_NOTICE = 5  # an ordinary commit by another process finishes sooner


@dataclass(frozen=True)
class DatabaseFormat:
    """The schemas and migrations of one file type.

    Attributes:
        noun: The file type in messages, and the name of the argument that gives its path.
        application_id: The value of `PRAGMA application_id`.
        schemas: The exact CREATE statements of every released format version.
        migrations: For each old version, the function that converts it to the next.
        error_class: The exception type for every failure.
        recovery_hint: The next step for a user whose file is corrupt.
        initialize: Inserts the initial rows of a new file.
    """

    noun: str
    application_id: int
    schemas: Mapping[int, Sequence[str]]
    migrations: Mapping[int, Callable[[Database], None]]
    error_class: type[FacecliError]
    recovery_hint: str
    initialize: Callable[[Database], None] | None = None

    @property
    def version(self) -> int:
        return max(self.schemas)

    def has_signature(self, path: Path) -> bool:
        """Return whether `path` is a readable regular file with this format's SQLite header."""
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    header = file.read(_APPLICATION_ID_OFFSET + 4)
                application_id = int.from_bytes(header[_APPLICATION_ID_OFFSET:])
                return header.startswith(_SQLITE_MAGIC) and application_id == self.application_id
        return False


class DatabaseNotFoundError(Exception):
    """The file does not exist, or has no tables yet."""


class Database:
    """A thread-safe connection that raises SQLite errors as the format's `error_class`."""

    def __init__(
        self,
        database_format: DatabaseFormat,
        path: Path | None,
        *,
        create: bool = False,
        read_only: bool = False,
        on_wait: Callable[[str], None] | None = None,
    ) -> None:
        """Open and validate the file, and migrate it to the current format version.

        An old file that is not writable is migrated in a read-only in-memory copy.

        Args:
            database_format: The expected file type.
            path: The file, or None for an in-memory database.
            create: Create the file and its schema if they are missing.
            read_only: Never write to the file, not even to migrate or recover it.
            on_wait: Receives a message when a statement has waited a second for another process.

        Raises:
            DatabaseNotFoundError: If there is no database at `path` and `create` is false.
            FacecliError: If the file is of another type, corrupt, too new or inaccessible.
        """
        self.path, self._format, self._on_wait = path, database_format, on_wait
        self._lock = threading.RLock()
        self._is_copy = False
        self._is_read_only = read_only
        if path is not None:
            self._validate_file(path, create)
        with self._translate_errors():
            self._connection = _open_connection(path, "mode=ro" if read_only else "mode=rw")
        try:
            self._initialize_connection(create)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @property
    def is_writable(self) -> bool:
        if self._is_read_only:
            return False
        if self.path is None:
            return True
        has_access = os.access(self.path, os.W_OK) and os.access(
            self.path.resolve().parent, os.W_OK
        )
        # `os.access` always succeeds for root, so the mode bits are checked too.
        return has_access and bool(self.path.stat().st_mode & 0o222)

    @property
    def is_file_backed(self) -> bool:
        """Whether queries read the file, rather than memory or a migrated in-memory copy."""
        return self.path is not None and not self._is_copy

    @property
    def has_written(self) -> bool:
        return self._connection.total_changes > 0

    def get_change_token(self) -> object:
        """Return a value that changes with every commit, by this connection or another."""
        with self._lock:
            return self.execute_query("PRAGMA data_version"), self._connection.total_changes

    def execute_query(self, sql: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._execute_with_retry(sql, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._translate_error(error) from error

    def iterate_batches(self, sql: str, batch_size: int) -> Iterator[list[Any]]:
        with self._lock, self._translate_errors():
            cursor = self._execute_with_retry(sql, ())
            while rows := cursor.fetchmany(batch_size):
                yield rows

    @contextmanager
    def begin_transaction(self, *, write: bool) -> Iterator[None]:
        """Run the block in one transaction, or in the enclosing one. An exception rolls it back."""
        with self._lock:
            if write and self._is_copy:
                raise self._create_access_error("it is read-only")
            if self._connection.in_transaction:
                yield
                return
            self.execute_query("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                self.execute_query("COMMIT")
            except BaseException:
                self._connection.rollback()
                raise

    def vacuum(self) -> None:
        # With cache_spill off, VACUUM would hold the whole file in memory.
        for statement in ("PRAGMA cache_spill=ON", "VACUUM", "PRAGMA cache_spill=OFF"):
            self.execute_query(statement)

    def copy_to_memory(self) -> Database:
        copy = Database(self._format, None, create=True)
        self._copy_to(copy._connection)
        return copy

    def create_corruption_error(self, cause: object) -> FacecliError:
        return self._format.error_class(
            f"The {self._format.noun} {self.path} is damaged ({cause}) and was left untouched: "
            f"{self._format.recovery_hint}."
        )

    def _initialize_connection(self, create: bool) -> None:
        # A rollback journal leaves one file at rest, and unlike WAL it works in a read-only
        # directory. With cache_spill off, a writer blocks readers only while it commits.
        for pragma in ("trusted_schema=OFF", "secure_delete=ON", "cache_spill=OFF"):
            self.execute_query(f"PRAGMA {pragma}")
        if create and not self.execute_query("SELECT 1 FROM sqlite_master"):
            self._create_schema()
        with self.begin_transaction(write=False):
            version = self._validate_schema()
        if version == self._format.version:
            return
        is_copy = not self.is_writable
        if is_copy:
            with closing(self._connection):
                self._copy_to(copy := _open_connection(None, ""))
            self._connection = copy
        with self.begin_transaction(write=True):
            # Another process may have migrated it meanwhile.
            [(version,)] = self.execute_query("PRAGMA user_version")
            for old_version in range(version, self._format.version):
                self._format.migrations[old_version](self)
                self.execute_query(f"PRAGMA user_version={old_version + 1}")
        self._is_copy = is_copy

    def _copy_to(self, target: sqlite3.Connection) -> None:
        with self.begin_transaction(write=False), self._translate_errors():
            self.execute_query("SELECT 1 FROM sqlite_master")
            self._connection.backup(target)

    def _execute_with_retry(self, sql: str, values: Sequence[object]) -> sqlite3.Cursor:
        """Retry while another process holds the lock, for up to `LOCK_TIMEOUT_SECONDS`."""
        for retry_count in range(round(LOCK_TIMEOUT_SECONDS / _BUSY_TIMEOUT_SECONDS)):
            try:
                return self._connection.execute(sql, values)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            if self._on_wait and retry_count == _RETRIES_BEFORE_NOTICE:
                self._on_wait(
                    f"Waiting for another process that is using the {self._format.noun} "
                    f"{self.path}, for up to {LOCK_TIMEOUT_SECONDS // 60} minutes."
                )
        return self._connection.execute(sql, values)

    def _validate_file(self, path: Path, create: bool) -> None:
        """Refuse a file of another type before SQLite can recover or checkpoint it."""
        try:
            if create and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            size = path.stat().st_size
            if create and size == 0 and path.is_file():
                with suppress(OSError):  # exFAT and SMB have no permission bits to set
                    path.chmod(0o600)
                return
        except OSError as error:
            if create or not isinstance(error, FileNotFoundError):
                raise self._create_access_error(error.strerror) from error
            raise DatabaseNotFoundError from error
        try:
            with closing(_open_connection(path, "immutable=1")) as connection:
                # Without this pragma, SQLite refuses to read the header of a truncated file.
                connection.execute("PRAGMA writable_schema=ON")
                [application_id] = connection.execute("PRAGMA application_id").fetchone()
        except sqlite3.Error as error:
            if not os.access(path, os.R_OK):
                raise self._create_access_error("permission denied") from error
            application_id = None
        if application_id != self._format.application_id and (size or not path.is_file()):
            noun = self._format.noun
            raise self._format.error_class(
                f"{path} is not a facecli {noun}, or is damaged, and was left untouched: "
                f"pass another file{'' if self._is_read_only else f' as {Argument(noun)}'}."
            )

    def _create_schema(self) -> None:
        with self.begin_transaction(write=True):
            # Another process may have created the schema before the lock was acquired.
            if not self.execute_query("SELECT 1 FROM sqlite_master"):
                self.execute_query(f"PRAGMA application_id={self._format.application_id}")
                self.execute_query(f"PRAGMA user_version={self._format.version}")
                for statement in self._format.schemas[self._format.version]:
                    self.execute_query(statement)
                if self._format.initialize:
                    self._format.initialize(self)

    def _validate_schema(self) -> int:
        """Return the format version, after checking the schema and the integrity of the file."""
        statements = self.execute_query(
            "SELECT sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' OR type = 'trigger'"
        )
        if not statements:
            raise DatabaseNotFoundError
        [(version,)] = self.execute_query("PRAGMA user_version")
        if version > self._format.version:
            raise self._format.error_class(
                f"The {self._format.noun} {self.path} is from a newer facecli (format {version}) "
                "and was left untouched: upgrade facecli to open it."
            )
        # An exact match also excludes triggers and views, which would run untrusted SQL.
        if {sql for (sql,) in statements} != set(self._format.schemas.get(version, ())):
            raise self.create_corruption_error("its schema is not facecli's")
        if self.path and self.path.stat().st_size <= MAX_INTEGRITY_CHECK_BYTES:  # noqa: SIM102
            if self.execute_query("PRAGMA quick_check(1)") != [("ok",)]:
                raise self.create_corruption_error("it fails SQLite's integrity check")
        return int(version)

    def _create_access_error(self, cause: object) -> FacecliError:
        return self._format.error_class(
            f"Cannot use the {self._format.noun} {self.path} ({cause}): check that it and its "
            "directory are writable and that the disk has room; committed changes are intact."
        )

    def _translate_error(self, error: sqlite3.DatabaseError) -> FacecliError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        if code == sqlite3.SQLITE_READONLY_ROLLBACK and self._is_read_only:
            return self._format.error_class(
                f"The {self._format.noun} {self.path} has an interrupted write and was left "
                f"untouched: roll that back by opening it once as {Argument(self._format.noun)}."
            )
        is_corrupt = code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        return (
            self.create_corruption_error(error) if is_corrupt else self._create_access_error(error)
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._translate_error(error) from error


def format_file_uri(absolute_path: PurePath) -> str:
    """Return a URI that, unlike `as_uri`, keeps a UNC server in the path, as SQLite requires."""
    path = quote(os.fsencode(absolute_path.as_posix()), safe="/:")
    return f"file://{path if path.startswith('/') else '/' + path}"


def _open_connection(path: Path | None, uri_query: str) -> sqlite3.Connection:
    uri = f"{format_file_uri(path.absolute())}?{uri_query}" if path else ":memory:"
    return sqlite3.connect(
        uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
    )
