"""Detection, alignment and embedding of the faces in one image.

The image libraries are imported lazily, so that their import overlaps the loading of the encoder.
"""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.detection.base import Detection, Detector
from facecli.detection.liveness import LivenessDetector
from facecli.embedding.base import Embedding, Encoder
from facecli.embedding.quality import PROBE_QUALITY, Quality
from facecli.embedding.records import NO_FACE, AlignedFace, AnalyzedFace, SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.errors import PhotoError
from facecli.inference.store import ModelStore
from facecli.media.source import MediaSource
from facecli.parallel import map_ordered, run_in_thread
from facecli.pipeline.face_selection import FaceSelector
lazy from facecli.detection.haar import HaarDetector
lazy from facecli.detection.whole_image import FixedCropDetector, LandmarkCropDetector
lazy from facecli.detection.yunet.detector import YuNetDetector
lazy from facecli.embedding.alignment import (
    CROP_SIDE_PIXELS,
    REFERENCE_LANDMARKS,
    extract_aligned_crop,
)
lazy from facecli.media.image import DecodedImage

logger = logging.getLogger(__name__)


def align_face(detection: Detection, image: DecodedImage) -> AlignedFace:
    crop = extract_aligned_crop(image, detection)
    quality = Quality.from_crop(crop, detection.width / image.source_downscale_factor)
    return AlignedFace(detection, detection.compute_box(image), crop, quality)


def add_liveness(
    face: AlignedFace, image: DecodedImage, liveness_detector: LivenessDetector | None
) -> AlignedFace:
    """Return `face` with its `liveness` in `image`, or unchanged if there is no detector."""
    if liveness_detector is None:
        return face
    return replace(face, liveness=liveness_detector.estimate_liveness(image, face.detection))


class FaceSelection(NamedTuple):
    """The result of applying a `FaceSelector` to an image.

    Attributes:
        target: The selected face, or the reason why none could be selected.
        alternatives: The selector's other candidates, if they were requested.
    """

    target: AlignedFace | SampleRejection
    alternatives: tuple[AlignedFace, ...] = ()


def _build_selection(
    detections: list[Detection],
    image: DecodedImage,
    face_selector: FaceSelector,
    with_alternatives: bool,
) -> FaceSelection:
    candidates = face_selector.find_candidates(detections, image)
    if isinstance(candidates, SampleRejection):
        return FaceSelection(candidates)
    selected = face_selector.select_candidate(candidates, image)
    target = selected if isinstance(selected, SampleRejection) else align_face(selected, image)
    if not with_alternatives:
        return FaceSelection(target)
    alternatives = (align_face(face, image) for face in candidates if face is not selected)
    return FaceSelection(target, tuple(alternatives))


