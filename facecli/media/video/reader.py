"""Video files. FFmpeg gets an open file and no protocol, so it can open nothing else."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import av
from av.container import InputContainer

from facecli.errors import PhotoError
from facecli.media.video.decoder import (
    CONTAINER_FORMATS,
    NoVideoStreamError,
    Packet,
    VideoDecoder,
    VideoFrame,
)

READ_BUFFER_BYTES = 256 << 10
# A frame of variable-rate video is displayed for at most this long. A longer gap is a break in
# the recording, during which no face is in view.
MAX_FRAME_SECONDS = 60.0
MAX_DURATION_ERROR_SECONDS = 0.5  # between an intact file's stated duration and its last packet
TIME_TOLERANCE_SECONDS = 1e-4
CAPTURE_DATE_KEYS = ("com.apple.quicktime.creationdate", "date", "creation_time")
UNSET_CLOCK_YEAR = 1970  # dates up to this year are the epochs of QuickTime and Unix
_MP4_HEADER = re.compile(rb"....(ftyp|moov|mdat|wide|free|skip)", re.DOTALL)


@contextmanager
def open_video_file(path: str | Path) -> Iterator[VideoDecoder]:
    """Open the file at `path` for decoding.

    Raises:
        PhotoError: The file is unreadable, empty, or not in one of `CONTAINER_FORMATS`.
    """
    with _open_container(path) as container:
        yield VideoDecoder(container, use_frame_threads=True)


def read_frames(path: str | Path, interval_seconds: float = 0.0) -> Iterator[VideoFrame]:
    """Yield the first frame of each `interval_seconds`, or every frame if that is 0.

    Raises:
        PhotoError: The file cannot be decoded. A truncated file raises after its last frame.
    """
    with open_video_file(path) as decoder:
        packets_end = 0.0

        def read_packets() -> Iterator[Packet]:
            nonlocal packets_end
            for packet in decoder.read_packets():
                ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                packets_end = max(packets_end, ticks * float(packet.time_base))
                yield packet

        yield from sample_frames(decoder, read_packets(), interval_seconds)
        if _is_truncated(decoder, packets_end):
            raise PhotoError(f"the video is truncated after {decoder.timeline.end:.1f} s")
        if not decoder.timeline.end:
            raise NoVideoStreamError


def read_frames_at(path: str | Path, times: Iterable[float]) -> Iterator[VideoFrame]:
    """Yield the frame at each of the ascending `times`, in seconds.

    The file is decoded from its start, because seeking is inexact in many formats.

    Raises:
        PhotoError: The file cannot be decoded, or ends before one of `times`.
    """
    with open_video_file(path) as decoder, _translate_errors():
        frames = decoder.decode_frames(decoder.read_packets())
        current = next(frames, None)
        for time in times:
            while current and current[0] < time - 10 * TIME_TOLERANCE_SECONDS:
                current = next(frames, None)
            if current is None:
                raise PhotoError(f"it has no frame at {time:.1f} s")
            pixels = decoder.converter.convert_frame(current[1])
            yield VideoFrame(current[0], current[0] + 1 / decoder.frame_rate, pixels)


def sample_frames(
    decoder: VideoDecoder, packets: Iterable[Packet], interval_seconds: float
) -> Iterator[VideoFrame]:
    """Decode `packets`, and convert the first frame of each `interval_seconds` to RGB."""
    pending: VideoFrame | None = None
    next_sample_time = last_frame_end = 0.0
    with _translate_errors():
        for time, frame in decoder.decode_frames(packets):
            if time >= next_sample_time - TIME_TOLERANCE_SECONDS:
                if pending:
                    is_break = time - last_frame_end > MAX_FRAME_SECONDS
                    end = last_frame_end if is_break else time
                    yield VideoFrame(pending.time, end, pending.pixels)
                pending = VideoFrame(time, time, decoder.converter.convert_frame(frame))
                if interval_seconds:
                    sample_index = math.floor((time + TIME_TOLERANCE_SECONDS) / interval_seconds)
                    next_sample_time = (sample_index + 1) * interval_seconds
            last_frame_end = time + 1 / decoder.frame_rate
    if pending:
        yield VideoFrame(pending.time, last_frame_end, pending.pixels)


def read_capture_date(path: str | Path) -> str | None:
    """Return when the video was recorded in ISO 8601, or None if it is undated or unreadable.

    The UTC offset is included where the file states one. Apple devices store local time, and
    most others UTC.
    """
    with suppress(PhotoError), _open_container(path) as container:
        metadata = {key.lower(): value for key, value in container.metadata.items()}
        for key in CAPTURE_DATE_KEYS:
            with suppress(ValueError):
                date = datetime.fromisoformat(metadata.get(key, "").strip())
                if date.year > UNSET_CLOCK_YEAR:
                    return date.isoformat(timespec="seconds")
    return None


def is_complete_video(path: Path) -> bool:
    """Return whether an MP4 file opens and contains all the samples in its index."""
    with suppress(PhotoError), open_video_file(path) as decoder:
        return not _is_truncated(decoder, math.inf)
    return False


@contextmanager
def _open_container(path: str | Path) -> Iterator[InputContainer]:
    # Reopened by descriptor, so that FFmpeg detects the format from the content alone.
    with _translate_errors(), Path(path).open("rb") as named_file:
        file = os.fdopen(os.dup(named_file.fileno()), "rb")
    with file:
        with _translate_errors():
            header_bytes = file.peek(8)
        if not header_bytes:
            raise PhotoError("the file is empty")
        try:
            container = av.open(
                file,
                "r",
                container_options={
                    "format_whitelist": CONTAINER_FORMATS,
                    "protocol_whitelist": "none",
                },
                buffer_size=READ_BUFFER_BYTES,
            )
        except (av.FFmpegError, OSError) as error:
            if _MP4_HEADER.match(header_bytes):
                raise PhotoError(
                    "the video is truncated or damaged, and cannot be played"
                ) from error
            raise PhotoError("not a video in a format that facecli reads") from error
        with container:
            yield container


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise PhotoError(f"cannot be read: {str(error.strerror).lower()}") from error


def _is_truncated(decoder: VideoDecoder, packets_end: float) -> bool:
    """Compare a file's headers with its content, since demuxers end without an error.

    Args:
        decoder: The file's decoder, after the last packet.
        packets_end: The latest end timestamp of any stream's packets, in seconds.
    """
    container, stream = decoder.container, decoder.stream
    match container.format.name.partition(",")[0]:
        case "mov" if stream.index_entries:
            last_entry = stream.index_entries[-1]
            return last_entry.pos + last_entry.size > (container.size or math.inf)
        case "avi":
            stated_duration = stream.frames * float(stream.time_base)
        case "matroska" if container.duration_estimation_method == "stream":
            stated_duration = (container.duration or 0) / av.time_base
        case _:
            return False
    return packets_end + 1 / decoder.frame_rate + MAX_DURATION_ERROR_SECONDS < stated_duration
