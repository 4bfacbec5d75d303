"""Similarity transforms as 2 x 3 matrices, and image warping.

Coordinates are continuous: pixel (0, 0) covers the square from (0, 0) to (1, 1). Angles are in
radians from the x axis toward the y axis, which is clockwise on a display.
"""

import math

import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray

type Point = tuple[float, float]


def create_transform(source: Point, target: Point, scale: float, angle: float = 0) -> FloatArray:
    """Return the 2 x 3 matrix that scales and rotates about `source` and moves it to `target`."""
    cosine, sine = scale * math.cos(angle), scale * math.sin(angle)
    x, y = source
    return np.array(
        [
            [cosine, -sine, target[0] - cosine * x + sine * y],
            [sine, cosine, target[1] - sine * x - cosine * y],
        ]
    )


def create_patch_transform(center: Point, side: int, scale: float, angle: float = 0) -> FloatArray:
    """Return the 2 x 3 matrix from a square patch's coordinates to the image's.

    Args:
        center: The center of the patch in the image.
        side: The side of the patch, in patch pixels.
        scale: Image pixels per patch pixel.
        angle: The rotation of the patch in the image. A face with this roll is upright in it.
    """
    return create_transform((side / 2, side / 2), center, scale, angle)


def get_scale(transform: FloatArray) -> float:
    """Return the factor by which a 2 x 3 similarity transform multiplies lengths."""
    return math.hypot(transform[0, 0], transform[1, 0])


def transform_point(point: Point, transform: FloatArray) -> Point:
    (xx, xy, x_offset), (yx, yy, y_offset) = transform.tolist()
    return xx * point[0] + xy * point[1] + x_offset, yx * point[0] + yy * point[1] + y_offset


def transform_points(points: FloatArray, transform: FloatArray) -> FloatArray:
    """Apply a 2 x 3 matrix to `points` of shape (..., 2)."""
    return points @ transform[:, :2].T + transform[:, 2]


def warp_image(
    pixels: ImageArray,
    transform: FloatArray,
    size: tuple[int, int],
    border_mode: int = cv2.BORDER_CONSTANT,
) -> ImageArray:
    """Resample `pixels` bilinearly.

    Args:
        pixels: Shape (H, W) or (H, W, 3).
        transform: The 2 x 3 matrix from output coordinates to those of `pixels`.
        size: The width and height of the output.
        border_mode: OpenCV's rule for samples outside `pixels`; black by default.
    """
    matrix = transform.copy()
    # OpenCV's integer coordinates are pixel centers.
    matrix[:, 2] = [value - 0.5 for value in transform_point((0.5, 0.5), transform)]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, matrix, size, None, flags, border_mode), np.uint8)
