"""The area that hides a face, and the styles that fill it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from facecli.arrays import ImageArray
from facecli.detection.base import Detection
from facecli.options import RedactionStyle

# What a head adds to a detection box, which spans the cheeks and runs from forehead to chin. The
# first is a fraction of the box's width, and the others are fractions of its height.
SIDE_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.25, 0.4, 0.12
MIN_FACE_ASPECT_RATIO = 0.8  # width to height; a profile's box is narrower and omits the ear
# `pixelate` and `blur` keep this many colors along each side of a mask, whatever its size, so about
# two lie across the face. `benchmarks/redaction.py` measures how much identity remains.
GRID_CELL_COUNT = 4
BLUR_GRID_SIDE_PIXELS = 64  # the resolution at which `blur` smooths the cells


class Rectangle(NamedTuple):
    """Axis-aligned edges in pixels. They may lie outside the image."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_center(
        cls, center: tuple[float, float], size: tuple[float, float], roll: float
    ) -> Rectangle:
        """Return the bounds of a rectangle of `size` (width, height) rotated by `roll` radians."""
        cosine, sine = abs(math.cos(roll)), abs(math.sin(roll))
        x_radius = (size[0] * cosine + size[1] * sine) / 2
        y_radius = (size[0] * sine + size[1] * cosine) / 2
        x, y = center
        return cls(x - x_radius, y - y_radius, x + x_radius, y + y_radius)

    @property
    def center(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    @property
    def size(self) -> float:
        """The geometric mean of width and height."""
        return math.sqrt((self.right - self.left) * (self.bottom - self.top))

    def contains_point(self, point: tuple[float, float]) -> bool:
        return self.left <= point[0] <= self.right and self.top <= point[1] <= self.bottom

    def apply_offset(self, x: float, y: float) -> Rectangle:
        return Rectangle(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def compute_union(self, other: Rectangle) -> Rectangle:
        """Return the smallest rectangle that contains both."""
        return Rectangle(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def compute_intersection(self, other: Rectangle) -> Rectangle:
        """Return the common part, which has no pixels if the two are disjoint."""
        return Rectangle(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def to_slices(self) -> tuple[slice, slice]:
        """Return the rows and columns that it touches. Indexing clips them to the array."""
        return (
            slice(max(0, math.floor(self.top)), max(0, math.ceil(self.bottom))),
            slice(max(0, math.floor(self.left)), max(0, math.ceil(self.right))),
        )


class Mask(NamedTuple):
    """The area to hide for one face.

    Attributes:
        face: The detection box, which is always hidden.
        head: `face` with hair and ears. This margin is not applied over a visible face.
    """

    face: Rectangle
    head: Rectangle

    @classmethod
    def from_detection(cls, detection: Detection) -> Mask:
        upright_roll = round(detection.roll / (math.pi / 2)) * math.pi / 2
        roll = detection.roll if detection.is_refined else upright_roll
        width = max(detection.width, MIN_FACE_ASPECT_RATIO * detection.height)
        head_size = (
            width * (1 + 2 * SIDE_MARGIN),
            detection.height * (1 + TOP_MARGIN + BOTTOM_MARGIN),
        )
        offset = detection.height * (TOP_MARGIN - BOTTOM_MARGIN) / 2  # toward the crown
        x, y = detection.center
        head_center = x + offset * math.sin(roll), y - offset * math.cos(roll)
        face = Rectangle.from_center((x, y), (detection.width, detection.height), upright_roll)
        return cls(face, Rectangle.from_center(head_center, head_size, roll).compute_union(face))

    def apply_offset(self, x: float, y: float) -> Mask:
        return Mask(self.face.apply_offset(x, y), self.head.apply_offset(x, y))

    def compute_union(self, other: Mask) -> Mask:
        return Mask(self.face.compute_union(other.face), self.head.compute_union(other.head))


def apply_masks(
    pixels: ImageArray,
    masks: Sequence[Mask],
    visible_faces: Sequence[Rectangle],
    style: RedactionStyle,
) -> None:
    """Hide `masks` in place.

    Args:
        pixels: A writable uint8 array of shape (H, W) or (H, W, 3).
        masks: The areas to hide.
        visible_faces: Detection boxes. The ellipse within each is left unchanged, except where
            it overlaps the `face` of a mask.
        style: How to fill the masks.
    """
    if not masks:
        return
    originals = [(face, pixels[face.to_slices()].copy()) for face in visible_faces]
    # Larger masks come last, so that no finer grid is drawn over them.
    for head in sorted({mask.head for mask in masks}, key=lambda head: head.size):
        if (patch := pixels[head.to_slices()]).size:
            patch[:] = _render_patch(patch, head, style)
    for face, original in originals:
        rows, columns = face.to_slices()
        is_restored = np.zeros(original.shape[:2], np.uint8)
        if not is_restored.size:
            continue
        ellipse = face.apply_offset(-columns.start, -rows.start)
        axes = face.right - face.left, face.bottom - face.top
        cv2.ellipse(is_restored, (ellipse.center, axes, 0), (1,), cv2.FILLED)
        for mask in masks:
            is_restored[mask.face.apply_offset(-columns.start, -rows.start).to_slices()] = 0
        pixels[rows, columns][is_restored > 0] = original[is_restored > 0]


def _render_patch(patch: ImageArray, head: Rectangle, style: RedactionStyle) -> ImageArray | int:
    """Return the replacement for `patch`, the part of `head` that lies inside the image."""
    if style == "solid":
        return 0
    height, width = patch.shape[:2]
    # A mask that the image's edge cuts off has fewer cells, not smaller ones.
    fractions = width / (head.right - head.left), height / (head.bottom - head.top)
    grid_size = [
        min(GRID_CELL_COUNT, max(1, math.floor(GRID_CELL_COUNT * fraction)))
        for fraction in fractions
    ]
    cells = cv2.resize(patch, grid_size, interpolation=cv2.INTER_AREA)
    if style == "pixelate":
        pixelated = cv2.resize(cells, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(pixelated, np.uint8)
    # A convolution of the original could be inverted, so only the cells are blurred.
    enlarged = cv2.resize(cells, (BLUR_GRID_SIDE_PIXELS, BLUR_GRID_SIDE_PIXELS))
    blurred = cv2.GaussianBlur(enlarged, (0, 0), BLUR_GRID_SIDE_PIXELS / GRID_CELL_COUNT / 3)
    return np.asarray(cv2.resize(blurred, (width, height)), np.uint8)
