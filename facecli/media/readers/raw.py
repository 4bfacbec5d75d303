"""Camera RAW, through LibRaw: the embedded JPEG preview if it suffices, or else a development.

The full image is the camera's default crop, which is what photo editors show. Detection and
full-size output always use the same source, because a camera corrects lens distortion in its
preview and LibRaw does not, so a face can lie at different positions in the two.
"""

import io
import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import IO

from PIL import ExifTags, Image
lazy import rawpy

from facecli.errors import PhotoError
from facecli.media.formats import SIGNATURE_BYTES, TIFF_SIGNATURE_PATTERN
from facecli.media.iso_boxes import find_box
from facecli.media.orientation import Orientation, Size
from facecli.media.raster import PillowBuffer, Raster
from facecli.media.readers.base import ImageReader
from facecli.media.readers.jpeg import JpegReader
from facecli.media.readers.pillow import read_tiff_tags

# A preview is used if its longer side reaches this, or half of the full image's. Most cameras since
# 2010 embed at least this size, and a development takes 10 to 50 times as long.
MIN_PREVIEW_SIDE_PIXELS = 1600
# A preview whose aspect ratio differs by more is cropped, letterboxed or already rotated.
MAX_ASPECT_RATIO_ERROR = 0.01
MAX_SENSOR_BORDER_FRACTION = 0.02  # of each side, that a camera leaves out of its full image
DEVELOPMENT_BYTES_PER_PIXEL = 12  # the sensor values, LibRaw's four 16-bit channels and the result

CFA_PHOTOMETRIC, LINEAR_RAW_PHOTOMETRIC = 32803, 34892
CANON_METADATA_UUID = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
# Lightroom applies the user's crop to a DNG's preview, and often keeps the aspect ratio.
EDITOR_CROP_PATTERN = re.compile(rb"""crs:HasCrop(=["']|>)True""")
RAF_PREVIEW_OFFSET_FIELD = slice(84, 88)
MAX_METADATA_BYTES = 1 << 20  # CR3, RAF, ORF and RW2 files start with their metadata
UNSUPPORTED_MESSAGE = "the RAW file is damaged, or its camera is unsupported; export it as a JPEG"
EXIF_ORIENTATION_BY_LIBRAW_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)


def is_raw_tiff(file: IO[bytes]) -> bool:
    """Whether a TIFF file holds sensor data, of which Pillow would read only a thumbnail."""
    with suppress(Exception):  # Pillow's own reader reports what is malformed
        tags, tag = read_tiff_tags(file), ExifTags.Base
        is_thumbnail = tags.get(tag.NewSubfileType, 0) & 1 or tag.ImageWidth not in tags
        return bool(
            tag.DNGVersion in tags
            or tags.get(tag.PhotometricInterpretation) in (CFA_PHOTOMETRIC, LINEAR_RAW_PHOTOMETRIC)
            or (is_thumbnail and tag.SubIFDs in tags)
        )
    return False


def read_raw_exif(file: IO[bytes]) -> Image.Exif:
    """Return the EXIF data of a RAW file without reading its sensor data. Keep `file` open."""
    file.seek(0)
    header_bytes, exif = file.read(SIGNATURE_BYTES), Image.Exif()
    file.seek(0)
    if TIFF_SIGNATURE_PATTERN.match(header_bytes):
        exif.load_from_fp(file)
        return exif
    content = file.read(MAX_METADATA_BYTES)
    if content[4:8] == b"ftyp":  # CR3 stores the Exif directory as a TIFF file of its own
        boxes = find_box(find_box(memoryview(content), b"moov"), b"uuid", CANON_METADATA_UUID)
        directory = Image.Exif()
        directory.load(bytes(find_box(boxes, b"CMT2")))
        exif.get_ifd(ExifTags.IFD.Exif).update(directory)
    elif content.startswith(b"FUJIFILM"):  # RAF stores it in the preview
        preview = content[int.from_bytes(content[RAF_PREVIEW_OFFSET_FIELD]) :]
        return JpegReader(io.BytesIO(preview)).read_exif()
    else:  # ORF and RW2 are TIFF files with another magic number
        exif.load((b"II*\0" if content.startswith(b"II") else b"MM\0*") + content[4:])
    return exif


