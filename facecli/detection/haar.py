"""Face detection with OpenCV's Haar cascade, for use without a downloaded model.

The cascade scans an image pyramid for proposals. Each is then scanned again, densely, in small
patches at several rolls. Every window that passes is a vote: the mean of the votes gives the face's
position, size and roll, and their number is its confidence. The cascade finds no landmarks, so
those are the average face's. An image without a clear face is scanned again at other rolls.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.detection.base import (
    MAX_DUPLICATE_DISTANCE,
    MIN_FOREGROUND_SIZE_RATIO,
    Detection,
    apply_nms,
)
from facecli.media.geometry import (
    Point,
    create_patch_transform,
    create_transform,
    get_scale,
    transform_point,
    transform_points,
    warp_image,
)
from facecli.media.image import DecodedImage, PyramidLevel

CASCADE_PATH = Path(cv2.__file__).parent / "data" / "haarcascade_frontalface_alt2.xml"
WINDOW_SIDE_PIXELS = 20  # The cascade's own.
# The finest level's longer side, and the factor at which a 48 px face just fills the window.
FINEST_LEVEL_SIDE_PIXELS, MAX_DOWNSCALE_FACTOR = 1500, 2.7
MAX_LEVEL_PIXEL_COUNT = 8e6  # A scan takes about 30 bytes per pixel.
# The growth of the window between scans. A hard face passes at few sizes, so a retry is denser.
SCALE_STEP, RETRY_SCALE_STEP, VOTING_SCALE_STEP = 1.125, 1.05, 1.07
RETRY_LEVEL_SIDE_PIXELS = 480
RETRY_ROLLS_DEGREES = (-35, 35, 90, -90, 180)
# A voting patch's side, the proposal's side in it, and the range of window sides that vote.
VOTING_PATCH_SIDE_PIXELS, VOTING_BOX_SIDE_PIXELS, VOTING_WINDOW_RANGE_PIXELS = 54, 36, (27, 48)
HIGH_VOTE_COUNT = 60
# The mean landmarks, from the center of a window of side 1, and the face's width in it.
MEAN_LANDMARKS = np.array(
    [[-0.173, -0.1], [0.173, -0.1], [0, 0.098], [-0.146, 0.25], [0.146, 0.25]]
)
FACE_WIDTH_RATIO = 0.745
# The roll in degrees of each voting patch and whether it is mirrored, and the votes that a face
# needs. On ORL, fewer or smaller fine patches make the landmarks less repeatable.
COARSE_VIEWS, MIN_COARSE_VOTE_COUNT = ((-12, False), (0, True), (12, False)), 2
FINE_VIEWS, MIN_FINE_VOTE_COUNT = tuple(product((-20, -10, 0, 10, 20), (False, True))), 14
# The coarse vote is repeated if it changes the size by more than this fraction.
SIZE_TOLERANCE = 0.04


class HaarDetector:
    """The cascade detector. Any number of threads may share it."""

    def __init__(self) -> None:
        self._thread_state = threading.local()  # A cascade is mutated while it scans.

    def detect(self, image: DecodedImage, *, foreground_only: bool = False) -> list[Detection]:
        """Find the faces. With `foreground_only`, those that another dominates may be omitted."""
        longer_side = max(image.width, image.height)
        factor = min(max(longer_side / FINEST_LEVEL_SIDE_PIXELS, 2), MAX_DOWNSCALE_FACTOR)
        factor = max(factor, math.sqrt(image.width * image.height / MAX_LEVEL_PIXEL_COUNT))
        level = image.create_pyramid_level(factor if longer_side >= 200 else 1)
        faces = self._search_level(image, level, foreground_only=foreground_only)
        if _has_clear_face(faces):
            return apply_nms(faces)
        level = level.scale_down(max(1, level.longer_side / RETRY_LEVEL_SIDE_PIXELS))
        faces += self._search_level(image, level, scale_step=RETRY_SCALE_STEP)
        # An uncertain face may be a rotated one, but only of about the same size.
        min_side = 0.6 * max((face.height for face in faces), default=0)
        for degrees in () if image.is_upright else RETRY_ROLLS_DEGREES:
            if _has_clear_face(faces):
                break
            rotated = self._search_level(
                image, level, roll=math.radians(degrees), min_side=min_side
            )
            faces += [face for face in rotated if face.confidence >= HIGH_VOTE_COUNT]
        return apply_nms(faces)

    def _search_level(
        self,
        image: DecodedImage,
        level: PyramidLevel,
        *,
        roll: float = 0,
        min_side: float = 0,
        scale_step: float = SCALE_STEP,
        foreground_only: bool = False,
    ) -> list[Detection]:
        """Return the faces at `roll` radians whose window exceeds `min_side` image pixels.

        Large faces are found first, so that the costly scan for small ones can skip their area.
        """
        faces: list[Detection] = []
        for index, (gray, transform) in reversed(list(enumerate(_build_octaves(level, roll)))):
            scale, min_window = get_scale(transform), WINDOW_SIDE_PIXELS
            if foreground_only:
                sides = [face.height for face in faces if face.confidence >= HIGH_VOTE_COUNT]
                min_side = MIN_FOREGROUND_SIZE_RATIO * max(sides, default=0)
                min_window = max(min_window, int(min_side / scale))
            if 2 * WINDOW_SIDE_PIXELS * scale <= min_side:
                break
            _mask_faces(gray, transform, faces)
            examined: list[Point] = []
            # Only the finest octave has so many false windows that each needs a neighbor.
            windows = self._scan_windows(
                gray,
                scale_step,
                (min_window, 2 * WINDOW_SIDE_PIXELS),
                min_neighbors=int(index == 0),
            )
            for x, y, window_side in windows.tolist():
                center, side = transform_point((x, y), transform), window_side * scale
                if any(math.dist(center, other) <= 0.15 * side for other in examined) or any(
                    math.dist(center, face.center) < MAX_DUPLICATE_DISTANCE * face.size
                    for face in faces
                ):
                    continue
                examined.append(center)
                if face := self._refine_proposal(image, _create_detection(center, side, roll)):
                    faces.append(face)
        return faces

    def _refine_proposal(self, image: DecodedImage, face: Detection) -> Detection | None:
        """Vote in stages, because the mean vote is biased toward the center of its patch."""
        for _ in range(2):
            previous_height, face = face.height, self._collect_votes(image, face, COARSE_VIEWS)
            if face.confidence < MIN_COARSE_VOTE_COUNT:
                return None
            if abs(face.height / previous_height - 1) < SIZE_TOLERANCE:
                break
        face = self._collect_votes(image, face, FINE_VIEWS)
        return replace(face, is_refined=True) if face.confidence >= MIN_FINE_VOTE_COUNT else None

    def _collect_votes(
        self, image: DecodedImage, face: Detection, views: Sequence[tuple[int, bool]]
    ) -> Detection:
        """Return the mean of the windows that pass near `face`, with their count as confidence."""
        side, scale = 2 * VOTING_BOX_SIDE_PIXELS, face.height / VOTING_BOX_SIDE_PIXELS
        to_image = create_patch_transform(face.center, side, scale, face.roll)
        gray = _convert_to_gray(image.extract_patch(to_image, side))
        votes = []
        for degrees, is_mirrored in views:
            roll, patch_side = math.radians(degrees), VOTING_PATCH_SIDE_PIXELS
            transform = create_patch_transform((side / 2, side / 2), patch_side, 1, roll)
            if is_mirrored:
                transform = transform @ [[-1, 0, patch_side], [0, 1, 0], [0, 0, 1]]
            patch = warp_image(gray, transform, (patch_side, patch_side), cv2.BORDER_REPLICATE)
            windows = self._scan_windows(patch, VOTING_SCALE_STEP, VOTING_WINDOW_RANGE_PIXELS)
            windows[:, :2] = transform_points(windows[:, :2], transform)
            votes += [(*window, roll) for window in windows.tolist()]
        if not votes:
            return replace(face, confidence=0)
        x, y, window_side, roll = np.mean(votes, axis=0).tolist()
        center = transform_point((x, y), to_image)
        return _create_detection(center, window_side * scale, face.roll + roll, len(votes))

    def _scan_windows(
        self,
        gray: ImageArray,
        scale_step: float,
        side_range: tuple[int, int],
        *,
        min_neighbors: int = 0,
    ) -> FloatArray:
        """Return the center x, center y and side of each passing window, in shape (n, 3)."""
        if not hasattr(self._thread_state, "cascade"):
            self._thread_state.cascade = _load_cascade()
        min_size, max_size = ((side, side) for side in side_range)
        boxes = self._thread_state.cascade.detectMultiScale(
            gray, scale_step, min_neighbors, minSize=min_size, maxSize=max_size
        )
        windows = np.array(boxes, float).reshape(-1, 4)
        windows[:, :2] += windows[:, 2:] / 2
        return windows[:, :3]


def _create_detection(center: Point, side: float, roll: float, vote_count: int = 0) -> Detection:
    landmarks = transform_points(MEAN_LANDMARKS, create_transform((0, 0), center, side, roll))
    return Detection(center, FACE_WIDTH_RATIO * side, side, landmarks, vote_count)


def _build_octaves(level: PyramidLevel, roll: float) -> list[tuple[ImageArray, FloatArray]]:
    """Return `level` in gray at `roll`, and its halvings, each with its transform to the image.

    OpenCV's own pyramid would scan for large faces four times as densely.
    """
    height, width = level.pixels.shape[:2]
    # The cascade needs a border around a face, which a tight portrait lacks.
    padding = 0.4 * min(width, height, 150)
    cosine, sine = abs(math.cos(roll)), abs(math.sin(roll))
    size = (
        round(width * cosine + height * sine + padding),
        round(height * cosine + width * sine + padding),
    )
    transform = create_transform((size[0] / 2, size[1] / 2), (width / 2, height / 2), 1, roll)
    gray = warp_image(_convert_to_gray(level.pixels), transform, size, cv2.BORDER_REPLICATE)
    octaves = [(gray, transform * level.downscale_factor)]
    while min(gray.shape) >= 2 * WINDOW_SIDE_PIXELS:
        gray = np.asarray(cv2.resize(gray, None, fx=0.5, fy=0.5), np.uint8)
        octaves.append((gray, octaves[-1][1] * (2, 2, 1)))
    # The finest octave's faces are small, and need less of the border.
    if (inset := int(padding / 2 - WINDOW_SIDE_PIXELS / 2)) > 0:
        gray, transform = octaves[0]
        transform = transform @ [[1, 0, inset], [0, 1, inset], [0, 0, 1]]
        octaves[0] = gray[inset:-inset, inset:-inset].copy(), transform
    return octaves


def _mask_faces(gray: ImageArray, transform: FloatArray, faces: list[Detection]) -> None:
    """Fill `faces` with a flat value, which the cascade rejects at once."""
    inverse = np.asarray(cv2.invertAffineTransform(transform), float)
    for face in faces:
        x, y = transform_point(face.center, inverse)
        radius = round(0.5 * face.height * get_scale(inverse))
        cv2.circle(gray, (round(x), round(y)), radius, (128,), cv2.FILLED)


def _convert_to_gray(pixels: ImageArray) -> ImageArray:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)


def _load_cascade() -> cv2.CascadeClassifier:
    """Load from memory, because OpenCV on Windows cannot open a path that is not ASCII."""
    storage = cv2.FileStorage(CASCADE_PATH.read_text(encoding="utf-8"), cv2.FILE_STORAGE_MEMORY)
    cascade = cv2.CascadeClassifier()
    cascade.read(storage.getFirstTopLevelNode())
    return cascade


def _has_clear_face(faces: list[Detection]) -> bool:
    return any(face.confidence >= HIGH_VOTE_COUNT for face in faces)
