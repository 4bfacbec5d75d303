"""The formats that Pillow decodes: PNG, WebP, TIFF, BMP, GIF, Netpbm, AVIF and JPEG."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError
lazy from PIL import IptcImagePlugin, TiffImagePlugin

from facecli.media.conversion import OUTLIER_FRACTION, convert_to_rgb_or_gray, convert_to_uint8
from facecli.media.orientation import Orientation
from facecli.media.raster import PillowBuffer, Raster
from facecli.media.readers.base import ImageReader, IptcDatasets

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
TIFF_FLOAT_SAMPLE_FORMAT = 3

# Peak memory of decoding and detection, measured for each decoder.
BYTES_PER_PIXEL_BY_MODE = {"L": 3, "RGB": 6, "I;16": 8, "I;16B": 8, "I": 14, "F": 14}
CONVERTED_BYTES_PER_PIXEL = 10
DEEP_COLOR_BYTES_PER_PIXEL = 14
EXTRA_BYTES_PER_PIXEL_BY_FORMAT = {"TIFF": 2, "AVIF": 6, "WEBP": 9, "float TIFF": 18}


class _PixelLimit:
    """Suspends Pillow's process-wide pixel limit while an image above it is opened or decoded.

    Phones exceed Pillow's default, and `decoding.open_reader` applies a limit of its own. The host
    program's value is restored when the last thread leaves, and smaller images never change it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspension_count = 0
        self._host_limit: int | None = None

    @contextmanager
    def allow_pixel_count(self, pixel_count: float) -> Iterator[None]:
        with self._lock:
            if not self._suspension_count:
                self._host_limit = Image.MAX_IMAGE_PIXELS
            # Pillow's AVIF decoder stops at half of the limit.
            is_exceeded = self._host_limit is not None and 2 * pixel_count > self._host_limit
            if is_exceeded:
                self._suspension_count += 1
                Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            if is_exceeded:
                with self._lock:
                    self._suspension_count -= 1
                    if not self._suspension_count:
                        Image.MAX_IMAGE_PIXELS = self._host_limit


_pixel_limit = _PixelLimit()


def read_exif_orientation(image: Image.Image) -> Orientation:
    """Return the EXIF orientation of `image`, ignoring malformed EXIF as viewers do."""
    with suppress(Exception):
        return Orientation.from_exif(image.getexif().get(ExifTags.Base.Orientation))
    return Orientation()


def create_raster(image: Image.Image) -> Raster:
    """Wrap `image` at full size, with its EXIF orientation. The input is not modified."""
    image.load()
    buffer = PillowBuffer(convert_to_rgb_or_gray(image))
    return Raster(buffer, read_exif_orientation(image), buffer.size)


