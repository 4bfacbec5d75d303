"""The outcomes of enrollment validation, and the writer that stores them in the gallery.

The writer uses one transaction for each batch.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from facecli.embedding.records import SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.enrollment.extraction import (
    AlreadyEnrolled,
    ExtractionResult,
    NewFace,
    get_stored_path,
)
from facecli.enrollment.labeling import LabeledImage
from facecli.errors import GalleryError
from facecli.gallery import updates
from facecli.gallery.rejections import FaceRejection
from facecli.gallery.settings import create_default_settings
from facecli.gallery.store import Gallery, ImageRecord
from facecli.hints import Argument, add_hints
from facecli.identification.rows import build_sample_rejection_row
from facecli.matching.label_validation import LabelConflict
from facecli.options import TrainOptions
from facecli.types import Row


@dataclass(frozen=True)
class FaceAddition:
    """A face that is accepted for enrollment under `name`."""

    name: str
    face: NewFace
    relabeled_records: Sequence[ImageRecord]  # its records under other names, to be deleted
    overridden_rejections: Sequence[FaceRejection] = ()  # to be undone; only with `force`


@dataclass(frozen=True)
class EnrollmentDecision:
    image: LabeledImage
    outcome: FaceAddition | AlreadyEnrolled | SampleRejection


def skip_extractions(
    extractions: Sequence[ExtractionResult], reason: str
) -> list[EnrollmentDecision]:
    """Return decisions that skip each new face for `reason` and keep the other outcomes."""
    skipped = SampleRejection("missing_label", reason)
    return [
        EnrollmentDecision(
            result.image, skipped if isinstance(result.outcome, NewFace) else result.outcome
        )
        for result in extractions
    ]


def add_force_hint(cause: str, *hints: str) -> str:
    return add_hints(cause, *hints, t"use {Argument('force', True)} to enroll it anyway")


def describe_conflict(conflict: LabelConflict, name: str) -> str:
    if conflict == "non_mated":
        return add_force_hint(f"it does not match {name}'s other images")
    if conflict == "no_majority":
        return add_force_hint(f"{name}'s images show different people", "remove the wrong ones")
    return add_force_hint(
        f"the face is too occluded, blurred or dark to be checked against {name}'s other images",
        "use a clearer image",
    )


def describe_duplicate(enrolled_name: str) -> str:
    return add_hints(
        f"it shows {enrolled_name}, who is enrolled already",
        "use that name",
        t"use {Argument('force', True)} if this is a twin",
    )


def describe_ambiguous_numbers() -> str:
    return add_hints(
        "this encoder cannot determine whether these numbered files show one person or several",
        "create a directory for each person",
        t"use {Argument('name')}",
    )


@dataclass
class EnrollmentWriter:
    gallery: Gallery
    spec: ModelSpec
    updated_people: dict[int, str] = field(default_factory=dict)  # names by id, if they got images
    _changed_person_ids: set[int] = field(default_factory=set)

    def save_decisions(self, decisions: Sequence[EnrollmentDecision]) -> list[Row]:
        """Commit `decisions`, and return a row for each."""
        if not any(
            isinstance(decision.outcome, FaceAddition) or _has_moved(decision)
            for decision in decisions
        ):
            # Nothing is written, so the write lock is not needed.
            return list(map(self._apply_decision, decisions))
        self._changed_person_ids = set()
        with self.gallery.begin_write():
            is_new = self.gallery.is_empty()
            settings = (
                create_default_settings(self.spec, TrainOptions())
                if is_new
                else self.gallery.load_settings()
            )
            if settings.spec != self.spec:
                raise GalleryError(
                    f"Another process changed the encoder of {self.gallery.label}: run this again."
                )
            rows = list(map(self._apply_decision, decisions))
            if self._changed_person_ids:
                updates.update_templates(
                    self.gallery, settings, sorted(self._changed_person_ids), removed=False
                )
        return rows

    def _apply_decision(self, decision: EnrollmentDecision) -> Row:
        source, outcome = decision.image.source, decision.outcome
        if isinstance(outcome, SampleRejection):
            return build_sample_rejection_row(source.path, outcome, "skipped")
        if isinstance(outcome, FaceAddition):
            return self._add_face(source.path, outcome)
        record = outcome.record
        if _has_moved(decision) and record in self.gallery.find_images_by_digest(record.digest):
            self.gallery.set_path(record.id, get_stored_path(source))
        return Row(source.path, "unchanged", record.person.name)

    def _add_face(self, path: str, addition: FaceAddition) -> Row:
        face, reason = addition.face, None
        person = self.gallery.find_person(addition.name) or self.gallery.add_person(addition.name)
        records = self.gallery.find_images_by_digest(face.stored.digest)
        if face.replaced_record and face.replaced_record in records:
            self.gallery.remove_image(face.replaced_record.id)
            records.remove(face.replaced_record)
            reason = f"it replaces the other face in this file that was enrolled as {person.name}"
        if any(record.person == person for record in records):
            return Row(path, "unchanged", person.name)
        for record in records:
            if record in addition.relabeled_records:
                self.gallery.remove_image(record.id)
                self._changed_person_ids.add(record.person.id)
                reason = f"it was relabeled, and is no longer enrolled as {record.person.name}"
        self.gallery.add_image(person, face.stored)
        self.gallery.rejections.delete_for_crop(person.name, face.stored.digest)
        for rejection in addition.overridden_rejections:
            self.gallery.rejections.undo_rejection(rejection)
        self._changed_person_ids.add(person.id)
        self.updated_people[person.id] = person.name
        return Row(path, "enrolled", person.name, box=face.box, reason=reason)


def _has_moved(decision: EnrollmentDecision) -> bool:
    """Return whether an enrolled file now has another path, and its stored path is gone."""
    outcome, source = decision.outcome, decision.image.source
    is_file = source.in_memory_data is None and decision.image.stored_crop is None
    if not isinstance(outcome, AlreadyEnrolled) or not is_file:
        return False
    return outcome.record.path != get_stored_path(source) and not os.path.lexists(
        outcome.record.path
    )
