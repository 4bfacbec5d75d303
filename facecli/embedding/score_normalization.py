"""Score normalization: equal false match rates for every kind of face.

A network puts each embedding near those of similar people in similar conditions, so two infants or
two blurred faces have a high cosine whoever they are. Two steps correct this, and both use only the
network's output and the crop:

1. Local mean subtraction. The embedding is softly assigned to k-means centroids of many faces. The
   weighted centroid is subtracted and the residual is L2-normalized, which leaves what tells this
   face from its neighbors.
2. A distance scale. A quantile regression on non-mated pairs predicts, from the assignment and from
   quality features, how heavy the upper tail of this face's non-mated scores still is. Two faces
   score `1 - (1 - cosine) * scale_1 * scale_2`, so one threshold gives all of them the same rate.

The centroids have no labels: nothing here estimates a person's origin or gender.
`benchmarks/calibrate.py normalization` fits the parameters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np

from facecli.arrays import FloatArray, ImageArray, l2_normalize
from facecli.embedding.base import Covariate, Embedding
from facecli.embedding.quality import measure_conditions

COVARIATE_CLASSES: tuple[Covariate | None, ...] = (None, *get_args(Covariate))
# Of the soft assignment, in cosine units. Held-out error rates are flat from 0.05 to 0.1.
SOFTMAX_TEMPERATURE = 0.06
# Bounds the credit for faces unlike any in the training data.
MIN_DISTANCE_SCALE = 0.97
# Below this distance scale, a covariate does not affect decisions enough to be reported.
MIN_COVARIATE_DISTANCE_SCALE = 1.03
# Relatives' scores rise with the norm of the probe's features, by about this slope in Families in
# the Wild, and fall under occlusion and blur. The kin offset follows both, up to the bound.
KIN_OFFSET_SLOPE, DEGRADED_KIN_OFFSET, MAX_KIN_OFFSET = 0.25, -0.04, 0.08

# Each quality feature is a hinge that stays 0 for clear faces, up to one of these knots.
LOW_NORM_KNOT, HIGH_NORM_KNOT = 10, 11  # L2 norm of the network's output
SHADOW_KNOT, NOISE_KNOT, BLUR_KNOT = 0.5, -0.3, 0.55  # see `CaptureConditions`
MAX_SHADOW_EXCESS = 1.3


class QualityFeatures(NamedTuple):
    """Non-negative inputs of the regression, each scaled to a range of about 0 to 0.3."""

    low_norm: float  # the network saw little of a face
    high_norm: float  # the output has little noise, so it is nearer to similar people too
    log_quality_scale: float
    eye_shadow: float
    side_shadow: float
    blur: float
    noise: float

    @classmethod
    def from_crop(
        cls, feature_vectors: Sequence[FloatArray], crop: ImageArray, quality_scale: float
    ) -> QualityFeatures:
        """Measure a face; the arguments are those of `Encoder.build_embedding`."""
        norm = sum(math.sqrt(vector @ vector) for vector in feature_vectors) / len(feature_vectors)
        conditions = measure_conditions(crop)
        return cls(
            low_norm=max(0.0, LOW_NORM_KNOT - norm) / 10,
            high_norm=max(0.0, norm - HIGH_NORM_KNOT) / 10,
            log_quality_scale=math.log(quality_scale),
            eye_shadow=min(max(0.0, conditions.eye_shadow - SHADOW_KNOT), MAX_SHADOW_EXCESS) / 5,
            side_shadow=min(max(0.0, conditions.side_shadow - SHADOW_KNOT), MAX_SHADOW_EXCESS) / 5,
            blur=max(0.0, conditions.blur - BLUR_KNOT) / 2,
            noise=max(0.0, conditions.noise - NOISE_KNOT) / 2,
        )


@dataclass(frozen=True)
class ScoreNormalizer:
    """The fitted parameters of the normalization.

    Attributes:
        centroids: Shape (n_centroids, n_dimensions). Each is the mean of its cluster's unit
            vectors, so it is shorter than 1.
        scale_weights: Shape (n_regressors,). Maps the regressors to the log of the distance scale.
        covariate_weights: Shape (len(COVARIATE_CLASSES), n_regressors). Maps them to class logits.
    """

    centroids: FloatArray
    scale_weights: FloatArray
    covariate_weights: FloatArray

    @cached_property
    def _assignment_matrix(self) -> FloatArray:
        return l2_normalize(self.centroids).T / np.float32(SOFTMAX_TEMPERATURE)

    def subtract_local_mean(
        self, unit_vectors: FloatArray, quality_features: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Apply the first step to one face, or to a batch along leading axes.

        Args:
            unit_vectors: Shape (..., n_dimensions), the network's L2-normalized output.
            quality_features: Shape (..., len(QualityFeatures._fields)).

        Returns:
            The L2-normalized residuals, and the regressors of shape (..., n_regressors): the soft
            assignment, the length lost in the subtraction, and `quality_features`. The assignment
            sums to 1, so the linear models need no intercept.
        """
        assignment = np.exp(unit_vectors @ self._assignment_matrix)
        assignment /= assignment.sum(axis=-1, keepdims=True)
        residuals = unit_vectors - assignment @ self.centroids
        norms = np.linalg.norm(residuals, axis=-1, keepdims=True)
        return residuals / norms, np.concatenate([assignment, 1 - norms, quality_features], axis=-1)

    def compute_distance_scales(self, regressors: FloatArray) -> FloatArray:
        scales: FloatArray = np.maximum(np.exp(regressors @ self.scale_weights), MIN_DISTANCE_SCALE)
        return scales

    def build_embedding(self, unit_vector: FloatArray, features: QualityFeatures) -> Embedding:
        """Normalize one face, given the network's L2-normalized output."""
        residual, regressors = self.subtract_local_mean(unit_vector, np.array(features, np.float32))
        distance_scale = float(self.compute_distance_scales(regressors))
        covariate = None
        if distance_scale >= MIN_COVARIATE_DISTANCE_SCALE:
            covariate = COVARIATE_CLASSES[(self.covariate_weights @ regressors).argmax()]
        kin_offset = KIN_OFFSET_SLOPE * (features.high_norm - features.low_norm)
        if covariate not in (None, "young"):
            kin_offset += DEGRADED_KIN_OFFSET
        kin_offset = min(max(kin_offset, -MAX_KIN_OFFSET), MAX_KIN_OFFSET)
        return Embedding(residual.astype(np.float16), distance_scale, kin_offset, covariate)
