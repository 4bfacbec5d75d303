"""Selects the video frames in which to detect faces, so that no face can appear between them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from facecli.arrays import ImageArray
from facecli.media.video.decoder import VideoFrame

MAX_SCAN_INTERVAL_SECONDS = 0.16
MAX_BUFFERED_FRAME_COUNT = 10  # bounds the memory at high frame rates
THUMBNAIL_SIDE_PIXELS = 160  # the longer side; the smallest detectable face spans three pixels
# Frames are compared by the mean difference, in 8-bit values, of the worst 3 x 3 window.
WINDOW_SIZE = (3, 3)
MAX_TRANSIENT_DIFFERENCE = 10  # above sensor noise and compression artifacts
MAX_DISPLACED_DIFFERENCE = 16
DISPLACEMENT_KERNEL = np.ones((5, 5), np.uint8)  # tolerates a shift of two thumbnail pixels
MAX_CUT_CORRELATION = 0.5  # of the thumbnails of two consecutive frames


@dataclass(frozen=True)
class SelectedFrame:
    """A frame in which to detect faces.

    Attributes:
        follows_cut: Whether there is a shot boundary since the previous selected frame.
    """

    frame: VideoFrame
    follows_cut: bool


def select_frames(frames: Iterable[VideoFrame]) -> Iterator[SelectedFrame]:
    """Yield the first and last frames, frames at regular intervals, and any with new content.

    A frame has new content if the selected frames before and after it do not account for it, as
    with a flash frame or fast motion.
    """
    buffered: list[VideoFrame] = []
    thumbnails: list[ImageArray] = []
    for frame in frames:
        if not buffered:
            height, width = frame.pixels.shape[:2]
            scale = THUMBNAIL_SIDE_PIXELS / max(height, width)
            size = max(1, round(width * scale)), max(1, round(height * scale))
            yield SelectedFrame(frame, follows_cut=False)
        buffered.append(frame)
        thumbnails.append(_create_thumbnail(frame.pixels, size))
        is_due = frame.time - buffered[0].time >= MAX_SCAN_INTERVAL_SECONDS
        if is_due or len(buffered) > MAX_BUFFERED_FRAME_COUNT:
            yield from _select_buffered_frames(buffered, thumbnails)
            buffered, thumbnails = buffered[-1:], thumbnails[-1:]
    if len(buffered) > 1:
        yield from _select_buffered_frames(buffered, thumbnails)


def _select_buffered_frames(
    frames: Sequence[VideoFrame], thumbnails: Sequence[ImageArray]
) -> Iterator[SelectedFrame]:
    """Bisect `frames`, whose first was already selected and whose last always is."""
    first, *inner, last = thumbnails
    has_cut = any(map(_is_cut, thumbnails, thumbnails[1:]))
    if inner and (has_cut or any(_has_new_content(each, first, last) for each in inner)):
        middle = len(frames) // 2
        yield from _select_buffered_frames(frames[: middle + 1], thumbnails[: middle + 1])
        yield from _select_buffered_frames(frames[middle:], thumbnails[middle:])
    else:
        yield SelectedFrame(frames[-1], follows_cut=has_cut)


def _create_thumbnail(pixels: ImageArray, size: tuple[int, int]) -> ImageArray:
    """Return a gray image of `size` (width, height), averaged from 4 x 4 samples per pixel."""
    sampled = cv2.resize(pixels, (4 * size[0], 4 * size[1]), interpolation=cv2.INTER_NEAREST)
    gray = cv2.cvtColor(sampled, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.resize(gray, size, interpolation=cv2.INTER_AREA), np.uint8)


def _has_new_content(thumbnail: ImageArray, before: ImageArray, after: ImageArray) -> bool:
    """Return whether `thumbnail` shows something that is in neither `before` nor `after`."""
    # It differs from both where they agree with each other. The arithmetic saturates at 0.
    difference = cv2.min(cv2.absdiff(thumbnail, before), cv2.absdiff(thumbnail, after))
    change = cv2.dilate(cv2.absdiff(before, after), DISPLACEMENT_KERNEL[:3, :3])
    transient = cv2.subtract(difference, change)
    # In a pan they agree nowhere, so it is also compared with the range of values nearby.
    upper = cv2.dilate(cv2.max(before, after), DISPLACEMENT_KERNEL)
    lower = cv2.erode(cv2.min(before, after), DISPLACEMENT_KERNEL)
    displaced = cv2.max(cv2.subtract(thumbnail, upper), cv2.subtract(lower, thumbnail))
    return bool(
        cv2.blur(transient, WINDOW_SIZE).max() > MAX_TRANSIENT_DIFFERENCE
        or cv2.blur(displaced, WINDOW_SIZE).max() > MAX_DISPLACED_DIFFERENCE
    )


def _is_cut(previous: ImageArray, current: ImageArray) -> bool:
    first, second = (each[::4, ::4] - each.mean() for each in (previous, current))
    norm = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(np.vdot(first, second) < MAX_CUT_CORRELATION * norm)
