"""All XMP packets of one image, and which of their regions are the user's."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from facecli.errors import FacecliError
from facecli.media import formats
from facecli.media.metadata import ImageMetadata, read_metadata
from facecli.names import normalize_name
from facecli.xmp import rdf
from facecli.xmp.rdf import Node
from facecli.xmp.regions import (
    FaceRegion,
    XmpRegionEntry,
    has_mwg_list,
    is_contradicted,
    parse_entries,
)
from facecli.xmp.state import PacketState, TagRecord, read_state

MAX_SIDECAR_BYTES = 32 << 20
# The names that digiKam and Picasa give to an unidentified face.
_PLACEHOLDER_NAMES = {"unknown", "unconfirmed", "ignored", "ffffffffffffffff"}


@dataclass(eq=False)
class Packet:
    """One parsed XMP packet. `path` is its sidecar file, or None if it is embedded."""

    root: Node
    path: Path | None
    state: PacketState = field(default_factory=PacketState)
    entries: list[XmpRegionEntry] = field(default_factory=list)

    def has_region(self, region: FaceRegion) -> bool:
        """Return whether `region` is listed. An MWG list overrides the Microsoft list."""
        has_mwg = has_mwg_list(self.root)
        entries = (entry for entry in self.entries if not (entry.is_microsoft and has_mwg))
        return any(entry.matches_region(region) for entry in entries)


def read_regions(path: str | os.PathLike[str]) -> list[FaceRegion]:
    """Return the faces in the image at `path` that were named by anything but facecli.

    Raises:
        FacecliError: The image or a sidecar is unreadable, or all regions predate a crop.
    """
    tags = ImageTags(Path(path))
    regions = [
        replace(region, name=normalize_name(region.name))
        for region in tags.resolve_user_regions(tags.packets)
        if region.region_type == "Face" and region.name.lower() not in _PLACEHOLDER_NAMES
    ]
    if not regions and tags.get_stale_user_regions():
        raise FacecliError(
            f"The faces in {path} were tagged before it was cropped or rotated: tag them again."
        )
    return regions


def get_sidecar_path(path: Path) -> Path:
    """Return `path` with .xmp appended, or with .XMP if only that file exists."""
    lowercase = path.with_name(f"{path.name}.xmp")
    if os.path.lexists(lowercase):
        return lowercase
    uppercase = path.with_name(f"{path.name}.XMP")
    return uppercase if os.path.lexists(uppercase) else lowercase


def get_declared_suffix(root: Node) -> str:
    """Return the lowercase suffix of the file that a sidecar claims to describe, or ""."""
    if extension := rdf.get_text(root, "photoshop:SidecarForExtension"):
        return f".{extension.lower().lstrip('.')}"
    # A JPEG that was exported from a RAW file keeps that file's name among its applied settings.
    if rdf.get_text(root, "crs:AlreadyApplied").lower() == "true":
        return ""
    return PurePath(rdf.get_text(root, "crs:RawFileName")).suffix.lower()


def is_same_format(first_suffix: str, second_suffix: str) -> bool:
    aliases = {".jpeg": ".jpg", ".jpe": ".jpg", ".tiff": ".tif", ".heif": ".heic"}
    first, second = first_suffix.lower(), second_suffix.lower()
    return aliases.get(first, first) == aliases.get(second, second)


class ImageTags:
    """The packets of one image, each None if it does not exist.

    Attributes:
        sidecar: PHOTO.EXT.xmp.
        stem_sidecar: PHOTO.xmp, if it describes this image.
        is_stem_shared: Whether PHOTO.xmp may describe another image as well.
        foreign_sidecar: PHOTO.xmp, if it describes another file, such as the RAW file of a pair.
        embedded: The packet in the image file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = read_metadata(path)
        self.sidecar = _read_sidecar(get_sidecar_path(path), self.metadata)
        self.stem_sidecar: Packet | None = None
        self.foreign_sidecar: Packet | None = None
        self.is_stem_shared = False
        self.embedded = _parse_embedded_packet(self.metadata)
        if path.suffix:
            self._read_stem_sidecar()
        if self.sidecar and self.sidecar.state.has_stem_source and not self.stem_sidecar:
            # The copies are all that remains of PHOTO.xmp, so they become the sidecar's own values.
            state = self.sidecar.state
            state.copied_keywords, state.copied_regions, state.property_digests = {}, None, None

    @property
    def packets(self) -> list[Packet]:
        """The existing packets in descending precedence."""
        return [packet for packet in (self.sidecar, self.stem_sidecar, self.embedded) if packet]

    def is_generated(self, entry: XmpRegionEntry, packet: Packet) -> bool:
        """Return whether facecli wrote `entry` of `packet`, here or in a packet it was copied from.

        A tag that the user deleted from a sidecar and later added again is the user's.
        """
        if entry.owner or any(
            other.owner and entry.is_microsoft and other.matches_region(entry.region)
            for other in packet.entries
        ):
            return True
        return any(
            entry.matches_region(record.region)
            for source in self.packets
            for record in source.state.tags
            if record.status != "deleted" or packet is self.embedded
            if record.status != "removed" or packet is not source or packet is self.embedded
        )

    def collect_records(self) -> list[TagRecord]:
        """Merge the records of all packets. A tag that is missing from a sidecar is `deleted`."""
        records: list[TagRecord] = []
        for packet in self.packets:
            packet_records = [
                replace(record, status="deleted")
                if record.status == "written"
                and packet.path
                and not packet.has_region(record.region)
                else record
                for record in packet.state.tags
            ]
            packet_records += [
                TagRecord(entry.region, entry.owner, self.metadata.stored_size)
                for entry in packet.entries
                if entry.owner
                and not any(entry.matches_region(tag.region) for tag in packet.state.tags)
            ]
            higher_records = list(records)
            for record in packet_records:
                duplicates = [old for old in higher_records if record.region.is_in([old.region])]
                if record.status == "deleted":
                    records = [old for old in records if old not in duplicates] + [record]
                elif not higher_records:
                    records.append(record)
                elif not duplicates:
                    records.append(replace(record, status="removed"))
        return records

    def get_authored_entries(self, packet: Packet) -> list[XmpRegionEntry]:
        """Return the entries that are neither generated, copied nor overridden by the MWG list."""
        copies = packet.state.copied_regions or []
        entries = [entry for entry in packet.entries if not self.is_generated(entry, packet)]
        mwg_names = {entry.region.name for entry in packet.entries if not entry.is_microsoft}
        mwg_regions = [entry.region for entry in entries if not entry.is_microsoft]

        def is_overridden(entry: XmpRegionEntry) -> bool:
            return entry.is_microsoft and (
                entry.region.name in mwg_names
                or any(is_contradicted(entry, region, self.metadata) for region in mwg_regions)
            )

        return [
            entry
            for entry in entries
            if not (is_overridden(entry) or any(map(entry.matches_region, copies)))
        ]

    def resolve_user_regions(self, packets: list[Packet]) -> list[FaceRegion]:
        """Return each of the user's regions once, from `packets` in descending precedence."""
        if not packets:
            return []
        entries = self.get_authored_entries(packets[0])
        authored = [entry.region for entry in entries if not entry.is_stale]
        source_regions = self.resolve_user_regions(packets[1:])
        return authored + self.filter_inherited_regions(packets[0], source_regions)

    def filter_inherited_regions(
        self, packet: Packet, source_regions: list[FaceRegion]
    ) -> list[FaceRegion]:
        """Return the `source_regions` that the user neither replaced nor deleted in `packet`."""
        authored = [e.region for e in self.get_authored_entries(packet) if not e.is_stale]
        deleted = [
            copy for copy in packet.state.copied_regions or [] if not packet.has_region(copy)
        ]
        return [
            region
            for region in source_regions
            if not (any(map(region.overlaps_region, authored)) or region.is_in(deleted))
        ]

    def get_stale_user_regions(self) -> list[FaceRegion]:
        entries = (entry for packet in self.packets for entry in self.get_authored_entries(packet))
        return [entry.region for entry in entries if entry.is_stale]

    def _read_stem_sidecar(self) -> None:
        stem_path = self.path.with_suffix("")
        if not (packet := _read_sidecar(get_sidecar_path(stem_path), self.metadata)):
            return
        if declared_suffix := get_declared_suffix(packet.root):
            is_foreign = not is_same_format(declared_suffix, self.path.suffix)
        else:
            # By Adobe's convention, PHOTO.xmp belongs to the RAW file of a pair.
            suffix = self.path.suffix.lower()
            is_foreign = stem_path.is_file() or (
                suffix not in _RAW_SUFFIXES and _has_sibling(stem_path, _RAW_SUFFIXES)
            )
            peer_suffixes = _RAW_SUFFIXES if suffix in _RAW_SUFFIXES else _IMAGE_SUFFIXES
            self.is_stem_shared = _has_sibling(stem_path, peer_suffixes - {suffix})
        if is_foreign:
            self.foreign_sidecar = packet
            return
        if self.is_stem_shared:  # facecli's tags in it may belong to the other image
            packet.entries = [
                entry
                for entry in packet.entries
                if not any(entry.matches_region(record.region) for record in packet.state.tags)
            ]
            packet.state.tags = []
        self.stem_sidecar = packet


