"""The proposal stage: YuNet on the levels of an image pyramid, in tiles, and its output grids.

A prediction table has shape (n_cells, 15). Each row holds a cell's box width and height, its box
center and five landmarks as x and y, and its confidence.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from facecli.arrays import BoolArray, FloatArray, ImageArray
from facecli.detection.base import MAX_DUPLICATE_DISTANCE, Detection
from facecli.inference.runtime import Network
from facecli.media.geometry import create_transform, get_scale, transform_points
from facecli.media.image import DecodedImage, PyramidLevel

STRIDES_PIXELS = (8, 16, 32)
# Columns of a prediction table.
EXTENTS, CENTER, POINTS, CONFIDENCE = slice(0, 2), slice(2, 4), slice(2, 14), 14
# Cells are averaged if their center distance, in face sizes, and size ratio are in these ranges.
MAX_FUSION_DISTANCE = 0.2
FUSION_SIZE_RATIOS = (0.74, 1.35)

type Shape = tuple[int, int]  # height and width

# YuNet's confidence in LFW and ORL faces is high from about 14 to 224 px.
MAX_FACE_SIZE_PIXELS = 224
PYRAMID_STEP = 4
# A face of 14 px that lies between two cells may give no more than this confidence.
MIN_CELL_CONFIDENCE = 0.005
# Tiles fit the processor's cache. Each shape is a compiled network that takes as long to load as
# ten runs, so there are few: for thumbnails, coarse levels, web photos, video and phone photos.
_LANDSCAPE_TILE_SHAPES = ((128, 128), (160, 224), (224, 288), (288, 384), (384, 640), (448, 608))
TILE_SHAPES = sorted({*_LANDSCAPE_TILE_SHAPES, *((w, h) for h, w in _LANDSCAPE_TILE_SHAPES)})
# A face that is wider than the overlap may be cut by a seam, but is whole in the next level.
TILE_OVERLAP_PIXELS, SEAM_MARGIN_PIXELS = 32, 13
# The number of pixels that take as long as the fixed cost of one network run.
RUN_OVERHEAD_PIXEL_COUNT = 10_000
# A difference of fewer 8-bit values counts as no color, or as no texture.
MIN_CONTRAST = 4
# YuNet relies on skin color. These RGB gains double its recall of small gray faces, but lower its
# recall on WIDER FACE by 3 points. They are applied twice to a gray image, and once to a color
# image that is reduced by more than the factor below, whose smallest faces are barely detectable.
SKIN_COLOR_GAINS = np.array([1.15, 0.93, 0.9])
COLOR_GAIN_DOWNSCALE_FACTOR = 2.5


def predict_cells(network: Network, pixels: ImageArray, min_confidence: float) -> FloatArray:
    """Run `network` on RGB `pixels`, and return the table of cells above `min_confidence`."""
    confidences, regressions = network(pixels)
    [indices] = (confidences > min_confidence).nonzero()
    offsets, strides = _create_anchors(*pixels.shape[:2])
    table = np.empty((len(indices), 15))
    table[:, :CONFIDENCE] = regressions[indices]
    table[:, EXTENTS] = np.exp(table[:, EXTENTS])
    table[:, :CONFIDENCE] *= strides[indices]
    table[:, POINTS] += offsets[indices]
    table[:, CONFIDENCE] = confidences[indices]
    return table


def transform_predictions(table: FloatArray, transform: FloatArray) -> FloatArray:
    """Return a copy of `table` mapped through a 2 x 3 similarity transform."""
    table = table.copy()
    table[:, EXTENTS] *= get_scale(transform)
    table[:, POINTS] = transform_points(table[:, POINTS].reshape(-1, 2), transform).reshape(-1, 12)
    return table


def compute_sizes(table: FloatArray) -> FloatArray:
    return np.sqrt(table[:, 0] * table[:, 1])


def create_detection(row: FloatArray) -> Detection:
    width, height, x, y, *_, confidence = row.tolist()
    return Detection((x, y), width, height, row[4:CONFIDENCE].reshape(5, 2), confidence)


def fuse_predictions(table: FloatArray) -> Iterator[Detection]:
    """Apply weighted non-maximum suppression, lazily and in order of falling confidence.

    Each detection is the mean of a cell and its similar neighbors, weighted by squared confidence.
    It suppresses the cells around its center, except those of under half its size.
    """
    if not len(table):
        return
    (x, y), sizes = table[:, CENTER].T.copy(), compute_sizes(table)
    weights = table[:, CONFIDENCE] ** 2
    while weights[best := weights.argmax()]:
        distances = np.hypot(x - x[best], y - y[best]) / sizes[best]
        ratios = sizes / sizes[best]
        is_similar = (ratios > FUSION_SIZE_RATIOS[0]) & (ratios < FUSION_SIZE_RATIOS[1])
        [members] = (is_similar & (distances < MAX_FUSION_DISTANCE)).nonzero()
        row = weights[members] @ table[members] / weights[members].sum()
        row[CONFIDENCE] = table[best, CONFIDENCE]
        yield create_detection(row)
        weights *= (distances > MAX_DUPLICATE_DISTANCE) | (ratios < 0.5)


@lru_cache(maxsize=16)
def _create_anchors(height: int, width: int) -> tuple[FloatArray, FloatArray]:
    """Return each cell's top left corner, repeated to shape (n, 12), and its stride, (n, 1)."""
    grids = [
        np.mgrid[:height:stride, :width:stride][::-1].reshape(2, -1).T for stride in STRIDES_PIXELS
    ]
    strides = np.repeat(np.array(STRIDES_PIXELS, np.float32), [len(grid) for grid in grids])
    return np.tile(np.concatenate(grids, dtype=np.float32), 6), strides[:, None]


