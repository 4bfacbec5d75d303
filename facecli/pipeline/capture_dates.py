"""Capture dates of images and videos, from their metadata and sidecars, without decoding pixels.

A date is ISO 8601 text. An image's date is the camera's local time, without a UTC offset. The file
system's timestamps are never used, because they record only when a file was copied.
"""

import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import IO

lazy from PIL import ExifTags, Image

from facecli.errors import PhotoError
from facecli.media import formats
from facecli.media.file_discovery import list_takeout_names
from facecli.media.source import MediaSource
from facecli.pipeline.index import FaceIndex, get_stat_signature
lazy from facecli.media import decoding
lazy from facecli.media.metadata import parse_timestamp
lazy from facecli.media.video.reader import read_capture_date as read_video_date
lazy from facecli.xmp import rdf

# Photo managers write a corrected date to this property, so in a sidecar it overrides the image.
OVERRIDING_XMP_PROPERTIES = ("exif:DateTimeOriginal",)
XMP_PROPERTIES = (*OVERRIDING_XMP_PROPERTIES, "photoshop:DateCreated", "xmp:CreateDate")

_PERIOD_PATTERN = re.compile(r"[0-9]{4}(-[0-9]{2}){0,2}")
_PNG_SIGNATURE = b"\x89PNG"
_PNG_METADATA_KEYWORDS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

type _File = tuple[str, os.stat_result]  # the path and the status of a regular file


def parse_period_start(text: str) -> date:
    """Return the first day of a period such as "2019", "2019-06" or "2019-06-30".

    Raises:
        ValueError: `text` has another format, or is not in the calendar.
    """
    if not _PERIOD_PATTERN.fullmatch(text):
        raise ValueError(f"expected YYYY, YYYY-MM or YYYY-MM-DD, got {text!r}")
    return date.fromisoformat(f"{text}-01-01"[:10])


def get_capture_day(capture_date: str) -> date:
    """Return the calendar day of `capture_date`. A time in UTC is converted to local time."""
    if capture_date.endswith("+00:00"):
        return datetime.fromisoformat(capture_date).astimezone().date()
    day = capture_date[:10]
    return date.fromisoformat(day) if len(day) == 10 else parse_period_start(day)


class CaptureDateReader:
    """Reads capture dates, and caches them per media file and sidecar in the optional `index`."""

    def __init__(self, index: FaceIndex | None) -> None:
        self._index = index

    def read_date(
        self, source: MediaSource, path: str, status: os.stat_result | None
    ) -> str | None:
        """Return the capture date of `source`, or None if it is undated.

        The precedence is a sidecar's `exif:DateTimeOriginal`, the file's own metadata, a sidecar's
        other dates, and the JSON file of a Google Takeout.

        Args:
            source: An image or a video.
            path: The path of its file, which must be absolute if there is an index.
            status: The result of `stat_regular_file` for `path`.

        Raises:
            PhotoError: The image's header is unreadable, or `path` is not a regular file.
        """
        if source.in_memory_data is not None:
            return read_embedded_date(source)
        if status is None:
            raise PhotoError("it is not a regular file")
        sidecars = list(_find_readable_files(_list_sidecar_paths(path)))
        read_own_date = read_video_date if source.is_video else _read_file_date
        return (
            self._find_date(sidecars, _read_sidecar_override)
            or self._find_date([(path, status)], read_own_date)
            or _get_first(_read_sidecar_date(sidecar_path) for sidecar_path, _ in sidecars)
            or self._find_date(_find_readable_files(_list_takeout_paths(path)), _read_takeout_date)
        )

    def _find_date(self, files: Iterable[_File], read: Callable[[str], str | None]) -> str | None:
        """Return the first date that the index has, or that `read` returns, for one of `files`."""
        if self._index is None:
            return _get_first(read(path) for path, _ in files)
        for path, status in files:
            stat_signature = get_stat_signature(status)
            capture_date = self._index.find_capture_date(path, stat_signature)
            if capture_date is None:
                capture_date = read(path) or ""
                self._index.add_capture_date(path, stat_signature, capture_date)
            if capture_date:
                return capture_date
        return None


