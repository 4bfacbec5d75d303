"""The results of an evaluation. Rates are fractions, or None if there were too few trials."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facecli.arrays import BoolArray, FloatArray, IntArray
from facecli.matching import error_rates
from facecli.matching.trained_matcher import Projection
from facecli.training.dataset import LabeledPath
from facecli.types import Row

REPORTED_FMRS = (1e-2, 1e-3, 1e-4)
MAX_HARD_PAIR_COUNT = 10
FAILURE_SCORE = -np.inf  # of a failure to acquire, which every threshold rejects


@dataclass(frozen=True)
class HardPair:
    """A mated comparison with a low score, or a non-mated one with a high score.

    Attributes:
        photo: The probe's path.
        other: The claimed person's name, or with a pairs file the other image's path.
        score: The display score.
    """

    photo: str
    other: str
    score: float


@dataclass(frozen=True, kw_only=True)
class ComparisonTable:
    """Every comparison of an evaluation. Arrays have shape (n_comparisons,).

    Attributes:
        items: The images, and with an empty path the people's templates, that were compared.
        probe_indices: Indices into `items`.
        reference_indices: Indices into `items`.
        is_mated: Whether the probe and the reference have the same name.
        scores: `FAILURE_SCORE` where an image has no usable face.
        thresholds: The scores that `verify` requires, or None if the protocol calibrates none.
    """

    items: list[LabeledPath]
    probe_indices: IntArray
    reference_indices: IntArray
    is_mated: BoolArray
    scores: FloatArray
    thresholds: FloatArray | None

    @property
    def mated_scores(self) -> FloatArray:
        return self.scores[self.is_mated]

    @property
    def non_mated_scores(self) -> FloatArray:
        return self.scores[~self.is_mated]


@dataclass(frozen=True, kw_only=True)
class Verification:
    """One-to-one error rates.

    Attributes:
        accuracy: The fraction of correct decisions, at a threshold tuned on other comparisons.
        equal_error_rate: The rate at which the FMR equals the FNMR.
        missed_at_false_match_rate: The FNMR at each of `REPORTED_FMRS`, keyed by that FMR as text.
        threshold: The threshold for the target FMR, or None if the protocol calibrates none.
            `verify` requires a higher score where the encoder's kin threshold is higher.
        missed: The FNMR of `verify`.
        impostors_accepted: The FMR of `verify`.
        genuine_trials: The number of mated comparisons.
        impostor_trials: The number of non-mated comparisons.
    """

    accuracy: float
    equal_error_rate: float
    missed_at_false_match_rate: dict[str, float | None]
    threshold: float | None
    missed: float | None
    impostors_accepted: float | None
    genuine_trials: int
    impostor_trials: int

    @classmethod
    def from_comparisons(
        cls,
        comparisons: ComparisonTable,
        *,
        accuracy: float,
        base_threshold: float | None,
        projection: Projection,
    ) -> Verification:
        """Compute the rates. `projection` converts `base_threshold` to the display scale."""
        mated_scores, non_mated_scores = comparisons.mated_scores, comparisons.non_mated_scores
        thresholds, is_mated = comparisons.thresholds, comparisons.is_mated
        display_threshold = fnmr = fmr = None
        if base_threshold is not None and thresholds is not None:
            display_threshold = projection.to_display_score(base_threshold, is_threshold=True)
            fnmr = error_rates.compute_fnmr(mated_scores, thresholds[is_mated])
            fmr = error_rates.compute_fmr(non_mated_scores, thresholds[~is_mated])
        return cls(
            accuracy=accuracy,
            equal_error_rate=error_rates.compute_equal_error_rate(mated_scores, non_mated_scores),
            missed_at_false_match_rate={
                f"{rate:g}": error_rates.compute_fnmr_at_fmr(mated_scores, non_mated_scores, rate)
                for rate in REPORTED_FMRS
            },
            threshold=display_threshold,
            missed=fnmr,
            impostors_accepted=fmr,
            genuine_trials=len(mated_scores),
            impostor_trials=len(non_mated_scores),
        )


@dataclass(frozen=True, kw_only=True)
class Identification:
    """Open-set one-to-many error rates.

    Attributes:
        rank1: The fraction of mated probes whose nearest person is the true one.
        fnir_at_1pct_fpir: The false negative identification rate at an FPIR of 1%.
        named_right: The fraction of mated probes that `identify` names correctly.
        named_wrong: The fraction of mated probes that it names as another person.
        strangers_named: Its false positive identification rate (FPIR).
    """

    rank1: float | None = None
    fnir_at_1pct_fpir: float | None = None
    named_right: float | None = None
    named_wrong: float | None = None
    strangers_named: float | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The accuracy of one method on one dataset.

    Attributes:
        encoder: The encoder's name.
        detector: The detector's name.
        metric: The learned metric, or "none".
        people: The number of people.
        photos: The number of images, including those in `unusable`.
        verification: One-to-one rates.
        identification: One-to-many rates; None with a pairs file.
        unusable: A row for each image without a usable face.
        most_confused: The non-mated comparisons with the highest scores.
        least_alike: The mated comparisons with the lowest scores.
        comparisons: The scores that `verification` summarizes.
        projection: Converts these scores to the display scale.
        pictures: The figure files.
    """

    encoder: str
    detector: str
    metric: str
    people: int
    photos: int
    verification: Verification
    identification: Identification | None
    unusable: list[Row]
    most_confused: list[HardPair]
    least_alike: list[HardPair]
    comparisons: ComparisonTable
    projection: Projection
    pictures: tuple[Path, ...] = ()