def read_tiff_tags(file: IO[bytes]) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Return the first directory of a TIFF file. Raise SyntaxError for any other format."""
    file.seek(0)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
    file.seek(tags.next or 0)
    tags.load(file)
    return tags


class PillowReader(ImageReader):
    """Reads a file through Pillow. Raises `UnidentifiedImageError` for an unknown format."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._image = self._open_image(file)
        self.format_name = self._image.format or ""
        self.stored_size = self._image.size
        if self.format_name == "TIFF":  # Pillow reports its display size
            self.stored_size = self.orientation.transform_size(self._image.size)
        self._is_deep_color = self._image.mode in ("RGB", "RGBA") and any(
            ";16" in str(tile.args) for tile in self._image.tile
        )
        self.bytes_per_pixel = self._estimate_bytes_per_pixel()

    @cached_property
    def orientation(self) -> Orientation:
        return read_exif_orientation(self._image)

    @property
    def has_multiple_frames(self) -> bool:
        if self.format_name == "TIFF":
            with _pixel_limit.allow_pixel_count(math.inf):
                pages = ImageSequence.Iterator(self._open_image(io.BytesIO(self.content)))
                # Bit 0 of NewSubfileType marks a reduced-resolution copy of another page.
                subfile_types = [
                    page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in pages
                ]
            return any(not subfile_type & 1 for subfile_type in subfile_types[1:])
        # The further images of an MPO file are previews, gain maps or a second viewpoint.
        return self.format_name != "MPO" and bool(getattr(self._image, "is_animated", False))

    def decode_image(self, max_downscale_factor: float = math.inf) -> Raster:
        image: Image.Image = self._image
        with _pixel_limit.allow_pixel_count(math.prod(self.stored_size)):
            image.load()
        # Pillow orients a TIFF as it loads, and then removes the tag.
        orientation = read_exif_orientation(image)
        if self._is_deep_color and _has_unused_high_bits(image):
            content = self.content
            image.close()
            image = _decode_with_opencv(content)
        buffer = PillowBuffer(convert_to_rgb_or_gray(image))
        return Raster(buffer, orientation, buffer.size)

    def read_exif(self) -> Image.Exif:
        return self._image.getexif()

    def read_xmp(self) -> bytes:
        if self.format_name == "PNG" and "xmp" not in self._image.info:
            self._image.load()  # the chunk may follow the pixel data
        packet = self._image.info.get("xmp")
        return packet if isinstance(packet, bytes) else b""

    def read_icc_profile(self) -> bytes:
        profile = self._image.info.get("icc_profile")
        return profile if isinstance(profile, bytes) else b""

    def read_iptc(self) -> IptcDatasets:
        return IptcImagePlugin.getiptcinfo(self._image) or {}

    @staticmethod
    def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
        try:
            return Image.open(file, formats=PILLOW_FORMATS)
        except Image.DecompressionBombError, Image.DecompressionBombWarning:
            with _pixel_limit.allow_pixel_count(math.inf):
                return Image.open(file, formats=PILLOW_FORMATS)
        except UnidentifiedImageError:
            with suppress(SyntaxError):
                return _FloatColorTiff(file)
            raise

    def _estimate_bytes_per_pixel(self) -> float:
        if self._is_deep_color:
            return DEEP_COLOR_BYTES_PER_PIXEL
        mode = self._image.mode
        has_color_key = mode in ("L", "RGB") and self._image.has_transparency_data
        byte_count = BYTES_PER_PIXEL_BY_MODE.get(mode, CONVERTED_BYTES_PER_PIXEL)
        extra_byte_count = EXTRA_BYTES_PER_PIXEL_BY_FORMAT.get(self.format_name, 0)
        return (CONVERTED_BYTES_PER_PIXEL if has_color_key else byte_count) + extra_byte_count


def _has_unused_high_bits(image: Image.Image) -> bool:
    """Whether 16-bit color samples, of which Pillow keeps the high byte, stay within 14 bits."""
    counts = np.reshape(image.histogram(), (-1, 256))[:3]
    return bool(counts[:, 64:].sum() <= OUTLIER_FRACTION * counts.sum())


def _decode_with_opencv(content: bytes) -> Image.Image:
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("the pixel data cannot be decoded")
    return Image.fromarray(convert_to_uint8(values[..., 2::-1] if values.ndim == 3 else values))


class _FloatColorTiff(ImageFile.ImageFile):
    """A color TIFF with floating-point samples, which HDR programs write and Pillow rejects."""

    format = "float TIFF"

    def _open(self) -> None:
        assert self.fp
        tags = read_tiff_tags(self.fp)
        if TIFF_FLOAT_SAMPLE_FORMAT not in tags.get(ExifTags.Base.SampleFormat, ()):
            raise SyntaxError("SampleFormat is not floating point")
        self._mode = "RGB"
        self._size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]

    def load(self) -> Any:
        if self.fp:
            self.fp.seek(0)
            image = _decode_with_opencv(self.fp.read()).convert("RGB")
            self.im, self._size, self.fp = image.im, image.size, None
        return Image.Image.load(self)
