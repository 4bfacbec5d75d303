"""Updating an image's sidecars in memory: its tag records, and the copies of its metadata.

darktable and digiKam read a sidecar instead of the image's own metadata, so that metadata is copied
into the sidecar. The copies are kept current by a three-way merge per property, with the digest of
the source value at the last update as the base.
"""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from PIL.ExifTags import Base as ExifTag

from facecli.media.metadata import ImageMetadata
from facecli.xmp import rdf, regions
from facecli.xmp.image_tags import ImageTags, Packet, get_declared_suffix, is_same_format
from facecli.xmp.keywords import KEYWORD_LISTS, KeywordList, update_keywords
from facecli.xmp.rdf import Node
from facecli.xmp.regions import MICROSOFT_LIST, MWG_LIST, FaceRegion, TagOwner, XmpRegionEntry
from facecli.xmp.state import DeletedKeyword, TagRecord

# Normalized. It covers rounding by other programs, and is less than any deliberate edit.
POSITION_TOLERANCE = 1e-3


@dataclass(frozen=True)
class TagUpdate:
    """The desired state of facecli's tags in one image.

    Attributes:
        records: The tags to write, and those that the user deleted.
        user_regions: The user's regions in all packets.
        get_keyword_names: Returns the people who should have a generated keyword in a list.
    """

    records: Sequence[TagRecord]
    deleted_keywords: Sequence[DeletedKeyword]
    user_regions: Sequence[FaceRegion]
    get_keyword_names: Callable[[KeywordList], list[str]]


@dataclass(frozen=True)
class _RegionPlan:
    """A packet's entries and sources, classified before any packet is modified."""

    packet: Packet
    generated: list[XmpRegionEntry]
    authored: list[XmpRegionEntry]
    source_regions: list[FaceRegion]
    inherited: list[FaceRegion]


def update_packets(tags: ImageTags, targets: Sequence[Packet], update: TagUpdate) -> None:
    """Modify the tree and the state of each of `targets`, which are in ascending precedence."""
    plans = [_plan_regions(tags, packet) for packet in targets]
    records = [*update.records, *_find_removed_records(tags, targets, update.records)]
    for plan in plans:
        packet = plan.packet
        if packet is tags.sidecar:
            merge_properties(packet, tags)
            packet.state.has_stem_source = tags.stem_sidecar is not None
        _update_regions(plan, records, tags)
        packet.state.tags = records
        packet.state.deleted_keywords = list(update.deleted_keywords)
        update_keywords(
            packet,
            tags,
            source_packets=_get_source_packets(tags, packet),
            get_names=update.get_keyword_names,
            user_names=[region.name for region in update.user_regions],
        )


def _get_source_packets(tags: ImageTags, packet: Packet) -> list[Packet]:
    return tags.packets[tags.packets.index(packet) + 1 :]


def _plan_regions(tags: ImageTags, packet: Packet) -> _RegionPlan:
    source_regions = tags.resolve_user_regions(_get_source_packets(tags, packet))
    authored = tags.get_authored_entries(packet)
    if packet.state.copied_regions is None and packet.state.tags:
        # facecli 2.0.0 did not record its copies. They are the entries that equal their source.
        copies = [
            region
            for region in source_regions
            if any(_is_identical(entry.region, region) for entry in authored)
        ]
        if copies:
            packet.state.copied_regions = copies
            authored = tags.get_authored_entries(packet)
    return _RegionPlan(
        packet=packet,
        generated=[entry for entry in packet.entries if tags.is_generated(entry, packet)],
        authored=authored,
        source_regions=source_regions,
        inherited=tags.filter_inherited_regions(packet, source_regions),
    )


def _find_removed_records(
    tags: ImageTags, targets: Sequence[Packet], records: Sequence[TagRecord]
) -> list[TagRecord]:
    """Return records for the obsolete tags that remain in packets that are not written."""
    current_regions = [record.region for record in records]
    return [
        TagRecord(entry.region, entry.owner or TagOwner(), tags.metadata.stored_size, "removed")
        for packet in tags.packets
        if packet not in targets
        for entry in packet.entries
        if tags.is_generated(entry, packet) and not entry.region.is_in(current_regions)
    ]


