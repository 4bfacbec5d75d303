"""Helpers for XMP tests, with ExifTool as the other program and as the reference reader."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support import compose_scene, get_sample_path

from facecli import Box, Row
from facecli.export.ownership import Ownership
from facecli.export.sidecars import SidecarWriter
from facecli.gallery.identity import GalleryIdentity

LEFT, RIGHT = Box(40, 30, 120, 150), Box(400, 180, 120, 150)
DISPLAY_IMAGE = compose_scene(
    (600, 400), (get_sample_path("a"), 100, 100, 105), (get_sample_path("b"), 100, 460, 255)
)
# The Pillow transposition from the displayed to the stored image, by EXIF orientation.
TRANSPOSITIONS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}
KEYWORD_TAGS = ("Subject", "PersonInImage", "HierarchicalSubject", "TagsList")


def run_exiftool(*arguments):
    return subprocess.check_output(["exiftool", "-q", "-overwrite_original", *map(str, arguments)])


def read_exiftool_tags(*paths):
    tags = json.loads(run_exiftool("-json", "-struct", "-xmp:all", "-warning", *paths))
    assert not [file_tags["Warning"] for file_tags in tags if "Warning" in file_tags]
    return tags[0] if len(paths) == 1 else tags


def get_region_names(tags):
    return [region.get("Name") for region in tags["RegionInfo"]["RegionList"]]


def create_rows(**boxes):
    return [Row("a.jpg", "match", name, box=box) for name, box in boxes.items()]


def create_ownership(names=("Ada", "Bea", "Cy", "mum"), gallery_id="g1", only=None):
    """A person's id is the position of their name in `names`."""
    identity = GalleryIdentity(gallery_id, [(np.arange(len(names)), list(names))])
    return Ownership(identity, only and frozenset(name.lower() for name in only))


def write_sidecar(path, rows, **ownership_options):
    """Run a new writer on one image, and return whether any sidecar was rewritten."""

    def read_sidecars():
        return {file: (file.stat().st_ino, file.read_bytes()) for file in Path().glob("*.xmp")}

    before = read_sidecars()
    SidecarWriter().write_image(str(path), rows, create_ownership(**ownership_options))
    return read_sidecars() != before


def approximate_area(box):
    return pytest.approx(np.divide(box, DISPLAY_IMAGE.size * 2), abs=1e-4)


def transpose_to_stored(image, orientation):
    return image.transpose(TRANSPOSITIONS[orientation]) if orientation > 1 else image


def save_image(path="a.jpg", orientation=1):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = orientation
    transpose_to_stored(DISPLAY_IMAGE, orientation).save(path, exif=exif.tobytes())
    return Path(path)


def compute_stored_area(box, orientation):
    """Return the normalized area of `box` in the transposed image, and that image's size."""
    mask = Image.new("1", DISPLAY_IMAGE.size)
    mask.paste(1, (box.left, box.top, box.left + box.width, box.top + box.height))
    mask = transpose_to_stored(mask, orientation)
    left, top, right, bottom = np.divide(mask.getbbox(), mask.size * 2)
    return (left, top, right - left, bottom - top), mask.size


def format_mwg_option(orientation=1, extra="", **boxes):
    regions = [extra] * bool(extra)
    for name, box in boxes.items():
        (left, top, w, h), size = compute_stored_area(box, orientation)
        area = f"X={left + w / 2},Y={top + h / 2},W={w},H={h},Unit=normalized"
        regions.append(f"{{Name={name},Type=Face,Area={{{area}}}}}")
    applied = "W={},H={},Unit=pixel".format(*size)
    return f"-RegionInfo={{AppliedToDimensions={{{applied}}},RegionList=[{','.join(regions)}]}}"


def format_microsoft_option(name, box, orientation=1):
    rectangle = "|, ".join(map(str, compute_stored_area(box, orientation)[0]))
    return f"-RegionInfoMP={{Regions=[{{PersonDisplayName={name},Rectangle={rectangle}}}]}}"
