"""The screening and refinement stages: YuNet on patches that show a proposal at a fixed size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.detection.base import Detection
from facecli.detection.yunet.proposals import (
    CENTER,
    CONFIDENCE,
    POINTS,
    ImagePyramid,
    apply_skin_color_gain,
    create_detection,
    fuse_predictions,
    predict_cells,
)
from facecli.inference.runtime import Network
from facecli.media.geometry import (
    create_patch_transform,
    create_transform,
    get_scale,
    transform_point,
    transform_points,
    warp_image,
)
from facecli.media.image import DecodedImage

# One network input holds two refinement patches or eight screening patches.
MOSAIC_SHAPE = (96, 192)
REFINEMENT_SIDE_PIXELS, SCREENING_SIDE_PIXELS = 96, 48
SCREENING_BATCH_SIZE = math.prod(MOSAIC_SHAPE) // SCREENING_SIDE_PIXELS**2
# The face size in a patch. Landmarks on LFW vary least at 62 px.
REFINEMENT_FACE_SIZE_PIXELS, CONTEXT_FACE_SIZE_PIXELS, SCREENING_FACE_SIZE_PIXELS = 62, 40, 28
# A cell belongs to a patch within this distance of its center. A weak proposal is further off.
REFINEMENT_RADIUS_PIXELS, SCREENING_RADIUS_PIXELS = 25, 17
# The lowest confidence at which a patch counts as showing a face, and at which its cells are
# averaged with better ones.
MIN_PATCH_CONFIDENCE, MIN_FUSION_CONFIDENCE = 0.1, 0.45
# From this confidence, the landmarks are used for another iteration and for recognition.
REFINED_CONFIDENCE = 0.7
# Below this confidence, a proposal must pass on the reduced image before it gets a sharp patch.
SHARP_PATCH_CONFIDENCE = 0.85
# YuNet's landmarks show only about a third of a head's roll.
ROLL_GAIN = 2.5
# Refinement has converged when the residual roll and the size ratio are within these bounds.
MAX_RESIDUAL_ROLL_RADIANS = math.radians(5)
MAX_RESIDUAL_SIZE_RATIO = 1.25
MAX_ITERATION_COUNT = 3
REFINEMENT_GAIN_EXPONENT = 1.5
MIRRORED_LANDMARK_ORDER = [1, 0, 2, 4, 3]


class ProposalRefiner:
    """Screens and refines proposals in one image."""

    def __init__(self, network: Network, image: DecodedImage, pyramid: ImagePyramid) -> None:
        self._network = network
        self._image = image
        self._pyramid = pyramid

    def screen_proposals(self, requests: Sequence[tuple[Detection, float]]) -> list[Detection]:
        """Return a cheap second estimate for each proposal, with confidence 0 if there is no face.

        Args:
            requests: Up to `SCREENING_BATCH_SIZE` pairs of a proposal and the roll, in radians,
                at which to view it.
        """
        transforms = [
            create_patch_transform(
                proposal.center,
                SCREENING_SIDE_PIXELS,
                proposal.size / SCREENING_FACE_SIZE_PIXELS,
                roll,
            )
            for proposal, roll in requests
        ]
        patches = [self._extract_fast_patch(matrix, SCREENING_SIDE_PIXELS) for matrix in transforms]
        tables = self._predict_patches(patches, SCREENING_RADIUS_PIXELS)
        return [
            _transform_detection(create_detection(table[table[:, CONFIDENCE].argmax()]), transform)
            if len(table)
            else replace(proposal, confidence=0)
            for table, transform, (proposal, _) in zip(tables, transforms, requests)
        ]

    def refine_proposal(self, proposal: Detection, orientation: float) -> Detection:
        """Re-detect `proposal` at a fixed size until it is upright and centered in its patch.

        Args:
            proposal: The initial estimate.
            orientation: The roll in radians at which the network saw `proposal`.

        Returns:
            The refined face, with the mean confidence of the patch and its mirror image. If either
            shows no face, the geometry is that of `proposal`.
        """
        roll = orientation + ROLL_GAIN * math.remainder(proposal.roll - orientation, math.tau)
        transform = _create_refinement_transform(proposal, roll)
        if proposal.confidence < SHARP_PATCH_CONFIDENCE and self._image.has_more_detail(transform):
            # A sharp patch costs a second JPEG decode, which only a probable face justifies.
            face = self._refine_iteratively(proposal, roll, is_sharp=False, max_iteration_count=1)
            if not face.is_refined:
                return face
        return self._refine_iteratively(proposal, roll)

    def refine_with_color_gain(self, proposal: Detection) -> Detection:
        """Refine an upright proposal with skin-like colors, for a face with little visible skin."""
        return self._refine_iteratively(proposal, 0, gain_exponent=REFINEMENT_GAIN_EXPONENT)

    def measure_context_confidence(self, face: Detection, roll: float) -> float:
        """Return the mean confidence of a wider view of `face` at `roll`, and its mirror image."""
        scale = face.size / CONTEXT_FACE_SIZE_PIXELS
        transform = create_patch_transform(face.center, REFINEMENT_SIDE_PIXELS, scale, roll)
        patch = self._extract_fast_patch(transform, REFINEMENT_SIDE_PIXELS)
        return _compute_mean_confidence(self._detect_with_mirror(patch))

    def _refine_iteratively(
        self,
        proposal: Detection,
        roll: float,
        *,
        is_sharp: bool = True,
        max_iteration_count: int = MAX_ITERATION_COUNT,
        gain_exponent: float = 0,
    ) -> Detection:
        best = replace(proposal, confidence=0)
        for _ in range(max_iteration_count):
            transform = _create_refinement_transform(best, roll)
            patch = self._image.extract_patch(transform, REFINEMENT_SIDE_PIXELS, sharp=is_sharp)
            plain, mirrored = self._detect_with_mirror(apply_skin_color_gain(patch, gain_exponent))
            confidence = _compute_mean_confidence([plain, mirrored])
            if confidence < best.confidence - 0.01:
                break
            if not (plain and mirrored) or confidence < MIN_FUSION_CONFIDENCE:
                return replace(best, confidence=confidence)
            face = _fuse_mirrored_pair(plain, mirrored)
            # Rotating the landmarks by their own roll corrects most of its underestimate.
            x, y = face.landmarks.mean(axis=0).tolist()
            rotation = create_transform((x, y), (x, y), 1, face.roll)
            corrected = replace(face, landmarks=transform_points(face.landmarks, rotation))
            best = _transform_detection(corrected, transform)
            roll += ROLL_GAIN * face.roll
            size_ratio = face.size / REFINEMENT_FACE_SIZE_PIXELS
            is_in_scale = max(size_ratio, 1 / size_ratio) < MAX_RESIDUAL_SIZE_RATIO
            if is_in_scale and abs(face.roll) < MAX_RESIDUAL_ROLL_RADIANS:
                break
        return best

    def _extract_fast_patch(self, transform: FloatArray, side: int) -> ImageArray:
        """Sample the coarsest level that has enough resolution, which is faster than the image."""
        for level in reversed(self._pyramid.levels):
            if level.downscale_factor <= get_scale(transform):
                return warp_image(level.pixels, transform / level.downscale_factor, (side, side))
        patch = self._image.extract_patch(transform, side, sharp=False)
        return self._pyramid.apply_color_gain(patch)

    def _detect_with_mirror(self, patch: ImageArray) -> list[Detection | None]:
        """Return the central face of a refinement patch and that of its mirror image."""
        faces = []
        for table in self._predict_patches([patch, patch[:, ::-1]], REFINEMENT_RADIUS_PIXELS):
            is_confident = table[:, CONFIDENCE] > MIN_FUSION_CONFIDENCE
            cells = table[is_confident] if is_confident.any() else table
            faces.append(next(fuse_predictions(cells), None))
        return faces

    def _predict_patches(self, patches: Sequence[ImageArray], radius: float) -> list[FloatArray]:
        """Return each patch's cells within `radius` pixels of its center, in its coordinates."""
        mosaic, side = np.zeros((*MOSAIC_SHAPE, 3), np.uint8), len(patches[0])
        column_count = MOSAIC_SHAPE[1] // side
        for index, patch in enumerate(patches):
            top, left = (side * position for position in divmod(index, column_count))
            mosaic[top : top + side, left : left + side] = patch
        table = predict_cells(self._network, mosaic, MIN_PATCH_CONFIDENCE)
        columns_and_rows = table[:, CENTER] // side
        table[:, POINTS] -= np.tile(columns_and_rows * side, 6)
        indices = columns_and_rows @ (1, column_count)
        indices[np.hypot(*(table[:, CENTER] - side / 2).T) >= radius] = -1
        return [table[indices == index] for index in range(len(patches))]


