"""The `train` command: fit a matcher to a gallery and store it with its thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any

import numpy as np

from facecli.arrays import FloatArray, l2_normalize
from facecli.embedding.spec import ModelSpec
from facecli.errors import FacecliError, GalleryError, TooFewFacesError
from facecli.formatting import format_count, format_one_in
from facecli.gallery import updates
from facecli.gallery.settings import GallerySettings, get_bundled_calibration
from facecli.gallery.snapshot import describe_too_few_people, describe_weak_matcher
from facecli.gallery.store import Gallery
from facecli.hints import Argument
from facecli.matching.duplicate_thresholds import MIN_SAME_FILE_COSINE
from facecli.matching.fitting.cross_validation import CrossValidationScores, cross_validate
from facecli.matching.fitting.model_selection import (
    ALL_METRICS,
    FitResult,
    fit_matcher,
    validate_training_data,
)
from facecli.matching.fitting.projections import LabeledFaces
from facecli.matching.thresholds import MIN_PERSON_COUNT
from facecli.matching.trained_matcher import ErrorRates
from facecli.names import compute_name_key
from facecli.options import Metric, Pick, TrainOptions
from facecli.pipeline.session import Session
from facecli.training.dataset import Dataset, embed_dataset, list_labeled_images
from facecli.training.verification import compute_verify_thresholds, describe_duplicate_identities

# An FMR counts as measurable if the comparisons are expected to contain this many false matches.
MIN_EXPECTED_FALSE_MATCH_COUNT = 10


@dataclass(frozen=True)
class GalleryMetrics:
    """A gallery's model, thresholds and cross-validated error rates.

    Attributes:
        encoder: The encoder's name.
        metric: The learned metric, or "none".
        components: The number of eigenfaces; None for a neural encoder.
        verify_threshold: None while the gallery has too few people to calibrate.
        identify_threshold: Likewise.
        rates: The error rates of `verify`.
    """

    encoder: str
    metric: Metric
    components: int | None
    verify_threshold: float | None
    identify_threshold: float | None
    rates: ErrorRates


def apply_option_changes(
    options: TrainOptions, changes: Mapping[str, Any], spec: ModelSpec
) -> TrainOptions:
    """Return `options` with every value of `changes` that is not None.

    Raises:
        FacecliError: A change would have no effect with the encoder of `spec` or with the metric.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    options = replace(options, **changes)
    is_pixel_based = spec.encoder_class.is_pixel_based
    if "components" in changes and not is_pixel_based:
        raise FacecliError(
            f"{Argument('components')} counts eigenfaces, but the encoder is {spec.label}: "
            f"omit it, or add {Argument('encoder', 'eigenfaces')}."
        )
    if "margin" in changes and options.metric != "triplet":
        raise FacecliError(
            f"{Argument('margin')} applies to the triplet loss, but the metric is "
            f"{options.metric}: omit it, or add {Argument('metric', 'triplet')}."
        )
    return options if is_pixel_based else replace(options, components=None)


