"""Open-set cross-validation: scores of held-out images and of held-out people.

Each fold holds out some people entirely, whose images are the non-mated probes, and some images
of the other people, which are the mated probes. The remaining images are enrolled, and the
projection is fitted to them alone.

The scores also reveal duplicate identities: two labels that belong to one person. Their
comparisons are excluded from a calibration, where they would raise every threshold. They are never
excluded from a reported error rate, because they may be two similar people.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from facecli.arrays import BoolArray, FloatArray, IntArray, group_indices_by_label
from facecli.matching.error_rates import compute_fmr, compute_fnmr
from facecli.matching.fitting.projections import LabeledFaces, fit_projections
from facecli.matching.scores import compute_person_scores
from facecli.matching.thresholds import apply_fisher_z
from facecli.matching.trained_matcher import ErrorRates, Projection
from facecli.options import Metric, TrainOptions
from facecli.parallel import map_ordered

FOLD_COUNT = 5
MAX_NON_MATED_SCORE_COUNT = 400_000  # per fold; bounds memory, and more are subsampled evenly
PROBE_BATCH_SIZE = 512  # bounds the rows of one score matrix

# Two labels are taken for one person if their mean score exceeds the non-mated median by this
# many standard deviations. The lower bound applies only if the median mated score exceeds it by
# MIN_MATED_SEPARATION_SIGMAS, because a high score is weak evidence with a weak encoder.
DUPLICATE_SIGMAS = 7
SEPARABLE_DUPLICATE_SIGMAS = 4.5
MIN_MATED_SEPARATION_SIGMAS = 3
LABEL_BIT_COUNT = 32  # of each label in a 64-bit pair id


class Fold(NamedTuple):
    """Disjoint row indices that together cover a dataset."""

    enrolled: IntArray
    mated_probes: IntArray
    non_mated_probes: IntArray


@dataclass(frozen=True)
class Comparisons:
    """One-to-one comparisons of probes with enrolled people. Arrays are (n_comparisons,).

    Attributes:
        scores: The comparison scores.
        probe_indices: The probes' rows in the dataset.
        probe_labels: The probes' true labels.
        claimed_labels: The labels of the enrolled people.
        claimed_image_counts: The number of images that each was enrolled with.
    """

    scores: FloatArray
    probe_indices: IntArray
    probe_labels: IntArray
    claimed_labels: IntArray
    claimed_image_counts: IntArray

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        columns = {
            field.name: np.concatenate([getattr(batch, field.name) for batch in batches])
            for field in fields(cls)
        }
        return cls(**columns)


@dataclass(frozen=True)
class CrossValidationScores:
    """The scores of one metric, over one fold or all of them.

    Attributes:
        mated: Each mated probe against its own person.
        non_mated: Non-mated probes against enrolled people; a subsample if there are very many.
        nearest_non_mated: Each non-mated probe against its highest-scoring enrolled person.
        held_out_non_mated: Held-out people against each other, which estimates the scores
            between people who are enrolled after the fit.
        face_space_distances: Of the non-mated probes; empty without a PCA.
    """

    mated: Comparisons
    non_mated: Comparisons
    nearest_non_mated: Comparisons
    held_out_non_mated: Comparisons
    face_space_distances: FloatArray

    @classmethod
    def from_folds(cls, folds: Sequence[Self]) -> Self:
        return cls(
            mated=Comparisons.from_batches([fold.mated for fold in folds]),
            non_mated=Comparisons.from_batches([fold.non_mated for fold in folds]),
            nearest_non_mated=Comparisons.from_batches([fold.nearest_non_mated for fold in folds]),
            held_out_non_mated=Comparisons.from_batches(
                [fold.held_out_non_mated for fold in folds]
            ),
            face_space_distances=np.concatenate([fold.face_space_distances for fold in folds]),
        )

    @cached_property
    def all_non_mated(self) -> Comparisons:
        """The comparisons that a reported FMR counts. None is excluded for its score.

        With eigenfaces, `held_out_non_mated` is omitted: a gallery refits its face space on
        enrollment, so it never compares two people who are both outside the fit.
        """
        if len(self.face_space_distances):
            return self.non_mated
        return Comparisons.from_batches([self.non_mated, self.held_out_non_mated])

    def compute_error_rates(
        self, get_thresholds: Callable[[Comparisons], float | FloatArray]
    ) -> ErrorRates:
        """Count the errors, at one threshold or one per comparison from `get_thresholds`."""
        mated, non_mated = self.mated, self.all_non_mated
        return ErrorRates(
            missed=compute_fnmr(mated.scores, get_thresholds(mated)),
            genuine_trials=len(mated.scores),
            impostors_accepted=compute_fmr(non_mated.scores, get_thresholds(non_mated)),
            impostor_trials=len(non_mated.scores),
        )


def split_folds(labels: IntArray) -> list[Fold]:
    """Split the rows of `labels`, of shape (n_faces,), into up to `FOLD_COUNT` folds.

    With five folds, each holds out a fifth of the people and a quarter of the other people's
    images. Every image is a non-mated probe once, and a mated probe once if its person has
    another image.
    """
    indices_by_person = group_indices_by_label(labels)
    fold_count = min(FOLD_COUNT, len(indices_by_person))
    non_mated_fold_indices = np.full(len(labels), -1)
    mated_fold_indices = np.full(len(labels), -1)
    for person_index, indices in enumerate(indices_by_person):
        non_mated_fold_indices[indices] = person_index % fold_count
        if len(indices) > 1:
            fold_offsets = 1 + np.arange(len(indices)) % (fold_count - 1)
            mated_fold_indices[indices] = (person_index + fold_offsets) % fold_count

    folds = []
    for fold_index in range(fold_count):
        is_mated_probe = mated_fold_indices == fold_index
        is_non_mated_probe = non_mated_fold_indices == fold_index
        fold = Fold(
            enrolled=np.flatnonzero(~is_mated_probe & ~is_non_mated_probe),
            mated_probes=np.flatnonzero(is_mated_probe),
            non_mated_probes=np.flatnonzero(is_non_mated_probe),
        )
        folds.append(fold)
    return folds


def cross_validate(
    faces: LabeledFaces, metrics: Sequence[Metric], options: TrainOptions, job_count: int
) -> list[CrossValidationScores]:
    """Return the scores of each of `metrics`, over all folds.

    Args:
        faces: At least three people.
        metrics: The metrics to fit in each fold.
        options: The number of PCA components and the triplet margin.
        job_count: The number of threads.
    """

    def score_fold(fold: Fold) -> list[CrossValidationScores]:
        projections = fit_projections(faces.select_rows(fold.enrolled), metrics, options)
        return [_score_fold(projection, faces, fold) for projection in projections]

    scores_by_fold = map_ordered(score_fold, split_folds(faces.labels), job_count)
    return [CrossValidationScores.from_folds(folds) for folds in zip(*scores_by_fold)]


class _FoldGallery:
    """The templates of the people in some rows of a dataset."""

    def __init__(self, projection: Projection, faces: LabeledFaces, indices: IntArray) -> None:
        self._projection = projection
        self._faces = faces
        self.labels, self._image_counts = np.unique(faces.labels[indices], return_counts=True)
        templates_by_person = [
            projection.build_templates(faces.embeddings[indices[person_indices]])
            for person_indices in group_indices_by_label(faces.labels[indices])
        ]
        self._templates = np.concatenate(templates_by_person)
        self._template_offsets = np.cumsum([0, *map(len, templates_by_person[:-1])])

    def score_probes(self, probe_indices: IntArray) -> FloatArray:
        """Return a score matrix of shape (n_probes, n_people), with columns as in `labels`."""
        probes = self._projection.project_embeddings(self._faces.embeddings[probe_indices])
        return compute_person_scores(probes, self._templates, self._template_offsets)

    def iterate_score_batches(
        self, probe_indices: IntArray
    ) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield batches of `probe_indices`, each with its score matrix."""
        for batch in np.array_split(probe_indices, 1 + len(probe_indices) // PROBE_BATCH_SIZE):
            yield batch, self.score_probes(batch)

    def select_comparisons(
        self, batch: IntArray, score_matrix: FloatArray, rows: IntArray, columns: IntArray
    ) -> Comparisons:
        """Return the elements (`rows`, `columns`) of the score matrix of the probes in `batch`."""
        return Comparisons(
            scores=score_matrix[rows, columns],
            probe_indices=batch[rows].astype(np.int32),
            probe_labels=self._faces.labels[batch[rows]].astype(np.int32),
            claimed_labels=self.labels[columns].astype(np.int32),
            claimed_image_counts=self._image_counts[columns].astype(np.int32),
        )


def _score_fold(projection: Projection, faces: LabeledFaces, fold: Fold) -> CrossValidationScores:
    gallery = _FoldGallery(projection, faces, fold.enrolled)
    mated, non_mated, nearest_non_mated = [], [], []
    for batch, score_matrix in gallery.iterate_score_batches(fold.mated_probes):
        rows, columns = np.arange(len(batch)), np.searchsorted(gallery.labels, faces.labels[batch])
        mated.append(gallery.select_comparisons(batch, score_matrix, rows, columns))

    person_count = len(gallery.labels)
    stride = 1 + len(fold.non_mated_probes) * person_count // MAX_NON_MATED_SCORE_COUNT
    while math.gcd(stride, person_count) > 1:  # or the subsample would skip whole columns
        stride += 1
    for batch, score_matrix in gallery.iterate_score_batches(fold.non_mated_probes):
        rows, columns = np.arange(len(batch)), score_matrix.argmax(axis=1)
        nearest_non_mated.append(gallery.select_comparisons(batch, score_matrix, rows, columns))
        rows, columns = np.divmod(np.arange(0, score_matrix.size, stride), person_count)
        non_mated.append(gallery.select_comparisons(batch, score_matrix, rows, columns))

    face_space_distances: FloatArray = np.zeros(0)
    if projection.face_space:
        probes = faces.embeddings[fold.non_mated_probes]
        face_space_distances = projection.face_space.compute_distances(probes)
    return CrossValidationScores(
        mated=Comparisons.from_batches(mated),
        non_mated=Comparisons.from_batches(non_mated),
        nearest_non_mated=Comparisons.from_batches(nearest_non_mated),
        held_out_non_mated=_score_non_mated_pairs(
            projection, faces, fold.non_mated_probes[:PROBE_BATCH_SIZE]
        ),
        face_space_distances=face_space_distances,
    )


def _score_non_mated_pairs(
    projection: Projection, faces: LabeledFaces, indices: IntArray
) -> Comparisons:
    """Score each of the rows `indices` against every other person among those rows."""
    gallery = _FoldGallery(projection, faces, indices)
    rows, columns = np.nonzero(faces.labels[indices, None] != gallery.labels)
    return gallery.select_comparisons(indices, gallery.score_probes(indices), rows, columns)


class DuplicateIdentity(NamedTuple):
    first_label: int
    second_label: int
    mean_score: float


def find_duplicate_identities(scores: CrossValidationScores) -> list[DuplicateIdentity]:
    """Return the pairs of labels that score like one person, highest mean score first."""
    # The nearest comparisons cover the pairs that a subsample of a large dataset omits.
    comparisons = Comparisons.from_batches([scores.all_non_mated, scores.nearest_non_mated])
    mean_z_score_by_pair = _find_duplicate_pairs(comparisons, _compute_min_z_score(scores))
    duplicates = [
        DuplicateIdentity(*divmod(pair_id, 1 << LABEL_BIT_COUNT), float(np.tanh(mean_z_score)))
        for pair_id, mean_z_score in mean_z_score_by_pair.items()
    ]
    return sorted(duplicates, key=lambda duplicate: -duplicate.mean_score)


def find_duplicate_comparisons(scores: CrossValidationScores) -> BoolArray:
    """Return a mask of the comparisons in `scores.non_mated` between duplicate identities."""
    pair_ids = list(_find_duplicate_pairs(scores.non_mated, _compute_min_z_score(scores)))
    return np.isin(_compute_pair_ids(scores.non_mated), pair_ids)


def _find_duplicate_pairs(comparisons: Comparisons, min_z_score: float) -> dict[int, float]:
    """Return the mean z-transformed score, by pair id, of each pair above `min_z_score`."""
    z_scores, pair_ids = apply_fisher_z(comparisons.scores), _compute_pair_ids(comparisons)
    # Only a pair with a score above the bound can have its mean above it.
    candidate_ids = np.unique(pair_ids[z_scores > min_z_score])
    is_candidate = np.isin(pair_ids, candidate_ids)
    candidate_indices = np.searchsorted(candidate_ids, pair_ids[is_candidate])
    z_score_sums = np.bincount(candidate_indices, z_scores[is_candidate])
    mean_z_scores = z_score_sums / np.bincount(candidate_indices)
    is_duplicate = mean_z_scores > min_z_score
    return dict(zip(candidate_ids[is_duplicate].tolist(), mean_z_scores[is_duplicate].tolist()))


def _compute_pair_ids(comparisons: Comparisons) -> IntArray:
    """Return one integer per comparison, which identifies its unordered pair of labels."""
    labels = np.array([comparisons.probe_labels, comparisons.claimed_labels], np.int64)
    pair_ids: IntArray = (labels.min(axis=0) << LABEL_BIT_COUNT) + labels.max(axis=0)
    return pair_ids


def _compute_min_z_score(scores: CrossValidationScores) -> float:
    """Return the mean z-transformed score above which two labels are taken for one person."""
    median, one_sigma_quantile = np.quantile(apply_fisher_z(scores.non_mated.scores), [0.5, 0.84])
    sigma = one_sigma_quantile - median
    mated_z_scores = apply_fisher_z(scores.mated.scores)
    min_mated_median = median + MIN_MATED_SEPARATION_SIGMAS * sigma
    if len(mated_z_scores) and np.median(mated_z_scores) > min_mated_median:
        mated_lower_quartile = np.quantile(mated_z_scores, 0.25)
        return float(max(median + SEPARABLE_DUPLICATE_SIGMAS * sigma, mated_lower_quartile))
    return float(median + DUPLICATE_SIGMAS * sigma)
