"""facecli's bookkeeping of tags: what it wrote, what it copied and what the user deleted.

The state is stored in each XMP packet. So that it outlives a sidecar, tags are also recorded in a
journal, a hidden JSON Lines file in each directory, whose last line for a file name is valid.
Appending keeps a run linear and is safe beside another process. The journal contains digests of
names, never names.
"""

import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from facecli.media.metadata import ImageMetadata
from facecli.media.orientation import NormalizedBox
from facecli.names import compute_name_key
from facecli.xmp import rdf
from facecli.xmp.rdf import Node
from facecli.xmp.regions import FaceRegion, Size, TagOwner, get_applied_size, parse_rectangle

# It is separate from the regions because digiKam rewrites all of them on saving.
STATE_PROPERTY = "facecli:State"
STATE_VERSION = 1
_V2_REGIONS, _V2_WITHDRAWN, _V2_KEYWORDS = (
    "facecli:Regions",
    "facecli:Withdrawn",
    "facecli:Keywords",
)
COORDINATE_DECIMALS = 6

# deleted: by the user. removed: by facecli, while a packet that it cannot write keeps a copy.
type TagStatus = Literal["written", "deleted", "removed"]

JOURNAL_FILE_NAME = ".facecli-tags"
MAX_OBSOLETE_LINE_RATIO = 2  # per valid line; beyond it, loading compacts the file


@dataclass(frozen=True)
class TagRecord:
    """A tag that facecli wrote. `image_size` is the stored size at that time, in pixels."""

    region: FaceRegion
    owner: TagOwner
    image_size: Size
    status: TagStatus = "written"


@dataclass(frozen=True)
class DeletedKeyword:
    """A person whose keyword the user deleted from the list `list_name`."""

    list_name: str
    name: str
    owner: TagOwner


@dataclass
class PacketState:
    """The content of `facecli:State`.

    Attributes:
        keywords: The keywords that facecli added, by list name.
        copied_keywords: The inherited keywords at the last update, for each list that inherits.
        copied_regions: The inherited regions at the last update; None if the list inherits none.
        property_digests: The digest of each inherited property at the last update, by the digest
            of its name; None unless facecli created the sidecar.
        has_stem_source: Whether PHOTO.xmp was a source of the copies.
    """

    tags: list[TagRecord] = field(default_factory=list)
    keywords: dict[str, list[str]] = field(default_factory=dict)
    deleted_keywords: list[DeletedKeyword] = field(default_factory=list)
    copied_keywords: dict[str, list[str]] = field(default_factory=dict)
    copied_regions: list[FaceRegion] | None = None
    property_digests: dict[str, str] | None = None
    has_stem_source: bool = False


def read_state(root: Node, metadata: ImageMetadata) -> PacketState:
    """Parse a packet's state, or the equivalent lists of facecli 2.0.0.

    Raises:
        ValueError: The state is malformed or has an unsupported version.
    """
    if not (text := rdf.get_text(root, STATE_PROPERTY)):
        return _read_v2_state(root, metadata)
    try:
        fields = json.loads(text)
        if fields["version"] > STATE_VERSION:
            raise ValueError(f"version={fields['version']} needs a newer facecli")
        copies = fields["copied_regions"]
        return PacketState(
            tags=[decode_record(record, metadata) for record in fields["tags"]],
            keywords=dict(fields["keywords"]),
            deleted_keywords=[
                DeletedKeyword(list_name, name, TagOwner(*owner))
                for list_name, name, *owner in fields["deleted_keywords"]
            ],
            copied_keywords=dict(fields["copied_keywords"]),
            copied_regions=copies and [_decode_region(region, metadata) for region in copies],
            property_digests=fields["property_digests"],
            has_stem_source=fields["has_stem_source"],
        )
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"its {STATE_PROPERTY} is invalid: {error}") from error


def write_state(root: Node, state: PacketState, metadata: ImageMetadata) -> None:
    """Store `state` in the packet, replacing any lists of facecli 2.0.0."""
    copies = state.copied_regions
    fields = {
        "version": STATE_VERSION,
        "tags": [encode_record(record, metadata) for record in state.tags],
        "keywords": state.keywords,
        "deleted_keywords": [
            [keyword.list_name, keyword.name, keyword.owner.gallery_id, keyword.owner.person_id]
            for keyword in state.deleted_keywords
        ],
        "copied_keywords": state.copied_keywords,
        "copied_regions": None
        if copies is None
        else [_encode_region(region, metadata) for region in copies],
        "property_digests": state.property_digests,
        "has_stem_source": state.has_stem_source,
    }
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    if text != rdf.get_text(root, STATE_PROPERTY):
        rdf.set_field(root, STATE_PROPERTY, text)
    for name in (_V2_REGIONS, _V2_WITHDRAWN, _V2_KEYWORDS):
        rdf.set_field(root, name, None)


