"""Decoding of HEVC tiles into 8-bit YCbCr planes, and conversion of regions of them to RGB."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import av
import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.media.orientation import Size
from facecli.media.raster import Bounds, resize_pixels

# Above this bit rate the deblocking and SAO filters change pixels by well under one level (a PSNR
# of 60 dB on iPhone files), so analysis skips them.
MIN_UNFILTERED_BITS_PER_PIXEL = 0.6
MAX_TILE_PADDING_PIXELS = 128  # that an encoder may add to a tile's declared width and height

# The weights of red and blue in luma, by the MatrixCoefficients code of ITU-T H.273.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
BT601_LUMA_WEIGHTS = (0.299, 0.114)
GBR_MATRIX_CODE, YCGCO_MATRIX_CODE = 0, 8


class ColorEncoding(NamedTuple):
    """How YCbCr values represent RGB, in the terms of ITU-T H.273."""

    matrix_code: int
    is_full_range: bool

    def build_rgb_matrix(self) -> FloatArray:
        """Return the (3, 4) affine matrix from 8-bit (Y, Cb, Cr, 1) to RGB."""
        black_level, luma_gain, chroma_gain = (
            (0, 1, 1) if self.is_full_range else (16, 255 / 219, 255 / 224)
        )
        if self.matrix_code == GBR_MATRIX_CODE:
            matrix, offsets = luma_gain * np.eye(3)[[2, 0, 1]], (black_level,) * 3
            return np.column_stack([matrix, -matrix @ offsets])
        if self.matrix_code == YCGCO_MATRIX_CODE:
            matrix = np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]])
        else:
            red, blue = LUMA_WEIGHTS.get(self.matrix_code, BT601_LUMA_WEIGHTS)
            green, cr_to_red, cb_to_blue = 1 - red - blue, 2 * (1 - red), 2 * (1 - blue)
            green_row = [1, -cb_to_blue * blue / green, -cr_to_red * red / green]
            matrix = np.array([[1, 0, cr_to_red], green_row, [1, cb_to_blue, 0]])
        matrix *= luma_gain, chroma_gain, chroma_gain
        return np.column_stack([matrix, -matrix @ (black_level, 128, 128)])


class Tile(NamedTuple):
    """One coded image: the payload of its `hvcC` property, and the parts of its bitstream."""

    configuration: memoryview
    extents: list[memoryview]


@dataclass(frozen=True)
class YCbCrBuffer:
    """A `PixelBuffer` that downscales the planes before it converts them.

    Attributes:
        planes: Y alone, or Y, Cb and Cr, each of shape (H, W).
        chroma_steps: Luma samples per chroma sample along x and y.
        encoding: The meaning of the values.
        crop: The part of the planes that is the image.
    """

    planes: list[ImageArray]
    chroma_steps: tuple[int, int]
    encoding: ColorEncoding
    crop: Bounds

    @property
    def size(self) -> Size:
        left, top, right, bottom = self.crop
        return right - left, bottom - top

    def read_region(self, bounds: Bounds, block_size: int) -> ImageArray:
        left, top, right, bottom = bounds
        width, height = max(1, (right - left) // block_size), max(1, (bottom - top) // block_size)
        right, bottom = (
            min(right, left + width * block_size),
            min(bottom, top + height * block_size),
        )
        return self._convert_region((left, top, right, bottom), (width, height), antialias=False)

    def read_resized(self, size: Size, *, antialias: bool) -> ImageArray:
        return self._convert_region((0, 0, *self.size), size, antialias=antialias)

    def slice_planes(self, bounds: Bounds) -> list[ImageArray]:
        """Return a view of each plane for `bounds`, which are in luma samples within the crop."""
        left, top, right, bottom = map(operator.add, bounds, self.crop[:2] * 2)
        return [
            plane[
                top // y_step : math.ceil(bottom / y_step),
                left // x_step : math.ceil(right / x_step),
            ]
            for plane, (x_step, y_step) in zip(self.planes, [(1, 1), *[self.chroma_steps] * 2])
        ]

    def _convert_region(self, bounds: Bounds, size: Size, *, antialias: bool) -> ImageArray:
        planes = [
            resize_pixels(plane, size, antialias=antialias) for plane in self.slice_planes(bounds)
        ]
        matrix = self.encoding.build_rgb_matrix()
        if len(planes) == 1:
            black_level, gain = (0, 1) if self.encoding.is_full_range else (16, 255 / 219)
            matrix = np.array([[gain, -gain * black_level]], float)
        return np.asarray(cv2.transform(cv2.merge(planes), matrix), np.uint8)


def decode_grid(
    tiles: Sequence[Tile], tile_size: Size, image_size: Size, *, full_quality: bool
) -> YCbCrBuffer:
    """Decode `tiles`, in row-major order, into one image.

    Args:
        tiles: Exactly as many as cover `image_size`.
        tile_size: The size of every tile.
        image_size: The size of the result, which cuts off the last column and row of tiles.
        full_quality: Apply the in-loop filters at any bit rate.

    Returns:
        The planes, with the color encoding that the bitstream declares.

    Raises:
        av.FFmpegError, ValueError: A tile is corrupt, or differs from the others in format.
    """
    (tile_width, tile_height), (width, height) = tile_size, image_size
    bits_per_pixel = (
        8 * sum(len(extent) for tile in tiles for extent in tile.extents) / (width * height)
    )
    skips_filters = not full_quality and bits_per_pixel >= MIN_UNFILTERED_BITS_PER_PIXEL
    max_pixel_count = (tile_width + MAX_TILE_PADDING_PIXELS) * (
        tile_height + MAX_TILE_PADDING_PIXELS
    )
    options = {
        "err_detect": "explode",
        "max_pixels": str(max_pixel_count),
        "skip_loop_filter": "all" if skips_filters else "default",
    }
    positions = itertools.product(range(0, height, tile_height), range(0, width, tile_width))
    frames = _decode_tiles(tiles, options)
    first_frame = next(frames)
    buffer, pixel_format = _allocate_buffer(first_frame, image_size), first_frame.format
    bit_depth = pixel_format.components[0].bits
    dtype = np.uint16 if bit_depth > 8 else np.uint8
    for (top, left), frame in zip(positions, itertools.chain([first_frame], frames), strict=True):
        if frame.format.name != pixel_format.name:
            raise ValueError("its tiles differ in pixel format")
        targets = buffer.slice_planes((left, top, left + tile_width, top + tile_height))
        for target, plane in zip(targets, frame.planes):
            rows: np.ndarray = np.frombuffer(plane, dtype).reshape(plane.height, -1)
            samples = rows[: target.shape[0], : min(plane.width, target.shape[1])]
            if bit_depth > 8:
                target[:] = cv2.convertScaleAbs(samples, alpha=2 ** (8 - bit_depth))
            else:
                target[:] = samples
    return buffer


def _decode_tiles(tiles: Sequence[Tile], options: dict[str, str]) -> Iterator[av.VideoFrame]:
    """Yield one frame per tile. No demuxer is involved, so FFmpeg cannot open a file or URL."""
    for configuration, group in itertools.groupby(tiles, lambda tile: tile.configuration):
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata, decoder.options = bytes(configuration), dict(options)
        decoder.thread_count = 1  # images are already distributed over the cores
        for tile in group:
            frames = decoder.decode(av.Packet(b"".join(tile.extents))) + decoder.decode(None)
            decoder.flush_buffers()
            if not frames or frames[0].is_corrupt:
                raise ValueError("a tile cannot be decoded")
            yield frames[0]


def _allocate_buffer(frame: av.VideoFrame, image_size: Size) -> YCbCrBuffer:
    width, height = image_size
    x_step, y_step = 2 // frame.format.chroma_width(2), 2 // frame.format.chroma_height(2)
    chroma_shape = -(-height // y_step), -(-width // x_step)
    shapes = [(height, width), chroma_shape, chroma_shape][: len(frame.planes)]
    is_full_range = frame.color_range != av.video.reformatter.ColorRange.MPEG
    encoding = ColorEncoding(frame.colorspace, is_full_range)
    planes = [np.empty(shape, np.uint8) for shape in shapes]
    return YCbCrBuffer(planes, (x_step, y_step), encoding, (0, 0, width, height))
