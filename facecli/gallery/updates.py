"""Keeping a gallery's embeddings, matcher, templates and thresholds consistent with its images."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.embedding.alignment import decode_crop
from facecli.embedding.spec import ModelSpec
from facecli.gallery.settings import GallerySettings, get_bundled_calibration
from facecli.gallery.store import Gallery
from facecli.matching.fitting.model_selection import refit_matcher
from facecli.matching.fitting.projections import LabeledFaces
from facecli.matching.scores import scale_embeddings
from facecli.matching.trained_matcher import TrainedMatcher
from facecli.parallel import map_ordered
from facecli.pipeline.session import Session

logger = logging.getLogger(__name__)

# Bounds the people whose pairwise scores adapt the calibration, which takes quadratic time.
CALIBRATION_SAMPLE_SIZE = 1000
# A pixel-based matcher is calibrated on each person's best image among three quarters of them,
# whereas a probe is compared with all of them. This factor covers the difference.
PIXEL_COMPARISONS_PER_PERSON = 2
# Larger training sets contain enough natural misalignment to need no augmentation.
MAX_AUGMENTED_FACE_COUNT = 1500


def update_templates(
    gallery: Gallery, settings: GallerySettings, person_ids: Iterable[int], *, removed: bool
) -> GallerySettings:
    """Rebuild some people's templates, and the thresholds, in the transaction that changed them.

    Args:
        gallery: The gallery, in a write transaction.
        settings: The settings before the change.
        person_ids: The people whose images changed. Those with no images left are deleted.
        removed: Whether images were erased.

    Returns:
        The saved settings. If `needs_fit` is set, `apply_pending_updates` refits the matcher.
    """
    if settings.matcher is None:
        needs_fit = True
    elif removed:  # a fitted projection contains information about the erased faces
        needs_fit = (
            settings.projection.face_space is not None or settings.projection.matrix is not None
        )
    else:
        is_fitted_on_gallery = (
            not get_bundled_calibration(settings.spec)
            and not settings.matcher.uses_external_dataset
        )
        needs_fit = is_fitted_on_gallery and (
            settings.spec.encoder_class.is_pixel_based or settings.projection.matrix is None
        )
    settings = replace(settings, needs_fit=settings.needs_fit or needs_fit)
    return _save_with_thresholds(
        gallery, _rebuild_templates(gallery, settings, person_ids, is_update=True)
    )


def apply_pending_updates(gallery: Gallery, session: Session) -> GallerySettings:
    """Recompute outdated embeddings and refit if needed, atomically. Return the settings."""
    with gallery.begin_write():
        settings = gallery.load_settings()
        if settings.needs_reembedding:
            settings = replace(settings, spec=settings.spec.current_spec)
            logger.debug("Recomputing the embeddings for %s", settings.spec)
            store_embeddings(gallery, recompute_embeddings(gallery, session, settings.spec))
            reembed_rejections(gallery, session, settings.spec)
            if (
                settings.matcher
                and settings.matcher.uses_external_dataset
                and not settings.needs_fit
            ):
                return save_matcher(
                    gallery,
                    replace(settings, matcher=_adapt_matcher(settings.matcher, settings.spec)),
                )
            settings = replace(settings, needs_fit=True)
        if not settings.needs_fit:
            return settings
        faces = load_labeled_faces(gallery, settings.spec, session.job_count)
        logger.debug("Refitting the matcher on %d faces: %s", len(faces.labels), settings.options)
        matcher = refit_matcher(
            faces,
            settings.options,
            current_metric=settings.projection.metric,
            bundled_calibration=get_bundled_calibration(settings.spec),
            job_count=session.job_count,
        )
        return save_matcher(gallery, replace(settings, matcher=matcher))


def _adapt_matcher(matcher: TrainedMatcher, spec: ModelSpec) -> TrainedMatcher:
    """Adapt a matcher to a new encoder revision, which changes embeddings only slightly.

    It cannot be refitted, because its external training data is not stored.
    """
    if bundled := get_bundled_calibration(spec):
        return replace(
            matcher, calibration=matcher.calibration.combine_strictest(bundled), error_rates=None
        )
    return matcher


def save_matcher(gallery: Gallery, settings: GallerySettings) -> GallerySettings:
    """Store `settings` with a new matcher, and rebuild all templates and the thresholds."""
    settings = replace(settings, needs_fit=False, comparison_count=0)
    return _save_with_thresholds(
        gallery, _rebuild_templates(gallery, settings, gallery.list_person_ids(), is_update=False)
    )


def load_labeled_faces(
    gallery: Gallery,
    spec: ModelSpec,
    job_count: int,
    recomputed_embeddings: FloatArray | None = None,
) -> LabeledFaces:
    """Return the stored faces in the order of `Gallery.list_face_ids`, labeled from 0.

    `recomputed_embeddings`, of shape (n_faces, n_dimensions), replaces the stored embeddings.
    """
    image_ids, person_ids = np.array(gallery.list_face_ids()).T
    labels = np.cumsum(np.diff(person_ids, prepend=person_ids[0]) != 0)
    crops = (gallery.load_crop(image_id)[0] for image_id in image_ids.tolist())
    if recomputed_embeddings is None:
        recomputed_embeddings = np.concatenate(
            [gallery.load_embeddings(person_id) for person_id in gallery.list_person_ids()]
        )
    return build_labeled_faces(recomputed_embeddings, labels, crops, spec=spec, job_count=job_count)


def build_labeled_faces(
    embeddings: FloatArray,
    labels: IntArray,
    crops: Iterable[bytes],
    *,
    spec: ModelSpec,
    job_count: int,
) -> LabeledFaces:
    """Build a training set, with augmented features if it is small and pixel-based.

    Args:
        embeddings: Scaled embeddings, of shape (n_faces, n_dimensions).
        labels: Each face's person index, of shape (n_faces,).
        crops: Each face's JPEG crop. It is consumed only for augmentation.
        spec: The encoder of `embeddings`.
        job_count: The number of worker threads.
    """
    if not spec.encoder_class.is_pixel_based or len(labels) > MAX_AUGMENTED_FACE_COUNT:
        return LabeledFaces(embeddings, labels, spec.encoder_class.is_pixel_based)
    augmented = map_ordered(
        lambda crop: spec.encoder_class.extract_augmented_features(decode_crop(crop)),
        list(crops),
        job_count,
    )
    return LabeledFaces(embeddings, labels, True, np.array(list(augmented)))


def recompute_embeddings(gallery: Gallery, session: Session, spec: ModelSpec) -> FloatArray:
    """Embed every stored crop with `spec`, in the order of `Gallery.list_face_ids`."""
    pipeline = session.get_pipeline(spec)
    _ = pipeline.encoder  # loads it once, before the worker threads start

    def embed_stored_crop(stored: tuple[bytes, float]) -> FloatArray:
        crop, quality_scale = stored
        return scale_embeddings([pipeline.embed_crop(decode_crop(crop), quality_scale)])

    face_ids = gallery.list_face_ids()
    crops = (gallery.load_crop(image_id) for image_id, _ in face_ids)
    return np.concatenate(
        session.map_with_progress("Embedding", embed_stored_crop, crops, len(face_ids))
    )


def reembed_rejections(gallery: Gallery, session: Session, spec: ModelSpec) -> None:
    """Embed the rejections' crops with `spec`. Call it in the transaction that changes the spec."""
    store, pipeline = gallery.rejections, session.get_pipeline(spec)
    for rejection_id in store.list_crop_ids():
        crop, quality_scale = store.get_crop(rejection_id)
        embedding = pipeline.embed_crop(decode_crop(crop), quality_scale)
        store.set_embedding(rejection_id, scale_embeddings([embedding])[0])


