"""Presentation attack detection: whether a face is live, or a print held up to the camera.

The user supplies the model. The preprocessing is that of facenox/face-antispoof-onnx.
benchmarks/liveness.py measures the error rates for the constants below.
"""

import math
import os
from functools import lru_cache
from pathlib import Path

import numpy as np
lazy import cv2

from facecli.arrays import ImageArray
from facecli.detection.base import Detection, count_quarter_turns
from facecli.errors import ModelError
from facecli.hints import Argument
from facecli.types import Box
lazy from facecli.inference.networks import load_liveness_network
lazy from facecli.media.geometry import create_transform
lazy from facecli.media.image import DecodedImage

MODEL_VARIABLE = "FACECLI_LIVENESS"
INPUT_SIDE_PIXELS = 128
# The crop's side over the box's longer side. The model was trained with this ratio, and on half
# of the NUAA subjects it separated live frames from prints best among ratios from 1.1 to 2.2.
CROP_SIDE_RATIO = 1.5
# Of the crop before its antialiased resizing, which is fastest for a factor of exactly 2.
MAX_PATCH_SIDE_PIXELS = 2 * INPUT_SIDE_PIXELS
# On the same subjects, this accepts 2% of prints and 90% of live frames.
MIN_LIVE_PROBABILITY = 0.4
MIN_LIVE_LOG_ODDS = math.log(MIN_LIVE_PROBABILITY / (1 - MIN_LIVE_PROBABILITY))
# In log odds from the threshold. Beyond it, the mirror image changed no decision on those subjects.
FLIP_TTA_MARGIN = 2.5
# Downscaling removes a print's texture: 12% of prints pass at 28 pixels, 3% at 40 and 2% at 56.
MIN_FACE_SIDE_PIXELS = 48


def is_large_enough(box: Box) -> bool:
    return min(box.width, box.height) >= MIN_FACE_SIDE_PIXELS


def is_live(probability: float) -> bool:
    return probability >= MIN_LIVE_PROBABILITY


class LivenessDetector:
    """A thread-safe classifier of live and spoofed faces.

    Args:
        path: An ONNX file from RGB in [0, 1] of shape (1, 3, 128, 128) to logits (live, spoof).

    Raises:
        ModelError: The file is not such a model.
        OSError: The file cannot be read.
    """

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._network = load_liveness_network(path.read_bytes(), path.name, INPUT_SIDE_PIXELS)
        # This validates the output, and keeps the slow first inference off the first face.
        self._classify_crop(np.full((INPUT_SIDE_PIXELS, INPUT_SIDE_PIXELS, 3), 128, np.uint8))

    def estimate_liveness(self, image: DecodedImage, detection: Detection) -> float:
        """Return the probability that `detection` in `image` is live, rounded to four decimals.

        It is 0 for a face under `MIN_FACE_SIDE_PIXELS`, which the model cannot classify.

        Raises:
            ModelError: The model's output is not finite.
        """
        box = detection.compute_box(image)
        if not is_large_enough(box):
            return 0.0
        crop = extract_context_crop(image, box)
        return self._classify_crop(np.rot90(crop, count_quarter_turns(detection.roll)))

    def _classify_crop(self, crop: ImageArray) -> float:
        """Return the probability for `crop`, averaged with its mirror image if it is borderline."""
        log_odds = self._compute_log_odds(crop)
        if abs(log_odds - MIN_LIVE_LOG_ODDS) < FLIP_TTA_MARGIN:
            log_odds = (log_odds + self._compute_log_odds(crop[:, ::-1])) / 2
        if not math.isfinite(log_odds):
            raise ModelError(f"The liveness model {self._name} gave the logit {log_odds}.")
        return round((1 + math.tanh(log_odds / 2)) / 2, 4)  # a sigmoid that cannot overflow

    def _compute_log_odds(self, crop: ImageArray) -> float:
        live_logit, spoof_logit = self._network(crop)[0]
        return float(live_logit) - float(spoof_logit)


def extract_context_crop(image: DecodedImage, box: Box) -> ImageArray:
    """Return the square around `box` as RGB of shape (128, 128, 3), reflected at image borders."""
    side = round(CROP_SIDE_RATIO * max(box.width, box.height))
    left, top = box.left + (box.width - side) // 2, box.top + (box.height - side) // 2
    patch_side = min(side, MAX_PATCH_SIDE_PIXELS)
    scale = side / patch_side
    patch = image.extract_patch(create_transform((0, 0), (left, top), scale), patch_side)

    # The patch is black outside the image, so those margins are replaced.
    overhangs = (-top, top + side - image.height, -left, left + side - image.width)
    margins = [max(0, math.ceil(overhang / scale)) for overhang in overhangs]
    top_margin, bottom_margin, left_margin, right_margin = margins
    interior = patch[
        top_margin : patch_side - bottom_margin, left_margin : patch_side - right_margin
    ]
    padded = cv2.copyMakeBorder(
        interior, top_margin, bottom_margin, left_margin, right_margin, cv2.BORDER_REFLECT_101
    )
    interpolation = cv2.INTER_AREA if patch_side >= INPUT_SIDE_PIXELS else cv2.INTER_LANCZOS4
    crop = cv2.resize(padded, (INPUT_SIDE_PIXELS,) * 2, interpolation=interpolation)
    return np.asarray(crop, np.uint8)


def load_liveness_detector(model_path: str | None) -> LivenessDetector | None:
    """Return the detector at `model_path` or else at $FACECLI_LIVENESS, or None if both are unset.

    An empty value is an error, so that an unset shell variable cannot turn the check off.

    Raises:
        ModelError: The value is empty, or the file is unreadable or not a liveness model.
    """
    origin = str(Argument("liveness"))
    if model_path is None:
        origin, model_path = MODEL_VARIABLE, os.environ.get(MODEL_VARIABLE)
    if model_path is None:
        return None
    if not model_path:
        raise ModelError(f"{origin} is empty: set it to the path of an ONNX liveness model.")
    path = Path(model_path).absolute()
    if not path.is_file():
        raise ModelError(f"{origin} must name an ONNX file, and there is no file {model_path}.")
    try:
        return _load_cached_detector(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise ModelError(
            f"Cannot read the liveness model {model_path} ({error.strerror})."
        ) from error


@lru_cache(maxsize=1)
def _load_cached_detector(path: Path, _modification_time_ns: int) -> LivenessDetector:
    return LivenessDetector(path)
