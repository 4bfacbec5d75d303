"""Turning the crops that the user deleted from a group directory into rejections."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from facecli.clustering.group_state import DeletedFace, find_deleted_faces
from facecli.detection.face_identity import compute_iou
from facecli.embedding.records import AnalyzedFace, SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.enrollment import reject
from facecli.errors import FacecliError
from facecli.formatting import format_count
from facecli.gallery.rejection_filter import compute_digest, get_face_identity
from facecli.gallery.rejections import FaceRejection
from facecli.gallery.store import Gallery, ImageRecord
from facecli.media.file_discovery import resolve_parent_directory
from facecli.media.source import MediaSource
from facecli.names import compute_name_key, is_blank
from facecli.pipeline.session import Session
from facecli.types import Observer, Row

# The lower bound on the IoU with the recorded box once the file has changed. A metadata edit leaves
# the box identical, and another image at that path rarely has a face so close to it.
MIN_EDITED_FILE_IOU = 0.95


def reject_deleted_crops(gallery: Gallery, session: Session, rows: Iterable[Row]) -> None:
    """Reject each deleted crop's face as the person whom its directory was enrolled as.

    A deleted crop that was enrolled earlier is removed from that person. Each deletion is applied
    once, so `reject --undo` lasts.

    Args:
        gallery: The gallery, after the enrollment.
        session: Provides the models.
        rows: The enrollment's rows, which give the person for each directory.
    """
    pending = []
    for name, deleted_faces in _find_deleted_faces_by_name(rows, session.observer):
        stored = gallery.rejections.list_rejections(name, include_undone=True)
        pending += [
            (name, deleted)
            for deleted in deleted_faces
            if not any(_is_applied(deleted, rejection) for rejection in stored)
            # A crop that was moved to another directory of the same person is not deleted.
            and not any(
                os.path.lexists(record.path)
                for record in _find_enrolled_crops(gallery, name, deleted)
            )
        ]
    if not pending:
        return
    spec = gallery.load_settings().spec
    faces = session.map_with_progress(
        "Rejecting", lambda item: _extract_face(item[1], session, spec), pending, len(pending)
    )
    with gallery.begin_write():
        reject.check_spec_unchanged(gallery, spec)
        enrolled_crops: set[ImageRecord] = set()
        for (name, deleted), face in zip(pending, faces):
            crop_digest = deleted.crop_digest or b""
            rejection = FaceRejection(deleted.identity, deleted.path, crop_digest=crop_digest)
            reject.store_rejection(gallery, name, rejection, face)
            enrolled_crops.update(_find_enrolled_crops(gallery, name, deleted))
        reject.remove_enrolled_images(gallery, session, enrolled_crops)
    session.observer.note(
        f"Rejected {format_count(len(pending), 'face')} that you deleted from a group: "
        "`facecli list NAME` shows them."
    )


def _find_deleted_faces_by_name(
    rows: Iterable[Row], observer: Observer
) -> Iterator[tuple[str, list[DeletedFace]]]:
    """Yield the name and the deleted faces of each group directory that `rows` enrolled."""
    names_by_parent: dict[str, list[str | None]] = defaultdict(list)
    for row in rows:
        names_by_parent[os.path.split(row.path)[0]].append(row.name)
    names_by_directory: dict[Path, Counter[str | None]] = defaultdict(Counter)
    for parent, names in names_by_parent.items():
        absolute_parent, name_counts = Path(resolve_parent_directory(parent or ".")), Counter(names)
        for directory in (absolute_parent, *absolute_parent.parents):
            names_by_directory[directory].update(name_counts)
    for output_directory in {directory.parent for directory in names_by_directory}:
        try:
            deleted_faces_by_directory = find_deleted_faces(output_directory)
        except FacecliError as error:
            observer.note(f"No deleted crop was rejected. {error}")
            continue
        for directory_name, deleted_faces in deleted_faces_by_directory.items():
            directory = output_directory / directory_name
            if name := _get_enrolled_name(directory, names_by_directory.get(directory, Counter())):
                yield name, deleted_faces


def _get_enrolled_name(directory: Path, name_counts: Counter[str | None]) -> str | None:
    """Return the most frequent name, unless only a few crops were enrolled under it."""
    name = next((name for name, _ in name_counts.most_common() if name), None)
    if name is None or (
        not is_blank(directory.name) and compute_name_key(name) == compute_name_key(directory.name)
    ):
        return name
    crop_count = sum(1 for _ in directory.rglob("[!.]*.jpg"))
    return name if 2 * name_counts.total() > crop_count else None


def _is_applied(deleted: DeletedFace, rejection: FaceRejection) -> bool:
    if deleted.crop_digest and rejection.crop_digest == deleted.crop_digest:
        return True
    return rejection.crop_digest is not None and rejection.identity.is_same_face(deleted.identity)


def _find_enrolled_crops(gallery: Gallery, name: str, deleted: DeletedFace) -> list[ImageRecord]:
    records = gallery.find_images_by_digest(deleted.crop_digest) if deleted.crop_digest else []
    return [record for record in records if record.person.name == name]


def _extract_face(deleted: DeletedFace, session: Session, spec: ModelSpec) -> AnalyzedFace | None:
    """Detect the face again in its source file. Return None if the file or the face is gone."""
    [source] = reject.create_sources([MediaSource(deleted.path)])
    digest, expected = compute_digest(source), deleted.identity
    faces = reject.extract_faces(source, session, spec) if digest else []
    min_iou = 0 if digest == expected.digest else MIN_EDITED_FILE_IOU
    for face in [] if isinstance(faces, SampleRejection) else faces:
        is_same_position = get_face_identity(face, digest).is_same_position(expected)
        if is_same_position and compute_iou(face.box, expected.box) >= min_iou:
            return face
    return None
