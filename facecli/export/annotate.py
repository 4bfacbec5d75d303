"""Copies of images with a box and a label on each face.

Labels use a font that has their glyphs, and are positioned greedily so that no two overlap. Each
label has candidate positions on rings of growing radius around its box. It takes the cheapest
candidate that is inside the image and clear of the earlier labels. The cost grows with the
distance from the box and with the area of faces that the label would cover.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from facecli.arrays import FloatArray
from facecli.formatting import escape_control_characters
from facecli.media import files
from facecli.media.image import open_image
from facecli.types import Row
lazy from facecli.export.figures import list_system_font_files

# The bounds on the longer side of a copy.
MIN_SIDE_PIXELS, MAX_SIDE_PIXELS = 400, 2048
# Within those bounds, an image is enlarged until its median face has this width, for legibility.
MIN_FACE_WIDTH_PIXELS = 40
HALF_SCALE_TOLERANCE = 0.05  # a scale this close to 0.5 uses the JPEG decoder's own downscaling
MIN_FONT_PIXELS, MAX_FONT_PIXELS = 14, 64
MATCH_COLOR, UNKNOWN_COLOR = "#00753a", "#b3261e"

MAX_RING_COUNT = 64  # the rings are one label height apart
# The cost of a label that lies entirely on faces, relative to that of moving one ring outward.
COVERED_FACE_COST = 4.0
DIRECTION_COST = 0.02  # for each step down the order of preference in `_list_candidates`

_PROBE_SIZE_PIXELS = 16
_UNASSIGNED_CHARACTER = "\U0010ffff"  # every font renders it as its missing-glyph symbol


@dataclass(frozen=True)
class _Annotation:
    """What is drawn for one face. `bounds` is its left, top, right and bottom in the copy."""

    bounds: tuple[float, float, float, float]
    text: str
    font: ImageFont.FreeTypeFont
    color: str

    @property
    def label_size(self) -> tuple[int, int]:
        """The width and height of the text with its padding, in pixels."""
        width = self.font.getlength(self.text) + self.font.size / 2
        return math.ceil(width), math.ceil(self.font.size * 1.3)

    @property
    def line_width(self) -> int:
        return max(2, int(self.font.size) // 8)


def annotate_image(
    rows: Sequence[Row],
    image_input: bytes | Image.Image,
    output_directory: Path,
    *,
    face_numbers: Sequence[int] | None = None,
) -> Path:
    """Write an annotated JPEG of one image, unless it exists, and return its path.

    The file name has a hash of the image, its path and the annotations, so copies never collide.

    Args:
        rows: At least one row of this image.
        image_input: The image file's content, or the image.
        output_directory: Created if it is missing.
        face_numbers: As for `draw_faces`.

    Raises:
        FacecliError: If the image cannot be decoded or the copy cannot be written.
    """
    source_path = Path(rows[0].path)
    content = image_input if isinstance(image_input, bytes) else image_input.tobytes()
    fingerprint = hashlib.sha256(content)
    fingerprint.update(os.fsencode(source_path.absolute()))
    fingerprint.update(ascii([(row.name, row.box) for row in rows]).encode())
    file_name = f"{files.sanitize_file_name(source_path.stem)}-{fingerprint.hexdigest()[:10]}.jpg"
    output_path = output_directory / file_name
    if files.is_complete_jpeg(output_path, "annotated"):
        return output_path
    with open_image(image_input, max_downscale_factor=2) as decoded_image:
        scale = _select_scale(max(decoded_image.width, decoded_image.height), rows)
        image = decoded_image.resize_for_display(scale)
    draw_faces(image, rows, scale, face_numbers=face_numbers)
    files.write_jpeg(output_path, image, "annotated")
    return output_path


def draw_faces(
    image: Image.Image,
    rows: Sequence[Row],
    scale: float = 1.0,
    *,
    face_numbers: Sequence[int] | None = None,
) -> None:
    """Draw each row's box, and a label that overlaps no other label.

    Args:
        image: The RGB image to draw on.
        rows: The faces. A row without a box is ignored.
        scale: The size of `image` relative to the coordinates of the boxes.
        face_numbers: Each row's number among the image's faces. It precedes the name, and
            replaces "unknown".
    """
    numbers: Sequence[int | None] = face_numbers or [None for _ in rows]
    # Matches are positioned first, so that names get the positions nearest to their faces.
    numbered_rows = sorted(zip(rows, numbers), key=lambda pair: not pair[0])
    annotations = [
        _create_annotation(row, number, scale, max(image.size))
        for row, number in numbered_rows
        if row.box is not None
    ]
    placements = compute_label_bounds(
        np.array([annotation.bounds for annotation in annotations]),
        [annotation.label_size for annotation in annotations],
        image.size,
    )
    draw = ImageDraw.Draw(image)
    for annotation, label_bounds in zip(annotations, placements):
        draw.rectangle(annotation.bounds, outline=annotation.color, width=annotation.line_width)
        if label_bounds is not None:
            _draw_leader_line(draw, annotation, label_bounds)
    for annotation, label_bounds in zip(annotations, placements):  # on top of every line
        if label_bounds is not None:
            left, top, right, bottom = label_bounds.tolist()
            draw.rectangle((left, top, right - 1, bottom - 1), fill=annotation.color)
            center = (left + right) / 2, (top + bottom) / 2
            draw.text(center, annotation.text, "white", annotation.font, anchor="mm")


def _select_scale(longer_side: int, rows: Sequence[Row]) -> float:
    """Return the size of the copy relative to an image whose longer side is `longer_side`."""
    face_widths = [row.box.width for row in rows if row.box]
    legible_scale = MIN_FACE_WIDTH_PIXELS / median(face_widths) if face_widths else 1
    scale = max(1, legible_scale, MIN_SIDE_PIXELS / longer_side)
    scale = min(scale, MAX_SIDE_PIXELS / longer_side)
    return 0.5 if abs(scale - 0.5) < HALF_SCALE_TOLERANCE else scale


def _create_annotation(
    row: Row, face_number: int | None, scale: float, longer_side: int
) -> _Annotation:
    assert row.box is not None
    left, top, width, height = (value * scale for value in row.box)
    name = escape_control_characters(row.name or "")
    text = f"{face_number} {name}".strip() if face_number else name or "unknown"
    # The font grows with the face and with the image, up to a third of the face's width.
    font_size = min(max(width / 5, longer_side / 70), width / 3, MAX_FONT_PIXELS)
    return _Annotation(
        bounds=(left, top, left + width, top + height),
        text=text,
        font=load_font(text, round(max(font_size, MIN_FONT_PIXELS))),
        color=MATCH_COLOR if row else UNKNOWN_COLOR,
    )


def _draw_leader_line(
    draw: ImageDraw.ImageDraw, annotation: _Annotation, label_bounds: FloatArray
) -> None:
    """Connect a label's center to the nearest point of its box. An adjacent label hides it."""
    label_center = (label_bounds[:2] + label_bounds[2:]) / 2
    box_point = np.clip(label_center, annotation.bounds[:2], annotation.bounds[2:])
    draw.line([*label_center.tolist(), *box_point.tolist()], annotation.color, 2)


