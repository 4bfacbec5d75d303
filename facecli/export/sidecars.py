"""The output writer behind `--xmp`: named faces as XMP sidecars."""

import copy
import hashlib
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from facecli.errors import FacecliError
from facecli.export.ownership import Ownership
from facecli.export.tag_policy import TagDecision, TagPolicy
from facecli.export.writer import FileResult, OutputWriter
from facecli.media import files
from facecli.types import Row
from facecli.xmp import rdf
from facecli.xmp.image_tags import ImageTags, Packet, get_sidecar_path
from facecli.xmp.state import (
    STATE_PROPERTY,
    JournalEntry,
    PacketState,
    TagJournal,
    TagRecord,
    encode_record,
    hash_name,
    write_state,
)
from facecli.xmp.update import update_packets

SIGNATURE_VERSION = 1  # increment it when the same inputs would give different sidecars

type _StatSignature = tuple[int, int, int] | None


class SidecarWriter(OutputWriter):
    """Keeps this gallery's tags in PHOTO.EXT.xmp and an existing PHOTO.xmp equal to the rows."""

    item_noun = "tag"
    is_parallel = True

    def __init__(self) -> None:
        self._journal = TagJournal()

    def write(self, result: FileResult) -> int:
        source = result.analysis.source
        if source.in_memory_data is not None or source.is_video or result.has_error:
            return 0
        return self.write_image(source.path, result.rows, result.ownership)

    def write_image(self, path: str, rows: Sequence[Row], ownership: Ownership) -> int:
        """Update the sidecars of the image at `path` from all of its `rows`.

        Returns:
            The number of tags removed. A renamed or repositioned tag does not count.

        Raises:
            FacecliError: The image or a sidecar is unreadable, or PHOTO.EXT.xmp is not writable.
        """
        sidecar_stats, journal_entry = _stat_sidecars(path), self._journal.get_entry(path)
        if not (sidecar_stats[0] or journal_entry or any(row.status == "match" for row in rows)):
            return 0
        image_stat = _stat_file(path)
        signature = _compute_signature([image_stat, *sidecar_stats], rows, ownership)
        if journal_entry and signature and journal_entry.signature == signature:
            return 0
        tags = ImageTags(Path(path))
        decision = _update_sidecars(tags, TagPolicy(tags, rows, ownership), journal_entry)
        records = decision.update.records
        # Whether a gallery adopts a tag depends on names that the signature does not cover.
        is_cacheable = all(record.owner.gallery_id for record in records)
        stats = [image_stat, *_stat_sidecars(path)]
        signature = _compute_signature(stats, rows, ownership) if is_cacheable else None
        journal_tags = [
            encode_record(_hash_record_name(record), tags.metadata) for record in records
        ]
        if journal_entry or records or decision.update.user_regions:
            self._journal.set_entry(path, JournalEntry(signature, journal_tags))
        return decision.removal_count


def _update_sidecars(
    tags: ImageTags, policy: TagPolicy, journal_entry: JournalEntry | None
) -> TagDecision:
    """Apply the decision of `policy`, and save each sidecar that changed."""
    sidecar_exists = tags.sidecar is not None
    sidecar = tags.sidecar or Packet(rdf.parse_packet(), get_sidecar_path(tags.path))
    tags.sidecar = sidecar
    if journal_entry and not (sidecar.state.tags or _has_state(sidecar)):
        sidecar.state.tags = policy.restore_deletions(journal_entry.tags)
    decision = policy.decide_tags()
    records = decision.update.records
    targets = []
    # immich keeps reading a PHOTO.xmp that it has linked, so that file gets the tags too.
    stem = tags.stem_sidecar
    if (
        stem
        and (decision.changes_tags or records)
        and not tags.is_stem_shared
        and _is_writable(stem)
    ):
        targets.append(stem)
    if decision.changes_tags or (sidecar_exists and (records or _has_state(sidecar))):
        targets.append(sidecar)
    originals = [
        (rdf.serialize_packet(packet.root), copy.deepcopy(packet.state)) for packet in targets
    ]
    update_packets(tags, targets, decision.update)
    contents = [
        (packet, _serialize_if_changed(packet, tags, *original))
        for packet, original in zip(targets, originals)
    ]
    if any(content and not _is_writable(packet) for packet, content in contents):
        raise FacecliError(
            f"{sidecar.path} is a link or is read-only, and is left unchanged: make it a "
            "writable regular file."
        )
    for packet, content in contents:
        if content and packet.path:
            _save_sidecar(packet.path, content, tags.path)
    return decision


def _hash_record_name(record: TagRecord) -> TagRecord:
    return replace(record, region=replace(record.region, name=hash_name(record.region.name)))


def _has_state(packet: Packet) -> bool:
    return bool(rdf.get_text(packet.root, STATE_PROPERTY))


def _serialize_if_changed(
    packet: Packet, tags: ImageTags, original_content: bytes, original_state: PacketState
) -> bytes | None:
    """Return the new content of a sidecar, or None. A state is not added to an unchanged file."""
    has_same_tags = packet.state.tags == original_state.tags or not (
        original_state.tags or any(record.status == "written" for record in packet.state.tags)
    )
    needs_state = _has_state(packet) or not has_same_tags
    if not needs_state and rdf.serialize_packet(packet.root) == original_content:
        return None
    write_state(packet.root, packet.state, tags.metadata)
    content = rdf.serialize_packet(packet.root)
    return None if content == original_content else content


def _is_writable(packet: Packet) -> bool:
    path = packet.path
    return bool(path and not path.is_symlink() and (not path.exists() or os.access(path, os.W_OK)))


def _save_sidecar(path: Path, content: bytes, image_path: Path) -> None:
    """A new sidecar gets the image's group and permissions, and is writable by its owner."""
    is_new = not path.exists()
    files.replace_file(path, content, private=is_new)
    if is_new:
        with suppress(OSError, AttributeError):  # unsupported on exFAT, SMB or Windows
            os.chown(path, -1, image_path.stat().st_gid)
        with suppress(OSError):
            path.chmod(image_path.stat().st_mode & 0o666 | stat.S_IRUSR | stat.S_IWUSR)


def _stat_file(path: str) -> _StatSignature:
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every image of every run)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stat_sidecars(path: str) -> list[_StatSignature]:
    """Return the signatures of PHOTO.EXT.xmp and PHOTO.xmp."""
    base_paths = (path, os.path.splitext(path)[0])  # noqa: PTH122
    return [_stat_file(f"{base}.xmp") or _stat_file(f"{base}.XMP") for base in base_paths]


def _compute_signature(
    stats: list[_StatSignature], rows: Sequence[Row], ownership: Ownership
) -> str | None:
    """Return a digest of an update's inputs, or None for a run with `only`, which is partial."""
    if ownership.selected_keys is not None:
        return None
    faces = [
        (*row.box, *(ownership.create_attribution(row.name) if row and row.name else ()))
        for row in rows
        if row.box
    ]
    inputs = (SIGNATURE_VERSION, ownership.identity.gallery_id, stats, faces)
    return hashlib.blake2b(ascii(inputs).encode(), digest_size=8).hexdigest()
