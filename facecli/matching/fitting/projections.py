"""Projections learned from labeled vectors: PCA, then Fisher LDA, triplet loss or logistic loss.

Each `fit_*_projection` takes `vectors` of shape (n_faces, n_dimensions) with unit L2 norm, and
integer `labels` of shape (n_faces,). It returns a float32 matrix of shape (n_dimensions,
n_dimensions); faces are compared by the cosine of `vectors @ matrix`. All fits are deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from sklearn.linear_model import LogisticRegression

from facecli.arrays import BoolArray, FloatArray, IntArray, group_indices_by_label, l2_normalize
from facecli.matching.trained_matcher import FaceSpace, Projection
from facecli.options import Metric, Mining, TrainOptions
lazy from facecli.matching.fitting.pca import fit_pca

# One person contributes at most this multiple of the median image count to a PCA.
MAX_MEDIAN_COUNT_RATIO = 3
# The cap is lowered to keep a PCA near this many faces, several times the embedding dimension.
TARGET_PCA_FACE_COUNT = 6000
MIN_PER_PERSON_CAP = 10  # images

# Added to the within-class covariance, as a fraction of its mean eigenvalue.
FISHER_SHRINKAGE = 0.2
# Lower bound on a direction's squared weight. A direction that separates none of the training
# people may still separate others, so none is dropped.
MIN_FISHER_WEIGHT = 0.6

TRIPLET_STEP_COUNT = 150
BATCH_PERSON_COUNT = 48
BATCH_IMAGES_PER_PERSON = 4
BATCH_RANDOM_IMAGE_COUNT = 64  # lets people with one image serve as negatives
LEARNING_RATE = 0.1  # initial value; it decays linearly to 0
MOMENTUM = 0.9
# Weight decay toward the identity matrix, so that a small dataset changes the encoder little.
IDENTITY_REGULARIZATION = 0.01

MAX_PAIR_COUNT = 10_000  # per class; bounds the time of a logistic regression
MIN_NON_MATED_PAIR_COUNT = 200
MAX_MATED_PAIRS_PER_IMAGE = 5
LOGISTIC_L2_PENALTY = 10
# A scaled-up feature needs a smaller coefficient, so the L2 penalty affects it less.
UNPENALIZED_FEATURE_SCALE = 10
MAX_LOGISTIC_WEIGHT_RATIO = 1000  # largest to smallest; keeps every weight positive
MIN_LOGIT_SLOPE = 0.1  # keeps the probability increasing in the score


@dataclass(frozen=True)
class LabeledFaces:
    """Embeddings with their identity labels.

    Attributes:
        embeddings: Scaled embeddings of shape (n_faces, n_dimensions).
        labels: One integer per person, shape (n_faces,).
        needs_pca: Whether the embeddings are pixels, which are projected onto eigenfaces.
        augmented_embeddings: Of misaligned copies, shape (n_faces, n_copies, n_dimensions).
    """

    embeddings: FloatArray
    labels: IntArray
    needs_pca: bool
    augmented_embeddings: FloatArray | None = None

    @property
    def person_count(self) -> int:
        return len(np.unique(self.labels))

    @property
    def multi_image_person_count(self) -> int:
        """The number of people with at least two images."""
        _, image_counts = np.unique(self.labels, return_counts=True)
        return int((image_counts > 1).sum())

    def select_rows(self, selection: BoolArray | IntArray) -> LabeledFaces:
        """Return the faces at a boolean mask or an index array."""
        augmented = self.augmented_embeddings
        return LabeledFaces(
            embeddings=self.embeddings[selection],
            labels=self.labels[selection],
            needs_pca=self.needs_pca,
            augmented_embeddings=None if augmented is None else augmented[selection],
        )

    def balance_classes(self) -> LabeledFaces:
        """Subsample people with many images, who would dominate the mean that PCA subtracts."""
        indices_by_person = group_indices_by_label(self.labels)
        median_image_count = int(np.median([len(indices) for indices in indices_by_person]))
        max_image_count = min(
            MAX_MEDIAN_COUNT_RATIO * median_image_count,
            TARGET_PCA_FACE_COUNT // len(indices_by_person),
        )
        max_image_count = max(MIN_PER_PERSON_CAP, max_image_count)
        retained = [
            indices[np.linspace(0, len(indices) - 1, min(max_image_count, len(indices)), dtype=int)]
            for indices in indices_by_person
        ]
        rows = np.sort(np.concatenate(retained))
        return self if len(rows) == len(self.labels) else self.select_rows(rows)


def fit_projections(
    faces: LabeledFaces, metrics: Sequence[Metric], options: TrainOptions
) -> list[Projection]:
    """Fit one projection for each of `metrics`. If `faces` need a PCA, they all share it."""
    if faces.needs_pca:
        faces = faces.balance_classes()
    samples, labels = l2_normalize(faces.embeddings), faces.labels
    if faces.augmented_embeddings is not None:
        samples = np.concatenate([samples, *faces.augmented_embeddings.swapaxes(0, 1)])
        labels = np.tile(labels, 1 + faces.augmented_embeddings.shape[1])
    face_space = None
    if faces.needs_pca:
        pca = fit_pca(samples)
        eigenfaces = pca.eigenvectors[: options.components or pca.suggested_count].T
        face_space = FaceSpace(pca.mean, np.ascontiguousarray(eigenfaces))
        samples = l2_normalize(face_space.project_embeddings(samples))
    return [
        Projection(face_space, metric, _fit_metric(metric, samples, labels, options))
        for metric in metrics
    ]


def _fit_metric(
    metric: Metric, samples: FloatArray, labels: IntArray, options: TrainOptions
) -> FloatArray | None:
    has_mated_pairs = len(np.unique(labels)) < len(labels)
    if metric == "none" or not has_mated_pairs:
        return None
    if metric == "fisher":
        return fit_fisher_projection(samples, labels)
    if metric == "triplet":
        return fit_triplet_projection(samples, labels, options.margin)
    return fit_logistic_projection(samples, labels)


class Triplets(NamedTuple):
    """Row indices, each of shape (n_triplets,)."""

    anchors: IntArray
    positives: IntArray
    negatives: IntArray


def fit_fisher_projection(vectors: FloatArray, labels: IntArray) -> FloatArray:
    """Whiten the within-class covariance, and weight directions by between-class variance."""
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    class_count, dimension_count = len(class_sizes), vectors.shape[1]
    class_means = np.zeros((class_count, dimension_count))
    np.add.at(class_means, class_indices, vectors / class_sizes[class_indices, None])

    residuals = vectors - class_means[class_indices]
    within_covariance = residuals.T @ residuals / max(1, len(vectors) - class_count)
    shrinkage = FISHER_SHRINKAGE * np.trace(within_covariance) / dimension_count + 1e-9
    within_covariance += shrinkage * np.eye(dimension_count)
    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance)).T

    between_covariance = np.atleast_2d(np.cov((class_means @ whitening).T, bias=True))
    eigenvalues, eigenvectors = np.linalg.eigh(between_covariance)
    eigenvalues = eigenvalues.clip(0)
    weights = np.sqrt(eigenvalues / (1 + eigenvalues) + MIN_FISHER_WEIGHT)
    projection = whitening @ eigenvectors * weights
    median_singular_value = np.median(np.linalg.svd(projection, compute_uv=False))
    return np.asarray(projection / median_singular_value, np.float32)


def fit_triplet_projection(
    vectors: FloatArray, labels: IntArray, margin: float, mining: Mining = "semi-hard"
) -> FloatArray:
    """Minimize the triplet loss by SGD with momentum, starting from the identity matrix.

    Args:
        vectors: Shape (n_faces, n_dimensions).
        labels: Shape (n_faces,).
        margin: The loss's margin, in squared distance between unit vectors (0 to 4).
        mining: How negatives are selected; see `mine_triplets`.
    """
    rng = np.random.default_rng(0)
    indices_by_person = _group_multi_image_people(labels)
    identity = np.eye(vectors.shape[1], dtype=np.float32)
    if not indices_by_person:
        return identity
    projection, velocity = identity.copy(), np.zeros_like(identity)
    for step in range(TRIPLET_STEP_COUNT):
        batch = _sample_batch(indices_by_person, len(labels), rng)
        unit_vectors, _ = _project_and_normalize(vectors[batch], projection)
        triplets = mine_triplets(unit_vectors, labels[batch], mining, rng)
        _, gradient = compute_loss_and_gradient(projection, vectors[batch], triplets, margin)
        weight_decay = IDENTITY_REGULARIZATION * (projection - identity)
        velocity = MOMENTUM * velocity + gradient + weight_decay
        projection -= LEARNING_RATE * (1 - step / TRIPLET_STEP_COUNT) * velocity
    return projection


def mine_triplets(
    unit_vectors: FloatArray, labels: IntArray, mining: Mining, rng: np.random.Generator
) -> Triplets:
    """Select one negative for each ordered mated pair.

    Args:
        unit_vectors: Shape (n_faces, n_dimensions).
        labels: Shape (n_faces,).
        mining: "hard" selects the negative nearest to the anchor. "semi-hard" selects the nearest
            that is farther than the positive, which is more robust to wrong labels. "random"
            selects any.
        rng: Used only for "random".
    """
    is_mated = labels[:, None] == labels
    anchors, positives = np.nonzero(is_mated & ~np.eye(len(labels), dtype=bool))
    squared_distances = 2 - 2 * unit_vectors @ unit_vectors.T
    costs: FloatArray = squared_distances[anchors]
    if mining == "random":
        costs = rng.random(costs.shape, np.float32)
    elif mining == "semi-hard":
        # Squared distances are at most 4, so negatives nearer than the positive rank last.
        is_farther = costs > squared_distances[anchors, positives, None]
        costs = np.where(is_farther, costs, 8 - costs)
    negatives = np.where(is_mated[anchors], np.inf, costs).argmin(axis=1)
    return Triplets(anchors, positives, negatives)


def compute_loss_and_gradient(
    projection: FloatArray, vectors: FloatArray, triplets: Triplets, margin: float
) -> tuple[float, FloatArray]:
    """Return the triplet loss and its gradient with respect to `projection`.

    The loss is the mean of max(|f(A) - f(P)|² - |f(A) - f(N)|² + margin, 0), where f(x) is
    `x @ projection` with unit L2 norm. The gradient has the shape of `projection`.
    """
    unit_vectors, norms = _project_and_normalize(vectors, projection)
    anchors, positives, negatives = triplets
    cosines = unit_vectors @ unit_vectors.T
    losses = 2 * (cosines[anchors, negatives] - cosines[anchors, positives]) + margin

    triplet_weights = (2 * (losses > 0) / len(losses)).astype(unit_vectors.dtype)
    cosine_gradient = np.zeros_like(cosines)
    np.add.at(cosine_gradient, (anchors, negatives), triplet_weights)
    np.add.at(cosine_gradient, (anchors, positives), -triplet_weights)
    unit_gradient = (cosine_gradient + cosine_gradient.T) @ unit_vectors
    # The normalization removes the gradient's radial component.
    radial_gradient = (unit_gradient * unit_vectors).sum(axis=1, keepdims=True) * unit_vectors
    gradient = vectors.T @ ((unit_gradient - radial_gradient) / norms)
    return float(losses.clip(0).mean()), gradient


def fit_logistic_projection(vectors: FloatArray, labels: IntArray) -> FloatArray:
    """Classify pairs by their squared element-wise differences, and return a diagonal matrix.

    The diagonal holds the square roots of the weights. The weighted sum is then a Euclidean
    distance between projected vectors, which the gallery search supports.
    """
    first_indices, second_indices = _sample_pairs(labels)
    squared_differences = (vectors[first_indices] - vectors[second_indices]) ** 2
    feature_scales = (squared_differences.mean(axis=0) + 1e-9) * vectors.shape[1] ** 0.5
    # The last feature carries a weight that all dimensions share.
    shared_feature = squared_differences.sum(axis=1) * UNPENALIZED_FEATURE_SCALE
    features = np.column_stack([squared_differences / feature_scales, shared_feature])
    is_mated = labels[first_indices] == labels[second_indices]
    model = LogisticRegression(alpha=LOGISTIC_L2_PENALTY, max_iter=300).fit(features, is_mated)

    shared_weight = -model.coef_[0, -1] * UNPENALIZED_FEATURE_SCALE
    weights = shared_weight - model.coef_[0, :-1] / feature_scales
    weights = weights.clip(max(weights.max(), 1e-9) / MAX_LOGISTIC_WEIGHT_RATIO)
    return np.diag(np.sqrt(weights / weights.max())).astype(np.float32)


def fit_score_logit(mated_scores: FloatArray, non_mated_scores: FloatArray) -> tuple[float, float]:
    """Return the slope and intercept that map a score to the log odds of a mated pair.

    The two classes have equal priors (Platt scaling with balanced class weights).
    """
    non_mated_scores = non_mated_scores[:: 1 + len(non_mated_scores) // MAX_PAIR_COUNT]
    scores = np.concatenate([mated_scores, non_mated_scores])
    is_mated = np.arange(len(scores)) < len(mated_scores)
    model = LogisticRegression(alpha=LOGISTIC_L2_PENALTY, class_weight="balanced")
    model.fit(UNPENALIZED_FEATURE_SCALE * scores[:, None], is_mated)
    slope = UNPENALIZED_FEATURE_SCALE * float(model.coef_[0, 0])
    return max(MIN_LOGIT_SLOPE, slope), float(model.intercept_[0])


def _group_multi_image_people(labels: IntArray) -> list[IntArray]:
    return [indices for indices in group_indices_by_label(labels) if len(indices) > 1]


def _sample_batch(
    indices_by_person: list[IntArray], face_count: int, rng: np.random.Generator
) -> IntArray:
    """Return the sorted row indices of one SGD batch."""
    people = rng.permutation(len(indices_by_person))[:BATCH_PERSON_COUNT]
    mated_indices = [
        rng.permutation(indices_by_person[person])[:BATCH_IMAGES_PER_PERSON] for person in people
    ]
    random_indices = rng.integers(face_count, size=BATCH_RANDOM_IMAGE_COUNT)
    return np.unique(np.concatenate([*mated_indices, random_indices]))


def _sample_pairs(labels: IntArray) -> IntArray:
    """Return row indices of shape (2, n_pairs): mated pairs, then about as many random pairs."""
    rng = np.random.default_rng(0)
    mated_pair_blocks = [
        np.stack([indices, np.roll(indices, shift)])
        for indices in _group_multi_image_people(labels)
        for shift in range(1, min(len(indices), 1 + MAX_MATED_PAIRS_PER_IMAGE))
    ]
    mated_pairs = rng.permutation(np.concatenate(mated_pair_blocks, axis=1), axis=1)
    mated_pairs = mated_pairs[:, :MAX_PAIR_COUNT]
    random_pair_count = max(MIN_NON_MATED_PAIR_COUNT, mated_pairs.shape[1])
    random_pairs = rng.integers(len(labels), size=(2, random_pair_count))
    return np.concatenate([mated_pairs, random_pairs], axis=1)


def _project_and_normalize(
    vectors: FloatArray, projection: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the projected unit vectors, and their norms before normalization as a column."""
    projected = vectors @ projection
    norms = np.linalg.norm(projected, axis=1, keepdims=True)
    return projected / norms, norms
