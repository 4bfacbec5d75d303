"""Stable identifiers of a gallery and its people, for outputs that record who wrote them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from facecli.arrays import IntArray
from facecli.names import compute_name_key, is_blank


@dataclass(frozen=True, eq=False)
class GalleryIdentity:
    """An immutable view of a gallery's identifiers. Lookup tables are built on first use.

    A person id is the person's row id with the nonce of the run that added them. SQLite never
    reuses a row id, and the nonce separates people added to two copies of one gallery file.

    Attributes:
        gallery_id: None for an in-memory or missing gallery. A copy of the file has the same id.
        name_blocks: Pairs of row ids, of shape (n_people,), and the names in the same order.
        former_names: The row id of the person who last gave up each name key.
        merged_people: The row id of the surviving person for each row id that was merged away.
        id_ranges: Pairs of the first row id of a run and its nonce, in ascending order.
    """

    gallery_id: str | None = None
    name_blocks: Sequence[tuple[IntArray, Sequence[str]]] = field(default=(), repr=False)
    former_names: Mapping[str, int] = field(default_factory=dict, repr=False)
    merged_people: Mapping[int, int] = field(default_factory=dict, repr=False)
    id_ranges: Sequence[tuple[int, str]] = field(default=(), repr=False)

    def get_person_id(self, name: str) -> str | None:
        """Return the id of the person who has `name`, else of who had it before, else None."""
        row_id = self._row_ids_by_name.get(name)
        if row_id is None and not is_blank(name):
            key = compute_name_key(name)
            row_id = self._row_ids_by_key.get(key, self.former_names.get(key))
        return None if row_id is None else self._format_person_id(row_id)

    def get_current_name(self, person_id: str) -> str | None:
        """Return the name after any rename or merge, or None for a removed or unknown id."""
        prefix = person_id.partition("-")[0]
        if not prefix.isdecimal() or self._format_person_id(row_id := int(prefix)) != person_id:
            return None
        return self._names_by_row_id.get(self.merged_people.get(row_id, row_id))

    def _format_person_id(self, row_id: int) -> str:
        index = bisect_right(self.id_ranges, row_id, key=lambda id_range: id_range[0])
        return f"{row_id}-{self.id_ranges[index - 1][1]}" if index else str(row_id)

    @cached_property
    def _names_by_row_id(self) -> dict[int, str]:
        return {
            row_id: name
            for row_ids, names in self.name_blocks
            for row_id, name in zip(row_ids.tolist(), names)
        }

    @cached_property
    def _row_ids_by_name(self) -> dict[str, int]:
        return {name: row_id for row_id, name in self._names_by_row_id.items()}

    @cached_property
    def _row_ids_by_key(self) -> dict[str, int]:
        return {compute_name_key(name): row_id for row_id, name in self._names_by_row_id.items()}
