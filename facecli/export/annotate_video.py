"""Copies of videos with a smoothed box and a name on each face."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from facecli.arrays import FloatArray, ImageArray
from facecli.export.annotate import draw_faces
from facecli.media import files
from facecli.media.video.decoder import VideoFrame
from facecli.media.video.reader import is_complete_video
from facecli.media.video.writer import rewrite_video
from facecli.types import Box, Row

MAX_SIDE_PIXELS = 1920
ROW_TIME_TOLERANCE_SECONDS = 1e-3  # rows round their times to milliseconds
# Sizes jitter more than centers, so they get the wider kernel.
CENTER_KERNEL, SIZE_KERNEL = (1, 4, 1), (1, 2, 3, 2, 1)

type Trajectory = Sequence[tuple[float, Box]]


def annotate_video(tracks: Sequence[tuple[Row, Trajectory]], output_directory: Path) -> Path:
    """Write an annotated MP4 of one video, unless it exists, and return its path.

    Args:
        tracks: Each track's row, and its box at each sampled time in seconds.
        output_directory: Created if it is missing.
    """
    source_path = Path(tracks[0][0].path)
    annotations = [(row.name, row.start, row.end, row.box) for row, _ in tracks]
    fingerprint = hashlib.sha256(os.fsencode(source_path.absolute()))
    fingerprint.update(ascii((source_path.stat().st_size, annotations)).encode())
    file_name = f"{files.sanitize_file_name(source_path.stem)}-{fingerprint.hexdigest()[:10]}.mp4"
    output_path = output_directory / file_name
    files.check_replaceable(output_path, "annotated")
    if not is_complete_video(output_path):
        with files.create_video_file(output_path) as partial_path:
            rewrite_video(source_path, partial_path, _FrameAnnotator(tracks).annotate_frame)
    return output_path


class _FrameAnnotator:
    """Draws the tracks that are visible in each frame. Frames must come in time order."""

    def __init__(self, tracks: Sequence[tuple[Row, Trajectory]]) -> None:
        self._pending = sorted(tracks, key=lambda track: track[0].start or 0, reverse=True)
        self._visible: list[tuple[Row, FloatArray]] = []

    def annotate_frame(self, frame: VideoFrame) -> ImageArray:
        time = frame.time + ROW_TIME_TOLERANCE_SECONDS
        while self._pending and (self._pending[-1][0].start or 0) <= time:
            row, trajectory = self._pending.pop()
            self._visible.append((row, _smooth_trajectory(trajectory)))
        self._visible = [track for track in self._visible if time < (track[0].end or 0)]
        pixels, scale = frame.pixels, min(1, MAX_SIDE_PIXELS / max(frame.pixels.shape))
        if scale < 1:
            resized = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            pixels = np.asarray(resized, np.uint8)
        if not self._visible:
            return pixels
        rows = [
            replace(row, box=_interpolate_box(trajectory, frame.time))
            for row, trajectory in self._visible
        ]
        image = Image.fromarray(pixels)
        draw_faces(image, rows, scale)
        return np.asarray(image)


def _interpolate_box(trajectory: FloatArray, time: float) -> Box:
    """Return the box at `time`, in seconds, of a trajectory from `_smooth_trajectory`."""
    times, *coordinates = trajectory
    return Box(*(round(np.interp(time, times, values)) for values in coordinates))


def _smooth_trajectory(trajectory: Trajectory) -> FloatArray:
    """Return an array of shape (5, n_samples): time, left, top, width and height."""
    times, left, top, width, height = np.array([(time, *box) for time, box in trajectory], float).T
    center_x = _smooth_values(left + width / 2, CENTER_KERNEL)
    center_y = _smooth_values(top + height / 2, CENTER_KERNEL)
    width, height = _smooth_values(width, SIZE_KERNEL), _smooth_values(height, SIZE_KERNEL)
    return np.array([times, center_x - width / 2, center_y - height / 2, width, height])


def _smooth_values(values: FloatArray, kernel: Sequence[float]) -> FloatArray:
    padded = np.pad(values, len(kernel) // 2, "reflect", reflect_type="odd")
    return np.convolve(padded, np.array(kernel) / sum(kernel), "valid")
