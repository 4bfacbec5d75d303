"""Demuxing, decoding, timestamp repair and RGB conversion, for video files and live streams."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import groupby
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.format import Flags as FormatFlags
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from facecli.arrays import ImageArray
from facecli.errors import PhotoError

# Excludes playlists, scripts and image sequences, which name further files and URLs.
CONTAINER_FORMATS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,dv"
DEFAULT_FRAME_RATE = 25.0
MAX_FRAME_RATE = 1000  # a higher stated rate is a time base
MAX_CONSECUTIVE_DEMUX_ERRORS = 100
DEVICE_POLL_SECONDS = 0.005
# In formats that allow discontinuities, a longer gap is one. This is FFmpeg's dts_delta_threshold.
MAX_TIMESTAMP_GAP_SECONDS = 10.0
MAX_TIMESTAMP_JITTER_SECONDS = 0.2  # a longer step backward is the start of a concatenated clip
MIN_FRAME_SECONDS = 0.001
TIME_BASE = Fraction(1, 90_000)

type Packet = av.Packet[Any]

MAX_PIXEL_COUNT = 8192 * 4320
HDR_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
# ITU-R BT.2087. It is applied to gamma-encoded values, which is accurate for colors of low
# saturation, such as skin, and avoids a floating-point copy of each frame.
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@dataclass(frozen=True)
class VideoFrame:
    """A frame as a player displays it.

    Attributes:
        time: Seconds from the start of the source.
        end: When the next sampled frame replaces it, in seconds.
        pixels: uint8 RGB of shape (height, width, 3).
    """

    time: float
    end: float
    pixels: ImageArray

    def to_image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


class NoVideoStreamError(PhotoError):
    def __init__(self) -> None:
        super().__init__("it has no video stream that facecli can decode; convert it to H.264")


class Timeline:
    """Maps one stream's timestamps to strictly increasing times without discontinuities.

    Attributes:
        offset: Seconds that are currently added to each timestamp.
        end: When the latest frame ends, in seconds.
    """

    def __init__(self, *, offset: float = 0.0, max_gap_seconds: float) -> None:
        self.offset, self.end = offset, 0.0
        self.max_gap_seconds = max_gap_seconds
        self._min_time = 0.0

    def map_timestamp(self, timestamp: float | None, duration: float) -> float:
        """Return the time of the next frame. All values are in seconds."""
        frame_time = self.end if timestamp is None else timestamp + self.offset
        is_backward = frame_time < self._min_time - MAX_TIMESTAMP_JITTER_SECONDS
        if is_backward or frame_time > self.end + self.max_gap_seconds:
            self.offset += self.end - frame_time
            frame_time = self.end
        frame_time = max(frame_time, self._min_time)
        self._min_time, self.end = frame_time + MIN_FRAME_SECONDS, frame_time + duration
        return frame_time


class VideoDecoder:
    """Decodes the main video stream of an open container.

    Args:
        container: The caller closes it.
        use_frame_threads: Decode on every core, which delays the output by a frame per core.

    Raises:
        PhotoError: There is no decodable video stream, or it exceeds 8K.
    """

    def __init__(self, container: InputContainer, *, use_frame_threads: bool) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or Disposition.attached_pic in stream.disposition:
            raise NoVideoStreamError
        if stream.cctx is None:
            raise NoVideoStreamError
        validate_frame_size(stream.cctx.width, stream.cctx.height)
        stream.cctx.options = {"max_pixels": str(2 * MAX_PIXEL_COUNT)}  # allows for padding
        stream.cctx.thread_type = "AUTO" if use_frame_threads else "SLICE"
        self.container, self.stream = container, stream
        self.converter = FrameConverter(stream)
        frame_rate = float(stream.guessed_rate or 0)
        self.frame_rate = frame_rate if 0 < frame_rate < MAX_FRAME_RATE else DEFAULT_FRAME_RATE
        self.timeline = self.create_timeline()

    def create_timeline(self) -> Timeline:
        """Return a timeline whose zero is the start of the earliest stream, as in a player."""
        allows_discontinuities = self.container.format.flags & FormatFlags.ts_discont.value
        return Timeline(
            offset=-(self.container.start_time or 0) / av.time_base,
            max_gap_seconds=MAX_TIMESTAMP_GAP_SECONDS if allows_discontinuities else math.inf,
        )

    def read_packets(self) -> Iterator[Packet]:
        """Yield the packets of all streams, skipping damaged data.

        Raises:
            av.FFmpegError: Reading failed or timed out.
        """
        error_count = 0
        while error_count < MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:
                for packet in self.container.demux():
                    error_count = 0
                    if packet.size:  # an empty packet would flush the decoder
                        yield packet
                return
            except av.InvalidDataError:
                error_count += 1
            except BlockingIOError:  # a capture device has no frame yet
                time.sleep(DEVICE_POLL_SECONDS)

    def decode_frames(self, packets: Iterable[Packet]) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield each progressive frame with its time in seconds, skipping rejected packets.

        Buffered frames are flushed when `packets` ends, but not when it raises.
        """
        for frame in deinterlace_frames(self._decode_packets(packets)):
            yield frame.time or 0.0, frame

    def _decode_packets(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        for packet in packets:
            if packet.stream_index == self.stream.index:
                yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: Packet | None) -> list[av.VideoFrame]:
        try:
            frames = self.stream.cctx.decode(packet)
        except av.FFmpegError:
            return []
        for frame in frames:
            ticks = frame.best_effort_timestamp
            timestamp = None if ticks is None else ticks * float(self.stream.time_base)
            frame_time = self.timeline.map_timestamp(timestamp, 1 / self.frame_rate)
            frame.time_base, frame.pts = TIME_BASE, round(frame_time / TIME_BASE)
        return frames


