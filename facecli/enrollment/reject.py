"""Recording and undoing rejections: "this face is not that person"."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from facecli.arrays import l2_normalize
from facecli.embedding.alignment import compute_thumbnail, decode_crop, encode_crop
from facecli.embedding.records import NO_FACE, AnalyzedFace, SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.enrollment.extraction import get_stored_path
from facecli.enrollment.rejected_faces import CropOrigins
from facecli.errors import FacecliError, GalleryError
from facecli.formatting import format_count
from facecli.gallery import updates
from facecli.gallery.rejection_filter import compute_digest, get_face_identity
from facecli.gallery.rejections import FaceRejection
from facecli.gallery.store import Gallery, ImageRecord, Person
from facecli.identification.rows import build_sample_rejection_row
from facecli.matching.duplicate_thresholds import (
    MIN_REJECTED_COPY_CORRELATION,
    MIN_REJECTED_COPY_COSINE,
)
from facecli.matching.scores import compute_score_matrix, scale_embeddings
from facecli.media import formats
from facecli.media.source import MediaSource
from facecli.names import normalize_name
from facecli.parallel import FLUSH
from facecli.pipeline.batch_analysis import AnalysisOptions, analyze_sources
from facecli.pipeline.session import Session
from facecli.types import Row


def reject_faces(
    gallery: Gallery,
    session: Session,
    name: str,
    sources: Sequence[MediaSource],
    *,
    face_number: int | None,
) -> list[Row]:
    """Reject one face of each source as `name`, and remove it from that person's images.

    Args:
        gallery: The gallery to change, in one transaction.
        session: Provides the models.
        name: An enrolled person.
        sources: Images or videos.
        face_number: The face's 1-based position from the left. If None, the face is the one that
            is most similar to the person.

    Returns:
        One row for each source, with status "rejected" or the cause of the failure.
    """
    gallery.get_person(name)
    spec = updates.apply_pending_updates(gallery, session).spec
    extracted = [
        (source, compute_digest(source), extract_faces(source, session, spec)) for source in sources
    ]
    rows, removed_records = [], set[ImageRecord]()
    with gallery.begin_write():
        person = gallery.get_person(name)
        check_spec_unchanged(gallery, spec)
        for source, digest, faces in extracted:
            face = _select_face(gallery, person, faces, face_number)
            if isinstance(face, SampleRejection):
                rows.append(build_sample_rejection_row(source.path, face, "skipped"))
                continue
            assert not isinstance(faces, SampleRejection)
            rejection = FaceRejection(get_face_identity(face, digest), get_stored_path(source))
            stored = gallery.rejections.list_rejections(person.name)
            if not rejection.identity.find_match(other.identity for other in stored):
                store_rejection(gallery, person.name, rejection, face)
            records = _find_enrolled_copies(gallery, person, digest, face, faces=faces)
            removed_records.update(records)
            reason = f"it was enrolled as {person.name}, and was removed" if records else None
            rows.append(Row(source.path, "rejected", person.name, box=face.box, reason=reason))
        remove_enrolled_images(gallery, session, removed_records)
    return rows


def undo_rejections(
    gallery: Gallery,
    session: Session,
    name: str,
    sources: Sequence[MediaSource],
    *,
    face_number: int | None,
) -> list[Row]:
    """Undo the rejections as `name` in each source: all of them, or that of `face_number`.

    A source is matched by content, else by its stored path, so its file need not exist.
    """
    name, rows = resolve_name(gallery, name), []
    for source in sources:
        digest, position = compute_digest(source), None
        if face_number:
            spec = (
                ModelSpec.from_options()
                if gallery.is_empty()
                else gallery.load_settings().spec.current_spec
            )
            face = _get_numbered_face(extract_faces(source, session, spec), face_number)
            if isinstance(face, SampleRejection):
                rows.append(build_sample_rejection_row(source.path, face, "skipped"))
                continue
            position = get_face_identity(face, digest)
        with gallery.begin_write():
            matches = [
                rejection
                for rejection in gallery.rejections.list_rejections(name)
                if rejection.identity.digest == digest or rejection.path == get_stored_path(source)
                if position is None or rejection.identity.is_same_position(position)
            ]
            for rejection in matches:
                gallery.rejections.undo_rejection(rejection)
        rows += [
            Row(source.path, "restored", name, box=rejection.identity.box) for rejection in matches
        ] or [Row(source.path, "skipped", reason=f"it has no such rejection as {name}")]
    return rows


def list_rejections(gallery: Gallery, name: str) -> list[Row]:
    """Return a row with the path, box and video time of each face rejected as `name`."""
    with gallery.begin_read():
        name = resolve_name(gallery, name)
        return [
            Row(
                rejection.path,
                "rejected",
                name,
                box=rejection.identity.box,
                time=rejection.identity.time,
            )
            for rejection in gallery.rejections.list_rejections(name)
        ]


def resolve_name(gallery: Gallery, name: str) -> str:
    """Return the gallery's spelling of `name`, which must be enrolled or have rejections."""
    if not gallery.find_person(name) and gallery.rejections.list_rejections(name):
        return normalize_name(name)
    return gallery.get_person(name).name


