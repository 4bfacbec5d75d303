"""The one rule, shared by all outputs, for which items a run may add, change or remove.

An item is a tag, a link or a copy that names one person in one file. Each output stores an
`Attribution` with every item that it writes, and keeps it after the user deletes or edits the item.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from facecli.gallery.identity import GalleryIdentity
from facecli.names import compute_name_key


class Attribution(NamedTuple):
    """Whom an item names, and which gallery wrote it.

    Both ids are None for an unattributed item: one that 2.0.0 or an in-memory gallery wrote.
    """

    name: str
    gallery_id: str | None = None
    person_id: str | None = None


@dataclass(frozen=True)
class Ownership:
    """The permissions of a run, given the gallery that decided the current file.

    Attributes:
        identity: Its `gallery_id` is None for an in-memory or missing gallery, which only adds.
        selected_keys: The name key of each person in `only`, or None for all people.
    """

    identity: GalleryIdentity
    selected_keys: frozenset[str] | None = None

    def is_selected(self, name: str | None) -> bool:
        """Return whether `only` includes `name`. An unnamed face is selected only without it."""
        return self.selected_keys is None or bool(
            name and compute_name_key(name) in self.selected_keys
        )

    def create_attribution(self, name: str) -> Attribution:
        """Return the attribution to store with a new item that names `name`."""
        gallery_id = self.identity.gallery_id
        person_id = self.identity.get_person_id(name) if gallery_id else None
        if person_id is None:
            return Attribution(name)
        return Attribution(name, gallery_id, person_id)

    def resolve_attribution(self, stored: Attribution) -> Attribution:
        """Return `stored` as this gallery sees it now.

        This gallery's item gets its person's current name. An unattributed item is adopted if this
        gallery knows its name. Any other item is returned unchanged.
        """
        if stored.gallery_id is None:
            stored = self.create_attribution(stored.name)
        if stored.person_id is None or stored.gallery_id != self.identity.gallery_id:
            return stored
        return stored._replace(name=self.identity.get_current_name(stored.person_id) or stored.name)

    def is_same_person(self, stored: Attribution, name: str) -> bool:
        """Return whether an item names the person whom this gallery now calls `name`.

        Another gallery's item is compared by name, so a deletion also holds for a rebuilt gallery.
        """
        resolved = self.resolve_attribution(stored)
        if resolved.gallery_id != self.identity.gallery_id:
            resolved = self.resolve_attribution(Attribution(resolved.name))
        return compute_name_key(resolved.name) == compute_name_key(name)

    def may_add(self, name: str, recorded: Iterable[Attribution]) -> bool:
        """Return whether a new item may be written for `name`.

        Args:
            name: The name of a `match` row.
            recorded: The items of the same face or file that stay on record: those that are
                present, and those that the user deleted or changed.
        """
        return self.is_selected(name) and not any(
            self.is_same_person(stored, name) for stored in recorded
        )

    def may_modify(self, stored: Attribution, *, is_user_modified: bool) -> bool:
        """Return whether an item may be renamed, moved, replaced or removed.

        Args:
            stored: The item's attribution, as it was read.
            is_user_modified: Whether the user deleted or changed the item. Its record must then be
                kept, even in a run that does not name the person, so that the item never returns.
        """
        if is_user_modified or self.identity.gallery_id is None:
            return False
        resolved = self.resolve_attribution(stored)
        return resolved.gallery_id == self.identity.gallery_id and self.is_selected(resolved.name)
