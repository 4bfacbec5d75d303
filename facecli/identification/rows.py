"""Conversion of match decisions, sample rejections and liveness results to public `Row` values."""

from collections.abc import Sequence
from dataclasses import replace

from facecli.detection.liveness import (
    MIN_FACE_SIDE_PIXELS,
    MIN_LIVE_PROBABILITY,
    is_large_enough,
    is_live,
)
from facecli.embedding.records import AnalyzedFace, SampleRejection
from facecli.matching.decision_policy import DecisionPolicy, MatchDecision
from facecli.matching.search import Neighbor
from facecli.types import Candidate, Row, Status


def add_capture_date(rows: list[Row], capture_date: str | None) -> list[Row]:
    """Return the `rows` of one file with `taken` set to its `capture_date`."""
    return [replace(row, taken=capture_date) for row in rows] if capture_date else rows


def build_sample_rejection_row(
    path: str, sample_rejection: SampleRejection, unclear_status: Status = "unknown"
) -> Row:
    """Return the row of a file without a usable face. "unclear" becomes `unclear_status`."""
    rejection_type = sample_rejection.rejection_type
    status = unclear_status if rejection_type == "unclear" else rejection_type
    return Row(
        path,
        status,
        box=sample_rejection.box,
        reason=sample_rejection.reason,
        reason_code=sample_rejection.reason_code,
    )


def build_face_row(
    path: str,
    face: AnalyzedFace,
    *,
    policy: DecisionPolicy,
    decision: MatchDecision,
    nearest: Sequence[Neighbor],
) -> Row:
    """Return the row of one identified face or track.

    Args:
        path: The source, as rows show it.
        face: Provides the box and, for a video, the track's interval.
        policy: Provides the scale of the displayed scores.
        decision: Whether the first of `nearest` is a match.
        nearest: The candidates to list, in descending order of score.
    """
    candidates = tuple(
        Candidate(neighbor.name, policy.projection.to_display_score(neighbor.score))
        for neighbor in nearest
    )
    interval = face.interval
    return Row(
        path=path,
        status="match" if decision.is_match else "unknown",
        name=candidates[0].name if decision.is_match else None,
        score=candidates[0].score if candidates else None,
        threshold=decision.threshold,
        box=face.box,
        reason=decision.reason.message if decision.reason else None,
        candidates=candidates,
        start=round(interval.start, 3) if interval else None,
        end=round(interval.end, 3) if interval else None,
        time=round(interval.time, 3) if interval else None,
        reason_code=decision.reason.code if decision.reason else None,
        _embedding=face.embedding.unit_vector if decision.is_match else None,
    )


def apply_liveness(row: Row, probability: float | None, spoof_status: Status) -> Row:
    """Add `probability` to `row`, and withhold the name if the face fails the check.

    Args:
        row: The result of matching the face.
        probability: The probability that the face is live, or None if it was not checked.
        spoof_status: The status of a face that fails. A face too small to check gets "unknown".
    """
    if probability is None:
        return row
    if is_live(probability):
        return replace(row, liveness=probability)
    if row.box and not is_large_enough(row.box):
        reason = f"the liveness check needs a face of at least {MIN_FACE_SIDE_PIXELS} pixels"
        return replace(row, status="unknown", name=None, reason=reason, reason_code="too_small")
    return replace(
        row,
        status=spoof_status,
        name=None,
        reason=f"the face may be a printed photo (liveness {probability:g}, "
        f"minimum {MIN_LIVE_PROBABILITY})",
        reason_code="spoof",
        liveness=probability,
    )
