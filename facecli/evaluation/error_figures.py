"""The figures of `evaluate`. Each `draw_` function writes a PNG and returns its path."""

from pathlib import Path
from statistics import NormalDist

import numpy as np

from facecli.arrays import FloatArray
from facecli.evaluation.results import Evaluation
from facecli.export.figures import BLUE, RED, create_figure
from facecli.matching.error_rates import compute_det_curve, find_min_hter_threshold

DET_TICK_RATES = np.array([1e-5, 1e-4, 1e-3, 1e-2, 0.05, 0.2, 0.5, 0.9])
HISTOGRAM_BIN_COUNT = 60


def draw_det_curve(evaluation: Evaluation, output_directory: Path) -> Path:
    """Draw the FNMR against the FMR on normal deviate axes, with the operating point of verify."""
    path = output_directory / "det.png"
    verification, comparisons = evaluation.verification, evaluation.comparisons
    curve = compute_det_curve(comparisons.mated_scores, comparisons.non_mated_scores)
    with create_figure(path, 6.5, 5.5, "Detection error tradeoff (DET) curve") as figure:
        axes = figure.subplots()
        x, y = _compute_normal_deviates(curve.fmr), _compute_normal_deviates(curve.fnmr)
        axes.plot(x, y, color=BLUE, clip_on=False)
        if verification.missed is not None:
            rates = np.array([verification.impostors_accepted, verification.missed])
            x, y = _compute_normal_deviates(rates)
            axes.plot(x, y, "o", color=RED, clip_on=False, label="operating point of verify")
            axes.legend()
        ticks = _compute_normal_deviates(DET_TICK_RATES)
        tick_labels = [f"{100 * rate:g}" for rate in DET_TICK_RATES]
        axes.set_xticks(ticks, tick_labels)
        axes.set_yticks(ticks, tick_labels)
        axes.set(xlim=(ticks[0], ticks[-1]), xlabel="false match rate, FMR (%)")
        axes.set(ylim=(ticks[0], ticks[-1]), ylabel="false non-match rate, FNMR (%)")
        axes.grid(alpha=0.3)
    return path


def draw_score_histograms(evaluation: Evaluation, output_directory: Path) -> Path:
    """Draw the mated and non-mated score distributions, with a threshold."""
    path = output_directory / "scores.png"
    comparisons, projection = evaluation.comparisons, evaluation.projection
    if comparisons.thresholds is None:
        threshold = find_min_hter_threshold(comparisons.mated_scores, comparisons.non_mated_scores)
        threshold_name = "minimum HTER threshold"
    else:
        threshold = float(np.median(projection.to_display_scale(comparisons.thresholds)))
        threshold_name = "median verify threshold"
    with create_figure(path, 7.5, 4.2, "Comparison score distributions") as figure:
        axes = figure.subplots()
        for scores, color, label in (
            (comparisons.non_mated_scores, RED, "non-mated (different people)"),
            (comparisons.mated_scores, BLUE, "mated (same person)"),
        ):
            scores = projection.to_display_scale(scores[np.isfinite(scores)])
            axes.hist(
                scores, HISTOGRAM_BIN_COUNT, density=True, color=color, alpha=0.65, label=label
            )
        label = f"{threshold_name}, {threshold:.3f}"
        axes.axvline(threshold, color="black", linestyle="--", label=label)
        axes.set(xlabel="score", ylabel="probability density")
        axes.legend()
    return path


def _compute_normal_deviates(rates: FloatArray) -> FloatArray:
    """Apply the probit function. Rates beyond the outer ticks, such as 0, are clipped to them."""
    clipped_rates = rates.clip(DET_TICK_RATES[0], DET_TICK_RATES[-1])
    return np.array([NormalDist().inv_cdf(rate) for rate in clipped_rates])
