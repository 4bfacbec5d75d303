"""The detector "none", for images that are already face crops."""

from PIL import Image

from facecli.arrays import FloatArray
from facecli.detection.base import Detection, Detector, compute_roll, count_quarter_turns
from facecli.media.geometry import create_patch_transform, transform_points
from facecli.media.image import DecodedImage

# Landmarks are located in a square patch, whose margin gives a tight crop the context that a
# detector needs. The image's shorter side takes each of these lengths until a face is found.
PATCH_SIDE_PIXELS = 160
PATCH_IMAGE_SIDES_PIXELS = (80, 48, 32)


class FixedCropDetector:
    """Takes an image's central square as the aligned crop, for a pixel-based encoder.

    Args:
        reference_landmarks: The alignment template of shape (5, 2), in crop pixels.
        crop_side: The side of an aligned crop, in pixels.
    """

    def __init__(self, reference_landmarks: FloatArray, crop_side: int) -> None:
        self._reference_landmarks = reference_landmarks
        self._crop_side = crop_side

    def detect(self, image: DecodedImage, *, foreground_only: bool = False) -> list[Detection]:
        """Return one detection whose box is the whole image."""
        transform = _create_centered_transform(image, self._crop_side, self._crop_side)
        landmarks = transform_points(self._reference_landmarks, transform)
        return [_create_detection(image, landmarks, confidence=1.0)]


class LandmarkCropDetector:
    """Takes an image as one face and locates its landmarks, for a neural encoder.

    A network needs aligned input: SFace accepted 10% of the non-mated pairs of tight LFW crops
    without alignment. So an image in which no landmarks are found has no detection.
    """

    def __init__(self, landmark_detector: Detector) -> None:
        self._landmark_detector = landmark_detector

    def detect(self, image: DecodedImage, *, foreground_only: bool = False) -> list[Detection]:
        """Return at most one detection: the whole image, with its largest face's landmarks."""
        for image_side in PATCH_IMAGE_SIDES_PIXELS:
            transform = _create_centered_transform(image, PATCH_SIDE_PIXELS, image_side)
            pixels = image.extract_patch(transform, PATCH_SIDE_PIXELS)
            patch = DecodedImage(Image.fromarray(pixels), is_upright=image.is_upright)
            if faces := self._landmark_detector.detect(patch, foreground_only=True):
                face = max(faces, key=lambda face: face.size)
                landmarks = transform_points(face.landmarks, transform)
                return [_create_detection(image, landmarks, face.confidence)]
        return []


def _create_centered_transform(image: DecodedImage, patch_side: int, image_side: int) -> FloatArray:
    """Return the transform of a central patch where the image's shorter side is `image_side` px."""
    scale = min(image.width, image.height) / image_side
    return create_patch_transform((image.width / 2, image.height / 2), patch_side, scale)


def _create_detection(image: DecodedImage, landmarks: FloatArray, confidence: float) -> Detection:
    # A detection's width runs from ear to ear, which is vertical in a sideways face.
    width, height = image.width, image.height
    if count_quarter_turns(compute_roll(landmarks)) % 2:
        width, height = height, width
    return Detection(
        center=(image.width / 2, image.height / 2),
        width=width,
        height=height,
        landmarks=landmarks,
        confidence=confidence,
    )
