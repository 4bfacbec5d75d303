"""Temporary files to delete when the process exits without unwinding its worker threads."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_partial_paths: set[Path] = set()


@contextmanager
def register_partial_file(path: Path) -> Iterator[None]:
    """Make `delete_partial_files` delete `path` for as long as the block runs."""
    _partial_paths.add(path)
    try:
        yield
    finally:
        _partial_paths.discard(path)


def delete_partial_files() -> None:
    for path in _partial_paths.copy():
        with suppress(OSError):
            path.unlink()