def compute_label_bounds(
    boxes: FloatArray, label_sizes: Sequence[tuple[int, int]], image_size: tuple[int, int]
) -> list[FloatArray | None]:
    """Choose a position for each box's label. Earlier labels get the better positions.

    Args:
        boxes: Shape (n, 4): left, top, right and bottom in pixels.
        label_sizes: The width and height of each label in pixels.
        image_size: The image's width and height in pixels.

    Returns:
        The bounds of each label, of shape (4,) like a box, or None if the image has no room for it.
    """
    occupied = np.empty((0, 4))
    placements: list[FloatArray | None] = []
    for box, label_size in zip(boxes, label_sizes):
        best_bounds, best_cost = None, np.inf
        for ring_index in range(MAX_RING_COUNT):
            if ring_index >= best_cost:
                break
            candidates = _list_candidates(box, label_size, ring_index * label_size[1], image_size)
            covered_fractions = _sum_overlap_areas(candidates, boxes) / np.prod(label_size)
            costs = ring_index + DIRECTION_COST * np.arange(len(candidates))
            costs += COVERED_FACE_COST * np.minimum(covered_fractions, 1)
            costs[_sum_overlap_areas(candidates, occupied) > 0] = np.inf
            if costs.min() < best_cost:
                best_bounds, best_cost = candidates[costs.argmin()], costs.min()
        placements.append(best_bounds)
        if best_bounds is not None:
            occupied = np.vstack([occupied, best_bounds])
    return placements


