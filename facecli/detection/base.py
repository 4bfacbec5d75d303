"""The detector protocol, its result type, and the selection of one face among several."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from facecli.arrays import FloatArray
from facecli.options import Pick
from facecli.types import Box
lazy from facecli.media.image import DecodedImage

# A face dominates those that are smaller by this factor.
DOMINANT_SIZE_RATIO = 1.6
# The smallest proposal, relative to the largest face, that may refine to a foreground face.
MIN_FOREGROUND_SIZE_RATIO = 0.8 / DOMINANT_SIZE_RATIO
# The center distance, in face sizes, under which two detections are of one face.
MAX_DUPLICATE_DISTANCE = 0.45


@dataclass(frozen=True, eq=False)
class Detection:
    """A face, in the pixels of the full-size, upright image.

    Attributes:
        center: The x and y of the box center.
        width: The extent from ear to ear, whatever the roll.
        height: The extent from forehead to chin.
        landmarks: Shape (5, 2): x and y of the eyes, the nose tip and the mouth corners.
        confidence: From 0 to 1 for YuNet; a vote count for Haar.
        is_refined: Whether refinement confirmed the landmarks. Otherwise they are an estimate
            on a hard or tiny face, and a decision that must be certain should not use them.
    """

    center: tuple[float, float]  # not `geometry.Point`, because `dataclass` would import OpenCV
    width: float
    height: float
    landmarks: FloatArray
    confidence: float
    is_refined: bool = False

    @cached_property
    def size(self) -> float:
        """The geometric mean of width and height."""
        return math.sqrt(self.width * self.height)

    @cached_property
    def roll(self) -> float:
        """The in-plane rotation in radians: 0 is upright and positive is clockwise."""
        return compute_roll(self.landmarks)

    def compute_box(self, image: DecodedImage) -> Box:
        """Return the axis-aligned box, clipped to `image` and at least one pixel in size."""
        is_sideways = count_quarter_turns(self.roll) % 2
        width, height = (self.height, self.width) if is_sideways else (self.width, self.height)
        x, y = self.center
        left = min(max(0, round(x - width / 2)), image.width - 1)
        top = min(max(0, round(y - height / 2)), image.height - 1)
        right = min(image.width, round(x + width / 2))
        bottom = min(image.height, round(y + height / 2))
        return Box(left, top, max(1, right - left), max(1, bottom - top))

    def is_duplicate_of(self, other: Detection) -> bool:
        distance = math.dist(self.center, other.center)
        return distance < MAX_DUPLICATE_DISTANCE * max(self.size, other.size)


class Detector(Protocol):
    def detect(self, image: DecodedImage, *, foreground_only: bool = False) -> list[Detection]:
        """Find the faces. With `foreground_only`, those that another dominates may be omitted."""


def compute_roll(landmarks: FloatArray) -> float:
    """Return the roll in radians of `landmarks` of shape (5, 2).

    It is the angle of the eye-to-eye vector plus the eyes-to-mouth vector rotated by a quarter
    turn, so it stays defined in a profile, whose eyes coincide.
    """
    left_eye, right_eye, _, left_mouth, right_mouth = landmarks.tolist()
    down_x = (left_mouth[0] + right_mouth[0] - left_eye[0] - right_eye[0]) / 2
    down_y = (left_mouth[1] + right_mouth[1] - left_eye[1] - right_eye[1]) / 2
    return math.atan2(right_eye[1] - left_eye[1] - down_x, right_eye[0] - left_eye[0] + down_y)


def count_quarter_turns(roll: float) -> int:
    """Return the number of clockwise quarter turns, 0 to 3, that is nearest to `roll` radians."""
    return round(roll / (math.pi / 2)) % 4


def apply_nms(detections: Iterable[Detection]) -> list[Detection]:
    """Apply non-maximum suppression by center distance, which does not depend on roll."""
    retained: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.confidence):
        if not any(map(detection.is_duplicate_of, retained)):
            retained.append(detection)
    return retained


def filter_foreground(detections: Sequence[Detection]) -> list[Detection]:
    """Return the detections that no other one dominates."""
    max_size = max((detection.size for detection in detections), default=0.0)
    return [face for face in detections if face.size * DOMINANT_SIZE_RATIO > max_size]


def select_face(
    detections: Sequence[Detection], image: DecodedImage, pick: Pick | None
) -> Detection | None:
    """Return the only detection or the one that `pick` selects, or None if it is ambiguous."""
    if len(detections) == 1 or pick == "largest":
        return max(detections, key=lambda detection: detection.size, default=None)
    if pick == "center":
        center = image.width / 2, image.height / 2
        return min(detections, key=lambda face: math.dist(face.center, center), default=None)
    return None
