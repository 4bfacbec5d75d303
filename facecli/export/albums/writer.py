"""The writer behind `--link` and `--copy`: a directory per person, with an entry for each file.

Every change to an album's entries is made together with the change to its manifest.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from facecli.errors import FacecliError
from facecli.export.albums.entries import (
    EntryType,
    fold_case,
    generate_entry_names,
    get_album_name,
    is_different_capture,
    write_copy,
)
from facecli.export.albums.manifest import AlbumManifest, AlbumRecord
from facecli.export.ownership import Attribution, Ownership
from facecli.export.writer import FileResult, OutputWriter
from facecli.gallery.identity import GalleryIdentity
from facecli.media import files
from facecli.media.volumes import DeletionDetector, is_missing, read_directory_states
from facecli.types import Observer


class AlbumStore:
    """The albums under one directory. Methods that change them must run inside `manifest.lock`."""

    def __init__(self, output_directory: Path, entry_type: EntryType) -> None:
        files.create_directory(output_directory)
        self._root = output_directory.resolve()
        self._entry_type = entry_type
        self._relative_directories: dict[str, str] = {}
        self._entry_names: dict[str, dict[str, str]] = {}  # by album, then by case-folded name
        self.manifest = AlbumManifest(self._root / entry_type.manifest_name)
        with self.manifest.lock(lambda: entry_type.prepare_directory(self._root)):
            pass

    def get_source(self, path: str) -> str:
        """Return the path from any album to `path`, which survives moving a volume with both."""
        directory, file_name = os.path.split(path)
        if directory not in self._relative_directories:
            source = os.path.realpath(directory)
            with suppress(ValueError):  # no relative path leads to another drive
                source = os.path.normpath(Path(os.pardir, os.path.relpath(source, self._root)))
            self._relative_directories[directory] = source.rstrip(os.sep) + os.sep
        return self._relative_directories[directory] + file_name

    def get_absolute_path(self, source: str) -> str:
        """Return the inverse of `get_source`."""
        return os.path.normpath(os.path.join(self._root, "album", source))  # noqa: PTH118 - faster

    def get_entry_path(self, record: AlbumRecord) -> Path:
        return self._root / record.album / record.entry_name

    def is_intact(self, record: AlbumRecord) -> bool:
        """Return whether the user has neither deleted, moved nor replaced the record's entry."""
        album = self._root / record.album
        return (
            bool(record.entry_name)
            and not album.is_symlink()
            and self._entry_type.is_intact(album / record.entry_name, record)
        )

    def add_entry(self, source: str, digest: str, attribution: Attribution) -> None:
        """Create an entry in the album of `attribution.name`, under a name that is free."""
        self._allocate_entry(source, digest, attribution, self._entry_type.create_entry)

    def remove_entry(self, record: AlbumRecord) -> None:
        """Remove an intact entry, and its album if that is then empty."""
        path = self.get_entry_path(record)
        # In this order, an interruption cannot be mistaken for a deletion by the user.
        self.manifest.remove_record(record)
        try:
            with files.translate_write_errors(path):
                path.unlink(missing_ok=True)
        except FacecliError:
            self.manifest.add_record(record)
            raise
        with suppress(OSError):
            path.parent.rmdir()

    def move_entry(self, record: AlbumRecord, updated: AlbumRecord) -> None:
        """Replace an intact entry by one for the source and the person of `updated`."""
        self._create_album(updated.attribution.name)
        if self._entry_type.holds_content:
            self._move_copy(record, updated)
            return
        self.remove_entry(record)
        self.add_entry(updated.source, updated.digest, updated.attribution)

    def replace_record(self, record: AlbumRecord, updated: AlbumRecord) -> None:
        """Change a record and leave its entry as it is."""
        if updated != record:
            self.manifest.add_record(updated)
            self.manifest.remove_record(record)

    def _allocate_entry(
        self,
        source: str,
        digest: str,
        attribution: Attribution,
        create_entry: Callable[[Path, AlbumRecord], None],
    ) -> None:
        album = self._create_album(attribution.name)
        with files.translate_write_errors(album):
            if album.name not in self._entry_names:
                self._entry_names[album.name] = {fold_case(p.name): p.name for p in album.iterdir()}
            entry_names = self._entry_names[album.name]
            for name in generate_entry_names(self.get_absolute_path(source)):
                record = AlbumRecord(album.name, name, source, digest, attribution)
                existing_name = entry_names.setdefault(fold_case(name), name)
                if existing_name == name or not os.path.lexists(album / existing_name):
                    with suppress(FileExistsError):
                        create_entry(album / name, record)
                        entry_names[fold_case(name)] = name
                        self.manifest.add_record(record)
                        return
                if self._entry_type.has_same_source(album / existing_name, record):
                    records = self.manifest.find_records(source, "")
                    if not any(r.album == album.name and self.is_intact(r) for r in records):
                        # The user created the existing entry, so it is never modified.
                        self.manifest.add_record(record._replace(entry_name=""))
                    return

    def _move_copy(self, record: AlbumRecord, updated: AlbumRecord) -> None:
        """Refresh a copy in place, then rename it, since its source may no longer exist."""
        old_path = self.get_entry_path(record)
        if updated.digest != record.digest:
            write_copy(old_path, updated)
        # Until the copy has moved, its record keeps the former name, so a failed move is retried.
        refreshed = updated._replace(attribution=record.attribution)
        self.replace_record(record, refreshed)
        album = self._root / get_album_name(updated.attribution.name)
        if album.samefile(old_path.parent):  # also for a change of case on macOS or Windows
            self.replace_record(refreshed, updated._replace(album=album.name))
            return

        def rename_copy(path: Path, _: AlbumRecord) -> None:
            if os.path.lexists(path):
                raise FileExistsError(path)
            old_path.rename(path)

        self._allocate_entry(updated.source, updated.digest, updated.attribution, rename_copy)
        self.remove_entry(refreshed)

    def _create_album(self, person_name: str) -> Path:
        album = self._root / get_album_name(person_name)
        if not album.is_dir(follow_symlinks=False):
            if os.path.lexists(album):
                raise FacecliError(
                    f"{album} is a file or a link, where an album directory is expected: move it, "
                    "or choose another output directory."
                )
            files.create_directory(album)
        return album


