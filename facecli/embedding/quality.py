"""Face image quality, measured on the aligned crop and independent of the encoder."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.types import Reason


@dataclass(frozen=True)
class QualityThresholds:
    min_width: float  # pixels
    min_sharpness: float


# Below these, downscaled or blurred LFW faces had non-mated scores as high as their mated ones.
ENROLLMENT_QUALITY = QualityThresholds(min_width=32, min_sharpness=0.16)
PROBE_QUALITY = QualityThresholds(min_width=19, min_sharpness=0.125)


@dataclass(frozen=True, slots=True)
class Quality:
    """The size and sharpness of one face.

    Attributes:
        width: The face's width in pixels of the source image.
        sharpness: The ratio of fine to coarse contrast: about 0.4 if sharp, 0.1 if very blurred.
    """

    width: float
    sharpness: float

    @classmethod
    def from_crop(cls, crop: ImageArray, width: float) -> Quality:
        """Measure the green channel of the inner face, at half the crop's resolution."""
        green = crop[28:104, 24:88, 1].astype(np.float32)
        gray = green[::2, ::2] + green[1::2, ::2] + green[::2, 1::2] + green[1::2, 1::2]
        coarse = np.abs(gray[4:] - gray[:-4]).mean() + np.abs(gray[:, 4:] - gray[:, :-4]).mean()
        return cls(width, float(_measure_fine_contrast(gray) / max(coarse, 1e-6)))

    @property
    def quality_scale(self) -> float:
        """The distance scale for blur and size alone, which an encoder may refine."""
        blur_scale = np.interp(self.sharpness, [0.11, 0.14, 0.2, 0.28], [1.15, 1.09, 1.05, 1])
        size_scale = np.interp(self.width, [14, 20, 36], [1.1, 1.06, 1])
        return float(max(blur_scale, size_scale))

    def get_rejection_reason(self, thresholds: QualityThresholds) -> Reason | None:
        if self.width < thresholds.min_width:
            sizes = f"{int(self.width)} px wide; {thresholds.min_width} are needed"
            return Reason("too_small", f"the face is too small ({sizes})")
        if self.sharpness < thresholds.min_sharpness:
            return Reason("too_blurred", "the face is too blurred")
        return None


class CaptureConditions(NamedTuple):
    """Log ratios of crop statistics, which do not depend on brightness or contrast."""

    eye_shadow: float  # brightness of the forehead to that of the eyes
    side_shadow: float  # brightness of the brighter cheek to that of the other
    noise: float  # contrast at a scale of 2 px to that at 4 px; high only under heavy noise
    blur: float  # contrast at 8 px to that at 4 px, which noise hardly affects


def measure_conditions(crop: ImageArray) -> CaptureConditions:
    """Measure an RGB crop of shape (112, 112, 3) on a pyramid of its green channel."""
    pyramid: list[FloatArray] = [crop[24:104, 24:88, 1].astype(np.float32)]
    for _ in range(3):
        row_sums = pyramid[-1][::2] + pyramid[-1][1::2]
        pyramid.append((row_sums[:, ::2] + row_sums[:, 1::2]) / 4)
    contrast_2px, contrast_4px, contrast_8px = (
        math.log(_measure_fine_contrast(level) + 1e-3) for level in pyramid[1:]
    )
    cells = np.log(pyramid[-1] + 12)  # 10 rows and 8 columns; the offset damps noise near black
    forehead, eyes = cells[:2, 2:6].sum() / 8, cells[3, [1, 2, 5, 6]].sum() / 4
    return CaptureConditions(
        eye_shadow=float(forehead - eyes),
        side_shadow=math.fabs(cells[:, :3].sum() - cells[:, 5:].sum()) / 30,
        noise=contrast_2px - contrast_4px,
        blur=contrast_8px - contrast_4px,
    )


def _measure_fine_contrast(gray: FloatArray) -> float:
    """Return the mean absolute Laplacian."""
    neighbor_sums = gray[2:, 1:-1] + gray[:-2, 1:-1] + gray[1:-1, 2:] + gray[1:-1, :-2]
    return float(np.abs(4 * gray[1:-1, 1:-1] - neighbor_sums).sum()) / neighbor_sums.size
