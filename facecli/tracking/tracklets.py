"""Frame-to-frame face association by position and thumbnail, which needs no encoder."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.embedding.alignment import compute_thumbnail
from facecli.embedding.records import AlignedFace, compute_quality_score
from facecli.types import Box

# Two people rarely reach this correlation, and a missed association costs only one embedding.
MIN_THUMBNAIL_CORRELATION = 0.78
MAX_DISPLACEMENT = 1.0  # in face sizes, between two sampled frames
DURATION_TOLERANCE_SECONDS = 0.05  # sampled frames do not fall exactly on the interval
MOTION_GRID_SIDE = 96  # cells
MAX_STATIC_DIFFERENCE = 6  # in 8-bit pixel values, of any cell in a static scene


@dataclass(eq=False)
class Tracklet:
    """A short run of one face in consecutive sampled frames. Only its best frame is embedded.

    Attributes:
        predecessor: The tracklet that this one continues without a gap.
        has_motion: False if every frame is a repeat of the predecessor's last.
        liveness: Each frame's probability of a live face, if liveness is checked.
    """

    start: float
    end: float
    best_face: AlignedFace
    best_time: float
    last_face: AlignedFace
    last_thumbnail: FloatArray
    predecessor: Tracklet | None = None
    trajectory: list[tuple[float, Box]] = field(default_factory=list)
    has_motion: bool = False
    liveness: list[float] = field(default_factory=list)


def _compute_quality_score(face: AlignedFace) -> float:
    return compute_quality_score(face.quality, face.detection.confidence)


class TrackletBuilder:
    """Greedy association by center distance and thumbnail correlation.

    Args:
        max_seconds: The duration at which a tracklet completes, so its identity is checked again.
    """

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._active: list[Tracklet] = []
        self._completed: set[Tracklet] = set()  # active ones that were already returned

    def add_frame(self, time: float, end: float, faces: list[AlignedFace]) -> list[Tracklet]:
        """Add the faces visible from `time` to `end`, and return the tracklets that completed."""
        thumbnails = [compute_thumbnail(face.crop) for face in faces]
        matches = self._match_faces(faces, thumbnails)
        lost = [t for t in self._active if t not in matches.values() and t not in self._completed]
        active, completed = [], []
        for face_index, (face, face_thumbnail) in enumerate(zip(faces, thumbnails)):
            tracklet = previous = matches.get(face_index)
            if tracklet is None or tracklet in self._completed:
                tracklet = Tracklet(
                    start=time,
                    end=end,
                    best_face=face,
                    best_time=time,
                    last_face=face,
                    last_thumbnail=face_thumbnail,
                    predecessor=previous,
                )
            tracklet.has_motion |= previous is None or face is not previous.last_face
            if _compute_quality_score(face) > _compute_quality_score(tracklet.best_face):
                tracklet.best_face, tracklet.best_time = face, time
            tracklet.end, tracklet.last_face, tracklet.last_thumbnail = end, face, face_thumbnail
            tracklet.trajectory.append((time, face.box))
            if face.liveness is not None:
                tracklet.liveness.append(face.liveness)
            active.append(tracklet)
            if end - tracklet.start >= self._max_seconds - DURATION_TOLERANCE_SECONDS:
                completed.append(tracklet)
        self._active, self._completed = active, set(completed)
        return lost + completed

    def flush_tracklets(self) -> list[Tracklet]:
        return self.add_frame(0, 0, [])

    @property
    def earliest_pending_start(self) -> float:
        return min((t.start for t in self._active if t not in self._completed), default=math.inf)

    def _match_faces(
        self, faces: list[AlignedFace], thumbnails: list[FloatArray]
    ) -> dict[int, Tracklet]:
        """Return the active tracklet that each face continues, by face index."""
        costs = []
        for tracklet_index, tracklet in enumerate(self._active):
            previous = tracklet.last_face.detection
            for face_index, (face, face_thumbnail) in enumerate(zip(faces, thumbnails)):
                current = face.detection
                face_size = max(previous.size, current.size)
                distance = math.dist(current.center, previous.center) / face_size
                if distance >= MAX_DISPLACEMENT:
                    continue
                correlation = float(face_thumbnail @ tracklet.last_thumbnail)
                if correlation >= MIN_THUMBNAIL_CORRELATION:
                    costs.append((distance - correlation, face_index, tracklet_index))
        matches: dict[int, Tracklet] = {}
        for _, face_index, tracklet_index in sorted(costs):
            if face_index not in matches and self._active[tracklet_index] not in matches.values():
                matches[face_index] = self._active[tracklet_index]
        return matches


class MotionDetector:
    """Compares each frame with the last one in which it detected motion."""

    def __init__(self) -> None:
        self._reference: tuple[tuple[int, ...], np.ndarray] | None = None

    def detect_motion(self, pixels: ImageArray) -> bool:
        sampled = cv2.resize(pixels, (4 * MOTION_GRID_SIDE,) * 2, interpolation=cv2.INTER_NEAREST)
        cells = cv2.resize(sampled, (MOTION_GRID_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        if self._reference is not None:
            shape, reference_cells = self._reference
            difference = cv2.absdiff(cells, reference_cells).max()
            if shape == pixels.shape and difference <= MAX_STATIC_DIFFERENCE:
                return False
        self._reference = pixels.shape, cells
        return True
