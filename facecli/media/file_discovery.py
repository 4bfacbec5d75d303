"""Expansion of input paths into image and video files, with a count of every skipped file."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path

from facecli.errors import FacecliError
from facecli.formatting import format_count
from facecli.hints import Argument
from facecli.media import foreign_directories, formats, provenance
from facecli.types import Observer
lazy from facecli.media.metadata import read_capture_date

PathLike = str | os.PathLike[str]
type DirectoryEntry = os.DirEntry[str]

# A RAW file and a JPEG with the same stem are different exposures if their dates differ by more.
MAX_PAIR_INTERVAL_SECONDS = 2
SIDECAR_SUFFIXES = frozenset({".xmp", ".aae"})
MAX_LISTED_SUFFIX_COUNT = 8  # in a message about skipped files
MAX_TAKEOUT_STEM_LENGTH = 46  # Google truncates the name of a JSON file to this, before ".json"
# A gallery or an index, by the application ID at offset 68 of its SQLite header.
_DATABASE_HEADER_PATTERN = re.compile(rb"SQLite format 3\0.{52}(face|fidx)", re.DOTALL)
_TAKEOUT_NAME_PATTERN = re.compile(r"(.*?)(?:-edited)?(\(\d+\))?(\.[^.]*)?", re.DOTALL)


class MediaFileFinder:
    """Searches directories recursively, in sorted order, and counts the files that it skips.

    It skips hidden files, facecli's own output, other programs' caches, everything but the
    originals in a photo library, and the RAW file of a RAW and JPEG pair. Sidecars, galleries
    and indexes are not inputs, so they are not counted.

    Args:
        observer: Receives the notes about skipped files.
        include_videos: Also find videos.
        include_face_crops: Also find the face crops that facecli wrote. They are always found if
            the search starts in their directory.
        include_paired_raw: Find both files of a RAW and JPEG pair, each of which has its own tags.

    Attributes:
        searched_directories: Each directory that has been passed to `find_files`.
    """

    def __init__(
        self,
        observer: Observer,
        *,
        include_videos: bool = False,
        include_face_crops: bool = False,
        include_paired_raw: bool = False,
    ) -> None:
        self.include_videos = include_videos
        self.has_found_files = False
        self.searched_directories: list[str] = []
        self._observer = observer
        self._include_face_crops = include_face_crops
        self._include_paired_raw = include_paired_raw
        self._unsupported_counts: Counter[str] = Counter()  # by suffix
        self._non_image_counts: Counter[str] = Counter()  # by suffix
        self._skipped_video_count = self._paired_raw_count = self._generated_file_count = 0

    def find_files(self, input_path: str) -> Iterator[str]:
        """Yield the files below `input_path` if it is a directory, or else `input_path` itself."""
        is_directory = os.path.isdir(input_path)  # noqa: PTH112 - Path("") would mean "."
        for path in self._search_directory(input_path) if is_directory else [input_path]:
            self.has_found_files = True
            yield path

    def report_skipped(self) -> None:
        """Send the observer one note for each category of skipped files.

        Raises:
            FacecliError: The only media found were unsupported images or excluded videos, which
                an empty result would misreport as containing no faces.
        """
        unread_media = []
        if counts := self._unsupported_counts:
            unread_media.append(
                f"{format_count(counts.total(), 'image')} in an unsupported format "
                f"({_format_suffix_counts(counts)}): export as JPEG first"
            )
        if count := self._skipped_video_count:
            unread_media.append(
                f"{format_count(count, 'video')}: pass {Argument('videos', True)} "
                "to identify, group or detect"
            )
        other_files = []
        if count := self._paired_raw_count:
            other_files.append(f"{format_count(count, 'RAW file')} paired with a JPEG or HEIC")
        if counts := self._non_image_counts:
            suffixes = _format_suffix_counts(counts)
            other_files.append(f"{format_count(counts.total(), 'non-image file')} ({suffixes})")
        if count := self._generated_file_count:
            other_files.append(f"{format_count(count, 'file')} that facecli made")
        is_error = bool(unread_media) and not self.has_found_files
        for description in other_files if is_error else unread_media + other_files:
            self._observer.note(f"Skipped {description}.")
        if is_error:
            raise FacecliError(f"No readable images were found. Skipped {'; '.join(unread_media)}.")

    def _search_directory(self, directory: str) -> Iterator[str]:
        self.searched_directories.append(directory)
        real_path = Path(directory).resolve()
        include_face_crops = self._include_face_crops or any(
            os.path.lexists(ancestor / provenance.FACE_DIRECTORY_MARKER_FILE)
            for ancestor in (real_path, *real_path.parents)
        )
        is_empty = True
        for path in self._walk_directory(directory, (real_path,), include_face_crops):
            is_empty = False
            yield path
        if is_empty:
            self._observer.note(f"There are no images in {directory}.")

    def _walk_directory(
        self, directory: str, ancestors: tuple[Path, ...], include_face_crops: bool
    ) -> Iterator[str]:
        """Yield the media files below `directory`, depth first.

        `ancestors` are the resolved paths from the input directory down to `directory`.
        """
        try:
            entries = _list_directory(directory, ancestors)
        except OSError:
            yield directory  # reading it fails in the same way, which gives it an error row
            return
        listing = _DirectoryListing(entries)
        for entry, (stem, suffix) in zip(entries, listing.split_names):
            try:
                is_directory = entry.is_dir()
                if not is_directory and listing.is_sidecar(stem, suffix):
                    continue
                is_included = not is_directory and self._classify_file(
                    entry, suffix, include_face_crops
                )
            except OSError:  # reading it fails too, which gives it an error row
                is_directory = False
                is_included = suffix in formats.IMAGE_SUFFIXES or (
                    self.include_videos and suffix in formats.VIDEO_SUFFIXES
                )
            if is_included:
                if (
                    suffix in formats.RAW_SUFFIXES
                    and not self._include_paired_raw
                    and any(
                        _is_same_exposure(entry.path, path)
                        for path in listing.pair_candidates.get(stem, ())
                    )
                ):
                    self._paired_raw_count += 1
                else:
                    yield entry.path
            elif is_directory:
                real_path = Path(entry.path).resolve()
                is_cycle = any(ancestor.is_relative_to(real_path) for ancestor in ancestors)
                if not is_cycle and not foreign_directories.is_cache_path(real_path):
                    yield from self._walk_directory(
                        entry.path, (*ancestors, real_path), include_face_crops
                    )

    def _classify_file(self, entry: DirectoryEntry, suffix: str, include_face_crops: bool) -> bool:
        """Return whether to read the file. If not, add it to the count of its category."""
        if entry.is_symlink() and provenance.read_marked_link(entry.path):
            self._generated_file_count += 1
            return False
        if suffix in formats.UNSUPPORTED_SUFFIXES:
            self._unsupported_counts[suffix] += 1
            return False
        if suffix in formats.COMPANION_SUFFIXES:
            self._non_image_counts[suffix] += 1
            return False
        if not entry.is_file():
            entry.stat()  # raises for a broken link, but not for a pipe or a device
            self._non_image_counts[suffix] += 1
            return False
        header_bytes = provenance.read_header_bytes(entry.path)
        marker_type = provenance.parse_marker(header_bytes)
        is_input = marker_type == "redacted" or (marker_type == "face" and include_face_crops)
        if marker_type and not is_input:
            self._generated_file_count += 1
            return False
        if suffix in formats.IMAGE_SUFFIXES or formats.IMAGE_SIGNATURE_PATTERN.match(header_bytes):
            return True
        if formats.is_video_header(suffix, header_bytes):
            self._skipped_video_count += not self.include_videos
            return self.include_videos
        if not _DATABASE_HEADER_PATTERN.match(header_bytes):
            self._non_image_counts[suffix] += 1
        return False


class _DirectoryListing:
    """The relations among the file names of one directory, which are computed on first use."""

    def __init__(self, entries: Sequence[DirectoryEntry]) -> None:
        self._entries = entries
        self.split_names = [_split_name(entry.name) for entry in entries]

    @cached_property
    def pair_candidates(self) -> dict[str, list[str]]:
        """For each stem, the paths of the files that may be paired with a RAW file of that stem."""
        paths_by_stem = defaultdict(list)
        for entry, (stem, suffix) in zip(self._entries, self.split_names):
            if suffix in formats.RAW_PAIR_SUFFIXES:
                paths_by_stem[stem].append(entry.path)
        return paths_by_stem

    @cached_property
    def _takeout_stems(self) -> set[str]:
        return {
            _split_name(name)[0]
            for entry, (_, suffix) in zip(self._entries, self.split_names)
            if suffix != ".json"
            for name in list_takeout_names(entry.name)
        }

    def is_sidecar(self, stem: str, suffix: str) -> bool:
        """Whether a file is an XMP or AAE file, or the Takeout JSON file of another entry."""
        return suffix in SIDECAR_SUFFIXES or (suffix == ".json" and stem in self._takeout_stems)


def list_takeout_names(file_name: str) -> Iterable[str]:
    """Return the JSON file names that Google Takeout has used for the media file `file_name`.

    An edited version shares the JSON file of its original, and the counter that makes a name unique
    moves to the end: `A-edited(1).jpg` has `A.jpg(1).json`.
    """
    match = _TAKEOUT_NAME_PATTERN.fullmatch(file_name)
    assert match is not None
    stem, counter, suffix = match.groups("")
    return dict.fromkeys(
        f"{(name + infix)[:MAX_TAKEOUT_STEM_LENGTH]}{name_counter}.json"
        for name, name_counter in ((file_name, ""), (stem + suffix, counter))
        for infix in (".supplemental-metadata", "")
    )


def resolve_parent_directory(path: PathLike) -> str:
    """Return the absolute `path` with links resolved in every component but the last."""
    return os.path.join(os.path.realpath(Path(path).parent), Path(path).name)  # noqa: PTH118


def _list_directory(directory: str, ancestors: tuple[Path, ...]) -> list[DirectoryEntry]:
    """Return the sorted entries, without hidden ones and those that another program manages."""
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    real_path, entry_names = ancestors[-1], {entry.name for entry in entries}
    if len(ancestors) > 1 and (
        provenance.COPY_DIRECTORY_MARKER_FILE in entry_names
        or foreign_directories.is_cache_directory(real_path, entry_names)
    ):
        return []
    is_in_library = foreign_directories.is_in_photo_library(real_path)
    return [
        entry
        for entry in entries
        if not entry.name.startswith(".")
        and not (is_in_library and foreign_directories.is_library_internal(real_path / entry.name))
    ]


def _split_name(file_name: str) -> tuple[str, str]:
    """Return the stem and the suffix in lowercase."""
    stem, dot, suffix = file_name.lower().rpartition(".")
    return (stem, dot + suffix) if stem else (dot + suffix, "")


def _is_same_exposure(raw_path: str, other_path: str) -> bool:
    """Whether `other_path` is a readable copy of `raw_path`. Cameras reuse file names."""
    header_bytes = b""
    with suppress(OSError):
        if Path(other_path).is_file() and not provenance.read_marked_link(other_path):
            header_bytes = provenance.read_header_bytes(other_path)
    is_image = formats.IMAGE_SIGNATURE_PATTERN.match(header_bytes)
    if not is_image or provenance.parse_marker(header_bytes):
        return False
    raw_date, other_date = read_capture_date(raw_path), read_capture_date(other_path)
    if not raw_date or not other_date:
        return True
    interval = datetime.fromisoformat(raw_date) - datetime.fromisoformat(other_date)
    return abs(interval.total_seconds()) <= MAX_PAIR_INTERVAL_SECONDS


def _format_suffix_counts(counts: Counter[str]) -> str:
    parts = [
        f"{count} {suffix or 'without a suffix'}"
        for suffix, count in counts.most_common(MAX_LISTED_SUFFIX_COUNT)
    ]
    return ", ".join(parts + ["..."] * (len(counts) > MAX_LISTED_SUFFIX_COUNT))
