"""Directories that other programs manage: photo libraries, preview caches and recycle bins."""

import os
import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from facecli.errors import OutputError

# The packages of Apple Photos, iPhoto and Aperture, and Capture One's catalog.
_LIBRARY_SUFFIXES = (
    *(".photoslibrary", ".photolibrary", ".migratedphotolibrary"),
    *(".aplibrary", ".migratedaplibrary", ".cocatalog"),
)
_ORIGINALS_NAMES = ("originals", "masters")

# Each matches the end of a lowercase POSIX path. A bare "thumbnails" or "cache" may be the user's.
_CACHE_PATTERNS = (
    r"__macosx|\$recycle\.bin|system volume information|ipod photo cache",
    r"@eadir|#recycle|#snapshot",  # Synology
    r"@__thumb|@recycle|@recently-snapshot",  # QNAP
    r"[^/]*\.(lrdata|lrcat-data)",  # Lightroom
    r"captureone/cache",
    r"mipmaps-[0-9a-f]+\.d",  # darktable
    r"cache/thumbnails",  # PhotoPrism
    r"appdata_[0-9a-z]+/preview",  # Nextcloud
    r"m4root/thmbnl",  # Sony cameras
)
_CACHE_PATH = re.compile(f"/({'|'.join(_CACHE_PATTERNS)})$")
_IMMICH_CACHE_NAMES = ("thumbs", "encoded-video")


def is_cache_directory(path: Path, entry_names: Collection[str]) -> bool:
    """Return whether a marker file among `entry_names` identifies `path` as a cache."""
    is_immich_cache = path.name in _IMMICH_CACHE_NAMES and ".immich" in entry_names
    return is_immich_cache or "CACHEDIR.TAG" in entry_names


def is_cache_path(path: Path) -> bool:
    """Return whether the absolute `path` alone identifies a cache, without listing it."""
    return bool(_CACHE_PATH.search(path.as_posix().lower()))


def is_library_internal(real_path: Path) -> bool:
    """Return whether a resolved path is inside a photo library but outside its originals."""
    parts = [part.lower() for part in real_path.parts]
    return any(
        parent.endswith(_LIBRARY_SUFFIXES) and child not in _ORIGINALS_NAMES
        for parent, child in pairwise(parts)
    )


def is_in_photo_library(path: str | os.PathLike[str]) -> bool:
    """Return whether `path`, with its links resolved, is a photo library or is inside one."""
    parts = Path(os.path.realpath(path)).parts
    return any(part.lower().endswith(_LIBRARY_SUFFIXES) for part in parts)


def check_output_path(path: str | os.PathLike[str]) -> None:
    """Raise `OutputError` if `path` is in a photo library, which only its program may change."""
    if is_in_photo_library(path):
        raise OutputError(
            f"Cannot write {os.fspath(path)}, which is inside another program's photo library: "
            "choose a path outside it."
        )
