"""Parsing of the ISO base media file format, which MP4, MOV, HEIF and CR3 files share."""

from collections.abc import Iterator
from typing import NamedTuple


class IsoBox(NamedTuple):
    """One box. If `is_truncated`, its declared size is invalid or exceeds the data."""

    box_type: bytes
    payload: memoryview
    is_truncated: bool


def iterate_boxes(data: memoryview) -> Iterator[IsoBox]:
    """Yield the sibling boxes in `data` without copying them, up to the first truncated one."""
    offset = 0
    while offset + 8 <= len(data):
        size, header_size = int.from_bytes(data[offset : offset + 4]) or len(data) - offset, 8
        if size == 1:
            size, header_size = int.from_bytes(data[offset + 8 : offset + 16]), 16
        is_truncated = size < header_size or offset + size > len(data)
        payload = data[offset + header_size : offset + size]
        yield IsoBox(bytes(data[offset + 4 : offset + 8]), payload, is_truncated)
        if is_truncated:
            return
        offset += size


def find_box(data: memoryview, box_type: bytes, prefix: bytes = b"") -> memoryview:
    """Return the payload after `prefix` of the first matching box, or an empty view.

    Args:
        data: Sibling boxes.
        box_type: The four-character code.
        prefix: What the payload must start with, such as the identifier of a `uuid` box.
    """
    for box in iterate_boxes(data):
        if box.box_type == box_type and box.payload[: len(prefix)] == prefix:
            return box.payload[len(prefix) :]
    return memoryview(b"")


class FieldReader:
    """Reads consecutive big-endian fields from the payload of a box."""

    def __init__(self, payload: memoryview) -> None:
        self._payload, self._offset = payload, 0

    def read_bytes(self, byte_count: int) -> memoryview:
        """Raise ValueError if fewer than `byte_count` bytes remain."""
        start, self._offset = self._offset, self._offset + byte_count
        if self._offset > len(self._payload):
            raise ValueError("a metadata box is incomplete")
        return self._payload[start : self._offset]

    def read_integer(self, byte_count: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.read_bytes(byte_count), signed=signed)

    def read_version_and_flags(self) -> tuple[int, int]:
        return self.read_integer(1), self.read_integer(3)

    def read_remainder(self) -> memoryview:
        return self.read_bytes(len(self._payload) - self._offset)
