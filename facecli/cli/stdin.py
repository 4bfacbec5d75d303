"""Unbuffered reading of paths and lines from standard input."""

import os
from collections.abc import Iterable, Iterator, Sequence

from facecli.errors import FacecliError
lazy from facecli.parallel import FLUSH, Flush

STDIN_DESCRIPTOR = 0
READ_SIZE_BYTES = 64 * 1024


def expand_stdin_paths(paths: Sequence[str], is_nul_separated: bool) -> Iterable[str | Flush]:
    """Replace each "-" in `paths` by the paths on standard input.

    A `FLUSH` precedes every read, which may block, so that results do not wait for more input.
    """
    return _iterate_paths(paths, is_nul_separated) if "-" in paths else paths


def read_line_batches(separator: bytes) -> Iterator[list[str]]:
    """Yield the lines that each read completes, decoded like file names, without `separator`."""
    partial_line = b""
    while chunk := os.read(STDIN_DESCRIPTOR, READ_SIZE_BYTES):
        *complete_lines, partial_line = (partial_line + chunk).split(separator)
        yield [os.fsdecode(line) for line in complete_lines]
    if partial_line:
        yield [os.fsdecode(partial_line)]


def normalize_path_line(line: str) -> str:
    """Strip a byte order mark, a carriage return, and whitespace that the file's name lacks."""
    line = line.removeprefix("\ufeff").removesuffix("\r")
    return line if line == line.strip() or os.path.lexists(line) else line.strip()


def _iterate_paths(paths: Sequence[str], is_nul_separated: bool) -> Iterator[str | Flush]:
    for path in paths:
        if path != "-":
            yield from (path, FLUSH)
            continue
        for lines in read_line_batches(b"\0" if is_nul_separated else b"\n"):
            yield from filter(None, lines if is_nul_separated else _parse_path_lines(lines))
            yield FLUSH


def _parse_path_lines(lines: Sequence[str]) -> list[str]:
    if any("\0" in line for line in lines):
        raise FacecliError(
            "Standard input contains NUL bytes; give the paths as UTF-8 lines, or add -0 if they "
            "are NUL-separated."
        )
    return [normalize_path_line(line) for line in lines]