_RAW_SUFFIXES = formats.RAW_SUFFIXES | formats.UNSUPPORTED_RAW_SUFFIXES
_IMAGE_SUFFIXES = formats.IMAGE_SUFFIXES - _RAW_SUFFIXES


def _has_sibling(stem_path: Path, suffixes: frozenset[str]) -> bool:
    stem = os.fspath(stem_path)
    return any(
        os.path.lexists(stem + suffix) or os.path.lexists(stem + suffix.upper())
        for suffix in suffixes
    )


def _parse_embedded_packet(metadata: ImageMetadata) -> Packet | None:
    if metadata.xmp:
        with suppress(ValueError):  # other programs ignore a malformed packet too
            root = rdf.parse_packet(metadata.xmp)
            packet = Packet(root, None, entries=parse_entries(root, metadata))
            with suppress(ValueError):  # some programs embed a whole sidecar
                state = read_state(root, metadata)
                packet.state = PacketState(state.tags, state.keywords)
            return packet
    return None


def _read_sidecar(path: Path, metadata: ImageMetadata) -> Packet | None:
    if not os.path.lexists(path):
        return None
    try:
        if not path.is_file() or path.stat().st_size > MAX_SIDECAR_BYTES:
            raise ValueError(f"it is not a regular file of at most {MAX_SIDECAR_BYTES >> 20} MB")
        root = rdf.parse_packet(path.read_bytes())
        return Packet(root, path, read_state(root, metadata), parse_entries(root, metadata))
    except (OSError, ValueError) as error:
        raise FacecliError(
            f"{path} cannot be read ({getattr(error, 'strerror', error)}) and is left unchanged: "
            "repair it or move it."
        ) from error
