"""Near-duplicate detection: faces from one exposure, in identical, edited or resized files."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from pathlib import Path

import numpy as np

from facecli.arrays import FloatArray, ImageArray, l2_normalize
from facecli.errors import PhotoError
from facecli.matching.duplicate_thresholds import MIN_CANDIDATE_COSINE, MIN_PATCH_CORRELATION
from facecli.media.source import MediaSource
from facecli.parallel import map_ordered
from facecli.pipeline.capture_dates import read_embedded_date
from facecli.types import Box
lazy from facecli.matching.search import find_nearest_pairs
lazy from facecli.pipeline.registration import correlate_patches, extract_patch

MAX_COMPARISONS_PER_FACE = 2  # bounds the work on a long burst without capture times
MAX_DENSE_FACE_COUNT = 256  # up to this count, one matrix product excludes candidates faster
PATCH_CACHE_SIZE = 4096

type _Pair = tuple[int, int]


@dataclass(frozen=True, slots=True)
class FaceObservation:
    """A face in one source, with its unit embedding of shape (n_dimensions,)."""

    source: MediaSource
    box: Box
    embedding: FloatArray
    time: float | None = None  # of a video's keyframe, in seconds


def find_near_duplicates(faces: Sequence[FaceObservation], job_count: int = 1) -> list[list[int]]:
    """Partition the faces of one person into sets that each show a single exposure.

    Equal embeddings mean equal pixels. Similar embeddings make two faces candidates, whose files
    are then read: they must not differ in capture time, and their pixels must correlate. Faces of
    one file are distinct, and videos are compared only for equality.

    Returns:
        Each set's indices into `faces` in ascending order, sorted by their first index.
    """
    if len(faces) == 1:
        return [[0]]
    indices_by_embedding: dict[Hashable, list[int]] = {}
    for index, face in enumerate(faces):
        key = face.embedding.tobytes(), face.box, face.time
        indices_by_embedding.setdefault(key, []).append(index)
    duplicate_sets = list(indices_by_embedding.values())
    distinct_faces = [faces[indices[0]] for indices in duplicate_sets]
    set_by_index = {index: indices for indices in duplicate_sets for index in indices}

    def get_set(position: int) -> list[int]:
        return set_by_index[duplicate_sets[position][0]]

    is_edited_pair = _create_pair_predicate(distinct_faces)
    for candidate_pairs in _find_candidate_rounds(distinct_faces):
        pairs = [pair for pair in candidate_pairs if get_set(pair[0]) is not get_set(pair[1])]
        for first, second in compress(pairs, map_ordered(is_edited_pair, pairs, job_count)):
            merged = sorted({*get_set(first), *get_set(second)})
            set_by_index |= dict.fromkeys(merged, merged)
    return sorted({indices[0]: indices for indices in set_by_index.values()}.values())


def _create_pair_predicate(faces: Sequence[FaceObservation]) -> Callable[[_Pair], bool]:
    """Return a thread-safe predicate: whether two of `faces` are edits of one exposure."""

    @lru_cache(PATCH_CACHE_SIZE)
    def read_capture_time(index: int) -> str | None:
        return read_embedded_date(faces[index].source)

    @lru_cache(PATCH_CACHE_SIZE)
    def read_patch(index: int) -> ImageArray:
        with faces[index].source.open_image() as image:
            return extract_patch(image, faces[index].box)

    def is_edited_pair(pair: _Pair) -> bool:
        face_size = min(max(faces[index].box.width, faces[index].box.height) for index in pair)
        try:
            if len(set(map(read_capture_time, pair)) - {None}) > 1:
                return False
            patches = read_patch(pair[0]), read_patch(pair[1])
        except PhotoError:  # the file changed after its analysis
            return False
        return correlate_patches(*patches, face_size, stop_early=True) >= MIN_PATCH_CORRELATION

    return is_edited_pair


def _find_candidate_rounds(faces: Sequence[FaceObservation]) -> list[list[_Pair]]:
    """Return index pairs with similar embeddings, in rounds of descending similarity.

    The first round has each face's most similar pair. It usually joins all copies of an image, so
    that the later rounds need no pixel comparison.
    """
    if len(faces) < 2:
        return []
    vectors = l2_normalize(np.array([face.embedding for face in faces], np.float32))
    if (
        len(faces) <= MAX_DENSE_FACE_COUNT
        and np.triu(vectors @ vectors.T, 1).max() < MIN_CANDIDATE_COSINE
    ):
        return []
    scales = np.ones(len(faces), np.float32)
    first, second, cosines = find_nearest_pairs(vectors, scales, MIN_CANDIDATE_COSINE, 1)
    comparison_counts = [0] * len(faces)
    rounds: list[list[_Pair]] = [[] for _ in range(MAX_COMPARISONS_PER_FACE)]
    for position in np.argsort(-cosines, kind="stable"):
        pair = int(first[position]), int(second[position])
        sources = [faces[index].source for index in pair]
        if sources[0].path == sources[1].path or not all(map(_is_readable_image, sources)):
            continue
        round_index = min(comparison_counts[index] for index in pair)
        if round_index < MAX_COMPARISONS_PER_FACE:
            rounds[round_index].append(pair)
            for index in pair:
                comparison_counts[index] += 1
    return [sorted(pairs) for pairs in rounds]


def _is_readable_image(source: MediaSource) -> bool:
    """Return whether `source` is an image that can be read again, which a pipe cannot."""
    return not source.is_video and (
        source.in_memory_data is not None or Path(source.path).is_file()
    )
