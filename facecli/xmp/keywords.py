"""People's names as keywords, in each of the lists that photo managers read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL.ExifTags import Base as ExifTag

from facecli.xmp import rdf
from facecli.xmp.image_tags import ImageTags, Packet
from facecli.xmp.state import DeletedKeyword, TagRecord

PEOPLE_BRANCH = "People"  # digiKam's parent keyword for people
_IPTC_KEYWORDS_DATASET = 25


@dataclass(frozen=True)
class KeywordList:
    name: str
    separator: str = ""  # between the levels of a hierarchy
    array_type: str = "rdf:Bag"

    def format_keyword(self, levels: Sequence[str]) -> str:
        if not self.separator:
            return levels[-1]
        # digiKam replaces a separator within a name by a backslash.
        return self.separator.join(level.replace(self.separator, "\\") for level in levels)

    def format_person(self, name: str) -> str:
        return self.format_keyword([PEOPLE_BRANCH, name])

    def split_levels(self, keyword: str) -> list[str]:
        return keyword.split(self.separator) if self.separator else [keyword]


# In descending precedence. immich reads only the first hierarchy that an image has.
_SUBJECT_LISTS = (
    KeywordList("digiKam:TagsList", "/", "rdf:Seq"),
    KeywordList("lr:hierarchicalSubject", "|"),
    KeywordList("dc:subject"),
)
KEYWORD_LISTS = (*_SUBJECT_LISTS, KeywordList("Iptc4xmpExt:PersonInImage"))


def collect_deleted_keywords(tags: ImageTags, records: Sequence[TagRecord]) -> list[DeletedKeyword]:
    """Return the recorded deletions, and facecli's keywords that are now missing from a sidecar."""
    deletions = []
    for packet in tags.packets:
        deletions += packet.state.deleted_keywords
        for keyword_list in KEYWORD_LISTS if packet.path else ():
            generated = packet.state.keywords.get(keyword_list.name, ())
            missing = set(generated) - set(rdf.get_texts(packet.root, keyword_list.name))
            deletions += [
                DeletedKeyword(keyword_list.name, record.region.name, record.owner)
                for record in records
                if keyword_list.format_person(record.region.name) in missing
            ]
    return list(dict.fromkeys(deletions))


def update_keywords(
    packet: Packet,
    tags: ImageTags,
    *,
    source_packets: Sequence[Packet],
    get_names: Callable[[KeywordList], list[str]],
    user_names: Sequence[str],
) -> None:
    """Update facecli's keywords and the inherited keywords in every list of `packet`.

    Args:
        source_packets: The packets that `packet` hides, in descending precedence.
        get_names: Returns the people who should have a generated keyword in a list.
        user_names: The people with a region of the user's. Their keywords are never removed.
    """
    state, root = packet.state, packet.root
    inherited_by_list = {
        keyword_list: _find_inherited_keywords(keyword_list, packet, source_packets, tags)
        for keyword_list in KEYWORD_LISTS
    }
    for keyword_list, inherited in inherited_by_list.items():
        list_name = keyword_list.name
        current = rdf.get_texts(root, list_name)
        desired = list(dict.fromkeys(map(keyword_list.format_person, get_names(keyword_list))))
        generated = [keyword for keyword in state.keywords.get(list_name, ()) if keyword in current]
        copied = state.copied_keywords.get(list_name)
        is_seeded = state.property_digests is not None
        if copied is None and (is_seeded or (desired and not current)):
            copied = inherited if current else []
        if copied is None:
            copied = inherited = []
        else:
            state.copied_keywords[list_name] = inherited
        retained = {*desired, *map(keyword_list.format_person, user_names)}
        obsolete = {keyword for keyword in generated if keyword not in retained} - set(inherited)
        obsolete |= set(copied) - set(inherited) - set(desired)
        generated += [keyword for keyword in desired if keyword in set(copied) - set(inherited)]
        new_copies = [keyword for keyword in inherited if keyword not in (*copied, *current)]
        new_keywords = [keyword for keyword in desired if keyword not in (*current, *inherited)]
        for keyword in (*new_copies, *new_keywords):
            array = rdf.ensure_array(root, list_name, keyword_list.array_type)
            rdf.add_field(array, "rdf:li", keyword)
        if obsolete.intersection(current):
            rdf.ensure_array(root, list_name, keyword_list.array_type)
            for item in rdf.get_items(root, list_name):
                if rdf.get_item_text(item) in obsolete:
                    rdf.remove_item(item)
        generated = list(dict.fromkeys(generated + new_keywords))
        state.keywords[list_name] = [keyword for keyword in generated if keyword in retained]
    state.keywords = {name: keywords for name, keywords in state.keywords.items() if keywords}


def _find_inherited_keywords(
    target: KeywordList, packet: Packet, source_packets: Sequence[Packet], tags: ImageTags
) -> list[str]:
    """Return the user's keywords that the `target` list of `packet` hides from other programs."""
    is_subject_list = target in _SUBJECT_LISTS
    copied = packet.state.copied_keywords.get(target.name, ())
    for source_list in (target, *_SUBJECT_LISTS) if is_subject_list else (target,):
        is_user_list = source_list != target and not (
            source_list.name in packet.state.copied_keywords
            or packet.state.property_digests is not None
        )
        for source in [packet, *source_packets] if is_user_list else source_packets:
            generated = set(source.state.keywords.get(source_list.name, ()))
            # Keywords that were embedded along with facecli's regions have no record.
            embedded_names = {
                source_list.format_person(entry.region.name)
                for entry in source.entries
                if source.path is None and tags.is_generated(entry, source)
            }
            keywords = [
                keyword
                for text in rdf.get_texts(source.root, source_list.name)
                for keyword in [target.format_keyword(source_list.split_levels(text))]
                if text not in generated and (text not in embedded_names or keyword in copied)
            ]
            if keywords:
                return list(dict.fromkeys(keywords))
    if not is_subject_list:
        return []
    windows_keywords = tags.metadata.exif_texts.get(ExifTag.XPKeywords, "").split(";")
    texts = tags.metadata.iptc_texts.get(_IPTC_KEYWORDS_DATASET) or windows_keywords
    keywords = [target.format_keyword([text.strip()]) for text in texts if text.strip()]
    return list(dict.fromkeys(keywords))
