"""Match this run's faces to the records of a group output directory."""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from facecli.arrays import FloatArray
from facecli.clustering.group_state import (
    AnonymousDeletions,
    FaceRecord,
    GroupState,
    format_source_stem,
    resolve_link,
)
from facecli.detection.face_identity import FaceIdentity, compute_iou
from facecli.errors import PhotoError
from facecli.matching.duplicate_thresholds import MIN_CROP_CORRELATION
lazy from facecli.pipeline.face_crops import correlate_crops

SIGN_COUNT = 64
# Of SIGN_COUNT bits. A cosine of 0.9 changes 9 on average, one of 0.7 changes 16, and two people
# differ in about 30.
MAX_IMAGE_SIGN_DISTANCE, MAX_VIDEO_SIGN_DISTANCE = 16, 22
MAX_FACES_PER_ANONYMOUS_DELETION = 3  # a newer detector finds more faces in the same files


@dataclass(frozen=True, eq=False)
class GroupFace:
    """A face of this run.

    Attributes:
        identity: Its identity in the source file.
        path: The source file, as rows show it.
        embedding: The float16 unit vector, of shape (n_dimensions,).
        interval: The start and end of its track in seconds, for a video.
        near_duplicates: The same exposure in other files, which shares this face's crop.
    """

    identity: FaceIdentity
    path: str
    embedding: FloatArray
    interval: tuple[float, float] | None = None
    near_duplicates: tuple[GroupFace, ...] = ()

    @cached_property
    def face_id(self) -> str:
        """The id that a new record of it gets."""
        identity = self.identity
        return _compute_hash(identity.digest + repr((*identity.box, identity.time)).encode())

    @cached_property
    def embedding_hash(self) -> str:
        return _compute_hash(self.embedding.tobytes())

    @cached_property
    def name_hash(self) -> str:
        return _compute_hash(os.fsencode(os.path.split(self.path)[1]))

    @cached_property
    def embedding_signs(self) -> int:
        stride = max(1, len(self.embedding) // SIGN_COUNT)
        return int.from_bytes(np.packbits(self.embedding[::stride][:SIGN_COUNT] > 0).tobytes())

    def compute_sign_distance(self, record: FaceRecord) -> int:
        return (self.embedding_signs ^ record.embedding_signs).bit_count()


type CropRenderer = Callable[[Sequence[GroupFace]], Iterable[tuple[GroupFace, Image.Image]]]


def match_records(
    state: GroupState,
    faces: Sequence[GroupFace],
    *,
    grouped_faces: Collection[GroupFace],
    output_directory: Path,
    render_crops: CropRenderer,
) -> dict[GroupFace, str]:
    """Return the record id of each face that has one. Copies of a file share a record.

    Args:
        state: The output directory's state, whose resolved `anonymous_deletions` are removed.
        faces: Every face of this run, near-duplicates included.
        grouped_faces: Those of `faces` that are in a group.
        output_directory: An absolute path without symbolic links.
        render_crops: Called only if crops without an identity must be compared by their pixels.
    """
    record_ids = _match_identities(state, faces)
    _match_changed_faces(state, faces, record_ids)
    matched_ids = set(record_ids.values())
    if any(not r.identity and key not in matched_ids for key, r in state.records.items()):
        matcher = _UnidentifiedRecordMatcher(state, faces, record_ids, output_directory)
        matcher.match_existing_crops(render_crops)
        matcher.match_linked_deletions(grouped_faces)
        matcher.match_anonymous_deletions(grouped_faces)
    else:
        state.anonymous_deletions = []
    return record_ids


def _match_identities(state: GroupState, faces: Sequence[GroupFace]) -> dict[GroupFace, str]:
    """Match the faces whose file content or whose embedding is unchanged."""
    ids_by_digest: dict[bytes, dict[FaceIdentity, str]] = defaultdict(dict)
    ids_by_hash = {}
    for record_id, record in state.records.items():
        ids_by_hash[record.embedding_hash] = record_id
        if record.identity:
            ids_by_digest[record.identity.digest][record.identity] = record_id
    record_ids = {}
    for face in faces:
        candidates = ids_by_digest.get(face.identity.digest, {})
        if identity := face.identity.find_match(candidates):
            record_ids[face] = candidates[identity]
        elif match_id := ids_by_hash.get(face.embedding_hash) or ids_by_hash.get(face.face_id):
            record_ids[face] = match_id
    return record_ids


def _match_changed_faces(
    state: GroupState, faces: Sequence[GroupFace], record_ids: dict[GroupFace, str]
) -> None:
    """Match the faces of rewritten files, and the tracks that have another keyframe now."""
    matched_ids = set(record_ids.values())
    ids_by_key: dict[str | bytes, list[str]] = defaultdict(list)
    for record_id, record in state.records.items():
        if record.identity and record_id not in matched_ids:
            ids_by_key[record.name_hash].append(record_id)
            ids_by_key[record.identity.digest].append(record_id)
    candidates = []
    for face in faces if ids_by_key else ():
        if face in record_ids:
            continue
        for record_id in ids_by_key[face.name_hash] + ids_by_key[face.identity.digest]:
            record = state.records[record_id]
            assert record.identity is not None
            distance, time = face.compute_sign_distance(record), record.identity.time
            if face.interval and time is not None:
                start, end = face.interval
                is_match = start <= time <= end and distance <= MAX_VIDEO_SIGN_DISTANCE
            else:
                is_same_position = face.identity.is_same_position(record.identity)
                is_match = is_same_position and distance <= MAX_IMAGE_SIGN_DISTANCE
            if is_match:
                iou = compute_iou(face.identity.box, record.identity.box)
                candidates.append((iou - distance, face, record_id))
    _assign_greedily(candidates, record_ids)


def _assign_greedily(
    candidates: Iterable[tuple[float, GroupFace, str]], record_ids: dict[GroupFace, str]
) -> None:
    """Add one-to-one matches from (similarity, face, record id), the most similar first."""
    assigned_ids = set()
    for _, face, record_id in sorted(candidates, key=lambda candidate: -candidate[0]):
        if face not in record_ids and record_id not in assigned_ids:
            record_ids[face] = record_id
            assigned_ids.add(record_id)


class _UnidentifiedRecordMatcher:
    """Matches records that hold no digest and no box, as in version 1, after a model change."""

    def __init__(
        self,
        state: GroupState,
        faces: Sequence[GroupFace],
        record_ids: dict[GroupFace, str],
        output_directory: Path,
    ) -> None:
        self._state, self._record_ids, self._output_directory = state, record_ids, output_directory
        resolve_directory = cache(os.path.realpath)
        self._real_paths: dict[GroupFace, str] = {}
        self._faces_by_path: dict[str, list[GroupFace]] = defaultdict(list)
        self._faces_by_stem: dict[str, list[GroupFace]] = defaultdict(list)
        for face in faces:
            directory, name = os.path.split(face.path)
            self._real_paths[face] = str(Path(resolve_directory(directory), name))
            self._faces_by_path[self._real_paths[face]].append(face)
            self._faces_by_stem[format_source_stem(face.path)].append(face)

    def match_existing_crops(self, render_crops: CropRenderer) -> None:
        """Match by the source's path if that is unambiguous, and otherwise by the crop's pixels."""
        pending_ids = self._find_pending_ids()
        candidates: list[tuple[float, GroupFace, str]] = []
        crops_by_face = defaultdict(list)
        for crop in self._state.crops:
            if crop.face_id in pending_ids:
                linked_faces = self._find_linked_faces(crop.face_id)
                if len(linked_faces) == 1:
                    candidates.append((1.0, linked_faces[0], crop.face_id))
                    continue
                for face in linked_faces or self._faces_by_stem[crop.source_stem]:
                    if face not in self._record_ids:
                        crops_by_face[face].append(crop)
        for face, image in render_crops(list(crops_by_face)):
            for crop in crops_by_face[face]:
                with suppress(OSError, PhotoError):  # an unreadable crop matches nothing
                    content = (self._output_directory / crop.path).read_bytes()
                    correlation = correlate_crops(image, content)
                    if correlation >= MIN_CROP_CORRELATION or face.interval:
                        candidates.append((correlation, face, crop.face_id))
        _assign_greedily(candidates, self._record_ids)

    def match_linked_deletions(self, grouped_faces: Collection[GroupFace]) -> None:
        """Match each deleted crop whose source is known to the remaining faces of that source."""
        for record_id in self._find_pending_ids():
            record = self._state.records[record_id]
            if record.link is None or record.directory is not None:
                continue
            source_path = resolve_link(self._output_directory, record.link)
            faces = self._find_linked_faces(record_id)
            if not faces and not os.path.lexists(source_path):
                faces = self._faces_by_stem[format_source_stem(source_path)]
            faces = [face for face in faces if face not in self._record_ids]
            faces = [face for face in faces if face in grouped_faces] or faces
            if len({face.face_id for face in faces}) > 1:
                record.removed_from = []  # a rejection must not apply to the wrong face
            self._record_ids |= dict.fromkeys(faces, record_id)

    def match_anonymous_deletions(self, grouped_faces: Collection[GroupFace]) -> None:
        """Treat grouped faces without a record as deleted, where their paths fit a deletion."""
        pending_ids = self._find_pending_ids()
        faces = sorted(
            (face for face in grouped_faces if face not in self._record_ids),
            key=self._real_paths.__getitem__,
        )
        paths = [self._real_paths[face] for face in faces]
        moved_paths = {
            link: self._real_paths[face]
            for face, record_id in self._record_ids.items()
            if (link := self._state.records[record_id].link)
        }
        unresolved = []
        for deletions in self._state.anonymous_deletions:
            face_ids = [face_id for face_id in deletions.face_ids if face_id in pending_ids]
            lower, upper = (
                link and (moved_paths.get(link) or resolve_link(self._output_directory, link))
                for link in (deletions.previous_link, deletions.next_link)
            )
            start = bisect_left(paths, lower) if lower else 0
            end = bisect_right(paths, upper) if upper else len(paths)
            # Each run of version 1 appended its faces, so the order restarts between runs.
            has_restart = lower and upper and lower > upper
            candidates = faces[start:] + faces[:end] if has_restart else faces[start:end]
            deletions = deletions._replace(face_ids=face_ids)
            selected = self._select_deleted_faces(deletions, candidates, lower or upper or "")
            for index, face in enumerate(selected):
                self._record_ids[face] = face_ids[min(index, len(face_ids) - 1)]
            if remaining_ids := face_ids[len(selected) :]:
                unresolved.append(deletions._replace(face_ids=remaining_ids))
        self._state.anonymous_deletions = unresolved

    def _select_deleted_faces(
        self, deletions: AnonymousDeletions, candidates: list[GroupFace], adjacent_path: str
    ) -> list[GroupFace]:
        """Prefer files that are older than the deletions, and near `adjacent_path`."""
        candidates = [face for face in candidates if face not in self._record_ids]
        older = [face for face in candidates if _is_older(face.path, deletions.write_time)]
        # A copied archive has new modification times, so at the migration they may prove nothing.
        if len(older) >= len(deletions.face_ids) or not self._state.is_version_1:
            candidates = older
        candidates.sort(
            key=lambda face: -len(os.path.commonprefix([self._real_paths[face], adjacent_path]))  # noqa: RUF071
        )
        return candidates[: MAX_FACES_PER_ANONYMOUS_DELETION * len(deletions.face_ids)]

    def _find_pending_ids(self) -> dict[str, None]:
        matched_ids = set(self._record_ids.values())
        return dict.fromkeys(
            record_id
            for record_id, record in self._state.records.items()
            if record.identity is None and record_id not in matched_ids
        )

    def _find_linked_faces(self, record_id: str) -> list[GroupFace]:
        if (link := self._state.records[record_id].link) is None:
            return []
        faces = self._faces_by_path[resolve_link(self._output_directory, link)]
        time = float(link.partition("#t=")[2] or 0)
        return [f for f in faces if not f.interval or f.interval[0] - 0.01 <= time <= f.interval[1]]


def _is_older(path: str, time: float) -> bool:
    with suppress(OSError):
        return Path(path).stat().st_mtime <= time
    return False


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
