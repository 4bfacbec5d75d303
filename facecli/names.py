"""Normalization of person names, and the key by which two spellings are one name."""

import unicodedata

from facecli.errors import FacecliError


def is_blank(name: str) -> bool:
    """Return whether `name` has only whitespace and underscores."""
    return not name.replace("_", " ").strip()


def normalize_name(raw_name: str) -> str:
    """Return the name as it is stored and displayed: in Unicode NFC, without outer whitespace.

    Undecodable bytes from a file name become backslash escapes.

    Raises:
        FacecliError: If `raw_name` is blank or is not a string.
    """
    if not isinstance(raw_name, str):
        raise FacecliError(f"A name must be a string, got {raw_name!r}.")
    text = raw_name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    name = unicodedata.normalize("NFC", text).strip()
    if is_blank(name):
        raise FacecliError(f"A name must not be blank, got {raw_name!r}.")
    return name


def compute_name_key(name: str) -> str:
    """Return the key that identifies a person.

    The key ignores case, Unicode normalization form, repeated whitespace, and the difference
    between an underscore and a space. Galleries store it, so it must not change.

    Raises:
        FacecliError: If `name` is blank or is not a string.
    """
    lowercase = unicodedata.normalize("NFD", normalize_name(name)).casefold()
    words = unicodedata.normalize("NFC", lowercase).replace("_", " ").split()
    return " ".join(words)
