"""Properties of the mapping between stored and display coordinates, with Pillow as the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_support import convert_to_stored, encode_image
from PIL import Image

from facecli.media.decoding import decode_full_image
from facecli.media.orientation import NormalizedBox, Orientation
from facecli.media.raster import PillowBuffer, Raster

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
exif_values = st.integers(1, 8)
boxes = st.builds(NormalizedBox, *[st.floats(0, 1)] * 4)


@st.composite
def draw_noise_image(draw):
    shape = draw(st.integers(1, 24)), draw(st.integers(1, 24)), 3
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return Image.fromarray(random.integers(0, 256, shape, np.uint8))


@seeded
@given(exif_values, boxes)
def test_box_round_trips_between_stored_and_display(exif_value, box):
    orientation = Orientation.from_exif(exif_value)
    assert orientation.to_stored(orientation.to_display(box)) == pytest.approx(box)
    assert orientation.to_display(orientation.to_stored(box)) == pytest.approx(box)


@seeded
@given(exif_values, draw_noise_image(), st.sampled_from(["PNG", "TIFF"]))
def test_pixels_round_trip_through_file(exif_value, image, image_format):
    assert np.array_equal(decode_full_image(encode_image(image, image_format, exif_value)), image)


@seeded
@given(exif_values, draw_noise_image(), st.data())
def test_box_and_patch_select_same_pixels_as_display_crop(exif_value, image, data):
    side = data.draw(st.integers(1, min(image.size)))
    left, top = (data.draw(st.integers(0, length - side)) for length in image.size)
    expected = image.crop((left, top, left + side, top + side))
    orientation, stored_image = (
        Orientation.from_exif(exif_value),
        convert_to_stored(image, exif_value),
    )

    raster = Raster(PillowBuffer(stored_image), orientation, stored_image.size)
    assert np.array_equal(
        raster.warp_patch(np.array([[1.0, 0, left], [0, 1, top]]), side), expected
    )

    display_box = NormalizedBox(*np.divide((left, top, side, side), image.size * 2))
    x, y, width, height = np.multiply(
        orientation.to_stored(display_box), stored_image.size * 2
    ).round()
    stored_crop = stored_image.crop((x, y, x + width, y + height))
    assert np.array_equal(stored_crop, convert_to_stored(expected, exif_value))


@seeded
@given(
    draw_noise_image(), st.lists(st.sampled_from(["rotate", "mirror_x", "mirror_y"]), max_size=6)
)
def test_composed_rotations_and_mirrors_equal_applying_each(image, operations):
    orientation, expected = Orientation(), np.asarray(image)
    for operation in operations:
        if operation == "rotate":
            orientation, expected = orientation.rotate_counterclockwise(), np.rot90(expected)
        else:
            orientation = orientation.apply_mirror(horizontally=operation == "mirror_x")
            expected = np.flip(expected, axis=int(operation == "mirror_x"))
    assert np.array_equal(orientation.transform_pixels(np.asarray(image)), expected)