class Pipeline:
    """The detector and the encoder of `spec`, loaded from `store` on first use. Thread-safe."""

    def __init__(self, spec: ModelSpec, store: ModelStore) -> None:
        self.spec = spec
        self._store = store
        self._load_lock = threading.Lock()
        self._has_spare_core = False

    def load_models(self) -> None:
        """Load the encoder and the detector once, whichever thread calls first."""
        with self._load_lock:
            _ = self.encoder, self.detector

    def load_detector(self) -> None:
        """Like `load_models`, for a caller that may not need the encoder."""
        with self._load_lock:
            _ = self.detector

    def warm_up(self, job_count: int) -> None:
        """Run each network on a blank image, because a network's first inference is slow.

        With a `job_count` above 1, a second inference request is created for the encoder, and
        `embed_face_with_tta` then uses two threads. Without a warm-up, creating that request would
        take longer than it saves.
        """
        blank_image = np.full((480, 640, 3), 128, np.uint8)
        self.detect_and_align_faces(MediaSource.from_input(blank_image))
        blank_crops = [blank_image[:CROP_SIDE_PIXELS, :CROP_SIDE_PIXELS]] * 8
        list(map_ordered(self.encoder.extract_features, blank_crops, min(2, job_count)))
        self._has_spare_core = job_count > 1

    @cached_property
    def detector(self) -> Detector:
        logger.debug("Loading the detector %s", self.spec.detector)
        if self.spec.detector == "haar":
            return HaarDetector()
        if self.spec.detector == "yunet":
            return YuNetDetector(self._store)
        if self.spec.encoder_class.is_pixel_based:
            return FixedCropDetector(REFERENCE_LANDMARKS, CROP_SIDE_PIXELS)
        return LandmarkCropDetector(YuNetDetector(self._store))

    @cached_property
    def encoder(self) -> Encoder:
        logger.debug("Loading the encoder %s", self.spec.label)
        return self.spec.load_encoder(self._store)

    def detect_faces(
        self, image: DecodedImage, *, foreground_only: bool = False
    ) -> list[Detection]:
        """Return the detections in `image`, sorted from left to right.

        With `foreground_only`, the detector may omit faces that are much smaller than the largest.
        """
        self.load_detector()
        faces = self.detector.detect(image, foreground_only=foreground_only)
        logger.debug("Searched %d x %d pixels: faces=%d", image.width, image.height, len(faces))
        return sorted(faces, key=lambda face: face.center[0])

    def detect_and_align_faces(self, source: MediaSource) -> list[AlignedFace] | SampleRejection:
        """Return the faces from left to right, or why `source` is unreadable or has no face."""
        self.load_models()
        try:
            with source.open_image() as image:
                return [align_face(face, image) for face in self.detect_faces(image)] or NO_FACE
        except PhotoError as error:
            return SampleRejection("error", str(error))

    def select_faces(
        self,
        source: MediaSource,
        face_selectors: Sequence[FaceSelector],
        *,
        with_alternatives: bool,
    ) -> list[FaceSelection]:
        """Detect the faces of `source` once, and return a selection for each of `face_selectors`.

        Args:
            source: An image. If it is unreadable, each target is an "error" rejection.
            face_selectors: The selection criteria.
            with_alternatives: Also align the candidates that were not selected.
        """
        self.load_models()
        foreground_only = all(face_selector.is_in_foreground for face_selector in face_selectors)
        try:
            with source.open_image() as image:
                detections = self.detect_faces(image, foreground_only=foreground_only)
                return [
                    _build_selection(detections, image, face_selector, with_alternatives)
                    for face_selector in face_selectors
                ]
        except PhotoError as error:
            return [FaceSelection(SampleRejection("error", str(error)))] * len(face_selectors)

    def select_target_face(
        self,
        source: MediaSource,
        face_selector: FaceSelector,
        liveness_detector: LivenessDetector | None = None,
    ) -> AlignedFace | SampleRejection:
        """Return the selected face if it meets `PROBE_QUALITY`, or else the rejection.

        With `liveness_detector`, the face has its `liveness`.
        """
        self.load_models()
        try:
            with source.open_image() as image:
                foreground_only = face_selector.is_in_foreground
                detections = self.detect_faces(image, foreground_only=foreground_only)
                face, _ = _build_selection(detections, image, face_selector, False)
                if isinstance(face, SampleRejection):
                    return face
                face = add_liveness(face, image, liveness_detector)
        except PhotoError as error:
            return SampleRejection("error", str(error))
        if reason := face.quality.get_rejection_reason(PROBE_QUALITY):
            return SampleRejection(*reason, face.box)
        return face

    def embed_face(self, face: AlignedFace) -> AnalyzedFace:
        """Embed `face` without flip test-time augmentation (TTA)."""
        features = self.encoder.extract_features(face.crop)
        embedding = self.encoder.build_embedding([features], face.crop, face.quality.quality_scale)
        return AnalyzedFace(
            box=face.box,
            landmarks=face.detection.landmarks,
            confidence=face.detection.confidence,
            quality=face.quality,
            embedding=embedding,
            tta_embedding=None if self.encoder.uses_flip_tta else embedding,
            crop=face.crop,
            features=features,
            liveness=face.liveness,
        )

    def embed_face_with_tta(self, face: AlignedFace) -> AnalyzedFace:
        """Embed `face` with flip TTA at the lowest latency: on two threads after `warm_up`."""
        if not (self._has_spare_core and self.encoder.uses_flip_tta):
            return self.apply_flip_tta(self.embed_face(face))
        flipped_features = run_in_thread(lambda: self.encoder.extract_features(face.crop[:, ::-1]))
        return self.apply_flip_tta(self.embed_face(face), flipped_features.result())

    def apply_flip_tta(
        self, face: AnalyzedFace, flipped_features: FloatArray | None = None
    ) -> AnalyzedFace:
        """Return `face` with its `tta_embedding`, or unchanged if it has one or has no crop.

        Args:
            face: A result of `embed_face`.
            flipped_features: The encoder's output for the mirrored crop, if already computed.
        """
        if face.tta_embedding or face.crop is None or face.features is None:
            return face
        if flipped_features is None:
            flipped_features = self.encoder.extract_features(face.crop[:, ::-1])
        features = [face.features, flipped_features]
        tta_embedding = self.encoder.build_embedding(
            features, face.crop, face.quality.quality_scale
        )
        return replace(face, tta_embedding=tta_embedding)

    def embed_crop(self, crop: ImageArray, quality_scale: float) -> Embedding:
        """Embed a stored crop, with flip TTA if the encoder uses it.

        Args:
            crop: An aligned RGB face of shape (CROP_SIDE_PIXELS, CROP_SIDE_PIXELS, 3).
            quality_scale: The `Quality.quality_scale` that was measured on the source image.
        """
        features = [self.encoder.extract_features(crop)]
        if self.encoder.uses_flip_tta:
            features.append(self.encoder.extract_features(crop[:, ::-1]))
        return self.encoder.build_embedding(features, crop, quality_scale)
