"""Resolving the inputs of `enroll` into groups of labeled images.

One kind of input is a roster: a CSV or TSV file with a name and an image path in each row.
"""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from facecli.enrollment import labeling
from facecli.enrollment.labeling import IdentityGroup, LabeledImage
from facecli.enrollment.merge import SourceGallery, is_gallery_file, read_source_gallery
from facecli.errors import FacecliError
from facecli.formatting import format_count
from facecli.hints import Argument
from facecli.media.file_discovery import MediaFileFinder
from facecli.media.source import ImageInputs, MediaSource, ensure_iterable, iterate_sources
from facecli.names import compute_name_key, is_blank, normalize_name
from facecli.options import Channels
from facecli.parallel import FLUSH
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.types import Row
lazy from facecli.xmp.image_tags import read_regions

ROSTER_SUFFIXES = (".csv", ".tsv")
MAX_ROSTER_BYTES = 64 << 20
MAX_HEADER_LINE_NUMBER = 20  # title lines can precede the header
# In order of preference, and compared without case, spaces, hyphens and underscores.
NAME_HEADERS = ("name", "fullname", "person")
FIRST_NAME_HEADERS = ("firstname", "givenname", "givennames", "forename", "first")
LAST_NAME_HEADERS = ("lastname", "familyname", "surname", "last")
IMAGE_HEADERS = ("photo", "path", "file", "filename", "image", "picture")


@dataclass(frozen=True)
class EnrollmentInput:
    groups: list[IdentityGroup]
    rejected_rows: list[Row]  # for the inputs that have no label or cannot be read
    source_galleries: Sequence[SourceGallery] = ()  # those whose images are in `groups`


def list_image_sources(
    image_inputs: ImageInputs,
    session: Session,
    channel_order: Channels = "rgb",
    *,
    include_paired_raw: bool = False,
) -> list[MediaSource]:
    """Expand files, directories and in-memory images, including the crops that `group` wrote."""
    finder = MediaFileFinder(
        session.observer, include_face_crops=True, include_paired_raw=include_paired_raw
    )
    return [
        source
        for source in iterate_sources(ensure_iterable(image_inputs), finder, channel_order)
        if source is not FLUSH
    ]


def collect_inputs(
    image_inputs: ImageInputs,
    session: Session,
    *,
    name: str | None,
    face_selector: FaceSelector,
    from_tags: bool,
    channel_order: Channels,
) -> EnrollmentInput:
    """Label the images by `name`, by face tags, by roster or by path, and group them by label.

    Args:
        image_inputs: Images and directories, or rosters, or galleries.
        session: Receives notes and progress.
        name: The label of every image, if it is not None.
        face_selector: Selects the face in each image.
        from_tags: Take the labels and faces from XMP face regions.
        channel_order: The channel order of arrays.

    Raises:
        FacecliError: If the arguments conflict, or there is no image with a label.
    """
    sources = list_image_sources(image_inputs, session, channel_order, include_paired_raw=from_tags)
    if galleries := [source for source in sources if is_gallery_file(source)]:
        has_labeling_options = name is not None or from_tags or face_selector != FaceSelector()
        if has_labeling_options or len(galleries) < len(sources):
            raise FacecliError(
                f"{galleries[0].path} is a gallery, which gives both names and faces: merge it "
                "without images, rosters, a name, tags or a face selection."
            )
        return _collect_from_galleries(galleries, session)
    rosters = [
        source for source in sources if source.in_memory_data is None and is_roster(source.path)
    ]
    if from_tags and (name is not None or face_selector != FaceSelector() or rosters):
        raise FacecliError(
            f"{Argument('from_tags', True)} takes the names and faces from tags: omit "
            f"{Argument('name')}, {Argument('pick')}, {Argument('face')} and rosters."
        )
    if rosters and (name is not None or len(rosters) < len(sources)):
        raise FacecliError(
            "A roster gives both names and images: enroll it without a name or other inputs."
        )
    if not sources:
        raise FacecliError("There are no images to enroll: pass images or directories of images.")
    if (
        len(sources) == 1
        and sources[0].in_memory_data is None
        and not os.path.lexists(sources[0].path)
    ):
        raise FacecliError(f"{sources[0].path} does not exist: pass images or directories.")
    if from_tags:
        return _collect_from_tags(sources, session)
    if rosters:
        return _collect_from_rosters(rosters, face_selector, session)
    labels = (
        labeling.label_by_path(sources, face_selector)
        if name is None
        else labeling.label_by_name(sources, name, face_selector)
    )
    if labels.unnamed_directories:
        description = (
            f"{format_count(len(labels.unnamed_directories), 'group')} with no name "
            f"yet, such as {min(labels.unnamed_directories)}"
        )
        if not labels.groups:
            raise FacecliError(
                f"There is nothing but {description}: rename a directory to the person's name."
            )
        session.observer.note(f"Skipped {description}.")
    return EnrollmentInput(
        labels.groups,
        [
            Row(
                source.path,
                "skipped",
                reason=labeling.describe_missing_label(),
                reason_code="missing_label",
            )
            for source in labels.unlabeled_sources
        ],
    )


