"""Preparing an aligned crop from another gallery for this gallery's models."""

from dataclasses import dataclass

import numpy as np

from facecli.arrays import ImageArray
from facecli.embedding.alignment import CROP_SIDE_PIXELS, decode_crop, encode_crop
from facecli.embedding.records import AlignedFace
from facecli.media.source import MediaSource
from facecli.options import DetectorName
from facecli.pipeline.face_pipeline import Pipeline
from facecli.pipeline.face_selection import FaceSelector

PADDING_PIXELS = CROP_SIDE_PIXELS // 2  # a detector needs a margin around the face


@dataclass(frozen=True)
class StoredCrop:
    """An aligned face as another gallery stores it.

    Attributes:
        digest: The SHA-256 of the image file that it came from.
        quality_scale: The part of its distance scale that is due to size and sharpness.
        content: The crop, as JPEG.
        detector: The detector whose landmarks aligned it, or "none" if it is not aligned.
    """

    digest: bytes
    quality_scale: float
    content: bytes
    detector: DetectorName


def prepare_crop(stored_crop: StoredCrop, pipeline: Pipeline) -> tuple[ImageArray, bytes] | None:
    """Return the RGB pixels to embed and the JPEG to store, or None if the crop is damaged.

    Two detectors align a face differently, which lowers its scores with any encoder. A crop from
    another detector is therefore aligned again, unless this one finds no face in it. A neural
    encoder must not get an unaligned crop, so for one without landmarks the result is None too.
    """
    try:
        crop = decode_crop(stored_crop.content)
    except OSError, TypeError, ValueError:
        return None
    if crop.shape != (CROP_SIDE_PIXELS, CROP_SIDE_PIXELS, 3):
        return None
    spec = pipeline.spec
    requires_alignment = stored_crop.detector == "none" and not spec.encoder_class.is_pixel_based
    if requires_alignment or spec.detector not in (stored_crop.detector, "none"):
        padding = (PADDING_PIXELS, PADDING_PIXELS)
        source = MediaSource.from_input(np.pad(crop, (padding, padding, (0, 0)), mode="edge"))
        [selection] = pipeline.select_faces(
            source, [FaceSelector(pick="center")], with_alternatives=False
        )
        if isinstance(selection.target, AlignedFace):
            return selection.target.crop, encode_crop(selection.target.crop)
    return None if requires_alignment else (crop, stored_crop.content)
