"""Decoded pixels in stored orientation, and resampling from them in display coordinates.

Only the pixels that a caller requests are oriented and converted. Coordinates are continuous, with
(0, 0) at the top left corner of the first pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np
from PIL import Image

from facecli.arrays import FloatArray, ImageArray
from facecli.media.geometry import get_scale, warp_image
from facecli.media.orientation import Orientation, Size

type Bounds = tuple[int, int, int, int]  # (left, top, right, bottom) in pixels

# A Pillow image is copied to an array, of which regions are then views, if that costs less than a
# few cropped copies, or if all of it is requested anyway and the copy's memory is negligible.
MAX_EAGER_COPY_PIXEL_COUNT = 100_000
MAX_RETAINED_COPY_PIXEL_COUNT = 4_000_000


class PixelBuffer(Protocol):
    """A decoder's output, in whichever layout the decoder produces."""

    @property
    def size(self) -> Size: ...

    def read_region(self, bounds: Bounds, block_size: int) -> ImageArray:
        """Return the pixels in `bounds`, averaged over square blocks of `block_size` pixels.

        Returns:
            RGB of shape (H, W, 3) or gray of shape (H, W). Partial blocks may be dropped.
        """

    def read_resized(self, size: Size, *, antialias: bool) -> ImageArray:
        """Return the whole buffer at `size`, filtered as `resize_pixels` does."""


def resize_pixels(pixels: ImageArray, size: Size, *, antialias: bool = False) -> ImageArray:
    """Resize `pixels`, of shape (H, W) or (H, W, C), to `size`.

    They are averaged by a power of two. The remaining factor, which is below 2, is interpolated
    bilinearly, or with `antialias` by the slower area filter.
    """
    while _select_block_size(pixels.shape[1::-1], size) > 1:
        half_size = [(side + 1) // 2 for side in pixels.shape[1::-1]]
        pixels = np.asarray(cv2.resize(pixels, half_size), np.uint8)
    if pixels.shape[1::-1] == size:
        return pixels
    interpolation = cv2.INTER_AREA if antialias and pixels.shape[1] > size[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, size, interpolation=interpolation), np.uint8)


class PillowBuffer:
    """A `PixelBuffer` over a Pillow image in mode RGB or L."""

    def __init__(self, image: Image.Image) -> None:
        self._image, self.size = image, image.size
        self._array: ImageArray | None = None

    def read_region(self, bounds: Bounds, block_size: int) -> ImageArray:
        if block_size > 1:
            return np.asarray(self._image.reduce(block_size, bounds))
        is_whole = bounds == (0, 0, *self.size)
        if self._array is None:
            max_count = MAX_RETAINED_COPY_PIXEL_COUNT if is_whole else MAX_EAGER_COPY_PIXEL_COUNT
            if math.prod(self.size) > max_count:
                return np.asarray(self._image if is_whole else self._image.crop(bounds))
            self._array = np.asarray(self._image)
        left, top, right, bottom = bounds
        return self._array[top:bottom, left:right]

    def read_resized(self, size: Size, *, antialias: bool) -> ImageArray:
        # Pillow averages first, so that only the reduced pixels are copied into an array.
        pixels = self.read_region((0, 0, *self.size), _select_block_size(self.size, size))
        return resize_pixels(pixels, size, antialias=antialias)


@dataclass(frozen=True)
class Raster:
    """A pixel buffer and its position in the full-size image.

    Attributes:
        buffer: The pixels, in stored orientation.
        orientation: The transform from stored to display pixels.
        stored_size: The size of the full image, before orientation.
        downscale_factors: Full-size pixels per buffer pixel, along the stored x and y axes.
        first_row: The buffer's offset in full-size rows, if it holds only a band of the image.
    """

    buffer: PixelBuffer
    orientation: Orientation
    stored_size: Size
    downscale_factors: tuple[float, float] = (1, 1)
    first_row: float = 0

    @property
    def display_size(self) -> Size:
        return self.orientation.transform_size(self.stored_size)

    @property
    def downscale_factor(self) -> float:
        return max(self.downscale_factors)

    def resize_image(self, display_size: Size, *, antialias: bool = False) -> ImageArray:
        """Return the whole image at `display_size`, in RGB (H, W, 3) or gray (H, W)."""
        size = self.orientation.transform_size(display_size)
        pixels = self.buffer.read_resized(size, antialias=antialias)
        return self.orientation.transform_pixels(pixels)

    def warp_patch(self, patch_to_image: FloatArray, side: int) -> ImageArray:
        """Sample a square patch, which is black outside the image.

        Args:
            patch_to_image: The (2, 3) similarity transform from patch to display coordinates.
            side: The patch's width and height in pixels.

        Returns:
            RGB of shape (side, side, 3) or gray of shape (side, side).
        """
        matrix = self._compose_transform(patch_to_image)
        # Average first, because bilinear sampling alone aliases at steps above about 1.75.
        block_size = max(1, int(get_scale(matrix) + 0.25))
        left, right = _find_extent(matrix[0], side, 2 * block_size, self.buffer.size[0])
        top, bottom = _find_extent(matrix[1], side, 2 * block_size, self.buffer.size[1])
        region = self.buffer.read_region((left, top, right, bottom), block_size)
        matrix[:, 2] -= left, top
        return warp_image(region, matrix / block_size, (side, side))

    def find_stored_rows(self, patch_to_image: FloatArray, side: int) -> range:
        """Return the rows of the full-size stored image that `warp_patch` would sample."""
        y_row = self._compose_transform(patch_to_image)[1] * self.downscale_factors[1]
        y_row[2] += self.first_row
        margin = 2 * math.ceil(self.downscale_factor)
        return range(*_find_extent(y_row, side, margin, self.stored_size[1]))

    def _compose_transform(self, patch_to_image: FloatArray) -> FloatArray:
        """Return a new (2, 3) matrix from patch to buffer coordinates."""
        matrix = self._display_to_buffer[:, :2] @ patch_to_image
        matrix[:, 2] += self._display_to_buffer[:, 2]
        return matrix

    @cached_property
    def _display_to_buffer(self) -> FloatArray:
        x_factor, y_factor = self.downscale_factors
        stored_to_buffer = np.array(
            [[1 / x_factor, 0, 0], [0, 1 / y_factor, -self.first_row / y_factor]]
        )
        display_to_stored = self.orientation.build_display_to_stored_matrix(self.stored_size)
        return np.asarray(stored_to_buffer @ display_to_stored, float)


def _select_block_size(source_size: Sequence[int], size: Size) -> int:
    """Return the largest power of two that reduces `source_size` to no less than `size`."""
    factor = min((source_side + 1) // side for source_side, side in zip(source_size, size))
    return 1 << (max(1, min(factor, *source_size)).bit_length() - 1)


def _find_extent(matrix_row: FloatArray, side: int, margin: int, limit: int) -> tuple[int, int]:
    """Return the non-empty interval within [0, `limit`] that a patch covers along one axis."""
    x_step, y_step, offset = matrix_row.tolist()
    center = offset + (x_step + y_step) * side / 2
    radius = (abs(x_step) + abs(y_step)) * side / 2 + margin
    start = min(max(0, math.floor(center - radius)), limit - 1)
    return start, max(start + 1, min(limit, math.ceil(center + radius)))
