"""Linking tracklets into tracks: one person, from entering the view until leaving it.

A track's liveness is decided from its latest consecutive frames.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from facecli.arrays import FloatArray, l2_normalize
from facecli.detection.liveness import is_live
from facecli.embedding.base import Encoder
from facecli.embedding.quality import PROBE_QUALITY
from facecli.embedding.records import AlignedFace, AnalyzedFace, TrackInterval
from facecli.embedding.spec import ModelSpec
from facecli.matching.scores import compute_aggregation_scale, scale_embeddings
from facecli.tracking.tracklets import Tracklet
from facecli.types import Box

WINDOW_FRAME_COUNT = 4  # 0.6 s in `watch`; the model's authors recommend 3 to 5 consecutive frames

MAX_KEYFRAME_COUNT = 5
MAX_GAP_SECONDS = 1.5  # a face that is lost for longer starts a new track
TIME_TOLERANCE_SECONDS = 1e-6
MIN_KEYFRAME_QUALITY_RATIO = 0.8  # to the best keyframe's score; a worse one only adds noise


class LivenessWindow:
    """The liveness probabilities of a track's latest `WINDOW_FRAME_COUNT` frames.

    The track is live if all of them pass, a spoof if all of them fail, and otherwise undecided.
    """

    def __init__(self) -> None:
        self._probabilities: deque[float] = deque(maxlen=WINDOW_FRAME_COUNT)

    def add_frames(self, probabilities: Iterable[float]) -> None:
        self._probabilities.extend(probabilities)

    @property
    def min_probability(self) -> float:
        return min(self._probabilities)

    @property
    def is_live(self) -> bool:
        return len(self._probabilities) == WINDOW_FRAME_COUNT and is_live(self.min_probability)

    @property
    def is_spoof(self) -> bool:
        is_full = len(self._probabilities) == WINDOW_FRAME_COUNT
        return is_full and not is_live(max(self._probabilities))


@dataclass(frozen=True)
class Keyframe:
    """The embedded best frame of a tracklet."""

    face: AnalyzedFace
    time: float
    unit_vector: FloatArray

    @property
    def is_usable(self) -> bool:
        return not self.face.quality.get_rejection_reason(PROBE_QUALITY)


@dataclass(eq=False)
class Track:
    """One person's linked tracklets.

    Attributes:
        start: The time of the first frame, in seconds.
        end: When the last frame ends, in seconds.
        keyframes: The best `MAX_KEYFRAME_COUNT`, in descending quality.
        trajectory: The time and box of each sampled frame, if trajectories are kept.
        frame_count: The number of sampled frames.
        liveness: The latest frames' liveness, or None if it is not checked.
    """

    start: float
    end: float
    keyframes: list[Keyframe] = field(default_factory=list)
    trajectory: list[tuple[float, Box]] = field(default_factory=list)
    frame_count: int = 0
    liveness: LivenessWindow | None = None

    @property
    def is_usable(self) -> bool:
        return self.keyframes[0].is_usable

    def compute_similarity(self, keyframe: Keyframe) -> float:
        """Return the cosine to the best keyframes. The latest ones would let the identity drift."""
        template = np.sum([stored.unit_vector for stored in self.keyframes], axis=0)
        return float(keyframe.unit_vector @ l2_normalize(template))

    def update_liveness(self, probabilities: list[float], *, is_continuous: bool) -> None:
        """Add a tracklet's liveness `probabilities`, before its keyframe is added.

        Earlier keyframes are kept only while the track stays live. So identity and liveness come
        from the same frames, and a print cannot be combined with an earlier or later live face.

        Args:
            probabilities: One for each frame.
            is_continuous: False after a gap, which restarts the window.
        """
        if self.liveness is None or not is_continuous:
            self.liveness = LivenessWindow()
        was_live = self.liveness.is_live
        self.liveness.add_frames(probabilities)
        if not (was_live and self.liveness.is_live):
            self.keyframes.clear()


class FaceEmbedder(Protocol):
    """The part of `Pipeline` that `TrackLinker` needs."""

    spec: ModelSpec

    @property
    def encoder(self) -> Encoder: ...

    def embed_face(self, face: AlignedFace) -> AnalyzedFace: ...


class TrackLinker:
    """Maintains the open tracks of one video.

    Args:
        embedder: Its encoder's `tracking_cosines` are the thresholds to link and to split tracks.
        keep_trajectories: Record each track's box in every sampled frame.
    """

    def __init__(self, embedder: FaceEmbedder, *, keep_trajectories: bool = False) -> None:
        self._embedder, self._keep_trajectories = embedder, keep_trajectories
        self._link_threshold, self._split_threshold = embedder.spec.encoder_class.tracking_cosines
        self._track_by_tracklet: WeakKeyDictionary[Tracklet, Track] = WeakKeyDictionary()
        self.spec = embedder.spec
        self.open_tracks: list[Track] = []

    def embed_tracklet(self, tracklet: Tracklet) -> Keyframe:
        """Run the encoder on the tracklet's best frame. Thread-safe."""
        face = self._embedder.embed_face(tracklet.best_face)
        return Keyframe(
            face, tracklet.best_time, l2_normalize(scale_embeddings([face.embedding])[0])
        )

    def add_tracklet(self, tracklet: Tracklet, keyframe: Keyframe | None) -> None:
        """Extend or start a track. `keyframe` is None for a tracklet without motion."""
        previous = tracklet.predecessor and self._track_by_tracklet.get(tracklet.predecessor)
        tracklet.predecessor = None  # or a long track would keep every tracklet alive
        if previous not in self.open_tracks:
            previous, keyframe = None, keyframe or self.embed_tracklet(tracklet)
        track = self._find_track(tracklet, keyframe, previous) if keyframe else previous
        if track is None:
            self.open_tracks.append(track := Track(tracklet.start, tracklet.end))
        track.end = max(track.end, tracklet.end)
        track.frame_count += len(tracklet.trajectory)
        if self._keep_trajectories:
            track.trajectory += tracklet.trajectory
        if keyframe:
            if tracklet.liveness:
                track.update_liveness(tracklet.liveness, is_continuous=track is previous)
            track.keyframes.append(keyframe)
            track.keyframes.sort(key=lambda frame: (not frame.is_usable, -frame.face.quality_score))
            del track.keyframes[MAX_KEYFRAME_COUNT:]
        self._track_by_tracklet[tracklet] = track

    def close_tracks(self, next_start: float) -> list[Track]:
        """Remove and return the tracks that no tracklet from `next_start` seconds on can extend.

        A track of a single unusable frame is discarded.
        """
        closed = [track for track in self.open_tracks if track.end + MAX_GAP_SECONDS < next_start]
        self.open_tracks = [track for track in self.open_tracks if track not in closed]
        return [track for track in closed if track.is_usable or track.frame_count > 1]

    def aggregate_track(self, track: Track) -> AnalyzedFace:
        """Combine the best keyframes into one embedding, so that a track is one match attempt."""
        best = track.keyframes[0]
        min_quality_score = MIN_KEYFRAME_QUALITY_RATIO * best.face.quality_score
        faces = [keyframe.face for keyframe in track.keyframes]
        faces = [face for face in faces if face.quality_score >= min_quality_score]
        crop, encoder = best.face.crop, self._embedder.encoder
        assert crop is not None
        features = [face.features for face in faces if face.features is not None]
        if encoder.uses_flip_tta:
            features.append(encoder.extract_features(crop[:, ::-1]))
        embedding = encoder.build_embedding(features, crop, best.face.quality.quality_scale)
        # Frames are far more correlated than separate images, so their mean gains less.
        embedding = replace(
            embedding,
            distance_scale=embedding.distance_scale * compute_aggregation_scale(len(faces)) ** 0.25,
        )
        interval = TrackInterval(track.start, track.end, best.time, tuple(track.trajectory))
        return replace(best.face, embedding=embedding, tta_embedding=embedding, interval=interval)

    def _find_track(
        self, tracklet: Tracklet, keyframe: Keyframe, previous: Track | None
    ) -> Track | None:
        """Continue `previous` unless the embedding differs; otherwise link by embedding alone."""
        if previous and not (keyframe.is_usable and previous.is_usable):
            return previous
        if previous and previous.compute_similarity(keyframe) >= self._split_threshold:
            return previous
        if not keyframe.is_usable:
            return None
        candidates = [
            track
            for track in self.open_tracks
            if track.is_usable and track.end <= tracklet.start + TIME_TOLERANCE_SECONDS
        ]
        nearest = max(
            candidates, key=lambda track: track.compute_similarity(keyframe), default=None
        )
        is_linked = nearest and nearest.compute_similarity(keyframe) >= self._link_threshold
        return nearest if is_linked else None
