"""From a file's bytes to a reader for its format, or to an error that names the cause."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from facecli.errors import PhotoError
from facecli.hints import Argument, add_hints
from facecli.media import formats
from facecli.media.conversion import attach_icc_profile
from facecli.media.memory_budget import MEMORY_BUDGET_BYTES, can_allocate, reserve_memory
from facecli.media.readers.base import ImageReader
from facecli.media.readers.jpeg import JpegReader
from facecli.media.readers.pillow import PillowReader, create_raster
lazy from facecli.media.readers.heif import HeifReader
lazy from facecli.media.readers.raw import RawReader, is_raw_tiff, read_raw_exif

MAX_MEGAPIXELS = 500  # a format whose pixels would exceed the memory budget has a lower limit
MAX_FILE_BYTES = 1_000_000_000
MAX_UNCHECKED_FILE_BYTES = 16 << 20  # a larger file is read only after its header is validated
FULL_IMAGE_BYTES_PER_PIXEL = 8  # for the copies that orientation and conversion make


def read_image_file(path: str) -> bytes:
    """Return the content of the image file at `path`.

    Raises:
        PhotoError: The file is unreadable, too large, or in an unsupported format.
    """
    if (suffix := Path(path).suffix.lower()) in formats.UNSUPPORTED_SUFFIXES:
        raise PhotoError(f"{suffix} files are unsupported; export it as a JPEG")
    with translate_read_errors(), Path(path).open("rb") as file:
        if (file_size := os.fstat(file.fileno()).st_size) <= MAX_UNCHECKED_FILE_BYTES:
            return file.read()
        header_bytes = file.peek(formats.SIGNATURE_BYTES)
        is_image = formats.IMAGE_SIGNATURE_PATTERN.match(header_bytes) or formats.is_heic(
            header_bytes
        )
        # The HEIC and RAW readers load the whole file, so they must not precede the size check.
        reader = None if is_image and file_size > MAX_FILE_BYTES else open_reader(file)
        if reader is None or file_size > MAX_FILE_BYTES:
            raise PhotoError(
                f"too large: {file_size:,} bytes exceeds the limit of {MAX_FILE_BYTES // 10**9} GB"
            )
        # Wait for the decoder's memory too, so that large files do not accumulate before it.
        with reserve_memory(reader.required_bytes + file_size):
            return reader.content


def open_reader(file: IO[bytes]) -> ImageReader:
    """Parse the header of `file`, whose format is determined by its content alone.

    Raises:
        PhotoError: The file is empty, damaged, unsupported or above the pixel limit.
    """
    header_bytes = file.read(formats.SIGNATURE_BYTES)
    if not header_bytes:
        raise PhotoError("the file is empty")
    # WebP allocates its frame as it opens, before its size is known.
    with translate_decoder_errors(MEMORY_BUDGET_BYTES if header_bytes[8:12] == b"WEBP" else 0):
        try:
            reader = _select_reader_class(header_bytes, file)(file)
        except UnidentifiedImageError as error:
            if formats.IMAGE_SIGNATURE_PATTERN.match(header_bytes):
                raise ValueError("its header is incomplete") from error
            raise PhotoError("not an image in a supported format") from error
    budget_megapixels = MEMORY_BUDGET_BYTES / reader.bytes_per_pixel / 1e6
    max_megapixels = min(MAX_MEGAPIXELS, int(budget_megapixels / 10) * 10)
    width, height = reader.stored_size
    if width * height > max_megapixels * 1e6:
        raise PhotoError(
            f"too large: {width} x {height} pixels exceeds the limit of {max_megapixels} "
            f"megapixels for this type of {reader.format_name}; save it at a smaller size"
        )
    return reader


def read_exif(file: IO[bytes]) -> Image.Exif:
    """Return the EXIF data of an image file. Its directories are read lazily from `file`."""
    if _is_raw(file.read(formats.SIGNATURE_BYTES), file):
        return read_raw_exif(file)
    file.seek(0)
    return open_reader(file).read_exif()


def decode_full_image(data: bytes | Image.Image) -> Image.Image:
    """Decode the pixels that detection sees, at full size and in display orientation.

    Args:
        data: The content of a file in any supported format, or a Pillow image, which is not
            modified. A RAW file's preview is enlarged to the full size if it is smaller.

    Returns:
        A new image in mode RGB or L, with any transparency composited onto white. Its `info` holds
        nothing but `icc_profile`, if the source has a profile for that mode.

    Raises:
        PhotoError: The data cannot be decoded.
    """
    if isinstance(data, bytes):
        reader = open_reader(io.BytesIO(data))
        byte_count = reader.required_bytes + FULL_IMAGE_BYTES_PER_PIXEL * math.prod(
            reader.stored_size
        )
    else:
        reader, byte_count = None, 0
    with reserve_memory(byte_count), translate_decoder_errors(byte_count):
        if reader:
            profile, raster = reader.read_icc_profile(), reader.decode_image(max_downscale_factor=1)
        else:
            assert isinstance(data, Image.Image)
            profile, raster = data.info.get("icc_profile") or b"", create_raster(data)
        pixels = raster.resize_image(raster.display_size)
        del reader, raster  # frees the decoder's copy before Pillow makes its own
        image = Image.fromarray(pixels)
    return attach_icc_profile(image, profile)


def create_memory_error() -> PhotoError:
    cause = "not enough free memory to decode it"
    return PhotoError(add_hints(cause, "close other programs", t"reduce {Argument('jobs')}"))


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert a failure to open or read a file to `PhotoError`."""
    try:
        yield
    except MemoryError as error:
        raise create_memory_error() from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise PhotoError(f"cannot be read: {cause.lower()}") from error


@contextmanager
def translate_decoder_errors(required_bytes: int = 0) -> Iterator[None]:
    """Convert any exception of a decoder to `PhotoError`.

    Most decoders report a failed allocation as a damaged file, so after a failure an allocation of
    `required_bytes` tells the two apart.
    """
    try:
        yield
    except PhotoError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or not can_allocate(required_bytes):
            raise create_memory_error() from error
        cause = getattr(error, "strerror", None) or error
        if error.args and isinstance(error.args[0], bytes):  # LibRaw
            cause = error.args[0].decode(errors="replace")
        cause = " ".join(str(cause).split())
        raise PhotoError(f"the file is truncated or damaged ({cause})") from error


def _select_reader_class(header_bytes: bytes, file: IO[bytes]) -> type[ImageReader]:
    if header_bytes.startswith(b"\xff\xd8\xff"):
        return JpegReader
    if _is_raw(header_bytes, file):
        return RawReader
    return HeifReader if formats.is_heic(header_bytes) else PillowReader


def _is_raw(header_bytes: bytes, file: IO[bytes]) -> bool:
    if formats.RAW_SIGNATURE_PATTERN.match(header_bytes):
        return True
    return bool(formats.TIFF_SIGNATURE_PATTERN.match(header_bytes)) and is_raw_tiff(file)