def _compute_mean_confidence(faces: Sequence[Detection | None]) -> float:
    return sum(face.confidence for face in faces if face) / len(faces)


def _create_refinement_transform(face: Detection, roll: float) -> FloatArray:
    scale = face.size / REFINEMENT_FACE_SIZE_PIXELS
    return create_patch_transform(face.center, REFINEMENT_SIDE_PIXELS, scale, roll)


def _transform_detection(face: Detection, transform: FloatArray) -> Detection:
    scale = get_scale(transform)
    return Detection(
        center=transform_point(face.center, transform),
        width=face.width * scale,
        height=face.height * scale,
        landmarks=transform_points(face.landmarks, transform),
        confidence=face.confidence,
        is_refined=face.is_refined,
    )


def _fuse_mirrored_pair(plain: Detection, mirrored: Detection) -> Detection:
    """Average a refinement patch's face with that of the horizontally flipped patch."""
    landmarks = mirrored.landmarks[MIRRORED_LANDMARK_ORDER] * (-1, 1) + (REFINEMENT_SIDE_PIXELS, 0)
    x, y = REFINEMENT_SIDE_PIXELS - mirrored.center[0], mirrored.center[1]
    confidence = (plain.confidence + mirrored.confidence) / 2
    return Detection(
        center=((plain.center[0] + x) / 2, (plain.center[1] + y) / 2),
        width=(plain.width + mirrored.width) / 2,
        height=(plain.height + mirrored.height) / 2,
        landmarks=(plain.landmarks + landmarks) / 2,
        confidence=confidence,
        is_refined=confidence >= REFINED_CONFIDENCE,
    )
