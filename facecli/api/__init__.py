"""`Recognizer`, the library's public interface. Each command is a thin call into it."""

from facecli.api.management import ManagementMixin
from facecli.api.recognition import RecognitionMixin
from facecli.api.redaction import RedactionMixin
from facecli.api.training import TrainingMixin


class Recognizer(ManagementMixin, RecognitionMixin, RedactionMixin, TrainingMixin):
    """A gallery of enrolled people, and the models that recognize them.

    Keep one instance, so that the models load once; threads may share it. Each call sees the
    gallery's current contents. As a context manager, it closes the gallery file on exit.

    An image is a path, bytes, a binary file object, a Pillow image, or an array of shape
    (height, width) or (height, width, channels). Every method raises `FacecliError`, or a
    subclass, for an invalid argument, an unusable gallery or an unavailable model.

    Example:
        >>> recognizer = Recognizer("office.gallery")
        >>> rows = recognizer.enroll("sample_gallery/people")
        >>> bool(recognizer.verify("person-a", "sample_gallery/visitors/person-a.png"))
        True
    """
