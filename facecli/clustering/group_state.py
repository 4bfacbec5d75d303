"""The state of a group output directory: the crops that facecli wrote, and the user's edits."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from facecli.detection.face_identity import FaceIdentity
from facecli.errors import FacecliError
from facecli.media import files, provenance
from facecli.media.provenance import is_unnamed_group
from facecli.names import compute_name_key
from facecli.types import Box

STATE_FILE, STATE_VERSION = ".facecli-groups.json", 2
PAGE_FILE = "index.html"
_CROP_NAME = re.compile(r"(.*)-([0-9a-f]+)(\W.*)?\.jpg", re.DOTALL)  # a copy has " (2)" appended


class FaceCropFile(NamedTuple):
    """A crop in the output directory, wherever the user has moved it."""

    face_id: str
    directory: str  # the top-level subdirectory, which names a person; "" for none
    path: str  # relative to the output directory, with forward slashes
    source_stem: str  # as `format_source_stem` gave it


@dataclass
class FaceRecord:
    """A face for which a crop was written. If the crop is missing, the user deleted it.

    The field names are the JSON keys of state version 2.

    Attributes:
        identity: None until a record of version 1, or a crop without a record, is matched.
        embedding_hash: Finds the face after a move and a metadata edit, under the same model.
        name_hash: The hash of the source's file name.
        embedding_signs: Sign bits of the embedding, which change little with the model's precision.
        crop_digest: The SHA-256 of the crop file, in hex.
        link: The URL of the source, relative to the output directory. It is erased with the crop,
            unless the face is in `removed_from`.
        rank: 0 for the highest quality in its group, and up to 1.
        directory: The subdirectory that held the crop in the last run.
        removed_from: The subdirectories, by their current names, from which the user removed it.
    """

    identity: FaceIdentity | None = None
    embedding_hash: str = ""
    name_hash: str = ""
    embedding_signs: int = 0
    crop_digest: str | None = None
    link: str | None = None
    rank: float = 1.0
    directory: str | None = None
    removed_from: list[str] = field(default_factory=list)


class AnonymousDeletions(NamedTuple):
    """Consecutive deleted faces of version 1, which kept only the hash of their embeddings.

    Version 1 recorded faces in the order of their paths, so the adjacent records bound them.
    """

    face_ids: list[str]
    previous_link: str | None
    next_link: str | None
    write_time: float  # of the version 1 file, in seconds since the epoch


@dataclass
class GroupState:
    """The content of `STATE_FILE`, reconciled with the crops on disk."""

    last_number: int = 0
    records: dict[str, FaceRecord] = field(default_factory=dict)
    anonymous_deletions: list[AnonymousDeletions] = field(default_factory=list)
    crops: list[FaceCropFile] = field(default_factory=list)
    is_version_1: bool = False

    @classmethod
    def from_directory(cls, output_directory: Path) -> GroupState:
        """Read the state file of any version, and apply the user's edits since it was written.

        Raises:
            FacecliError: If the file is malformed or from a newer version.
            OSError: If a subdirectory cannot be listed.
        """
        state = _read_state(output_directory)
        state.crops = list(_find_crops(output_directory, state.records))
        for crop in state.crops:
            state.records.setdefault(crop.face_id, FaceRecord(embedding_hash=crop.face_id))
        state._apply_user_edits()
        return state

    def write(self, output_directory: Path) -> None:
        faces = {}
        for face_id, record in self.records.items():
            faces[face_id] = fields = vars(record).copy()
            if identity := record.identity:
                fields["identity"] = [identity.digest.hex(), identity.box, identity.time]
                if record.directory is None and not record.removed_from:
                    fields["link"] = None
        content = {
            "version": STATE_VERSION,
            "last_number": self.last_number,
            "faces": faces,
            "anonymous_deletions": self.anonymous_deletions,
        }
        files.replace_file(
            output_directory / STATE_FILE, json.dumps(content).encode(), private=True
        )

    def _apply_user_edits(self) -> None:
        directories_by_id = defaultdict(list)
        for crop in self.crops:
            directories_by_id[crop.face_id].append(crop.directory)
        successors = self._find_successors(directories_by_id)
        for face_id, record in self.records.items():
            directories = directories_by_id[face_id]
            former = list(record.removed_from)
            if record.directory is not None and (
                record.directory not in directories or is_named_directory(record.directory)
            ):
                former.append(record.directory)
            current_keys = set(map(compute_name_key, directories))
            renamed = {successors[directory] for directory in former if directory in successors}
            record.removed_from = sorted(
                d for d in renamed if compute_name_key(d) not in current_keys
            )
            record.directory = max(directories, key=is_named_directory, default=None)

    def _find_successors(self, directories_by_id: dict[str, list[str]]) -> dict[str, str]:
        """Map each subdirectory of the last run to the one that it was renamed to or merged into.

        A deleted subdirectory has no successor, even if a minority of its crops was kept elsewhere.
        """
        former_sizes = Counter(record.directory for record in self.records.values())
        current_sizes = Counter(crop.directory for crop in self.crops)
        destinations: dict[str, Counter[str]] = defaultdict(Counter)
        for face_id, record in self.records.items():
            if record.directory:
                destinations[record.directory].update(filter(None, directories_by_id[face_id]))
        successors = {}
        for former, counts in destinations.items():
            candidates = [
                directory
                for directory, crop_count in counts.most_common()
                if directory == former
                or 2 * crop_count >= former_sizes[former]
                or 2 * crop_count > current_sizes[directory]
            ]
            if former in candidates and is_named_directory(former):
                successors[former] = former
            elif candidates:
                successors[former] = max(candidates, key=lambda d: (counts[d], d == former))
        return successors


class DeletedFace(NamedTuple):
    """A face whose crop the user removed from a subdirectory."""

    identity: FaceIdentity  # in the source file
    path: str  # of the source file in the last run of `group`; it may be gone
    crop_digest: bytes | None  # the SHA-256 of the crop file


def find_deleted_faces(output_directory: Path) -> dict[str, list[DeletedFace]]:
    """Return, by the name of each subdirectory, the faces that the user removed from it.

    A crop counts whether it was deleted or moved to another subdirectory, before or after the
    naming. A wholly deleted group has no entry, and a directory that `group` did not write has
    none at all. Nothing is written.

    Raises:
        FacecliError: If the state file or a subdirectory cannot be read.
    """
    if not os.path.lexists(output_directory / STATE_FILE):
        return {}
    try:
        state = GroupState.from_directory(output_directory)
    except OSError as error:
        raise FacecliError(f"Cannot list {error.filename} ({error.strerror}).") from error
    deleted_faces = defaultdict(list)
    for record in state.records.values():
        for directory in record.removed_from:
            if record.identity and record.link:
                path = resolve_link(output_directory.resolve(), record.link)
                crop_digest = bytes.fromhex(record.crop_digest) if record.crop_digest else None
                deleted_faces[directory].append(DeletedFace(record.identity, path, crop_digest))
    return dict(deleted_faces)


def is_named_directory(directory: str) -> bool:
    return bool(directory) and not is_unnamed_group(directory)


def is_face_crop(path: Path) -> bool:
    return path.is_file() and provenance.parse_marker(provenance.read_header_bytes(path)) == "face"


def format_source_stem(source_path: str) -> str:
    """Return the part of a crop's file name that identifies its source."""
    return files.sanitize_file_name(Path(source_path).stem[:40])