def stat_regular_file(path: str) -> os.stat_result | None:
    """Return the status of `path`, or None if it is inaccessible or not a regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - faster than Path.stat
    except OSError, ValueError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def read_embedded_date(source: MediaSource) -> str | None:
    """Return the date in the metadata of `source` itself, or None. No sidecar is read.

    Raises:
        PhotoError: The image's header is unreadable.
    """
    data = source.in_memory_data
    if data is None:
        return read_video_date(source.path) if source.is_video else _read_file_date(source.path)
    if isinstance(data, bytes):
        return _read_embedded_date(io.BytesIO(data))
    return _select_date(data.getexif, lambda: data.info.get("xmp", b""))


def _read_file_date(path: str) -> str | None:
    with decoding.translate_read_errors(), Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size > decoding.MAX_FILE_BYTES:
            raise PhotoError("the file is too large")
        if Path(path).suffix.lower() in formats.RAW_SUFFIXES:  # `open_reader` would load all of it
            with decoding.translate_decoder_errors():
                exif = decoding.read_exif(file)
            return _select_date(lambda: exif, bytes)
        return _read_embedded_date(file)


def _read_embedded_date(file: IO[bytes]) -> str | None:
    if file.read(len(_PNG_SIGNATURE)) == _PNG_SIGNATURE:
        # Pillow decodes a PNG to find out that no metadata follows its pixels.
        content = file.read()
        if not any(keyword in content for keyword in _PNG_METADATA_KEYWORDS):
            return None
    file.seek(0)
    reader = decoding.open_reader(file)
    return _select_date(reader.read_exif, reader.read_xmp)


def _select_date(read_exif: Callable[[], Image.Exif], read_xmp: Callable[[], bytes]) -> str | None:
    """Return the first valid one of the original date, the XMP dates and the digitized date."""
    exif_tags = {}
    with suppress(Exception):  # malformed metadata fails in many ways, and viewers ignore it
        exif_tags = read_exif().get_ifd(ExifTags.IFD.Exif)
    if capture_date := _parse_date(exif_tags.get(ExifTags.Base.DateTimeOriginal)):
        return capture_date
    with suppress(Exception):
        if (packet := read_xmp()) and (
            capture_date := _get_xmp_date(rdf.parse_packet(packet), XMP_PROPERTIES)
        ):
            return capture_date
    return _parse_date(exif_tags.get(ExifTags.Base.DateTimeDigitized))


def _read_sidecar_override(path: str) -> str | None:
    return _read_sidecar_date(path, OVERRIDING_XMP_PROPERTIES)


def _read_sidecar_date(path: str, names: Iterable[str] = XMP_PROPERTIES) -> str | None:
    """Return the first valid date among the properties `names` of an XMP sidecar."""
    with suppress(OSError, ValueError):
        content = Path(path).read_bytes()
        # Most sidecars have no date and need no parsing. Null bytes mean UTF-16.
        if b"Date" in content or b"\0" in content:
            return _get_xmp_date(rdf.parse_packet(content), names)
    return None


def _get_xmp_date(root: rdf.Node, names: Iterable[str]) -> str | None:
    return _get_first(_parse_date(rdf.get_text(root, name)) for name in names)


def _read_takeout_date(path: str) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
        if timestamp := int(json.loads(Path(path).read_bytes())["photoTakenTime"]["timestamp"]):
            return datetime.fromtimestamp(timestamp, UTC).isoformat()
    return None


def _parse_date(value: object) -> str | None:
    """Convert an EXIF or XMP date to ISO 8601, or return None if it is absent or unset.

    An XMP date may lack its time, day or month, and then keeps that precision.
    """
    if not isinstance(value, str):
        return None
    if timestamp := parse_timestamp(value):
        return timestamp
    day = value[:10].replace(":", "-")
    with suppress(ValueError):
        parse_period_start(day)
        return day
    return None


def _list_sidecar_paths(path: str) -> list[str]:
    """Return PHOTO.EXT.xmp, then PHOTO.xmp, whose date holds for both files of a RAW pair."""
    stem_path = os.path.splitext(path)[0]  # noqa: PTH122 - faster than Path
    return [f"{path}.xmp", f"{path}.XMP", f"{stem_path}.xmp", f"{stem_path}.XMP"]


def _list_takeout_paths(path: str) -> list[str]:
    file_name = os.path.basename(path)  # noqa: PTH119 - faster than Path
    directory = path.removesuffix(file_name)
    return [directory + name for name in list_takeout_names(file_name)]


def _find_readable_files(paths: Iterable[str]) -> Iterator[_File]:
    # `os.access` comes first because it is several times faster for a missing file.
    for path in paths:
        if os.access(path, os.R_OK) and (status := stat_regular_file(path)):
            yield path, status


def _get_first(capture_dates: Iterable[str | None]) -> str | None:
    return next(filter(None, capture_dates), None)
