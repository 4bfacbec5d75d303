"""Atomic writing of output files, which never replaces a user's file or follows a link."""

import io
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from facecli.errors import FacecliError
from facecli.media import provenance
from facecli.media.foreign_directories import check_output_path
from facecli.media.partial_files import register_partial_file
from facecli.media.provenance import MarkerType

JPEG_QUALITY = 90
MAX_FILE_NAME_BYTES = 200  # of the 255 that file systems allow, leaving room for a suffix

# Characters that Windows forbids, control characters, and bidirectional formatting characters.
_FORBIDDEN_NAME_PATTERN = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|^[. ]|[. ]$'
)
_DEVICE_NAME_PATTERN = re.compile(
    r"(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]|con(in|out)\$) *(\.|$)", re.I
)


def sanitize_file_name(text: str) -> str:
    """Convert `text` to a valid, non-hidden file or directory name on every platform."""
    truncated = text.encode(errors="replace")[:MAX_FILE_NAME_BYTES].decode(errors="ignore")
    name = _FORBIDDEN_NAME_PATTERN.sub("_", truncated)
    return f"_{name}" if not name or _DEVICE_NAME_PATTERN.match(name) else name


def create_directory(path: Path) -> None:
    """Create an output directory and its parents, unless it is inside a photo library."""
    check_output_path(path)
    with translate_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)


def write_marked_file(
    path: Path, content: bytes, marker_type: MarkerType, *, private: bool = False
) -> None:
    """Write a JPEG, PNG or HTML file with the provenance marker.

    Args:
        path: The destination, which must be absent or have the same `marker_type`.
        content: The file without the marker.
        marker_type: The type of output.
        private: Create the file with mode 0600.

    Raises:
        FacecliError: Another file is at `path`, or writing fails.
    """
    check_replaceable(path, marker_type)
    replace_file(path, provenance.add_marker(content, marker_type), private=private)


def write_jpeg(
    path: Path, image: Image.Image, marker_type: MarkerType, *, private: bool = False
) -> None:
    """Encode `image` with no metadata but its ICC profile, and pass it to `write_marked_file`."""
    content, profile = io.BytesIO(), image.info.get("icc_profile")
    image.save(content, "JPEG", quality=JPEG_QUALITY, icc_profile=profile, comment=b"")
    write_marked_file(path, content.getvalue(), marker_type, private=private)


@contextmanager
def create_video_file(path: Path, marker_type: MarkerType = "annotated") -> Iterator[Path]:
    """Yield a temporary path for an MP4, which becomes `path` if the block succeeds."""
    check_replaceable(path, marker_type)
    with write_atomically(path, private=False) as temporary_path:
        yield temporary_path
        provenance.mark_video(temporary_path, marker_type)
        check_replaceable(path, marker_type)  # a file may have appeared during encoding


def replace_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write `content` without a marker. The caller must have merged any existing file into it."""
    with write_atomically(path, private=private) as temporary_path:
        temporary_path.write_bytes(content)


def is_complete_jpeg(path: Path, marker_type: MarkerType) -> bool:
    """Whether `path` is a JPEG with `marker_type` that is not truncated."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            content = path.read_bytes()
            return provenance.parse_marker(content) == marker_type and content.endswith(b"\xff\xd9")
    return False


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing `path` to a `FacecliError`."""
    try:
        yield
    except OSError as error:
        raise FacecliError(
            f"Cannot write {path} ({error.strerror or error}): check the directory's permissions "
            "and the free space, then run the command again."
        ) from error


def check_replaceable(path: Path, marker_type: MarkerType) -> None:
    """Raise `FacecliError` unless `path` is absent, empty, or a file with `marker_type`."""
    if not os.path.lexists(path):
        return
    with translate_write_errors(path):
        status = path.lstat()
        header_bytes = provenance.read_header_bytes(path) if stat.S_ISREG(status.st_mode) else None
    # A power failure can leave a new file empty, and replacing an empty file loses no data.
    if header_bytes is None or (
        header_bytes and provenance.parse_marker(header_bytes) != marker_type
    ):
        description = "a link" if stat.S_ISLNK(status.st_mode) else "not marked as facecli's own"
        raise FacecliError(
            f"{path} is {description}, so it is not replaced: move it, or choose another directory."
        )


@contextmanager
def write_atomically(path: Path, *, private: bool) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    # The suffix is kept because video encoders select their format by it.
    temporary_path = path.with_name(f".facecli-{secrets.token_hex(8)}{path.suffix}")
    create_directory(path.parent)
    with translate_write_errors(path), register_partial_file(temporary_path):
        try:
            temporary_path.touch(0o600 if private else 0o666, exist_ok=False)
            yield temporary_path
            if os.path.lexists(path):  # a power failure must not lose both versions
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
                _copy_permissions(temporary_path, path.lstat())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _copy_permissions(path: Path, old_status: os.stat_result) -> None:
    """Apply the mode, group and owner of `old_status`, as far as that is permitted."""
    if stat.S_ISREG(old_status.st_mode):
        with suppress(OSError, AttributeError):
            path.chmod(stat.S_IMODE(old_status.st_mode))
            os.chown(path, -1, old_status.st_gid)
            os.chown(path, old_status.st_uid, -1)