def _update_regions(plan: _RegionPlan, records: Sequence[TagRecord], tags: ImageTags) -> None:
    packet, metadata = plan.packet, tags.metadata
    root, state = packet.root, packet.state
    written = [record for record in records if record.status == "written"]
    hides_tags = any(
        record.status != "written" and source.has_region(record.region)
        for record in records
        for source in _get_source_packets(tags, packet)
    )
    had_list, is_seeded = regions.has_mwg_list(root), state.property_digests is not None
    if not (
        written or plan.generated or hides_tags or is_seeded or state.copied_regions is not None
    ):
        if had_list and state.tags:
            regions.add_placeholder(root, metadata)
        return
    inherits = state.copied_regions is not None or is_seeded or not had_list
    old_copies = state.copied_regions or []
    old_regions = [record.region for record in state.tags] + old_copies
    desired: dict[FaceRegion, TagOwner | None] = {}
    if not had_list:  # the new MWG list overrides the Microsoft list, so it repeats its entries
        desired |= {entry.region: None for entry in plan.authored if not entry.is_stale}
    desired |= dict.fromkeys(plan.inherited if inherits else ())
    desired |= {record.region: record.owner for record in written}
    managed = plan.generated + [
        entry
        for entry in packet.entries
        if entry not in plan.generated and any(map(entry.matches_region, old_copies))
    ]
    # An entry whose record is unchanged stays, including any adjustment by the user.
    unchanged = [r for r in desired if any(_is_identical(r, old) for old in old_regions)]
    items = {}
    for entry in managed:
        available = (region for region in unchanged if entry.is_microsoft or region not in items)
        if (region := next(filter(entry.matches_region, available), None)) is None:
            regions.remove_entry(entry)
        elif not entry.is_microsoft:
            items[region] = entry.item
    for region, owner in desired.items():
        item = items[region] if region in items else regions.add_region(root, region, metadata)
        # An unattributed tag of facecli 2.0.0 is marked only when a gallery adopts it.
        if owner and (owner.gallery_id or region not in items):
            regions.set_marker(root, item, owner, metadata)
    if had_list or hides_tags or state.tags:
        regions.add_placeholder(root, metadata)
    if inherits:
        deleted_copies = [
            region
            for region in plan.source_regions
            if region.is_in(old_copies) and region not in plan.inherited
        ]
        state.copied_regions = plan.inherited + deleted_copies


def _is_identical(first: FaceRegion, second: FaceRegion) -> bool:
    return replace(first, box=second.box) == second and all(
        abs(a - b) <= POSITION_TOLERANCE for a, b in zip(first.box, second.box)
    )


class _Equivalent(NamedTuple):
    """An XMP property with its IPTC application record dataset and its EXIF tags."""

    name: str
    array_type: str | None
    iptc_dataset: int | None
    exif_tags: tuple[int, ...] = ()


# Dates and GPS positions are omitted: programs read them from EXIF even if there is a sidecar, and
# a date in a sidecar makes immich discard the image's time zone.
_EQUIVALENTS = (
    _Equivalent("dc:title", "rdf:Alt", 5, (ExifTag.XPTitle,)),
    _Equivalent("dc:description", "rdf:Alt", 120, (ExifTag.ImageDescription, ExifTag.XPComment)),
    _Equivalent("dc:rights", "rdf:Alt", 116, (ExifTag.Copyright,)),
    _Equivalent("dc:creator", "rdf:Seq", 80, (ExifTag.Artist, ExifTag.XPAuthor)),
    _Equivalent("xmp:Rating", None, None, (ExifTag.Rating,)),
    _Equivalent("photoshop:Instructions", None, 40),
    _Equivalent("photoshop:AuthorsPosition", None, 85),
    _Equivalent("photoshop:City", None, 90),
    _Equivalent("Iptc4xmpCore:Location", None, 92),
    _Equivalent("photoshop:State", None, 95),
    _Equivalent("Iptc4xmpCore:CountryCode", None, 100),
    _Equivalent("photoshop:Country", None, 101),
    _Equivalent("photoshop:Headline", None, 105),
    _Equivalent("photoshop:Credit", None, 110),
    _Equivalent("photoshop:Source", None, 115),
    _Equivalent("photoshop:CaptionWriter", None, 122),
)
# Regions and keywords are merged item by item in their own modules.
_LIST_NAMES = (MWG_LIST[0], MICROSOFT_LIST[0], *(keywords.name for keywords in KEYWORD_LISTS))
_LIST_TAGS = frozenset(map(rdf.expand_name, _LIST_NAMES))
# Embedded properties that are wrong in a sidecar: a pointer into the file, an orientation that
# would override EXIF, and edits that the pixels already contain.
_EMBEDDED_ONLY_PREFIXES = tuple(
    map(rdf.expand_name, ("xmpNote:", "tiff:Orientation", "darktable:"))
)
_COLOR_LABELS_TAG = rdf.expand_name("darktable:colorlabels")


