"""Video redaction in two passes: the first finds and decides the faces, the second hides them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.embedding.alignment import compute_thumbnail
from facecli.media import files
from facecli.media.image import DecodedImage
from facecli.media.source import MediaSource
from facecli.media.video.decoder import VideoFrame
from facecli.media.video.reader import read_frames
from facecli.media.video.writer import rewrite_video
from facecli.options import RedactionStyle
from facecli.parallel import map_ordered
from facecli.redaction.frame_selection import SelectedFrame, select_frames
from facecli.redaction.mask_timeline import FrameScan, MaskTimeline
from facecli.redaction.masks import apply_masks
from facecli.redaction.visibility import (
    FaceCandidate,
    FaceOutcome,
    VisibilityPolicy,
    build_outcomes,
)
from facecli.tracking.tracks import MAX_GAP_SECONDS
from facecli.types import Row

# A decision is reused for this long, for a crop that is nearly identical to the decided one.
MAX_DECISION_AGE_SECONDS = 0.5
MIN_REUSE_CORRELATION = 0.93  # of the aligned crops' thumbnails


class _RecentDecision(NamedTuple):
    """The row of a face that was compared with the gallery at `time` seconds."""

    time: float
    candidate: FaceCandidate
    thumbnail: FloatArray
    row: Row


def redact_video(
    source: MediaSource,
    output_path: Path,
    policy: VisibilityPolicy,
    *,
    style: RedactionStyle,
    job_count: int,
) -> list[Row]:
    """Write a redacted MP4 of `source`, with its sound.

    Returns:
        A row for each interval in which a status and name occur, in order of `start`.

    Raises:
        PhotoError: `source` cannot be decoded to its end.
        FacecliError: `output_path` cannot be written.
    """
    scans = list(_scan_video(source, policy, job_count))
    timeline = MaskTimeline(scans)

    def redact_frame(frame: VideoFrame) -> ImageArray:
        pixels = np.require(frame.pixels, requirements="W")
        apply_masks(pixels, *timeline.get_masks(frame.time), style)
        return pixels

    with files.create_video_file(output_path, "redacted") as partial_path:
        rewrite_video(source.path, partial_path, redact_frame)
    return _summarize_scans(scans)


def _scan_video(
    source: MediaSource, policy: VisibilityPolicy, job_count: int
) -> Iterator[FrameScan]:
    def find_candidates(selected: SelectedFrame) -> tuple[float, bool, list[FaceCandidate]]:
        image = DecodedImage(selected.frame.to_image(), is_upright=True)
        return selected.frame.time, selected.follows_cut, policy.find_candidates(image, fast=True)

    decider = _FrameDecider(source, policy)
    frames = select_frames(read_frames(source.path))
    for time, follows_cut, candidates in map_ordered(
        find_candidates, frames, job_count, prefetch_count=2
    ):
        rows = [decider.decide_candidate(candidate, time) for candidate in candidates]
        yield FrameScan(time, build_outcomes(candidates, rows), follows_cut)


class _FrameDecider:
    """Decides the faces of one video in time order, without embedding an unchanged face again.

    A decision never follows a track, so it cannot pass to the next person in the same position.
    """

    def __init__(self, source: MediaSource, policy: VisibilityPolicy) -> None:
        self._source, self._policy = source, policy
        self._recent_decisions: list[_RecentDecision] = []

    def decide_candidate(self, candidate: FaceCandidate, time: float) -> Row:
        if candidate.aligned_face is None:
            return self._policy.decide_candidate(candidate, self._source, time)
        self._recent_decisions = [
            recent
            for recent in self._recent_decisions
            if time - recent.time <= MAX_DECISION_AGE_SECONDS
        ]
        thumbnail = compute_thumbnail(candidate.aligned_face.crop)
        for recent in reversed(self._recent_decisions):
            is_same_position = recent.candidate.detection.is_duplicate_of(candidate.detection)
            if is_same_position and thumbnail @ recent.thumbnail >= MIN_REUSE_CORRELATION:
                return replace(recent.row, box=candidate.box)
        row = self._policy.decide_candidate(candidate, self._source, time)
        self._recent_decisions.append(_RecentDecision(time, candidate, thumbnail, row))
        return row


def _summarize_scans(scans: Sequence[FrameScan]) -> list[Row]:
    """Merge the outcomes of each status and name into intervals, shown by their best detection."""
    rows: list[Row] = []
    open_intervals: dict[tuple[str, str | None], tuple[int, FaceOutcome]] = {}
    for scan in scans:
        time = round(scan.time, 3)
        for outcome in scan.outcomes:
            if outcome.is_low_confidence:
                continue
            key = outcome.row.status, outcome.row.name
            index, best = open_intervals.get(key, (len(rows), outcome))
            if index == len(rows) or time - (rows[index].end or 0) > MAX_GAP_SECONDS:
                index, best = len(rows), outcome
                rows.append(replace(outcome.row, start=time, time=time))
            elif outcome.confidence > best.confidence:
                best = outcome
                rows[index] = replace(outcome.row, start=rows[index].start, time=time)
            rows[index] = replace(rows[index], end=time)
            open_intervals[key] = index, best
    return rows
