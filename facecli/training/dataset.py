"""A directory of labeled images, embedded without being enrolled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.embedding.alignment import encode_crop
from facecli.embedding.records import AnalyzedFace, SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.enrollment.inputs import list_image_sources
from facecli.enrollment.labeling import label_by_path
from facecli.errors import FacecliError, TooFewFacesError
from facecli.formatting import format_count
from facecli.identification.rows import build_sample_rejection_row
from facecli.matching.scores import scale_embeddings
from facecli.media.source import MediaSource
from facecli.options import Pick
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.types import Observer, Row


class LabeledPath(NamedTuple):
    """An image file and the name of the person in it."""

    name: str
    path: str


@dataclass(frozen=True)
class Sample:
    """An image with a usable face.

    Attributes:
        name: The person's name.
        path: The image file.
        face: The face, with its flip TTA embedding.
        crop: The aligned crop as JPEG. Empty unless the encoder is pixel-based.
        digest: The SHA-256 of the file.
    """

    name: str
    path: str
    face: AnalyzedFace
    crop: bytes
    digest: bytes


class AcquisitionFailure(NamedTuple):
    """An image of the person `name` without a usable face; `row` has the path and the reason."""

    name: str
    row: Row


@dataclass(frozen=True)
class Dataset:
    """The embedded images. The rows of its arrays correspond to `samples`."""

    samples: list[Sample]
    failures: list[AcquisitionFailure]

    @cached_property
    def person_names(self) -> list[str]:
        """The distinct names in sorted order; a label is an index into this list."""
        return sorted({sample.name for sample in self.samples})

    @cached_property
    def labels(self) -> IntArray:
        """Shape (n_samples,)."""
        label_by_name = {name: label for label, name in enumerate(self.person_names)}
        return np.array([label_by_name[sample.name] for sample in self.samples])

    @cached_property
    def embeddings(self) -> FloatArray:
        """Scaled embeddings of shape (n_samples, n_dimensions)."""
        return scale_embeddings([sample.face.best_embedding for sample in self.samples])

    @property
    def crops(self) -> list[bytes]:
        return [sample.crop for sample in self.samples]

    def report_failures(self, observer: Observer) -> None:
        if self.failures:
            image_count = format_count(len(self.failures), "image")
            observer.note(f"Skipped {image_count} with no usable face.")


def list_labeled_images(dataset_directory: str, session: Session) -> list[LabeledPath]:
    """List the images of a directory, labeled by their paths as `enroll` labels them.

    Raises:
        FacecliError: `dataset_directory` is not a directory, or contains no images.
    """
    hint = "pass a directory with one subdirectory per person"
    if not Path(dataset_directory).is_dir():
        raise FacecliError(f"{dataset_directory} is not a directory: {hint}.")
    sources = list_image_sources(dataset_directory, session)
    groups = []
    for group in label_by_path(sources, FaceSelector()).groups:
        is_one_person = group.name and group.counts_from_one
        groups += [group] if is_one_person else group.split_by_full_label()
    if not groups:
        raise FacecliError(f"{dataset_directory} contains no images: {hint}.")
    return [
        LabeledPath(group.name, image.source.path) for group in groups for image in group.images
    ]


def embed_dataset(
    images: Sequence[LabeledPath], session: Session, spec: ModelSpec, pick: Pick | None
) -> Dataset:
    """Detect and embed one face in each of `images`, in parallel.

    Args:
        images: The labeled image files.
        session: Provides the models, the threads and the progress observer.
        spec: The detector and the encoder.
        pick: Selects the face in an image where none dominates.

    Raises:
        TooFewFacesError: No image has a usable face.
    """
    pipeline = session.get_pipeline(spec)
    face_selector = FaceSelector(pick)
    pipeline.load_models()

    def embed_image(image: LabeledPath) -> Sample | AcquisitionFailure:
        source = MediaSource(image.path)
        aligned_face = pipeline.select_target_face(source, face_selector)
        if isinstance(aligned_face, SampleRejection):
            row = build_sample_rejection_row(image.path, aligned_face)
            return AcquisitionFailure(image.name, row)
        face = pipeline.apply_flip_tta(pipeline.embed_face(aligned_face))
        return Sample(
            name=image.name,
            path=image.path,
            face=replace(face, crop=None, features=None),
            crop=encode_crop(aligned_face.crop) if spec.encoder_class.is_pixel_based else b"",
            digest=source.compute_digest(),
        )

    results = session.map_with_progress("Reading", embed_image, images, len(images))
    samples = [result for result in results if isinstance(result, Sample)]
    failures = [result for result in results if isinstance(result, AcquisitionFailure)]
    if not samples:
        row = failures[0].row
        raise TooFewFacesError(f"No image has a usable face: in {row.path}, {row.reason}.")
    return Dataset(samples, failures)
