"""Fit SFace's score normalization: k-means, then a quantile regression on non-mated pairs."""

from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from facecli.arrays import l2_normalize
from facecli.embedding.score_normalization import (
    COVARIATE_CLASSES,
    QualityFeatures,
    ScoreNormalizer,
)

CENTROID_COUNT = 128
MIN_FACES_PER_CENTROID = 30  # so that no centroid describes one person
# The FMR at which the regression makes cohorts equal. Rarer pairs are too few to learn from.
EQUALIZED_FMR = 2e-3
HARD_PAIR_FRACTION = 0.04  # of a cohort's pairs; the rest cannot reach the quantile
MAX_FACES_PER_COHORT = 1200
# FairFace has no identities and repeats people. Of two faces above this cosine, one is dropped.
SAME_PERSON_COSINE = 0.55
SAME_IMAGE_COSINE = 0.8  # above it, two families hold one photo
AGE_BANDS = ("adult", "teen", "child", "young-child")
LOSS_SMOOTHING = 0.012  # width of the softplus that replaces the pinball loss's hinge
CENTROID_RIDGE, FEATURE_RIDGE = 0.3, 0.01
# Lower bounds, for kinds of blur and noise that the synthetic degradations do not cover.
MIN_QUALITY_WEIGHTS = {"low_norm": 0.15, "log_quality_scale": 0.3, "blur": 0.1, "noise": 0.4}
# The training classes of the covariate classifier, by the suffix of a cohort's name.
COVARIATE_BY_COHORT_SUFFIX = {
    "child": "young",
    "add_dark_glasses": "covered",
    "add_glasses_and_mask": "covered",
    "add_grainy_blur": "blurred",
    "add_gray_grainy_blur": "blurred",
    "reduce_resolution": "small",
    "add_harsh_light": "light",
    "lfw": None,
    "male": None,
    "adult": None,
}


@dataclass(frozen=True)
class FaceSamples:
    """Parallel arrays with one item for each face."""

    dataset: np.ndarray  # lfw, families, ages, fairface or degraded
    cohort: np.ndarray  # the faces whose pairs must have the target FMR among themselves
    style: np.ndarray  # of a degradation; faces are paired within one, as under one camera
    family: np.ndarray  # only faces of different families are known to be non-mated
    person: np.ndarray
    unit_vector: np.ndarray  # with flip TTA
    quality_features: np.ndarray

    def __getitem__(self, selection):
        return FaceSamples(*(getattr(self, field.name)[selection] for field in fields(self)))

    def __len__(self):
        return len(self.dataset)

    def find_non_mated_pairs(self):
        """Return a boolean matrix that marks each non-mated pair of one style once."""
        return (self.family[:, None] < self.family) & (self.style[:, None] == self.style)


def split_families_by_age(samples):
    """Give the faces of Families in the Wild, which has no ages, a cohort for each age band.

    Their age rank is estimated along the direction from FG-NET's adults to its children.
    """
    children, adults = (
        samples.unit_vector[samples.cohort == cohort].mean(axis=0)
        for cohort in ("ages-child", "ages-adult")
    )
    is_family = samples.dataset == "families"
    youth = samples.unit_vector[is_family] @ (children - adults)
    bands = np.searchsorted(np.quantile(youth, [0.75, 0.87, 0.95]), youth)
    cohorts = samples.cohort.astype(object)
    cohorts[is_family] = np.char.add("families-", np.take(AGE_BANDS, bands))
    return replace(samples, cohort=cohorts.astype(str))


def fit_normalizer(samples):
    """Return the `ScoreNormalizer` for `samples`. The median LFW face gets a scale of 1."""
    normalizer = ScoreNormalizer(fit_centroids(samples), np.zeros(0), np.zeros(0))
    residuals, regressors = normalizer.subtract_local_mean(
        samples.unit_vector, samples.quality_features
    )
    weights = fit_scale_weights(samples, residuals, regressors)
    centroid_count = len(normalizer.centroids)
    weights[:centroid_count] -= np.median(regressors[samples.dataset == "lfw"] @ weights)
    covariate_weights = fit_covariate_weights(samples, regressors, centroid_count)
    return replace(normalizer, scale_weights=weights, covariate_weights=covariate_weights)


def compute_scaled_embeddings(normalizer, samples):
    residuals, regressors = normalizer.subtract_local_mean(
        samples.unit_vector, samples.quality_features
    )
    return (residuals * normalizer.compute_distance_scales(regressors)[:, None]).astype(np.float32)