def create_sources(sources: Iterable[MediaSource]) -> list[MediaSource]:
    """Return `sources` as a list, with the video files marked.

    Raises:
        FacecliError: If `sources` is empty.
    """
    marked = [
        replace(source, is_video=source.in_memory_data is None and formats.is_video(source.path))
        for source in sources
    ]
    if not marked:
        raise FacecliError("`photos` is empty: pass at least one image.")
    return marked


def extract_faces(
    source: MediaSource, session: Session, spec: ModelSpec
) -> list[AnalyzedFace] | SampleRejection:
    """Return the source's faces in the order of `identify`'s rows, embedded with flip TTA."""
    batches = analyze_sources([source], session, spec, AnalysisOptions())
    results = list(chain.from_iterable(batch for batch in batches if batch is not FLUSH))
    faces = [
        session.get_pipeline(spec).apply_flip_tta(face)
        for result in results
        for face in result.faces
    ]
    return faces or results[-1].sample_rejection or NO_FACE


def store_rejection(
    gallery: Gallery, name: str, rejection: FaceRejection, face: AnalyzedFace | None
) -> None:
    """Store `rejection` with the embedding and crop of `face`, if the face is available."""
    if face is None or face.crop is None:
        gallery.rejections.add_rejection(name, rejection, None, 1.0)
        return
    rejection = replace(rejection, embedding=scale_embeddings([face.best_embedding])[0])
    gallery.rejections.add_rejection(
        name, rejection, encode_crop(face.crop), face.quality.quality_scale
    )


def remove_enrolled_images(gallery: Gallery, session: Session, records: set[ImageRecord]) -> None:
    """Delete `records` and update the templates. Call it inside a write transaction."""
    if not records:
        return
    settings, people = gallery.load_settings(), {record.person for record in records}
    for record in records:
        gallery.remove_image(record.id)
    updates.update_templates(
        gallery, settings, sorted(person.id for person in people), removed=True
    )
    if not gallery.is_empty():
        updates.apply_pending_updates(gallery, session)
    for person in people:
        if not gallery.find_person(person.name):
            session.observer.note(f"{person.name} has no images left, and is no longer enrolled.")


def check_spec_unchanged(gallery: Gallery, spec: ModelSpec) -> None:
    """Raise a GalleryError if the gallery's models are no longer those of `spec`."""
    if gallery.load_settings().spec != spec:
        raise GalleryError(
            f"Another process changed the encoder of {gallery.label}: run this again."
        )


def _get_numbered_face(
    faces: list[AnalyzedFace] | SampleRejection, number: int
) -> AnalyzedFace | SampleRejection:
    if isinstance(faces, SampleRejection):
        return faces
    if number > len(faces):
        face_count = format_count(len(faces), "face")
        return SampleRejection(
            "no_such_face", f"there is no face {number}, as it shows {face_count}"
        )
    return faces[number - 1]


def _select_face(
    gallery: Gallery,
    person: Person,
    faces: list[AnalyzedFace] | SampleRejection,
    number: int | None,
) -> AnalyzedFace | SampleRejection:
    if number or isinstance(faces, SampleRejection):
        return _get_numbered_face(faces, number or 1)
    settings = gallery.load_settings()
    references = np.concatenate(
        [
            gallery.templates.load_for_person(person.id, settings.dimension_count),
            settings.projection.project_embeddings(gallery.load_embeddings(person.id)),
        ]
    )
    probes = settings.projection.project_embeddings(
        scale_embeddings([face.best_embedding for face in faces])
    )
    return faces[int(compute_score_matrix(probes, references).max(axis=1).argmax())]


def _find_enrolled_copies(
    gallery: Gallery,
    person: Person,
    digest: bytes,
    face: AnalyzedFace,
    *,
    faces: list[AnalyzedFace],
) -> list[ImageRecord]:
    """Return the person's records of `face`, one of `faces`: from its file, a copy or a crop."""
    embeddings = l2_normalize(scale_embeddings([other.best_embedding for other in faces]))
    index = [other is face for other in faces].index(True)
    identity, crop_origins = get_face_identity(face, digest), CropOrigins()

    def is_copy(record: ImageRecord) -> bool:
        if crop_origins.is_crop_of(identity, record.path, record.digest):
            return True
        enrolled = gallery.load_embedding(record.id)
        if enrolled is None or (cosines := embeddings @ l2_normalize(enrolled)).argmax() != index:
            return False
        if record.digest == digest:
            return True
        if cosines[index] < MIN_REJECTED_COPY_COSINE or face.crop is None:
            return False
        enrolled_thumbnail = compute_thumbnail(decode_crop(gallery.load_crop(record.id)[0]))
        return bool(
            enrolled_thumbnail @ compute_thumbnail(face.crop) >= MIN_REJECTED_COPY_CORRELATION
        )

    return list(filter(is_copy, gallery.list_images(person)))
