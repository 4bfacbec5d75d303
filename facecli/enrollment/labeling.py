"""Deriving identity labels from directory and file names."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from facecli.enrollment.stored_crops import StoredCrop
from facecli.errors import FacecliError, MissingLabelsError
from facecli.hints import Argument, add_hints
from facecli.media.provenance import is_unnamed_group
from facecli.media.source import MediaSource
from facecli.names import compute_name_key, is_blank, normalize_name
from facecli.pipeline.face_selection import FaceSelector
lazy from facecli.clustering.group_state import is_face_crop

type LabelSource = Literal["path", "option", "list", "gallery"]  # a list is a roster or tags

_CAMERA_NAME_PATTERN = re.compile(
    r"(_?(img|dsc[fn]?|pxl|mvimg|dji|gopr|imag|pict|cimg|fb_img|image|photo|picture"
    r"|pic|scan|signal|received|untitled|snapshot|frame)[-_ ]?e?(\d.*|\(\d+\))?"
    r"|_?(sam|win|wp|mg)[-_]\d{4}.*"  # without a counter, these can be personal names
    r"|p\d{7}|(screen ?shot|whatsapp image).*|\d{4}-?\d\d-?\d\d[-_ t]\d.*|[0-9a-f-]{32,36})",
    re.IGNORECASE,
)
_COPY_SUFFIX_PATTERN = re.compile(r"(?<=\S)(\s*\(\d+\)|( -)? copy( \d+)?)+$", re.IGNORECASE)
_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)([-_ .]*)(\d+)")


@dataclass(frozen=True)
class LabeledImage:
    """An image to enroll.

    Attributes:
        source: The image.
        full_label: Its label if the trailing number is part of the name, as in emp_1041.
        face_selector: Selects the face to enroll.
        number: The trailing number of a file name that gives the label.
        subdirectory: The subdirectory of the person's directory that contains it, if any.
        stored_crop: If it is not None, it is enrolled without reading `source`.
    """

    source: MediaSource
    full_label: str
    face_selector: FaceSelector
    number: int | None = None
    subdirectory: str = ""
    stored_crop: StoredCrop | None = None


@dataclass
class IdentityGroup:
    """The images that share one label."""

    name: str  # empty if the file names give none
    label_source: LabelSource = "path"
    images: list[LabeledImage] = field(default_factory=list)

    @property
    def is_numbered(self) -> bool:
        """Whether all file names end in a number: a counter (Ada_1) or an id (emp_1041)."""
        return all(image.number is not None for image in self.images)

    @property
    def counts_from_one(self) -> bool:
        """Whether the numbers start low enough to be an image counter."""
        return min(image.number or 0 for image in self.images) <= 2

    def split_by_full_label(self) -> list[IdentityGroup]:
        """Regroup the images with their trailing numbers as part of the names."""
        return group_by_name(
            (image.full_label, replace(image, number=None)) for image in self.images
        )


@dataclass
class LabelingResult:
    groups: list[IdentityGroup] = field(default_factory=list)
    unlabeled_sources: list[MediaSource] = field(default_factory=list)
    # The directories from `group` that the user has not renamed.
    unnamed_directories: set[str] = field(default_factory=set)


def label_by_name(
    sources: Iterable[MediaSource], name: str, face_selector: FaceSelector
) -> LabelingResult:
    name = normalize_name(name)
    return LabelingResult(
        [
            IdentityGroup(
                name, "option", [LabeledImage(source, name, face_selector) for source in sources]
            )
        ]
    )


def label_by_path(sources: Iterable[MediaSource], face_selector: FaceSelector) -> LabelingResult:
    """Label each image by its first directory below the input path, else by its file name.

    Raises:
        MissingLabelsError: If the file names are all camera names, or are per-directory counters.
        FacecliError: If a source is in memory.
    """
    labels = LabelingResult()
    labeled_images = []
    source_stems = []  # of the images that are labeled by file name
    for source in sources:
        path = PurePath(source.path)
        if source.in_memory_data is not None:
            raise FacecliError(
                f"{source.path} has no path to take a name from: pass {Argument('name')}."
            )
        relative_parts = (
            PurePath(os.path.relpath(path, source.input_path)).parts
            if source.path != source.input_path
            else ()
        )
        stem = _COPY_SUFFIX_PATTERN.sub("", path.stem).strip()
        directory = relative_parts[0] if len(relative_parts) > 1 else path.parent.name
        if is_unnamed_group(directory) and _is_face_crop(source):
            labels.unnamed_directories.add(directory)
        elif len(relative_parts) > 1 and not is_blank(directory):
            subdirectory = relative_parts[1] if len(relative_parts) > 2 else ""
            labeled_images.append(
                (
                    normalize_name(directory),
                    LabeledImage(source, directory, face_selector, None, subdirectory),
                )
            )
        elif is_blank(stem) or _CAMERA_NAME_PATTERN.fullmatch(stem) or _is_face_crop(source):
            labels.unlabeled_sources.append(source)
        else:
            source_stems.append((source, normalize_name(stem)))
    # `enroll people/*` gives one 1.jpg for each directory, and these are not one person.
    first_image_paths = [
        source.path for source, stem in source_stems if stem.isdecimal() and int(stem) <= 1
    ]
    if len({PurePath(path).parent for path in first_image_paths}) > 1:
        raise create_missing_labels_error(first_image_paths[0])
    split_stems = [_split_trailing_number(stem) for _, stem in source_stems]
    base_keys = {
        compute_name_key(base) for base, number in split_stems if base and number is not None
    }
    for (source, stem), (base, number) in zip(source_stems, split_stems):
        if compute_name_key(stem) in base_keys:  # emp_1041 beside emp_1041_2
            base, number = stem, None
        labeled_images.append((base, LabeledImage(source, stem, face_selector, number)))
    if labels.unlabeled_sources and not labeled_images:
        raise create_missing_labels_error(labels.unlabeled_sources[0].path)
    labels.groups = group_by_name(labeled_images)
    return labels


def describe_missing_label() -> str:
    return add_hints(
        "its file name is not a person's name",
        t"use {Argument('name')}",
        "create a directory for each person",
    )


def create_missing_labels_error(example_path: str) -> MissingLabelsError:
    message = add_hints(
        f"File names such as {PurePath(example_path).name} do not identify a person",
        t"add {Argument('name', 'Their Name')}",
        "pass the directory that contains a directory for each person",
    )
    return MissingLabelsError(f"{message}.")


def group_by_name(
    labeled_images: Iterable[tuple[str, LabeledImage]],
    label_source: LabelSource = "path",
) -> list[IdentityGroup]:
    """Group (name, image) pairs by name key. Each group keeps the first spelling of its name."""
    groups: dict[str, IdentityGroup] = {}
    for name, image in labeled_images:
        key = compute_name_key(name) if name else ""
        groups.setdefault(key, IdentityGroup(name, label_source)).images.append(image)
    return list(groups.values())


def _is_face_crop(source: MediaSource) -> bool:
    return is_face_crop(Path(source.path))


def _split_trailing_number(stem: str) -> tuple[str, int | None]:
    parts = _NUMBERED_NAME_PATTERN.fullmatch(stem)
    return (parts[1].strip(), int(parts[3])) if parts else (stem, None)
