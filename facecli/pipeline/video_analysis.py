"""The tracking loop, for video files and live streams. Its memory use is constant."""

import math
from collections.abc import Callable, Iterable, Iterator

from facecli.detection.liveness import LivenessDetector
from facecli.embedding.records import NO_FACE, AlignedFace, SampleRejection, SourceAnalysis
from facecli.errors import PhotoError
from facecli.media.image import DecodedImage
from facecli.media.source import MediaSource
from facecli.media.video.decoder import VideoFrame
from facecli.media.video.reader import read_frames
from facecli.parallel import map_ordered
from facecli.pipeline.face_pipeline import Pipeline, add_liveness, align_face
from facecli.tracking.tracklets import MotionDetector, Tracklet, TrackletBuilder
from facecli.tracking.tracks import MAX_GAP_SECONDS, Keyframe, Track, TrackLinker

SAMPLE_INTERVAL_SECONDS = 0.25  # a face in view for half a second is in two sampled frames
TRACKLET_SECONDS = 1.0  # the interval between embeddings of a continuously visible face

# Completed tracklets, and the earliest time at which a later one can start.
type _TrackletBatch = tuple[list[Tracklet], float]


def detect_faces(
    frame: VideoFrame, pipeline: Pipeline, liveness_detector: LivenessDetector | None = None
) -> list[AlignedFace]:
    """Detect and align the faces in `frame`, which is assumed to be upright."""
    pipeline.load_models()
    image = DecodedImage(frame.to_image(), is_upright=True)
    faces = (align_face(detection, image) for detection in pipeline.detect_faces(image))
    return [add_liveness(face, image, liveness_detector) for face in faces]


class FaceTracker:
    """Detects, associates and links the faces of one source.

    Args:
        pipeline: The detector and encoder.
        tracklet_seconds: How often a continuously visible face is embedded.
        job_count: The number of worker threads. With 1, no frame is read ahead.
        keep_trajectories: Record each track's box in every sampled frame.
        liveness_detector: Checks every face in every sampled frame. It requires a `job_count` of 1.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        tracklet_seconds: float,
        job_count: int = 1,
        keep_trajectories: bool = False,
        liveness_detector: LivenessDetector | None = None,
    ) -> None:
        self._liveness_detector = liveness_detector
        self._pipeline, self._job_count = pipeline, job_count
        self._builder, self._motion_detector = TrackletBuilder(tracklet_seconds), MotionDetector()
        self.linker = TrackLinker(pipeline, keep_trajectories=keep_trajectories)

    def track_frames(self, frames: Iterable[VideoFrame | None]) -> Iterator[list[Track]]:
        """After each frame, yield the tracks that closed. The rest are in `linker.open_tracks`.

        Args:
            frames: In time order. None is a break in the source, which closes every track.

        Raises:
            PhotoError: From `frames`, after every track has been closed and yielded.
        """
        batches = self._build_tracklets(frames)
        for tracklets, next_start in self._map_items(self._embed_batch, batches):
            for tracklet, keyframe in tracklets:
                self.linker.add_tracklet(tracklet, keyframe)
            yield self.linker.close_tracks(next_start)

    def _build_tracklets(self, frames: Iterable[VideoFrame | None]) -> Iterator[_TrackletBatch]:
        builder, previous_end = self._builder, math.inf
        faces: list[AlignedFace] = []

        def needs_detection(frame: VideoFrame) -> bool:
            # A liveness result is never reused, since one frame would then count as several.
            has_motion = self._motion_detector.detect_motion(frame.pixels)
            return has_motion or bool(faces and self._liveness_detector)

        inputs = ((frame, frame is not None and needs_detection(frame)) for frame in frames)
        try:
            for interval, detected_faces in self._map_items(self._detect_if_needed, inputs):
                if interval is None or interval[0] > previous_end + MAX_GAP_SECONDS:
                    yield builder.flush_tracklets(), math.inf
                if interval is not None:
                    time, previous_end = interval
                    faces = faces if detected_faces is None else detected_faces
                    completed = builder.add_frame(time, previous_end, faces)
                    yield completed, min(previous_end, builder.earliest_pending_start)
        except PhotoError:
            yield builder.flush_tracklets(), math.inf
            raise
        yield builder.flush_tracklets(), math.inf

    def _detect_if_needed(
        self, item: tuple[VideoFrame | None, bool]
    ) -> tuple[tuple[float, float] | None, list[AlignedFace] | None]:
        """Return the frame's interval and faces, but not its pixels, which are freed here."""
        frame, is_needed = item
        if frame is None:
            return None, None
        faces = detect_faces(frame, self._pipeline, self._liveness_detector) if is_needed else None
        return (frame.time, frame.end), faces

    def _embed_batch(
        self, batch: _TrackletBatch
    ) -> tuple[list[tuple[Tracklet, Keyframe | None]], float]:
        tracklets, next_start = batch
        embedded_tracklets = [
            (tracklet, self.linker.embed_tracklet(tracklet) if tracklet.has_motion else None)
            for tracklet in tracklets
        ]
        return embedded_tracklets, next_start

    def _map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._job_count == 1:
            return map(function, items)
        return map_ordered(function, items, self._job_count, prefetch_count=2)


def analyze_video(
    source: MediaSource, pipeline: Pipeline, job_count: int, *, keep_trajectories: bool
) -> Iterator[SourceAnalysis]:
    """Yield each track's face soon after the track closes, then an analysis with `is_last`.

    Args:
        source: A video file. A decoding error becomes the rejection of the last analysis.
        pipeline: The detector and encoder.
        job_count: The number of worker threads.
        keep_trajectories: Record each track's box in every sampled frame.
    """
    tracker = FaceTracker(
        pipeline,
        tracklet_seconds=TRACKLET_SECONDS,
        job_count=job_count,
        keep_trajectories=keep_trajectories,
    )
    rejection: SampleRejection | None = NO_FACE
    try:
        for tracks in tracker.track_frames(read_frames(source.path, SAMPLE_INTERVAL_SECONDS)):
            if tracks:
                rejection = None
                tracks.sort(key=lambda track: (track.start, track.keyframes[0].face.box))
                faces = tuple(map(tracker.linker.aggregate_track, tracks))
                yield SourceAnalysis(source, faces, is_last=False)
    except PhotoError as error:
        rejection = SampleRejection("error", str(error))
    yield SourceAnalysis(source, sample_rejection=rejection)