class ImagePyramid:
    """An image's levels, from the finest to one in which its largest face is detectable.

    Attributes:
        is_gray: Whether the image has no color.
    """

    def __init__(
        self, networks: Mapping[Shape, Network], image: DecodedImage, downscale_factor: float
    ) -> None:
        """`networks` holds YuNet for each of `TILE_SHAPES`."""
        self._networks = networks
        pixels = image.create_pyramid_level(downscale_factor).pixels
        self.is_gray = bool(np.ptp(pixels[::32, ::32], axis=2).mean() < MIN_CONTRAST)
        self._gain_exponent = 2 if self.is_gray else downscale_factor > COLOR_GAIN_DOWNSCALE_FACTOR
        self.levels = [PyramidLevel(self.apply_color_gain(pixels), downscale_factor)]
        while _needs_coarser_level(self.levels[-1].pixels.shape[:2]):
            self.levels.append(self.levels[-1].scale_down(PYRAMID_STEP))
        self._tables: dict[tuple[float, int], FloatArray] = {}

    def apply_color_gain(self, pixels: ImageArray) -> ImageArray:
        """Return RGB `pixels` of the image with the gains that the levels have."""
        return apply_skin_color_gain(pixels, self._gain_exponent)

    def scan_level(self, level: PyramidLevel, quarter_turns: int = 0) -> FloatArray:
        """Return the cached prediction table of `level`, in image coordinates.

        Args:
            level: One of `levels`, or a smaller copy of one.
            quarter_turns: The clockwise roll of the faces to find, in units of 90 degrees.
        """
        key = level.downscale_factor, quarter_turns
        if key not in self._tables:
            pixels = _rotate_counterclockwise(level.pixels, quarter_turns)
            height, width = level.pixels.shape[:2]
            transform = create_transform(
                source=(pixels.shape[1] / 2, pixels.shape[0] / 2),
                target=(width * level.downscale_factor / 2, height * level.downscale_factor / 2),
                scale=level.downscale_factor,
                angle=quarter_turns * math.pi / 2,
            )
            self._tables[key] = transform_predictions(self._scan_tiles(pixels), transform)
        return self._tables[key]

    def _scan_tiles(self, pixels: ImageArray) -> FloatArray:
        first_row, (end_row, end_column), has_texture = 0, pixels.shape[:2], None
        # Large faces have smooth skin, so a level without a coarser one is scanned whole.
        if _needs_coarser_level(pixels.shape[:2]):
            has_texture = _find_texture(pixels)
            rows = np.flatnonzero(has_texture.any(axis=1)).tolist() or [0]
            first_row = max(0, rows[0] - TILE_OVERLAP_PIXELS // 2)
            end_row = min(end_row, rows[-1] + TILE_OVERLAP_PIXELS // 2)
        shape = end_row - first_row, end_column
        height, width = tile_shape = _select_tile_shape(shape)
        corners = _list_tile_corners(shape, tile_shape)
        tables: list[FloatArray] = [np.empty((0, 15))]
        for top, left in corners:
            region = np.s_[first_row + top : first_row + top + height, left : left + width]
            if has_texture is not None and not has_texture[region].any():
                continue
            content, tile = pixels[region], np.zeros((height, width, 3), np.uint8)
            tile[: content.shape[0], : content.shape[1]] = content
            table = predict_cells(self._networks[tile_shape], tile, MIN_CELL_CONFIDENCE)
            if len(corners) > 1:  # Near a seam, the adjacent tile sees more of the face.
                x, y = table[:, CENTER].T
                is_at_seam = (left > 0) & (x < SEAM_MARGIN_PIXELS) | (top > 0) & (
                    y < SEAM_MARGIN_PIXELS
                )
                is_at_seam |= (left + width < shape[1]) & (x > width - SEAM_MARGIN_PIXELS)
                is_at_seam |= (top + height < shape[0]) & (y > height - SEAM_MARGIN_PIXELS)
                table = table[~is_at_seam]
            table[:, POINTS] += (left, first_row + top) * 6
            tables.append(table)
        return np.concatenate(tables)


def apply_skin_color_gain(pixels: ImageArray, exponent: float) -> ImageArray:
    """Multiply RGB `pixels` by `SKIN_COLOR_GAINS` to the power of `exponent`."""
    if not exponent:
        return pixels
    # OpenCV is six times slower with a matrix that is exactly diagonal.
    matrix = np.diag(SKIN_COLOR_GAINS**exponent) + 1e-5
    return np.asarray(cv2.transform(pixels, matrix), np.uint8)


def _rotate_counterclockwise(pixels: ImageArray, quarter_turns: int) -> ImageArray:
    if not quarter_turns:
        return pixels
    codes = cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE
    return np.asarray(cv2.rotate(pixels, codes[quarter_turns - 1]), np.uint8)


def _needs_coarser_level(shape: Shape) -> bool:
    """Return whether a face may be too large for the network or for the overlap of two tiles."""
    has_seams = len(_list_tile_corners(shape, _select_tile_shape(shape))) > 1
    return min(shape) > (2 * TILE_OVERLAP_PIXELS if has_seams else MAX_FACE_SIZE_PIXELS)


@lru_cache(maxsize=256)
def _select_tile_shape(shape: Shape) -> Shape:
    """Return the tile shape that covers `shape` in the least time."""

    def estimate_cost(tile_shape: Shape) -> int:
        tile_count = len(_list_tile_corners(shape, tile_shape))
        return tile_count * (math.prod(tile_shape) + RUN_OVERHEAD_PIXEL_COUNT)

    return min(TILE_SHAPES, key=estimate_cost)


def _list_tile_corners(shape: Shape, tile_shape: Shape) -> list[tuple[int, ...]]:
    """Return the top and left of each tile."""
    starts = (
        range(0, max(1, length - TILE_OVERLAP_PIXELS), tile_length - TILE_OVERLAP_PIXELS)
        for length, tile_length in zip(shape, tile_shape)
    )
    return list(product(*starts))


def _find_texture(pixels: ImageArray) -> BoolArray:
    """Return a mask that is false on plain sky or wall, which cannot hold a small face."""
    green = cv2.extractChannel(pixels, 1)
    band_pass = cv2.absdiff(cv2.blur(green, (3, 3)), cv2.blur(green, (7, 7)))
    return np.asarray(band_pass >= MIN_CONTRAST)