def encode_record(record: TagRecord, metadata: ImageMetadata) -> dict[str, Any]:
    """Convert a record to JSON values. Its area is in stored coordinates."""
    return _encode_region(record.region, metadata) | {
        "gallery": record.owner.gallery_id,
        "person": record.owner.person_id,
        "size": list(record.image_size),
        "status": record.status,
    }


def decode_record(fields: dict[str, Any], metadata: ImageMetadata) -> TagRecord:
    width, height = fields["size"]
    owner = TagOwner(fields["gallery"], fields["person"])
    return TagRecord(_decode_region(fields, metadata), owner, (width, height), fields["status"])


def _encode_region(region: FaceRegion, metadata: ImageMetadata) -> dict[str, Any]:
    stored_area = metadata.orientation.to_stored(region.box)
    area = [round(value, COORDINATE_DECIMALS) + 0.0 for value in stored_area]  # no negative zero
    return {"name": region.name, "area": area, "type": region.region_type}


def _decode_region(fields: dict[str, Any], metadata: ImageMetadata) -> FaceRegion:
    area = metadata.orientation.to_display(NormalizedBox(*map(float, fields["area"])))
    return FaceRegion(fields["name"], area, fields["type"])


def _read_v2_state(root: Node, metadata: ImageMetadata) -> PacketState:
    state = PacketState()
    size = get_applied_size(root) or metadata.stored_size
    statuses: dict[str, TagStatus] = {_V2_REGIONS: "written", _V2_WITHDRAWN: "removed"}
    for list_name, status in statuses.items():
        for text in rdf.get_texts(root, list_name):
            *numbers, name = text.split(",", 4)
            if area := parse_rectangle(numbers):
                region = FaceRegion(name.strip(), metadata.orientation.to_display(area))
                state.tags.append(TagRecord(region, TagOwner(), size, status))
    for text in rdf.get_texts(root, _V2_KEYWORDS):
        list_name, _, keyword = text.partition(" ")
        state.keywords.setdefault(list_name, []).append(keyword)
    return state


class JournalEntry(NamedTuple):
    """One image after its last update.

    Attributes:
        signature: A digest of everything that the update depended on, or None.
        tags: The results of `encode_record`, with `hash_name` applied to each name.
    """

    signature: str | None
    tags: list[dict[str, Any]]


def hash_name(name: str) -> str:
    """Return a digest of `name`. A digest, which stands in for an unknown name, is unchanged."""
    if re.fullmatch("#[0-9a-f]{12}", name):
        return name
    return "#" + hashlib.blake2b(compute_name_key(name).encode(), digest_size=6).hexdigest()


class TagJournal:
    """The journals of all directories of a run, each loaded once. It is thread-safe.

    A journal that cannot be read or written is treated as empty. The sidecars are authoritative,
    and the next run restores a lost line from its sidecar.
    """

    def __init__(self) -> None:
        self._entries_by_directory: dict[str, dict[str, JournalEntry]] = {}
        self._lock = threading.Lock()

    def get_entry(self, image_path: str) -> JournalEntry | None:
        directory, file_name = os.path.split(image_path)
        with self._lock:
            if directory not in self._entries_by_directory:
                self._entries_by_directory[directory] = _load_entries(
                    Path(directory, JOURNAL_FILE_NAME)
                )
            return self._entries_by_directory[directory].get(file_name)

    def set_entry(self, image_path: str, entry: JournalEntry) -> None:
        if self.get_entry(image_path) != entry:
            directory, file_name = os.path.split(image_path)
            with self._lock, suppress(OSError):
                self._entries_by_directory[directory][file_name] = entry
                _append_entries(Path(directory, JOURNAL_FILE_NAME), {file_name: entry})


def _load_entries(path: Path) -> dict[str, JournalEntry]:
    entries: dict[str, JournalEntry] = {}
    with suppress(OSError):
        lines = [line for line in path.read_bytes().splitlines() if line] if path.is_file() else []
        for line in lines:
            with suppress(ValueError, TypeError):  # a killed run can leave a partial line
                file_name, signature, tags = json.loads(line)
                entries[file_name] = JournalEntry(signature, list(tags))
        if len(lines) > (1 + MAX_OBSOLETE_LINE_RATIO) * len(entries) > 0:
            temporary_path = path.with_name(f"{path.name}-{os.getpid()}")
            try:
                _append_entries(temporary_path, entries)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
    return entries


def _append_entries(path: Path, entries: dict[str, JournalEntry]) -> None:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return
    # The leading line break terminates a partial line.
    lines = (
        "\n" + json.dumps([name, *entry], separators=(",", ":")) for name, entry in entries.items()
    )
    with path.open("ab", buffering=0) as file:
        file.write("".join(lines).encode())
