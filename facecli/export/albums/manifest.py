"""The record of every entry that was written to an album directory, shared by concurrent runs.

The file is a JSON Lines journal. A writer takes the lock, replays what other processes appended,
and appends its own changes, so no lock is held while images are analyzed.
"""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock

from facecli.errors import OutputError
from facecli.export.ownership import Attribution
from facecli.media import files
from facecli.media.volumes import DirectoryState

MANIFEST_NAME = ".facecli-albums.jsonl"
FORMAT_VERSION = 1


class AlbumRecord(NamedTuple):
    """One file in one person's album. The record outlives an entry that the user deletes.

    Attributes:
        album: The name of the album's directory.
        entry_name: The entry's file name, or "" if the record only stores a decision of the user.
        source: The normalized path from any album to the image or video.
        digest: The SHA-256 of the source in hex, or "" if it is not known.
    """

    album: str
    entry_name: str
    source: str
    digest: str
    attribution: Attribution


class AlbumManifest:
    """The journal's current state. Every method that changes it must run inside `lock`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[AlbumRecord, None] = {}  # an ordered set
        self.directory_states: dict[str, DirectoryState] = {}
        self._records_by_key: dict[str, list[AlbumRecord]] = defaultdict(list)
        self._lock = FileLock(path.with_suffix(".lock"))
        self._header, self._offset, self._event_count = b"", 0, 0
        self._journal: BinaryIO | None = None

    def find_records(self, source: str, digest: str) -> list[AlbumRecord]:
        """Return the records with this source path, then the others with this content."""
        by_key = self._records_by_key
        return list(dict.fromkeys((*by_key.get(source, ()), *by_key.get(digest, ()))))

    @contextmanager
    def lock(self, create_records: Callable[[], list[AlbumRecord]] = list) -> Iterator[None]:
        """Exclude other writers and load their changes.

        Args:
            create_records: Returns the content of a new manifest. Not called if the file exists.
        """
        with files.translate_write_errors(self.path), self._lock:
            if not self.path.exists():
                self._write_snapshot(create_records())
            with self.path.open("r+b") as self._journal:
                self._replay_journal(self._journal)
                yield

    def add_record(self, record: AlbumRecord) -> None:
        if record not in self.records:
            self._append_event(["add", *record])

    def remove_record(self, record: AlbumRecord) -> None:
        self._append_event(["remove", *record])

    def set_directory_states(self, states: Mapping[str, DirectoryState]) -> None:
        for directory, state in states.items():
            if self.directory_states.get(directory) != state:
                self._append_event(["directory", directory, *state])

    def compact_journal(self) -> None:
        """Rewrite the journal if it has superseded lines, which may name a removed person."""
        if self._event_count > len(self.records) + len(self.directory_states):
            with self.lock():
                assert self._journal is not None
                self._journal.close()  # Windows cannot replace an open file
                self._write_snapshot(self.records)

    def _write_snapshot(self, records: Iterable[AlbumRecord]) -> None:
        # The nonce tells other processes that their offset no longer applies.
        events: list[list[Any]] = [["version", FORMAT_VERSION, secrets.token_hex(8)]]
        events += (["add", *record] for record in records)
        events += (["directory", path, *state] for path, state in self.directory_states.items())
        files.replace_file(self.path, b"".join(map(_encode_event, events)))

    def _append_event(self, event: list[Any]) -> None:
        assert self._journal is not None
        line = _encode_event(event)
        self._journal.write(line)
        self._journal.flush()
        self._offset += len(line)
        self._apply_event(event)

    def _replay_journal(self, journal: BinaryIO) -> None:
        try:
            if (header := journal.readline()) != self._header or not header:
                if json.loads(header)[:2] != ["version", FORMAT_VERSION]:
                    raise ValueError(f"expected format version {FORMAT_VERSION}")
                self._header, self._offset, self._event_count = header, len(header), 0
                for state in (self.records, self._records_by_key, self.directory_states):
                    state.clear()
            journal.seek(self._offset)
            complete, separator, incomplete = journal.read().rpartition(b"\n")
            for event in json.loads(b"[" + complete.replace(b"\n", b",") + b"]"):
                self._apply_event(event)
        except (ValueError, TypeError, LookupError) as error:
            raise OutputError(
                f"{self.path} is damaged or from a newer facecli ({error}), and no album was "
                "changed: restore it, or delete it to forget which entries you deleted."
            ) from error
        self._offset += len(complete) + len(separator)
        journal.seek(self._offset)
        if incomplete:  # a full disk or a power failure interrupted the last append
            journal.truncate()

    def _apply_event(self, event: list[Any]) -> None:
        self._event_count += 1
        if event[0] == "directory":
            self.directory_states[event[1]] = DirectoryState(*event[2:])
            return
        operation, album, entry_name, source, digest, attribution = event
        if os.sep in album + entry_name or album in ("", os.curdir, os.pardir):
            raise ValueError(f"album={album!r} or entry_name={entry_name!r} is not a file name")
        record = AlbumRecord(album, entry_name, source, digest, Attribution(*attribution))
        keys = (source, digest) if digest else (source,)
        if operation == "remove":
            with suppress(KeyError):
                del self.records[record]
                for key in keys:
                    self._records_by_key[key].remove(record)
        elif record not in self.records:
            self.records[record] = None
            for key in keys:
                self._records_by_key[key].append(record)


def _encode_event(event: list[Any]) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"
