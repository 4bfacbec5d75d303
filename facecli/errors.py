"""The exception hierarchy. A message gives the cause and, if there is one, the next step."""


class FacecliError(Exception):
    """The base class of all expected failures, which the user can correct."""


class PhotoError(FacecliError):
    """An input could not be read or decoded as an image or a video."""


class GalleryError(FacecliError):
    """A gallery is missing, corrupt or not writable."""


class EmptyGalleryError(GalleryError):
    """The gallery does not exist, or no person is enrolled in it."""


class IndexFileError(FacecliError):
    """An index file is corrupt or not writable."""


class OutputError(FacecliError):
    """An output is unusable for every file, so the run cannot continue."""


class ModelError(FacecliError):
    """A model cannot be downloaded, loaded or run."""


class MissingLabelsError(FacecliError):
    """No person name can be derived from the directory names or file names."""


class TooFewFacesError(FacecliError):
    """There are too few labeled faces for training or evaluation."""
