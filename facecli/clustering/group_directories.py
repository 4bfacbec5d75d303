"""Write a directory of face crops for each group, without undoing any of the user's edits."""

import hashlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from facecli.clustering.group_matching import CropRenderer, GroupFace, match_records
from facecli.clustering.group_page import PageContent, Tile, render_page
from facecli.clustering.group_state import (
    PAGE_FILE,
    FaceCropFile,
    FaceRecord,
    GroupState,
    format_source_stem,
    is_face_crop,
    is_named_directory,
)
from facecli.media import files, provenance
from facecli.media.provenance import is_unnamed_group

THUMBNAIL_DIRECTORY = ".facecli-ungrouped"  # hidden, so that it is not taken for a person
THUMBNAIL_SIDE_PIXELS = 192
MAX_THUMBNAIL_COUNT = 240  # each costs one more decoding of its source


@dataclass(frozen=True)
class Grouping:
    """The result of clustering.

    Attributes:
        groups: Largest first, each in descending order of quality.
        similar_pairs: Indices into `groups` of pairs that may be one person, most similar first.
        probable_names: The enrolled person whom a group probably shows, by index into `groups`.
        ungrouped_faces: Unnamed faces in no group, in descending order of quality.
        named_faces: Faces that the gallery names, whose crops leave the unnamed directories.
    """

    groups: Sequence[Sequence[GroupFace]]
    similar_pairs: Sequence[tuple[int, int]] = ()
    probable_names: Mapping[int, str] = field(default_factory=dict)
    ungrouped_faces: Sequence[GroupFace] = ()
    named_faces: Sequence[GroupFace] = ()


@dataclass(frozen=True)
class WrittenGroups:
    page_path: Path
    directories: list[str | None]  # for each group, the one with most of its crops, if it has any
    added_count: int


def write_groups(
    output_directory: Path, grouping: Grouping, render_crops: CropRenderer
) -> WrittenGroups:
    """Add a crop of each new face, and write the page.

    Args:
        output_directory: Created if it is missing.
        grouping: This run's faces.
        render_crops: Yields crops of the requested faces, and may skip some.

    Raises:
        FacecliError: If a file cannot be written, or the page's path holds a user's file.
    """
    page_path = output_directory / PAGE_FILE
    files.check_replaceable(page_path, "page")
    with files.translate_write_errors(output_directory):
        output_directory.mkdir(0o700, parents=True, exist_ok=True)
        writer = _GroupWriter(output_directory, render_crops)
        grouping = writer.exclude_own_crops(grouping)
        writer.update_records(grouping)
        writer.remove_named_faces(grouping.named_faces)
        try:
            added_count = writer.add_crops(grouping.groups)
        finally:
            writer.save_state(grouping.groups)
        ungrouped_faces = [face for face in grouping.ungrouped_faces if not writer.get_ids(face)]
        ungrouped_tiles = writer.update_thumbnails(ungrouped_faces[:MAX_THUMBNAIL_COUNT])
    crop_counts = [writer.count_crops(faces) for faces in grouping.groups]
    directories = [_get_top_directory(counts) for counts in crop_counts]
    pairs = [(directories[first], directories[second]) for first, second in grouping.similar_pairs]
    probable_names: dict[str, str] = {}
    for index, (directory, counts) in enumerate(zip(directories, crop_counts)):
        if directory and is_named_directory(directory):
            pairs += [(directory, other) for other in counts if is_unnamed_group(other)]
        elif directory and index in grouping.probable_names:
            probable_names.setdefault(directory, grouping.probable_names[index])
    content = PageContent(
        tiles=writer.create_tiles(),
        similar_pairs=[(first, second) for first, second in pairs if first and second],
        probable_names=probable_names,
        ungrouped_tiles=ungrouped_tiles,
        ungrouped_count=len(ungrouped_faces),
    )
    files.write_marked_file(page_path, render_page(output_directory, content), "page", private=True)
    return WrittenGroups(page_path, directories, added_count)