class AlbumWriter(OutputWriter):
    """Applies the ownership rule to albums.

    A file's records are found by its path and by its content, so they survive an edit or a move,
    and identical files share one entry.

    Args:
        output_directory: Holds the albums and their manifest.
        entry_type: Links or copies.
        searched_directories: The run's input directories; read only by `finish`.
        observer: Receives a note if the user deleted every entry but kept the manifest.
    """

    is_parallel = False

    def __init__(
        self,
        output_directory: Path,
        entry_type: EntryType,
        searched_directories: Iterable[str],
        observer: Observer,
    ) -> None:
        self.item_noun, self._holds_content = entry_type.noun, entry_type.holds_content
        self._store = AlbumStore(output_directory, entry_type)
        self._manifest = self._store.manifest
        self._searched_directories, self._observer = searched_directories, observer
        self._seen_sources: set[str] = set()

    def write(self, result: FileResult) -> int:
        analysis, ownership = result.analysis, result.ownership
        if analysis.source.in_memory_data is not None:
            return 0
        source, digest = self._store.get_source(analysis.source.path), analysis.digest or b""
        names = dict.fromkeys(row.name for row in result.rows if row.status == "match" and row.name)
        if names or not result.has_error:
            self._seen_sources.add(source)
        records = self._manifest.find_records(source, digest.hex())
        if self._holds_content and any(_is_entry_of(source, record) for record in records):
            return 0  # the input is one of the copies
        stored = {(record.source, record.digest, record.attribution) for record in records}
        if stored == {(source, digest.hex(), ownership.create_attribution(n)) for n in names}:
            return 0
        with self._manifest.lock():
            return self._update_file(source, digest.hex(), list(names), result)

    def finish(self, ownership: Ownership) -> int:
        """Update the entries of files that this run did not read: deleted ones, and renames."""
        store, removal_count = self._store, 0
        searched_prefixes = tuple(
            os.path.realpath(directory).rstrip(os.sep) + os.sep
            for directory in self._searched_directories
        )
        with self._manifest.lock():
            detector = self._create_deletion_detector()
            for record in list(self._manifest.records):
                if record.source in self._seen_sources:
                    continue
                updated = record._replace(attribution=_resolve_attribution(record, ownership))
                path = store.get_absolute_path(record.source)
                is_broken = (
                    not self._holds_content
                    and detector.is_deleted(path)
                    and (path.startswith(searched_prefixes) or Path(path).parent.is_dir())
                )
                if is_broken and self._may_modify(updated, ownership):
                    store.remove_entry(record)
                    removal_count += 1
                else:
                    self._update_record(record, updated, ownership)
            records = self._manifest.records
            if any(r.entry_name for r in records) and not any(map(store.is_intact, records)):
                self._observer.note(
                    f"Every recorded {self.item_noun} was deleted or moved, and none is restored. "
                    f"To restore them, delete {self._manifest.path}."
                )
        self._manifest.compact_journal()
        return removal_count

    def _update_file(self, source: str, digest: str, names: list[str], result: FileResult) -> int:
        store, ownership, removal_count = self._store, result.ownership, 0
        retained: list[Attribution] = []
        for record in self._manifest.find_records(source, digest):
            attribution = _resolve_attribution(record, ownership)
            updated = record._replace(source=source, attribution=attribution)
            if digest and not result.has_error:
                updated = updated._replace(digest=digest)
            is_named = any(ownership.is_same_person(attribution, name) for name in names)
            if not store.is_intact(record):
                # The user's decision follows the file to its new path or content.
                self._update_record(record, record._replace(attribution=attribution), ownership)
                if (record.source, record.digest) != (updated.source, updated.digest):
                    self._manifest.add_record(updated._replace(entry_name=""))
            elif record.source != source and not is_missing(store.get_absolute_path(record.source)):
                pass  # an identical file has the entry
            elif self._is_source_replaced(record, updated, result):
                self._manifest.remove_record(record)  # the copy now belongs to the user
                continue
            elif not ownership.may_modify(attribution, is_user_modified=False):
                if record.source != source and not self._holds_content:
                    continue  # its entry is broken, and this run may not repair it
                self._update_record(record, updated, ownership)
            elif is_named or result.has_error:
                self._update_record(record, updated, ownership)
            else:
                store.remove_entry(record)
                removal_count += 1
                continue
            retained.append(attribution)
        for name in names:
            if ownership.may_add(name, retained):
                store.add_entry(source, digest, ownership.create_attribution(name))
        return removal_count

    def _update_record(
        self, record: AlbumRecord, updated: AlbumRecord, ownership: Ownership
    ) -> None:
        """Store `updated`, and move the entry if its source or its person's name has changed."""
        if updated == record:
            return
        album = get_album_name(updated.attribution.name)
        is_stale_copy = self._holds_content and updated.digest != record.digest
        if is_stale_copy or (album, updated.source) != (record.album, record.source):
            if self._may_modify(record._replace(attribution=updated.attribution), ownership):
                self._store.move_entry(record, updated)
                return
            # The stored name stays that of the album, so that a later run still moves the entry.
            attribution = updated.attribution._replace(name=record.attribution.name)
            updated = updated._replace(source=record.source, attribution=attribution)
            if is_stale_copy:
                updated = updated._replace(digest=record.digest)
        self._store.replace_record(record, updated)

    def _is_source_replaced(
        self, record: AlbumRecord, updated: AlbumRecord, result: FileResult
    ) -> bool:
        """Return whether the source of a copy was overwritten by another capture, not edited."""
        return (
            self._holds_content
            and updated.digest != record.digest
            and is_different_capture(self._store.get_entry_path(record), result.analysis.source)
        )

    def _may_modify(self, record: AlbumRecord, ownership: Ownership) -> bool:
        is_user_modified = not self._store.is_intact(record)
        return ownership.may_modify(record.attribution, is_user_modified=is_user_modified)

    def _create_deletion_detector(self) -> DeletionDetector:
        """Record the state of the directories that were read, and compare the others with it."""
        store = self._store
        directories = {os.path.split(source)[0] for source in self._seen_sources}
        states = read_directory_states(map(store.get_absolute_path, directories))
        self._manifest.set_directory_states(
            {store.get_source(path + os.sep): state for path, state in states.items()}
        )
        recorded_states = self._manifest.directory_states
        return DeletionDetector(
            {store.get_absolute_path(path): state for path, state in recorded_states.items()}
        )


def _is_entry_of(source: str, record: AlbumRecord) -> bool:
    return source == os.sep.join((os.pardir, record.album, record.entry_name))  # noqa: PTH118


def _resolve_attribution(record: AlbumRecord, ownership: Ownership) -> Attribution:
    """Resolve a record's attribution. An imported link names only its album, not its person."""
    attribution = record.attribution
    if attribution.gallery_id is None and attribution.name == record.album:
        name = _map_albums_to_names(ownership.identity).get(record.album, attribution.name)
        attribution = Attribution(name)
    return ownership.resolve_attribution(attribution)


@lru_cache(maxsize=1)
def _map_albums_to_names(identity: GalleryIdentity) -> dict[str, str]:
    return {get_album_name(name): name for _, names in identity.name_blocks for name in names}
