"""The newest frame of a camera, network stream or pipe. Late frames are dropped."""

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import av

from facecli.errors import PhotoError
from facecli.media.video.decoder import Packet, VideoDecoder, VideoFrame
from facecli.media.video.stream_sources import READ_TIMEOUT_SECONDS, StreamSource

RETRY_DELAYS_SECONDS = (0.2, 0.5, 1, 2, 5)
STALL_TIMEOUT_SECONDS = 1.0  # without a frame, before a stall is reported to the consumer
MAX_LATENCY_SECONDS = 1.0  # a frame that arrives later than this is dropped
CATCH_UP_TIMEOUT_SECONDS = 5.0  # of late frames only, before reconnecting
MAX_NETWORK_JITTER_SECONDS = 0.25
BACKLOG_WINDOW_SECONDS = 0.3  # a new connection is current once it gains less than this in as long
MAX_BUFFERED_FRAME_COUNT = 8  # that a parser, a decoder and the deinterlacer hold back together
MIN_RECORDING_LEAD_SECONDS = 0.5  # a source this far ahead of the clock is a recording


class LatencyEstimator:
    """Estimates how late each frame arrives, relative to the connection's lowest-latency frame.

    Timestamps may be synthetic or drift from the clock. So time spent waiting for data at the
    source's usual pace is not counted as latency, whereas a stall and slow decoding are.

    Args:
        is_real_time: The timestamps follow the capture clock, so frames that arrive faster than
            they play are a backlog. Other sources may pause without a gap in their timestamps.
    """

    def __init__(self, *, is_real_time: bool) -> None:
        self._is_real_time = self._has_backlog = is_real_time
        self._offset = math.inf  # arrival time minus frame time, at zero latency
        self._previous_wait = math.inf
        self._window_start, self._window_offset = 0.0, math.inf
        self._late_frames: deque[tuple[float, float]] = deque(maxlen=MAX_BUFFERED_FRAME_COUNT)

    def exclude_delay(self, seconds: float) -> None:
        self._offset += seconds

    def estimate_latency(self, frame_time: float, arrival_time: float, wait: float) -> float:
        """Return a frame's latency. `wait` is how long reads blocked for it. All in seconds."""
        if math.isfinite(self._offset):
            self._offset += min(wait, max(MAX_NETWORK_JITTER_SECONDS, 1.5 * self._previous_wait))
            self._previous_wait = wait
        self._offset = min(self._offset, arrival_time - frame_time)
        if self._has_backlog:
            if self._offset < self._window_offset - BACKLOG_WINDOW_SECONDS:
                self._window_start, self._window_offset = arrival_time, self._offset
            self._has_backlog = arrival_time < self._window_start + BACKLOG_WINDOW_SECONDS
            return math.inf
        latency = arrival_time - frame_time - self._offset
        if latency <= MAX_LATENCY_SECONDS or self._is_real_time:
            self._late_frames.clear()
            return latency
        self._late_frames.append((frame_time, wait))
        if self._has_resumed():
            self._offset += latency
            self._late_frames.clear()
        return latency

    def _has_resumed(self) -> bool:
        """Return whether the late frames are paced by the source, and so come from no buffer."""
        times, waits = zip(*self._late_frames)
        is_paced = statistics.median(waits) * len(waits) > (times[-1] - times[0]) / 2
        return len(times) == MAX_BUFFERED_FRAME_COUNT and is_paced