def train_gallery(
    gallery: Gallery,
    session: Session,
    *,
    dataset_directory: str | None,
    encoder: str | None,
    changes: Mapping[str, Any],
    pick: Pick | None,
) -> tuple[GalleryMetrics, GalleryMetrics]:
    """Fit the gallery's matcher and store it, in one transaction.

    Args:
        gallery: An open, writable gallery.
        session: Provides the models, the threads and the observer.
        dataset_directory: Labeled images to train on as well, without enrolling them.
        encoder: A different encoder, with which the stored crops are embedded again.
        changes: New values of `TrainOptions` fields; None retains the stored value.
        pick: Selects the face in images of `dataset_directory`.

    Returns:
        The metrics before and after training.

    Raises:
        FacecliError: An argument would have no effect.
        TooFewFacesError: The encoder or the metric needs more people.
    """
    if pick and not dataset_directory:
        raise FacecliError(
            f"{Argument('pick')} selects faces in a dataset directory: pass one, or omit it."
        )
    stored_settings = gallery.load_settings()
    spec = stored_settings.spec.current_spec
    if encoder:
        spec = _change_encoder(spec, encoder)
    options = apply_option_changes(stored_settings.options, changes, spec)
    external_dataset = None
    if dataset_directory:
        images = list_labeled_images(dataset_directory, session)
        external_dataset = embed_dataset(images, session, spec, pick)
        external_dataset.report_failures(session.observer)

    with gallery.begin_write():
        old_settings = updates.apply_pending_updates(gallery, session)
        if old_settings.spec.detector != spec.detector:
            raise GalleryError(f"{gallery.label} was replaced during training: train again.")
        old_scores = _cross_validate_gallery(gallery, old_settings, session)
        metrics_before = _build_metrics(old_settings, old_scores)
        new_embeddings = None
        if spec != old_settings.spec:
            new_embeddings = updates.recompute_embeddings(gallery, session, spec)

        session.observer.begin("Fitting", None)
        trainer = _Trainer(gallery, session, old_settings, external_dataset)
        new_settings = replace(old_settings, spec=spec, options=options)
        matcher, scores = trainer.train_matcher(new_settings, new_embeddings)
        # Written after the fit, because SQLite holds modified pages in memory until the commit.
        if new_embeddings is not None:
            updates.store_embeddings(gallery, new_embeddings)
            updates.reembed_rejections(gallery, session, spec)
        new_settings = updates.save_matcher(gallery, replace(new_settings, matcher=matcher))
        scores = scores or _cross_validate_gallery(gallery, new_settings, session)
        metrics_after = _build_metrics(new_settings, scores)
        if matcher and matcher.error_rates:  # these were counted before the thresholds were known
            matcher = replace(matcher, error_rates=metrics_after.rates)
            gallery.save_settings(replace(new_settings, matcher=matcher))
        person_names = list(trainer.get_names_by_key().values())

    for warning in (
        describe_duplicate_identities(scores, person_names) if scores else None,
        _describe_insufficient_trials(new_settings, metrics_after),
        describe_weak_matcher(new_settings),
    ):
        if warning:
            session.observer.note(warning)
    return metrics_before, metrics_after


def _change_encoder(spec: ModelSpec, encoder: str) -> ModelSpec:
    """Return `spec` with `encoder`, or raise `FacecliError` if the stored crops do not suit it."""
    new_spec = ModelSpec.from_options(encoder, spec.detector)
    is_same_type = new_spec.encoder_class.is_pixel_based == spec.encoder_class.is_pixel_based
    if spec.detector == "none" and not is_same_type:
        raise FacecliError(
            f"With the detector none, crops are aligned differently for {spec.label} and for "
            f"{new_spec.label}: enroll the images in a new gallery with "
            f"{Argument('encoder', encoder)}."
        )
    return new_spec


@dataclass(frozen=True)
class _Trainer:
    """Fits a matcher to a gallery's faces and those of an optional external dataset."""

    gallery: Gallery
    session: Session
    old_settings: GallerySettings
    external_dataset: Dataset | None

    def train_matcher(
        self, settings: GallerySettings, new_embeddings: FloatArray | None
    ) -> FitResult:
        """Return the matcher for `settings`. `new_embeddings` replace the stored embeddings."""
        old_matcher, options = self.old_settings.matcher, settings.options
        is_model_unchanged = self._is_model_unchanged(settings)
        is_rate_changed = options.false_match_rate != self.old_settings.options.false_match_rate
        if old_matcher and old_matcher.uses_external_dataset and not self.external_dataset:
            if is_model_unchanged:
                self.session.observer.note("Kept the model that was fitted to an external dataset.")
                error_rates = None if is_rate_changed else old_matcher.error_rates
                return FitResult(replace(old_matcher, error_rates=error_rates))
            self.session.observer.note(
                "This model is fitted to the gallery alone: pass the dataset directory again to "
                "train on its people too."
            )

        faces, enrolled_count = self._load_faces(settings.spec, new_embeddings)
        validate_training_data(faces, options.metric)
        metrics: Sequence[Metric] = ALL_METRICS if options.metric == "auto" else [options.metric]
        if old_matcher and is_model_unchanged and is_rate_changed:
            metrics = [old_matcher.projection.metric]  # a new target FMR changes only thresholds
        result = fit_matcher(
            faces,
            options,
            metrics=metrics,
            bundled_calibration=get_bundled_calibration(settings.spec),
            job_count=self.session.job_count,
            enrolled_count=enrolled_count,
        )
        if result.matcher is None:
            raise TooFewFacesError(describe_too_few_people(self.gallery, settings))
        return result

    def get_names_by_key(self) -> dict[str, str]:
        """Return the enrolled people and then the dataset's others, in label order."""
        names = [name for name, _ in self.gallery.get_image_counts()]
        if self.external_dataset:
            names += [sample.name for sample in self.external_dataset.samples]
        names_by_key: dict[str, str] = {}
        for name in names:
            names_by_key.setdefault(compute_name_key(name), name)
        return names_by_key

    def _is_model_unchanged(self, settings: GallerySettings) -> bool:
        """Whether there is no new training data, and at most the target FMR differs."""
        old_options = self.old_settings.options
        options = replace(settings.options, false_match_rate=old_options.false_match_rate)
        is_same_spec = settings.spec == self.old_settings.spec
        return is_same_spec and options == old_options and not self.external_dataset

    def _load_faces(
        self, spec: ModelSpec, new_embeddings: FloatArray | None
    ) -> tuple[LabeledFaces, int]:
        """Return the gallery's faces followed by the dataset's, and the number of the former."""
        gallery, dataset, job_count = self.gallery, self.external_dataset, self.session.job_count
        enrolled = updates.load_labeled_faces(gallery, spec, job_count, new_embeddings)
        enrolled_count = len(enrolled.labels)
        if dataset is None:
            return enrolled, enrolled_count

        # A person in both gets one label. An image in both is used once, or it would be compared
        # with itself.
        label_by_key = {key: label for label, key in enumerate(self.get_names_by_key())}
        dataset_labels = np.array(
            [label_by_key[compute_name_key(sample.name)] for sample in dataset.samples]
        )
        is_new = [
            not _contains_embedding(enrolled.embeddings[enrolled.labels == label], embedding)
            for label, embedding in zip(dataset_labels, dataset.embeddings)
        ]
        enrolled_crops = (gallery.load_crop(image_id)[0] for image_id, _ in gallery.list_face_ids())
        faces = updates.build_labeled_faces(
            np.concatenate([enrolled.embeddings, dataset.embeddings[is_new]]),
            np.concatenate([enrolled.labels, dataset_labels[is_new]]),
            chain(enrolled_crops, compress(dataset.crops, is_new)),
            spec=spec,
            job_count=job_count,
        )
        return faces, enrolled_count


