"""Exact nearest-neighbor search: over enrolled templates, and as a sparse graph of all vectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.matching.scores import build_keys, build_queries
from facecli.parallel import map_ordered

NEIGHBOR_COUNT = 6
# The score matrix is computed in square tiles that fit the processor's cache.
MIN_TILES_PER_SIDE, MAX_TILE_SIDE = 12, 1024

type _Edges = tuple[IntArray, IntArray, FloatArray]  # rows, their neighbors, and scores


@dataclass(frozen=True)
class TemplateBlock:
    """The templates of several people, concatenated.

    Attributes:
        names: Each person's name.
        image_counts: Each person's number of enrolled images, of shape (n_people,).
        templates: Scaled vectors, of shape (n_templates, n_dimensions).
        template_offsets: The index of each person's first template, of shape (n_people,).
        row_ids: Each person's primary key in the gallery, of shape (n_people,).
    """

    names: list[str]
    image_counts: IntArray
    templates: FloatArray
    template_offsets: IntArray
    row_ids: IntArray


class Neighbor(NamedTuple):
    """A person, with a probe's score against their best template."""

    name: str
    score: float
    image_count: int = 1


@dataclass(frozen=True)
class _SearchBlock:
    """A `TemplateBlock` whose templates are converted by `build_keys`."""

    row_ids: IntArray
    names: list[str]
    image_counts: IntArray
    keys: FloatArray
    template_offsets: IntArray

    def compute_shifted_scores(self, query: FloatArray) -> FloatArray:
        """Return each person's best score minus 1, with shape (n_people,)."""
        shifted_scores = self.keys @ query
        return (
            np.maximum.reduceat(shifted_scores, self.template_offsets)
            if len(shifted_scores) > len(self.template_offsets)
            else shifted_scores
        )

    def create_neighbor(self, index: int, shifted_scores: FloatArray) -> Neighbor:
        return Neighbor(
            self.names[index],
            1 + shifted_scores.item(index),
            self.image_counts.item(index),
        )

    def find_nearest(self, query: FloatArray, count: int) -> list[Neighbor]:
        shifted_scores = self.compute_shifted_scores(query)
        best_indices = (
            shifted_scores.argpartition(-count)[-count:].tolist()
            if count < len(shifted_scores)
            else range(len(shifted_scores))
        )
        return [self.create_neighbor(index, shifted_scores) for index in best_indices]


class TemplateSearch:
    """An in-memory search, in blocks that fit in a CPU cache."""

    def __init__(self, blocks: Iterable[TemplateBlock]) -> None:
        self._blocks = [
            _SearchBlock(
                block.row_ids,
                block.names,
                block.image_counts,
                build_keys(block.templates),
                block.template_offsets,
            )
            for block in blocks
        ]

    @property
    def name_blocks(self) -> list[tuple[IntArray, list[str]]]:
        """The row ids and names of each block, without a copy."""
        return [(block.row_ids, block.names) for block in self._blocks]

    def find_nearest(self, vectors: FloatArray, count: int) -> list[list[Neighbor]]:
        """Return the `count` nearest people for each of `vectors`, by descending score.

        They lie in the `count` best-scoring blocks, which one pass finds for the whole batch. Each
        vector is then scored separately, so that batching never changes a result.

        Args:
            vectors: Projected probes, of shape (n_probes, n_dimensions).
            count: The maximum number of people for each probe.
        """
        queries = build_queries(vectors)
        block_indices = [list(range(len(self._blocks)))] * len(queries)
        if len(self._blocks) > count:
            block_scores = [(queries @ block.keys.T).max(axis=1) for block in self._blocks]
            block_indices = np.argpartition(-np.stack(block_scores, 1), count)[:, :count].tolist()
        results = []
        for query, indices in zip(queries, block_indices):
            neighbors = [
                neighbor
                for index in indices
                for neighbor in self._blocks[index].find_nearest(query, count)
            ]
            neighbors.sort(key=lambda neighbor: (-neighbor.score, neighbor.name))
            results.append(neighbors[:count])
        return results

    def score_claim(self, name: str, vector: FloatArray) -> Neighbor | None:
        """Score `vector` against the person with exactly this `name`, or return None if absent."""
        for block in self._blocks:
            if name in block.names:
                return block.create_neighbor(
                    block.names.index(name), block.compute_shifted_scores(build_queries(vector))
                )
        return None


def find_nearest_pairs(
    vectors: FloatArray, distance_scales: FloatArray, min_score: float, job_count: int
) -> _Edges:
    """Find each vector's best neighbors with a score of at least `min_score`.

    Each tile contributes one neighbor to a row, and a row keeps its best `NEIGHBOR_COUNT`. So the
    nearest neighbor is always found, and a person with thousands of faces costs no extra memory.

    Args:
        vectors: Shape (n_vectors, n_dimensions), already multiplied by `distance_scales`.
        distance_scales: Shape (n_vectors,).
        min_score: The lowest score of a returned pair.
        job_count: The number of threads.

    Returns:
        Each pair once, as parallel arrays of the lower row, the higher row and the score.
    """
    vector_count = len(vectors)
    tile_side = min(MAX_TILE_SIDE, 1 + vector_count // MIN_TILES_PER_SIDE)
    queries, keys = build_queries(vectors, distance_scales), build_keys(vectors, distance_scales)
    min_shifted_score = min_score - 1  # `queries @ keys.T` is the score minus 1

    def scan_tile_row(top: int) -> list[_Edges]:
        """Scan the tiles on and above the diagonal, each for both its rows and its columns."""
        edges: list[_Edges] = []
        for left in range(top, vector_count, tile_side):
            tile = queries[top : top + tile_side] @ keys[left : left + tile_side].T
            if left == top:
                np.fill_diagonal(tile, -np.inf)
            rows = np.flatnonzero(tile.max(axis=1) >= min_shifted_score)
            if not len(rows):
                continue
            tile = tile[rows]
            edges.append((top + rows, left + tile.argmax(axis=1), tile.max(axis=1)))
            if left != top:
                column_maxima = tile.max(axis=0)
                columns = np.flatnonzero(column_maxima >= min_shifted_score)
                best_rows = rows[tile[:, columns].argmax(axis=0)]
                edges.append((left + columns, top + best_rows, column_maxima[columns]))
        return edges

    neighbors = np.zeros((vector_count, NEIGHBOR_COUNT), int)
    shifted_scores = np.full((vector_count, NEIGHBOR_COUNT), -np.inf, np.float32)
    tile_tops = range(0, vector_count, tile_side)
    for edges in map_ordered(scan_tile_row, tile_tops, job_count, prefetch_count=2):
        for rows, new_neighbors, new_scores in edges:
            worst_slots = shifted_scores[rows].argmin(axis=1)
            is_better = new_scores > shifted_scores[rows, worst_slots]
            replaced = rows[is_better], worst_slots[is_better]
            neighbors[replaced] = new_neighbors[is_better]
            shifted_scores[replaced] = new_scores[is_better]

    rows, slots = np.nonzero(np.isfinite(shifted_scores))
    lower_rows, higher_rows = np.sort([rows, neighbors[rows, slots]], axis=0)
    distinct = np.unique(lower_rows * vector_count + higher_rows, return_index=True)[1]
    return lower_rows[distinct], higher_rows[distinct], 1 + shifted_scores[rows, slots][distinct]
