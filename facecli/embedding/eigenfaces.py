"""The eigenfaces encoder: contrast-normalized, windowed pixels of the face and its parts."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from facecli.arrays import FloatArray, ImageArray, l2_normalize
from facecli.embedding.alignment import CROP_SIDE_PIXELS
from facecli.embedding.base import CustomModelFile, Encoder
from facecli.inference.store import ModelStore
from facecli.options import FacePart


@dataclass(frozen=True)
class FaceRegionSpec:
    """A horizontally centered rectangle of the aligned crop.

    Attributes:
        top: The first row.
        bottom: The row after the last.
        inset: The number of columns left out on each side.
        size: The width and height after downscaling.
        window_sigma: The Gaussian window's standard deviation, as a fraction of the width.
        weight: The L2 norm of this region's part of the feature vector.
    """

    top: int
    bottom: int
    inset: int
    size: tuple[int, int]
    window_sigma: float
    weight: float

    def extract_pixels(self, gray: FloatArray) -> FloatArray:
        """Return the region's local contrast, windowed to suppress the background."""
        region = gray[self.top : self.bottom, self.inset : CROP_SIDE_PIXELS - self.inset]
        brightness = np.sqrt(cv2.resize(region, self.size, interpolation=cv2.INTER_AREA) + 5)
        sigma = self.size[0] / 9
        contrast = brightness - cv2.GaussianBlur(brightness, (0, 0), sigma)
        contrast = contrast / (np.sqrt(cv2.GaussianBlur(contrast**2, (0, 0), sigma)) + 0.5)
        window = create_gaussian_window(self.size, self.window_sigma)
        windowed: FloatArray = (contrast - np.vdot(contrast, window) / window.sum()) * window
        return windowed


FACE_REGION_SPECS: dict[FacePart, FaceRegionSpec] = {
    "face": FaceRegionSpec(top=0, bottom=112, inset=0, size=(32, 32), window_sigma=0.27, weight=1),
    "eyes": FaceRegionSpec(
        top=36, bottom=66, inset=20, size=(30, 12), window_sigma=0.4, weight=0.4
    ),
    "nose": FaceRegionSpec(
        top=54, bottom=84, inset=38, size=(14, 12), window_sigma=0.4, weight=0.4
    ),
    "mouth": FaceRegionSpec(
        top=80, bottom=106, inset=32, size=(18, 10), window_sigma=0.4, weight=0.4
    ),
}
# Misalignments: x and y shift in pixels, scale, and roll in degrees.
AUGMENTATIONS = ((1.5, 1, 1.02, 0), (-1, -1.5, 1, 2.5), (0, 0.5, 0.975, -2))


@cache
def create_gaussian_window(size: tuple[int, int], sigma: float) -> FloatArray:
    x, y = (np.linspace(-0.5, 0.5, 2 * side + 1)[1::2] for side in size)
    squared_distance = x**2 + (y[:, None] / 1.25) ** 2
    window: FloatArray = np.exp(-squared_distance / (2 * sigma**2)).astype(np.float32)
    return window


def convert_to_gray(crop: ImageArray) -> FloatArray:
    return np.asarray(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), np.float32)


class EigenfacesEncoder(Encoder):
    """Extracts the PCA's input. The PCA changes with the gallery, so its matcher holds it."""

    detector = "haar"
    uses_flip_tta = False  # the features are symmetrized already
    is_pixel_based = True
    tracking_cosines = (0.8, 0.6)

    def __init__(self, store: ModelStore, file: CustomModelFile | None) -> None:
        """There is nothing to load."""

    def extract_features(self, crop: ImageArray) -> FloatArray:
        return _symmetrize_regions(convert_to_gray(crop))

    @classmethod
    def extract_augmented_features(cls, crop: ImageArray) -> FloatArray:
        gray, feature_vectors = convert_to_gray(crop), []
        for x, y, scale, roll in AUGMENTATIONS:
            matrix = cv2.getRotationMatrix2D((55.5, 66), roll, scale)
            matrix = matrix + np.array([[0, 0, x], [0, 0, y]])
            warped = cv2.warpAffine(gray, matrix, gray.shape, borderMode=cv2.BORDER_REPLICATE)
            feature_vectors.append(_symmetrize_regions(np.asarray(warped, np.float32)))
        return np.stack(feature_vectors)


ENCODER = EigenfacesEncoder


def _symmetrize_regions(gray: FloatArray) -> FloatArray:
    """Add each region to its mirror image, which cancels side lighting and much of the yaw."""
    halves = []
    for region in FACE_REGION_SPECS.values():
        pixels = region.extract_pixels(gray)
        half = (pixels + pixels[:, ::-1])[:, : region.size[0] // 2]
        halves.append(region.weight * l2_normalize(half.ravel()))
    return l2_normalize(np.concatenate(halves))
