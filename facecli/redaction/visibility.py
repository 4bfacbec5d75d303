"""Finds everything that may be a face, and decides which faces stay visible."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from facecli.detection.base import Detection
from facecli.detection.yunet.detector import YuNetDetector
from facecli.embedding.records import AlignedFace, AnalyzedFace, TrackInterval
from facecli.embedding.spec import ModelSpec
from facecli.errors import FacecliError, GalleryError
from facecli.gallery.snapshot import GalleryProvider
from facecli.hints import Argument, format_command
from facecli.identification.identify import decide_faces
from facecli.identification.rows import build_face_row
from facecli.media.image import DecodedImage
from facecli.media.source import MediaSource
from facecli.pipeline.face_pipeline import align_face
from facecli.redaction.masks import Mask, Rectangle
from facecli.types import Box, Row

# An unrefined detection under this confidence is more often hair, a hand or a torso than a face.
MIN_PROBABLE_CONFIDENCE = 0.6
# The limit for a low-confidence detection rises between these face sizes, in an image that is at
# most `REFERENCE_SIDE_PIXELS` long. On WIDER FACE, about 1 in 100 detections under it is a face.
LOW_CONFIDENCE_SIZES_PIXELS, LOW_CONFIDENCE_LIMITS = (48, 110), (0.15, 0.45)
REFERENCE_SIDE_PIXELS = 1024
# With `only`, a face is a near miss from the score that this fraction of non-mated faces reach.
# The second applies to a degraded face, whose mated scores are lower.
NEAR_MISS_FMR, DEGRADED_NEAR_MISS_FMR = 0.05, 0.2
MIN_FRONTAL_CONFIDENCE = 0.88  # turned and occluded faces are detected with less
VIDEO_ATTEMPT_COUNT = 10  # the roughly independent views of a face that share one FPIR


@dataclass(frozen=True)
class PersonSelection:
    """Who stays visible; by default, no face. Names are spelled as in the gallery.

    Attributes:
        keep: These people stay visible.
        keep_enrolled: Every enrolled person stays visible.
        only: These people are hidden, and everybody else stays visible.
    """

    keep: Sequence[str] = ()
    keep_enrolled: bool = False
    only: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.only and (self.keep or self.keep_enrolled):
            other = Argument("keep") if self.keep else Argument("keep_enrolled")
            raise FacecliError(
                f"{Argument('only')} keeps everybody else visible, so it cannot be combined with "
                f"{other}."
            )

    @property
    def needs_gallery(self) -> bool:
        return bool(self.keep or self.keep_enrolled or self.only)


class FaceCandidate(NamedTuple):
    """Something that may be a face.

    Attributes:
        aligned_face: Set if it is to be compared with the gallery.
        is_low_confidence: Whether it is too weak for its size to be hidden on its own.
    """

    detection: Detection
    box: Box
    aligned_face: AlignedFace | None
    is_low_confidence: bool


@dataclass(frozen=True, slots=True)
class FaceOutcome:
    """The decision on one candidate.

    Attributes:
        row: Has the status "kept" or "redacted".
        mask: Where the face is, whether or not it is hidden.
        confidence: The detector's confidence.
        is_probable: Whether it is more likely a face than a false detection.
        is_low_confidence: As in `FaceCandidate`.
    """

    row: Row
    mask: Mask
    confidence: float
    is_probable: bool
    is_low_confidence: bool

    @property
    def is_visible(self) -> bool:
        return self.row.status == "kept"


class VisibilityPolicy:
    """Applies a `PersonSelection` with one snapshot of the gallery. Threads may share it.

    Raises:
        GalleryError: `selection` needs a gallery, and it is empty or too inaccurate.
        ModelError: A model cannot be loaded.
    """

    def __init__(self, gallery_provider: GalleryProvider, selection: PersonSelection) -> None:
        self._session, self._selection = gallery_provider.session, selection
        spec = ModelSpec.from_options()
        if selection.needs_gallery:
            self._snapshot = gallery_provider.get_snapshot()
            spec = self._snapshot.settings.spec
            if spec.encoder_class.is_pixel_based:
                raise GalleryError(
                    f"The gallery's encoder, {spec.encoder}, is too inaccurate to decide who stays "
                    f"visible: run {format_command('train', encoder='sface')} first."
                )
            if spec.detector not in ("yunet", "haar"):
                raise GalleryError(
                    f"The gallery's faces are not aligned (detector {spec.detector!r}), so they "
                    "cannot be compared with detected ones: enroll them in a new gallery."
                )
            self._image_policy = self._snapshot.create_policy(None)
            self._video_policy = self._snapshot.create_policy(
                None, attempt_count=VIDEO_ATTEMPT_COUNT
            )
            self._pipeline = self._session.get_pipeline(spec)
            self._pipeline.load_models()
        # Only YuNet has a sensitive mode, so it is used whatever the gallery's detector is.
        detector = self._session.get_pipeline(replace(spec, detector="yunet")).detector
        assert isinstance(detector, YuNetDetector)
        self._detector = detector

    def find_candidates(self, image: DecodedImage, *, fast: bool = False) -> list[FaceCandidate]:
        """Return the candidates from left to right. `fast` is the search for video frames."""
        detections = self._detector.detect_sensitively(image, fast=fast)
        return [
            FaceCandidate(
                detection,
                detection.compute_box(image),
                align_face(detection, image)
                if detection.is_refined and self._selection.needs_gallery
                else None,
                _is_low_confidence(detection, image),
            )
            for detection in sorted(detections, key=lambda detection: detection.center)
        ]

    def decide_candidate(
        self, candidate: FaceCandidate, source: MediaSource, time: float | None = None
    ) -> Row:
        """Return a row with the status "kept" or "redacted".

        Args:
            candidate: A result of `find_candidates`.
            source: The file that shows it, to which rejections refer.
            time: Seconds into a video, or None for an image.
        """
        if candidate.aligned_face is None:
            row = Row(source.path, "redacted", box=candidate.box)
            if not self._selection.needs_gallery:
                return row
            reason = "it is too indistinct to compare, and may not be a face"
            return replace(row, reason=reason, reason_code="indistinct")
        face = self._pipeline.embed_face(candidate.aligned_face)
        policy = self._image_policy
        if time is not None:
            face, policy = (
                replace(face, interval=TrackInterval(time, time, time)),
                self._video_policy,
            )
        [(decision, nearest)] = decide_faces(
            [face], self._snapshot, policy, self._session, sources=[source]
        )
        row = build_face_row(
            source.path, face, policy=policy, decision=decision, nearest=nearest[:1]
        )
        if self._selection.only:
            return self._apply_only(row, face, source)
        is_kept = decision.is_match and (
            self._selection.keep_enrolled or row.name in self._selection.keep
        )
        return replace(row, status="kept" if is_kept else "redacted")

    def _apply_only(self, row: Row, face: AnalyzedFace, source: MediaSource) -> Row:
        """Keep the face of `identify`'s `row` if it is clearly none of the people in `only`."""
        snapshot = self._snapshot
        if row.name in self._selection.only or snapshot.get_rejection_reason(face):
            return replace(row, status="redacted")
        [vector] = snapshot.project_embeddings([face.embedding])
        threshold = self._compute_near_miss_threshold(face, is_match=row.status == "match")
        for name in self._selection.only:
            claim = snapshot.search.score_claim(name, vector)
            is_near_miss = claim is None or claim.score >= threshold
            if is_near_miss and not snapshot.rejections.is_rejected(name, face, source):
                reason = f"it could be {name}"
                return replace(row, status="redacted", reason=reason, reason_code="near_miss")
        return replace(row, status="kept", reason=None, reason_code=None)

    def _compute_near_miss_threshold(self, face: AnalyzedFace, *, is_match: bool) -> float:
        """Return the score against a person in `only` from which `face` is hidden.

        A face that matches another person is hidden only if that person would be accepted too.
        """
        settings = self._snapshot.settings
        assert settings.matcher and settings.thresholds  # `create_policy` raises without them
        if is_match:
            return settings.thresholds.verify
        is_degraded = face.embedding.covariate or face.confidence < MIN_FRONTAL_CONFIDENCE
        rate = DEGRADED_NEAR_MISS_FMR if is_degraded else NEAR_MISS_FMR
        return settings.matcher.calibration.interpolate_threshold(rate)


