"""Verification error rates as pure functions of comparison scores.

Mated scores compare two samples of one person, and non-mated scores compare two people. A
comparison is accepted if `score >= threshold`. The false match rate (FMR) is the fraction of
non-mated comparisons that are accepted, and the false non-match rate (FNMR) is the fraction of
mated comparisons that are rejected. Score arrays have shape (n_comparisons,).
"""

from typing import NamedTuple

import numpy as np

from facecli.arrays import BoolArray, FloatArray

# Bounds the size of a DET curve. Ranks are spaced geometrically, so low FMRs keep every score.
DET_NON_MATED_POINT_COUNT = 2000


class DetCurve(NamedTuple):
    """A detection error tradeoff curve. Each array has shape (n_points,)."""

    thresholds: FloatArray  # ascending
    fmr: FloatArray
    fnmr: FloatArray


def compute_fraction(mask: BoolArray) -> float | None:
    """Return the fraction of true elements, or None if `mask` is empty."""
    return float(mask.mean()) if mask.size else None


def compute_fmr(non_mated_scores: FloatArray, threshold: float | FloatArray) -> float | None:
    """Return the FMR at one threshold or one per comparison, or None without comparisons."""
    return compute_fraction(non_mated_scores >= threshold)


def compute_fnmr(mated_scores: FloatArray, threshold: float | FloatArray) -> float | None:
    """Return the FNMR at one threshold or one per comparison, or None without comparisons."""
    return compute_fraction(mated_scores < threshold)


def compute_threshold(non_mated_scores: FloatArray, target_rate: float) -> float | None:
    """Return the lowest threshold whose FMR or FPIR is at most `target_rate`, in (0, 1).

    Returns None if `non_mated_scores` has fewer than 1 / `target_rate` elements.
    """
    max_accepted_count = int(target_rate * len(non_mated_scores))
    if max_accepted_count < 1:
        return None
    index = -max_accepted_count - 1
    highest_rejected_score = np.partition(non_mated_scores, index)[index]
    return float(np.nextafter(highest_rejected_score, np.inf))


def compute_fnmr_at_fmr(
    mated_scores: FloatArray, non_mated_scores: FloatArray, target_fmr: float
) -> float | None:
    """Return the FNMR at `target_fmr`, or None if there are too few scores to measure it."""
    threshold = compute_threshold(non_mated_scores, target_fmr)
    return None if threshold is None else compute_fnmr(mated_scores, threshold)


def compute_det_curve(mated_scores: FloatArray, non_mated_scores: FloatArray) -> DetCurve:
    """Compute the FMR and FNMR at thresholds midway between the observed scores.

    Both arrays must be non-empty. A score of -inf is rejected at every threshold.
    """
    mated_scores, non_mated_scores = np.sort(mated_scores), np.sort(non_mated_scores)
    ranks = np.geomspace(1, len(non_mated_scores), DET_NON_MATED_POINT_COUNT).astype(int)
    scores = np.unique(np.concatenate([mated_scores, non_mated_scores[-ranks]]))
    scores = scores[np.isfinite(scores)]
    midpoints = (scores[1:] + scores[:-1]) / 2
    thresholds = np.concatenate([scores[:1], midpoints, scores[-1:] + 1e-3])
    return DetCurve(
        thresholds=thresholds,
        fmr=1 - np.searchsorted(non_mated_scores, thresholds) / len(non_mated_scores),
        fnmr=np.searchsorted(mated_scores, thresholds) / len(mated_scores),
    )


def compute_equal_error_rate(mated_scores: FloatArray, non_mated_scores: FloatArray) -> float:
    """Return the mean of the FMR and the FNMR at the threshold where they are closest."""
    curve = compute_det_curve(mated_scores, non_mated_scores)
    index = np.abs(curve.fmr - curve.fnmr).argmin()
    return float(curve.fmr[index] + curve.fnmr[index]) / 2


def compute_hter(mated_scores: FloatArray, non_mated_scores: FloatArray, threshold: float) -> float:
    """Return the half total error rate, (FMR + FNMR) / 2. Both arrays must be non-empty."""
    return float((non_mated_scores >= threshold).mean() + (mated_scores < threshold).mean()) / 2


def find_min_hter_threshold(mated_scores: FloatArray, non_mated_scores: FloatArray) -> float:
    """Return the threshold that minimizes the half total error rate."""
    curve = compute_det_curve(mated_scores, non_mated_scores)
    return float(curve.thresholds[(curve.fmr + curve.fnmr).argmin()])
