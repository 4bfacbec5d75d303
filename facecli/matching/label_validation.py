"""Label validation: detects images that are about to be enrolled under another person's name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from facecli.arrays import BoolArray, FloatArray, l2_normalize
from facecli.embedding.base import Encoder
from facecli.matching.duplicate_thresholds import MIN_CANDIDATE_COSINE, MIN_THUMBNAIL_CORRELATION
from facecli.matching.scores import compute_score_matrix, get_distance_scales
from facecli.matching.thresholds import DUPLICATE_IDENTITY_FMR
from facecli.matching.trained_matcher import TrainedMatcher

LabelConflict = Literal["non_mated", "no_majority", "low_quality"]

MATCH_FMR = 1e-4  # two faces above its threshold support each other's label
# A face below the threshold for the first FMR is non-mated. The second applies against fewer than
# `MIN_RELIABLE_IMAGE_COUNT` images unless the faces are distinctive: in Families in the Wild, 15%
# of mated pairs are below the first threshold, but only one in eight of those is distinctive.
NON_MATED_FMR, LENIENT_NON_MATED_FMR = 2e-3, 3e-2
MIN_RELIABLE_IMAGE_COUNT = 3


@dataclass(frozen=True)
class EnrollmentSample:
    """A face that is about to be enrolled."""

    vector: FloatArray  # the scaled embedding
    thumbnail: FloatArray
    is_low_quality: bool  # occluded, blurred or badly lit
    is_distinctive: bool  # a clear adult face, whose mated scores are seldom low


def find_near_duplicates(samples: Sequence[EnrollmentSample]) -> BoolArray:
    """Return an (n_samples, n_samples) matrix of the pairs that agree in embedding and pixels."""
    unit_vectors = l2_normalize(np.stack([sample.vector for sample in samples]))
    thumbnails = np.stack([sample.thumbnail for sample in samples])
    is_similar = unit_vectors @ unit_vectors.T >= MIN_CANDIDATE_COSINE
    is_correlated = thumbnails @ thumbnails.T >= MIN_THUMBNAIL_CORRELATION
    return np.asarray(is_similar & is_correlated | np.eye(len(samples), dtype=bool))


@dataclass(frozen=True)
class LabelValidator:
    """Compares faces with a person's images under a gallery's matcher.

    `faces` and `person` are scaled embeddings as the gallery stores them, before the projection,
    each of shape (n_faces, n_dimensions).
    """

    matcher: TrainedMatcher

    @property
    def match_threshold(self) -> float:
        return self.matcher.calibration.interpolate_threshold(MATCH_FMR)

    @property
    def non_mated_threshold(self) -> float:
        return self.matcher.calibration.interpolate_threshold(NON_MATED_FMR)

    @property
    def duplicate_threshold(self) -> float:
        return self.matcher.calibration.interpolate_threshold(DUPLICATE_IDENTITY_FMR)

    def compute_best_scores(self, faces: FloatArray, person: FloatArray) -> FloatArray:
        """Return each face's score against the best of the person's templates."""
        projection = self.matcher.projection
        probes, templates = projection.project_embeddings(faces), projection.build_templates(person)
        best_scores: FloatArray = compute_score_matrix(probes, templates).max(axis=1)
        return best_scores

    def find_unambiguous_face(self, faces: FloatArray, person: FloatArray) -> int | None:
        """Return the index of the one face of an image that matches `person`, if there is one."""
        scores = self.compute_best_scores(faces, person)
        best_score, second_score, *_ = sorted([*scores, -1], reverse=True)
        if best_score < max(self.match_threshold, second_score + Encoder.min_score_margin):
            return None
        return int(scores.argmax())

    def compute_majority_fraction(self, faces: FloatArray) -> float:
        """Return the largest fraction of `faces` that match one of them."""
        vectors = self.matcher.projection.project_embeddings(faces)
        is_match = compute_score_matrix(vectors, vectors) >= self.match_threshold
        return float(is_match.mean(axis=1).max())

    def could_be_same_person(self, first: FloatArray, second: FloatArray) -> bool:
        """Return whether at least half of either person's faces could be the other's."""
        return bool(
            self.find_non_mated(first, second).mean() <= 0.5
            or self.find_non_mated(second, first).mean() <= 0.5
        )

    def find_label_conflicts(
        self, new: Sequence[EnrollmentSample], stored: Sequence[FloatArray]
    ) -> list[LabelConflict | None]:
        """Validate new faces that carry one name.

        The reference is the person's `stored` embeddings and the new faces that match them. For a
        new person it is the largest set of matching faces, in which near-duplicates share a vote.

        Returns:
            For each of `new`, why it cannot be enrolled as this person, or None if it can.
        """
        stored_count = len(stored)
        faces = np.stack([*stored, *(sample.vector for sample in new)])
        new_faces = faces[stored_count:]
        vectors = self.matcher.projection.project_embeddings(faces)
        is_match = compute_score_matrix(vectors[stored_count:], vectors) >= self.match_threshold
        is_low_quality = np.array([sample.is_low_quality for sample in new])
        weights = 1 / find_near_duplicates(new).sum(axis=1)
        votes = is_match[:, stored_count:] @ weights
        winner_index = int((votes - len(new) * is_low_quality).argmax())
        is_trusted = is_match[:, :stored_count].any(axis=1) if stored else is_match[winner_index]

        reference = faces[np.concatenate([np.ones(stored_count, bool), is_trusted])]
        image_count = stored_count + round(weights[is_trusted].sum())
        is_distinctive = np.array([sample.is_distinctive for sample in new])
        if not stored:
            is_distinctive &= is_distinctive[winner_index]
        thresholds = np.where(
            is_distinctive | (image_count >= MIN_RELIABLE_IMAGE_COUNT),
            self.non_mated_threshold,
            self.matcher.calibration.interpolate_threshold(LENIENT_NON_MATED_FMR),
        )
        is_non_mated = (self._compute_similarities(new_faces, reference) < thresholds) & ~is_trusted
        competing_votes = votes[is_non_mated & ~is_low_quality]
        if not stored and (competing_votes > votes[winner_index] - 0.5).any():
            return ["no_majority"] * len(new)

        has_low_score = self.compute_best_scores(new_faces, reference) < thresholds
        conflicts: list[LabelConflict | None] = [None] * len(new)
        for index in np.flatnonzero(is_non_mated):
            conflicts[index] = "non_mated"
        for index in np.flatnonzero(is_low_quality & ~is_trusted & has_low_score):
            conflicts[index] = "low_quality"
        return conflicts

    def find_non_mated(self, faces: FloatArray, person: FloatArray) -> BoolArray:
        """Mark the `faces` that are probably not `person`."""
        return self._compute_similarities(faces, person) < self.non_mated_threshold

    def _compute_similarities(self, faces: FloatArray, person: FloatArray) -> FloatArray:
        """Return each face's similarity to the best template, as evidence that it is not mated.

        Distance scales divide the cosine distance here, instead of multiplying it, because the
        faces with high scales, such as an infant's, also vary most between mated images.
        """
        projection = self.matcher.projection
        probes, templates = projection.project_embeddings(faces), projection.build_templates(person)
        scales = np.outer(get_distance_scales(probes), get_distance_scales(templates)).clip(1)
        distances = 1 - l2_normalize(probes) @ l2_normalize(templates).T
        similarities: FloatArray = 1 - (distances / scales).min(axis=1)
        return similarities
