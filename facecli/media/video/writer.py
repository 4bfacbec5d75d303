"""Re-encoding a video with modified frames and its original sound."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from facecli.arrays import ImageArray
from facecli.media.video.decoder import (
    TIME_BASE,
    NoVideoStreamError,
    Packet,
    Timeline,
    VideoDecoder,
    VideoFrame,
)
from facecli.media.video.reader import MAX_FRAME_SECONDS, open_video_file, sample_frames

H264_OPTIONS = {"preset": "veryfast", "crf": "20"}
AUDIO_SAMPLE_RATE_HZ = 48_000
AUDIO_BIT_RATE_PER_CHANNEL = 96_000
MAX_AUDIO_DRIFT_SECONDS = 0.05  # smaller gaps and overlaps are timestamp rounding
MAX_STREAM_SKEW_SECONDS = 1.0  # between the audio and video offsets of one concatenated clip


def rewrite_video(
    source_path: str | Path, output_path: Path, process_frame: Callable[[VideoFrame], ImageArray]
) -> None:
    """Write an H.264 and AAC MP4 of a video, passing every frame through `process_frame`.

    Frames keep their times, except that gaps over `MAX_FRAME_SECONDS` are closed. Only the main
    video and audio streams are written: no metadata, chapters, subtitles, cover art or data
    streams. A truncated source is written as far as it decodes.

    Args:
        source_path: The video to read.
        output_path: The file to create or overwrite. It is incomplete if this function raises.
        process_frame: Called in time order, and may modify `frame.pixels` in place. Returns uint8
            RGB of shape (height, width, 3). Its first result sets the output's size, and results
            of another size are scaled to that.

    Raises:
        PhotoError: `source_path` cannot be decoded.
        OSError: `output_path` cannot be written.
    """
    with (
        open_video_file(source_path) as decoder,
        output_path.open("wb") as file,
        av.open(file, "w", format="mp4") as output,
    ):
        video_encoder = _VideoEncoder(output, decoder.frame_rate)
        audio_stream = _select_audio_stream(decoder)
        audio_encoder = audio_stream and _AudioTranscoder(output, audio_stream, decoder)
        audio_packets: list[Packet] = []

        def read_packets() -> Iterator[Packet]:
            for packet in decoder.read_packets():
                if audio_stream and packet.stream_index == audio_stream.index:
                    audio_packets.append(packet)
                yield packet

        def write_audio() -> None:
            if audio_encoder:
                video_offset = decoder.timeline.offset + video_encoder.timeline.offset
                for packet in audio_packets:
                    audio_encoder.write_packet(packet, video_offset)
            audio_packets.clear()

        # Audio waits for the first frame, because the header needs the video's size.
        for frame in sample_frames(decoder, read_packets(), 0):
            video_encoder.write_frame(frame, process_frame(frame))
            write_audio()
        if not video_encoder.timeline.end:
            raise NoVideoStreamError
        video_encoder.flush_packets()
        if audio_encoder:
            audio_encoder.flush_packets()


def _select_audio_stream(decoder: VideoDecoder) -> av.AudioStream | None:
    streams = decoder.container.streams
    for stream in (streams.best("audio", decoder.stream), *streams.audio):
        if isinstance(stream, av.AudioStream) and stream.cctx is not None:
            return stream
    return None


class _VideoEncoder:
    def __init__(self, output: OutputContainer, frame_rate: float) -> None:
        self.timeline = Timeline(max_gap_seconds=MAX_FRAME_SECONDS)
        self._output, self._reformatter = output, VideoReformatter()
        rate = Fraction(frame_rate).limit_denominator(1001)
        self._stream = output.add_stream("libx264", rate, H264_OPTIONS, time_base=TIME_BASE)
        self._frame_ticks = round(1 / frame_rate / TIME_BASE)
        encoder = self._stream.cctx
        encoder.pix_fmt, encoder.thread_type, encoder.time_base = "yuv420p", "AUTO", TIME_BASE
        encoder.max_b_frames = 0  # with them, MP4 misstates the duration of variable-rate video
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

    def write_frame(self, source_frame: VideoFrame, pixels: ImageArray) -> None:
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 chroma subsampling needs even sides
            padded = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            pixels = np.asarray(padded, np.uint8)
        encoder = self._stream.cctx
        if not self.timeline.end:
            encoder.height, encoder.width = pixels.shape[:2]
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"),
            width=encoder.width,
            height=encoder.height,
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        time = self.timeline.map_timestamp(source_frame.time, source_frame.end - source_frame.time)
        frame.time_base, frame.pts = TIME_BASE, round(time / TIME_BASE)
        frame.duration = self._frame_ticks
        self._output.mux(self._stream.encode(frame))

    def flush_packets(self) -> None:
        self._output.mux(self._stream.encode(None))


class _AudioTranscoder:
    """Converts one audio stream to mono or stereo AAC, synchronized with the video."""

    def __init__(
        self, output: OutputContainer, source_stream: av.AudioStream, decoder: VideoDecoder
    ) -> None:
        self._output, self._source_stream = output, source_stream
        self._timeline = decoder.create_timeline()
        self._timeline.max_gap_seconds = min(self._timeline.max_gap_seconds, MAX_FRAME_SECONDS)
        is_mono = source_stream.cctx.layout.nb_channels == 1
        self._layout = "mono" if is_mono else "stereo"
        self._stream = output.add_stream("aac", AUDIO_SAMPLE_RATE_HZ, {"aac_coder": "fast"})
        self._stream.cctx.layout = self._layout
        self._stream.cctx.bit_rate = AUDIO_BIT_RATE_PER_CHANNEL * (1 if is_mono else 2)
        self._resampler = av.AudioResampler()
        self._input_format: tuple[str, str, int] | None = None
        self._next_sample_index = 0

    def write_packet(self, packet: Packet, video_offset: float) -> None:
        """Transcode `packet`; `video_offset` is the seconds added to the video's timestamps."""
        try:
            frames = self._source_stream.decode(packet)
        except av.FFmpegError:
            return
        for frame in frames:
            if abs(self._timeline.offset - video_offset) < MAX_STREAM_SKEW_SECONDS:
                self._timeline.offset = video_offset
            time = self._timeline.map_timestamp(frame.time, frame.samples / frame.sample_rate)
            drift = time - self._next_sample_index / AUDIO_SAMPLE_RATE_HZ
            if drift > MAX_AUDIO_DRIFT_SECONDS:
                self._next_sample_index = round(time * AUDIO_SAMPLE_RATE_HZ)
            if drift >= -MAX_AUDIO_DRIFT_SECONDS:
                self._write_frame(frame)

    def flush_packets(self) -> None:
        self._output.mux(self._stream.encode(None))

    def _write_frame(self, frame: av.AudioFrame) -> None:
        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        if input_format != self._input_format:
            self._input_format = input_format
            self._resampler = av.AudioResampler("fltp", self._layout, AUDIO_SAMPLE_RATE_HZ)
        for resampled in self._resampler.resample(frame):
            resampled.time_base = Fraction(1, AUDIO_SAMPLE_RATE_HZ)
            resampled.pts = self._next_sample_index
            self._next_sample_index += resampled.samples
            self._output.mux(self._stream.encode(resampled))
