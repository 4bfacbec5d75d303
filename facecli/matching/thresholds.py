"""Estimation of the non-mated score distribution, and its thresholds for target error rates."""

import math
from dataclasses import dataclass
lazy from statistics import NormalDist

import numpy as np

from facecli.arrays import BoolArray, FloatArray
from facecli.matching.scores import compute_score_matrix
from facecli.options import DEFAULT_FALSE_MATCH_RATE

CALIBRATION_FMRS = (0.5, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
TARGET_FPIR = 0.01
# Thresholds aim at these fractions of the target rates, since other people score differently.
VERIFY_SAFETY_FACTOR = 0.5
# Added in verification for a face with a covariate. Score normalization equalizes an FMR of 1 in
# 500, and such faces have a heavier tail beyond it.
VERIFY_COVARIATE_MARGIN = 0.035
# Comparison counts, and the fraction at each. A small gallery has too few pairs to show its own
# tail. Among thousands of people, hard non-mated pairs are more frequent than calibrated.
IDENTIFY_SAFETY_FACTORS = ((100, 500, 1000, 2000), (0.3, 0.68, 0.68, 0.05))
# Two names whose templates reach the threshold for this FMR are taken to be one person.
DUPLICATE_IDENTITY_FMR = 1e-7
# The same, for two names that are also each other's nearest neighbor.
MUTUAL_DUPLICATE_IDENTITY_FMR = 1e-4

# In `adapt_to_gallery`, pairs share people, so each person counts as this many independent pairs.
_INDEPENDENT_PAIRS_PER_PERSON = 20
_MIN_TAIL_PAIR_COUNT = 3  # expected above a quantile, for it to be estimated
_DIVERSITY_FMR = 1e-3  # the quantile at which `relax_to_gallery` measures a gallery's spread
_MIN_DIVERSITY_PAIR_COUNT = 10_000
_MIN_SPREAD_RATIO = 0.8  # about that of LFW, which mixes all adult cohorts, to a single cohort
_STANDARD_ERROR_COUNT = 1.5  # by which an observed quantile must exceed the calibrated one

# The fewest people from whom a calibration or a metric is fitted: one per cross-validation fold.
MIN_PERSON_COUNT = 5
# The fewest scores above an empirical quantile. Rarer quantiles are extrapolated.
MIN_TAIL_SCORE_COUNT = 40
# Lower bound on an exponential tail's scale, in standard deviations of the scores, so that a
# small sample with a short tail cannot give a low threshold.
MIN_EXPONENTIAL_SCALE_SIGMAS = 0.3
ONE_SIGMA_TAIL_FRACTION = 0.16  # of a normal distribution


def apply_fisher_z(scores: FloatArray) -> FloatArray:
    """Apply the Fisher z-transform, which makes the upper tail of cosines nearly exponential."""
    z_scores: FloatArray = np.arctanh(np.clip(scores, -0.9999, 0.9999))
    return z_scores


@dataclass(frozen=True)
class Thresholds:
    verify: float
    identify: float


@dataclass(frozen=True)
class Calibration:
    """The upper quantiles of non-mated scores.

    Attributes:
        z_quantiles: For each of `CALIBRATION_FMRS`, the Fisher z-transformed threshold.
    """

    z_quantiles: tuple[float, ...]

    def interpolate_threshold(self, rate: float) -> float:
        """Return the threshold for an FMR of `rate`, linear in its logarithm and extrapolated."""
        decades = -math.log10(rate)
        z_score = np.interp(decades, -np.log10(CALIBRATION_FMRS), self.z_quantiles)
        extrapolated_decades = max(0, decades + math.log10(CALIBRATION_FMRS[-1]))
        last_slope = self.z_quantiles[-1] - self.z_quantiles[-2]
        return math.tanh(z_score + extrapolated_decades * last_slope)

    def compute_thresholds(self, false_match_rate: float, comparison_count: int) -> Thresholds:
        """Return the thresholds for `false_match_rate` in 1:1 and for `TARGET_FPIR` in 1:N.

        A probe in identification is compared `comparison_count` times, which share the FPIR.
        """
        verify = self.interpolate_threshold(VERIFY_SAFETY_FACTOR * false_match_rate)
        safety_factor = float(np.interp(comparison_count, *IDENTIFY_SAFETY_FACTORS))
        identify_fmr = safety_factor * TARGET_FPIR / max(1, comparison_count)
        return Thresholds(verify, max(verify, self.interpolate_threshold(identify_fmr)))

    def compute_kin_threshold_shift(self, false_match_rate: float) -> float:
        """Return how far a `false_match_rate` above the default lowers `verify`'s threshold.

        The kin thresholds follow, or they would cancel the user's choice. It is never positive.
        """
        chosen, default = (
            self.compute_thresholds(rate, 1).verify
            for rate in (false_match_rate, DEFAULT_FALSE_MATCH_RATE)
        )
        return min(0.0, chosen - default)

    def combine_strictest(self, other: Calibration) -> Calibration:
        return Calibration(tuple(map(max, self.z_quantiles, other.z_quantiles)))

    def adapt_to_gallery(self, templates: FloatArray) -> Calibration:
        """Shift all quantiles up if a gallery's people are significantly more similar than usual.

        Args:
            templates: Shape (n_people, n_dimensions), one for each person.
        """
        pair_scores = self._sort_pair_scores(templates)
        sample_size = min(len(pair_scores), _INDEPENDENT_PAIRS_PER_PERSON * len(templates))

        normal = NormalDist()
        median, upper_decile, *_ = self.z_quantiles
        standard_deviation = (upper_decile - median) / normal.inv_cdf(0.9)
        shift = 0.0
        for rate, z_quantile in zip(CALIBRATION_FMRS, self.z_quantiles):
            is_median = rate == 0.5
            if sample_size < (1 if is_median else _MIN_TAIL_PAIR_COUNT / rate):
                break
            density = normal.pdf(normal.inv_cdf(rate)) / standard_deviation
            standard_error = math.sqrt(rate * (1 - rate) / sample_size) / density
            observed = float(apply_fisher_z(pair_scores[int(rate * len(pair_scores))]))
            shift = max(shift, observed - z_quantile - _STANDARD_ERROR_COUNT * standard_error)
        return Calibration(tuple(z_quantile + shift for z_quantile in self.z_quantiles))

    def relax_to_gallery(self, templates: FloatArray) -> Calibration:
        """Narrow the quantiles if a large gallery's people are less similar than usual.

        A bundled calibration describes people of one origin, gender and age group. In a diverse
        gallery, few of a probe's comparisons are with its own group, so the FPIR is lower. This
        holds for identification only, as a claim is still compared with one person.
        """
        pair_scores = self._sort_pair_scores(templates)
        if len(pair_scores) < _MIN_DIVERSITY_PAIR_COUNT:
            return self
        median = self.z_quantiles[0]
        observed = float(apply_fisher_z(pair_scores[int(_DIVERSITY_FMR * len(pair_scores))]))
        expected = self.z_quantiles[CALIBRATION_FMRS.index(_DIVERSITY_FMR)]
        ratio = min(max((observed - median) / (expected - median), _MIN_SPREAD_RATIO), 1)
        return Calibration(tuple(median + ratio * (z - median) for z in self.z_quantiles))

    def _sort_pair_scores(self, templates: FloatArray) -> FloatArray:
        """Return the scores between distinct people, highest first."""
        score_matrix = compute_score_matrix(templates, templates)
        np.fill_diagonal(score_matrix, -1)
        is_distinct = ~self._find_duplicate_identities(score_matrix)
        is_pair = np.tri(len(templates), k=-1, dtype=bool) & is_distinct & is_distinct[:, None]
        pair_scores: FloatArray = np.sort(score_matrix[is_pair])[::-1]
        return pair_scores

    def _find_duplicate_identities(self, score_matrix: FloatArray) -> BoolArray:
        """Mark each person who is probably an earlier one under a second name."""
        indices, nearest = np.arange(len(score_matrix)), score_matrix.argmax(axis=1)
        is_mutual = (nearest[nearest] == indices) & (nearest < indices)
        mutual_threshold = self.interpolate_threshold(MUTUAL_DUPLICATE_IDENTITY_FMR)
        is_probable = is_mutual & (score_matrix[indices, nearest] >= mutual_threshold)
        is_certain = np.tril(score_matrix >= self.interpolate_threshold(DUPLICATE_IDENTITY_FMR))
        return np.asarray(is_probable | is_certain.any(axis=1))


def fit_calibration(non_mated_scores: FloatArray, *, long_tail: bool) -> Calibration:
    """Estimate the Fisher z-transformed score at each of `CALIBRATION_FMRS`.

    Quantiles are empirical where enough scores exceed them, and come from a fitted tail beyond.

    Args:
        non_mated_scores: Shape (n_comparisons,), with at least 4 elements.
        long_tail: Fit an exponential tail, as a neural encoder needs because it scores similar
            people highly. Otherwise fit a normal tail, which suits pixel-based encoders.
    """
    z_scores = np.sort(apply_fisher_z(non_mated_scores))[::-1].astype(float)
    score_count = len(z_scores)
    tail_count = min(MIN_TAIL_SCORE_COUNT, score_count // 4)
    tail_rate = tail_count / score_count
    tail_start = z_scores[tail_count]
    mean_excess = (z_scores[:tail_count] - tail_start).mean()
    sigma = z_scores[int(ONE_SIGMA_TAIL_FRACTION * score_count)] - z_scores[score_count // 2]

    # The standard deviation of the normal distribution whose tail has this mean excess.
    normal = NormalDist()
    tail_start_deviate = -normal.inv_cdf(tail_rate)
    tail_sigma = mean_excess / (normal.pdf(tail_start_deviate) / tail_rate - tail_start_deviate)

    def estimate_quantile(rate: float) -> float:
        if rate >= tail_rate:
            return float(z_scores[int(rate * score_count)])
        if long_tail:
            scale = max(mean_excess, MIN_EXPONENTIAL_SCALE_SIGMAS * sigma)
            excess = scale * math.log(tail_rate / rate)
        else:
            excess = (sigma + tail_sigma) / 2 * (-normal.inv_cdf(rate) - tail_start_deviate)
        return float(tail_start + excess)

    return Calibration(tuple(estimate_quantile(rate) for rate in CALIBRATION_FMRS))
