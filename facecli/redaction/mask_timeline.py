"""Extends the masks of a video's scanned frames to every frame.

Hidden faces are tracked twice, forward and backward in time. Between two detections, a mask covers
the face's whole path. After the last detection in either direction, it is held and extrapolated,
which covers a face that enters, leaves, turns away or is briefly occluded.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from facecli.errors import PhotoError
from facecli.redaction.masks import Mask, Rectangle
from facecli.redaction.visibility import FaceOutcome

HOLD_SECONDS = 1.0  # after a probable face, so a gap of twice this length is covered
SHORT_HOLD_SECONDS = 0.2  # after an improbable one, and after a cut, which may be a camera flash
MAX_EXTRAPOLATION_SECONDS = 0.5
# A detection continues a track within this center distance, in face sizes, and this size ratio.
MAX_DISPLACEMENT, MAX_SIZE_RATIO = 1.25, 1.6
# The same distance for an improbable or a visible face, which must not divert a neighbor's mask.
MAX_STRICT_DISPLACEMENT = 0.45


@dataclass(frozen=True, slots=True)
class FrameScan:
    """The faces of one scanned frame, at `time` seconds into the video."""

    time: float
    outcomes: Sequence[FaceOutcome]
    follows_cut: bool = False


@dataclass(eq=False)
class _MaskTrack:
    """A hidden face. Its times increase in the direction of tracking.

    Attributes:
        mask: Where it was last detected.
        time: When it was last detected, in seconds.
        expiry_time: Until when the mask is held, in seconds.
        velocity: In pixels per second.
    """

    mask: Mask
    time: float
    expiry_time: float = -math.inf
    velocity: tuple[float, float] = (0, 0)

    def predict_mask(self, time: float) -> Mask:
        seconds = min(time - self.time, MAX_EXTRAPOLATION_SECONDS)
        return self.mask.apply_offset(self.velocity[0] * seconds, self.velocity[1] * seconds)

    def compute_swept_mask(self, outcome: FaceOutcome | None, time: float) -> Mask:
        """Return the area that the face may cross until `time`, when it is seen as `outcome`."""
        if outcome and not outcome.is_visible:
            return self.mask.compute_union(outcome.mask)
        # An extrapolation is only a margin, so it yields to a visible face.
        return self.mask._replace(head=self.mask.head.compute_union(self.predict_mask(time).head))

    def add_detection(self, outcome: FaceOutcome, time: float) -> None:
        if seconds := time - self.time:
            (x, y), (previous_x, previous_y) = outcome.mask.face.center, self.mask.face.center
            # Averaging limits the effect of box jitter between consecutive frames.
            weight = min(1, seconds / SHORT_HOLD_SECONDS + 0.3)
            self.velocity = (
                weight * (x - previous_x) / seconds + (1 - weight) * self.velocity[0],
                weight * (y - previous_y) / seconds + (1 - weight) * self.velocity[1],
            )
        hold_seconds = HOLD_SECONDS if outcome.is_probable else SHORT_HOLD_SECONDS
        self.mask, self.time = outcome.mask, time
        self.expiry_time = max(self.expiry_time, time + hold_seconds)


class MaskTimeline:
    """The masks of a whole video.

    Args:
        scans: In time order, from the video's first frame to its last.
    """

    def __init__(self, scans: Sequence[FrameScan]) -> None:
        self._scans = scans
        self._times = [scan.time for scan in scans]
        self._forward_masks = list(_track_masks(scans, direction=1))
        self._backward_masks = list(_track_masks(scans[::-1], direction=-1))[::-1]

    def get_masks(self, time: float) -> tuple[list[Mask], list[Rectangle]]:
        """Return the masks and the visible faces of the frame at `time` seconds.

        Raises:
            PhotoError: `time` is outside the scanned range.
        """
        if not self._times[0] <= time <= self._times[-1]:
            raise PhotoError("the file changed while it was being read")
        index = bisect_right(self._times, time) - 1
        is_scanned = time == self._times[index]
        next_index = index if is_scanned else index + 1
        before, after = (
            [outcome.mask.face for outcome in self._scans[each].outcomes if outcome.is_visible]
            for each in (index, next_index)
        )
        visible_faces = [
            first.compute_intersection(second)
            for first in before
            for second in after
            if _measure_displacement(first, second) < MAX_STRICT_DISPLACEMENT
        ]
        return self._forward_masks[index] + self._backward_masks[next_index], visible_faces


def _track_masks(scans: Sequence[FrameScan], *, direction: int) -> Iterator[list[Mask]]:
    """For each scan, yield the masks that apply from it until the next one in `scans`.

    `direction` is 1 if `scans` are in time order and -1 if they are reversed.
    """
    tracks = [
        _create_track(outcome, direction * scans[0].time)
        for outcome in _list_track_starts(scans[0])
    ]
    for scan, next_scan in pairwise(scans):
        time = direction * next_scan.time
        has_cut = next_scan.follows_cut if direction == 1 else scan.follows_cut
        matches = {} if has_cut else _match_tracks(tracks, next_scan.outcomes, time)
        yield [track.compute_swept_mask(matches.get(track), time) for track in tracks]
        if has_cut:
            for track in tracks:
                track.expiry_time = min(track.expiry_time, time + SHORT_HOLD_SECONDS)
        for track, outcome in matches.items():
            if outcome.is_visible:
                tracks.remove(track)
            else:
                track.add_detection(outcome, time)
        tracks = [track for track in tracks if track.expiry_time >= time]
        matched_ids = set(map(id, matches.values()))
        tracks += [
            _create_track(outcome, time)
            for outcome in _list_track_starts(next_scan)
            if id(outcome) not in matched_ids
        ]
    yield [track.mask for track in tracks]


def _list_track_starts(scan: FrameScan) -> list[FaceOutcome]:
    """Return the outcomes that may start a track; low-confidence ones only continue tracks."""
    return [
        outcome
        for outcome in scan.outcomes
        if not (outcome.is_visible or outcome.is_low_confidence)
    ]


def _create_track(outcome: FaceOutcome, time: float) -> _MaskTrack:
    track = _MaskTrack(outcome.mask, time)
    track.add_detection(outcome, time)
    return track


def _match_tracks(
    tracks: Sequence[_MaskTrack], outcomes: Sequence[FaceOutcome], time: float
) -> dict[_MaskTrack, FaceOutcome]:
    """Greedily assign each track at most one outcome, by distance. Probable faces come first."""
    costs = []
    for track_index, track in enumerate(tracks):
        positions = track.mask.face, track.predict_mask(time).face
        for outcome_index, outcome in enumerate(outcomes):
            distance = min(_measure_displacement(face, outcome.mask.face) for face in positions)
            is_strict = outcome.is_visible or not outcome.is_probable
            if distance < (MAX_STRICT_DISPLACEMENT if is_strict else MAX_DISPLACEMENT):
                costs.append((not outcome.is_probable, distance, track_index, outcome_index))
    matches: dict[_MaskTrack, FaceOutcome] = {}
    matched_indices = set()
    for *_, track_index, outcome_index in sorted(costs):
        if tracks[track_index] not in matches and outcome_index not in matched_indices:
            matches[tracks[track_index]] = outcomes[outcome_index]
            matched_indices.add(outcome_index)
    return matches


def _measure_displacement(first: Rectangle, second: Rectangle) -> float:
    """Return the center distance in face sizes, or infinity if the sizes are too different."""
    smaller, larger = sorted((first.size, second.size))
    if larger >= MAX_SIZE_RATIO * smaller:
        return math.inf
    return math.dist(first.center, second.center) / larger
