"""An image file's size, orientation, capture date and embedded tags."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from PIL import ExifTags

from facecli.errors import PhotoError
from facecli.media.decoding import (
    open_reader,
    read_exif,
    translate_decoder_errors,
    translate_read_errors,
)
from facecli.media.orientation import Orientation, Size
from facecli.media.readers.base import ImageReader

_IPTC_APPLICATION_RECORD = 2
_UTF16_EXIF_TAGS = range(ExifTags.Base.XPTitle, ExifTags.Base.XPSubject + 1)
_DESCRIPTIVE_EXIF_TAGS = (
    ExifTags.Base.ImageDescription,
    ExifTags.Base.Artist,
    ExifTags.Base.Copyright,
    ExifTags.Base.Rating,
    *_UTF16_EXIF_TAGS,
)
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class ImageMetadata:
    """An image file's metadata.

    Attributes:
        stored_size: Width and height in pixels, before `orientation` is applied.
        xmp: The embedded packet, or b"".
        exif_texts: The non-empty descriptive EXIF values, by tag.
        iptc_texts: The non-empty values of the IPTC application record, by dataset number.
    """

    stored_size: Size
    orientation: Orientation
    xmp: bytes
    exif_texts: dict[int, str]
    iptc_texts: dict[int, list[str]]

    @property
    def display_size(self) -> Size:
        return self.orientation.transform_size(self.stored_size)


def read_metadata(path: Path) -> ImageMetadata:
    """Read the metadata at `path`. Only a PNG is decoded, because its tags may follow its pixels.

    Raises:
        PhotoError: `path` is not a readable regular file in a supported format.
    """
    with translate_read_errors():
        if not path.is_file():
            raise PhotoError("only an image that is a regular file can have tags")
        with path.open("rb") as file, translate_decoder_errors():
            reader = open_reader(file)
            return ImageMetadata(
                stored_size=reader.stored_size,
                orientation=reader.orientation,
                xmp=reader.read_xmp(),
                exif_texts=_read_exif_texts(reader),
                iptc_texts=_read_iptc_texts(reader),
            )


def read_capture_date(path: str) -> str | None:
    """Return EXIF DateTimeOriginal in ISO 8601, in the camera's local time, or None.

    The file system's timestamps are not a fallback, because they record only when it was copied.
    """
    if not Path(path).is_file():
        return None
    with suppress(Exception), Path(path).open("rb") as file:  # malformed EXIF fails in many ways
        exif_tags = read_exif(file).get_ifd(ExifTags.IFD.Exif)
        return parse_timestamp(str(exif_tags[ExifTags.Base.DateTimeOriginal]))
    return None


def parse_timestamp(text: str) -> str | None:
    """Convert an EXIF or XMP date and time to ISO 8601 without an offset, or None if invalid."""
    day, time = text[:10].replace(":", "-"), text[11:].strip("\0 ")
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(f"{day}T{time}")
        return timestamp.replace(tzinfo=None).isoformat(timespec="seconds")
    return None


def _read_exif_texts(reader: ImageReader) -> dict[int, str]:
    try:
        exif = reader.read_exif()
    except Exception:  # viewers ignore malformed EXIF
        return {}
    texts: dict[int, str] = {}
    for tag in _DESCRIPTIVE_EXIF_TAGS:
        with suppress(Exception):  # the tag is absent or malformed
            value = exif[tag]
            if tag in _UTF16_EXIF_TAGS:
                content = bytes(value).decode("utf-16-le").encode()
            else:  # Pillow decodes these as Latin-1
                content = value if isinstance(value, bytes) else str(value).encode("latin-1")
            if text := _decode_text(content):
                texts[tag] = text
    return texts


def _read_iptc_texts(reader: ImageReader) -> dict[int, list[str]]:
    texts = {}
    with suppress(Exception):  # viewers ignore malformed IPTC too
        for (record, dataset), value in reader.read_iptc().items():
            if record == _IPTC_APPLICATION_RECORD:
                values = filter(None, value if isinstance(value, list) else [value])
                texts[dataset] = list(filter(None, map(_decode_text, values)))
    return texts


def _decode_text(content: bytes) -> str:
    """EXIF and IPTC text is UTF-8 or, from older programs, Windows-1252, as MWG describes."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return _INVALID_XML_PATTERN.sub(" ", text).strip()
