"""PCA of face images for visualization: weights, nearest neighbors and reconstructions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, ImageArray, IntArray
from facecli.embedding.alignment import CROP_SIDE_PIXELS
from facecli.embedding.eigenfaces import FACE_REGION_SPECS, convert_to_gray, create_gaussian_window
from facecli.matching.fitting.pca import PrincipalComponents, fit_pca
from facecli.options import FacePart

# Bound the held-out comparison, whose effect is clearest in a small face space.
MAX_OTHER_FACE_COUNT = 200
MAX_MATED_FACE_COUNT = 20
MIN_WEIGHT_COUNT = 16  # components retained in `weights`, even if fewer are suggested
RECONSTRUCTION_STEP_COUNT = 7
# Images are normalized to this mean and standard deviation, in gray levels of 255.
MEAN_GRAY_LEVEL = 128
GRAY_LEVEL_SIGMA = 50


@dataclass(frozen=True)
class Reconstruction:
    """An image approximated from its first `component_count` weights.

    Attributes:
        component_count: The number of eigenvectors used.
        pixels: Shape (height, width).
        error: The root mean square error, in gray levels of 255.
    """

    component_count: int
    pixels: FloatArray
    error: float


class HeldOutComparison(NamedTuple):
    """An image of the person `name`, and face spaces with and without their other images."""

    name: str
    image: FloatArray
    with_person: EigenfaceAnalysis
    without_person: EigenfaceAnalysis


@dataclass(frozen=True)
class EigenfaceAnalysis:
    """The principal components of one part of some faces.

    Attributes:
        face_part: The region that `images` show.
        names: The person in each image.
        images: From `preprocess_face_part`, shape (n_faces, height, width).
    """

    face_part: FacePart
    names: list[str]
    images: FloatArray

    @classmethod
    def from_crops(
        cls, names: Sequence[str], crops: Sequence[ImageArray], face_part: FacePart
    ) -> EigenfaceAnalysis:
        images = np.stack([preprocess_face_part(crop, face_part) for crop in crops])
        return cls(face_part, list(names), images)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @cached_property
    def pca(self) -> PrincipalComponents:
        return fit_pca(self.images.reshape(len(self.images), -1))

    @cached_property
    def weights(self) -> FloatArray:
        """The projection of `images`, shape (n_faces, n_components)."""
        return self.project_images(self.images)

    def project_images(self, images: FloatArray) -> FloatArray:
        """Project `images` of shape (n, height, width) to weights of shape (n, n_components)."""
        eigenvectors = self.pca.eigenvectors[: max(self.pca.suggested_count, MIN_WEIGHT_COUNT)]
        return (images.reshape(len(images), -1) - self.pca.mean) @ eigenvectors.T

    def find_nearest(self, image: FloatArray, neighbor_count: int) -> IntArray:
        """Return the indices of the images nearest to `image` in face space, nearest first."""
        distances = np.linalg.norm(self.weights - self.project_images(image[None]), axis=1)
        return np.argsort(distances)[:neighbor_count]

    def reconstruct_image(
        self, image: FloatArray, max_component_count: int | None = None
    ) -> list[Reconstruction]:
        """Reconstruct `image` from geometrically increasing numbers of components."""
        eigenvectors = self.pca.eigenvectors[:max_component_count]
        weights = eigenvectors @ (image.ravel() - self.pca.mean)
        component_counts = np.geomspace(1, len(eigenvectors), RECONSTRUCTION_STEP_COUNT)
        reconstructions = []
        for count in np.unique(component_counts.round().astype(int)).tolist():
            pixels = self.pca.mean + weights[:count] @ eigenvectors[:count]
            error = float(np.sqrt(np.mean((pixels - image.ravel()) ** 2)))
            reconstructions.append(Reconstruction(count, pixels.reshape(self.image_shape), error))
        return reconstructions

    def build_held_out_comparison(self) -> HeldOutComparison | None:
        """Hold out the person with the most images. Return None if under two images remain."""
        [(name, _)] = Counter(sorted(self.names)).most_common(1)
        is_mated = np.array(self.names) == name
        probe_index, *mated_indices = np.flatnonzero(is_mated).tolist()
        other_indices = np.flatnonzero(~is_mated)[:MAX_OTHER_FACE_COUNT].tolist()
        if len(other_indices) < 2:
            return None
        mated_indices = mated_indices[:MAX_MATED_FACE_COUNT] or [probe_index]
        return HeldOutComparison(
            name=name,
            image=self.images[probe_index],
            with_person=self._select_images(mated_indices + other_indices),
            without_person=self._select_images(other_indices),
        )

    def _select_images(self, indices: list[int]) -> EigenfaceAnalysis:
        names = [self.names[index] for index in indices]
        return EigenfaceAnalysis(self.face_part, names, self.images[indices])


def preprocess_face_part(crop: ImageArray, face_part: FacePart) -> FloatArray:
    """Extract `face_part` in grayscale, normalize its contrast and apply a Gaussian window.

    The result has a higher resolution than the eigenfaces encoder uses, so that it can be viewed.

    Args:
        crop: An aligned RGB crop of shape (112, 112, 3).
        face_part: The region. The whole face is downscaled by 2.

    Returns:
        Gray levels of shape (height, width), centered on `MEAN_GRAY_LEVEL`.
    """
    region = FACE_REGION_SPECS[face_part]
    columns = slice(region.inset, CROP_SIDE_PIXELS - region.inset)
    gray = convert_to_gray(crop)[region.top : region.bottom, columns]
    if face_part == "face":
        half_side = CROP_SIDE_PIXELS // 2
        gray = gray.reshape(half_side, 2, half_side, 2).mean(axis=(1, 3))
    window = create_gaussian_window(gray.shape[::-1], region.window_sigma)
    centered = gray - np.average(gray, weights=window)
    sigma = np.sqrt(np.average(centered**2, weights=window))
    image: FloatArray = MEAN_GRAY_LEVEL + window * centered * GRAY_LEVEL_SIGMA / (sigma + 1)
    return image
