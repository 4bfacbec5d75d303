"""Derive SFace's thresholds from scores of people whom the normalization was not fitted to."""

from collections import defaultdict

import numpy as np
from harness import print_table_row
from normalization_fit import compute_scaled_embeddings, fit_normalizer, select_cohort_indices

from facecli.arrays import group_indices_by_label, l2_normalize
from facecli.embedding.score_normalization import QualityFeatures
from facecli.matching.decision_policy import compute_kin_adjustment
from facecli.matching.scores import aggregate_templates, compute_score_matrix
from facecli.matching.thresholds import (
    CALIBRATION_FMRS,
    VERIFY_COVARIATE_MARGIN,
    Calibration,
    apply_fisher_z,
    fit_calibration,
)
from facecli.options import DEFAULT_FALSE_MATCH_RATE

# LFW pairs above this score are one person under two names.
DUPLICATE_IDENTITY_SCORE = 0.6
# FairFace repeats people, so its rarer quantiles would measure mated pairs.
MIN_FAIRFACE_FMR = 1e-2
# The fractions of relatives' claims that pass, against one enrolled image and against two. About
# 0.5% are images that Families in the Wild files under a relative, so they are not errors. With one
# image, the threshold for unrelated people is usually the higher one.
KIN_CLAIM_RATES = {1: 0.02, 2: 0.0075}


def fit_held_out_thresholds(samples):
    """Return the `Calibration` and the kin thresholds, and print each cohort's held-out FMR."""
    fold_indices = samples.family // 7 % 2
    non_mated_scores, margins, kin_scores = defaultdict(list), defaultdict(list), defaultdict(list)
    for fold_index in (0, 1):
        normalizer = fit_normalizer(samples[fold_indices != fold_index])
        held_out = samples[fold_indices == fold_index]
        vectors = compute_scaled_embeddings(normalizer, held_out)
        embeddings = [
            normalizer.build_embedding(unit_vector, QualityFeatures(*features))
            for unit_vector, features in zip(held_out.unit_vector, held_out.quality_features)
        ]
        face_margins = np.float32([VERIFY_COVARIATE_MARGIN * bool(e.covariate) for e in embeddings])
        for cohort, indices in select_cohort_indices(held_out, l2_normalize(vectors), None):
            scores = compute_score_matrix(vectors[indices], vectors[indices])
            key = "fairface" if held_out.dataset[indices[0]] == "fairface" else str(cohort)
            is_pair = held_out[indices].find_non_mated_pairs()
            non_mated_scores[key].append(scores[is_pair])
            margins[key].append(np.maximum.outer(*[face_margins[indices]] * 2)[is_pair])
        is_family = held_out.dataset == "families"
        for image_count in KIN_CLAIM_RATES:
            kin_offsets = np.array([compute_kin_adjustment(e, image_count) for e in embeddings])
            kin_scores[image_count] += compute_kin_scores(
                held_out[is_family], vectors[is_family], kin_offsets[is_family], image_count
            )

    scores_by_cohort = {key: np.concatenate(parts) for key, parts in non_mated_scores.items()}
    fairface_scores = scores_by_cohort.pop("fairface")
    calibration = fit_cohort_calibration(scores_by_cohort["lfw"], fairface_scores)
    threshold = calibration.compute_thresholds(DEFAULT_FALSE_MATCH_RATE, 1).verify
    print_table_row("Held-out cohort", "Pairs", "False matches in 10,000")
    for cohort, scores in scores_by_cohort.items():
        fmr = (scores >= threshold + np.concatenate(margins[cohort])).mean()
        print_table_row(cohort, f"{len(scores):,}", f"{1e4 * fmr:.1f}")
    kin_thresholds = [
        np.quantile(kin_scores[image_count], 1 - rate)
        for image_count, rate in KIN_CLAIM_RATES.items()
    ]
    return calibration, kin_thresholds


def fit_cohort_calibration(lfw_scores, fairface_scores):
    """Estimate the quantiles of non-mated pairs that share origin, gender and age group.

    FairFace gives them down to `MIN_FAIRFACE_FMR`. Beyond it, LFW's tail is stretched to meet
    FairFace's; LFW has reliable identities, but its pairs are mostly from different cohorts.
    """
    lfw_scores = lfw_scores[lfw_scores < DUPLICATE_IDENTITY_SCORE]
    lfw_quantiles = np.array(fit_calibration(lfw_scores, long_tail=True).z_quantiles)
    rates = np.array(CALIBRATION_FMRS)
    quantiles = apply_fisher_z(np.quantile(fairface_scores, 1 - rates))
    anchor_index = CALIBRATION_FMRS.index(MIN_FAIRFACE_FMR)
    lfw_excess = lfw_quantiles - lfw_quantiles[0]
    stretch = (quantiles[anchor_index] - quantiles[0]) / lfw_excess[anchor_index]
    quantiles[anchor_index:] = quantiles[0] + stretch * lfw_excess[anchor_index:]
    return Calibration(tuple(quantiles.tolist()))


def compute_kin_scores(samples, vectors, kin_offsets, image_count):
    """Score two images of each person against each relative's first `image_count` images.

    Each probe's kin offset is subtracted, so the scores compare directly with a kin threshold.
    """
    scores = []
    for family_indices in group_indices_by_label(samples.family):
        labels = np.unique(samples.person[family_indices], return_inverse=True)[1]
        people = [family_indices[indices] for indices in group_indices_by_label(labels)]
        for enrolled in people:
            templates = aggregate_templates(vectors[enrolled[:image_count]])
            probes = [index for other in people if other is not enrolled for index in other[:2]]
            if len(enrolled) >= image_count and len(templates) == 1 and probes:
                probe_scores = compute_score_matrix(vectors[probes], templates)[:, 0]
                scores += (probe_scores - kin_offsets[probes]).tolist()
    return scores