def _is_low_confidence(detection: Detection, image: DecodedImage) -> bool:
    scale = max(1, max(image.width, image.height) / REFERENCE_SIDE_PIXELS)
    min_confidence = np.interp(
        detection.size / scale, LOW_CONFIDENCE_SIZES_PIXELS, LOW_CONFIDENCE_LIMITS
    )
    return not detection.is_refined and bool(detection.confidence < min_confidence)


def build_outcomes(candidates: Sequence[FaceCandidate], rows: Sequence[Row]) -> list[FaceOutcome]:
    """Pair the candidates of one image with their rows, dropping duplicates of visible faces."""
    outcomes = [
        FaceOutcome(
            row,
            Mask.from_detection(detection),
            detection.confidence,
            is_probable=detection.is_refined or detection.confidence >= MIN_PROBABLE_CONFIDENCE,
            is_low_confidence=is_low_confidence,
        )
        for (detection, _, _, is_low_confidence), row in zip(candidates, rows, strict=True)
    ]
    visible_faces = [outcome.mask.face for outcome in outcomes if outcome.is_visible]
    return [
        outcome
        for outcome, candidate in zip(outcomes, candidates)
        if candidate.detection.is_refined
        or not any(_is_duplicate(outcome, face) for face in visible_faces)
    ]


def _is_duplicate(outcome: FaceOutcome, visible_face: Rectangle) -> bool:
    """Return whether an unrefined detection is a second box around, or on, `visible_face`."""
    is_probable_neighbor = outcome.is_probable and outcome.mask.face.size < visible_face.size
    return visible_face.contains_point(outcome.mask.face.center) and not is_probable_neighbor