def fit_centroids(samples):
    """Cluster at most two faces of each person and cohort, and drop the small clusters."""
    keys = np.char.add(samples.person, samples.cohort)
    first_indices = np.unique(keys, return_index=True)[1]
    last_indices = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    vectors = samples.unit_vector[np.union1d(first_indices, last_indices)]
    centroids = KMeans(CENTROID_COUNT, random_state=0, max_iter=10).fit(vectors).cluster_centers_
    for _ in range(10):  # by cosine, as the normalizer assigns faces
        labels = (vectors @ l2_normalize(centroids).T).argmax(axis=1)
        is_large = np.bincount(labels) >= MIN_FACES_PER_CENTROID
        centroids = np.stack([vectors[labels == k].mean(axis=0) for k in np.flatnonzero(is_large)])
    return centroids.astype(np.float16).astype(np.float32)  # the precision that is shipped


def select_cohort_indices(samples, residuals, max_count=MAX_FACES_PER_COHORT):
    """Yield a sample of each cohort's indices, without FairFace's repeated people."""
    for cohort in np.unique(samples.cohort):
        indices = _sample_indices(samples.cohort == cohort, max_count)
        if samples.dataset[indices[0]] == "fairface":
            cosines = np.tril(residuals[indices] @ residuals[indices].T, -1)
            indices = indices[cosines.max(axis=1) < SAME_PERSON_COSINE]
        yield cohort, indices


def fit_scale_weights(samples, residuals, regressors):
    """Minimize the pinball loss of every cohort's non-mated scores at `EQUALIZED_FMR`.

    log(1 - score) is log(1 - cosine) plus both faces' log scales, so the problem is convex.
    """
    first_indices, second_indices, log_similarities, pair_weights = [], [], [], []
    linear_cost = np.zeros(regressors.shape[1])
    for _, indices in select_cohort_indices(samples, residuals):
        first, second = np.nonzero(samples[indices].find_non_mated_pairs())
        cosines = (residuals[indices] @ residuals[indices].T)[first, second]
        is_hard = (cosines > np.quantile(cosines, 1 - HARD_PAIR_FRACTION)) & (
            cosines < SAME_IMAGE_COSINE
        )
        first_indices.append(indices[first[is_hard]])
        second_indices.append(indices[second[is_hard]])
        log_similarities.append(-np.log(1 - cosines[is_hard]))
        pair_weights.append(np.full(is_hard.sum(), 1 / len(cosines) / EQUALIZED_FMR))
        linear_cost += 2 * regressors[indices].mean(axis=0)
    first, second, log_similarity, pair_weight = map(
        np.concatenate, (first_indices, second_indices, log_similarities, pair_weights)
    )
    min_feature_weights = [0] + [
        MIN_QUALITY_WEIGHTS.get(name, 0) for name in QualityFeatures._fields
    ]
    centroid_count = regressors.shape[1] - len(min_feature_weights)
    ridge = np.repeat([CENTROID_RIDGE, FEATURE_RIDGE], [centroid_count, len(min_feature_weights)])
    regressors = regressors.astype(float)

    def compute_loss_and_gradient(weights):
        log_scales = regressors @ weights
        excess = (log_similarity - log_scales[first] - log_scales[second]) / LOSS_SMOOTHING
        slopes = pair_weight * expit(excess)
        face_slopes = sum(np.bincount(side, slopes, len(regressors)) for side in (first, second))
        deviations = weights.copy()
        deviations[:centroid_count] -= weights[:centroid_count].mean()
        loss = LOSS_SMOOTHING * pair_weight @ np.logaddexp(0, excess) + linear_cost @ weights
        gradient = linear_cost - face_slopes @ regressors + 2 * ridge * deviations
        return loss + ridge @ deviations**2, gradient

    # A quality feature can only raise the scale.
    bounds = [(None, None)] * centroid_count + [(low, None) for low in min_feature_weights]
    initial_weights = np.r_[np.full(centroid_count, 0.15), min_feature_weights]
    return minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds).x


def fit_covariate_weights(samples, regressors, centroid_count):
    """Fit the classifier that names the cause of a high distance scale."""
    indices = {
        suffix: _sample_indices(np.char.endswith(samples.cohort, suffix))
        for suffix in COVARIATE_BY_COHORT_SUFFIX
    }
    labels = np.repeat(
        [COVARIATE_CLASSES.index(covariate) for covariate in COVARIATE_BY_COHORT_SUFFIX.values()],
        [len(cohort_indices) for cohort_indices in indices.values()],
    )
    classifier = LogisticRegression(alpha=0.01, max_iter=2000, class_weight="balanced")
    classifier.fit(regressors[np.concatenate(list(indices.values()))], labels)
    weights = classifier.coef_.copy()
    weights[:, :centroid_count] += classifier.intercept_[:, None]
    return weights


def _sample_indices(is_selected, max_count=MAX_FACES_PER_COHORT):
    return np.random.default_rng(0).permutation(np.flatnonzero(is_selected))[:max_count]
