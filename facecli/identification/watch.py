"""Identifying people as they enter a camera's view."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from weakref import WeakKeyDictionary

from facecli.detection.liveness import LivenessDetector, is_live
from facecli.embedding.spec import ModelSpec
from facecli.errors import EmptyGalleryError, GalleryError, PhotoError
from facecli.gallery.snapshot import GalleryProvider, Snapshot
from facecli.identification.identify import decide_faces, recompute_embedding
from facecli.identification.rows import apply_liveness, build_face_row
from facecli.media.video.live import MAX_LATENCY_SECONDS, LiveReader
from facecli.media.video.reader import read_frames
from facecli.media.video.stream_sources import parse_stream_source, redact_url
from facecli.pipeline.video_analysis import FaceTracker
from facecli.tracking.tracks import (
    MAX_GAP_SECONDS,
    WINDOW_FRAME_COUNT,
    LivenessWindow,
    Track,
    TrackLinker,
)
from facecli.types import Row

SAMPLE_INTERVAL_SECONDS = 0.15
TRACKLET_SECONDS = 0.3  # so that a face is embedded and identified well within a second
MAX_ATTEMPT_COUNT = 3  # per track; the attempts share one false positive rate
RETRY_QUALITY_RATIO = 1.05  # to the previous attempt's quality score, to justify another
UNKNOWN_TIMEOUT_SECONDS = 0.9  # in view, before an unmatched face is reported as unknown
LIVENESS_TIMEOUT_SECONDS = 2.0  # in view, before a face of undecided liveness is reported
# From a track's last frame to its row in a stream. A short track is reported when it closes.
MAX_ROW_DELAY_SECONDS = MAX_GAP_SECONDS + MAX_LATENCY_SECONDS
GALLERY_POLL_SECONDS = 0.1


@dataclass
class _TrackState:
    snapshot: Snapshot | None = None
    attempt_count: int = 0
    quality_score: float = 0.0  # of the latest attempt
    row: Row | None = None
    reported_row: Row | None = None


def watch_source(
    source: str,
    gallery_provider: GalleryProvider,
    threshold: float | None,
    liveness_detector: LivenessDetector | None = None,
) -> Iterator[Row]:
    """Yield a row as soon as a track is matched or is unknown, and another if that changes.

    Args:
        source: A camera index or device, a URL, a pipe, "-" or a video file.
        gallery_provider: Its gallery is reloaded whenever it changes.
        threshold: Overrides the gallery's threshold.
        liveness_detector: If given, a track is matched only while its latest frames are live.

    Raises:
        PhotoError: `source` cannot be opened, or is a truncated file.
    """
    try:
        yield from _watch_source(source, gallery_provider, threshold, liveness_detector)
    except PhotoError as error:
        raise PhotoError(f"Cannot watch {redact_url(source)}: {error}.") from None


def _watch_source(
    source: str,
    gallery_provider: GalleryProvider,
    threshold: float | None,
    liveness_detector: LivenessDetector | None,
) -> Iterator[Row]:
    display_name = redact_url(source)
    stream_source = parse_stream_source(source)
    reader = stream_source and LiveReader(
        stream_source,
        display_name=display_name,
        interval_seconds=SAMPLE_INTERVAL_SECONDS,
        notify=gallery_provider.session.observer.note,
    )
    pipeline = gallery_provider.session.get_pipeline(gallery_provider.get_snapshot().settings.spec)
    pipeline.warm_up(1)
    tracker = FaceTracker(
        pipeline, tracklet_seconds=TRACKLET_SECONDS, liveness_detector=liveness_detector
    )
    reporter = _TrackReporter(display_name, gallery_provider, tracker.linker, threshold)
    frames = reader.read_frames() if reader else read_frames(source, SAMPLE_INTERVAL_SECONDS)
    for closed_tracks in tracker.track_frames(frames):
        if not (tracks := closed_tracks + tracker.linker.open_tracks):
            continue
        snapshot = _wait_for_snapshot(gallery_provider, pipeline.spec)
        for track in tracks:
            reporter.update_track(track, snapshot)
            if reader and reader.get_elapsed_seconds() - track.end > MAX_ROW_DELAY_SECONDS:
                continue
            if (row := reporter.pop_new_row(track, is_closed=track in closed_tracks)) is not None:
                yield row


def _wait_for_snapshot(gallery_provider: GalleryProvider, spec: ModelSpec) -> Snapshot:
    """Return the current snapshot, waiting while the file is missing, empty or half written."""
    has_notified = False
    while True:
        stat_signature = _read_stat_signature(gallery_provider)
        try:
            return gallery_provider.get_snapshot()
        except GalleryError as error:
            is_intact = stat_signature and stat_signature == _read_stat_signature(gallery_provider)
            if isinstance(error, EmptyGalleryError) and (
                is_intact or gallery_provider.path is None
            ):
                return gallery_provider.get_snapshot_or_empty(spec)
            if not has_notified:
                gallery_provider.session.observer.note(f"Waiting for a readable gallery. {error}")
                has_notified = True
        time.sleep(GALLERY_POLL_SECONDS)


def _read_stat_signature(gallery_provider: GalleryProvider) -> tuple[int, int] | None:
    """Return the gallery file's size and modification time, or None if it is missing or empty."""
    with suppress(OSError):
        if gallery_provider.path and (status := gallery_provider.path.stat()).st_size:
            return status.st_size, status.st_mtime_ns
    return None


