"""The provenance marker, which distinguishes the files that facecli writes from a user's files.

It is stored in a file's first bytes, so it survives moves and renames, and checking for it costs
one short read.
"""

import os
import re
import zlib
from pathlib import Path
from typing import Literal, cast, get_args

MarkerType = Literal["annotated", "figure", "face", "page", "redacted"]

HEADER_BYTES = 128  # contains the marker in every format
# Marks a directory whose only images are face crops that facecli wrote.
FACE_DIRECTORY_MARKER_FILE = ".facecli-faces"
# Marks a directory of copies of the user's images, which a search must not count a second time.
COPY_DIRECTORY_MARKER_FILE = ".facecli-copies"

_MARKER_PREFIX = "Made by facecli: "
_MARKER_PATTERN = re.compile(f"{_MARKER_PREFIX}({'|'.join(get_args(MarkerType))})\\.".encode())
# An MP4's marker is its minor version, which a writer may choose and which shifts no offset.
_VIDEO_MARKERS: dict[MarkerType, bytes] = {"annotated": b"fcli", "redacted": b"fclr"}
_VIDEO_MARKER_OFFSET = 12
# A symbolic link stores only a path, so its marker is three "." components in that path.
_LINK_MARKER = f"{os.sep}." * 3 + os.sep
# The default directory names of `group` and of file managers, and the names of their copies.
_UNNAMED_GROUP_PATTERN = re.compile(
    r"(group-\d+|(new|untitled) folder)( \d+| ?\(\d+\)|( -)? copy)*", re.I
)


def format_group_directory_name(group_number: int) -> str:
    return f"group-{group_number:03}"


def is_unnamed_group(directory_name: str) -> bool:
    """Whether `directory_name` is a default name and not that of a person."""
    return bool(_UNNAMED_GROUP_PATTERN.fullmatch(directory_name))


def add_marker(content: bytes, marker_type: MarkerType) -> bytes:
    """Return `content`, a JPEG, PNG or HTML file, with the marker inserted as a comment."""
    marker = f"{_MARKER_PREFIX}{marker_type}.".encode()
    if content.startswith(b"\xff\xd8\xff\xe0"):
        offset = 4 + int.from_bytes(content[4:6])  # the JFIF segment must stay first
        comment = b"\xff\xfe" + (len(marker) + 2).to_bytes(2) + marker
    elif content.startswith(b"\x89PNG"):
        offset, chunk = 33, b"tEXtComment\0" + marker  # after the IHDR chunk
        comment = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    elif content.startswith(b"<!doctype html>"):
        offset, comment = content.index(b">") + 1, b"<!-- " + marker + b" -->"
    else:
        raise ValueError(f"content must be JPEG, PNG or HTML, but starts with {content[:16]!r}")
    return content[:offset] + comment + content[offset:]


def mark_video(path: Path, marker_type: MarkerType = "annotated") -> None:
    """Mark a finished MP4 as an annotated or a redacted copy."""
    with path.open("r+b") as file:
        if file.read(8)[4:] != b"ftyp":
            raise ValueError(f"path must be an MP4 file, got {path}")
        file.seek(_VIDEO_MARKER_OFFSET)
        file.write(_VIDEO_MARKERS[marker_type])


def parse_marker(header_bytes: bytes) -> MarkerType | None:
    """Return the marker type in a file's first bytes, or None if facecli did not write it."""
    if header_bytes[4:8] == b"ftyp":
        for marker_type, marker in _VIDEO_MARKERS.items():
            if header_bytes.startswith(marker, _VIDEO_MARKER_OFFSET):
                return marker_type
        return None
    match = _MARKER_PATTERN.search(header_bytes, 0, HEADER_BYTES)
    return cast(MarkerType, match[1].decode()) if match else None


def read_header_bytes(path: str | Path) -> bytes:
    """Read the first `HEADER_BYTES` of a regular file, unbuffered because it runs on every file."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        return os.read(descriptor, HEADER_BYTES)
    finally:
        os.close(descriptor)


def build_marked_link_target(directory: str, file_name: str) -> str:
    """Return the target, with the marker, of a symbolic link to `file_name` in `directory`."""
    return directory.rstrip(os.sep) + _LINK_MARKER + file_name


def read_marked_link(path: str | Path) -> str | None:
    """Return the target of a link that has the provenance marker; None for any other path."""
    try:
        target = os.readlink(path)  # noqa: PTH115 - Path.readlink would drop the marker
    except OSError:
        return None
    return target if _LINK_MARKER in target else None
