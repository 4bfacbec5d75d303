"""The gallery's schema in each format version, and the migrations between versions.

The statements are compared with `sqlite_master` character for character, so they keep their
released column names: `photos.doubt` is the quality scale, and `photos.encoding` the embedding.
"""

import hashlib
from collections.abc import Callable
lazy import secrets

from facecli.database import Database, DatabaseFormat
from facecli.errors import GalleryError
from facecli.gallery.settings import (
    GallerySettings,
    decode_settings,
    decode_version_1,
    encode_settings,
)

_PEOPLE_TABLE_V1 = (
    "CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE, "
    "name TEXT NOT NULL, templates BLOB NOT NULL)"
)
_TABLES_SINCE_V1 = (
    "CREATE TABLE photos (id INTEGER PRIMARY KEY, person INTEGER NOT NULL, digest BLOB NOT NULL, "
    "path BLOB NOT NULL, doubt REAL NOT NULL, encoding BLOB NOT NULL, crop BLOB NOT NULL, "
    "UNIQUE (person, digest))",
    "CREATE INDEX photos_by_digest ON photos (digest)",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL)",
)
_TABLES_SINCE_V2 = (
    # Templates are stored in the person's row, so that a search scans one table without crops.
    "CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE, "
    "name TEXT NOT NULL, photos INTEGER NOT NULL, templates BLOB NOT NULL)",
    "CREATE TABLE former_names (key TEXT PRIMARY KEY, person INTEGER NOT NULL)",
    # A row can outlast its person, so `owner` is only the SHA-256 of the name key.
    "CREATE TABLE removed_photos (owner BLOB NOT NULL, digest BLOB NOT NULL, "
    "PRIMARY KEY (owner, digest))",
)
_TABLES_SINCE_V3 = (
    "CREATE TABLE gallery_identity (gallery_id TEXT NOT NULL)",
    "CREATE TABLE person_id_ranges (first_person INTEGER PRIMARY KEY, nonce TEXT NOT NULL)",
    "CREATE TABLE merged_people (source INTEGER PRIMARY KEY, target INTEGER NOT NULL)",
    # `owner` is a name key, since a rejection outlasts its person's last image.
    # `crop` and `embedding` are null if the face's pixels were no longer available.
    # `crop_digest` is not null if the rejection comes from a crop deleted from a group directory.
    # Undoing such a rejection clears `is_active`, so that the next enrollment does not redo it.
    "CREATE TABLE rejections (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, digest BLOB NOT NULL, "
    "x INTEGER NOT NULL, y INTEGER NOT NULL, width INTEGER NOT NULL, height INTEGER NOT NULL, "
    "time REAL, path BLOB NOT NULL, quality_scale REAL NOT NULL, embedding BLOB, crop BLOB, "
    "crop_digest BLOB, is_active INTEGER NOT NULL)",
    "CREATE INDEX rejections_by_owner ON rejections (owner, digest)",
    # A covering index, so that listing the people reads none of their templates.
    "CREATE INDEX people_by_key ON people (key, name, photos)",
)
_GALLERY_ID_BYTES = 8


def read_settings(
    database: Database,
    decode: Callable[[str, bytes], GallerySettings] = decode_settings,
) -> GallerySettings:
    values = dict(database.execute_query("SELECT name, value FROM settings"))
    try:
        return decode(values["state"], values["arrays"])
    except Exception as error:  # the JSON, zip and npy readers raise unrelated types
        raise database.create_corruption_error("its settings cannot be read") from error


def write_settings(database: Database, settings: GallerySettings) -> None:
    insert = "INSERT OR REPLACE INTO settings VALUES ('state', ?), ('arrays', ?)"
    database.execute_query(insert, *encode_settings(settings))


def _migrate_from_version_1(database: Database) -> None:
    if database.execute_query("SELECT 1 FROM people LIMIT 1"):
        write_settings(database, read_settings(database, decode_version_1))
    for statement in (
        "ALTER TABLE people RENAME TO people_1",
        *_TABLES_SINCE_V2,
        "INSERT INTO people SELECT id, key, name, "
        "(SELECT count(*) FROM photos WHERE person = people_1.id), templates FROM people_1",
        "DROP TABLE people_1",
    ):
        database.execute_query(statement)


def _migrate_from_version_2(database: Database) -> None:
    """Derive the gallery id from the content, so that every in-memory migration agrees on it."""
    for statement in _TABLES_SINCE_V3:
        database.execute_query(statement)
    if not database.execute_query("SELECT 1 FROM people LIMIT 1"):
        _insert_random_gallery_id(database)
        return
    content_hash = hashlib.blake2b(digest_size=_GALLERY_ID_BYTES)
    for query in (
        "SELECT printf('%d %s', id, hex(key)) FROM people ORDER BY id",
        "SELECT printf('%d %s %s', person, hex(digest), hex(path)) FROM photos ORDER BY id",
    ):
        for rows in database.iterate_batches(query, 4096):
            content_hash.update("".join([f"{line}\n" for (line,) in rows]).encode())
    database.execute_query("INSERT INTO gallery_identity VALUES (?)", content_hash.hexdigest())


def _insert_random_gallery_id(database: Database) -> None:
    database.execute_query(
        "INSERT INTO gallery_identity VALUES (?)", secrets.token_hex(_GALLERY_ID_BYTES)
    )


GALLERY_FORMAT = DatabaseFormat(
    noun="gallery",
    application_id=int.from_bytes(b"face"),
    schemas={
        1: (_PEOPLE_TABLE_V1, *_TABLES_SINCE_V1),
        2: (*_TABLES_SINCE_V1, *_TABLES_SINCE_V2),
        3: (*_TABLES_SINCE_V1, *_TABLES_SINCE_V2, *_TABLES_SINCE_V3),
    },
    migrations={1: _migrate_from_version_1, 2: _migrate_from_version_2},
    error_class=GalleryError,
    recovery_hint="restore a copy, or enroll into a new gallery",
    initialize=_insert_random_gallery_id,
)
