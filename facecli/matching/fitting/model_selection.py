"""Selection of a metric by cross-validation, and calibration of the selected model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, group_indices_by_label
from facecli.errors import TooFewFacesError
from facecli.matching.fitting.cross_validation import (
    CrossValidationScores,
    cross_validate,
    find_duplicate_comparisons,
)
from facecli.matching.fitting.projections import LabeledFaces, fit_projections, fit_score_logit
from facecli.matching.thresholds import (
    MIN_PERSON_COUNT,
    MIN_TAIL_SCORE_COUNT,
    Calibration,
    fit_calibration,
)
from facecli.matching.trained_matcher import Projection, TrainedMatcher
from facecli.options import Metric, TrainOptions

ALL_METRICS: tuple[Metric, ...] = ("none", "fisher", "triplet", "logistic")  # simplest first
# A probe is rejected as a non-face beyond this multiple of the held-out faces' 99th percentile
# distance from face space.
FACE_SPACE_LIMIT_FACTOR = 1.25
# Models are compared at these multiples of the target FMR, since a small dataset has few errors
# at a single operating point.
SELECTION_FMR_FACTORS = (1, 30, 900)
MAX_SELECTION_FMR = 0.1
# The standard errors by which a metric must lower a neural encoder's FNMR to be selected.
NEURAL_MIN_GAIN_STANDARD_ERRORS = 3
MAX_ADAPTATION_PERSON_COUNT = 1000  # bounds the score matrix that adapts a bundled calibration
# A score between held-out people above this FMR's threshold is treated as a labeling error.
MISLABELED_PAIR_FMR = 1e-6


@dataclass(frozen=True)
class CandidateModel:
    """A metric and its training data, with the cross-validation scores and their calibration."""

    faces: LabeledFaces
    metric: Metric
    scores: CrossValidationScores
    calibration: Calibration

    def compute_false_non_matches(self, target_fmr: float, face_count: int) -> FloatArray:
        """Return the fraction of the selection thresholds that reject each mated probe.

        Only probes in the first `face_count` rows count. They are returned in row order, so the
        results of two candidates are paired.
        """
        thresholds = [
            self.calibration.interpolate_threshold(min(MAX_SELECTION_FMR, target_fmr * factor))
            for factor in SELECTION_FMR_FACTORS
        ]
        mated = self.scores.mated
        probe_count = (mated.probe_indices < face_count).sum()
        scores = mated.scores[np.argsort(mated.probe_indices)[:probe_count]]
        fractions: FloatArray = (scores[:, None] < thresholds).mean(axis=1)
        return fractions


class FitResult(NamedTuple):
    """The result of `fit_matcher`.

    Attributes:
        matcher: It has the bundled calibration and no projection if nothing was learned, since
            the gallery adapts that calibration itself. None if there is no bundled calibration
            and there are fewer than `MIN_PERSON_COUNT` people.
        scores: The matcher's cross-validation scores, or None if none were needed.
    """

    matcher: TrainedMatcher | None
    scores: CrossValidationScores | None = None


def validate_training_data(faces: LabeledFaces, metric: Metric) -> None:
    """Raise `TooFewFacesError` if `metric` must be learned and `faces` have too few mated pairs."""
    if metric not in ("auto", "none") and faces.multi_image_person_count < MIN_PERSON_COUNT:
        raise TooFewFacesError(
            f"The {metric} metric needs {MIN_PERSON_COUNT} people with two or more images each, "
            f"got {faces.multi_image_person_count}: add images, or use the auto metric."
        )


def list_default_metrics(faces: LabeledFaces, options: TrainOptions) -> list[Metric]:
    """Return the metrics to compare outside `train`, which searches all of `ALL_METRICS`."""
    if options.metric != "auto":
        return [options.metric]
    return ["none", "fisher"] if faces.needs_pca else ["none"]


def refit_matcher(
    faces: LabeledFaces,
    options: TrainOptions,
    *,
    current_metric: Metric,
    bundled_calibration: Calibration | None,
    job_count: int,
) -> TrainedMatcher | None:
    """Call `fit_matcher` for a gallery that changed, with the default and the current metric."""
    metrics = list_default_metrics(faces, options)
    if options.metric == "auto" and current_metric not in metrics:
        metrics.append(current_metric)
    return fit_matcher(
        faces,
        options,
        metrics=metrics,
        bundled_calibration=bundled_calibration,
        job_count=job_count,
    ).matcher


def fit_matcher(
    faces: LabeledFaces,
    options: TrainOptions,
    *,
    metrics: Sequence[Metric],
    bundled_calibration: Calibration | None,
    job_count: int,
    enrolled_count: int | None = None,
) -> FitResult:
    """Select a model for a gallery and fit it. The arguments are those of `select_model`."""
    default = TrainedMatcher(Projection(), bundled_calibration) if bundled_calibration else None
    if faces.person_count < MIN_PERSON_COUNT:
        return FitResult(default)
    if faces.multi_image_person_count < MIN_PERSON_COUNT:
        metrics = ["none"]
    if enrolled_count is None:
        enrolled_count = len(faces.labels)
    can_use_default = default is not None and enrolled_count == len(faces.labels)
    if can_use_default and list(metrics) == ["none"]:
        return FitResult(default)
    model = select_model(
        faces,
        options,
        metrics=metrics,
        bundled_calibration=bundled_calibration,
        job_count=job_count,
        enrolled_count=enrolled_count,
    )
    if can_use_default and model.metric == "none":
        return FitResult(default, model.scores)
    threshold = model.calibration.compute_thresholds(options.false_match_rate, 1).verify
    matcher = TrainedMatcher(
        projection=fit_final_projection(model, options),
        calibration=model.calibration,
        error_rates=model.scores.compute_error_rates(lambda _: threshold),
        uses_external_dataset=len(model.faces.labels) > enrolled_count,
    )
    return FitResult(matcher, model.scores)


def select_model(
    faces: LabeledFaces,
    options: TrainOptions,
    *,
    metrics: Sequence[Metric],
    bundled_calibration: Calibration | None,
    job_count: int,
    enrolled_count: int | None = None,
) -> CandidateModel:
    """Return the first candidate, unless a later one has a significantly lower FNMR.

    Args:
        faces: The gallery's faces, then those of any external dataset. People who are not
            enrolled have the highest labels.
        options: The hyperparameters and the target FMR.
        metrics: The metrics to compare, simplest first.
        bundled_calibration: The encoder's own calibration for the metric "none", if it has one.
        job_count: The number of threads.
        enrolled_count: The number of leading rows that are the gallery's; by default all.
    """
    enrolled = faces if enrolled_count is None else faces.select_rows(np.arange(enrolled_count))
    if len(metrics) > 1 and faces.multi_image_person_count < MIN_PERSON_COUNT:
        metrics = ["none"]
    is_gallery_sufficient = enrolled.multi_image_person_count >= MIN_PERSON_COUNT
    training_sets = [faces]
    if faces.needs_pca and is_gallery_sufficient and enrolled.person_count < faces.person_count:
        # External images from other capture conditions can degrade the eigenfaces.
        training_sets = [enrolled, faces]

    candidates = []
    for training_set in training_sets:
        scores_by_metric = cross_validate(training_set, metrics, options, job_count)
        for metric, scores in zip(metrics, scores_by_metric):
            if bundled_calibration and metric == "none":
                calibration = _adapt_calibration(bundled_calibration, training_set)
            else:
                calibration = _fit_strictest_calibration(scores, training_set, enrolled)
            candidates.append(CandidateModel(training_set, metric, scores, calibration))

    test_face_count = len(enrolled.labels if is_gallery_sufficient else faces.labels)
    best, *alternatives = candidates
    for candidate in alternatives:
        if _has_lower_fnmr(candidate, best, options.false_match_rate, test_face_count):
            best = candidate
    return best


def fit_final_projection(model: CandidateModel, options: TrainOptions) -> Projection:
    """Fit `model` to all of its faces, with the limits that its cross-validation scores give."""
    [projection] = fit_projections(model.faces, [model.metric], options)
    scores = model.scores
    if projection.face_space:
        held_out_distance = float(np.quantile(scores.face_space_distances, 0.99))
        max_distance = FACE_SPACE_LIMIT_FACTOR * held_out_distance
        face_space = replace(projection.face_space, max_distance=max_distance)
        projection = replace(projection, face_space=face_space)
    if model.metric == "logistic" and len(scores.mated.scores):
        logit = fit_score_logit(scores.mated.scores, scores.non_mated.scores)
        projection = replace(projection, logit=logit)
    return projection


def _has_lower_fnmr(
    candidate: CandidateModel, baseline: CandidateModel, target_fmr: float, face_count: int
) -> bool:
    """Run a paired one-sided test on the mated probes in the first `face_count` rows."""
    baseline_errors = baseline.compute_false_non_matches(target_fmr, face_count)
    gains = baseline_errors - candidate.compute_false_non_matches(target_fmr, face_count)
    if not len(gains):
        return False
    if candidate.faces.needs_pca:  # raw pixels are a weak baseline, so any gain over them counts
        min_standard_errors = 0 if baseline.metric == "none" else 1
    else:
        min_standard_errors = NEURAL_MIN_GAIN_STANDARD_ERRORS
    standard_error = gains.std() / len(gains) ** 0.5
    return bool(gains.mean() > min_standard_errors * standard_error)


def _adapt_calibration(calibration: Calibration, faces: LabeledFaces) -> Calibration:
    """Raise a bundled `calibration` if these people, by one image each, are unusually similar."""
    first_indices = [indices[0] for indices in group_indices_by_label(faces.labels)]
    stride = 1 + len(first_indices) // MAX_ADAPTATION_PERSON_COUNT
    return calibration.adapt_to_gallery(faces.embeddings[first_indices[::stride]])


def _fit_strictest_calibration(
    scores: CrossValidationScores, faces: LabeledFaces, enrolled: LabeledFaces
) -> Calibration:
    """Fit a calibration to each population of non-mated scores, and combine their maxima.

    Duplicate identities are excluded: their scores are mated, and would raise every threshold.
    """
    long_tail = not faces.needs_pca
    non_mated = scores.non_mated
    is_distinct = ~find_duplicate_comparisons(scores)
    calibration = fit_calibration(non_mated.scores[is_distinct], long_tail=long_tail)

    populations = []
    has_external_people = enrolled.person_count < faces.person_count
    if has_external_people and enrolled.person_count >= MIN_PERSON_COUNT:
        upper_labels = np.maximum(non_mated.probe_labels, non_mated.claimed_labels)
        is_within_gallery = upper_labels <= enrolled.labels.max()
        populations.append(non_mated.scores[is_distinct & is_within_gallery])
    if has_external_people or not faces.needs_pca:
        # These models are not refitted on enrollment, so they also compare held-out people.
        held_out_scores = scores.held_out_non_mated.scores
        max_score = calibration.interpolate_threshold(MISLABELED_PAIR_FMR)
        populations.append(held_out_scores[held_out_scores < max_score])

    for population in populations:
        if len(population) >= 2 * MIN_TAIL_SCORE_COUNT:
            population_calibration = fit_calibration(population, long_tail=long_tail)
            calibration = calibration.combine_strictest(population_calibration)
    return calibration
