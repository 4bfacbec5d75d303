"""The enrollment loop: extract faces in parallel, validate them by person, save in batches."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from facecli.embedding.spec import ModelSpec
from facecli.enrollment.decisions import (
    EnrollmentDecision,
    EnrollmentWriter,
    describe_ambiguous_numbers,
    skip_extractions,
)
from facecli.enrollment.deleted_crops import reject_deleted_crops
from facecli.enrollment.duplicates import describe_similar_people
from facecli.enrollment.extraction import (
    EXTRACTION_BATCH_SIZE,
    ExtractionResult,
    FaceExtractor,
    get_stored_path,
)
from facecli.enrollment.inputs import EnrollmentInput
from facecli.enrollment.labeling import IdentityGroup, create_missing_labels_error
from facecli.enrollment.merge import merge_corrections
from facecli.enrollment.validation import EnrollmentValidator
from facecli.errors import GalleryError
from facecli.gallery import updates
from facecli.gallery.settings import GallerySettings, create_default_settings
from facecli.gallery.snapshot import GalleryProvider, describe_too_few_people, describe_weak_matcher
from facecli.gallery.store import Gallery
from facecli.hints import Argument, format_command
from facecli.matching.label_validation import LabelValidator
from facecli.names import compute_name_key
from facecli.options import DetectorName, TrainOptions
from facecli.parallel import map_batches
from facecli.pipeline.session import Session
from facecli.types import Row

SAVE_INTERVAL_SECONDS = 2.0  # bounds the work that a killed process loses
VALIDATION_BATCH_SIZE = 48  # bounds the images of one person that are compared with each other
# Names with more images are enrolled first, so reporting in input order delays some rows. Up to
# this many images, the delay is a few seconds.
MAX_INPUT_ORDER_IMAGE_COUNT = 200


def enroll_images(
    gallery_provider: GalleryProvider,
    enrollment_input: EnrollmentInput,
    *,
    encoder: str | None,
    detector: DetectorName | None,
    force: bool,
    on_row: Callable[[Row], None] | None,
) -> list[Row]:
    """Enroll labeled images, creating the gallery if it is missing.

    Args:
        gallery_provider: The gallery to change.
        enrollment_input: The images, grouped by label.
        encoder: The encoder of a new gallery, or None for the default.
        detector: The detector of a new gallery, or None for the encoder's default.
        force: Skip the identity checks.
        on_row: Called with each row once it is committed. The calls are in input order, unless
            there are over `MAX_INPUT_ORDER_IMAGE_COUNT` images.

    Returns:
        A row for each image, in input order.

    Raises:
        GalleryError: If `encoder` or `detector` differs from that of an existing gallery.
    """
    session, requested_spec = gallery_provider.session, ModelSpec.from_options(encoder, detector)
    report_row = on_row or (lambda _: None)
    path = gallery_provider.path
    if path and not path.exists():
        # A missing model must fail before the gallery file is created.
        session.get_pipeline(requested_spec).load_models()
    elif path and any(path.samefile(source.path) for source in enrollment_input.source_galleries):
        raise GalleryError(
            f"Cannot merge {path} into itself: pass the target gallery as {Argument('gallery')}."
        )
    with gallery_provider.open_gallery(create=True) as gallery:
        settings = _load_initial_settings(
            gallery, session, requested_spec, encoder=encoder, detector=detector
        )
        for row in enrollment_input.rejected_rows:
            report_row(row)
        writer = EnrollmentWriter(gallery, settings.spec)
        decisions = _iterate_decisions(
            gallery, session, settings, enrollment_input.groups, force=force
        )
        image_rows = _save_in_order(decisions, enrollment_input.groups, writer, report_row)
        rows = [*enrollment_input.rejected_rows, *image_rows]
        if enrollment_input.source_galleries:
            names_by_label = _get_enrolled_names(enrollment_input.groups, image_rows)
            for source in enrollment_input.source_galleries:
                for row in merge_corrections(
                    gallery, session, source, names_by_label, spec=settings.spec
                ):
                    report_row(row)
                    rows.append(row)
        else:
            reject_deleted_crops(gallery, session, rows)
        if not gallery.is_empty():
            _finish_enrollment(gallery, session, writer.updated_people)
    return rows


def _load_initial_settings(
    gallery: Gallery,
    session: Session,
    requested_spec: ModelSpec,
    *,
    encoder: str | None,
    detector: DetectorName | None,
) -> GallerySettings:
    """Return the current settings, or defaults for `requested_spec` if `gallery` is empty."""
    if gallery.is_empty():
        if not gallery.rejections.is_empty():  # their embeddings can be from another encoder
            with gallery.begin_write():
                updates.reembed_rejections(gallery, session, requested_spec)
        return create_default_settings(requested_spec, TrainOptions())
    settings = gallery.load_settings()
    if encoder and requested_spec.encoder != settings.spec.encoder:
        raise GalleryError(
            f"The encoder of {gallery.label} is {settings.spec.label}, not {encoder}: omit "
            f"{Argument('encoder')}, pass a new path as {Argument('gallery')}, or convert this "
            f"gallery with {format_command('train', encoder=encoder)}."
        )
    if detector and detector != settings.spec.detector:
        raise GalleryError(
            f"The detector of {gallery.label} is {settings.spec.detector}, not {detector}: omit "
            f"{Argument('detector')}, or pass a new path as {Argument('gallery')}."
        )
    return updates.apply_pending_updates(gallery, session) if settings.is_stale else settings


def _iterate_decisions(
    gallery: Gallery,
    session: Session,
    settings: GallerySettings,
    groups: list[IdentityGroup],
    *,
    force: bool,
) -> Iterator[tuple[list[EnrollmentDecision], bool]]:
    """Yield batches of decisions, each with whether it must be saved before the next is made."""
    # If one face has two labels, the label with more images is enrolled first and keeps it.
    groups = [
        _interleave_subdirectories(group)
        for group in sorted(groups, key=lambda group: -len(group.images))
    ]
    listed_labels = {
        (image.source.path, compute_name_key(group.name))
        for group in groups
        if group.label_source == "list"
        for image in group.images
    }
    selectors_by_path = defaultdict(list)
    for image in chain.from_iterable(group.images for group in groups):
        if image.face_selector.region_box:
            selectors_by_path[image.source.path].append(image.face_selector)
    extractor = FaceExtractor(
        gallery,
        session.get_pipeline(settings.spec),
        listed_labels=listed_labels,
        was_empty=gallery.is_empty(),
        pending_selectors=selectors_by_path,
    )
    label_validator = LabelValidator(settings.matcher) if settings.matcher else None
    validator = EnrollmentValidator(
        gallery,
        label_validator,
        settings.spec,
        force=force,
        groups=groups,
        find_relabeled_records=partial(extractor.find_relabeled_records, groups),
    )
    input_batches = [
        (group, group.images[start : start + EXTRACTION_BATCH_SIZE])
        for group in groups
        for start in range(0, len(group.images), EXTRACTION_BATCH_SIZE)
    ]
    session.observer.begin("Enrolling", sum(len(group.images) for group in groups))
    batches = map_batches(
        extractor.detect_batch, extractor.embed_batch, input_batches, session.job_count
    )
    extractions = chain.from_iterable(chain.from_iterable(batches))
    for group in groups:
        for decisions in _decide_group(validator, group, extractions):
            session.observer.advance(len(decisions))
            yield decisions, len(group.images) > VALIDATION_BATCH_SIZE


def _interleave_subdirectories(group: IdentityGroup) -> IdentityGroup:
    """Order the images round-robin by subdirectory, so that the first batch samples them all."""
    image_counts: Counter[str] = Counter()
    ranks = []
    for image in group.images:
        image_counts[image.subdirectory] += 1
        ranks.append(image_counts[image.subdirectory])
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    return replace(group, images=[group.images[index] for index in order])


def _decide_group(
    validator: EnrollmentValidator, group: IdentityGroup, extractions: Iterator[ExtractionResult]
) -> Iterator[list[EnrollmentDecision]]:
    """Consume the group's results from `extractions`, and yield its decisions in batches."""
    paths = {get_stored_path(image.source) for image in group.images}
    is_one_person: bool | None = True
    skip_reason = None
    for start in range(0, len(group.images), VALIDATION_BATCH_SIZE):
        batch = replace(group, images=group.images[start : start + VALIDATION_BATCH_SIZE])
        results = list(islice(extractions, len(batch.images)))
        if start == 0:
            is_one_person = validator.is_one_person(batch, results) if group.is_numbered else True
            if is_one_person is None:
                skip_reason = describe_ambiguous_numbers()
            else:
                skip_reason = validator.detect_extra_level(batch, results)
        if is_one_person and len(validator.groups) == 1 and not group.name:
            raise create_missing_labels_error(batch.images[0].source.path)
        if skip_reason:
            yield skip_extractions(results, skip_reason)
        elif is_one_person:
            yield validator.decide_group(group.name, results, paths)
        else:
            for person in batch.split_by_full_label():
                person_results = [
                    result
                    for result in results
                    if compute_name_key(result.image.full_label) == compute_name_key(person.name)
                ]
                yield validator.decide_group(person.name, person_results, paths)


