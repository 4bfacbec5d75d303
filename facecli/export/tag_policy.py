"""Which face tags one image should have, given its rows, its records and the run's ownership."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from facecli.export.ownership import Attribution, Ownership
from facecli.formatting import sanitize_xml_text
from facecli.media.orientation import NormalizedBox
from facecli.names import compute_name_key
from facecli.types import Box, Row
from facecli.xmp.image_tags import ImageTags
from facecli.xmp.keywords import KeywordList, collect_deleted_keywords
from facecli.xmp.regions import FaceRegion, TagOwner
from facecli.xmp.state import TagRecord, decode_record, hash_name
from facecli.xmp.update import TagUpdate

# The largest displacement of a box edge, relative to the box, that is not a move of the face. It
# exceeds the variation between precisions and between re-encodings of one image.
MAX_BOX_JITTER = 0.1


@dataclass(frozen=True)
class TagDecision:
    """The result of `TagPolicy.decide_tags`. `changes_tags` is whether any region changes."""

    update: TagUpdate
    removal_count: int
    changes_tags: bool


class TagPolicy:
    """Applies `Ownership` to the faces of one image."""

    def __init__(self, tags: ImageTags, rows: Sequence[Row], ownership: Ownership) -> None:
        self._tags, self._ownership = tags, ownership
        self._faces = [FaceRegion("", self._normalize_box(row.box)) for row in rows if row.box]
        self._matches = [
            FaceRegion(row.name, self._normalize_box(row.box))
            for row in rows
            if row.status == "match" and row.name and row.box
        ]

    def restore_deletions(self, journal_tags: list[dict[str, Any]]) -> list[TagRecord]:
        """Return `deleted` records for the journal's tags, whose sidecar no longer lists them.

        A tag is ignored if it was embedded in the image, or if no face is at its position, in which
        case another image has taken the file name.
        """
        tags, deletions = self._tags, []
        names = [sanitize_xml_text(match.name) for match in self._matches]
        names += [entry.region.name for packet in tags.packets for entry in packet.entries]
        names_by_hash = {hash_name(name): name for name in names}
        packets = [packet for packet in (tags.sidecar, tags.embedded) if packet]
        for fields in journal_tags:
            with suppress(ValueError, LookupError, TypeError):  # a damaged line
                record = decode_record(fields, tags.metadata)
                name = names_by_hash.get(record.region.name, record.region.name)
                region = replace(record.region, name=name)
                is_listed = any(packet.has_region(region) for packet in packets)
                has_face = any(_has_same_position(region, face) for face in self._faces)
                if has_face and (record.status == "deleted" or not is_listed):
                    deletions.append(replace(record, region=region, status="deleted"))
        return deletions

    def decide_tags(self) -> TagDecision:
        """Return the records and keywords that the image's sidecars should have."""
        tags, ownership = self._tags, self._ownership
        old_records = tags.collect_records()
        user_regions = tags.resolve_user_regions(tags.packets) + tags.get_stale_user_regions()
        deletions = [
            self._adopt_record(record) for record in old_records if record.status == "deleted"
        ]
        written = [record for record in old_records if record.status == "written"]
        modifiable = [
            record
            for record in written
            if ownership.may_modify(_get_attribution(record), is_user_modified=False)
        ]
        retained = [record for record in written if record not in modifiable]
        records = {record: record for record in retained}
        new_records = []
        for match in self._matches:
            if self._can_tag_face(match, retained, deletions, user_regions):
                _, *owner_ids = ownership.create_attribution(match.name)
                region = replace(match, name=sanitize_xml_text(match.name))
                record = TagRecord(region, TagOwner(*owner_ids), tags.metadata.stored_size)
                candidates = [old for old in modifiable if old not in records]
                if previous := self._find_previous_record(match, candidates):
                    if not self._has_moved(previous, match):
                        record = replace(record, region=replace(previous.region, name=region.name))
                    records[previous] = record
                else:
                    new_records.append(record)
        current = [records[old] for old in written if old in records] + new_records
        deleted_keywords = collect_deleted_keywords(
            tags, list(map(self._adopt_record, old_records))
        )

        def get_keyword_names(keyword_list: KeywordList) -> list[str]:
            excluded = [
                Attribution(keyword.name, keyword.owner.gallery_id, keyword.owner.person_id)
                for keyword in deleted_keywords
                if keyword.list_name == keyword_list.name
            ]
            return [
                record.region.name
                for record in current
                if not any(
                    stored.name == record.region.name
                    or ownership.is_same_person(stored, record.region.name)
                    for stored in excluded
                )
            ]

        return TagDecision(
            TagUpdate(current + deletions, deleted_keywords, user_regions, get_keyword_names),
            removal_count=len(written) - len(records),
            changes_tags=[tag.region for tag in current] != [tag.region for tag in written],
        )

    def _can_tag_face(
        self,
        match: FaceRegion,
        retained: Sequence[TagRecord],
        deletions: Sequence[TagRecord],
        user_regions: Sequence[FaceRegion],
    ) -> bool:
        # A region of the user's determines both who a face is and where a person is.
        key = compute_name_key(sanitize_xml_text(match.name))
        if any(
            match.overlaps_region(region) or key == compute_name_key(region.name)
            for region in user_regions
        ):
            return False
        if any(match.overlaps_region(record.region) for record in retained):
            return False
        # After a crop, a record's position is meaningless, so it applies to every face.
        recorded = [
            _get_attribution(record)
            for record in (*retained, *deletions)
            if match.overlaps_region(record.region) or self._is_displaced(record)
        ]
        is_recorded = any(
            compute_name_key(stored.name) == key for stored in recorded if not stored.person_id
        )
        return not is_recorded and self._ownership.may_add(match.name, recorded)

    def _find_previous_record(
        self, match: FaceRegion, records: Sequence[TagRecord]
    ) -> TagRecord | None:
        """Return the record of the same person that overlaps `match` most, or None."""
        candidates = [
            record
            for record in records
            if self._ownership.is_same_person(_get_attribution(record), match.name)
            and (match.overlaps_region(record.region) or self._is_displaced(record))
        ]
        return max(
            candidates,
            key=lambda old: match.box.compute_overlap_coefficient(old.region.box),
            default=None,
        )

    def _has_moved(self, record: TagRecord, match: FaceRegion) -> bool:
        is_resized = record.image_size != self._tags.metadata.stored_size
        return is_resized or not _has_same_position(record.region, match)

    def _is_displaced(self, record: TagRecord) -> bool:
        is_resized = record.image_size != self._tags.metadata.stored_size
        return is_resized or not any(map(record.region.overlaps_region, self._faces))

    def _adopt_record(self, record: TagRecord) -> TagRecord:
        """Attribute a record to this gallery's person, so that a deletion survives a rename."""
        _, *owner_ids = self._ownership.resolve_attribution(_get_attribution(record))
        return replace(record, owner=TagOwner(*owner_ids))

    def _normalize_box(self, box: Box) -> NormalizedBox:
        sides = self._tags.metadata.display_size * 2
        return NormalizedBox(*(pixels / side for pixels, side in zip(box, sides))).clip_to_image()


def _get_attribution(record: TagRecord) -> Attribution:
    return Attribution(record.region.name, record.owner.gallery_id, record.owner.person_id)


def _has_same_position(first: FaceRegion, second: FaceRegion) -> bool:
    sides = (first.box.width, first.box.height) * 2
    return all(
        abs(a - b) <= MAX_BOX_JITTER * side for a, b, side in zip(first.box, second.box, sides)
    )