class LiveReader:
    """Reads a live source on a background thread, and reconnects when it is lost.

    Args:
        source: What to read.
        display_name: The source's name in messages, without credentials.
        interval_seconds: The minimum time between two frames.
        notify: Receives status messages, on the background thread.
    """

    def __init__(
        self,
        source: StreamSource,
        *,
        display_name: str,
        interval_seconds: float,
        notify: Callable[[str], None],
    ) -> None:
        self._source, self._display_name = source, display_name
        self._interval_seconds, self._notify = interval_seconds, notify
        self._condition = threading.Condition()
        self._newest_frame: VideoFrame | None = None
        self._is_closed = False
        self._error: Exception | None = None
        self._start_time: float | None = None  # of the first frame, by the monotonic clock
        self._last_sample_time = -interval_seconds
        self._wait_seconds = 0.0  # blocked in reads since the last frame
        self._has_decoded_frame = False  # on this connection

    def get_elapsed_seconds(self) -> float:
        """Return the current time on the scale of `VideoFrame.time`."""
        return 0.0 if self._start_time is None else time.monotonic() - self._start_time

    def read_frames(self) -> Iterator[VideoFrame | None]:
        """Yield the newest frame, or None after each `STALL_TIMEOUT_SECONDS` without one.

        Raises:
            PhotoError: The first connection failed.
        """
        # A daemon, because signals do not interrupt FFmpeg's blocking reads.
        threading.Thread(target=self._run_thread, daemon=True).start()
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._newest_frame or self._is_closed, STALL_TIMEOUT_SECONDS
                    )
                    frame, self._newest_frame = self._newest_frame, None
                    self._condition.notify_all()
                    if frame is None and self._is_closed:
                        break
                yield frame
        finally:
            self._close_reader()
        if self._error:
            raise self._error

    def _close_reader(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run_thread(self) -> None:
        try:
            self._read_connection()
            if not self._source.is_pipe:
                self._reconnect_until_closed()
        except Exception as error:
            self._error = error
        finally:
            self._close_reader()

    def _reconnect_until_closed(self) -> None:
        failure_count = 0
        while not self._is_closed:
            if not failure_count:
                self._notify(f"Lost {self._display_name}; reconnecting.")
            time.sleep(RETRY_DELAYS_SECONDS[min(failure_count, len(RETRY_DELAYS_SECONDS) - 1)])
            with suppress(PhotoError):
                self._read_connection()
            failure_count = 0 if self._has_decoded_frame else failure_count + 1

    def _read_connection(self) -> None:
        self._has_decoded_frame = False
        with self._source.open_decoder() as decoder, suppress(av.FFmpegError):
            estimator = LatencyEstimator(is_real_time=self._source.is_real_time)
            time_offset, late_since = 0.0, math.inf
            for frame_time, frame in decoder.decode_frames(self._read_packets(decoder)):
                self._start_time = self._start_time or time.monotonic()
                now = self.get_elapsed_seconds()
                if not self._has_decoded_frame:
                    self._has_decoded_frame = True
                    time_offset = max(now, self._last_sample_time) - frame_time
                latency = estimator.estimate_latency(frame_time, now, self._wait_seconds)
                self._wait_seconds = 0.0
                if latency > MAX_LATENCY_SECONDS:
                    late_since = min(late_since, now)
                    if now - late_since > CATCH_UP_TIMEOUT_SECONDS:
                        if not self._source.is_pipe and math.isfinite(latency):
                            return
                        # A pipe cannot be reopened, and a backlog without end is a recording.
                        estimator = LatencyEstimator(is_real_time=False)
                    continue
                late_since, sample_time = math.inf, now - latency
                if not self._source.is_real_time:
                    sample_time = max(sample_time, frame_time + time_offset)
                if sample_time >= self._last_sample_time + self._interval_seconds - 0.01:
                    self._last_sample_time = sample_time
                    pixels = decoder.converter.convert_frame(frame)
                    sample = VideoFrame(sample_time, sample_time + self._interval_seconds, pixels)
                    estimator.exclude_delay(self._publish_frame(sample))

    def _read_packets(self, decoder: VideoDecoder) -> Iterator[Packet]:
        """Yield packets, and report when they keep arriving without giving a frame."""
        read_start, packet_seconds = time.monotonic(), 0.0
        for packet in decoder.read_packets():
            wait = time.monotonic() - read_start
            # At a timeout, FFmpeg first returns what its parser holds, and only then the error.
            if self._is_closed or (self._source.scheme and wait >= READ_TIMEOUT_SECONDS):
                return
            previous_seconds = packet_seconds if self._wait_seconds else 0.0
            packet_seconds = previous_seconds + min(wait, STALL_TIMEOUT_SECONDS)
            if previous_seconds <= READ_TIMEOUT_SECONDS < packet_seconds:
                self._notify(f"Waiting for a keyframe from {self._display_name}.")
            self._wait_seconds += wait
            yield packet
            read_start = time.monotonic()

    def _publish_frame(self, frame: VideoFrame) -> float:
        """Replace the unread frame, and return the seconds for which a recording was paused."""
        start_time = self.get_elapsed_seconds()
        timeout = max(0, frame.time - start_time - MIN_RECORDING_LEAD_SECONDS)
        with self._condition:
            self._condition.wait_for(lambda: self._newest_frame is None or self._is_closed, timeout)
            self._newest_frame = frame
            self._condition.notify_all()
        return self.get_elapsed_seconds() - start_time