def resolve_link(real_output_directory: Path, link: str) -> str:
    """Return the absolute path of the source that a record's `link` refers to."""
    url = link.partition("#")[0]
    if url.startswith("file:"):
        return str(Path.from_uri(url))
    return os.path.normpath(real_output_directory / os.fsdecode(unquote_to_bytes(url)))


def _find_crops(output_directory: Path, records: dict[str, FaceRecord]) -> Iterator[FaceCropFile]:
    """Search at any depth, since a user may drag one directory into another."""

    def raise_error(error: OSError) -> None:  # otherwise its crops would count as deleted
        raise error

    for parent, subdirectories, names in os.walk(output_directory, onerror=raise_error):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        parts = Path(parent).relative_to(output_directory).parts
        for name in sorted(names):
            match = None if name.startswith(".") else _CROP_NAME.fullmatch(name)
            if match and (match[2] in records or is_face_crop(Path(parent, name))):
                path = "/".join([*parts, name])
                yield FaceCropFile(match[2], parts[0] if parts else "", path, match[1])


def _read_state(output_directory: Path) -> GroupState:
    path = output_directory / STATE_FILE
    if not os.path.lexists(path):
        return GroupState()
    try:
        content = json.loads(path.read_bytes())
        if content["version"] == 1:
            return _migrate_version_1(content, output_directory)
        if content["version"] != STATE_VERSION:
            raise FacecliError(
                f"{path} has format version {content['version']}, which is from a newer facecli: "
                "upgrade to use it."
            )
        return GroupState(
            int(content["last_number"]),
            {face_id: _parse_record(**fields) for face_id, fields in content["faces"].items()},
            [AnonymousDeletions(*fields) for fields in content["anonymous_deletions"]],
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FacecliError(
            f"{path} cannot be read: delete it, which only restores the crops that you deleted, "
            "or choose another directory."
        ) from error


def _parse_record(identity: Sequence[Any] | None, **fields: Any) -> FaceRecord:
    if identity is None:
        return FaceRecord(**fields)
    digest, box, time = identity
    return FaceRecord(FaceIdentity(bytes.fromhex(digest), Box(*box), time), **fields)


def _migrate_version_1(content: Any, output_directory: Path) -> GroupState:
    """Version 1 maps the hash of each embedding to [link, rank], or to null once it is deleted."""
    state = GroupState(int(content["last_number"]), is_version_1=True)
    write_time = (output_directory / STATE_FILE).stat().st_mtime
    directories = _read_page_directories(output_directory)
    previous_link, deleted_ids = None, []
    for face_id, source in content["faces"].items():
        link, rank = source or (None, 1.0)
        state.records[face_id] = FaceRecord(
            embedding_hash=face_id, link=link, rank=rank, directory=directories.get(face_id)
        )
        if link is None:
            deleted_ids.append(face_id)
            continue
        if deleted_ids:
            deletions = AnonymousDeletions(deleted_ids, previous_link, link, write_time)
            state.anonymous_deletions.append(deletions)
        previous_link, deleted_ids = link, []
    if deleted_ids:
        deletions = AnonymousDeletions(deleted_ids, previous_link, None, write_time)
        state.anonymous_deletions.append(deletions)
    return state


def _read_page_directories(output_directory: Path) -> dict[str, str]:
    """Return each face id's subdirectory in the last run, which version 1 has only in its page."""
    directories = {}
    with suppress(OSError):
        for url in re.findall(
            rb'<img src="([^"]*/[^"]*)"', (output_directory / PAGE_FILE).read_bytes()
        ):
            directory, *_, name = os.fsdecode(unquote_to_bytes(url)).split("/")
            if match := _CROP_NAME.fullmatch(name):
                directories[match[2]] = directory
    return directories
