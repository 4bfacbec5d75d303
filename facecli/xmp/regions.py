"""The Metadata Working Group (MWG) and Microsoft region lists of one XMP packet."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from facecli.media.metadata import ImageMetadata
from facecli.media.orientation import NormalizedBox, Orientation
from facecli.names import is_blank
from facecli.xmp import rdf
from facecli.xmp.rdf import Node

MWG_LIST = ("mwg-rs:Regions", "mwg-rs:RegionList")
MICROSOFT_LIST = ("MP:RegionInfo", "MPRI:Regions")
MIN_SAME_FACE_OVERLAP = 0.5  # overlap coefficient; the usual threshold in detection benchmarks
# Relative. Resizing only rounds the sides; a crop from 4:3 to 3:2 or 16:9 differs by over 0.1.
ASPECT_RATIO_TOLERANCE = 0.03
FULL_FRAME = NormalizedBox(0, 0, 1, 1)

# ExifTool copies only the properties that it knows, so the marker is in the standard Description.
_MARKER = re.compile(r"Named by facecli: gallery=(\S*) person=(\S*) name=(\w+) center=(\S+),(\S+)")
_MICROSOFT_ORIENTATIONS = {
    Orientation.from_exif(6): Orientation.from_exif(8),
    Orientation.from_exif(8): Orientation.from_exif(6),
}

type Size = tuple[float, float]


@dataclass(frozen=True)
class FaceRegion:
    """A named region. `area` is normalized to the image in its display orientation."""

    name: str
    box: NormalizedBox
    region_type: str = "Face"

    def overlaps_region(self, other: FaceRegion) -> bool:
        return self.box.compute_overlap_coefficient(other.box) > MIN_SAME_FACE_OVERLAP

    def is_in(self, others: Iterable[FaceRegion]) -> bool:
        return any(self.name == other.name and self.overlaps_region(other) for other in others)


@dataclass(frozen=True)
class TagOwner:
    """The gallery and person for which facecli wrote a tag; None where they were not recorded."""

    gallery_id: str | None = None
    person_id: str | None = None


@dataclass(frozen=True, eq=False)
class XmpRegionEntry:
    """A named item of a region list.

    Attributes:
        is_stale: The list applies to another aspect ratio, so the image was cropped or rotated.
        owner: From facecli's marker. None if the item has none, or was renamed or moved since.
    """

    region: FaceRegion
    item: Node = field(repr=False)
    is_stale: bool
    is_microsoft: bool = False
    owner: TagOwner | None = None

    def matches_region(self, region: FaceRegion) -> bool:
        """Compare by name and position, or by name alone if the position is stale."""
        return self.region.name == region.name and (
            self.is_stale or self.region.overlaps_region(region)
        )


def parse_entries(root: Node, metadata: ImageMetadata) -> list[XmpRegionEntry]:
    """Return the named MWG entries of a packet, followed by its named Microsoft entries."""
    orientation, is_stale = _get_list_orientation(root, metadata)
    entries = []
    for item in rdf.get_items(root, *MWG_LIST):
        name, area = rdf.get_text(item, "mwg-rs:Name"), _parse_mwg_area(item, root, metadata)
        region_type = rdf.get_text(item, "mwg-rs:Type") or "Face"
        region_type = "Face" if region_type.lower() == "face" else region_type
        if area and (region := _create_region(name, orientation.to_display(area), region_type)):
            owner = _parse_marker(item, name, area)
            entries.append(XmpRegionEntry(region, item, is_stale, owner=owner))
    if not any(entry.region.region_type == "Face" for entry in entries):
        # Microsoft's programs rotate these by 180 degrees at EXIF orientations 6 and 8. A program
        # that writes both lists uses the MWG coordinate system for both.
        orientation = _MICROSOFT_ORIENTATIONS.get(orientation, orientation)
    for item in rdf.get_items(root, *MICROSOFT_LIST):
        name = rdf.get_text(item, "MPReg:PersonDisplayName")
        area = parse_rectangle(rdf.get_text(item, "MPReg:Rectangle").split(","))
        if area and (region := _create_region(name, orientation.to_display(area), "Face")):
            entries.append(XmpRegionEntry(region, item, is_stale, is_microsoft=True))
    return entries


def is_contradicted(entry: XmpRegionEntry, mwg_region: FaceRegion, metadata: ImageMetadata) -> bool:
    """Return whether a Microsoft `entry` covers `mwg_region` in either coordinate system."""
    left, top, width, height = entry.region.box
    rotated = FaceRegion("", NormalizedBox(1 - left - width, 1 - top - height, width, height))
    is_ambiguous = metadata.orientation in _MICROSOFT_ORIENTATIONS
    return entry.region.overlaps_region(mwg_region) or (
        is_ambiguous and rotated.overlaps_region(mwg_region)
    )


def has_mwg_list(root: Node) -> bool:
    return rdf.find_array(root, *MWG_LIST) is not None


def remove_entry(entry: XmpRegionEntry) -> None:
    """Remove an item. An emptied MWG list stays, for `add_placeholder`."""
    if entry.is_microsoft:
        rdf.remove_item(entry.item)
    else:
        entry.item.getparent().remove(entry.item)


def add_region(root: Node, region: FaceRegion, metadata: ImageMetadata) -> Node:
    """Add `region` to the MWG list, in that list's coordinate system, and return its item."""
    array = _prepare_list(root, metadata)
    items = rdf.get_items(root, *MWG_LIST)
    unnamed_items = [item for item in items if not rdf.get_text(item, "mwg-rs:Name")]
    area = _format_mwg_area(_get_list_orientation(root, metadata)[0].to_stored(region.box))
    fields = {"mwg-rs:Name": region.name, "mwg-rs:Type": region.region_type, "mwg-rs:Area": area}
    item = rdf.add_field(array, "rdf:li", fields)
    if unnamed_items:
        unnamed_items[0].addprevious(item)  # digiKam stops reading at the first unnamed item
    return item


