"""Reading another gallery for a merge, and copying the corrections that its user made.

The other gallery's images pass through the usual enrollment as stored crops, so neither its image
files nor its encoder are needed.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from facecli.arrays import l2_normalize
from facecli.embedding.spec import ModelSpec
from facecli.enrollment.labeling import LabeledImage
from facecli.enrollment.reject import check_spec_unchanged
from facecli.enrollment.stored_crops import StoredCrop, prepare_crop
from facecli.errors import GalleryError
from facecli.formatting import format_count
from facecli.gallery.rejections import FaceRejection, RejectionStore
from facecli.gallery.schema import GALLERY_FORMAT
from facecli.gallery.store import Gallery
from facecli.hints import format_command
from facecli.matching.duplicate_thresholds import MIN_CANDIDATE_COSINE
from facecli.matching.scores import scale_embeddings
from facecli.media.source import MediaSource
from facecli.names import compute_name_key
from facecli.options import DetectorName
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.types import Observer, Row

GALLERY_SUFFIX = ".gallery"


@dataclass(frozen=True)
class SourceRejection:
    """A rejection from another gallery, with the crop from which its embedding is recomputed."""

    name_key: str
    rejection: FaceRejection
    crop: StoredCrop | None


@dataclass
class SourceGallery:
    """The contents of a gallery to be merged, as read in one transaction.

    Attributes:
        path: The gallery file.
        images: The enrolled images, each with a `stored_crop` and its name as `full_label`.
        rejections: The active rejections.
        excluded_digests: For each person's name key, the digests of their removed images.
    """

    path: Path
    images: list[LabeledImage] = field(default_factory=list)
    rejections: list[SourceRejection] = field(default_factory=list)
    excluded_digests: dict[str, list[bytes]] = field(default_factory=dict)


def is_gallery_file(source: MediaSource) -> bool:
    """Return whether the user named a gallery, by its suffix or header, rather than an image."""
    if source.in_memory_data is not None or source.path != source.input_path:
        return False
    path = Path(source.path)
    return path.suffix.lower() == GALLERY_SUFFIX or GALLERY_FORMAT.has_signature(path)


def read_source_gallery(path: Path, observer: Observer) -> SourceGallery:
    """Read a gallery of any released format version without writing to it.

    Raises:
        GalleryError: If the file is missing, is not an intact gallery or has no people.
    """
    if not os.path.lexists(path):
        raise GalleryError(f"{path} does not exist: check the path of the gallery to merge.")
    source = SourceGallery(path)
    with Gallery.open(path, read_only=True, on_wait=observer.note) as gallery, gallery.begin_read():
        if gallery.is_empty():
            raise GalleryError(f"Nobody is enrolled in {path}, so there is nothing to merge.")
        spec = gallery.load_settings().spec
        detector = spec.detector
        if detector == "none" and not spec.encoder_class.is_pixel_based:
            detector = "yunet"  # its landmarks aligned these crops
        for name, _ in gallery.get_image_counts():
            source.excluded_digests[compute_name_key(name)] = gallery.list_excluded_digests(name)
            for record in gallery.list_images(gallery.get_person(name)):
                content, quality_scale = gallery.load_crop(record.id)
                crop = StoredCrop(record.digest, quality_scale, content, detector)
                image_source = MediaSource(record.path, input_path=str(path))
                source.images.append(
                    LabeledImage(image_source, name, FaceSelector(), stored_crop=crop)
                )
        source.rejections = list(_read_rejections(gallery.rejections, detector))
    return source


def _read_rejections(store: RejectionStore, detector: DetectorName) -> Iterator[SourceRejection]:
    crop_ids = set(store.list_crop_ids())
    for name_key in store.list_name_keys():
        for rejection in store.list_rejections(name_key):
            crop = None
            if rejection.id in crop_ids:
                content, quality_scale = store.get_crop(rejection.id)
                crop = StoredCrop(rejection.identity.digest, quality_scale, content, detector)
            yield SourceRejection(name_key, rejection, crop)


def merge_corrections(
    gallery: Gallery,
    session: Session,
    source: SourceGallery,
    names_by_label: Mapping[str, str],
    *,
    spec: ModelSpec,
) -> list[Row]:
    """Copy the rejections and image exclusions of the people who were merged. Remove nothing.

    Args:
        gallery: The target gallery, after the images of `source` were enrolled.
        session: Provides the encoder.
        source: The merged gallery.
        names_by_label: The name in `gallery` for the name key of each person who was merged.
        spec: The models of `gallery`.

    Returns:
        A "skipped" row for each rejection of a face that `gallery` has enrolled under that name.
    """
    if gallery.is_empty():
        return []
    # A name with rejections but no images has no faces to validate, so it is kept as it is.
    names_by_key = {
        item.name_key: item.name_key
        for item in source.rejections
        if item.name_key not in source.excluded_digests
    } | dict(names_by_label)
    new_rejections = [
        (name, _recompute_embedding(item, session, spec))
        for item in source.rejections
        if (name := names_by_key.get(item.name_key)) and not _is_stored(gallery, name, item)
    ]
    conflict_rows, added_count = [], 0
    with gallery.begin_write():
        check_spec_unchanged(gallery, spec)
        for key, name in names_by_label.items():
            for digest in source.excluded_digests.get(key, ()):
                gallery.exclude_image(name, digest)
        for name, item in new_rejections:
            if _is_enrolled(gallery, name, item.rejection):
                reason = (
                    f"it is rejected as {name} in {source.path} but enrolled here; run "
                    f"{format_command('reject')} if the rejection is right"
                )
                conflict_rows.append(Row(item.rejection.path, "skipped", reason=reason))
            else:
                content = item.crop.content if item.crop else None
                quality_scale = item.crop.quality_scale if item.crop else 1.0
                gallery.rejections.add_rejection(name, item.rejection, content, quality_scale)
                added_count += 1
    if added_count:
        session.observer.note(f"Merged {format_count(added_count, 'rejection')} of {source.path}.")
    return conflict_rows


def _is_stored(gallery: Gallery, name: str, item: SourceRejection) -> bool:
    stored_rejections = gallery.rejections.list_rejections(name, include_undone=True)
    return any(item.rejection.identity.is_same_face(other.identity) for other in stored_rejections)


def _recompute_embedding(
    item: SourceRejection, session: Session, spec: ModelSpec
) -> SourceRejection:
    """Embed the crop with `spec`. Without a usable crop, the rejection holds by position only."""
    pipeline = session.get_pipeline(spec)
    if item.crop is None or (prepared := prepare_crop(item.crop, pipeline)) is None:
        return replace(item, rejection=replace(item.rejection, embedding=None), crop=None)
    pixels, content = prepared
    embedding = scale_embeddings([pipeline.embed_crop(pixels, item.crop.quality_scale)])[0]
    rejection = replace(item.rejection, embedding=embedding)
    return replace(item, rejection=rejection, crop=replace(item.crop, content=content))


def _is_enrolled(gallery: Gallery, name: str, rejection: FaceRejection) -> bool:
    """Return whether the rejected face, or the crop that was deleted, is one of `name`'s images."""
    person = gallery.find_person(name)
    for record in gallery.list_images(person) if person else ():
        if record.digest == rejection.crop_digest:
            return True
        if record.digest == rejection.identity.digest and rejection.embedding is not None:
            embedding = gallery.load_embedding(record.id)
            assert embedding is not None
            if l2_normalize(embedding) @ l2_normalize(rejection.embedding) >= MIN_CANDIDATE_COSINE:
                return True
    return False
