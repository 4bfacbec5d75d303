"""Helpers for tests that store one scene in many file formats and expect one result."""

import io

import pillow_heif
import pytest
from PIL import ExifTags, Image
from support import compose_scene, get_sample_path, run_cli

pillow_heif.register_heif_opener()

# For each EXIF orientation, the operation that converts display pixels to stored pixels.
STORING_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def create_reference_scene():
    return compose_scene((480, 320), (get_sample_path("a"), 120, 130, 120))


def convert_to_stored(image, orientation):
    return image.transpose(STORING_TRANSPOSITIONS[orientation]) if orientation > 1 else image.copy()


def encode_image(image, image_format, orientation=1, **options):
    """Return a file that viewers display as `image`, stored at the EXIF `orientation`."""
    if orientation > 1:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    convert_to_stored(image, orientation).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def assert_variants_match_reference(reference_image, expected_file_count):
    """Assert that each file in `variants` gives the name, score and box of `reference_image`."""
    reference_image.save("reference.png", compress_level=1)
    reference_row, *rows = run_cli("identify", "reference.png", "variants").rows
    box_tolerance = 0.05 * reference_row["box"][3]
    assert len(rows) == expected_file_count
    for row in rows:
        assert row["name"] == "person-a", row
        assert row["score"] == pytest.approx(reference_row["score"], abs=0.04), row
        assert row["box"] == pytest.approx(reference_row["box"], abs=box_tolerance), row