def store_embeddings(gallery: Gallery, embeddings: FloatArray) -> None:
    """Replace all embeddings, given in the order of `Gallery.list_face_ids`."""
    for (image_id, _), embedding in zip(gallery.list_face_ids(), embeddings, strict=True):
        gallery.set_embedding(image_id, embedding)


def _rebuild_templates(
    gallery: Gallery, settings: GallerySettings, person_ids: Iterable[int], *, is_update: bool
) -> GallerySettings:
    """Store new templates for `person_ids`, and return `settings` with updated counts.

    With `is_update`, `settings.comparison_count` includes these people's old templates.
    """
    projection = settings.projection
    comparison_count, dimension_count = settings.comparison_count, settings.dimension_count
    for person_id in person_ids:
        if is_update and dimension_count:
            comparison_count -= len(gallery.templates.load_for_person(person_id, dimension_count))
        embeddings = gallery.load_embeddings(person_id)
        if len(embeddings):
            templates = projection.build_templates(embeddings)
            comparison_count += len(templates)
            dimension_count = templates.shape[1]
            gallery.templates.set_for_person(person_id, templates, len(embeddings))
        else:
            gallery.remove_person(person_id)
    if not projection.aggregates_templates:
        comparison_count = PIXEL_COMPARISONS_PER_PERSON * len(gallery.list_person_ids())
    return replace(settings, comparison_count=comparison_count, dimension_count=dimension_count)


def _save_with_thresholds(gallery: Gallery, settings: GallerySettings) -> GallerySettings:
    """Compute the thresholds for the current templates, and save and return the settings."""
    thresholds = None
    if settings.matcher and not gallery.is_empty():
        templates = gallery.templates.sample_people(
            CALIBRATION_SAMPLE_SIZE, settings.dimension_count
        )
        calibration = settings.matcher.calibration.adapt_to_gallery(templates)
        target_fmr, comparison_count = settings.options.false_match_rate, settings.comparison_count
        thresholds = calibration.compute_thresholds(target_fmr, comparison_count)
        if get_bundled_calibration(settings.spec) and settings.projection.metric == "none":
            relaxed = calibration.relax_to_gallery(templates).compute_thresholds(
                target_fmr, comparison_count
            )
            thresholds = replace(thresholds, identify=max(thresholds.verify, relaxed.identify))
    settings = replace(settings, thresholds=thresholds)
    gallery.save_settings(settings)
    return settings
