"""The decision policy: whether a score names a face. Every command that decides uses it.

A face matches a candidate if its score reaches the highest of three bounds:

- the threshold for the target error rate on unrelated people;
- the kin threshold, which few close relatives of the candidate reach;
- the score of the best competing candidate, plus a margin.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from facecli.embedding.base import Covariate, Embedding, Encoder
from facecli.matching.search import Neighbor
from facecli.matching.trained_matcher import Projection
from facecli.types import Reason

# Per unit of log distance scale. Chosen on Families in the Wild and FG-NET, at equal kin rates.
KIN_SCALE_RELIEF = 2
# The largest shortfall from the threshold that a better image commonly makes up.
NEAR_MISS_SCORE_RANGE = 0.12
NEAR_MISS_REASONS: dict[Covariate, Reason] = {
    "young": Reason(
        "young_face",
        "young children need a higher similarity to match; enroll more photos from about this age",
    ),
    "covered": Reason(
        "occluded", "the face is partly covered; try a photo without dark glasses or a mask"
    ),
    "blurred": Reason("blurred", "the face is blurred; try a sharper photo"),
    "small": Reason("low_resolution", "the face is small; try a larger or closer photo"),
    "light": Reason("poor_lighting", "the face is badly lit; try a photo in more even light"),
}


def compute_kin_adjustment(embedding: Embedding, image_count: int) -> float:
    """Return what a probe adds to the kin threshold of a person with `image_count` images.

    A distance scale above 1 has already lowered the scores of this face's relatives, so the higher
    threshold for several images gives that back. Otherwise children would be penalized twice.
    """
    if image_count == 1:
        return embedding.kin_offset
    return embedding.kin_offset - KIN_SCALE_RELIEF * math.log(max(1, embedding.distance_scale))


class MatchDecision(NamedTuple):
    """The outcome for one face.

    Attributes:
        is_match: Whether the face is given the candidate's name.
        threshold: The display score that the face needed, or None if no score would have sufficed.
        reason: Why it is no match, if there is more to say than that the score is low.
    """

    is_match: bool
    threshold: float | None = None
    reason: Reason | None = None


@dataclass(frozen=True)
class DecisionPolicy:
    """Decides on display scores, so that a row's score and threshold always explain its status.

    Attributes:
        projection: Converts scores to the display scale.
        encoder_class: Declares the margins that depend on its score distribution.
        threshold: The lowest display score of any match.
        kin_threshold_shift: Added to the encoder's kin thresholds. None disables them, for a
            `threshold` that the user gave.
        covariate_threshold: If given, the lowest display score for a face that has a covariate.
    """

    projection: Projection
    encoder_class: type[Encoder]
    threshold: float
    kin_threshold_shift: float | None = 0.0
    covariate_threshold: float | None = None

    def is_accepted(self, score: float) -> bool:
        """Return whether `score` reaches `threshold`, which every match must."""
        return self.projection.to_display_score(score) >= self.threshold

    def is_borderline(self, embedding: Embedding, candidate: Neighbor) -> bool:
        """Return whether flip TTA could move the score across the candidate's threshold."""
        lowest, highest = (
            self.projection.to_display_score(candidate.score + delta)
            for delta in self.encoder_class.tta_score_deltas
        )
        return lowest < self._get_candidate_threshold(embedding, candidate) <= highest

    def decide_match(
        self, embedding: Embedding, candidate: Neighbor, competitor: Neighbor | None = None
    ) -> MatchDecision:
        """Decide whether a face is `candidate`.

        Args:
            embedding: The probe face.
            candidate: The best candidate in identification, or the claimed one in verification.
            competitor: The best of the other enrolled people, if there is one.
        """
        score = self.projection.to_display_score(candidate.score)
        threshold = candidate_threshold = self._get_candidate_threshold(embedding, candidate)
        if competitor:
            margin_score = competitor.score + self.encoder_class.min_score_margin
            threshold = max(threshold, self._to_display_threshold(margin_score))
        if score >= threshold:
            return MatchDecision(True, threshold)

        reason = None
        if competitor and score >= candidate_threshold:
            reason = self._describe_competition(candidate, competitor)
        elif embedding.covariate and self._is_near_miss(candidate, candidate_threshold):
            reason = NEAR_MISS_REASONS[embedding.covariate]
        elif score >= self.threshold:
            reason = Reason(
                "possible_relative",
                f"a close relative of {candidate.name} could reach this score; "
                "more enrolled photos would help",
            )
        return MatchDecision(False, threshold, reason)

    def _get_candidate_threshold(self, embedding: Embedding, candidate: Neighbor) -> float:
        threshold = (embedding.covariate and self.covariate_threshold) or self.threshold
        kin_threshold = self.encoder_class.get_kin_threshold(candidate.image_count)
        if kin_threshold is None or self.kin_threshold_shift is None:
            return threshold
        kin_threshold += self.kin_threshold_shift
        kin_threshold += compute_kin_adjustment(embedding, candidate.image_count)
        return max(threshold, self._to_display_threshold(kin_threshold))

    def _is_near_miss(self, candidate: Neighbor, threshold: float) -> bool:
        return (
            self.projection.to_display_score(candidate.score + NEAR_MISS_SCORE_RANGE) >= threshold
        )

    def _describe_competition(self, candidate: Neighbor, competitor: Neighbor) -> Reason:
        if competitor.score - candidate.score >= self.encoder_class.min_score_margin:
            return Reason("other_person", "it matches another enrolled person better")
        return Reason(
            "ambiguous",
            f"it matches two people almost equally, {candidate.name} and {competitor.name}",
        )

    def _to_display_threshold(self, score: float) -> float:
        return self.projection.to_display_score(score, is_threshold=True)