def _save_in_order(
    decisions: Iterator[tuple[list[EnrollmentDecision], bool]],
    groups: list[IdentityGroup],
    writer: EnrollmentWriter,
    report_row: Callable[[Row], None],
) -> list[Row]:
    """Save `decisions` in batches, report each row once it is saved, and return all the rows."""
    image_ids = [id(image) for group in groups for image in group.images]
    keeps_input_order = len(image_ids) <= MAX_INPUT_ORDER_IMAGE_COUNT
    unreported_ids = deque(image_ids if keeps_input_order else ())
    pending_decisions: list[EnrollmentDecision] = []
    saved_rows: dict[int, Row] = {}

    def save_pending() -> None:
        batch_ids = [id(decision.image) for decision in pending_decisions]
        saved_rows.update(zip(batch_ids, writer.save_decisions(pending_decisions)))
        if not keeps_input_order:
            unreported_ids.extend(batch_ids)
        pending_decisions.clear()
        while unreported_ids and unreported_ids[0] in saved_rows:
            report_row(saved_rows[unreported_ids.popleft()])

    last_save_time = time.monotonic()
    try:
        for batch, must_save in decisions:
            pending_decisions += batch
            if must_save or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                save_pending()
                last_save_time = time.monotonic()
    except KeyboardInterrupt:
        save_pending()
        for image_id in unreported_ids:
            if image_id in saved_rows:
                report_row(saved_rows[image_id])
        raise
    save_pending()
    return [saved_rows[image_id] for image_id in image_ids]


def _get_enrolled_names(groups: list[IdentityGroup], rows: list[Row]) -> dict[str, str]:
    """Return the enrolled name for the key of each label that has an image in the gallery."""
    labels = (group.name for group in groups for _ in group.images)
    return {compute_name_key(label): row.name for label, row in zip(labels, rows) if row.name}


def _finish_enrollment(gallery: Gallery, session: Session, updated_people: dict[int, str]) -> None:
    """Refit the matcher if needed, and report similar people and calibration problems."""
    settings = gallery.load_settings()
    if settings.is_stale:
        session.observer.begin("Fitting", None)
        settings = updates.apply_pending_updates(gallery, session)
    notes = list(describe_similar_people(gallery, updated_people))
    warning = (
        describe_weak_matcher(settings)
        if settings.matcher
        else describe_too_few_people(gallery, settings)
    )
    for note in filter(None, [*notes, warning]):
        session.observer.note(note)
