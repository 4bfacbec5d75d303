"""The files inside albums, links or copies: their names, and how one is created and recognized.

Unlike a link, a copy may be the last instance of an image. It is therefore never removed because
its source was deleted, or because another image took the source's path.
"""

import errno
import hashlib
import os
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Protocol

from facecli.errors import FacecliError, OutputError, PhotoError
from facecli.export.albums.manifest import MANIFEST_NAME, AlbumRecord
from facecli.export.ownership import Attribution
from facecli.media import files, formats, provenance
from facecli.media.source import MediaSource
from facecli.pipeline.capture_dates import read_embedded_date

_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


class EntryType(Protocol):
    """How an album refers to a source file. `path` is the entry's own path.

    Attributes:
        noun: The singular that messages use for an entry.
        manifest_name: The file name of the manifest.
        holds_content: Whether an entry is a copy, which stays readable without its source.
    """

    noun: str
    manifest_name: str
    holds_content: bool

    def prepare_directory(self, directory: Path) -> list[AlbumRecord]:
        """Prepare an output directory without a manifest, and return the records to start with."""

    def create_entry(self, path: Path, record: AlbumRecord) -> None:
        """Create the entry, or raise `FileExistsError`."""

    def is_intact(self, path: Path, record: AlbumRecord) -> bool:
        """Return whether the entry is still what `create_entry` wrote."""

    def has_same_source(self, path: Path, record: AlbumRecord) -> bool:
        """Return whether an existing file, whoever wrote it, already stands for the source."""


class SymlinkEntryType(EntryType):
    """Relative symbolic links with the provenance marker, which file discovery skips."""

    noun = "link"
    manifest_name = MANIFEST_NAME
    holds_content = False

    def prepare_directory(self, directory: Path) -> list[AlbumRecord]:
        return list(_find_unrecorded_links(directory))

    def create_entry(self, path: Path, record: AlbumRecord) -> None:
        try:
            path.symlink_to(provenance.build_marked_link_target(*os.path.split(record.source)))
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            raise OutputError(
                f"Cannot create the link {path} ({error.strerror}): choose a file system that "
                "supports symbolic links; on Windows, turn on Developer Mode."
            ) from error

    def is_intact(self, path: Path, record: AlbumRecord) -> bool:
        return _read_marked_target(path) == record.source

    def has_same_source(self, path: Path, record: AlbumRecord) -> bool:
        source_path = os.path.normpath(path.parent / record.source)
        return os.path.realpath(path) == os.path.realpath(source_path)


def _find_unrecorded_links(directory: Path) -> Iterator[AlbumRecord]:
    """Yield an unattributed record for each marked link in albums that have no manifest."""
    for album in sorted(directory.iterdir()):
        if album.is_dir(follow_symlinks=False):
            with suppress(PermissionError):  # such as a volume's lost+found
                for path in sorted(album.iterdir()):
                    if source := _read_marked_target(path):
                        yield AlbumRecord(
                            album.name, path.name, source, "", Attribution(album.name)
                        )


def get_album_name(person_name: str) -> str:
    """Return a portable directory name. One that had to be altered gets a hash suffix."""
    portable = files.sanitize_file_name(person_name)
    return person_name if portable == person_name else f"{portable}-{_hash_text(person_name)}"


def generate_entry_names(source_path: str) -> Iterator[str]:
    """Yield candidate names without end, starting with the source's own if it is portable."""
    path = Path(source_path)
    if files.sanitize_file_name(path.name) == path.name:
        yield path.name
    stem = files.sanitize_file_name(path.stem)
    suffix = f".{files.sanitize_file_name(path.suffix[1:9])}" if path.suffix else ""
    for attempt in count():
        yield f"{stem}-{_hash_text(source_path + '+' * attempt)}{suffix}"


def fold_case(name: str) -> str:
    """Return a key that is equal for names that denote one file on macOS or Windows."""
    return unicodedata.normalize("NFD", name).casefold()


def _read_marked_target(path: Path) -> str | None:
    target = provenance.read_marked_link(path)
    return target and os.path.normpath(target)


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


class CopyEntryType(EntryType):
    """Byte-identical copies. A copy is intact while its SHA-256 equals the record's digest."""

    noun = "copied file"
    manifest_name = ".facecli-copies.jsonl"
    holds_content = True

    def prepare_directory(self, directory: Path) -> list[AlbumRecord]:
        # The marker hides the directory from file discovery, so it must not hold the user's files.
        if all(path.name.startswith(".") for path in directory.iterdir()):
            (directory / provenance.COPY_DIRECTORY_MARKER_FILE).touch()
        return []

    def create_entry(self, path: Path, record: AlbumRecord) -> None:
        if os.path.lexists(path):
            raise FileExistsError(path)
        write_copy(path, record)

    def is_intact(self, path: Path, record: AlbumRecord) -> bool:
        return _compute_digest(path) == record.digest

    def has_same_source(self, path: Path, record: AlbumRecord) -> bool:
        return self.is_intact(path, record)


def write_copy(path: Path, record: AlbumRecord) -> None:
    """Atomically write the source of `record` to `path`, with its times and permissions.

    Raises:
        FacecliError: The copy cannot be written, or its content is not what was analyzed.
    """
    source_path = os.path.normpath(path.parent / record.source)
    with files.write_atomically(path, private=True) as temporary_path:
        shutil.copyfile(source_path, temporary_path)
        if _compute_digest(temporary_path) != record.digest:
            raise FacecliError(f"{source_path} changed during the run, and was not copied.")
    with suppress(OSError):  # exFAT and SMB may not support them
        shutil.copystat(source_path, path)


def is_different_capture(copy_path: Path, source: MediaSource) -> bool:
    """Return whether `source` is another capture than the copy, as on a reused memory card."""
    copy = MediaSource(str(copy_path), is_video=formats.is_video(str(copy_path)))
    try:
        copy_date, source_date = read_embedded_date(copy), read_embedded_date(source)
    except PhotoError:
        return True
    return None not in (copy_date, source_date) and copy_date != source_date


def _compute_digest(path: Path) -> str | None:
    """Return the SHA-256 of a regular file in hex, or None for any other path."""
    with suppress(OSError):
        if path.is_file(follow_symlinks=False):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None
