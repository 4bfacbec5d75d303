"""The identity checks that decide which name, if any, each extracted face is enrolled under."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from facecli.arrays import FloatArray
from facecli.embedding.records import SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.enrollment.decisions import (
    EnrollmentDecision,
    FaceAddition,
    add_force_hint,
    describe_conflict,
    describe_duplicate,
    skip_extractions,
)
from facecli.enrollment.duplicates import DuplicateDetector
from facecli.enrollment.extraction import AlreadyEnrolled, ExtractionResult, NewFace
from facecli.enrollment.labeling import IdentityGroup, describe_missing_label
from facecli.enrollment.rejected_faces import CropOrigins, find_matching_rejections
from facecli.gallery.store import Gallery, ImageRecord
from facecli.hints import Argument, add_hints
from facecli.matching.label_validation import LabelValidator
from facecli.names import compute_name_key
from facecli.types import Reason, ReasonCode


@dataclass
class EnrollmentValidator:
    """Validates the labels of one enrollment, a group at a time.

    Attributes:
        gallery: The gallery being enrolled into.
        label_validator: None until the gallery has a calibration.
        spec: The gallery's models.
        force: Accept every usable face.
        groups: All groups of this run.
        find_relabeled_records: Returns the records that this run moves to another name. It hashes
            every file, so it is called at most once.
    """

    gallery: Gallery
    label_validator: LabelValidator | None
    spec: ModelSpec
    force: bool
    groups: Sequence[IdentityGroup]
    find_relabeled_records: Callable[[], set[ImageRecord]]
    _relabeled_records: set[ImageRecord] | None = None
    _replaced_records: set[ImageRecord | None] = field(default_factory=set)
    _names_by_label: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A pixel-based encoder cannot tell that an image is mislabeled.
        self._strict_validator = (
            None if self.spec.encoder_class.is_pixel_based else self.label_validator
        )
        self._crop_origins = CropOrigins()
        self._has_rejections = not self.gallery.rejections.is_empty()
        self._duplicates = DuplicateDetector(self.gallery, self._strict_validator)
        self._has_excluded_images = self.gallery.has_excluded_images()
        # With several series, such as Ada_1, Ada_2 and Bob_1, the numbers are image counters.
        self._has_other_series = sum(group.is_numbered for group in self.groups) > 1

    def is_one_person(
        self, group: IdentityGroup, extractions: Sequence[ExtractionResult]
    ) -> bool | None:
        """Return whether the file names' numbers count one person's images, or None if unknown."""
        enrolled_people = [
            result.outcome.record.person
            for result in extractions
            if isinstance(result.outcome, AlreadyEnrolled)
        ]
        person = (
            self.gallery.find_person(group.name) or self.gallery.find_by_former_name(group.name)
            if group.name
            else None
        )
        if enrolled_people:
            return person in enrolled_people or len(set(enrolled_people)) < len(enrolled_people)
        new_faces = _get_new_faces(extractions)
        enrolled_embeddings = self._load_embeddings(person.name) if person else []
        if self._strict_validator and enrolled_embeddings and new_faces:
            conflicts = self._strict_validator.find_label_conflicts(
                [face.sample for face in new_faces], enrolled_embeddings
            )
            return conflicts.count(None) > len(new_faces) / 2
        if self._strict_validator and len(new_faces) > 1:
            majority_fraction = self._strict_validator.compute_majority_fraction(
                _stack_vectors(new_faces)
            )
            return majority_fraction > 0.5 if group.counts_from_one else majority_fraction == 1
        if not group.counts_from_one:
            return bool(enrolled_embeddings)
        if len(group.images) == 1:  # a separator marks a counter: Ada_1, but not s1
            return not group.images[0].full_label.removeprefix(group.name)[0].isdigit()
        return True if self._strict_validator or self._has_other_series or not group.name else None

    def detect_extra_level(
        self, group: IdentityGroup, extractions: Sequence[ExtractionResult]
    ) -> str | None:
        """Return a reason to skip the group if its subdirectories are of different people."""
        results_by_directory: dict[str, list[ExtractionResult]] = defaultdict(list)
        for extraction in extractions:
            if extraction.image.subdirectory and isinstance(extraction.outcome, NewFace):
                results_by_directory[extraction.image.subdirectory].append(extraction)
        if self.force or len(results_by_directory) < 2:
            return None
        if self._strict_validator:
            vector_sets = sorted(
                (
                    _stack_vectors(_get_new_faces(results))
                    for results in results_by_directory.values()
                ),
                key=len,
            )
            # One of the three largest subdirectories must match over half of all of them.
            is_similar = [
                [
                    self._strict_validator.could_be_same_person(vectors, reference)
                    for vectors in vector_sets
                ]
                for reference in vector_sets[-3:]
            ]
            has_extra_level = 2 * max(map(sum, is_similar)) <= len(vector_sets)
        else:
            has_extra_level = len(self.groups) == 1 and not all(
                name[0].isdigit() for name in results_by_directory
            )
        if not has_extra_level:
            return None
        image = extractions[0].image
        return add_hints(
            f"{Path(image.source.input_path, image.full_label)} seems to contain a directory for "
            "each person",
            "enroll that directory itself",
            t"use {Argument('force', True)}",
        )

    def decide_group(
        self, label: str, extractions: Sequence[ExtractionResult], paths: set[str]
    ) -> list[EnrollmentDecision]:
        """Return a decision for each of `extractions`.

        Args:
            label: The images' label, which can be a former name.
            extractions: One batch of the label's images.
            paths: The stored paths of all of the label's images, in every batch.
        """
        if not label:
            return skip_extractions(extractions, describe_missing_label())
        name = self._resolve_name(label, extractions)
        if not any(
            isinstance(result.outcome, NewFace) or result.alternatives for result in extractions
        ):
            return skip_extractions(extractions, "")  # there is no face to validate
        if any(face.relabeled_records for face in _get_new_faces(extractions)):
            self._exclude_relabeled_records()
        self._replaced_records = {face.replaced_record for face in _get_new_faces(extractions)}
        enrolled_embeddings = self._load_embeddings(name)
        if (
            enrolled_embeddings
            and self._relabeled_records is None
            and self._is_other_person(extractions, enrolled_embeddings)
        ):
            self._exclude_relabeled_records()
            enrolled_embeddings = self._load_embeddings(name)
        rejections = self.gallery.rejections.list_rejections(name) if self._has_rejections else []
        extractions = self._resolve_alternatives(extractions, enrolled_embeddings)
        faces = _get_new_faces(extractions)
        rejections_by_face = {
            id(face): find_matching_rejections(face, rejections, self._crop_origins)
            for face in faces
        }
        skip_reasons: dict[int, Reason] = {}  # by the `id` of the face
        if not self.force:
            for face in faces:
                if rejections_by_face[id(face)]:
                    skip_reasons[id(face)] = Reason(
                        "rejected", add_force_hint(f"it was rejected as {name}")
                    )
            faces = [face for face in faces if id(face) not in skip_reasons]
            checks: dict[ReasonCode, Callable[..., Sequence[str | None]]] = {
                "removed": self._check_excluded,
                "label_conflict": self._check_mislabeled,
                "duplicate_identity": self._check_duplicates,
            }
            for code, check in checks.items():
                messages = check(name, faces, enrolled_embeddings, paths) if faces else []
                for face, message in zip(faces, messages):
                    if message:
                        skip_reasons[id(face)] = Reason(code, message)
                faces = [face for face in faces if id(face) not in skip_reasons]
        if faces:
            self._duplicates.add_faces(name, faces)

        def resolve_outcome(
            face: AlreadyEnrolled | NewFace | SampleRejection,
        ) -> FaceAddition | AlreadyEnrolled | SampleRejection:
            if not isinstance(face, NewFace):
                return face
            if reason := skip_reasons.get(id(face)):
                return SampleRejection(*reason, face.box)
            relabeled_records = self._duplicates.filter_same_face(face, face.relabeled_records)
            return FaceAddition(name, face, relabeled_records, rejections_by_face[id(face)])

        return [
            EnrollmentDecision(extraction.image, resolve_outcome(extraction.outcome))
            for extraction in extractions
        ]

    def _is_other_person(
        self, extractions: Sequence[ExtractionResult], enrolled_embeddings: list[FloatArray]
    ) -> bool:
        """Return whether all new faces are non-mated, so that the name may have been reassigned."""
        faces = _get_new_faces(extractions)
        if (
            not faces
            or not self._strict_validator
            or any(isinstance(result.outcome, AlreadyEnrolled) for result in extractions)
        ):
            return False
        return bool(
            self._strict_validator.find_non_mated(
                _stack_vectors(faces), np.stack(enrolled_embeddings)
            ).all()
        )

    def _exclude_relabeled_records(self) -> None:
        """Stop comparing new images with those that this run moves to another name."""
        if self._relabeled_records is None:
            self._relabeled_records = self.find_relabeled_records()
            self._duplicates.exclude_records(self._relabeled_records)

    def _resolve_name(self, label: str, extractions: Sequence[ExtractionResult]) -> str:
        """Return the name to enroll under: `label`, unless it stands for another enrolled person.

        It does if some of its images are enrolled as that person, or if it is their former name.
        """
        enrolled_name_counts = Counter(
            result.outcome.record.person.name
            for result in extractions
            if isinstance(result.outcome, AlreadyEnrolled)
        )
        if enrolled_name_counts and compute_name_key(label) not in map(
            compute_name_key, enrolled_name_counts
        ):
            self._names_by_label[label] = enrolled_name_counts.most_common(1)[0][0]
        elif (
            not enrolled_name_counts
            and (renamed_person := self.gallery.find_by_former_name(label))
            and not self.gallery.find_person(label)
        ):
            self._names_by_label.setdefault(label, renamed_person.name)
        name, new_faces = self._names_by_label.get(label, label), _get_new_faces(extractions)
        if (
            name != label
            and new_faces
            and self._strict_validator
            and not enrolled_name_counts
            and (enrolled_embeddings := self._load_embeddings(name))
        ):
            is_new_person = self._strict_validator.find_non_mated(
                _stack_vectors(new_faces), np.stack(enrolled_embeddings)
            ).all()
            return label if is_new_person else name  # a former name can be reused
        return name

    def _resolve_alternatives(
        self, extractions: Sequence[ExtractionResult], enrolled_embeddings: list[FloatArray]
    ) -> list[ExtractionResult]:
        """In each image with several faces, select the one that matches the person's others."""
        references = enrolled_embeddings + [
            face.stored.vector
            for face in _get_new_faces(
                [result for result in extractions if not result.alternatives]
            )
        ]
        resolved = []
        for extraction in extractions:
            if self._strict_validator and references and extraction.alternatives:
                faces = [*_get_new_faces([extraction]), *extraction.alternatives]
                index = self._strict_validator.find_unambiguous_face(
                    _stack_vectors(faces), np.stack(references)
                )
                extraction = (
                    extraction if index is None else replace(extraction, outcome=faces[index])
                )
            resolved.append(extraction)
        return resolved

    def _check_excluded(self, name: str, faces: list[NewFace], *_: object) -> list[str | None]:
        return [
            add_force_hint(f"it was removed from {name}")
            if self._has_excluded_images and self.gallery.is_excluded(name, face.stored.digest)
            else None
            for face in faces
        ]

    def _check_mislabeled(
        self, name: str, faces: list[NewFace], enrolled_embeddings: list[FloatArray], _: object
    ) -> list[str | None]:
        if self._strict_validator and len(faces) + len(enrolled_embeddings) > 1:
            conflicts = self._strict_validator.find_label_conflicts(
                [face.sample for face in faces], enrolled_embeddings
            )
            return [conflict and describe_conflict(conflict, name) for conflict in conflicts]
        person = self.gallery.find_person(name) if enrolled_embeddings else None
        if person is None:
            return []
        # A pixel-based encoder's FNMR is too high to check every image, so only those that replace
        # an enrolled file are checked.
        enrolled_paths = {record.path for record in self.gallery.list_images(person)}
        non_mated_mask = (
            self.label_validator.find_non_mated(
                _stack_vectors(faces), np.stack(enrolled_embeddings)
            )
            if self.label_validator
            else [True] * len(faces)
        )
        return [
            add_force_hint(f"the file has changed, and its face does not match {name}")
            if is_non_mated and face.stored.path in enrolled_paths
            else None
            for face, is_non_mated in zip(faces, non_mated_mask)
        ]

    def _check_duplicates(
        self,
        name: str,
        faces: list[NewFace],
        enrolled_embeddings: list[FloatArray],
        paths: set[str],
    ) -> list[str | None]:
        names = self._duplicates.find_duplicate_identities(name, faces, enrolled_embeddings, paths)
        [(majority_name, face_count)] = Counter(names).most_common(1)
        if majority_name and not enrolled_embeddings and 2 * face_count > len(faces):
            names = [majority_name] * len(faces)  # the whole label duplicates that person
        return [other_name and describe_duplicate(other_name) for other_name in names]

    def _load_embeddings(self, name: str) -> list[FloatArray]:
        """Return the person's embeddings, without those that this run relabels or replaces."""
        excluded_records = self._replaced_records.union(self._relabeled_records or ()) - {None}
        with self.gallery.begin_read():
            person = self.gallery.find_person(name)
            if person is None or not excluded_records:
                return list(self.gallery.load_embeddings(person.id)) if person else []
            return [
                embedding
                for record in self.gallery.list_images(person)
                if record not in excluded_records
                and (embedding := self.gallery.load_embedding(record.id)) is not None
            ]


def _get_new_faces(extractions: Sequence[ExtractionResult]) -> list[NewFace]:
    return [
        extraction.outcome for extraction in extractions if isinstance(extraction.outcome, NewFace)
    ]


def _stack_vectors(faces: Sequence[NewFace]) -> FloatArray:
    return np.stack([face.stored.vector for face in faces])