def merge_properties(sidecar: Packet, tags: ImageTags) -> None:
    """Apply changes in the image and in PHOTO.xmp to a sidecar that facecli created.

    A property that changed both in its source and in the sidecar takes the value of the file with
    the later modification time. A sidecar that another program created is not modified.
    """
    properties = _get_properties(sidecar.root)
    sources = {
        tag: (element, source_path)
        for tag, element, source_path in _iterate_source_properties(tags)
    }
    digests = {_hash_text(tag): _hash_value(element) for tag, (element, _) in sources.items()}
    base_digests = sidecar.state.property_digests
    if base_digests is None:
        base_digests = _infer_base_digests(sidecar, properties, tags)
        if base_digests is None:
            return
    for tag in dict.fromkeys([*sources, *properties]):
        key = _hash_text(tag)
        if digests.get(key) == base_digests.get(key):
            continue
        element, source_path = sources.get(tag, (None, None))
        sidecar_digest = _hash_value(properties[tag]) if tag in properties else None
        is_edited = sidecar_digest != base_digests.get(key)
        if sidecar_digest == digests.get(key) or (
            is_edited and not _is_newer(source_path, sidecar.path)
        ):
            continue
        rdf.remove_field(sidecar.root, tag)
        if element is not None:
            rdf.ensure_field_parent(sidecar.root).append(copy.deepcopy(element))
    sidecar.state.property_digests = digests


def _infer_base_digests(
    sidecar: Packet, properties: dict[str, Node], tags: ImageTags
) -> dict[str, str] | None:
    """Return the merge base of a sidecar that has none, or None if facecli did not create it."""
    if not properties:  # a new sidecar, or one that facecli 2.0.0 created from nothing
        is_generated = sidecar.state.tags or sidecar is not tags.sidecar or not sidecar.entries
        return {} if is_generated else None
    # facecli 2.0.0 began a sidecar as a copy of PHOTO.xmp, even that of a RAW file.
    declared_suffix = get_declared_suffix(sidecar.root)
    is_foreign_copy = declared_suffix and not is_same_format(declared_suffix, tags.path.suffix)
    origin = tags.foreign_sidecar if is_foreign_copy else tags.stem_sidecar
    if not (origin and sidecar.state.tags):
        return None
    origin_properties = _get_properties(origin.root)
    if not properties.keys() <= origin_properties.keys():
        return None
    return {_hash_text(tag): _hash_value(element) for tag, element in origin_properties.items()}


def _is_newer(source_path: Path | None, sidecar_path: Path | None) -> bool:
    if not (source_path and sidecar_path and sidecar_path.exists()):
        return False
    return source_path.stat().st_mtime_ns > sidecar_path.stat().st_mtime_ns


def _iterate_source_properties(tags: ImageTags) -> Iterator[tuple[str, Node, Path | None]]:
    """Yield the expanded name, element and file of each property, in ascending precedence."""
    for tag, element in _convert_exif_and_iptc(tags.metadata).items():
        yield tag, element, tags.path
    if tags.embedded:
        for tag, element in _get_properties(tags.embedded.root).items():
            if tag == _COLOR_LABELS_TAG or not tag.startswith(_EMBEDDED_ONLY_PREFIXES):
                yield tag, element, tags.path
    if tags.stem_sidecar:
        for tag, element in _get_properties(tags.stem_sidecar.root).items():
            yield tag, element, tags.stem_sidecar.path


def _get_properties(root: Node) -> dict[str, Node]:
    return {
        tag: element
        for tag, element in rdf.iterate_fields(root)
        if tag not in _LIST_TAGS and not tag.startswith(rdf.expand_name("facecli:"))
    }


def _convert_exif_and_iptc(metadata: ImageMetadata) -> dict[str, Node]:
    root = rdf.parse_packet()
    for name, array_type, iptc_dataset, exif_tags in _EQUIVALENTS:
        exif_values = [metadata.exif_texts[tag] for tag in exif_tags if tag in metadata.exif_texts]
        values = metadata.iptc_texts.get(iptc_dataset or -1) or exif_values[:1]
        if values and array_type is None:
            rdf.add_field(root, name, values[0])
        elif values and array_type:
            array = rdf.ensure_array(root, name, array_type)
            for value in values[:1] if array_type == "rdf:Alt" else values:
                item = rdf.add_field(array, "rdf:li", value)
                if array_type == "rdf:Alt":
                    item.set(rdf.expand_name("xml:lang"), "x-default")
    return _get_properties(root)


def _hash_value(element: Node) -> str:
    return _hash_text(repr(_normalize_value(element)))


def _normalize_value(element: Node) -> object:
    """Return a value that is equal for all RDF/XML serializations of `element`."""
    if (array := next(element.iterchildren(*rdf.ARRAY_TAGS), None)) is not None:
        items = array.iterchildren(rdf.expand_name("rdf:li"))
        return [(item.get(rdf.expand_name("xml:lang")), _normalize_value(item)) for item in items]
    fields = sorted(
        (tag, repr(_normalize_value(field))) for tag, field in rdf.iterate_fields(element)
    )
    return fields or element.get(rdf.expand_name("rdf:resource")) or rdf.get_item_text(element)


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
