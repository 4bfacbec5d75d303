"""Which proposals are examined and accepted, and in which orientations.

Unless a comment names another source, the constants were tuned on 197 photos of WIDER FACE and on
rotated and pasted LFW faces. `benchmarks/detection.py` measures both.
"""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import batched, islice

import numpy as np

from facecli.arrays import FloatArray
from facecli.detection.base import (
    MIN_FOREGROUND_SIZE_RATIO,
    Detection,
    apply_nms,
    count_quarter_turns,
)
from facecli.detection.yunet.proposals import (
    CENTER,
    CONFIDENCE,
    EXTENTS,
    ImagePyramid,
    compute_sizes,
    fuse_predictions,
)
from facecli.detection.yunet.refinement import (
    SCREENING_BATCH_SIZE,
    ProposalRefiner,
)

LOW_CONFIDENCE = 0.1  # Under it, a small face's box also spans the hair and shoulders.
PROPOSAL_CONFIDENCE = 0.45  # To refine a proposal without screening.
SCREENING_CONFIDENCE = 0.5  # To refine a proposal after screening.
DETECTION_CONFIDENCE = 0.64  # To accept a face: the mean of the three views.
MEDIUM_CONFIDENCE = 0.8  # To accept a face on two views.
HIGH_CONFIDENCE = 0.88  # To accept a face on one view, or against the image's orientation.
UPRIGHT_CONFIDENCE = 0.92  # No upside-down LFW face reaches it.

# A face under this width in the image cannot be identified, so it needs a higher mean.
TINY_FACE_WIDTH_PIXELS, TINY_FACE_CONFIDENCE = 18, 0.76

# Face sizes in a pyramid level: the narrowest face that is reported, the usual size of a weak
# proposal's face and the largest box that it gives, and the size from which few faces are missed.
MIN_FACE_WIDTH_PIXELS = 10
SMALL_FACE_SIZE_PIXELS, MAX_WEAK_BOX_SIZE_PIXELS = 16, 40
RELIABLE_FACE_SIZE_PIXELS = 24
# The factors by which the box of a weak proposal, and of a rotated face, overstates its size.
MAX_WEAK_SIZE_RATIO, ROTATED_SIZE_RATIO = 1.7, 1.3
# Screening ends after this many runs without a face, per megapixel of the finest level. The number
# of cells that it considers is bounded too, because fusing them takes time.
EMPTY_BATCHES_PER_MEGAPIXEL, CELLS_PER_EMPTY_BATCH = 2, 300
# The candidates of the roll search.
MAX_UNCERTAIN_FACE_COUNT, MAX_UNEXPLAINED_PROPOSAL_COUNT = 3, 4
# Weak cells within this many face sizes of a face's center are its hair and shoulders.
HEAD_RADIUS = 1.1
# The longer side at which an image without a clear face is scanned in the other orientations.
# A gray image is often a scan, and its rotated faces give weaker cells.
ROTATED_LEVEL_SIDE_PIXELS, GRAY_ROTATED_LEVEL_SIDE_PIXELS = 208, 608
# The size, as a fraction of the image's longer side, and the confidence of a proposal that is
# refined with color gain if no face was found. Chosen on masked ORL faces.
MIN_PORTRAIT_SIZE_FRACTION, MIN_PORTRAIT_CONFIDENCE = 0.2, 0.05
# A color image that is reduced this much, from 12 megapixels, is taken to come from a camera.
CAMERA_DOWNSCALE_FACTOR = 3.4
QUARTER_TURN_RADIANS = math.pi / 2