def _collect_from_galleries(sources: Iterable[MediaSource], session: Session) -> EnrollmentInput:
    galleries = [read_source_gallery(Path(source.path), session.observer) for source in sources]
    labeled_images = (
        (image.full_label, image) for gallery in galleries for image in gallery.images
    )
    return EnrollmentInput(labeling.group_by_name(labeled_images, "gallery"), [], galleries)


def _collect_from_rosters(
    rosters: Iterable[MediaSource], face_selector: FaceSelector, session: Session
) -> EnrollmentInput:
    entries = [entry for file in rosters for entry in read_roster(Path(file.path))]
    if not entries:
        raise FacecliError("The roster has no rows under its header: add a name and an image.")
    labeled_images = [
        (name, LabeledImage(source, name, face_selector))
        for name, path in entries
        if name
        for source in list_image_sources(path, session)
    ]
    unlabeled_rows = [
        Row(path, "skipped", reason="its row has no name") for name, path in entries if not name
    ]
    return EnrollmentInput(labeling.group_by_name(labeled_images, "list"), unlabeled_rows)


def _collect_from_tags(sources: list[MediaSource], session: Session) -> EnrollmentInput:
    def read_tags(source: MediaSource) -> list[tuple[str, LabeledImage]] | Row:
        if source.in_memory_data is not None:
            raise FacecliError("Tags are read from files and their sidecars: pass file paths.")
        try:
            regions = read_regions(source.path)
        except FacecliError as error:
            return Row(source.path, "error", reason=str(error).removesuffix("."))
        return [
            (region.name, LabeledImage(source, region.name, FaceSelector(region_box=region.box)))
            for region in regions
        ]

    results = session.map_with_progress("Reading tags", read_tags, sources, len(sources))
    labeled_images = [item for result in results if isinstance(result, list) for item in result]
    error_rows = [result for result in results if isinstance(result, Row)]
    if not labeled_images and not error_rows:
        raise FacecliError(
            "No image has a named face region: have your photo manager write its face tags "
            "to the files or to XMP sidecars."
        )
    return EnrollmentInput(labeling.group_by_name(labeled_images, "list"), error_rows)


@dataclass(frozen=True)
class _Columns:
    """The 0-based index of each column, or None if the roster lacks it."""

    image: int
    name: int | None
    first_name: int | None
    last_name: int | None

    def get_name(self, cells: list[str]) -> str:
        """Return the row's full name, with the first name before the last."""
        name, first_name, last_name = (
            _get_cell(cells, index) for index in (self.name, self.first_name, self.last_name)
        )
        if not name:
            return f"{first_name} {last_name}"
        # Beside only one of the two parts, a "name" column is either the other part or the whole.
        if self.first_name is None and not _contains_words(name, last_name):
            return f"{name} {last_name}"
        if self.last_name is None and not _contains_words(name, first_name):
            return f"{first_name} {name}"
        return name


