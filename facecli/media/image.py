"""A decoded image, at no more resolution than each use of it needs."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from facecli.arrays import FloatArray, ImageArray
from facecli.media.conversion import attach_icc_profile
from facecli.media.decoding import (
    create_memory_error,
    open_reader,
    translate_decoder_errors,
)
from facecli.media.geometry import get_scale
from facecli.media.memory_budget import reserve_memory
from facecli.media.readers.base import ImageReader
from facecli.media.readers.pillow import create_raster

MAX_UPSCALE_FACTOR = 1.3  # of a reduced decoding, beyond which the lost detail justifies another


@dataclass(frozen=True)
class PyramidLevel:
    """RGB `pixels` of a whole image, `downscale_factor` times smaller than full size."""

    pixels: ImageArray
    downscale_factor: float

    @property
    def longer_side(self) -> int:
        return int(max(self.pixels.shape[:2]))

    def scale_down(self, factor: float) -> PyramidLevel:
        """Reduce in steps of at most 2, at which bilinear resizing is fast and does not alias."""
        pixels, remaining_factor = self.pixels, factor
        while remaining_factor > 1:
            step = min(2, remaining_factor)
            height, width = (max(1, round(side / step)) for side in pixels.shape[:2])
            pixels = np.asarray(cv2.resize(pixels, (width, height)), np.uint8)
            remaining_factor /= step
        return PyramidLevel(pixels, self.downscale_factor * factor)


class DecodedImage:
    """An image in display orientation. All coordinates are in full-size display pixels.

    Use `open_image` for a file's content, which also reserves the memory.

    Args:
        source: A file's content or reader, or a Pillow image, which is not modified.
        is_upright: The orientation is known to be right, as in a video frame, so detectors
            need not search for rotated faces.
        max_downscale_factor: Bounds the reduction of the first decoding pass. It saves a second
            pass if the whole image is known to be needed in that much detail.

    Attributes:
        source_downscale_factor: Full-size pixels per decoded pixel at the finest detail. It
            exceeds 1 only for a RAW file's preview or half-size development.

    Raises:
        PhotoError: `source` cannot be decoded.
    """

    def __init__(
        self,
        source: bytes | ImageReader | Image.Image,
        *,
        is_upright: bool = False,
        max_downscale_factor: float = math.inf,
    ) -> None:
        self.is_upright = is_upright
        self.source_downscale_factor = 1.0
        self._detail_reader: ImageReader | None = None
        if isinstance(source, Image.Image):
            with translate_decoder_errors():
                self._raster = create_raster(source)
            self._icc_profile = source.info.get("icc_profile") or b""
        else:
            reader = open_reader(io.BytesIO(source)) if isinstance(source, bytes) else source
            with translate_decoder_errors(reader.required_bytes):
                self._raster = reader.decode_image(max_downscale_factor)
                self._icc_profile = reader.read_icc_profile()
            self.source_downscale_factor = reader.source_downscale_factor
            if round(self._raster.downscale_factor / reader.source_downscale_factor) > 1:
                self._detail_reader = reader
        self.width, self.height = self._raster.display_size

    def create_pyramid_level(self, downscale_factor: float) -> PyramidLevel:
        """Return the whole image in RGB, `downscale_factor` times smaller."""
        return PyramidLevel(
            self._resize_to_rgb(1 / downscale_factor, antialias=False), downscale_factor
        )

    def resize_for_display(self, scale: float) -> Image.Image:
        """Return an antialiased RGB copy at `scale` times the full size, with its ICC profile."""
        image = Image.fromarray(self._resize_to_rgb(scale, antialias=True))
        return attach_icc_profile(image, self._icc_profile)

    def extract_patch(self, transform: FloatArray, side: int, *, sharp: bool = True) -> ImageArray:
        """Sample a square patch, which is black outside the image.

        Args:
            transform: The 2 x 3 similarity transform from patch to image coordinates.
            side: The patch's width and height in pixels.
            sharp: Decode part of the file again if `has_more_detail(transform)`.

        Returns:
            RGB of shape (side, side, 3).
        """
        if not (sharp and self._detail_reader and self.has_more_detail(transform)):
            return _convert_to_rgb(self._raster.warp_patch(transform, side))
        rows = self._raster.find_stored_rows(transform, side)
        with translate_decoder_errors(self._detail_reader.required_bytes):
            band = self._detail_reader.decode_rows(rows, get_scale(transform) * MAX_UPSCALE_FACTOR)
        if (sharp_patch := band.warp_patch(transform, side)).ndim == 3:
            return sharp_patch
        # The band is luminance only, so add its detail to the colors of the reduced image.
        color_patch = _convert_to_rgb(self._raster.warp_patch(transform, side))
        detail = sharp_patch.astype(np.int16) - cv2.cvtColor(color_patch, cv2.COLOR_RGB2GRAY)
        return np.asarray((color_patch + detail[..., None]).clip(0, 255), np.uint8)

    def has_more_detail(self, transform: FloatArray) -> bool:
        """Whether a sharp patch at the scale of `transform` needs a second decoding pass."""
        max_downscale_factor = get_scale(transform) * MAX_UPSCALE_FACTOR
        return bool(self._detail_reader) and self._raster.downscale_factor > max_downscale_factor

    def _resize_to_rgb(self, scale: float, *, antialias: bool) -> ImageArray:
        size = max(1, round(self.width * scale)), max(1, round(self.height * scale))
        is_below_half_size = round(self._raster.downscale_factor / self.source_downscale_factor) > 2
        if (
            self._detail_reader
            and is_below_half_size
            and self._raster.downscale_factor * scale > MAX_UPSCALE_FACTOR
        ):
            with translate_decoder_errors(self._detail_reader.required_bytes):
                self._raster = self._detail_reader.decode_image(max_downscale_factor=2)
        try:
            return _convert_to_rgb(self._raster.resize_image(size, antialias=antialias))
        except (MemoryError, cv2.error) as error:
            raise create_memory_error() from error

    def _release_pixels(self) -> None:
        del self._raster, self._detail_reader


@contextmanager
def open_image(
    data: bytes | Image.Image, *, max_downscale_factor: float = math.inf
) -> Iterator[DecodedImage]:
    """Decode `data` within the memory budget. The image's pixels are freed when the block ends.

    Args:
        data: The content of a file in any supported format, or a Pillow image.
        max_downscale_factor: As for `DecodedImage`.

    Raises:
        PhotoError: `data` cannot be decoded.
    """
    if not isinstance(data, bytes):
        yield DecodedImage(data)
        return
    reader = open_reader(io.BytesIO(data))
    with reserve_memory(reader.required_bytes + len(data)):
        image = DecodedImage(reader, max_downscale_factor=max_downscale_factor)
        del reader  # it may hold the pixels as they were before conversion
        try:
            yield image
        finally:
            image._release_pixels()


def _convert_to_rgb(pixels: ImageArray) -> ImageArray:
    is_gray = pixels.ndim == 2
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8) if is_gray else pixels
