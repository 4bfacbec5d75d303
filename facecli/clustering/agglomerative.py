"""Agglomerative clustering of faces, with cannot-link constraints.

Each pass finds every cluster's nearest neighbors and merges pairs greedily, best score first, until
no pair reaches the threshold. The linkage lies between average and centroid linkage. Two faces in
one image are normally two people, so they are merged only at the higher `RepeatThresholds`.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from facecli.arrays import FloatArray, IntArray, group_indices_by_label, l2_normalize
from facecli.matching.scores import (
    compute_aggregation_scale,
    compute_score_matrix,
    get_distance_scales,
)
from facecli.matching.search import find_nearest_pairs
from facecli.matching.thresholds import Calibration

# The next four were chosen on LFW and on albums of Families in the Wild, with
# benchmarks/subgroups.py --only grouping.
FALSE_MERGES_PER_FACE = 0.15  # the expected count of non-mated faces above the threshold
MAX_CLUSTERING_FMR = 2.5e-5
KIN_THRESHOLD_SHIFT = -0.04  # this linkage scores lower than a normalized template does
CENTROID_NORMALIZATION = 0.2  # 0 is average linkage, and 1 compares normalized centroids

SIMILAR_PAIR_MARGIN = 0.08  # clusters this far below the threshold are reported as similar
REQUEUE_TOLERANCE = 0.005  # a pair whose score fell by more returns to the queue

# One person can be in an image repeatedly. Each FMR sets the mean pairwise score that shows it, and
# was chosen on the pairs and triples of kin that share a photo in Families in the Wild.
STRIP_FMR, MIN_STRIP_FACE_COUNT = 1e-4, 3  # for the faces of a photo strip or a collage
MIRROR_FMR = 1e-6  # for two clusters that share an image, as a mirror causes
MAX_SHARED_KEY_FRACTION = 0.4  # of both clusters' images; twins are together more often


@dataclass(frozen=True)
class RepeatThresholds:
    """The mean pairwise scores from which faces that share a cannot-link key are one person."""

    strip: float
    mirror: float

    @classmethod
    def from_calibration(cls, calibration: Calibration, threshold: float) -> RepeatThresholds:
        """Neither is below `threshold`, the clustering threshold."""
        return cls(
            strip=max(threshold, calibration.interpolate_threshold(STRIP_FMR)),
            mirror=max(threshold, calibration.interpolate_threshold(MIRROR_FMR)),
        )


@dataclass(frozen=True)
class Clusters:
    """The result of clustering.

    Attributes:
        members: Each cluster's face indices, largest cluster first.
        similar_pairs: Indices into `members` of clusters that may be one person, best score first.
    """

    members: list[IntArray]
    similar_pairs: list[tuple[int, int]]


def compute_clustering_threshold(
    face_count: int, calibration: Calibration, kin_threshold: float | None
) -> float:
    """Return a threshold that separates `face_count` unrelated faces, and also close relatives."""
    fmr = min(MAX_CLUSTERING_FMR, FALSE_MERGES_PER_FACE / max(1, face_count))
    threshold = calibration.interpolate_threshold(fmr)
    if kin_threshold is None:
        return threshold
    return max(threshold, kin_threshold + KIN_THRESHOLD_SHIFT)


def cluster_embeddings(
    vectors: FloatArray,
    cannot_link_keys: Sequence[set[Hashable]],
    threshold: float,
    job_count: int,
    *,
    repeat_thresholds: RepeatThresholds | None = None,
) -> Clusters:
    """Cluster scaled embeddings.

    Args:
        vectors: Shape (n_faces, n_dimensions).
        cannot_link_keys: For each face, keys such as its image. Faces that share a key are merged
            only if they reach one of `repeat_thresholds`.
        threshold: The lowest score between two clusters that are merged.
        job_count: The number of threads.
        repeat_thresholds: None makes every cannot-link constraint absolute.
    """
    union_find = _UnionFind(vectors, cannot_link_keys)
    if repeat_thresholds:
        for strip in _find_strips(vectors, cannot_link_keys, repeat_thresholds.strip):
            union_find.merge_strip(strip)

    similar_roots: list[tuple[int, int]] = []
    roots = np.unique(union_find.find_roots(np.arange(len(vectors))))
    while len(roots) > 1:
        first, second, scores = find_nearest_pairs(
            *union_find.get_centroids(roots), threshold - SIMILAR_PAIR_MARGIN, job_count
        )
        first, second = roots[first], roots[second]
        is_candidate = scores >= threshold
        candidates = first[is_candidate], second[is_candidate]
        has_merged = union_find.merge_pairs(*candidates, scores[is_candidate], threshold)
        # Constraints are waived last, when the clusters show how often two faces occur together.
        if not has_merged and repeat_thresholds:
            has_merged = union_find.merge_repeats(*candidates, repeat_thresholds.mirror)
        if not has_merged:
            order = np.argsort(-scores, kind="stable")
            similar_roots = list(zip(first[order].tolist(), second[order].tolist()))
            break
        # Only clusters that had a neighbor go on, so all passes but the first are quick.
        roots = np.unique(union_find.find_roots(np.union1d(first, second)))

    labels = union_find.find_roots(np.arange(len(vectors)))
    members = group_indices_by_label(labels) if len(labels) else []
    members.sort(key=lambda indices: (-len(indices), indices[0]))
    cluster_indices = {int(labels[indices[0]]): index for index, indices in enumerate(members)}
    similar_pairs = [
        (cluster_indices[first_root], cluster_indices[second_root])
        for first_root, second_root in similar_roots
        if union_find.can_merge(first_root, second_root)
    ]
    return Clusters(members, similar_pairs)


def _find_strips(
    vectors: FloatArray, cannot_link_keys: Sequence[set[Hashable]], threshold: float
) -> Iterator[list[int]]:
    """Yield the indices of faces that share a key, yet reach `threshold` in average linkage."""
    indices_by_key = defaultdict(list)
    for face_index, keys in enumerate(cannot_link_keys):
        for key in keys:
            indices_by_key[key].append(face_index)
    for indices in sorted(set(map(tuple, indices_by_key.values()))):
        if len(indices) < MIN_STRIP_FACE_COUNT:
            continue
        score_matrix = compute_score_matrix(vectors[list(indices)], vectors[list(indices)])
        np.fill_diagonal(score_matrix, -np.inf)
        while score_matrix.max() >= threshold:
            strip = list(divmod(int(score_matrix.argmax()), len(indices)))
            while (mean_scores := score_matrix[strip].mean(axis=0)).max() >= threshold:
                strip.append(int(mean_scores.argmax()))
            if len(strip) >= MIN_STRIP_FACE_COUNT:
                yield [indices[position] for position in strip]
            score_matrix[strip] = score_matrix[:, strip] = -np.inf


class _UnionFind:
    """Disjoint sets of faces. The entries at a root's index describe its whole cluster."""

    def __init__(self, vectors: FloatArray, cannot_link_keys: Sequence[set[Hashable]]) -> None:
        self._parents = list(range(len(vectors)))
        self._sizes = [1] * len(vectors)
        self._vector_sums = l2_normalize(vectors)
        self._centroids = self._vector_sums.copy()
        self._distance_scales: list[float] = get_distance_scales(vectors).tolist()
        self._cannot_link_keys = list(map(set, cannot_link_keys))

    def find_root(self, node: int) -> int:
        parents = self._parents
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    def find_roots(self, nodes: IntArray) -> IntArray:
        return np.array([self.find_root(node) for node in nodes.tolist()], int)

    def can_merge(self, first_root: int, second_root: int) -> bool:
        return self._cannot_link_keys[first_root].isdisjoint(self._cannot_link_keys[second_root])

    def get_centroids(self, roots: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the scaled centroids and the mean distance scales of these clusters."""
        distance_scales = np.array(self._distance_scales, np.float32)[roots]
        return self._centroids[roots] * distance_scales[:, None], distance_scales

    def merge_pairs(
        self, first: IntArray, second: IntArray, scores: FloatArray, threshold: float
    ) -> bool:
        """Merge the pairs that still reach `threshold`, best first, and return whether any did."""
        queue = sorted(zip((-scores).tolist(), first.tolist(), second.tolist()))
        has_merged = False
        while queue:
            negated_score, *pair = heapq.heappop(queue)
            first_root, second_root = map(self.find_root, pair)
            if first_root == second_root:
                continue
            cosine = float(self._centroids[first_root] @ self._centroids[second_root])
            score = self._compute_score(cosine, first_root, second_root)
            if score < threshold or not self.can_merge(first_root, second_root):
                continue
            if score < -negated_score - REQUEUE_TOLERANCE:
                heapq.heappush(queue, (-score, first_root, second_root))
            else:
                self.merge_clusters(first_root, second_root)
                has_merged = True
        return has_merged

    def merge_repeats(self, first: IntArray, second: IntArray, threshold: float) -> bool:
        """Merge the pairs that seldom share a key and whose mean score reaches `threshold`.

        Returns:
            Whether any pair was merged.
        """
        has_merged = False
        for pair in zip(first.tolist(), second.tolist()):
            first_root, second_root = map(self.find_root, pair)
            first_keys = self._cannot_link_keys[first_root]
            second_keys = self._cannot_link_keys[second_root]
            max_shared_count = max(1, MAX_SHARED_KEY_FRACTION * len(first_keys | second_keys))
            if first_root == second_root or len(first_keys & second_keys) > max_shared_count:
                continue
            cosine_sum = float(self._vector_sums[first_root] @ self._vector_sums[second_root])
            mean_cosine = cosine_sum / (self._sizes[first_root] * self._sizes[second_root])
            if self._compute_score(mean_cosine, first_root, second_root) >= threshold:
                self.merge_clusters(first_root, second_root)
                has_merged = True
        return has_merged

    def merge_clusters(self, first: int, second: int) -> None:
        """Merge the clusters of two faces, regardless of their score and keys."""
        root, child = self.find_root(first), self.find_root(second)
        if root == child:
            return
        if self._sizes[child] > self._sizes[root]:
            root, child = child, root
        size = self._sizes[root] + self._sizes[child]
        scale_difference = self._distance_scales[child] - self._distance_scales[root]
        self._distance_scales[root] += scale_difference * self._sizes[child] / size
        self._parents[child], self._sizes[root] = root, size
        self._vector_sums[root] += self._vector_sums[child]
        mean = self._vector_sums[root] / size
        self._centroids[root] = mean / float(mean @ mean) ** (CENTROID_NORMALIZATION / 2)
        self._cannot_link_keys[root] |= self._cannot_link_keys[child]
        self._cannot_link_keys[child] = set()

    def merge_strip(self, face_indices: Sequence[int]) -> None:
        """Merge the faces of one sitting into a template that counts as a single face."""
        for face_index in face_indices[1:]:
            self.merge_clusters(face_indices[0], face_index)
        root = self.find_root(face_indices[0])
        self._vector_sums[root] = self._centroids[root] = l2_normalize(self._vector_sums[root])
        self._distance_scales[root] *= compute_aggregation_scale(self._sizes[root])
        self._sizes[root] = 1

    def _compute_score(self, cosine: float, first_root: int, second_root: int) -> float:
        scales = self._distance_scales
        return 1 - (1 - cosine) * scales[first_root] * scales[second_root]
