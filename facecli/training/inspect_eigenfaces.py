"""The `inspect-eigenfaces` command: PCA figures of a dataset or of a gallery's stored crops."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from facecli.embedding.alignment import decode_crop
from facecli.embedding.records import SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.errors import FacecliError, TooFewFacesError
from facecli.gallery.snapshot import GalleryProvider
from facecli.hints import Argument
from facecli.media.source import MediaSource
from facecli.options import DEFAULT_EIGENFACE_COUNT, DetectorName, FacePart, Pick
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.training import eigenface_figures as figures
from facecli.training.dataset import embed_dataset, list_labeled_images
from facecli.training.eigenface_analysis import EigenfaceAnalysis, preprocess_face_part

MIN_FACE_COUNT = 3  # gives the two components of the scatter plot
MAX_FACE_COUNT = 1500  # bounds the PCA's time; more faces barely change the figures


@dataclass(frozen=True)
class EigenfacesReport:
    """The result of `inspect_eigenfaces`.

    Attributes:
        faces: The number of faces in the PCA.
        explained: Each component's fraction of the variance.
        suggested: The number of components to retain.
        errors: The probe's reconstruction RMSE in gray levels of 255, by number of components.
        pictures: The figure files.
    """

    faces: int
    explained: list[float]
    suggested: int
    errors: dict[int, float]
    pictures: list[Path]


class _LabeledCrops(NamedTuple):
    spec: ModelSpec  # whose detector aligned the crops
    names: list[str]
    crops: list[bytes]  # JPEG


def inspect_eigenfaces(
    gallery_provider: GalleryProvider,
    dataset_directory: str | None,
    *,
    output_directory: Path,
    detector: DetectorName | None,
    region: FacePart,
    components: int | None,
    probe: MediaSource | None,
    pick: Pick | None,
) -> EigenfacesReport:
    """Fit a PCA to aligned faces and draw its figures.

    Args:
        gallery_provider: Provides the session, and the crops if `dataset_directory` is None.
        dataset_directory: Labeled images to analyze instead of the gallery.
        output_directory: Receives the figures.
        detector: For `dataset_directory`; None selects Haar.
        region: The part of the face to analyze.
        components: The number of components to draw and to reconstruct from.
        probe: An image to reconstruct.
        pick: Selects the face in an image where none dominates.

    Raises:
        TooFewFacesError: There are fewer than `MIN_FACE_COUNT` faces.
        FacecliError: `probe` has no usable face, or `detector` is given without a directory.
    """
    session = gallery_provider.session
    if dataset_directory:
        spec, names, crops = _load_directory_crops(dataset_directory, session, detector, pick)
    elif detector:
        raise FacecliError(
            f"{Argument('detector', detector)} applies to a dataset directory, and a gallery "
            "stores its own detector: pass a directory, or omit it."
        )
    else:
        spec, names, crops = _load_gallery_crops(gallery_provider)
    if len(names) < MIN_FACE_COUNT:
        raise TooFewFacesError(
            f"Eigenfaces need {MIN_FACE_COUNT} faces, got {len(names)}: add more images."
        )
    probe_image = None
    if probe:
        face = session.get_pipeline(spec).select_target_face(probe, FaceSelector(pick))
        if isinstance(face, SampleRejection):
            raise FacecliError(f"Cannot reconstruct {probe.path}: {face.reason}.")
        probe_image = preprocess_face_part(face.crop, region)

    analysis = EigenfaceAnalysis.from_crops(names, [decode_crop(crop) for crop in crops], region)
    component_count = components or DEFAULT_EIGENFACE_COUNT
    figure_paths = [
        figures.draw_components(analysis, component_count, output_directory),
        figures.draw_component_variations(analysis, component_count, output_directory),
        figures.draw_eigenvalue_decay(analysis, output_directory),
        figures.draw_people(analysis, probe_image, output_directory),
        figures.draw_non_mated_reconstruction(analysis, output_directory),
    ]
    reconstructions = []
    if probe_image is not None:
        reconstructions = analysis.reconstruct_image(probe_image, components)
        figure_paths.append(
            figures.draw_reconstructions(analysis, probe_image, reconstructions, output_directory)
        )
    return EigenfacesReport(
        faces=len(names),
        explained=analysis.pca.explained_variance_ratio.tolist(),
        suggested=analysis.pca.suggested_count,
        errors={step.component_count: step.error for step in reconstructions},
        pictures=[path for path in figure_paths if path],
    )


def _load_gallery_crops(gallery_provider: GalleryProvider) -> _LabeledCrops:
    with gallery_provider.open_gallery() as gallery, gallery.begin_read():
        names = [name for name, count in gallery.get_image_counts() for _ in range(count)]
        image_ids = [image_id for image_id, _ in gallery.list_face_ids()]
        crops = [gallery.load_crop(image_id)[0] for image_id in _subsample_faces(image_ids)]
        return _LabeledCrops(gallery.load_settings().spec, _subsample_faces(names), crops)


def _load_directory_crops(
    dataset_directory: str, session: Session, detector: DetectorName | None, pick: Pick | None
) -> _LabeledCrops:
    spec = ModelSpec.from_options("eigenfaces", detector)
    images = _subsample_faces(list_labeled_images(dataset_directory, session))
    dataset = embed_dataset(images, session, spec, pick)
    dataset.report_failures(session.observer)
    return _LabeledCrops(spec, [sample.name for sample in dataset.samples], dataset.crops)


def _subsample_faces[Item](items: list[Item]) -> list[Item]:
    """Return at most `MAX_FACE_COUNT` evenly spaced items."""
    stride = 1 + max(0, len(items) - 1) // MAX_FACE_COUNT
    return items[::stride]
