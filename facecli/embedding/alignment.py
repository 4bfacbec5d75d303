"""Alignment of a face to the 112 x 112 crop that encoders take, and that crop's stored form."""

import io
import math

import cv2
import numpy as np
from PIL import Image

from facecli.arrays import FloatArray, ImageArray, l2_normalize
from facecli.detection.base import Detection
from facecli.media.geometry import create_transform
from facecli.media.image import DecodedImage

CROP_SIDE_PIXELS = 112
# The ArcFace template, plus half a pixel because coordinates start at a pixel's corner.
REFERENCE_LANDMARKS = 0.5 + np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)
REFERENCE_CENTROID = REFERENCE_LANDMARKS.mean(axis=0)


def extract_aligned_crop(
    image: DecodedImage, detection: Detection, side: int = CROP_SIDE_PIXELS
) -> ImageArray:
    """Warp a face by the least-squares similarity from its landmarks to `REFERENCE_LANDMARKS`.

    Returns:
        RGB pixels of shape (side, side, 3). A larger `side` adds context at the same scale.
    """
    centroid = detection.landmarks.mean(axis=0)
    offsets = detection.landmarks - centroid
    (xx, xy), (yx, yy) = (offsets.T @ REFERENCE_LANDMARKS).tolist()
    dot, cross = xx + yy, yx - xy
    transform = create_transform(
        source=tuple(REFERENCE_CENTROID + (side - CROP_SIDE_PIXELS) / 2),
        target=tuple(centroid),
        scale=float(np.vdot(offsets, offsets)) / math.hypot(dot, cross),
        angle=math.atan2(cross, dot),
    )
    return image.extract_patch(transform, side)


def encode_crop(crop: ImageArray) -> bytes:
    full_color = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    options = (cv2.IMWRITE_JPEG_QUALITY, 96, *full_color)
    return cv2.imencode(".jpg", cv2.cvtColor(crop, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_crop(content: bytes) -> ImageArray:
    return np.asarray(Image.open(io.BytesIO(content), formats=["JPEG"]))


def compute_thumbnail(crop: ImageArray) -> FloatArray:
    """The crop's coarse pattern at length 1, so that a dot product is a correlation."""
    green = np.ascontiguousarray(crop[16:108, 16:96, 1])
    small = cv2.resize(green, (20, 23), interpolation=cv2.INTER_AREA).astype(np.float32)
    return l2_normalize(np.asarray(small - cv2.blur(small, (7, 7)), np.float32).ravel())
