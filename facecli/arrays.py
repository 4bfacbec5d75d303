"""Array type aliases, and array functions that several packages use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type ImageArray = NDArray[np.uint8]  # shape (height, width, 3), in RGB order
type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]


def l2_normalize(vectors: FloatArray) -> FloatArray:
    """Scale each vector of shape (..., n_dimensions) to unit L2 norm, as float32.

    A zero vector stays zero.
    """
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    unit_vectors: FloatArray = vectors / np.maximum(norms, 1e-12)
    return unit_vectors.astype(np.float32, copy=False)


def group_indices_by_label(labels: IntArray) -> list[IntArray]:
    """Return each distinct label's indices in `labels`, of shape (n,), ordered by label."""
    order = np.argsort(labels, kind="stable")
    group_starts = np.flatnonzero(np.diff(labels[order])) + 1
    return list(np.split(order, group_starts))