class RawReader(ImageReader):
    format_name = "camera RAW"

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        with self._open_libraw() as raw:
            self._sizes = sizes = raw.sizes
            embedded_jpeg = _extract_jpeg(raw)
        self._embedded_jpeg = embedded_jpeg
        has_crop = bool(sizes.crop_width and sizes.crop_height)
        self.stored_size = (
            (sizes.crop_width, sizes.crop_height) if has_crop else (sizes.width, sizes.height)
        )
        if (
            embedded_jpeg
            and not has_crop
            and _is_same_size(embedded_jpeg.stored_size, self.stored_size)
        ):
            self.stored_size = embedded_jpeg.stored_size  # Nikon records its crop only in this way
        is_usable = embedded_jpeg and _is_usable_preview(
            embedded_jpeg.stored_size, self.stored_size
        )
        is_edited = embedded_jpeg and EDITOR_CROP_PATTERN.search(self.read_xmp())
        self._preview = embedded_jpeg if is_usable and not is_edited else None
        self._development_factor = 2.0
        self.bytes_per_pixel = (
            self._preview.bytes_per_pixel if self._preview else DEVELOPMENT_BYTES_PER_PIXEL
        )

    @property
    def orientation(self) -> Orientation:
        return Orientation.from_exif(EXIF_ORIENTATION_BY_LIBRAW_FLIP[self._sizes.flip & 7])

    @property
    def source_downscale_factor(self) -> float:
        return max(self._preview_factors) if self._preview else self._development_factor

    def decode_image(self, max_downscale_factor: float = math.inf) -> Raster:
        if self._preview:
            return self._map_to_full_image(self._preview.decode_image(max_downscale_factor))
        return self._develop_image(half_size=max_downscale_factor >= 2)

    def decode_rows(self, rows: range, max_downscale_factor: float) -> Raster:
        assert self._preview
        y_factor, height = self._preview_factors[1], self._preview.stored_size[1]
        rows = range(int(rows.start / y_factor), min(height, math.ceil(rows.stop / y_factor)))
        band = self._preview.decode_rows(rows, max_downscale_factor / y_factor)
        return replace(self._map_to_full_image(band), first_row=band.first_row * y_factor)

    def read_exif(self) -> Image.Exif:
        return read_raw_exif(self._file)

    def read_xmp(self) -> bytes:
        if self.content[4:8] == b"ftyp":
            return bytes(find_box(memoryview(self.content), b"uuid", XMP_UUID))
        with suppress(Exception):  # viewers ignore malformed tags
            if isinstance(packet := self.read_exif().get(ExifTags.Base.XMLPacket), bytes):
                return packet
        return self._embedded_jpeg.read_xmp() if self._embedded_jpeg else b""

    def read_icc_profile(self) -> bytes:
        return self._preview.read_icc_profile() if self._preview else b""  # a development is sRGB

    def _open_libraw(self) -> rawpy.RawPy:
        # Given a path, LibRaw would also open the JPEG beside some cameras' files.
        try:
            return rawpy.imread(io.BytesIO(self.content))
        except rawpy.LibRawFileUnsupportedError as error:
            raise PhotoError(UNSUPPORTED_MESSAGE) from error

    @cached_property
    def _preview_factors(self) -> tuple[float, float]:
        assert self._preview
        width, height = self._preview.stored_size
        return self.stored_size[0] / width, self.stored_size[1] / height

    def _map_to_full_image(self, preview: Raster) -> Raster:
        x_factor, y_factor = (factor * preview.downscale_factor for factor in self._preview_factors)
        return replace(
            preview,
            orientation=self.orientation,
            stored_size=self.stored_size,
            downscale_factors=(x_factor, y_factor),
        )

    def _develop_image(self, *, half_size: bool) -> Raster:
        with self._open_libraw() as raw:
            try:
                pixels = raw.postprocess(
                    half_size=half_size, use_camera_wb=True, user_flip=0, gamma=(2.4, 12.92)
                )
            except rawpy.LibRawFileUnsupportedError as error:
                raise PhotoError(UNSUPPORTED_MESSAGE) from error
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        sizes, (width, height) = self._sizes, self.stored_size
        # Not every sensor layout supports `half_size`.
        factor = max(1, round(sizes.width / image.width))
        left = max(0, sizes.crop_left_margin - sizes.left_margin) if sizes.crop_width else 0
        top = max(0, sizes.crop_top_margin - sizes.top_margin) if sizes.crop_height else 0
        if math.isclose(image.width / image.height, sizes.width / sizes.height, rel_tol=0.01):
            right, bottom = left + width, top + height
            image = image.crop((left // factor, top // factor, right // factor, bottom // factor))
        factors = width / image.width, height / image.height
        self._development_factor = max(factors)
        return Raster(PillowBuffer(image), self.orientation, self.stored_size, factors)


def _extract_jpeg(raw: rawpy.RawPy) -> JpegReader | None:
    """Return the largest embedded preview, if it is a JPEG with a valid header."""
    with suppress(rawpy.LibRawError, OSError):
        thumbnail = raw.extract_thumb()
        if isinstance(thumbnail.data, bytes) and thumbnail.format == rawpy.ThumbFormat.JPEG:
            return JpegReader(io.BytesIO(thumbnail.data))
    return None


def _is_same_size(size: Size, sensor_size: Size) -> bool:
    return all(
        math.isclose(side, sensor_side, rel_tol=MAX_SENSOR_BORDER_FRACTION)
        for side, sensor_side in zip(size, sensor_size)
    )


def _is_usable_preview(size: Size, full_size: Size) -> bool:
    aspect_ratio, full_aspect_ratio = size[0] / size[1], full_size[0] / full_size[1]
    return min(MIN_PREVIEW_SIDE_PIXELS, max(full_size) / 2) <= max(size) <= 2 * max(
        full_size
    ) and math.isclose(aspect_ratio, full_aspect_ratio, rel_tol=MAX_ASPECT_RATIO_ERROR)
