"""Face extraction for enrollment: skip enrolled files, and embed the candidate faces of others."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np

from facecli.arrays import ImageArray, l2_normalize
from facecli.embedding.alignment import (
    compute_thumbnail,
    encode_crop,
)
from facecli.embedding.base import Embedding
from facecli.embedding.quality import ENROLLMENT_QUALITY
from facecli.embedding.records import AlignedFace, AnalyzedFace, SampleRejection
from facecli.enrollment.labeling import IdentityGroup, LabeledImage
from facecli.enrollment.stored_crops import StoredCrop, prepare_crop
from facecli.errors import PhotoError
from facecli.gallery.rejection_filter import compute_digest
from facecli.gallery.store import Gallery, ImageRecord, StoredFace
from facecli.matching.duplicate_thresholds import MIN_CANDIDATE_COSINE
from facecli.matching.label_validation import EnrollmentSample
from facecli.matching.scores import scale_embeddings
from facecli.media import provenance
from facecli.media.file_discovery import resolve_parent_directory
from facecli.media.orientation import NormalizedBox
from facecli.media.source import MediaSource
from facecli.names import compute_name_key, is_blank
from facecli.pipeline.face_pipeline import FaceSelection, Pipeline
from facecli.pipeline.face_selection import FaceSelector
from facecli.types import Box

EXTRACTION_BATCH_SIZE = 4  # the images of one person in one task
# If another image of the person is this similar, averaging with it reduces noise as flip TTA would,
# so the flipped crop is not embedded.
MIN_CONSISTENT_COSINE = 0.55
MAX_PREFETCHED_FACE_COUNT = 4000  # bounds the cached crops to 150 MB
# The position of the face in the crops that `group` writes.
_CENTER_SELECTOR = FaceSelector(region_box=NormalizedBox(0.3, 0.3, 0.4, 0.4))
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True)
class AlreadyEnrolled:
    """The outcome for an image whose content is already enrolled under its label."""

    record: ImageRecord


@dataclass(frozen=True)
class NewFace:
    """An embedded face that has yet to pass the identity checks.

    Attributes:
        box: Its position in the image, which is unknown if it comes from another gallery.
        stored: The data to store if it is accepted.
        sample: The data for label validation.
        relabeled_records: Records of the same file under labels that the user has since corrected.
        retained_records: The other records of the same file.
        replaced_record: The same person's record of another face in the file, to be deleted.
    """

    box: Box | None
    stored: StoredFace
    sample: EnrollmentSample
    relabeled_records: tuple[ImageRecord, ...]
    retained_records: tuple[ImageRecord, ...]
    replaced_record: ImageRecord | None = None


@dataclass(frozen=True)
class ExtractionResult:
    """The selected face of one image, or why there is none, and its other foreground faces.

    Validation replaces `outcome` with one of `alternatives` if that matches the person better.
    """

    image: LabeledImage
    outcome: AlreadyEnrolled | NewFace | SampleRejection
    alternatives: tuple[NewFace, ...] = ()


@dataclass(frozen=True)
class _DetectionResult:
    image: LabeledImage
    outcome: AlreadyEnrolled | AlignedFace | NewFace | SampleRejection
    alternatives: tuple[AlignedFace, ...] = ()
    digest: bytes = b""
    relabeled_records: tuple[ImageRecord, ...] = ()
    retained_records: tuple[ImageRecord, ...] = ()
    replaced_record: ImageRecord | None = None


def get_stored_path(source: MediaSource) -> str:
    """Return the path to store in the gallery: absolute for a file, else the display label."""
    return resolve_parent_directory(source.path) if source.in_memory_data is None else source.path


def is_same_face(gallery: Gallery, face: NewFace, record: ImageRecord) -> bool:
    """Return whether `record`, which is of the same file as `face`, holds that face."""
    embedding, vector = gallery.load_embedding(record.id), face.stored.vector
    return (
        embedding is not None
        and embedding.shape == vector.shape
        and bool(l2_normalize(embedding) @ l2_normalize(vector) >= MIN_CANDIDATE_COSINE)
    )


@dataclass(frozen=True)
class FaceExtractor:
    """The detection and embedding stages of an enrollment, which run on worker threads.

    Attributes:
        gallery: The gallery in which files are looked up by digest.
        pipeline: The gallery's detector and encoder.
        listed_labels: The (path, name key) pairs that this run's rosters or tags give.
        was_empty: Whether the gallery was empty at the start, so that lookups can be skipped.
        pending_selectors: The selectors of the tagged faces, for each path not yet processed.
    """

    gallery: Gallery
    pipeline: Pipeline
    listed_labels: set[tuple[str, str]]
    was_empty: bool
    pending_selectors: dict[str, list[FaceSelector]]
    _prefetched: dict[tuple[bytes, FaceSelector], FaceSelection] = field(default_factory=dict)

    def detect_batch(
        self, batch: tuple[IdentityGroup, list[LabeledImage]]
    ) -> list[_DetectionResult]:
        group, images = batch
        return [self._detect_image(group, image) for image in images]

    def embed_batch(self, detections: list[_DetectionResult]) -> list[ExtractionResult]:
        """Embed the faces from `detect_batch`, with flip TTA unless another image confirms them."""
        faces_by_image = [
            [self._embed_face(face) for face in (detection.outcome, *detection.alternatives)]
            for detection in detections
        ]
        consistent_ids = _find_consistent_face_ids(
            [faces[0] for faces in faces_by_image if isinstance(faces[0], AnalyzedFace)]
        )
        results = []
        for detection, faces in zip(detections, faces_by_image):
            # The alternatives skip TTA too, since they rarely outscore a consistent face.
            needs_tta = id(faces[0]) not in consistent_ids
            outcome, *alternatives = (
                _create_new_face(
                    detection, self.pipeline.apply_flip_tta(face) if needs_tta else face
                )
                if isinstance(face, AnalyzedFace)
                else face
                for face in faces
            )
            record = detection.replaced_record
            if (
                record
                and isinstance(outcome, NewFace)
                and is_same_face(self.gallery, outcome, record)
            ):
                outcome = AlreadyEnrolled(record)
            usable_faces = tuple(face for face in alternatives if isinstance(face, NewFace))
            results.append(ExtractionResult(detection.image, outcome, usable_faces))
        return results

    def find_relabeled_records(self, groups: Iterable[IdentityGroup]) -> set[ImageRecord]:
        """Return the records whose images were moved or listed under another name in `groups`.

        An image that is still at its path has only been reached from another directory level, so
        it is not included. Every file is hashed.
        """
        relabeled: set[ImageRecord] = set()
        retained: set[ImageRecord] = set()
        for group in [] if self.was_empty else groups:
            for image in group.images:
                if image.stored_crop:  # a merge relabels nothing
                    continue
                records = self.gallery.find_images_by_digest(compute_digest(image.source))
                if enrolled := self._find_enrolled(group, image, records):
                    retained.add(enrolled.record)
                    continue
                relabeled.update(
                    record
                    for record in records
                    if group.label_source == "list" or record.path != get_stored_path(image.source)
                    if self._is_relabeled(group, image, record)
                )
        return relabeled - retained

    def _embed_face(
        self, face: AlreadyEnrolled | AlignedFace | NewFace | SampleRejection
    ) -> AlreadyEnrolled | NewFace | AnalyzedFace | SampleRejection:
        if not isinstance(face, AlignedFace):
            return face
        reason = face.quality.get_rejection_reason(ENROLLMENT_QUALITY)
        return SampleRejection(*reason, face.box) if reason else self.pipeline.embed_face(face)

    def _embed_stored_crop(
        self, group: IdentityGroup, image: LabeledImage, stored_crop: StoredCrop
    ) -> AlreadyEnrolled | NewFace | SampleRejection:
        records = [] if self.was_empty else self.gallery.find_images_by_digest(stored_crop.digest)
        if enrolled := self._find_enrolled(group, image, records):
            return enrolled
        prepared = prepare_crop(stored_crop, self.pipeline)
        if prepared is None:
            return SampleRejection(
                "error", f"its crop in {image.source.input_path} is damaged or cannot be aligned"
            )
        crop, content = prepared
        self.pipeline.load_models()
        embedding = self.pipeline.embed_crop(crop, stored_crop.quality_scale)
        sample = _create_sample(embedding, crop)
        stored = StoredFace(
            digest=stored_crop.digest,
            path=image.source.path,
            quality_scale=stored_crop.quality_scale,
            vector=sample.vector,
            crop=content,
        )
        return NewFace(None, stored, sample, relabeled_records=(), retained_records=tuple(records))

    def _detect_image(self, group: IdentityGroup, image: LabeledImage) -> _DetectionResult:
        if image.stored_crop:
            return _DetectionResult(image, self._embed_stored_crop(group, image, image.stored_crop))
        try:
            content = image.source.read_data()
        except PhotoError as error:
            return _DetectionResult(image, SampleRejection("error", str(error)))
        source = replace(image.source, in_memory_data=content)
        digest = source.compute_digest()
        records = [] if self.was_empty else self.gallery.find_images_by_digest(digest)
        replaced_record = None
        if enrolled := self._find_enrolled(group, image, records):
            has_same_name = (
                compute_name_key(enrolled.record.person.name) == compute_name_key(group.name)
                if group.name
                else False
            )
            if not (image.face_selector.face_number and has_same_name):
                return _DetectionResult(image, enrolled)
            replaced_record = enrolled.record  # unless `face_number` selects the enrolled face
            records = [record for record in records if record != replaced_record]
        is_group_crop = isinstance(content, bytes) and provenance.parse_marker(content) == "face"
        face_selector = image.face_selector
        if is_group_crop and not face_selector.face_number:
            face_selector = _CENTER_SELECTOR
        with_alternatives = len(group.images) > 1 or not self.was_empty
        face, alternatives = self._select_faces(source, digest, face_selector, with_alternatives)
        relabeled_records = tuple(
            record for record in records if self._is_relabeled(group, image, record)
        )
        retained_records = tuple(record for record in records if record not in relabeled_records)
        return _DetectionResult(
            image,
            face,
            alternatives=alternatives,
            digest=digest,
            relabeled_records=relabeled_records,
            retained_records=retained_records,
            replaced_record=replaced_record,
        )

    def _select_faces(
        self,
        source: MediaSource,
        digest: bytes,
        face_selector: FaceSelector,
        with_alternatives: bool,
    ) -> FaceSelection:
        """Select a face, and cache the image's other tagged faces so that it is decoded once."""
        if selection := self._prefetched.pop((digest, face_selector), None):
            return selection
        selectors = (
            self.pending_selectors.pop(source.path, [])
            if len(self._prefetched) < MAX_PREFETCHED_FACE_COUNT
            else []
        )
        other_selectors = [selector for selector in selectors if selector != face_selector]
        target_selection, *other_selections = self.pipeline.select_faces(
            source, [face_selector, *other_selectors], with_alternatives=with_alternatives
        )
        self._prefetched.update(
            {
                (digest, selector): selection
                for selector, selection in zip(other_selectors, other_selections)
            }
        )
        return target_selection

    def _find_enrolled(
        self, group: IdentityGroup, image: LabeledImage, records: list[ImageRecord]
    ) -> AlreadyEnrolled | None:
        """Return the record, among those of the file, that makes enrolling `image` redundant."""
        names = [name for name in (group.name, image.full_label) if name and records]
        for record in records:
            if compute_name_key(record.person.name) in map(compute_name_key, names):
                return AlreadyEnrolled(record)
        for record in records:
            # An explicit name, a roster or a rename takes precedence over the label of the path.
            has_same_path = group.label_source == "path" and record.path == get_stored_path(
                image.source
            )
            if record.person in map(self.gallery.find_by_former_name, names) or (
                has_same_path and not self._is_relabeled(group, image, record)
            ):
                return AlreadyEnrolled(record)
        return None

    def _is_relabeled(self, group: IdentityGroup, image: LabeledImage, record: ImageRecord) -> bool:
        """Return whether the path or list that gave `record` its name has since been corrected."""
        key = compute_name_key(record.person.name)
        if image.source.in_memory_data is not None or not PurePath(record.path).is_absolute():
            return False
        if record.path != get_stored_path(image.source):
            return not os.path.lexists(record.path) or _is_replaced(record)
        if group.label_source != "path":
            return (
                group.label_source == "list" and (image.source.path, key) not in self.listed_labels
            )
        # The name came from the wrong level: a parent directory, or a person's year subdirectory.
        labeling_path = (
            record.path if _YEAR_PATTERN.search(key) else os.path.realpath(image.source.input_path)
        )
        return any(
            not is_blank(part) and compute_name_key(part) == key
            for part in PurePath(labeling_path).parts
        )


