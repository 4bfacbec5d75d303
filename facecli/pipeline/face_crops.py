"""Unaligned face crops with context, which users review and `enroll` reads."""

import math
from collections.abc import Iterator, Sequence

from PIL import Image

from facecli.arrays import FloatArray
from facecli.detection.base import compute_roll, count_quarter_turns
from facecli.embedding.records import AnalyzedFace
from facecli.media.geometry import create_patch_transform
from facecli.media.image import DecodedImage
from facecli.media.source import MediaSource
from facecli.pipeline.registration import correlate_patches, extract_patch
from facecli.types import Box
lazy from facecli.media.video.reader import read_frames_at

CONTEXT_SCALE = 1.8  # the side of a crop, relative to the longer side of the face's box
MAX_CROP_SIDE_PIXELS = 320  # the face then still exceeds the encoders' input resolution


def extract_face_crops(source: MediaSource, faces: Sequence[AnalyzedFace]) -> Iterator[Image.Image]:
    """Yield a square RGB crop for each of `faces`, which for a video must be sorted by time.

    Raises:
        PhotoError: `source` cannot be decoded.
    """
    if not source.is_video:
        with source.open_image() as image:
            crops = [extract_face_crop(image, face.box, face.landmarks) for face in faces]
        yield from crops  # outside the block, which holds a memory reservation
        return
    times = [face.interval.time if face.interval else 0 for face in faces]
    for frame, face in zip(read_frames_at(source.path, times), faces):
        yield extract_face_crop(DecodedImage(frame.to_image()), face.box, face.landmarks)


def correlate_crops(first: Image.Image | bytes, second: Image.Image | bytes) -> float:
    """Return the correlation, in [-1, 1], of the faces in two `extract_face_crops` crops.

    Raises:
        PhotoError: If the bytes of a crop cannot be decoded.
    """
    patches, sizes = [], []
    for crop in (DecodedImage(first), DecodedImage(second)):
        size = max(1, round(crop.width / CONTEXT_SCALE))
        margin = (crop.width - size) // 2
        patches.append(extract_patch(crop, Box(margin, margin, size, size)))
        sizes.append(size)
    return correlate_patches(patches[0], patches[1], min(sizes))


def extract_face_crop(image: DecodedImage, box: Box, landmarks: FloatArray) -> Image.Image:
    """Return a square RGB crop around `box`, upright according to `landmarks` of shape (5, 2).

    It is rotated only by quarter turns, and never upscaled, which would overstate the resolution.
    """
    left, top, width, height = box
    center = left + width // 2, top + height // 2
    extent = CONTEXT_SCALE * max(width, height)
    side = min(MAX_CROP_SIDE_PIXELS, 2 * round(extent / 2))
    angle = count_quarter_turns(compute_roll(landmarks)) * math.pi / 2
    scale = extent / side if side == MAX_CROP_SIDE_PIXELS else 1
    transform = create_patch_transform(center, side, scale, angle)
    return Image.fromarray(image.extract_patch(transform, side))