class Cascade:
    """The search of one image."""

    def __init__(
        self, pyramid: ImagePyramid, refiner: ProposalRefiner, *, foreground_only: bool
    ) -> None:
        self._pyramid = pyramid
        self._refiner = refiner
        self._foreground_only = foreground_only
        finest_level = pyramid.levels[0]
        self._downscale_factor = finest_level.downscale_factor
        self._min_width = MIN_FACE_WIDTH_PIXELS * self._downscale_factor
        megapixels = math.prod(finest_level.pixels.shape[:2]) / 1e6
        self._max_empty_batches = round(EMPTY_BATCHES_PER_MEGAPIXEL * megapixels)
        # The state of the orientation that was searched last.
        self._orientation = 0.0
        self._cells: FloatArray = np.empty((0, 15))
        self._faces: list[Detection] = []
        self._rejected: list[Detection] = []

    def detect_faces(self, *, is_upright: bool) -> list[Detection]:
        """Return the faces. An image that `is_upright` is searched in that orientation only."""
        upright = self._search_orientation(0)
        rolled = self._search_rolls(is_upright=is_upright)
        faces, others = upright, rolled
        if not is_upright:
            if all(face.confidence < HIGH_CONFIDENCE for face in upright + rolled):
                rolled += self._search_coarse_rotations()
            if quarter_turns := _estimate_orientation(upright, rolled):
                rotated = self._search_orientation(quarter_turns)
                others, faces = sorted([rotated, upright], key=_compute_evidence)
                others = others + rolled
        faces = apply_nms(faces + [face for face in others if face.confidence >= HIGH_CONFIDENCE])
        return faces or self._search_occluded_portrait()

    def _search_orientation(self, quarter_turns: int) -> list[Detection]:
        """Return the faces whose roll is near `quarter_turns` clockwise quarter turns."""
        self._orientation = quarter_turns * QUARTER_TURN_RADIANS
        self._faces, self._rejected, tables = [], [], []
        for level in reversed(self._pyramid.levels):
            tables.append(self._pyramid.scan_level(level, quarter_turns))
            if self._foreground_only or level is self._pyramid.levels[0]:
                self._cells = np.concatenate(tables)
                strong_cells = self._cells[self._cells[:, CONFIDENCE] > PROPOSAL_CONFIDENCE]
                for proposal in filter(self._is_new, fuse_predictions(strong_cells)):
                    self._verify_proposal(proposal, proposal.confidence)
                if self._compute_min_size() >= RELIABLE_FACE_SIZE_PIXELS * level.downscale_factor:
                    return self._faces
        if self._max_empty_batches or not self._faces:
            self._screen_weak_proposals(max(1, self._max_empty_batches))
        return self._faces

    def _screen_weak_proposals(self, max_empty_batches: int) -> None:
        cells, sizes = self._cells.copy(), compute_sizes(self._cells) / self._downscale_factor
        is_weak = cells[:, CONFIDENCE] < LOW_CONFIDENCE
        ratios = np.clip(sizes[is_weak] / SMALL_FACE_SIZE_PIXELS, 1, MAX_WEAK_SIZE_RATIO)
        cells[is_weak, EXTENTS] /= ratios[:, None]
        cells = cells[~is_weak | (sizes < MAX_WEAK_BOX_SIZE_PIXELS)]
        cell_count = CELLS_PER_EMPTY_BATCH * max_empty_batches
        cells = cells[np.argsort(-cells[:, CONFIDENCE])[:cell_count]]
        proposals = filter(self._is_new, fuse_predictions(cells))
        remaining_count = max_empty_batches
        while remaining_count and (batch := list(islice(proposals, SCREENING_BATCH_SIZE))):
            face_count = len(self._faces)
            requests = [(proposal, self._orientation) for proposal in batch]
            for proposal, screened in zip(batch, self._refiner.screen_proposals(requests)):
                if screened.confidence >= SCREENING_CONFIDENCE and self._is_new(screened):
                    self._verify_proposal(screened, proposal.confidence)
            remaining_count -= len(self._faces) == face_count

    def _verify_proposal(self, proposal: Detection, proposal_confidence: float) -> None:
        """Refine `proposal`, and record it as a face or as rejected."""
        face = self._refiner.refine_proposal(proposal, self._orientation)
        is_tiny = face.width < TINY_FACE_WIDTH_PIXELS
        min_mean = TINY_FACE_CONFIDENCE if is_tiny else DETECTION_CONFIDENCE
        # The confidence that the wider patch needs, for acceptance on two views or on three.
        required = min(2 * MEDIUM_CONFIDENCE, 3 * min_mean - proposal_confidence)
        required -= face.confidence
        if face.width >= self._min_width and (
            face.confidence >= HIGH_CONFIDENCE
            or min(proposal_confidence, face.confidence) >= MEDIUM_CONFIDENCE
            or (
                required <= UPRIGHT_CONFIDENCE
                and self._refiner.measure_context_confidence(face, self._orientation) >= required
            )
        ):
            self._faces.append(face)
        else:
            self._rejected.append(proposal)

    def _is_new(self, proposal: Detection) -> bool:
        """Return whether `proposal` is large enough and has not been examined."""
        # A rejected proposal may hold, or lie within, a face of another size.
        similar = (other for other in self._rejected if 0.5 < proposal.size / other.size < 2)
        return (
            proposal.width >= self._min_width
            and proposal.size >= self._compute_min_size()
            and not any(map(proposal.is_duplicate_of, self._faces))
            and not any(map(proposal.is_duplicate_of, similar))
        )

    def _compute_min_size(self) -> float:
        """Return the size in image pixels under which a proposal is background to be skipped."""
        faces = self._faces if self._foreground_only else ()
        sizes = (face.size for face in faces if face.confidence >= HIGH_CONFIDENCE)
        return MIN_FOREGROUND_SIZE_RATIO * max(sizes, default=0)

    def _search_rolls(self, *, is_upright: bool) -> list[Detection]:
        """Screen uncertain faces and unexplained proposals at several rolls; refine the best."""
        min_size = max(self._compute_min_size(), SMALL_FACE_SIZE_PIXELS * self._downscale_factor)
        uncertain = [
            face
            for face in sorted(self._faces, key=lambda face: -face.size)
            if face.confidence < UPRIGHT_CONFIDENCE and face.size >= min_size
        ]
        candidates = uncertain[:MAX_UNCERTAIN_FACE_COUNT]
        requests = [(face, index * math.tau / 8) for face in candidates for index in range(8)]
        for proposal in self._find_unexplained_proposals(min_size, is_upright=is_upright):
            roll_count = 8 if proposal.confidence > PROPOSAL_CONFIDENCE else 4
            requests += [(proposal, index * math.tau / roll_count) for index in range(roll_count)]
        best_views: dict[Detection, tuple[Detection, float]] = {}
        for batch in batched(requests, SCREENING_BATCH_SIZE, strict=False):
            for (candidate, roll), screened in zip(batch, self._refiner.screen_proposals(batch)):
                if not roll or screened.confidence > best_views[candidate][0].confidence:
                    best_views[candidate] = screened, roll
        faces = []
        for candidate, (screened, roll) in best_views.items():
            if candidate in uncertain and not roll:
                faces.append(candidate)
            elif screened.confidence >= SCREENING_CONFIDENCE:
                faces.append(self._refiner.refine_proposal(screened, roll))
        return faces

    def _find_unexplained_proposals(self, min_size: float, *, is_upright: bool) -> list[Detection]:
        sizes = compute_sizes(self._cells)
        is_candidate = sizes >= min_size
        is_strong = self._cells[:, CONFIDENCE] > PROPOSAL_CONFIDENCE
        if is_upright or len(self._pyramid.levels) == 1:
            is_candidate &= is_strong  # Weak cells would double a frame's or a portrait's time.
        elif (
            not self._faces
            and self._downscale_factor >= CAMERA_DOWNSCALE_FACTOR
            and not self._pyramid.is_gray
        ):
            is_candidate &= is_strong  # Most such images are upright and have no face.
        elif not self._faces:  # The coarse rotations will show the large faces.
            coarse_factor = self._pyramid.levels[0].longer_side / ROTATED_LEVEL_SIDE_PIXELS
            max_size = MAX_WEAK_BOX_SIZE_PIXELS * coarse_factor * self._downscale_factor
            is_candidate &= is_strong | (sizes < max_size)
        cells = self._cells[is_candidate]
        for face in self._faces:
            cells = cells[np.hypot(*(cells[:, CENTER] - face.center).T) > HEAD_RADIUS * face.size]
        cells[:, EXTENTS] /= ROTATED_SIZE_RATIO
        return list(islice(fuse_predictions(cells), MAX_UNEXPLAINED_PROPOSAL_COUNT))

    def _search_occluded_portrait(self) -> list[Detection]:
        """Return the face of a portrait whose skin is covered or colorless, if it has one."""
        level = self._pyramid.levels[-1]
        cells = self._pyramid.scan_level(level)
        min_size = MIN_PORTRAIT_SIZE_FRACTION * level.longer_side * level.downscale_factor
        is_large = compute_sizes(cells) >= min_size
        proposals = fuse_predictions(
            cells[is_large & (cells[:, CONFIDENCE] > MIN_PORTRAIT_CONFIDENCE)]
        )
        faces = map(self._refiner.refine_with_color_gain, islice(proposals, 1))
        return [face for face in faces if face.confidence >= MEDIUM_CONFIDENCE]

    def _search_coarse_rotations(self) -> list[Detection]:
        """Return the best face of a small level in each of the other three orientations."""
        levels = self._pyramid.levels
        side = (
            GRAY_ROTATED_LEVEL_SIDE_PIXELS if self._pyramid.is_gray else ROTATED_LEVEL_SIDE_PIXELS
        )
        level = next((level for level in levels[::-1] if level.longer_side >= side), levels[0])
        level = level.scale_down(max(1, level.longer_side / side))
        faces = []
        for quarter_turns in (1, 2, 3):
            cells = self._pyramid.scan_level(level, quarter_turns)
            proposals = fuse_predictions(cells[cells[:, CONFIDENCE] > PROPOSAL_CONFIDENCE])
            if proposal := next(proposals, None):
                orientation = quarter_turns * QUARTER_TURN_RADIANS
                faces.append(self._refiner.refine_proposal(proposal, orientation))
        return faces


def _estimate_orientation(upright: list[Detection], rolled: list[Detection]) -> int:
    """Return the most common roll, in quarter turns, of the faces whose roll is known."""
    votes = Counter({0: 0})  # Upright wins ties.
    votes.update(
        count_quarter_turns(face.roll)
        for face in apply_nms(upright + rolled)
        if face.confidence >= (MEDIUM_CONFIDENCE if face in rolled else UPRIGHT_CONFIDENCE)
    )
    return votes.most_common(1)[0][0]


def _compute_evidence(faces: Iterable[Detection]) -> float:
    """Return how strongly `faces` suggest that the orientation of their search is the image's."""
    return sum(max(0.0, face.confidence - MEDIUM_CONFIDENCE) for face in faces)
