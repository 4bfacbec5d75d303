"""The interface between `facecli.media.decoding` and the reader of each file format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import IO

from PIL import Image

from facecli.media.orientation import Orientation, Size
from facecli.media.raster import Raster

type IptcDatasets = Mapping[tuple[int, int], bytes | list[bytes]]  # by record and dataset number


class ImageReader(ABC):
    """An image file whose header has been parsed and whose pixels are decoded on request.

    Methods raise whatever their decoder raises; `decoding.translate_decoder_errors` converts that.

    Attributes:
        format_name: The format, as error messages name it.
        stored_size: The size of the full image, before orientation.
        bytes_per_pixel: The measured peak memory of decoding and detection, per full-size pixel.
    """

    format_name: str
    stored_size: Size
    bytes_per_pixel: float

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @cached_property
    def content(self) -> bytes:
        """The whole file. For an `io.BytesIO`, this is its buffer and not a copy."""
        self._file.seek(0)
        return self._file.read()

    @property
    def required_bytes(self) -> int:
        return int(math.prod(self.stored_size) * self.bytes_per_pixel)

    @property
    def source_downscale_factor(self) -> float:
        """Full-size pixels per pixel of the finest raster that analysis can get."""
        return 1

    @property
    def has_multiple_frames(self) -> bool:
        """Whether it is an animation or has several pages. Only the first frame is decoded."""
        return False

    @property
    @abstractmethod
    def orientation(self) -> Orientation: ...

    @abstractmethod
    def decode_image(self, max_downscale_factor: float = math.inf) -> Raster:
        """Decode the whole image.

        Args:
            max_downscale_factor: Bounds the reduction that the decoder may apply to save time.
                At 1, it takes no other shortcut either.
        """

    def decode_rows(self, rows: range, max_downscale_factor: float) -> Raster:
        """Return a raster of the stored image's `rows`, if possible within `max_downscale_factor`.

        A gray result for a color image is its luminance. Only a reader whose `decode_image` can be
        coarser than `source_downscale_factor` implements this, and allows a second `decode_image`.
        """
        raise NotImplementedError

    @abstractmethod
    def read_exif(self) -> Image.Exif: ...

    @abstractmethod
    def read_xmp(self) -> bytes:
        """Return the embedded XMP packet, or empty bytes."""

    @abstractmethod
    def read_icc_profile(self) -> bytes:
        """Return the ICC profile of the decoded pixels, or empty bytes."""

    def read_iptc(self) -> IptcDatasets:
        return {}
