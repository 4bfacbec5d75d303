"""Selection of the target face in an image that may contain several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from facecli.detection.base import Detection, filter_foreground, select_face
from facecli.embedding.records import NO_FACE, SampleRejection
from facecli.errors import FacecliError
from facecli.formatting import format_count
from facecli.hints import Argument, add_hints
from facecli.media.orientation import NormalizedBox
from facecli.options import Pick, validate_arguments

if TYPE_CHECKING:
    from facecli.media.image import DecodedImage

# The overlap coefficient above which a tagged region refers to a detection.
MIN_REGION_OVERLAP = 0.5


@dataclass(frozen=True)
class FaceSelector:
    """The criterion that selects one face of an image. The default selects the dominant face.

    Attributes:
        pick: Decides among several foreground faces of which none is dominant.
        face_number: The face's 1-based position from the left.
        region_box: A tagged region that contains the face.

    Raises:
        FacecliError: `pick` or `face_number` is invalid, or both are given.
    """

    pick: Pick | None = None
    face_number: int | None = None
    region_box: NormalizedBox | None = None

    def __post_init__(self) -> None:
        validate_arguments(pick=self.pick, face=self.face_number)
        if self.pick and self.face_number:
            raise FacecliError(
                f"{Argument('face', self.face_number)} and {Argument('pick', self.pick)} each "
                "select a face: give only one of them."
            )

    @property
    def is_in_foreground(self) -> bool:
        """Whether only a foreground face can be selected, so that detection may skip the others."""
        return not (self.face_number or self.region_box)

    def find_candidates(
        self, detections: Sequence[Detection], image: DecodedImage
    ) -> list[Detection] | SampleRejection:
        """Return the eligible ones of `detections`, which must be sorted from left to right."""
        if not detections:
            return NO_FACE
        if self.face_number and self.face_number > len(detections):
            face_count = format_count(len(detections), "face")
            reason = f"there is no face {self.face_number}, as it shows {face_count}"
            return SampleRejection("no_such_face", reason)
        if self.face_number:
            return [detections[self.face_number - 1]]
        if self.region_box:
            return _find_in_region(self.region_box, detections, image)
        return filter_foreground(detections)

    def select_candidate(
        self, candidates: Sequence[Detection], image: DecodedImage
    ) -> Detection | SampleRejection:
        """Return one of the results of `find_candidates`, or a rejection if it is ambiguous."""
        if selected := select_face(candidates, image, self.pick):
            return selected
        reason = add_hints(
            f"there are several faces ({len(candidates)}) and none is dominant",
            "crop the image",
            t"use {Argument('pick')}",
            t"use {Argument('face')}",
        )
        return SampleRejection("multiple_faces", reason)


def _find_in_region(
    region_box: NormalizedBox, detections: Sequence[Detection], image: DecodedImage
) -> list[Detection] | SampleRejection:
    """Return the overlapping detection whose box has the least L1 distance to `region_box`."""

    def normalize_box(detection: Detection) -> NormalizedBox:
        left, top, width, height = detection.compute_box(image)
        return NormalizedBox(
            left / image.width, top / image.height, width / image.width, height / image.height
        )

    def compute_box_distance(detection: Detection) -> float:
        return sum(abs(a - b) for a, b in zip(normalize_box(detection), region_box))

    overlapping_detections = [
        detection
        for detection in detections
        if normalize_box(detection).compute_overlap_coefficient(region_box) > MIN_REGION_OVERLAP
    ]
    if not overlapping_detections:
        return SampleRejection("no_face", "no face was found where it is tagged")
    return [min(overlapping_detections, key=compute_box_distance)]