def add_placeholder(root: Node, metadata: ImageMetadata) -> None:
    """If the MWG list is empty or absent, give it one unnamed, untyped, full-frame item.

    PhotoPrism removes imported names only if a list exists, and immich only if the list has an
    item. Neither creates a face for this item.
    """
    if not rdf.get_items(root, *MWG_LIST):
        fields = {"mwg-rs:Area": _format_mwg_area(FULL_FRAME)}
        rdf.add_field(_prepare_list(root, metadata), "rdf:li", fields)


def set_marker(root: Node, item: Node, owner: TagOwner, metadata: ImageMetadata) -> None:
    """Mark an MWG item as written by facecli, unless the user has given it a description."""
    description, area = (
        rdf.get_text(item, "mwg-rs:Description"),
        _parse_mwg_area(item, root, metadata),
    )
    name = rdf.get_text(item, "mwg-rs:Name")
    if not area or (description and not _MARKER.fullmatch(description)):
        return
    if _parse_marker(item, name, area) != owner:
        marker = (
            f"Named by facecli: gallery={owner.gallery_id or ''} person={owner.person_id or ''} "
            f"name={_hash_name(name)} "
            f"center={area.left + area.width / 2:.4f},{area.top + area.height / 2:.4f}"
        )
        rdf.set_field(item, "mwg-rs:Description", marker)


def get_applied_size(root: Node) -> Size | None:
    """Return the MWG list's AppliedToDimensions, in pixels."""
    size = rdf.find_field(root, MWG_LIST[0], "mwg-rs:AppliedToDimensions")
    area = parse_rectangle(["0", "0", rdf.get_text(size, "stDim:w"), rdf.get_text(size, "stDim:h")])
    return (area.width, area.height) if area else None


def parse_rectangle(numbers: list[str]) -> NormalizedBox | None:
    """Return None unless `numbers` are four finite numbers, of which the last two are positive."""
    with suppress(ValueError, TypeError):
        area = NormalizedBox(*map(float, numbers))
        if all(map(math.isfinite, area)) and min(area.width, area.height) > 0:
            return area
    return None


