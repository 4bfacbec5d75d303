"""The methods of `Recognizer` that train, evaluate and inspect a matcher."""

from pathlib import Path

from facecli.api.base import RecognizerBase, convert_to_path, convert_to_path_string
from facecli.media.file_discovery import PathLike
from facecli.media.source import ImageInput, MediaSource
from facecli.options import (
    DISPLAYED_COMPONENTS_RANGE,
    DetectorName,
    FacePart,
    Metric,
    Pick,
    validate_argument,
    validate_arguments,
)
lazy from facecli.evaluation.evaluate import run_evaluation
lazy from facecli.evaluation.results import Evaluation
lazy from facecli.training.inspect_eigenfaces import EigenfacesReport, inspect_eigenfaces
lazy from facecli.training.train import GalleryMetrics, train_gallery


class TrainingMixin(RecognizerBase):
    """Metric learning, evaluation and eigenface analysis."""

    def train(
        self,
        folder: PathLike | None = None,
        *,
        encoder: PathLike | None = None,
        metric: Metric | None = None,
        components: int | None = None,
        margin: float | None = None,
        false_match_rate: float | None = None,
        pick: Pick | None = None,
    ) -> tuple[GalleryMetrics, GalleryMetrics]:
        """Fit the gallery's metric and calibrate its thresholds.

        A setting that is None keeps the value that the gallery has.

        Args:
            folder: Additional training data, with a subdirectory for each person. These people
                are not enrolled.
            encoder: Convert the gallery to "sface", "eigenfaces" or this ONNX file.
            metric: The metric to learn. "auto" keeps one only if it lowers the error.
            components: The number of eigenfaces, at least 2.
            margin: The margin of the triplet loss, in [0, 4].
            false_match_rate: The target FMR of `verify`, in [1e-9, 0.1].
            pick: Which face to use if an image in `folder` has several in the foreground.

        Returns:
            The thresholds and cross-validated error rates before and after the training.

        Raises:
            TooFewFacesError: If there are too few people or images for the request.
            GalleryError: If the gallery is missing or cannot be written.
        """
        changes = {
            "metric": metric,
            "components": components,
            "margin": margin,
            "false_match_rate": false_match_rate,
        }
        validate_arguments(pick=pick, **changes)
        with self._gallery_provider.open_gallery() as gallery:
            return train_gallery(
                gallery,
                self._session,
                dataset_directory=convert_to_path_string(folder),
                encoder=convert_to_path_string(encoder),
                changes=changes,
                pick=pick,
            )

    def evaluate(
        self,
        folder: PathLike,
        *,
        pairs: PathLike | None = None,
        encoder: PathLike | None = None,
        detector: DetectorName | None = None,
        metric: Metric | None = None,
        components: int | None = None,
        pick: Pick | None = None,
        out: PathLike | None = None,
        scores: PathLike | None = None,
    ) -> Evaluation:
        """Measure a method's error rates on labeled images, without using the gallery.

        Args:
            folder: A directory with a subdirectory for each person.
            pairs: A file in the format of LFW's pairs.txt. Only its pairs are compared.
            encoder: "sface" (the default), "eigenfaces" or an ONNX file.
            detector: The default is "yunet", or "haar" with eigenfaces. Use "none" if each
                image is already a face crop.
            metric: The metric to learn.
            components: The number of eigenfaces, at least 2.
            pick: Which face to use if an image has several in the foreground.
            out: A directory for the DET curve and the score histograms. None draws nothing.
            scores: A CSV file for the score and label of every comparison.

        Returns:
            The verification and identification rates, and the hardest pairs.

        Raises:
            TooFewFacesError: If `folder` has too few people or usable images.
        """
        changes = {"metric": metric, "components": components}
        validate_arguments(detector=detector, pick=pick, **changes)
        return run_evaluation(
            self._session,
            convert_to_path_string(folder) or "",
            pairs_path=convert_to_path(pairs),
            encoder=convert_to_path_string(encoder),
            detector=detector,
            changes=changes,
            pick=pick,
            output_directory=convert_to_path(out),
            scores_path=convert_to_path(scores),
        )

    def inspect_eigenfaces(
        self,
        folder: PathLike | None = None,
        *,
        out: PathLike = "eigenfaces",
        detector: DetectorName | None = None,
        region: FacePart = "face",
        components: int | None = None,
        reconstruct: ImageInput | None = None,
        pick: Pick | None = None,
    ) -> EigenfacesReport:
        """Compute and draw the principal components of a set of faces.

        Args:
            folder: A directory with a subdirectory for each person, or None for the gallery.
            out: The directory for the figures.
            detector: For `folder`: "haar" (the default), "yunet", or "none" for face crops.
            region: The part of the face to analyze.
            components: How many components to draw, and to reconstruct from. By default 15 are
                drawn, and all are used for the reconstruction.
            reconstruct: An image whose face is reconstructed from more and more components.
            pick: Which face to use if an image has several in the foreground.

        Returns:
            The explained variance, a suggested component count and the figures' paths.

        Raises:
            TooFewFacesError: If there are too few faces for a principal component analysis.
        """
        validate_arguments(detector=detector, region=region, pick=pick)
        validate_argument("components", components, DISPLAYED_COMPONENTS_RANGE)
        probe = None if reconstruct is None else MediaSource.from_input(reconstruct)
        return inspect_eigenfaces(
            self._gallery_provider,
            convert_to_path_string(folder),
            output_directory=Path(out),
            detector=detector,
            region=region,
            components=components,
            probe=probe,
            pick=pick,
        )