def _is_spoof_row(row: Row | None) -> bool:
    return row is not None and row.reason_code == "spoof"


class _TrackReporter:
    """Decides when to match each track, and which results to report."""

    def __init__(
        self,
        path: str,
        gallery_provider: GalleryProvider,
        linker: TrackLinker,
        threshold: float | None,
    ) -> None:
        self._path, self._session = path, gallery_provider.session
        self._linker, self._threshold = linker, threshold
        self._states: WeakKeyDictionary[Track, _TrackState] = WeakKeyDictionary()

    def update_track(self, track: Track, snapshot: Snapshot) -> None:
        """Match the track if it is new, the gallery changed, or a better frame justifies it."""
        state = self._states.setdefault(track, _TrackState())
        if state.snapshot is None or state.snapshot.search is not snapshot.search:
            state = self._states[track] = _TrackState(snapshot, reported_row=state.reported_row)
        if track.liveness and not track.liveness.is_live:
            if state.row:  # A match expires, and must be repeated on the next live frames.
                state.row, state.attempt_count = None, state.attempt_count - 1
            return
        quality_score = track.keyframes[0].face.quality_score
        # The last attempt is reserved for a much better frame, as when someone walks up to a door.
        is_last_attempt = state.attempt_count == MAX_ATTEMPT_COUNT - 1
        min_ratio = RETRY_QUALITY_RATIO ** (3 if is_last_attempt else 1)
        can_retry = state.attempt_count < MAX_ATTEMPT_COUNT and track.is_usable
        is_improved = quality_score > min_ratio * state.quality_score
        if state.row is None or (not state.row and can_retry and is_improved):
            state.row = self._match_track(track, snapshot)
            if track.is_usable:
                state.attempt_count += 1
                state.quality_score = quality_score

    def pop_new_row(self, track: Track, *, is_closed: bool) -> Row | None:
        """Return the track's row if it is decided and differs from the last one returned."""
        state = self._states[track]
        previous_row = state.reported_row
        if track.liveness and not track.liveness.is_live:
            row = self._build_not_live_row(track, track.liveness, is_closed=is_closed)
        else:
            row = self._get_decided_row(track, is_closed=is_closed)
        if row is None:
            return None
        is_same_name = previous_row is not None and previous_row.name == row.name
        if is_same_name and _is_spoof_row(previous_row) == _is_spoof_row(row):
            return None
        clock = datetime.now().astimezone().isoformat(timespec="milliseconds")
        state.reported_row = replace(row, end=round(track.end, 3), clock=clock)
        return state.reported_row

    def _get_decided_row(self, track: Track, *, is_closed: bool) -> Row | None:
        row = self._states[track].row
        is_decided = row or is_closed or track.end - track.start >= UNKNOWN_TIMEOUT_SECONDS
        if row is None or not is_decided:
            return None
        return replace(row, liveness=track.liveness.min_probability) if track.liveness else row

    def _build_not_live_row(
        self, track: Track, window: LivenessWindow, *, is_closed: bool
    ) -> Row | None:
        """Return an unknown row if the track became a spoof, or stayed undecided for too long."""
        state = self._states[track]
        is_overdue = is_closed or track.end - track.start >= LIVENESS_TIMEOUT_SECONDS
        is_new_spoof = window.is_spoof and not _is_spoof_row(state.reported_row)
        if not (is_new_spoof or (is_overdue and state.reported_row is None)):
            return None
        assert state.snapshot is not None
        row = apply_liveness(
            self._match_track(track, state.snapshot), window.min_probability, "unknown"
        )
        if not is_live(window.min_probability):
            return row
        reason = f"the liveness check needs {WINDOW_FRAME_COUNT} consecutive frames of the face"
        return replace(row, status="unknown", name=None, reason=reason, reason_code="too_brief")

    def _match_track(self, track: Track, snapshot: Snapshot) -> Row:
        face = self._linker.aggregate_track(track)
        policy = snapshot.create_policy(self._threshold, attempt_count=MAX_ATTEMPT_COUNT)
        if snapshot.settings.spec != self._linker.spec:
            face = recompute_embedding(face, snapshot.settings.spec, self._session)
        [(decision, neighbors)] = decide_faces([face], snapshot, policy, self._session)
        return build_face_row(
            self._path, face, policy=policy, decision=decision, nearest=neighbors[:1]
        )