def _get_list_orientation(root: Node, metadata: ImageMetadata) -> tuple[Orientation, bool]:
    """Return the transform from the list's coordinates to display, and whether the list is stale.

    MWG specifies stored coordinates. A list whose size fits only the displayed image was written
    in display coordinates.
    """
    size = get_applied_size(root)
    if size is None or _has_same_aspect_ratio(size, metadata.stored_size):
        return metadata.orientation, False
    if _has_same_aspect_ratio(size, metadata.display_size):
        return Orientation(), False
    return metadata.orientation, True


def _has_same_aspect_ratio(first: Size, second: Size) -> bool:
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=ASPECT_RATIO_TOLERANCE)


def _prepare_list(root: Node, metadata: ImageMetadata) -> Node:
    """Return the MWG array without placeholders. An empty list gets the image's current size."""
    for item in list(_find_placeholders(root, metadata)):
        item.getparent().remove(item)
    if (region_info := rdf.find_field(root, MWG_LIST[0])) is None:
        region_info = rdf.add_field(root, MWG_LIST[0], {})
    is_empty = not (rdf.get_items(root, *MWG_LIST) or rdf.get_items(root, *MICROSOFT_LIST))
    if is_empty or get_applied_size(root) is None:  # immich ignores a list without a size
        width, height = map(str, metadata.stored_size)
        size = {"stDim:w": width, "stDim:h": height, "stDim:unit": "pixel"}
        rdf.set_field(region_info, "mwg-rs:AppliedToDimensions", size)
    return rdf.ensure_array(region_info, MWG_LIST[1])


def _find_placeholders(root: Node, metadata: ImageMetadata) -> Iterator[Node]:
    for item in rdf.get_items(root, *MWG_LIST):
        has_label = rdf.get_text(item, "mwg-rs:Name") or rdf.get_text(item, "mwg-rs:Type")
        if not has_label and _parse_mwg_area(item, root, metadata) == FULL_FRAME:
            yield item


def _parse_mwg_area(item: Node, root: Node, metadata: ImageMetadata) -> NormalizedBox | None:
    """Return the normalized area in the list's coordinate system. MWG stores its center."""
    struct = rdf.find_field(item, "mwg-rs:Area")
    if not (values := parse_rectangle([rdf.get_text(struct, f"stArea:{key}") for key in "xywh"])):
        return None
    is_in_pixels = rdf.get_text(struct, "stArea:unit") == "pixel"
    scale = (get_applied_size(root) or metadata.stored_size) if is_in_pixels else (1, 1)
    x, y, width, height = (value / side for value, side in zip(values, scale * 2))
    return NormalizedBox(x - width / 2, y - height / 2, width, height)


def _format_mwg_area(box: NormalizedBox) -> dict[str, str]:
    values = (box.left + box.width / 2, box.top + box.height / 2, box.width, box.height)
    fields = {f"stArea:{key}": f"{value:.6f}" for key, value in zip("xywh", values)}
    return fields | {"stArea:unit": "normalized"}


def _create_region(name: str, box: NormalizedBox, region_type: str) -> FaceRegion | None:
    box = box.clip_to_image()
    # A full-frame region states only that the person is somewhere in the image.
    if is_blank(name) or min(box.width, box.height) <= 0 or box == FULL_FRAME:
        return None
    return FaceRegion(name, box, region_type)


def _parse_marker(item: Node, name: str, box: NormalizedBox) -> TagOwner | None:
    """A marker is valid only for the name and the position that it was written for."""
    match = _MARKER.fullmatch(rdf.get_text(item, "mwg-rs:Description"))
    if match and match[3] == _hash_name(name):
        with suppress(ValueError):
            x, y = float(match[4]) - box.left, float(match[5]) - box.top
            if 0 <= x <= box.width and 0 <= y <= box.height:
                return TagOwner(match[1] or None, match[2] or None)
    return None


def _hash_name(name: str) -> str:
    return f"{zlib.crc32(name.encode()):08x}"
