"""The eight EXIF orientations, and the mapping between stored and display coordinates."""

from typing import NamedTuple

lazy import cv2
lazy import numpy as np

from facecli.arrays import FloatArray, ImageArray

type Size = tuple[int, int]  # (width, height) in pixels


class NormalizedBox(NamedTuple):
    """A box in fractions of the image's width and height, from its top left corner."""

    left: float
    top: float
    width: float
    height: float

    def clip_to_image(self) -> NormalizedBox:
        """Return the part inside the image. If there is none, a side is not positive."""
        return self._compute_intersection(NormalizedBox(0, 0, 1, 1))

    def compute_overlap_coefficient(self, other: NormalizedBox) -> float:
        """Return the intersection over the smaller area.

        Unlike IoU, it stays high when two programs draw boxes of different sizes around one face.
        """
        intersection = self._compute_intersection(other)
        if min(intersection.width, intersection.height) <= 0:
            return 0.0
        smaller_area = min(self.width * self.height, other.width * other.height)
        return intersection.width * intersection.height / smaller_area

    def _compute_intersection(self, other: NormalizedBox) -> NormalizedBox:
        left, top = max(self.left, other.left), max(self.top, other.top)
        right = min(self.left + self.width, other.left + other.width)
        bottom = min(self.top + self.height, other.top + other.height)
        return NormalizedBox(left, top, right - left, bottom - top)


class Orientation(NamedTuple):
    """The transform from stored to display pixels: a transposition, followed by flips."""

    swaps_axes: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def from_exif(cls, value: object) -> Orientation:
        """Convert an EXIF Orientation tag. Like viewers, treat any value outside 1-8 as 1."""
        return cls(value in (5, 6, 7, 8), value in (2, 3, 6, 7), value in (3, 4, 7, 8))

    def rotate_counterclockwise(self) -> Orientation:
        """Return this orientation followed by a quarter turn of the displayed image."""
        return Orientation(not self.swaps_axes, self.flips_y, not self.flips_x)

    def apply_mirror(self, *, horizontally: bool) -> Orientation:
        """Return this orientation followed by a flip of the displayed image."""
        flips_x, flips_y = self.flips_x ^ horizontally, self.flips_y ^ (not horizontally)
        return Orientation(self.swaps_axes, flips_x, flips_y)

    def transform_size(self, size: Size) -> Size:
        """Convert a stored size to a display size, or the reverse."""
        return size[::-1] if self.swaps_axes else size

    def transform_pixels(self, pixels: ImageArray) -> ImageArray:
        """Convert stored `pixels`, of shape (H, W) or (H, W, C), to display pixels."""
        if self.swaps_axes:
            pixels = np.asarray(cv2.transpose(pixels), np.uint8)
        if self.flips_x or self.flips_y:
            flip_code = -1 if self.flips_x and self.flips_y else int(self.flips_x)
            pixels = np.asarray(cv2.flip(pixels, flip_code), np.uint8)
        return pixels

    def to_display(self, stored_box: NormalizedBox) -> NormalizedBox:
        return self._flip_box(self._transpose_box(stored_box))

    def to_stored(self, display_box: NormalizedBox) -> NormalizedBox:
        return self._transpose_box(self._flip_box(display_box))

    def build_display_to_stored_matrix(self, stored_size: Size) -> FloatArray:
        """Return the (3, 3) affine matrix on (x, y, 1), with (0, 0) at the image's corner."""
        width, height = self.transform_size(stored_size)
        x_row = (-1, 0, width) if self.flips_x else (1, 0, 0)
        y_row = (0, -1, height) if self.flips_y else (0, 1, 0)
        return np.array(
            [*((y_row, x_row) if self.swaps_axes else (x_row, y_row)), (0, 0, 1)], float
        )

    def _transpose_box(self, box: NormalizedBox) -> NormalizedBox:
        return NormalizedBox(box.top, box.left, box.height, box.width) if self.swaps_axes else box

    def _flip_box(self, box: NormalizedBox) -> NormalizedBox:
        left = 1 - box.left - box.width if self.flips_x else box.left
        top = 1 - box.top - box.height if self.flips_y else box.top
        return NormalizedBox(left, top, box.width, box.height)
