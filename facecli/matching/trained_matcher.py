"""The fitted parameters of one gallery. Applying them needs NumPy only, not scikit-learn."""

import math
from dataclasses import dataclass

import numpy as np

from facecli.arrays import BoolArray, FloatArray, l2_normalize
from facecli.matching.scores import aggregate_templates, get_distance_scales
from facecli.matching.thresholds import Calibration
from facecli.options import Metric


@dataclass(frozen=True)
class FaceSpace:
    """The subspace that the eigenfaces span (Turk and Pentland).

    Attributes:
        mean: Shape (n_features,), the mean face.
        eigenfaces: Shape (n_features, n_components), with orthonormal columns.
        max_distance: The squared distance from the subspace above which a crop is not a face.
    """

    mean: FloatArray
    eigenfaces: FloatArray
    max_distance: float = math.inf

    def project_embeddings(self, embeddings: FloatArray) -> FloatArray:
        return (l2_normalize(embeddings) - self.mean) @ self.eigenfaces

    def compute_residuals(self, embeddings: FloatArray) -> FloatArray:
        return (
            l2_normalize(embeddings)
            - self.mean
            - self.project_embeddings(embeddings) @ self.eigenfaces.T
        )

    def compute_distances(self, embeddings: FloatArray) -> FloatArray:
        """Return each embedding's squared distance from the subspace."""
        squares: FloatArray = (self.compute_residuals(embeddings) ** 2).sum(axis=-1)
        return squares


@dataclass(frozen=True)
class Projection:
    """Maps scaled embeddings to the space in which they are compared. The default is the identity.

    Attributes:
        face_space: The PCA, for a pixel-based encoder.
        metric: The method that learned `matrix`.
        matrix: The linear map that is applied after any PCA.
        logit: The slope and offset from a score to the log odds of a match, for the logistic
            metric, whose display score is a probability.
    """

    face_space: FaceSpace | None = None
    metric: Metric = "none"
    matrix: FloatArray | None = None
    logit: tuple[float, float] | None = None

    @property
    def aggregates_templates(self) -> bool:
        """True for a network. Eigenfaces is more accurate with a template for each image."""
        return self.face_space is None

    def project_embeddings(self, embeddings: FloatArray) -> FloatArray:
        """Project along the last axis, keeping each embedding's distance scale as its norm."""
        if self.face_space is None and self.matrix is None:
            return embeddings
        vectors = self.face_space.project_embeddings(embeddings) if self.face_space else embeddings
        if self.matrix is not None:
            vectors = vectors @ self.matrix
        if self.face_space and self.metric == "fisher":
            # With few people enrolled, a non-mated face differs mostly outside the subspace.
            vectors = np.concatenate(
                [vectors, self.face_space.compute_residuals(embeddings)], axis=-1
            )
        return l2_normalize(vectors) * get_distance_scales(embeddings)[..., None]

    def project_individually(self, embeddings: FloatArray) -> FloatArray:
        """Project row by row, so that rounding does not depend on the batch's size."""
        if self.face_space is None and self.matrix is None:
            return embeddings
        return np.stack([self.project_embeddings(embedding) for embedding in embeddings])

    def build_templates(self, embeddings: FloatArray) -> FloatArray:
        vectors = self.project_embeddings(embeddings)
        return aggregate_templates(vectors) if self.aggregates_templates else vectors

    def is_in_face_space(self, embeddings: FloatArray) -> BoolArray:
        if self.face_space is None:
            return np.ones(embeddings.shape[:-1], bool)
        return self.face_space.compute_distances(embeddings) <= self.face_space.max_distance

    def to_display_scale(self, scores: FloatArray) -> FloatArray:
        if self.logit is None:
            return scores
        probabilities: FloatArray = (1 + np.tanh((self.logit[0] * scores + self.logit[1]) / 2)) / 2
        return probabilities

    def to_display_score(self, score: float, *, is_threshold: bool = False) -> float:
        """Convert to the printed value. Scores round down and thresholds up, so none crosses."""
        steps = 1e4 if self.logit is None else 1e8  # probabilities need more digits near 1
        value = steps * (float(self.to_display_scale(np.array(score))) if self.logit else score)
        # Adding 0.01 step keeps a perfect score at 1 despite floating-point error.
        return (math.ceil(value + 0.01) if is_threshold else math.floor(value + 0.01)) / steps


@dataclass(frozen=True)
class ErrorRates:
    """The FNMR (`missed`) and FMR of `verify` on held-out faces, or None without trials."""

    missed: float | None
    genuine_trials: int
    impostors_accepted: float | None
    impostor_trials: int


@dataclass(frozen=True)
class TrainedMatcher:
    projection: Projection
    calibration: Calibration
    # None for the bundled calibration, until `train` measures the rates
    error_rates: ErrorRates | None = None
    uses_external_dataset: bool = False  # fitted partly to people who are not enrolled
