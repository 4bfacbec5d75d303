"""The results of face analysis, which precedes matching and does not depend on a gallery."""

from dataclasses import dataclass
from typing import Literal

from facecli.arrays import FloatArray, ImageArray
from facecli.detection.base import Detection
from facecli.embedding.base import Embedding
from facecli.embedding.quality import Quality
from facecli.media.source import MediaSource
from facecli.types import Box, ReasonCode


@dataclass(frozen=True, slots=True)
class AlignedFace:
    """A detected face before embedding.

    Attributes:
        detection: The detector's output.
        box: The bounding box in pixels of the full-size, oriented image.
        crop: The aligned RGB face, of shape (CROP_SIDE_PIXELS, CROP_SIDE_PIXELS, 3).
        quality: Its width and sharpness.
    """

    detection: Detection
    box: Box
    crop: ImageArray
    quality: Quality
    liveness: float | None = None  # the probability of a live face, if it was checked


@dataclass(frozen=True, slots=True)
class TrackInterval:
    """The extent of a track in a video. All times are in seconds.

    Attributes:
        time: The time of the keyframe with the highest quality.
        trajectory: The time and the box in each sampled frame, if they were requested.
    """

    start: float
    end: float
    time: float
    trajectory: tuple[tuple[float, Box], ...] = ()


@dataclass(frozen=True, slots=True)
class AnalyzedFace:
    """An embedded face in an image, or an aggregated track in a video.

    Attributes:
        box: The bounding box in pixels of the full-size, oriented image.
        landmarks: The eyes, the nose tip and the mouth corners, in the same coordinates.
        confidence: The detector's confidence.
        quality: The face's width and sharpness.
        embedding: The embedding without flip test-time augmentation (TTA).
        tta_embedding: The embedding with flip TTA, or None until it is computed.
        crop: The aligned face, or None if the face comes from an index.
        features: The encoder's raw output, or None if the face comes from an index.
        interval: The track's times, or None for an image.
    """

    box: Box
    landmarks: FloatArray  # Shape (5, 2).
    confidence: float
    quality: Quality
    embedding: Embedding
    tta_embedding: Embedding | None
    crop: ImageArray | None = None
    features: FloatArray | None = None
    interval: TrackInterval | None = None
    liveness: float | None = None  # as in `AlignedFace`

    @property
    def best_embedding(self) -> Embedding:
        return self.tta_embedding or self.embedding

    @property
    def quality_score(self) -> float:
        """A value for ranking faces, whose scale has no meaning."""
        penalty = self.embedding.distance_scale if self.embedding.covariate else 1
        return compute_quality_score(self.quality, self.confidence) / penalty


def compute_quality_score(quality: Quality, confidence: float) -> float:
    """Combine sharpness, size and `confidence`, a proxy for frontal pose, into [0, 1]."""
    sharpness, size = min(quality.sharpness, 0.4) / 0.4, min(quality.width, 100) / 100
    return float(min(confidence, 1) ** 2 * sharpness**0.5 * size**0.25)


@dataclass(frozen=True, slots=True)
class SampleRejection:
    """The reason why a source has no usable face: a failure to acquire.

    Attributes:
        reason_code: "error" if it is unreadable, "no_face", or why its face is unusable.
        reason: An explanation for the user.
        box: The face that was rejected, if there is one.
    """

    reason_code: ReasonCode
    reason: str
    box: Box | None = None

    @property
    def rejection_type(self) -> Literal["error", "no_face", "unclear"]:
        code = self.reason_code
        return code if code == "error" or code == "no_face" else "unclear"


NO_FACE = SampleRejection("no_face", "no face was found")


@dataclass(frozen=True, slots=True)
class SourceAnalysis:
    """The analysis of an image, or one part of the analysis of a video.

    Attributes:
        faces: An image's faces from left to right, or the tracks that have just closed.
        sample_rejection: Why there are no faces. A truncated video has it in its last part.
        is_last: Whether this is the last part for `source`.
        digest: The SHA-256 of the content, with an index or `AnalysisOptions.digests`.
        capture_date: When the source was recorded, in ISO 8601.
    """

    source: MediaSource
    faces: tuple[AnalyzedFace, ...] = ()
    sample_rejection: SampleRejection | None = None
    is_last: bool = True
    digest: bytes | None = None
    capture_date: str | None = None
