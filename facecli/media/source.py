"""One representation for every image input: a path, bytes, a file object, an image or an array."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from facecli.errors import FacecliError, PhotoError
from facecli.media import formats
from facecli.media.file_discovery import MediaFileFinder, PathLike
from facecli.options import Channels
from facecli.parallel import FLUSH, Flush
lazy from facecli.media.conversion import convert_array_to_image
lazy from facecli.media.decoding import read_image_file
lazy from facecli.media.image import DecodedImage, open_image

if TYPE_CHECKING:
    from PIL import Image


type ImageInput = PathLike | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
type ImageInputs = ImageInput | Iterable[ImageInput | Flush]

# A generator may be blocked on a camera, or on the results so far. Results are therefore flushed
# after each of its first items, and after each item that it was slow to produce.
UNBUFFERED_ITEM_COUNT = 8
SLOW_PRODUCER_SECONDS = 0.01
MAX_BUFFERED_BYTES = 256 << 20  # of in-memory inputs that are queued for a worker


@dataclass(frozen=True, slots=True)
class MediaSource:
    """An image or video to analyze.

    Attributes:
        path: The file's path, or a label for an in-memory input, as rows show it.
        in_memory_data: The content or pixels, unless they are to be read from `path`.
        is_video: Whether `path` is a video file.
        input_path: The file or directory that the user passed, in which `path` was found.
    """

    path: str
    in_memory_data: bytes | Image.Image | None = None
    is_video: bool = False
    input_path: str = ""

    @classmethod
    def from_input(
        cls, image_input: ImageInput, channel_order: Channels = "rgb", number: int = 1
    ) -> MediaSource:
        """Copy any in-memory data, so that the caller may close the file or reuse the array.

        Args:
            image_input: The image.
            channel_order: The order of the color channels, if `image_input` is an array.
            number: The 1-based position among the inputs, for the label of an unnamed input.

        Raises:
            FacecliError: `image_input` has an unsupported type or cannot be read.
        """
        label = f"<picture {number}>"
        if isinstance(image_input, str | os.PathLike):
            return cls(os.fsdecode(image_input), input_path=os.fsdecode(image_input))
        if isinstance(image_input, bytes | bytearray | memoryview):
            return cls(label, bytes(image_input))
        if isinstance(image_input, np.ndarray):
            return cls(label, convert_array_to_image(image_input, channel_order))
        if _is_pillow_image(image_input):
            return cls(label, _copy_image(image_input))
        if hasattr(image_input, "read"):
            name = getattr(image_input, "name", None)
            return cls(name if isinstance(name, str) else label, _read_file_object(image_input))
        raise FacecliError(
            "Expected a path, bytes, a binary file object, a Pillow image or an array as the "
            f"image, got {type(image_input).__name__}."
        )

    @property
    def in_memory_bytes(self) -> int:
        if self.in_memory_data is None or isinstance(self.in_memory_data, bytes):
            return len(self.in_memory_data or b"")
        return 4 * self.in_memory_data.width * self.in_memory_data.height

    def read_data(self) -> bytes | Image.Image:
        return read_image_file(self.path) if self.in_memory_data is None else self.in_memory_data

    def compute_digest(self) -> bytes:
        """Return the SHA-256 of the file's content, or of an in-memory image's pixels."""
        data = self.read_data()
        return hashlib.sha256(data if isinstance(data, bytes) else data.tobytes()).digest()

    def open_image(self) -> AbstractContextManager[DecodedImage]:
        """Decode the image for the duration of a `with` block. Raises `PhotoError` on failure."""
        return open_image(self.read_data())


def ensure_iterable(image_inputs: ImageInputs) -> Iterable[ImageInput | Flush]:
    """Wrap a single input in a list. Strings, bytes, arrays and files count as single inputs."""
    is_single = isinstance(image_inputs, str | bytes | bytearray | memoryview | np.ndarray)
    if is_single or hasattr(image_inputs, "read") or not isinstance(image_inputs, Iterable):
        return [cast("ImageInput", image_inputs)]
    return cast("Iterable[ImageInput | Flush]", image_inputs)


def iterate_sources(
    image_inputs: Iterable[ImageInput | Flush], finder: MediaFileFinder, channel_order: Channels
) -> Iterator[MediaSource | Flush]:
    """Yield a source for each input, and for each file that `finder` finds in a directory.

    `FLUSH` is yielded wherever the caller may be waiting for the results so far.
    """
    is_lazy, buffered_bytes = not isinstance(image_inputs, Sized), 0
    request_time = time.monotonic()
    for number, image_input in enumerate(image_inputs, 1):
        is_slow = time.monotonic() - request_time > SLOW_PRODUCER_SECONDS
        if image_input is FLUSH:
            yield FLUSH
        elif isinstance(image_input, str | os.PathLike):
            input_path = os.fsdecode(image_input)
            for path in finder.find_files(input_path):
                is_video = (finder.include_videos or path == input_path) and formats.is_video(path)
                yield MediaSource(path, is_video=is_video, input_path=input_path)
        else:
            finder.has_found_files = True
            yield (source := MediaSource.from_input(image_input, channel_order, number))
            buffered_bytes += source.in_memory_bytes
        may_block = is_lazy and (is_slow or number <= UNBUFFERED_ITEM_COUNT)
        if may_block or buffered_bytes > MAX_BUFFERED_BYTES:
            buffered_bytes = 0
            yield FLUSH
        request_time = time.monotonic()
    finder.report_skipped()


def _is_pillow_image(image_input: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # avoids the import: no image exists without it
    return pillow is not None and isinstance(image_input, pillow.Image)


def _copy_image(image: Any) -> Image.Image:
    try:
        copy: Image.Image = image.copy()
    except (OSError, ValueError) as error:
        raise PhotoError(
            f"Cannot copy the Pillow image ({error}): pass one that is open and complete."
        ) from error
    return copy


def _read_file_object(file: Any) -> bytes:
    try:
        content = file.read()
    except UnicodeError:
        content = ""
    except (OSError, ValueError) as error:
        raise PhotoError(f"Cannot read the file object ({error}): pass an open one.") from error
    if not isinstance(content, bytes):
        raise PhotoError('The file object is open as text: open it with mode="rb".')
    return content
