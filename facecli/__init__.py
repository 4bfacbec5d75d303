"""Face enrollment, verification and identification that runs on the local machine."""

from facecli.errors import (
    EmptyGalleryError,
    FacecliError,
    GalleryError,
    IndexFileError,
    MissingLabelsError,
    ModelError,
    OutputError,
    PhotoError,
    TooFewFacesError,
)

# These imports are lazy, so that `facecli --help` loads neither NumPy nor the models' runtime.
lazy from facecli.api import Recognizer
lazy from facecli.evaluation.results import Evaluation, HardPair, Identification, Verification
lazy from facecli.gallery.people import GallerySummary
lazy from facecli.matching.trained_matcher import ErrorRates
lazy from facecli.training.inspect_eigenfaces import EigenfacesReport
lazy from facecli.training.train import GalleryMetrics
lazy from facecli.types import (
    Box,
    Candidate,
    DetectedFace,
    DetectionRow,
    EnrolledPerson,
    Observer,
    Presence,
    Row,
)

__version__ = "3.0.0"
__all__ = [
    "Box",
    "Candidate",
    "DetectedFace",
    "DetectionRow",
    "EigenfacesReport",
    "EmptyGalleryError",
    "EnrolledPerson",
    "ErrorRates",
    "Evaluation",
    "FacecliError",
    "GalleryError",
    "GalleryMetrics",
    "GallerySummary",
    "HardPair",
    "Identification",
    "IndexFileError",
    "MissingLabelsError",
    "ModelError",
    "Observer",
    "OutputError",
    "PhotoError",
    "Presence",
    "Recognizer",
    "Row",
    "TooFewFacesError",
    "Verification",
]