def validate_frame_size(width: int, height: int) -> None:
    if width * height > MAX_PIXEL_COUNT:
        raise PhotoError(f"too large: {width} x {height} pixels is past the limit of 8K video")


def deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield one progressive frame for each input frame, with the same `time`.

    From the first interlaced frame on, the output is one frame behind the input.
    """
    is_interlaced = False

    def get_filter_key(frame: av.VideoFrame) -> tuple[int, int, str] | None:
        nonlocal is_interlaced
        is_interlaced |= frame.interlaced_frame
        return (frame.width, frame.height, frame.format.name) if is_interlaced else None

    for filter_key, group in groupby(frames, get_filter_key):
        if filter_key is None:
            yield from group
        else:
            yield from _apply_deinterlace_filter(group)


def _apply_deinterlace_filter(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    graph = Graph()
    graph.threads = 1
    for frame in frames:
        if not graph.configured:
            graph.link_nodes(
                graph.add_buffer(template=frame, time_base=frame.time_base),
                graph.add("bwdif", mode="send_frame", deint="interlaced"),
                graph.add("buffersink"),
            ).configure()
        graph.vpush(frame)
        yield from _pull_frames(graph)
    graph.vpush(None)
    yield from _pull_frames(graph)


def _pull_frames(graph: Graph) -> Iterator[av.VideoFrame]:
    while True:
        try:
            yield graph.vpull()
        except BlockingIOError, EOFError:
            return


class FrameConverter:
    """Applies one stream's pixel aspect ratio, display matrix and HDR tone mapping."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._decoder = stream.cctx
        self._reformatter = VideoReformatter()
        self._display_matrix: tuple[int, ...] | None = None
        # The container's ratio overrides the bitstream's, which may change from frame to frame.
        is_overridden = stream.sample_aspect_ratio != stream.cctx.sample_aspect_ratio
        self._container_aspect_ratio = stream.sample_aspect_ratio if is_overridden else None

    def convert_frame(self, frame: av.VideoFrame) -> ImageArray:
        """Return a progressive `frame` as contiguous uint8 RGB of shape (height, width, 3).

        Raises:
            PhotoError: The displayed size exceeds `MAX_PIXEL_COUNT`.
        """
        aspect_ratio = self._container_aspect_ratio or self._decoder.sample_aspect_ratio or 1
        width = max(1, round(frame.width * float(aspect_ratio)))
        validate_frame_size(width, frame.height)
        rgb_frame = self._reformatter.reformat(
            frame, width=width, format="rgb24", src_color_range=frame.color_range, threads=1
        )
        pixels = np.ascontiguousarray(rgb_frame.to_ndarray(), np.uint8)
        if frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084):
            pixels = np.asarray(cv2.LUT(pixels, _build_tone_curve(frame.color_trc)), np.uint8)
        if frame.color_primaries == ColorPrimaries.BT2020:
            pixels = np.asarray(cv2.transform(pixels, BT2020_TO_BT709), np.uint8)
        # Read once: `side_data` creates a reference cycle that keeps the frame's buffers alive.
        self._display_matrix = self._display_matrix or _read_display_matrix(frame)
        return _apply_display_matrix(pixels, self._display_matrix)


def _read_display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    """Return (a, b, c, d), where stored point (x, y) is displayed at (ax + cy, bx + dy)."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1, 0, 0, 1
    return tuple(np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].tolist())


def _apply_display_matrix(pixels: ImageArray, matrix: tuple[int, ...]) -> ImageArray:
    """Rotate by the nearest quarter turn, and mirror."""
    x_scale, b, c, y_scale = matrix
    if abs(b) > abs(x_scale):
        pixels, x_scale, y_scale = np.asarray(cv2.transpose(pixels), np.uint8), c, b
    for flip_code, scale in ((1, x_scale), (0, y_scale)):
        if scale < 0:
            pixels = np.asarray(cv2.flip(pixels, flip_code), np.uint8)
    return pixels


@cache
def _build_tone_curve(transfer_function: int) -> ImageArray:
    """Return a table of shape (256,) from HLG or PQ code values (ITU-R BT.2100) to SDR."""
    signal = np.linspace(0, 1, 256)
    if transfer_function == ColorTrc.ARIB_STD_B67:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    else:
        power = signal ** (1 / 78.84375)
        linear = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * linear ** (1 / 0.1593017578125)
    luminance = nits / HDR_REFERENCE_WHITE_NITS
    # Linear up to half of reference white, then a shoulder of continuous slope that approaches 1.
    compressed = np.where(luminance <= 0.5, luminance, 1 - 0.25 / np.maximum(luminance, 0.5))
    return np.asarray(np.round(255 * compressed ** (1 / 2.4)), np.uint8)
