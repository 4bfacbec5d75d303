"""Comparison scores between embeddings, and the templates that represent a person.

A scaled embedding is a unit vector multiplied by its distance scale, so one array holds both. Two
of them score `1 - (1 - cosine) * scale_1 * scale_2`, which is 1 for identical directions.
"""

from collections.abc import Sequence

import numpy as np

from facecli.arrays import FloatArray, IntArray, l2_normalize
from facecli.embedding.base import Embedding
from facecli.matching.duplicate_thresholds import MIN_NEAR_DUPLICATE_COSINE

# An embedding with a lower cosine to a person's mean starts another template. This and the penalty
# were chosen on Families in the Wild and FG-NET, with benchmarks/subgroups.py.
MIN_TEMPLATE_MEMBER_COSINE = 0.2
# The most that aggregation adds to a distance scale. A mean has less noise than one embedding, so
# it is nearer to non-mated faces too.
AGGREGATION_SCALE_PENALTY = 0.05
_BLOCK_ROW_COUNT = 1024  # bounds the memory of an all-pairs comparison


def scale_embeddings(embeddings: Sequence[Embedding]) -> FloatArray:
    """Multiply each unit vector by its `distance_scale`, for storage and search.

    Returns:
        A float32 array of shape (n_faces, n_dimensions); each row's L2 norm is its scale.
    """
    unit_vectors = np.array([embedding.unit_vector for embedding in embeddings], np.float32)
    scales = np.array([embedding.distance_scale for embedding in embeddings], np.float32)
    return l2_normalize(unit_vectors) * scales[:, None]


def get_distance_scales(embeddings: FloatArray) -> FloatArray:
    """Return the L2 norms along the last axis of scaled `embeddings`."""
    norms: FloatArray = np.sqrt(np.einsum("...i,...i", embeddings, embeddings))
    return norms


def compute_score_matrix(probes: FloatArray, templates: FloatArray) -> FloatArray:
    """Score scaled embeddings pairwise, into an array of shape (n_probes, n_templates)."""
    scores: FloatArray = 1 + build_queries(probes) @ build_keys(templates).T
    return scores


def compute_paired_scores(first: FloatArray, second: FloatArray) -> FloatArray:
    """Score each scaled embedding in `first` against the one in the same row of `second`."""
    scores: FloatArray = 1 + np.einsum("...i,...i", build_queries(first), build_keys(second))
    return scores


def compute_person_scores(
    probes: FloatArray, templates: FloatArray, template_offsets: IntArray
) -> FloatArray:
    """Score each probe against each person's best template.

    Args:
        probes: Shape (n_probes, n_dimensions).
        templates: Shape (n_templates, n_dimensions), ordered by person.
        template_offsets: Shape (n_people,), the row of each person's first template.

    Returns:
        An array of shape (n_probes, n_people).
    """
    scores = compute_score_matrix(probes, templates)
    if len(template_offsets) == len(templates):
        return scores
    return np.maximum.reduceat(scores, template_offsets, axis=1)


def build_keys(vectors: FloatArray, distance_scale: FloatArray | None = None) -> FloatArray:
    """Append each vector's distance scale, so that `query @ key` is the score minus 1.

    `distance_scale` defaults to the vectors' norms. Pass it for cluster means, which are shorter.
    """
    if distance_scale is None:
        distance_scale = get_distance_scales(vectors)
    return np.concatenate([vectors, distance_scale[..., None]], axis=-1)


def build_queries(vectors: FloatArray, distance_scale: FloatArray | None = None) -> FloatArray:
    """Append each vector's negated distance scale; see `build_keys`."""
    queries = build_keys(vectors, distance_scale)
    queries[..., -1] *= -1
    return queries


def aggregate_templates(embeddings: FloatArray) -> FloatArray:
    """Reduce one person's scaled embeddings to templates.

    The first template is the mean of the embeddings around the medoid, with near-duplicates sharing
    one weight. The remaining embeddings are aggregated likewise. A mean is more accurate than the
    best single image, and costs one comparison however many images there are.

    Returns:
        A float32 array of shape (n_templates, n_dimensions).
    """
    templates = []
    while len(embeddings) > 1:
        unit_vectors = l2_normalize(embeddings)
        weighted_vectors = unit_vectors / _count_near_duplicates(unit_vectors)[:, None]
        medoid = unit_vectors[(unit_vectors @ weighted_vectors.sum(axis=0)).argmax()]
        is_near_medoid = unit_vectors @ medoid >= MIN_TEMPLATE_MEMBER_COSINE
        center = l2_normalize(weighted_vectors[is_near_medoid].sum(axis=0))
        is_member = unit_vectors @ center >= MIN_TEMPLATE_MEMBER_COSINE
        if not is_member.any():  # zero vectors
            break
        distance_scale = get_distance_scales(embeddings[is_member]).mean()
        distance_scale *= compute_aggregation_scale(int(is_member.sum()))
        templates.append(l2_normalize(weighted_vectors[is_member].sum(axis=0)) * distance_scale)
        embeddings = embeddings[~is_member]
    return np.array([*templates, *embeddings], np.float32)


def compute_aggregation_scale(face_count: int) -> float:
    """Return the factor on the distance scale of a mean of `face_count` embeddings."""
    return 1 + AGGREGATION_SCALE_PENALTY * (1 - 1 / face_count)


def _count_near_duplicates(unit_vectors: FloatArray) -> FloatArray:
    """Count each vector's near-duplicates, including itself."""
    blocks = np.array_split(unit_vectors, 1 + len(unit_vectors) // _BLOCK_ROW_COUNT)
    counts = [(block @ unit_vectors.T >= MIN_NEAR_DUPLICATE_COSINE).sum(axis=1) for block in blocks]
    return np.concatenate(counts).clip(1).astype(np.float32)
