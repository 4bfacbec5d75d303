"""Face detection with YuNet, as a cascade of proposal, screening and refinement.

YuNet scans an image pyramid, and its cells are fused into proposals. Weak proposals are screened,
eight to a network run, until a budget of empty runs is spent. Strong ones, and weak ones that pass,
are refined: detected again, with their mirror image, upright and at a fixed size, which steadies
the landmarks. A face is accepted on the mean confidence of three views: the proposal, the refined
patch and a wider patch. The largest uncertain faces and the best unexplained proposals are then
screened at several rolls, to find tilted and rotated heads. If those vote for another orientation
of the whole image, the cascade runs again in it. The sensitive mode adds the remaining proposals.
"""

import cv2
import numpy as np

from facecli.detection.base import Detection
from facecli.detection.yunet.cascade import Cascade
from facecli.detection.yunet.proposals import (
    CENTER,
    CONFIDENCE,
    EXTENTS,
    TILE_SHAPES,
    ImagePyramid,
    compute_sizes,
    create_detection,
)
from facecli.detection.yunet.refinement import MOSAIC_SHAPE, ProposalRefiner
from facecli.inference import networks
from facecli.inference.store import ModelStore
from facecli.media.image import DecodedImage

# The finest level has this longer side, within the factors that reduce faces of 20 and of 48 px to
# 14 px, the smallest that YuNet finds reliably.
FINEST_LEVEL_SIDE_PIXELS = 1152
MIN_DOWNSCALE_FACTOR, MAX_DOWNSCALE_FACTOR = 1.4, 3.5
# An image with a longer side in this range is a portrait. A smaller one is scanned at full size.
PORTRAIT_SIDE_RANGE_PIXELS = (200, 256)
# For portraits and video frames, where small faces do not justify twice the time.
FAST_DOWNSCALE_FACTOR = 2
# The sensitive mode scans at full size up to this longer side, and at no less than half size.
SENSITIVE_LEVEL_SIDE_PIXELS, MAX_SENSITIVE_DOWNSCALE_FACTOR = 2016, 2

# The lowest confidence of an upright candidate. It sets the recall on WIDER FACE.
CANDIDATE_CONFIDENCE = 0.12
# The same for a box above this size in the finest level. Weaker ones hide much and find nothing.
LARGE_CANDIDATE_CONFIDENCE, LARGE_BOX_SIZE_PIXELS = 0.3, 100
# The same for the other three orientations, which seldom hold a face.
ROTATED_CANDIDATE_CONFIDENCE = 0.6
# The overlap above which a box is suppressed by a better one.
MAX_IOU = 0.3


class YuNetDetector:
    """The pretrained detector. Any number of threads may share it."""

    def __init__(self, store: ModelStore) -> None:
        self._tile_networks = networks.load_yunet_by_shape(store, TILE_SHAPES)
        self._mosaic_network = networks.load_yunet(store, *MOSAIC_SHAPE)

    def detect(self, image: DecodedImage, *, foreground_only: bool = False) -> list[Detection]:
        """Find the faces. With `foreground_only`, those that another dominates may be omitted."""
        pyramid = ImagePyramid(self._tile_networks, image, _select_downscale_factor(image))
        return self._run_cascade(image, pyramid, foreground_only=foreground_only)

    def detect_sensitively(self, image: DecodedImage, *, fast: bool = False) -> list[Detection]:
        """Find everything that may be a face, for redaction. Many results are not faces.

        Args:
            image: A photo or a video frame.
            fast: Scan at the resolution of `detect`, for video in real time.

        Returns:
            The faces that the cascade accepts, then the other candidates, which may overlap them.
            Only results with `is_refined` have landmarks that are good enough for recognition.
        """
        factor = max(image.width, image.height) / SENSITIVE_LEVEL_SIDE_PIXELS
        factor = min(max(1, factor), MAX_SENSITIVE_DOWNSCALE_FACTOR)
        pyramid = ImagePyramid(
            self._tile_networks, image, _select_downscale_factor(image) if fast else factor
        )
        faces = self._run_cascade(image, pyramid, foreground_only=False)
        return faces + find_remaining_candidates(pyramid, faces, fast=fast)

    def _run_cascade(
        self, image: DecodedImage, pyramid: ImagePyramid, *, foreground_only: bool
    ) -> list[Detection]:
        refiner = ProposalRefiner(self._mosaic_network, image, pyramid)
        cascade = Cascade(pyramid, refiner, foreground_only=foreground_only)
        return cascade.detect_faces(is_upright=image.is_upright)


def _select_downscale_factor(image: DecodedImage) -> float:
    longer_side = max(image.width, image.height)
    if longer_side < PORTRAIT_SIDE_RANGE_PIXELS[0]:
        return 1
    is_fast = image.is_upright or longer_side <= PORTRAIT_SIDE_RANGE_PIXELS[1]
    min_factor = FAST_DOWNSCALE_FACTOR if is_fast else MIN_DOWNSCALE_FACTOR
    return min(max(min_factor, longer_side / FINEST_LEVEL_SIDE_PIXELS), MAX_DOWNSCALE_FACTOR)


def find_remaining_candidates(
    pyramid: ImagePyramid, faces: list[Detection], *, fast: bool
) -> list[Detection]:
    """Return the unrefined boxes that `faces` do not cover.

    Suppression is by IoU, so that a box never suppresses a face that it does not cover.

    Args:
        pyramid: The image. Its upright scans are reused.
        faces: The cascade's result.
        fast: Scan the other orientations on the coarse levels only.
    """
    tables = [pyramid.scan_level(level) for level in pyramid.levels]
    finest_level = pyramid.levels[0]
    rotated_levels = pyramid.levels[1:] or [finest_level]
    if not fast and len(pyramid.levels) > 1:
        rotated_levels.append(finest_level.scale_down(2))
    for level in rotated_levels:
        for quarter_turns in (1, 2, 3):
            table = pyramid.scan_level(level, quarter_turns)
            table = table[table[:, CONFIDENCE] > ROTATED_CANDIDATE_CONFIDENCE]
            if quarter_turns != 2:  # A square covers a sideways face whatever its landmarks say.
                table[:, EXTENTS] = table[:, EXTENTS].max(axis=1, keepdims=True)
            tables.append(table)
    cells = np.concatenate(tables)
    is_large = compute_sizes(cells) > LARGE_BOX_SIZE_PIXELS * finest_level.downscale_factor
    thresholds = np.where(is_large, LARGE_CANDIDATE_CONFIDENCE, CANDIDATE_CONFIDENCE)
    cells = cells[cells[:, CONFIDENCE] > thresholds]

    face_rows = np.reshape([(face.width, face.height, *face.center) for face in faces], (-1, 4))
    rows = np.concatenate([face_rows, cells[:, :4]])
    boxes = np.hstack([rows[:, CENTER] - rows[:, EXTENTS] / 2, rows[:, EXTENTS]])
    scores = [1.0] * len(faces) + cells[:, CONFIDENCE].tolist()
    indices = cv2.dnn.NMSBoxes(boxes.tolist(), scores, 0, MAX_IOU)
    return [create_detection(cells[index - len(faces)]) for index in indices if index >= len(faces)]
