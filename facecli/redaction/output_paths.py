"""Where each copy goes, and what else is in the output directory."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from facecli.errors import FacecliError, OutputError
from facecli.hints import Argument
from facecli.media import files, formats, provenance
from facecli.media.source import MediaSource

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
LOSSLESS_SUFFIXES = (".png", ".gif", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm")


def validate_output_directory(output_directory: Path, input_directories: Sequence[str]) -> None:
    """Raise `OutputError` if `output_directory` is one of `input_directories`."""
    for directory in input_directories:
        if output_directory.exists() and output_directory.samefile(directory):
            raise OutputError(
                f"{Argument('out', os.fspath(output_directory))} is an input directory, and "
                "originals are never replaced: choose another directory."
            )


def is_earlier_output(source: MediaSource, output_directory: Path) -> bool:
    """Return whether a search found `source` only because `output_directory` is in its input."""
    real_directory = os.path.realpath(output_directory)
    return (
        source.in_memory_data is None
        and source.path != source.input_path
        and Path(os.path.realpath(source.path)).is_relative_to(real_directory)
        and not Path(os.path.realpath(source.input_path)).is_relative_to(real_directory)
        and is_redacted_copy(Path(source.path))
    )


def is_redacted_copy(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            return provenance.parse_marker(provenance.read_header_bytes(path)) == "redacted"
    return False


def assign_output_paths(
    sources: Sequence[MediaSource], input_directories: Sequence[str], output_directory: Path
) -> list[Path]:
    """Return a distinct path in `output_directory` for each source.

    A file whose format changes gets a new suffix. If that name is taken, the new suffix is
    appended to the old one instead, as in IMG_1.heic.jpg.
    """
    relative_paths = _compute_relative_paths(sources, input_directories)
    suffixes = list(map(_select_suffix, sources, relative_paths))
    # Directories are reserved first, and files that keep their names come before the others.
    used_keys = {_compute_path_key(parent) for path in relative_paths for parent in path.parents}
    indices = sorted(
        range(len(sources)), key=lambda index: suffixes[index] != relative_paths[index].suffix
    )
    output_paths = {}
    for index in indices:
        names = _generate_names(relative_paths[index], suffixes[index])
        path = next(name for name in names if _compute_path_key(name) not in used_keys)
        used_keys.add(_compute_path_key(path))
        output_paths[index] = output_directory / path
    return [output_paths[index] for index in range(len(sources))]


def remove_earlier_copy(output_path: Path, real_input_paths: Collection[str]) -> None:
    """Delete the copy that an earlier run wrote to `output_path`, if there is one.

    Raises:
        FacecliError: The path holds an input or another file, or the copy cannot be deleted.
    """
    if not os.path.lexists(output_path):
        return
    if os.path.realpath(output_path) in real_input_paths:
        raise FacecliError(
            f"Its copy would replace the input {output_path}: choose another output directory."
        )
    files.check_replaceable(output_path, "redacted")
    with files.translate_write_errors(output_path):
        output_path.unlink()


def list_other_media(output_directory: Path, output_paths: Collection[Path]) -> list[Path]:
    """Return the images and videos below `output_directory` that are not in `output_paths`."""
    suffixes = formats.IMAGE_SUFFIXES | formats.VIDEO_SUFFIXES
    paths = (directory / name for directory, _, names in output_directory.walk() for name in names)
    return sorted(
        path for path in paths if path.suffix.lower() in suffixes and path not in output_paths
    )


def _compute_relative_paths(
    sources: Sequence[MediaSource], input_directories: Sequence[str]
) -> list[Path]:
    """Return each source's path below the output directory, with its original suffix.

    The content of a single input directory is written directly to the output directory. Otherwise
    each input is written there under its own name, or by its path if two inputs share a name.
    """
    file_sources = [source for source in sources if source.in_memory_data is None]
    directories = set(map(_make_absolute, input_directories))
    inputs = directories | {_make_absolute(source.input_path) for source in file_sources}
    locations = dict.fromkeys(directories, Path()) if len(directories) == 1 else {}
    named_inputs = inputs - locations.keys()
    if len({path.name for path in named_inputs}) == len(named_inputs):
        locations |= {path: Path(path.name) for path in named_inputs}
    else:
        unanchored = {path: path.relative_to(path.anchor) for path in named_inputs}
        root = os.path.commonpath([path.parent for path in unanchored.values()])
        locations |= {path: unanchored[path].relative_to(root) for path in named_inputs}

    relative_paths = []
    for source in sources:
        if source.in_memory_data is None:
            input_path = _make_absolute(source.input_path)
            path = locations[input_path] / _make_absolute(source.path).relative_to(input_path)
        else:
            path = Path(files.sanitize_file_name(Path(source.path).name.strip("<>")))
        relative_paths.append(path if path.name else Path("unnamed"))
    return relative_paths


def _make_absolute(path: str) -> Path:
    """Normalize `path` without following links, so that a link's copy has the link's name."""
    return Path(os.path.abspath(path))  # noqa: PTH100 - Path.absolute keeps ".."


def _select_suffix(source: MediaSource, path: Path) -> str:
    """Return the suffix of the copy's format, spelled as in `path` if the format is unchanged."""
    suffix = path.suffix.lower()
    if source.is_video:
        return path.suffix if suffix == ".mp4" else ".mp4"
    if suffix in (*JPEG_SUFFIXES, ".png"):
        return path.suffix
    return ".png" if suffix in LOSSLESS_SUFFIXES else ".jpg"


def _generate_names(path: Path, suffix: str) -> Iterator[Path]:
    """Yield the possible paths of the copy of `path`, in order of preference."""
    has_media_suffix = path.suffix.lower() in formats.IMAGE_SUFFIXES | formats.VIDEO_SUFFIXES
    stem = path.stem if has_media_suffix else path.name
    yield path.with_name(stem + suffix)
    if suffix != path.suffix:
        yield path.with_name(path.name + suffix)
    for number in count(2):
        yield path.with_name(f"{stem}-{number}{suffix}")


def _compute_path_key(path: Path) -> str:
    """Return a key that is equal for paths that a case-insensitive file system confuses."""
    return unicodedata.normalize("NFC", path.as_posix()).casefold()
