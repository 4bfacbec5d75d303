"""Distinguishes a deleted file from one whose volume is not mounted."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class DirectoryState(NamedTuple):
    """What a directory was when it last held files. Device numbers change on every mount."""

    inode: str  # text, because it can exceed SQLite's 63 bits
    is_mount_point: bool


def read_directory_states(directories: Iterable[str]) -> dict[str, DirectoryState]:
    """Return the state of each absolute directory, and of its ancestors up to its mount point."""
    states: dict[str, DirectoryState] = {}
    for directory in map(Path, directories):
        with suppress(OSError):
            for ancestor in (directory, *directory.parents):
                if str(ancestor) in states:
                    break
                state = DirectoryState(str(ancestor.stat().st_ino), os.path.ismount(ancestor))
                states[str(ancestor)] = state
                if state.is_mount_point:
                    break
    return states


def is_missing(path: str) -> bool:
    """Return whether `path` does not exist. A permission or I/O error is no evidence of that."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


class DeletionDetector:
    """Compares directories with the states that `read_directory_states` returned earlier."""

    def __init__(self, recorded_states: Mapping[str, DirectoryState]) -> None:
        self._recorded_states = recorded_states
        self._is_online: dict[str, bool] = {}

    def is_deleted(self, path: str) -> bool:
        """Return whether the absolute `path` is missing although its volume is mounted."""
        if not is_missing(path):
            return False
        directory = os.path.dirname(path)  # noqa: PTH120 - faster
        if directory not in self._is_online:
            self._is_online[directory] = self._is_volume_mounted(Path(directory))
        return self._is_online[directory]

    def _is_volume_mounted(self, directory: Path) -> bool:
        for ancestor in (directory, *directory.parents):
            state = self._recorded_states.get(str(ancestor))
            if state and state.is_mount_point and not os.path.ismount(ancestor):
                return False
            try:
                # An empty directory with another inode is an unused mount point, which `ismount`
                # cannot detect for a bind mount or for an entry with no recorded state.
                is_empty = all(entry.name.startswith(".") for entry in ancestor.iterdir())
                return not is_empty or bool(state and state.inode == str(ancestor.stat().st_ino))
            except FileNotFoundError, NotADirectoryError:
                if ancestor.is_symlink():
                    return False
            except OSError:
                return False
        return False
