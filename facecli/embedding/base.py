"""The embedding type, and the interface that every encoder implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from facecli.arrays import FloatArray, ImageArray, l2_normalize
from facecli.errors import ModelError
from facecli.inference.store import ModelStore
from facecli.options import DetectorName

# The index stores a covariate by its position here.
Covariate = Literal["young", "covered", "blurred", "small", "light"]


@dataclass(frozen=True, slots=True)
class Embedding:
    """One face, ready for comparison.

    Attributes:
        unit_vector: Shape (n_dimensions,), in float16 so that an index returns the same values.
        distance_scale: The factor, about 1, on this face's cosine distance to every other face.
        kin_offset: The amount added to `Encoder.get_kin_threshold` for this face.
        covariate: The likely cause of a high `distance_scale`, or None.
    """

    unit_vector: FloatArray
    distance_scale: float
    kin_offset: float = 0.0
    covariate: Covariate | None = None


@dataclass(frozen=True)
class CustomModelFile:
    """A user-supplied ONNX encoder: its path, and the hex digest of its content."""

    path: Path
    sha256: str


class Encoder(ABC):
    """Turns an aligned crop into an embedding.

    The class attributes describe the embeddings without loading a model; an instance loads it.

    Attributes:
        revision: Increment it when a crop's embedding changes. Galleries and indexes then re-embed.
        detector: The default detector.
        uses_flip_tta: Whether averaging with the mirrored crop improves an embedding.
        is_pixel_based: Whether the features are pixels, which need a PCA of the gallery's faces
            and are too weak to detect a mislabeled image.
        min_score_margin: The amount by which a match must outscore every competing candidate.
        tta_score_deltas: The range by which flip TTA changes nearly all scores.
        tracking_cosines: Between video frames, the minimum cosine that links two faces into one
            track, and the cosine below which a track is split.
    """

    revision: ClassVar[int] = 1
    detector: ClassVar[DetectorName] = "yunet"
    uses_flip_tta: ClassVar[bool] = True
    is_pixel_based: ClassVar[bool] = False
    min_score_margin: ClassVar[float] = 0.04
    tta_score_deltas: ClassVar[tuple[float, float]] = (-0.05, 0.05)
    tracking_cosines: ClassVar[tuple[float, float]] = (0.6, 0.4)

    @abstractmethod
    def __init__(self, store: ModelStore, file: CustomModelFile | None) -> None: ...

    @abstractmethod
    def extract_features(self, crop: ImageArray) -> FloatArray:
        """Return the unnormalized feature vector of an RGB crop of shape (112, 112, 3)."""

    def build_embedding(
        self, feature_vectors: Sequence[FloatArray], crop: ImageArray, quality_scale: float
    ) -> Embedding:
        """Combine one face's feature vectors into its embedding.

        Args:
            feature_vectors: Results of `extract_features`, for the crop and optionally its mirror
                image, or for several video frames.
            crop: The aligned crop, or that of the best frame.
            quality_scale: The distance scale that the face's width and sharpness imply.

        Raises:
            ModelError: The feature vectors are zero or not finite.
        """
        unit_vector = compute_mean_unit_vector(feature_vectors)
        return Embedding(unit_vector.astype(np.float16), quality_scale)

    @classmethod
    def get_non_mated_quantiles(cls, detector: DetectorName) -> Sequence[float] | None:
        """Return the bundled `Calibration.z_quantiles`, or None to have each gallery fit them."""
        return None

    @classmethod
    def get_kin_threshold(cls, image_count: int) -> float | None:
        """Return the score that few close relatives of a person with `image_count` images reach.

        A probe's `kin_offset` is added to it. It is None for an encoder not measured on relatives.
        """
        return None

    @classmethod
    def extract_augmented_features(cls, crop: ImageArray) -> FloatArray | None:
        """Return the features of slightly misaligned crops, if a fit must learn to ignore those."""
        return None


def compute_mean_unit_vector(feature_vectors: Sequence[FloatArray]) -> FloatArray:
    """Return the L2-normalized mean of the L2-normalized `feature_vectors`."""
    unit_vector = l2_normalize(l2_normalize(np.asarray(feature_vectors)).sum(axis=0))
    if not unit_vector @ unit_vector > 0.5:  # negated so that NaN fails too
        raise ModelError("The encoder returned a zero or non-finite vector: use another encoder.")
    return unit_vector