def _list_candidates(
    box: FloatArray, label_size: tuple[int, int], gap: float, image_size: tuple[int, int]
) -> FloatArray:
    """Return bounds of shape (12, 4) that are `gap` pixels from `box`, moved into the image.

    In order of preference they are below the box, above it, beside it, and at its corners.
    """
    left, top, right, bottom = box
    width, height = label_size
    x_before, x_after = left - gap - width, right + gap
    y_above, y_below = top - gap - height, bottom + gap
    corners = [(x, y) for y in (y_below, y_above) for x in (left, right - width)]
    corners += [(x, y) for x in (x_after, x_before) for y in (top, bottom - height)]
    corners += [(x, y) for y in (y_below, y_above) for x in (x_after, x_before)]
    max_corner = np.maximum(np.subtract(image_size, label_size), 0)
    top_left = np.clip(np.round(corners), 0, max_corner)
    return np.hstack([top_left, np.add(top_left, label_size)])


def _sum_overlap_areas(candidates: FloatArray, others: FloatArray) -> FloatArray:
    """Return the total area that each of `candidates`, shape (n, 4), shares with `others`."""
    top_left = np.maximum(candidates[:, None, :2], others[None, :, :2])
    bottom_right = np.minimum(candidates[:, None, 2:], others[None, :, 2:])
    areas: FloatArray = np.maximum(bottom_right - top_left, 0).prod(axis=2).sum(axis=1)
    return areas


@lru_cache(maxsize=256)
def load_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans or, if it lacks glyphs for `text`, the system font that lacks the fewest.

    Args:
        text: The text to draw.
        size: The font size in pixels.
    """
    return _open_font(_find_font_file(text), size)


@lru_cache(maxsize=1024)
def _find_font_file(text: str) -> str:
    best_file = _find_dejavu_file()
    min_missing_count = _count_missing_glyphs(best_file, text)
    if not min_missing_count:
        return best_file
    for file in _rank_system_fonts():
        with suppress(OSError):  # a corrupt font, or a bitmap font of another size
            missing_count = _count_missing_glyphs(file, text)
            if missing_count < min_missing_count:
                best_file, min_missing_count = file, missing_count
        if not min_missing_count:
            break
    return best_file


def _count_missing_glyphs(file: str, text: str) -> int:
    font = ImageFont.truetype(file, _PROBE_SIZE_PIXELS, layout_engine=ImageFont.Layout.BASIC)
    missing_glyph = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return sum(
        bytes(font.getmask(letter)) == missing_glyph for letter in set(text) if letter.isalnum()
    )


@lru_cache(maxsize=64)
def _open_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _find_dejavu_file() -> str:
    """Locate matplotlib's bundled font without importing matplotlib, which is slow."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _rank_system_fonts() -> list[str]:
    """Return the system's font files, with regular sans-serif fonts first."""

    def get_sort_key(file: str) -> tuple[bool, bool, int, str]:
        name = Path(file).stem.lower()
        return "serif" in name, "bold" in name, len(name.removesuffix("-regular")), file

    # macOS's LastResort has a placeholder for every character.
    return sorted((f for f in list_system_font_files() if "LastResort" not in f), key=get_sort_key)
