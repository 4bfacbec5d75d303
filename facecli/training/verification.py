"""How `train` and `evaluate` count the errors of `verify`, and report probable label errors."""

from collections.abc import Sequence

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.embedding.base import Embedding
from facecli.formatting import format_count
from facecli.gallery.settings import GallerySettings
from facecli.matching.decision_policy import compute_kin_adjustment
from facecli.matching.fitting.cross_validation import (
    CrossValidationScores,
    find_duplicate_identities,
)
from facecli.matching.thresholds import VERIFY_COVARIATE_MARGIN

MAX_LISTED_DUPLICATE_COUNT = 10


def compute_verify_thresholds(
    settings: GallerySettings, image_counts: IntArray, probes: Sequence[Embedding] | None = None
) -> FloatArray:
    """Return the score that `verify` requires in each comparison, shape (n_comparisons,).

    It is the vectorized threshold of `DecisionPolicy`, without a competing candidate.

    Args:
        settings: Of a gallery with a matcher and thresholds.
        image_counts: The number of enrolled images of each claimed person.
        probes: Each comparison's probe, for its covariate and kin offset. A gallery stores
            neither, so None stands for faces without them.
    """
    assert settings.matcher and settings.thresholds
    thresholds = np.full(len(image_counts), settings.thresholds.verify)
    kin_offsets = np.zeros(len(image_counts))
    if probes is not None:
        has_covariate = np.array([probe.covariate is not None for probe in probes], bool)
        thresholds[has_covariate] += VERIFY_COVARIATE_MARGIN
        kin_offsets = np.array(list(map(compute_kin_adjustment, probes, image_counts.tolist())))
    target_fmr = settings.options.false_match_rate
    kin_offsets += settings.matcher.calibration.compute_kin_threshold_shift(target_fmr)
    for image_count in np.unique(image_counts).tolist():
        kin_threshold = settings.spec.encoder_class.get_kin_threshold(image_count)
        if kin_threshold is not None:
            mask = image_counts == image_count
            thresholds[mask] = np.maximum(thresholds[mask], kin_threshold + kin_offsets[mask])
    return thresholds


def describe_duplicate_identities(
    scores: CrossValidationScores, person_names: Sequence[str]
) -> str | None:
    """Name the pairs that score like one person. `person_names` is indexed by label."""
    duplicates = find_duplicate_identities(scores)
    if not duplicates:
        return None
    descriptions = [
        f"{person_names[duplicate.first_label]} and {person_names[duplicate.second_label]}"
        for duplicate in duplicates[:MAX_LISTED_DUPLICATE_COUNT]
    ]
    if omitted_count := len(duplicates) - len(descriptions):
        descriptions.append(format_count(omitted_count, "more pair"))
    return (
        f"These score like one person under two names: {'; '.join(descriptions)}. Their matches "
        "count as false matches; if they are one person, merge the names."
    )
