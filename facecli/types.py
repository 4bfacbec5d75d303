"""Public result types, and the observer interface for warnings and progress."""

from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from facecli.arrays import FloatArray

Status = Literal[
    "match",
    "no_match",
    "unknown",
    "no_face",
    "error",
    "enrolled",
    "unchanged",
    "skipped",
    "rejected",
    "restored",
    "redacted",
    "kept",
]
# A reason without a code of its own has its row's status as the code.
ReasonCode = (
    Status
    | Literal["too_small", "too_blurred", "not_a_face", "multiple_faces", "no_such_face"]
    | Literal["ambiguous", "other_person", "possible_relative", "spoof", "too_brief"]
    | Literal["young_face", "occluded", "blurred", "low_resolution", "poor_lighting"]
    | Literal["near_miss", "indistinct"]
    | Literal["missing_label", "removed", "label_conflict", "duplicate_identity"]
)


class Reason(NamedTuple):
    """The `reason_code` and `reason` of a row."""

    code: ReasonCode
    message: str


class Box(NamedTuple):
    """A bounding box in pixels of the full-size image, after its EXIF orientation is applied."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True)
class Candidate:
    """An enrolled person and their similarity score to a face."""

    name: str
    score: float


@dataclass(frozen=True)
class Row:
    """The result for one face, one track in a video, or a file that has no usable face.

    A row is true only if its status is "match", "enrolled" or "unchanged".

    Attributes:
        path: The input's path, or "<picture N>" for the Nth input if it is in memory.
        status: The outcome.
        name: The matched or enrolled person.
        score: The similarity to the best candidate; 1 is identical.
        threshold: The score that this face needed, with every margin. None if no score would do.
        box: The face's bounding box.
        reason: An explanation of the status, for people to read.
        candidates: The most similar enrolled people, best first.
        distance: The squared distance, from `verify` and `compare`.
        group: The group's number, from `group`; 1 is the largest.
        start: The start of a track, in seconds into the video.
        end: The end of a track, in seconds.
        time: The time of the frame that `box` refers to, in seconds.
        clock: The wall-clock time in ISO 8601, from `watch`.
        reason_code: A stable identifier of `reason`.
        group_directory: The directory of the group's crops, from `group` with `out`.
        duplicate_of: The file in which this face is already counted, from `group`.
        taken: The file's capture date in ISO 8601, from `identify` and `group`.
        liveness: The probability of a live face, from `verify` and `watch` with `liveness`.
        output: The path of the copy, from `redact`.
    """

    path: str
    status: Status
    name: str | None = None
    score: float | None = None
    threshold: float | None = None
    box: Box | None = None
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    distance: float | None = None
    group: int | None = None
    start: float | None = None
    end: float | None = None
    time: float | None = None
    clock: str | None = None
    reason_code: ReasonCode | None = None
    group_directory: str | None = None
    duplicate_of: str | None = None
    taken: str | None = None
    liveness: float | None = None
    output: str | None = None
    # Not a field, so that it is never printed, compared or exported; `replace` still keeps it.
    _embedding: InitVar[FloatArray | None] = None

    def __post_init__(self, _embedding: FloatArray | None) -> None:
        vars(self)["_embedding"] = _embedding
        if self.reason and not self.reason_code:
            vars(self)["reason_code"] = self.status

    def get_embedding(self) -> FloatArray | None:
        """Return a matched face's unit embedding, by which `summary` finds near-duplicates."""
        embedding: FloatArray | None = vars(self)["_embedding"]
        return embedding

    def __bool__(self) -> bool:
        """Return whether the row is a success, so that `if recognizer.verify(...)` is safe."""
        return self.status in ("match", "enrolled", "unchanged")


@dataclass(frozen=True, eq=False)
class DetectedFace:
    """A face from `Recognizer.detect`.

    Attributes:
        box: The bounding box.
        landmarks: The (x, y) of both eyes, the nose tip and both mouth corners, in pixels like
            `box`.
        confidence: The detector's confidence. Its scale depends on the detector.
        encoding: The embedding, a float32 unit vector of shape (n_dimensions,).
        doubt: The distance scale. Two faces score 1 - (1 - cosine) * both distance scales.
    """

    box: Box
    landmarks: tuple[tuple[float, float], ...]
    confidence: float
    encoding: FloatArray
    doubt: float


@dataclass(frozen=True, eq=False)
class DetectionRow:
    """A result of `Recognizer.detect_all`: a face, a video track, or a file that has neither.

    Attributes:
        path: The input's path, or "<picture N>" for the Nth input if it is in memory.
        status: The outcome. Only a "detected" row has a face.
        face: The 1-based number that the `face` argument of other methods takes. Faces are
            numbered from the left, and tracks in the order of `identify`'s rows.
        box: The bounding box.
        confidence: The detector's confidence. Its scale depends on the detector.
        landmarks: As in `DetectedFace`.
        reason: Why the file gave no face.
        embedding: With `embeddings`: a float32 unit vector of shape (n_dimensions,).
        distance_scale: With `embeddings`: the same as `DetectedFace.doubt`.
        crop: With `crops`: the path of the face's JPEG.
        start: The start of a track, in seconds into the video.
        end: The end of a track, in seconds.
        time: The time of the frame that `box` refers to, in seconds.
    """

    path: str
    status: Literal["detected", "no_face", "error"]
    face: int | None = None
    box: Box | None = None
    confidence: float | None = None
    landmarks: tuple[tuple[float, float], ...] | None = None
    reason: str | None = None
    embedding: FloatArray | None = None
    distance_scale: float | None = None
    crop: str | None = None
    start: float | None = None
    end: float | None = None
    time: float | None = None


class EnrolledPerson(NamedTuple):
    """A person in the gallery, and the number of their enrolled images."""

    name: str
    photos: int


@dataclass(frozen=True)
class Presence:
    """How often and when one person was identified.

    Attributes:
        name: The person.
        count: The number of their faces in images plus their tracks in videos.
        first_path: The first file that shows them.
        last_path: The last file that shows them.
        first_taken: The earliest capture date, in ISO 8601.
        last_taken: The latest capture date.
        start: When they first appear, in seconds into the first video.
        end: When they last appear, in seconds into the last video.
        seconds: Their total time in view, in all videos.
    """

    name: str
    count: int
    first_path: str
    last_path: str
    first_taken: str | None
    last_taken: str | None
    start: float | None
    end: float | None
    seconds: float | None


class Observer:
    """Receives warnings and progress. Every hook does nothing unless a subclass overrides it.

    Attributes:
        counts_first: Whether to list directories before the work starts, so that `begin`
            receives the total.
    """

    counts_first = False

    def note(self, message: str) -> None:
        """Receive a warning that does not stop the work."""

    def begin(self, task: str, photos: int | None) -> None:
        """Receive the name of a new task, and its total number of files if that is known."""

    def advance(self, photos: int) -> None:
        """Receive the number of files that were completed since the last call."""

    def download(self, name: str, done: int, total: int) -> None:
        """Receive the progress of the model file `name`: `done` of `total` bytes."""