def _find_consistent_face_ids(faces: list[AnalyzedFace]) -> set[int]:
    """Return the `id` of each face that is similar to another without being its near-duplicate."""
    if not faces:
        return set()
    unit_vectors = l2_normalize(scale_embeddings([face.embedding for face in faces]))
    cosines = unit_vectors @ unit_vectors.T
    is_consistent = (cosines >= MIN_CONSISTENT_COSINE) & (cosines < MIN_CANDIDATE_COSINE)
    return {id(faces[index]) for index in np.flatnonzero(is_consistent.any(axis=1))}


def _is_replaced(record: ImageRecord) -> bool:
    """Return whether another image has the record's path, as after two directories are swapped."""
    return compute_digest(MediaSource(record.path)) not in (record.digest, b"")


def _create_sample(embedding: Embedding, crop: ImageArray) -> EnrollmentSample:
    return EnrollmentSample(
        scale_embeddings([embedding])[0],
        compute_thumbnail(crop),
        is_low_quality=embedding.covariate not in (None, "young"),
        is_distinctive=embedding.covariate is None
        and embedding.kin_offset > 0,  # a high feature norm
    )


def _create_new_face(detection: _DetectionResult, face: AnalyzedFace) -> NewFace:
    assert face.crop is not None
    sample = _create_sample(face.best_embedding, face.crop)
    stored = StoredFace(
        digest=detection.digest,
        path=get_stored_path(detection.image.source),
        quality_scale=face.quality.quality_scale,
        vector=sample.vector,
        crop=encode_crop(face.crop),
    )
    return NewFace(
        face.box,
        stored,
        sample,
        relabeled_records=detection.relabeled_records,
        retained_records=detection.retained_records,
        replaced_record=detection.replaced_record,
    )