def _contains_embedding(embeddings: FloatArray, embedding: FloatArray) -> bool:
    cosines = l2_normalize(embeddings) @ l2_normalize(embedding)
    return bool((cosines > MIN_SAME_FILE_COSINE).any())


def _cross_validate_gallery(
    gallery: Gallery, settings: GallerySettings, session: Session
) -> CrossValidationScores | None:
    """Score the gallery's metric on its own faces, or return None if they cannot reproduce it."""
    if settings.matcher is None or settings.matcher.uses_external_dataset:
        return None
    faces = updates.load_labeled_faces(gallery, settings.spec, session.job_count)
    if faces.person_count < MIN_PERSON_COUNT:
        return None
    metrics = [settings.projection.metric]
    [scores] = cross_validate(faces, metrics, settings.options, session.job_count)
    return scores


def _build_metrics(
    settings: GallerySettings, scores: CrossValidationScores | None
) -> GalleryMetrics:
    """Count the errors in `scores` at the thresholds of `verify`, or else use the stored rates."""
    rates = settings.matcher.error_rates if settings.matcher else None
    if scores and settings.thresholds:
        rates = scores.compute_error_rates(
            lambda pairs: compute_verify_thresholds(settings, pairs.claimed_image_counts)
        )
    face_space = settings.projection.face_space
    verify_threshold, identify_threshold = settings.display_thresholds
    return GalleryMetrics(
        encoder=settings.spec.label,
        metric=settings.projection.metric,
        components=face_space.eigenfaces.shape[1] if face_space else None,
        verify_threshold=verify_threshold,
        identify_threshold=identify_threshold,
        rates=rates or ErrorRates(None, 0, None, 0),
    )


def _describe_insufficient_trials(settings: GallerySettings, metrics: GalleryMetrics) -> str | None:
    target_fmr = settings.options.false_match_rate
    trial_count = metrics.rates.impostor_trials
    if trial_count == 0 and settings.matcher and settings.matcher.uses_external_dataset:
        return "The false match rate is unknown: pass the dataset directory again to measure it."
    if trial_count * target_fmr >= MIN_EXPECTED_FALSE_MATCH_COUNT:
        return None
    if get_bundled_calibration(settings.spec) and metrics.metric == "none":
        threshold_source = "comes from the bundled calibration"
    else:
        threshold_source = "is a conservative extrapolation"
    return (
        f"{format_count(trial_count, 'non-mated comparison')} are too few to measure a rate of "
        f"{format_one_in(target_fmr)}, so the threshold {threshold_source}: add people to "
        "measure it."
    )
