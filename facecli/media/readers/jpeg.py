"""JPEG, decoded at a reduced size for detection, and in more detail only in the rows of faces.

libjpeg can scale by 1/2 or 1/4 as it decodes. Entropy decoding, which takes most of the remaining
time, is sequential unless the file has restart markers, as most cameras' files do. With them, any
band of rows can be cut out as a JPEG of its own, so the first pass is at 1/4. Without them, a
second pass costs as much as the first, so the first is at 1/2, which suffices for most faces.
"""

import io
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO

import numpy as np
from PIL import ImageFile

from facecli.media.conversion import convert_to_rgb_or_gray
from facecli.media.raster import PillowBuffer, Raster
from facecli.media.readers.pillow import CONVERTED_BYTES_PER_PIXEL, PillowReader

# From this length of the longer side, detection downscales by more than 3 anyway.
MIN_REDUCIBLE_SIDE_PIXELS = 3800
# A band extends this fraction of the image height beyond a face, to include the faces beside it.
SEEKABLE_MARGIN_FRACTION, SEQUENTIAL_MARGIN_FRACTION = 0.02, 0.1

BASELINE_FRAME_MARKER, RESTART_INTERVAL_MARKER, START_OF_SCAN_MARKER = 0xC0, 0xDD, 0xDA
FIRST_RESTART_MARKER, RESTART_MARKER_COUNT = 0xD0, 8
MAX_MCU_ROWS_PER_INTERVAL = 2  # with longer intervals, a band is most of the image


@dataclass(frozen=True)
class _ScanLayout:
    """The structure of a baseline JPEG with one interleaved scan.

    Attributes:
        height_offset: The byte offset of the frame header's height field.
        scan_offset: The byte offset of the entropy-coded data.
        rows_per_interval: The pixel rows between restart markers; 0 if no markers start rows.
    """

    height_offset: int
    scan_offset: int
    rows_per_interval: int


