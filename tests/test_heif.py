"""The HEIC reader agrees with libheif, which encodes these files and decodes the reference."""

import io
import struct
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from image_support import assert_variants_match_reference, create_reference_scene, encode_image
from PIL import ExifTags, Image

from facecli.errors import PhotoError
from facecli.media.decoding import decode_full_image
from facecli.media.metadata import read_capture_date, read_metadata

ENCODER_OPTIONS = {"quality": 92, "enc_params": {"preset": "ultrafast"}}


def encode_heic(image, orientation=1, **options):
    return encode_image(image, "HEIF", orientation, **ENCODER_OPTIONS | options)


def encode_10_bit_heic(image):
    samples = np.asarray(image).astype("<u2") * 257
    heif_file = pillow_heif.from_bytes(f"{image.mode};16", image.size, samples.tobytes())
    heif_file.save(file := io.BytesIO(), **ENCODER_OPTIONS)
    return file.getvalue()


def assert_pixels_match_libheif(content):
    reference = Image.open(io.BytesIO(content)).convert("RGBA")
    reference = Image.alpha_composite(Image.new("RGBA", reference.size, "white"), reference)
    image = decode_full_image(content).convert("RGB")
    assert image.size == reference.size
    assert cv2.absdiff(np.asarray(image), np.asarray(reference.convert("RGB"))).mean() < 1


@pytest.mark.parametrize(
    "options",
    [
        {"tile_size": 128},
        {"chroma": 444},
        {"chroma": 422},
        {"matrix_coefficients": 1, "full_range_flag": 0},
        {"matrix_coefficients": 9},
        {"matrix_coefficients": 0, "chroma": 444},
        {"save_nclx_profile": False},
        {"thumbnails": [64]},
    ],
)
def test_heif_reader_matches_libheif_for_each_encoding(options):
    assert_pixels_match_libheif(encode_heic(create_reference_scene(), **options))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heif_reader_crops_odd_size_at_each_orientation(orientation):
    image = create_reference_scene().crop((50, 40, 211, 143))
    assert_pixels_match_libheif(encode_heic(image, orientation))


def test_heif_reader_composites_alpha_onto_white_at_8_and_10_bits():
    image = create_reference_scene()
    assert_pixels_match_libheif(encode_10_bit_heic(image))
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    assert_pixels_match_libheif(encode_heic(image, 6))
    assert_pixels_match_libheif(encode_10_bit_heic(image))


def test_identify_reads_primary_image_of_tiled_10_bit_and_gray_heic(gallery):
    scene, other_image = create_reference_scene(), Image.new("RGB", (480, 320))
    variants = {
        "tiled": encode_heic(scene, 6, tile_size=128),
        "10-bit": encode_10_bit_heic(scene),
        "gray": encode_heic(scene.convert("L")),
        "second": encode_heic(other_image, save_all=True, append_images=[scene], primary_index=1),
    }
    Path("variants").mkdir()
    for label, content in variants.items():
        Path(f"variants/{label}.heic").write_bytes(content)
    assert_variants_match_reference(scene, len(variants))


def test_read_metadata_returns_heic_exif_and_xmp():
    exif, packet = Image.Exif(), b'<x:xmpmeta xmlns:x="adobe:ns:meta/"/>'
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:06:30 12:00:05"
    content = encode_heic(create_reference_scene(), exif=exif.tobytes(), xmp=packet)
    Path("image.heic").write_bytes(content)
    assert read_capture_date("image.heic") == "2019-06-30T12:00:05"
    assert read_metadata(Path("image.heic")).xmp == packet


def test_heif_reader_rejects_data_reference_to_another_file():
    content = bytearray(encode_heic(create_reference_scene()))
    payload_offset = content.index(b"iloc") + 4
    # The first item's data reference index follows its id and, from version 1, one more field.
    struct.pack_into(">H", content, payload_offset + (12 if content[payload_offset] else 10), 1)
    with pytest.raises(PhotoError, match="outside the file"):
        decode_full_image(bytes(content))