def is_roster(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return Path(path).suffix.lower() in ROSTER_SUFFIXES and not Path(path).is_dir()


def read_roster(roster_path: Path) -> list[tuple[str, str]]:
    """Return (name, image path) for each row. The name is empty if its cell is blank.

    Raises:
        FacecliError: If the file is unreadable, has no recognized header or has a malformed row.
    """
    text = _read_text(roster_path)
    try:
        for delimiter in ",;\t|":
            rows = csv.reader(
                io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
            )
            for _, cells in zip(range(MAX_HEADER_LINE_NUMBER), rows):
                if columns := _find_columns(cells, roster_path):
                    numbered_rows = ((rows.line_num, row) for row in rows)
                    return list(_parse_entries(numbered_rows, cells, columns, roster_path))
    except csv.Error as error:
        raise FacecliError(
            f"{roster_path} cannot be read as CSV ({error}): save it again."
        ) from error
    raise FacecliError(
        f"{roster_path} has no header with a name and a photo column: start it with "
        "`name,photo` or `first name,last name,photo`."
    )


def _read_text(roster_path: Path) -> str:
    try:
        if roster_path.stat().st_size > MAX_ROSTER_BYTES:
            raise FacecliError(
                f"{roster_path} exceeds the roster limit of {MAX_ROSTER_BYTES >> 20} MB: split it."
            )
        content = roster_path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise FacecliError(
            f"Cannot read {roster_path} ({error.strerror}): check the path."
        ) from error
    except UnicodeError as error:
        raise FacecliError(
            f"{roster_path} is not encoded as UTF-8 or UTF-16: save it as CSV UTF-8."
        ) from error


def _find_columns(cells: list[str], roster_path: Path) -> _Columns | None:
    """Return the columns if `cells` is the header row, else None."""
    labels = [re.sub(r"[-_#\s\ufeff]", "", cell).casefold() for cell in cells]
    image, name, first_name, last_name = (
        next((labels.index(header) for header in headers if header in labels), None)
        for headers in (IMAGE_HEADERS, NAME_HEADERS, FIRST_NAME_HEADERS, LAST_NAME_HEADERS)
    )
    if image is None or (name is None and None in (first_name, last_name)):
        return None
    if name is not None and labels[name] != "name":  # it is known to be the whole name
        first_name = last_name = None
    for index in (image, name, first_name, last_name):
        if index is not None and labels.count(labels[index]) > 1:
            raise FacecliError(
                f"{roster_path} has two columns named {cells[index].strip()!r}: keep one."
            )
    return _Columns(image, name, first_name, last_name)


def _get_cell(cells: list[str], index: int | None) -> str:
    return cells[index].strip("\0").strip() if index is not None and index < len(cells) else ""


def _contains_words(name: str, part: str) -> bool:
    if is_blank(part) or is_blank(name):
        return is_blank(part)
    name_words, part_words = (
        set(re.findall(r"[^\s,]+", compute_name_key(text))) for text in (name, part)
    )
    return part_words <= name_words


def _parse_entries(
    rows: Iterator[tuple[int, list[str]]],
    header: list[str],
    columns: _Columns,
    roster_path: Path,
) -> Iterator[tuple[str, str]]:
    for line_number, cells in rows:
        name, image = columns.get_name(cells).strip(), _get_cell(cells, columns.image)
        if cells == header or not (name or image):
            continue
        if "\n" in name + image:
            raise FacecliError(
                f"Line {line_number} of {roster_path} has a line break in a name or path: remove "
                "it, or close an open quote."
            )
        if any(cell.strip() for cell in cells[len(header) :]):
            raise FacecliError(
                f"Line {line_number} of {roster_path} does not match the header: enclose each "
                "cell that contains the delimiter in quotes."
            )
        if not image:
            raise FacecliError(
                f"Line {line_number} of {roster_path} has no photo for {name}: "
                "fill it in or delete the line."
            )
        yield (
            "" if is_blank(name) else normalize_name(" ".join(name.split())),
            _resolve_path(roster_path.parent, image),
        )


def _resolve_path(directory: Path, cell: str) -> str:
    """Resolve `cell` in `directory`, trying Windows separators and other Unicode normal forms."""
    spellings = [
        directory / unicodedata.normalize(normal_form, path) if normal_form else directory / path
        for path in (cell, cell.replace("\\", "/"))
        for normal_form in (None, "NFC", "NFD")
    ]
    return str(next(filter(os.path.lexists, spellings), spellings[0]))
