"""Compare two patches after subpixel registration, to tell one exposure from two."""

from itertools import product

import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.media.geometry import create_patch_transform
from facecli.media.image import DecodedImage
from facecli.types import Box

PATCH_SIDE_PIXELS = 96
MARGIN_PIXELS = 8  # of a patch, which allows for the shift between two detections
# The ratio of a registration's two scale factors. Edited copies of LFW images stay under 1.004; a
# head that turns or nods between two shots is foreshortened by more.
MAX_ANISOTROPY = 1.006
# The coarse registration of edited LFW images has a correlation of at least 0.978 and an anisotropy
# of at most 1.025. Over half of the similar ORL and NUAA pairs fail these looser bounds.
MIN_COARSE_CORRELATION, MAX_COARSE_ANISOTROPY = 0.96, 1.05
COARSE_SIGMA_PIXELS = 3  # of the band that gives the orientation and the initial warp
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-4)


def extract_patch(image: DecodedImage, box: Box) -> ImageArray:
    """Return the square around `box` in grayscale, with shape (PATCH_SIDE_PIXELS,) * 2."""
    center = box.left + box.width / 2, box.top + box.height / 2
    scale = max(box.width, box.height) / PATCH_SIDE_PIXELS
    patch = image.extract_patch(
        create_patch_transform(center, PATCH_SIDE_PIXELS, scale), PATCH_SIDE_PIXELS
    )
    return np.asarray(cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY), np.uint8)


def correlate_patches(
    first: ImageArray, second: ImageArray, face_size: int, *, stop_early: bool = False
) -> float:
    """Return the correlation of two patches' fine detail, in [-1, 1], after affine registration.

    It is invariant to tone curves, quarter turns and mirroring. It is 0 if no similarity transform
    registers the patches.

    Args:
        first: A result of `extract_patch`.
        second: Another one.
        face_size: The longer side of the smaller source box, in pixels. Detail that is finer than
            this resolution is ignored.
        stop_early: Return 0 as soon as the coarse registration rules out a near-duplicate.
    """
    sigma = max(1.0, PATCH_SIDE_PIXELS / face_size)
    reference, moving = first.astype(np.float32), second.astype(np.float32)
    # The coarse band loses nothing at half resolution, where an iteration takes a quarter as long.
    coarse_reference = _filter_band(_halve_size(reference), COARSE_SIGMA_PIXELS / 2)
    coarse_moving = _filter_band(_halve_size(moving), COARSE_SIGMA_PIXELS / 2)
    orientation = max(
        product((False, True), range(4)),
        key=lambda candidate: np.vdot(coarse_reference, _reorient_patch(coarse_moving, *candidate)),
    )
    coarse_moving = _reorient_patch(coarse_moving, *orientation)
    half_margin = MARGIN_PIXELS // 2
    warp: FloatArray = np.array([[1, 0, half_margin], [0, 1, half_margin]], np.float32)
    try:
        correlation, warp = _register_patches(coarse_reference, coarse_moving, warp, half_margin)
        if stop_early and (
            correlation < MIN_COARSE_CORRELATION
            or _compute_anisotropy(warp) > MAX_COARSE_ANISOTROPY
        ):
            return 0.0
        # At full resolution, the center of half-resolution pixel x is at 2x + 0.5.
        warp[:, 2] = 2 * warp[:, 2] + 0.5 - 0.5 * warp[:, :2].sum(axis=1)
        fine_reference = _filter_band(reference, sigma)
        fine_moving = _filter_band(_reorient_patch(moving, *orientation), sigma)
        correlation, warp = _register_patches(fine_reference, fine_moving, warp, MARGIN_PIXELS)
    except cv2.error:  # the iteration diverged
        return 0.0
    return correlation if _compute_anisotropy(warp) <= MAX_ANISOTROPY else 0.0


def _compute_anisotropy(warp: FloatArray) -> float:
    """Return the ratio of the larger scale factor of a 2 x 3 `warp` to the smaller."""
    return float(np.linalg.cond(warp[:, :2]))


def _register_patches(
    reference: FloatArray, moving: FloatArray, initial_warp: FloatArray, margin: int
) -> tuple[float, FloatArray]:
    """Maximize the enhanced correlation coefficient (ECC) over affine warps of `moving`.

    Returns:
        The correlation, and the 2 x 3 warp from `reference` without its `margin` to `moving`.
    """
    template = reference[margin:-margin, margin:-margin]
    mask = np.ones(moving.shape, np.uint8)
    correlation, warp = cv2.findTransformECC(
        template, moving, initial_warp, cv2.MOTION_AFFINE, _ECC_CRITERIA, mask, 1
    )
    return float(correlation), np.asarray(warp, np.float32)


def _halve_size(patch: FloatArray) -> FloatArray:
    halved = cv2.resize(patch, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.asarray(halved, np.float32)


def _reorient_patch(patch: FloatArray, is_mirrored: bool, quarter_turns: int) -> FloatArray:
    return np.ascontiguousarray(np.rot90(patch[:, ::-1] if is_mirrored else patch, quarter_turns))


def _filter_band(patch: FloatArray, sigma: float) -> FloatArray:
    """Apply a difference of Gaussians whose finer `sigma` is in pixels."""
    fine, coarse = (cv2.GaussianBlur(patch, (0, 0), scale * sigma) for scale in (1, 2))
    return np.asarray(fine - coarse, np.float32)
