"""Conversion of arrays and Pillow images, in any mode and bit depth, to 8-bit RGB or gray."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from facecli.arrays import ImageArray
from facecli.errors import PhotoError
from facecli.options import Channels

# Files seldom record how many of their bits are used, so the white level is inferred.
COMMON_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
MAX_WHITE_OVERSHOOT = 1.1  # sharpening and resampling leave values slightly above white
OUTLIER_FRACTION = 0.001  # hot pixels and specular highlights, which must not set the scale
QUANTILE_SAMPLE_COUNT = 250_000
ROWS_PER_CHUNK = 64  # bounds the size of the float32 temporary
ICC_COLOR_SPACE_BY_MODE = {"RGB": b"RGB ", "L": b"GRAY"}


def convert_to_uint8(values: NDArray[np.generic]) -> ImageArray:
    """Rescale `values`, of shape (H, W) or (H, W, C) and any numeric dtype, to 0-255.

    White is the one of `COMMON_WHITE_LEVELS` that the values approach, or else their maximum
    without outliers. NaN becomes 0.
    """
    stride = max(1, math.isqrt(values.size // QUANTILE_SAMPLE_COUNT))
    sample = np.nan_to_num(values[::stride, ::stride], posinf=0, neginf=0).astype(float)
    minimum, maximum = np.quantile(sample, (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION))
    candidate_levels = (
        level
        for level in COMMON_WHITE_LEVELS
        if level / 4 <= maximum <= level * MAX_WHITE_OVERSHOOT
    )
    black_level, white_level = min(0, minimum), next(candidate_levels, maximum)
    gain = 255 / (white_level - black_level or 1)
    pixels = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), ROWS_PER_CHUNK):
        rows = slice(top, top + ROWS_PER_CHUNK)
        scaled = (values[rows].astype(np.float32) - black_level) * gain
        pixels[rows] = np.fmin(np.fmax(scaled, 0), 255).round()  # np.clip would keep NaN
    return pixels


def convert_to_rgb_or_gray(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB or L, composited onto white. The input is not modified."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these modes
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
        background = Image.new(image.mode[:-1], image.size, "white")
        background.paste(image, mask=image)
        return background
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def attach_icc_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Store `profile` in `image.info` if it is for the mode of `image`, and return `image`."""
    if profile[16:20] == ICC_COLOR_SPACE_BY_MODE[image.mode]:
        image.info["icc_profile"] = profile
    return image


def convert_array_to_image(array: np.ndarray, channel_order: Channels) -> Image.Image:
    """Copy `array` into an 8-bit Pillow image in mode L, RGB or RGBA.

    Args:
        array: Shape (H, W) or (H, W, C). Any dtype but uint8 is rescaled to 0-255.
        channel_order: "rgb" or "bgr", the order of the color channels in `array`.

    Raises:
        PhotoError: The shape or dtype is not that of an image.
    """
    pixels = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_color = pixels.ndim == 3 and pixels.shape[2] in (3, 4)
    if not (is_color or pixels.ndim == 2) or not pixels.size or pixels.dtype.kind not in "uif":
        raise PhotoError(
            "Expected a non-empty integer or float array of shape (H, W) or (H, W, C) with C in "
            f"(1, 3, 4), got shape={array.shape}, dtype={array.dtype}."
        )
    if pixels.dtype != np.uint8:
        pixels = convert_to_uint8(pixels.reshape(len(pixels), -1)).reshape(pixels.shape)
    mode = ("RGB", "RGBA")[pixels.shape[2] - 3] if is_color else "L"
    raw_mode = mode.replace("RGB", channel_order.upper())
    data = np.ascontiguousarray(pixels).data
    return Image.frombytes(mode, pixels.shape[1::-1], data, "raw", raw_mode)
