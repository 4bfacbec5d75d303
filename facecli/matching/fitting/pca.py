"""Principal component analysis of face images (Turk and Pentland's eigenfaces)."""

from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import PCA

from facecli.arrays import FloatArray

RETAINED_VARIANCE_FRACTION = 0.95
MAX_COMPONENT_COUNT = 250  # bounds the template size when the eigenvalues decay slowly


@dataclass(frozen=True)
class PrincipalComponents:
    """A fitted PCA, with components in order of decreasing variance.

    Attributes:
        mean: Shape (n_features,).
        eigenvectors: Shape (n_components, n_features).
        explained_variance_ratio: Each component's fraction of the variance, (n_components,).
    """

    mean: FloatArray
    eigenvectors: FloatArray
    explained_variance_ratio: FloatArray

    @property
    def suggested_count(self) -> int:
        """The fewest components that explain `RETAINED_VARIANCE_FRACTION` of the variance."""
        cumulative_ratio = np.cumsum(self.explained_variance_ratio)
        component_count = int(np.searchsorted(cumulative_ratio, RETAINED_VARIANCE_FRACTION)) + 1
        return min(component_count, MAX_COMPONENT_COUNT, len(cumulative_ratio))


def fit_pca(samples: FloatArray) -> PrincipalComponents:
    """Fit a PCA to `samples` of shape (n_samples, n_features), up to their maximum rank."""
    sample_count, feature_count = samples.shape
    solver = "covariance_eigh" if 2 * sample_count > feature_count else "full"
    pca = PCA(svd_solver=solver).fit(samples)
    rank = max(1, min(sample_count - 1, feature_count))
    return PrincipalComponents(
        mean=pca.mean_,
        eigenvectors=pca.components_[:rank],
        explained_variance_ratio=pca.explained_variance_ratio_[:rank],
    )