class _GroupWriter:
    def __init__(self, output_directory: Path, render_crops: CropRenderer) -> None:
        self._directory, self._real_directory = output_directory, output_directory.resolve()
        self._render_crops = render_crops
        self._state = GroupState.from_directory(output_directory)
        self._record_ids: dict[GroupFace, str] = {}
        self._resolve_directory = cache(os.path.realpath)
        self._get_directory_link = cache(self._create_directory_link)

    def exclude_own_crops(self, grouping: Grouping) -> Grouping:
        """Drop faces that were read from crops. Mark the directory unless it holds sources too."""
        inner_paths = {
            face.path
            for face in chain(*grouping.groups, grouping.ungrouped_faces)
            if (self._resolve_directory(os.path.split(face.path)[0]) + os.sep).startswith(
                f"{self._real_directory}{os.sep}"
            )
        }
        marker = self._directory / provenance.FACE_DIRECTORY_MARKER_FILE
        if not inner_paths and not os.path.lexists(marker):
            files.replace_file(marker, b"", private=True)
        crop_paths = {path for path in inner_paths if is_face_crop(Path(path))}
        ungrouped_faces, *groups = (
            [face for face in faces if face.path not in crop_paths]
            for faces in (grouping.ungrouped_faces, *grouping.groups)
        )
        return replace(grouping, groups=groups, ungrouped_faces=ungrouped_faces)

    def update_records(self, grouping: Grouping) -> None:
        """Match the faces to their records, and store their current identities there."""
        grouped_faces = _expand_duplicates(list(chain(*grouping.groups)))
        other_faces = _expand_duplicates([*grouping.ungrouped_faces, *grouping.named_faces])
        self._record_ids = match_records(
            self._state,
            grouped_faces + other_faces,
            grouped_faces=dict.fromkeys(grouped_faces),
            output_directory=self._real_directory,
            render_crops=self._render_crops,
        )
        updated_ids = set()
        for face, record_id in self._record_ids.items():
            record = self._state.records[record_id]
            if record_id not in updated_ids:
                updated_ids.add(record_id)
                self._describe_face(record, face)
            elif record.identity and not record.identity.is_same_face(face.identity):
                # An ambiguous deletion of version 1 covers several faces.
                self._describe_face(self._add_record(face), face)

    def get_ids(self, face: GroupFace) -> list[str]:
        """Return the record ids of `face` and of its near-duplicates."""
        return [self._record_ids[f] for f in (face, *face.near_duplicates) if f in self._record_ids]

    def count_crops(self, faces: Sequence[GroupFace]) -> Counter[str]:
        """Return the number of crops of `faces` in each subdirectory."""
        record_ids = dict.fromkeys(chain.from_iterable(map(self.get_ids, faces)))
        directories = (self._state.records[record_id].directory for record_id in record_ids)
        return Counter(directory for directory in directories if directory is not None)

    def remove_named_faces(self, faces: Sequence[GroupFace]) -> None:
        """Delete their crops from unnamed subdirectories, except where the user moved them."""
        named_ids = set(chain.from_iterable(map(self.get_ids, faces)))
        records, kept_crops = self._state.records, []
        for crop in self._state.crops:
            is_obsolete = crop.face_id in named_ids and is_unnamed_group(crop.directory)
            if not is_obsolete or records[crop.face_id].removed_from:
                kept_crops.append(crop)
                continue
            path = self._directory / crop.path
            if is_face_crop(path):
                path.unlink()
            with suppress(OSError):
                path.parent.rmdir()  # succeeds only after its last crop
        removed_ids = {crop.face_id for crop in self._state.crops}
        removed_ids -= {crop.face_id for crop in kept_crops}
        self._state.crops = kept_crops
        self._state.records = {key: r for key, r in records.items() if key not in removed_ids}
        self._record_ids = {f: key for f, key in self._record_ids.items() if key not in removed_ids}

    def add_crops(self, groups: Sequence[Sequence[GroupFace]]) -> int:
        """Write a crop of each face that never had one, and return their number."""
        directories, initial_count = self._assign_directories(groups), len(self._state.crops)
        for face, image in self._render_crops(list(directories)):
            directory, stem = directories[face], format_source_stem(face.path)
            path = f"{directory}/{stem}-{face.face_id}.jpg"
            (self._directory / directory).mkdir(0o700, exist_ok=True)
            files.write_jpeg(self._directory / path, image, "face", private=True)
            self._state.crops.append(FaceCropFile(face.face_id, directory, path, stem))
            record = self._add_record(face)
            record.directory = directory
            self._describe_face(record, face)
        return len(self._state.crops) - initial_count

    def save_state(self, groups: Sequence[Sequence[GroupFace]]) -> None:
        for faces in groups:
            for index, face in enumerate(faces):
                for record_id in self.get_ids(face):
                    self._state.records[record_id].rank = round(index / len(faces), 6)
        for crop in self._state.crops:
            if (record := self._state.records[crop.face_id]).crop_digest is None:
                with suppress(OSError):
                    content = (self._directory / crop.path).read_bytes()
                    record.crop_digest = hashlib.sha256(content).hexdigest()
        self._state.write(self._directory)

    def update_thumbnails(self, faces: Sequence[GroupFace]) -> list[Tile]:
        """Make the thumbnail cache hold exactly these faces, and return their tiles."""
        directory = self._directory / THUMBNAIL_DIRECTORY
        paths = {face: directory / f"{face.face_id}.webp" for face in faces}
        for path in set(directory.glob("?" * 16 + ".webp")) - set(paths.values()):
            path.unlink()
        for face, image in self._render_crops([f for f in faces if not paths[f].exists()]):
            directory.mkdir(0o700, exist_ok=True)
            image.thumbnail((THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS))
            image.save(content := io.BytesIO(), "WEBP", method=0)
            files.replace_file(paths[face], content.getvalue(), private=True)
        return [
            Tile(
                f"{THUMBNAIL_DIRECTORY}/{path.name}", self._create_link(face), Path(face.path).name
            )
            for face, path in paths.items()
            if path.exists()
        ]

    def create_tiles(self) -> dict[str, list[Tile]]:
        """Return each subdirectory's crops in descending order of quality."""
        tiles, records = defaultdict(list), self._state.records
        for crop in sorted(self._state.crops, key=lambda crop: records[crop.face_id].rank):
            file_name = crop.path.rpartition("/")[2]
            tiles[crop.directory].append(Tile(crop.path, records[crop.face_id].link, file_name))
        return tiles

    def _assign_directories(self, groups: Sequence[Sequence[GroupFace]]) -> dict[GroupFace, str]:
        sizes = Counter(crop.directory for crop in self._state.crops)
        directories: dict[GroupFace, str] = {}
        for faces in groups:
            counts = self.count_crops(faces)
            new_faces = [face for face in faces if not self.get_ids(face)]
            # A deleted group stays deleted until most of its faces are new to the user.
            if not new_faces or (not counts and 2 * len(new_faces) <= len(faces)):
                continue
            # A named directory is enrolled without review, so only the user adds to it.
            main_directory = _get_top_directory(counts)
            unnamed_counts = Counter(
                {
                    directory: crop_count
                    for directory, crop_count in counts.items()
                    if is_unnamed_group(directory)
                    and (directory == main_directory or 2 * crop_count > sizes[directory])
                }
            )
            directory = _get_top_directory(unnamed_counts) or self._allocate_directory()
            directories |= dict.fromkeys(new_faces, directory)
        return directories

    def _allocate_directory(self) -> str:
        """Never reuse a number, so that a former directory name never denotes another person."""
        while True:
            self._state.last_number += 1
            name = provenance.format_group_directory_name(self._state.last_number)
            if not os.path.lexists(self._directory / name):
                return name

    def _add_record(self, face: GroupFace) -> FaceRecord:
        self._record_ids[face] = face.face_id
        return self._state.records.setdefault(face.face_id, FaceRecord())

    def _describe_face(self, record: FaceRecord, face: GroupFace) -> None:
        record.identity, record.link = face.identity, self._create_link(face)
        record.embedding_hash, record.embedding_signs = face.embedding_hash, face.embedding_signs
        record.name_hash = face.name_hash

    def _create_link(self, face: GroupFace) -> str:
        directory, name = os.path.split(face.path)
        fragment = "" if face.identity.time is None else f"#t={face.identity.time:.2f}"
        return f"{self._get_directory_link(directory)}/{quote(os.fsencode(name))}{fragment}"

    def _create_directory_link(self, directory: str) -> str:
        real_directory = self._resolve_directory(directory)
        try:
            relative_path = os.path.relpath(real_directory, self._real_directory)
        except ValueError:  # it is on another drive
            return Path(real_directory).as_uri()
        return quote(os.fsencode(relative_path.replace(os.sep, "/")))


def _expand_duplicates(faces: Sequence[GroupFace]) -> list[GroupFace]:
    return [duplicate for face in faces for duplicate in (face, *face.near_duplicates)]


def _get_top_directory(counts: Counter[str]) -> str | None:
    return counts.most_common(1)[0][0] if counts else None
