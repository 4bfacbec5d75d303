"""The identity of a face: the content of its file and its position, independent of the encoder."""

from collections.abc import Iterable
from dataclasses import dataclass

from facecli.types import Box

# The lower bound on the IoU of two detections of one face. Non-maximum suppression keeps the
# centers of two faces 0.45 box sizes apart, which is an IoU of at most 0.44.
MIN_BOX_IOU = 0.45
MAX_TIME_DIFFERENCE_SECONDS = 0.5  # between two keyframes; a face moves little in that time


@dataclass(frozen=True, slots=True)
class FaceIdentity:
    """One face of one file. Compare with `is_same_face`, since `==` requires identical boxes.

    Attributes:
        digest: The digest of the file's content. It survives moves, renames and copies.
        box: The face's box in display coordinates, in pixels.
        time: The keyframe's time in seconds for a video, or None for an image.
    """

    digest: bytes
    box: Box
    time: float | None = None

    def is_same_face(self, other: FaceIdentity) -> bool:
        """Return whether both are one face, allowing for the box shifts of another detector."""
        return self.digest == other.digest and self.is_same_position(other)

    def is_same_position(self, other: FaceIdentity) -> bool:
        """As `is_same_face`, but ignoring the digests: for two versions of one file."""
        return (
            abs((self.time or 0) - (other.time or 0)) <= MAX_TIME_DIFFERENCE_SECONDS
            and compute_iou(self.box, other.box) >= MIN_BOX_IOU
        )

    def find_match(self, candidates: Iterable[FaceIdentity]) -> FaceIdentity | None:
        """Return the candidate that is the same face and has the highest IoU, or None."""
        matches = (candidate for candidate in candidates if self.is_same_face(candidate))
        return max(matches, key=lambda match: compute_iou(self.box, match.box), default=None)


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes, in [0, 1]."""
    width = min(first.left + first.width, second.left + second.width) - max(first.left, second.left)
    height = min(first.top + first.height, second.top + second.height) - max(first.top, second.top)
    if width <= 0 or height <= 0:
        return 0.0
    intersection = width * height
    return intersection / (first.width * first.height + second.width * second.height - intersection)
