"""SFace, the default encoder, with the constants that benchmarks/calibrate.py derives for it."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.embedding.base import CustomModelFile, Embedding, Encoder, compute_mean_unit_vector
from facecli.embedding.score_normalization import QualityFeatures, ScoreNormalizer
from facecli.inference.store import ModelStore
from facecli.options import DetectorName
lazy from facecli.inference import networks

CALIBRATION_PATH = Path(__file__).with_name("sface_calibration.json")
CENTROIDS_PATH = Path(__file__).with_name("sface_centroids.npy")


@cache
def load_calibration() -> Any:
    return json.loads(CALIBRATION_PATH.read_bytes())


def load_normalizer() -> ScoreNormalizer:
    calibration = load_calibration()
    return ScoreNormalizer(
        centroids=np.load(CENTROIDS_PATH).astype(np.float32),
        scale_weights=np.array(calibration["scale_weights"], np.float32),
        covariate_weights=np.array(calibration["covariate_weights"], np.float32),
    )


class SFaceEncoder(Encoder):
    """OpenCV's SFace network, followed by score normalization."""

    revision = 3
    tta_score_deltas = (-0.03, 0.04)
    tracking_cosines = (0.4, 0.16)  # reached by about 1 in 10,000 and 1 in 10 non-mated pairs

    def __init__(self, store: ModelStore, file: CustomModelFile | None) -> None:
        self._network = networks.load_sface(store)
        self._normalizer = load_normalizer()

    def extract_features(self, crop: ImageArray) -> FloatArray:
        return self._network(crop)[0].ravel()

    def build_embedding(
        self, feature_vectors: Sequence[FloatArray], crop: ImageArray, quality_scale: float
    ) -> Embedding:
        return self._normalizer.build_embedding(
            compute_mean_unit_vector(feature_vectors),
            QualityFeatures.from_crop(feature_vectors, crop, quality_scale),
        )

    @classmethod
    def get_non_mated_quantiles(cls, detector: DetectorName) -> Sequence[float]:
        """Return YuNet's quantiles for every detector: a poorer alignment lowers all scores."""
        return list(load_calibration()["z_quantiles"])

    @classmethod
    def get_kin_threshold(cls, image_count: int) -> float:
        single_image_threshold, multiple_image_threshold = load_calibration()["kin_thresholds"]
        return float(multiple_image_threshold if image_count > 1 else single_image_threshold)


ENCODER = SFaceEncoder