class JpegReader(PillowReader):
    """Reads a JPEG file, or the first image of a multi-picture (MPO) file."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._bands: list[tuple[range, Raster]] = []

    def decode_image(self, max_downscale_factor: float = math.inf) -> Raster:
        factor = 1
        if max_downscale_factor >= 2 and max(self.stored_size) >= MIN_REDUCIBLE_SIDE_PIXELS:
            factor = 4 if self._is_seekable and max_downscale_factor >= 4 else 2
        # A Pillow image keeps the scale at which it was first loaded.
        image = self._image if self._image.tile else self._open_image(io.BytesIO(self.content))
        return self._load_raster(image, "RGB", factor)

    def decode_rows(self, rows: range, max_downscale_factor: float) -> Raster:
        for band_rows, band in self._bands:
            is_covered = band_rows.start <= rows.start and rows.stop <= band_rows.stop
            if is_covered and band.downscale_factor <= max(1, max_downscale_factor):
                return band
        height = self.stored_size[1]
        decoded_row_count = sum(len(band_rows) for band_rows, _ in self._bands)
        if decoded_row_count > (height if self._is_seekable else 0):
            self._bands.clear()  # the whole image replaces them, which bounds the total cost
            rows, max_downscale_factor = range(height), 1
        fraction = SEEKABLE_MARGIN_FRACTION if self._is_seekable else SEQUENTIAL_MARGIN_FRACTION
        margin = round(fraction * height)
        content, rows = self._extract_band(
            max(0, rows.start - margin), min(height, rows.stop + margin)
        )
        # A first pass at 1/2 has all of the chroma. Luminance alone decodes a third faster, and
        # takes a quarter of the memory, which matters for a tall band.
        factor = 2 if max_downscale_factor >= 2 else 1
        mode = "RGB" if self._is_seekable and len(rows) < height * factor / 2 else "L"
        band = self._load_raster(self._open_image(io.BytesIO(content)), mode, factor)
        self._bands.append((rows, replace(band, first_row=rows.start)))
        return self._bands[-1][1]

    def _load_raster(self, image: ImageFile.ImageFile, mode: str, factor: int) -> Raster:
        full_width = image.width
        image.draft(mode, (max(1, image.width // factor), max(1, image.height // factor)))
        image.decodermaxblock = len(self.content)
        image.load()
        factor = round(full_width / image.width)
        buffer = PillowBuffer(convert_to_rgb_or_gray(image))
        return Raster(buffer, self.orientation, self.stored_size, (factor, factor))

    def _extract_band(self, top: int, bottom: int) -> tuple[bytes, range]:
        """Return a JPEG file that covers the rows from `top` to `bottom`, and its actual rows."""
        if not (layout := self._scan_layout):
            return self.content, range(self.stored_size[1])
        first_row, data_offset = 0, layout.scan_offset
        if self._is_seekable and self._interval_offsets:
            # The decoder expects the markers to count from RST0, so a band starts a new cycle.
            index = top // layout.rows_per_interval
            index -= index % RESTART_MARKER_COUNT
            first_row, data_offset = index * layout.rows_per_interval, self._interval_offsets[index]
        content = memoryview(self.content)
        parts = (
            content[: layout.height_offset],
            (bottom - first_row).to_bytes(2),
            content[layout.height_offset + 2 : layout.scan_offset],
            content[data_offset:],
        )
        return b"".join(parts), range(first_row, bottom)

    @property
    def _is_seekable(self) -> bool:
        return bool(self._scan_layout and self._scan_layout.rows_per_interval)

    @cached_property
    def _scan_layout(self) -> _ScanLayout | None:
        """None if the file is progressive or otherwise has to be decoded as a whole."""
        content, offset = self.content, 2
        payload_offsets: dict[int, int] = {}
        while START_OF_SCAN_MARKER not in payload_offsets:
            if offset + 4 >= len(content) or content[offset] != 0xFF or content[offset + 1] == 0xFF:
                return None
            payload_offsets[content[offset + 1]] = offset + 4
            offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
        sampling = self._sampling_factors
        is_interleaved = content[payload_offsets[START_OF_SCAN_MARKER]] == len(sampling)
        if BASELINE_FRAME_MARKER not in payload_offsets or not is_interleaved:
            return None
        rows_per_interval = 0
        if position := payload_offsets.get(RESTART_INTERVAL_MARKER):
            mcu_width, mcu_height = 8 * np.max(sampling, axis=0) if len(sampling) > 1 else (8, 8)
            mcu_count = int.from_bytes(content[position : position + 2])
            mcu_row_count, remainder = divmod(mcu_count, math.ceil(self.stored_size[0] / mcu_width))
            if not remainder and mcu_row_count <= MAX_MCU_ROWS_PER_INTERVAL:
                rows_per_interval = int(mcu_row_count * mcu_height)
        return _ScanLayout(payload_offsets[BASELINE_FRAME_MARKER] + 1, offset, rows_per_interval)

    @cached_property
    def _interval_offsets(self) -> list[int]:
        """The byte offset of each restart interval; empty if a marker is out of sequence."""
        layout = self._scan_layout
        assert layout
        marker_count = math.ceil(self.stored_size[1] / layout.rows_per_interval) - 1
        data = np.frombuffer(self.content, np.uint8, offset=layout.scan_offset)
        positions = np.flatnonzero(data[:-1] == 0xFF)
        positions = positions[data[positions + 1] != 0][:marker_count]  # FF 00 is a data byte
        expected_markers = FIRST_RESTART_MARKER + np.arange(marker_count) % RESTART_MARKER_COUNT
        if not np.array_equal(data[positions + 1], expected_markers):
            return []
        return [layout.scan_offset, *(layout.scan_offset + positions + 2).tolist()]

    @property
    def _sampling_factors(self) -> list[tuple[int, int]]:
        """The horizontal and vertical sampling factors of each component."""
        return [component[1:3] for component in getattr(self._image, "layer", ())]

    def _estimate_bytes_per_pixel(self) -> float:
        block_counts = [math.prod(factors) for factors in self._sampling_factors]
        # A progressive file holds all of its 16-bit coefficients at once.
        is_progressive = self._image.info.get("progressive")
        coefficient_bytes = 2 * sum(block_counts) / max(1, *block_counts) if is_progressive else 0
        conversion_bytes = CONVERTED_BYTES_PER_PIXEL if self._image.mode == "CMYK" else 0
        return float(max(3, 2 + coefficient_bytes) + conversion_bytes)
