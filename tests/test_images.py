"""An image gives the same result in every format, mode, bit depth and orientation."""

import io
import struct
import zlib
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
from image_support import (
    STORING_TRANSPOSITIONS,
    assert_variants_match_reference,
    convert_to_stored,
    create_reference_scene,
    encode_image,
)
from PIL import Image, ImageCms
from raw_support import encode_dng
from support import box_contains_point, compose_scene, get_non_mated_path, get_sample_path, run_cli

from facecli.media.decoding import decode_full_image, open_reader
from facecli.media.image import DecodedImage

FORMAT_NAMES = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF")


@pytest.fixture
def scene():
    Path("variants").mkdir()
    return create_reference_scene()


def test_identify_reads_every_format_and_color_mode(gallery, scene):
    gray_16_bit = Image.fromarray(np.asarray(scene.convert("L")).astype(np.uint16) * 257)
    second_frame = compose_scene((480, 320), (get_non_mated_path(), 120, 300, 160))
    for extension in ("jpg", "heic", "avif", "webp", "tif", "bmp", "gif", "ppm"):
        scene.save(f"variants/plain.{extension}", quality=92 if extension != "tif" else None)
    scene.save("variants/progressive.jpg", progressive=True, quality=92)
    scene.convert("CMYK").save("variants/cmyk.jpg", quality=92)
    scene.save("variants/multi.jpg", "MPO", save_all=True, append_images=[second_frame], quality=92)
    scene.save("variants/animated.gif", save_all=True, append_images=[second_frame])
    for mode in ("RGBA", "LA", "L"):
        scene.convert(mode).save(f"variants/{mode}.png")
    Image.open("variants/plain.gif").save("variants/palette.png")
    scene.convert("L").save("variants/gray.pgm")
    for extension in ("png", "tif", "pgm"):
        gray_16_bit.save(f"variants/16-bit.{extension}")
    scene.save("variants/UPPER.JPG", quality=92)
    scene.save("variants/png-content.jpg", "PNG")
    scene.save("variants/heic-content.jpg", "HEIF", quality=92)
    scene.save("variants/no-extension", "JPEG", quality=92)
    assert_variants_match_reference(scene, 24)


def test_identify_rescales_values_that_do_not_span_their_dtype(gallery, scene):
    gray, color = np.asarray(scene.convert("L")) / 255, np.asarray(scene)[..., ::-1] / 255
    for bit_depth, extension in product((8, 10, 12, 14, 16), ("png", "tif")):
        for label, values in (("gray", gray), ("color", color)):
            samples = (values * (2**bit_depth - 1)).astype(np.uint16)
            cv2.imwrite(f"variants/{bit_depth}-{label}.{extension}", samples)
    for white_level in (1, 1.02, 1.5, 6, 255, 260):
        samples = np.float32(gray / gray.max() * white_level)
        Image.fromarray(samples).save(f"variants/float-{white_level}.tif")
    with_outliers = np.float32(gray)
    with_outliers[0, :3] = np.nan, np.inf, 5000
    Image.fromarray(with_outliers).save("variants/outliers.tif")
    Image.fromarray(np.float32(2 * gray - 1)).save("variants/signed.tif")
    uncompressed = (cv2.IMWRITE_TIFF_COMPRESSION, 1)
    cv2.imwrite("variants/float-color.tif", np.float32(color * 1.02), uncompressed)
    assert_variants_match_reference(scene, 29)


def test_identify_applies_every_exif_orientation(gallery, scene):
    for image_format, orientation in product(FORMAT_NAMES[:6], STORING_TRANSPOSITIONS):
        options = {} if image_format == "TIFF" else {"quality": 92}
        content = encode_image(scene, image_format, orientation, **options)
        Path(f"variants/{orientation}.{image_format}").write_bytes(content)
    assert_variants_match_reference(scene, 42)


def test_identify_finds_small_face_in_large_jpeg_at_every_orientation(gallery, scene):
    large_scene = compose_scene((4033, 3021), (get_sample_path("a"), 90, 700, 500))
    for orientation, restart_rows in product(range(1, 9), (0, 1)):
        options = {"quality": 92, "restart_marker_rows": restart_rows}
        content = encode_image(large_scene, "JPEG", orientation, **options)
        Path(f"variants/{orientation}-{restart_rows}.jpg").write_bytes(content)
    assert_variants_match_reference(large_scene, 16)


@pytest.mark.parametrize(
    ("mode", "options", "can_skip_rows"),
    [
        ("RGB", {"restart_marker_rows": 1}, True),
        ("RGB", {"restart_marker_rows": 2, "subsampling": "4:2:2"}, True),
        ("L", {"restart_marker_rows": 1}, True),
        ("RGB", {"restart_marker_blocks": 7}, False),
        ("RGB", {"restart_marker_rows": 1, "progressive": True}, False),
        ("RGB", {}, False),
    ],
)
def test_decode_rows_equals_same_rows_of_whole_jpeg(mode, options, can_skip_rows):
    noise = np.random.default_rng(0).integers(0, 256, (1001, 203, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save("noise.jpg", **options)
    with Path("noise.jpg").open("rb") as file:
        band = open_reader(file).decode_rows(range(700, 760), max_downscale_factor=1)
    pixels = band.buffer.read_region((0, 0, *band.buffer.size), 1)
    whole_image = Image.open("noise.jpg")
    whole_image.draft("RGB" if pixels.ndim == 3 else "L", None)
    assert (band.first_row > 0) == can_skip_rows
    assert np.array_equal(pixels[700 - band.first_row :][:60], np.asarray(whole_image)[700:760])


def test_reduced_jpeg_is_decoded_again_for_finer_pyramid_level():
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (64, 1000))
    image = DecodedImage(encode_image(Image.fromarray(stripes), "JPEG", restart_marker_rows=1))
    assert image.create_pyramid_level(4).pixels.std() < 5
    assert image.create_pyramid_level(2).pixels.std() > 100


def test_identify_ignores_malformed_exif(gallery, scene):
    header = b"Exif\0\0II*\0\x08\0\0\0"
    # Orientation 6, a resolution of type ASCII, and an Exif directory offset beyond the data.
    tags = [(0x0112, 3, 1, 6), (0x011A, 2, 3, 0x6261), (0x8769, 4, 1, 99999)]
    exif = header + struct.pack("<H", 3) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
    convert_to_stored(scene, 6).save("variants/bad-tags.jpg", exif=exif + bytes(4), quality=92)
    scene.save("variants/truncated-exif.jpg", exif=header + b"\x09", quality=92)
    for extension in ("jpg", "png", "webp"):
        scene.save(f"variants/invalid.{extension}", exif=b"Exif\0\0not a TIFF header", quality=92)
    assert_variants_match_reference(scene, 5)
    assert "Warning" not in run_cli("identify", "variants").stderr


def test_identify_reads_200_megapixel_jpeg(gallery):
    small_scene = compose_scene((2040, 1530), (get_sample_path("a"), 200, 600, 700))
    small_scene.convert("L").resize((16320, 12240), Image.Resampling.NEAREST).save("large.jpg")
    [row] = run_cli("identify", "large.jpg").rows
    assert row["name"] == "person-a"
    assert box_contains_point(row["box"], 4800, 5600)


@pytest.mark.parametrize("image_format", FORMAT_NAMES[:6])
def test_decode_full_image_returns_display_pixels_and_only_icc_profile(scene, image_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image = decode_full_image(encode_image(scene, image_format, 6, icc_profile=profile))
    assert (image.mode, image.size, image.info) == ("RGB", scene.size, {"icc_profile": profile})
    assert cv2.absdiff(np.asarray(image), np.asarray(scene)).mean() < 3


def test_decode_full_image_drops_profile_of_another_color_space(scene):
    cmyk_profile = bytes(16) + b"CMYK" + bytes(108)
    image = decode_full_image(encode_image(scene.convert("CMYK"), "JPEG", icc_profile=cmyk_profile))
    assert (image.mode, image.info) == ("RGB", {})


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_has_multiple_frames_is_true_for_animations_and_pages(scene, image_format):
    single = encode_image(scene, image_format)
    multiple = encode_image(scene, image_format, save_all=True, append_images=[scene.rotate(180)])
    assert not open_reader(io.BytesIO(single)).has_multiple_frames
    assert open_reader(io.BytesIO(multiple)).has_multiple_frames == (image_format != "MPO")


def test_identify_counts_every_type_of_skipped_file(gallery, scene):
    scene.save("variants/image.png")
    run_cli("enroll", "variants/image.png", "--name", "person-a", "--gallery", "variants/a.gallery")
    sidecar_names = ("image.png.xmp", "image.AAE", "image.png.supplemental-metadata.json")
    for file_name in (
        "a.pdf",
        "b.PDF",
        "c.json",
        "notes",
        "layers.psd",
        "clip.mp4",
        *sidecar_names,
    ):
        Path("variants", file_name).write_text("content")
    result = run_cli(
        "identify", "variants", "--index", "variants/faces.index", "--gallery", "variants/a.gallery"
    )
    assert result.get_column("name") == ["person-a"]
    assert "4 non-image files (2 .pdf, 1 .json, 1 without a suffix)" in result.stderr
    assert "1 image in an unsupported format (1 .psd)" in result.stderr
    assert "1 video" in result.stderr


def test_identify_reports_cause_of_each_bad_file_and_continues(gallery, scene):
    png, jpeg = encode_image(scene, "PNG"), encode_image(scene, "JPEG")
    oversized_chunk = b"IHDR" + struct.pack(">II", 60000, 60000) + png[24:29]
    oversized_png = png[:12] + oversized_chunk + zlib.crc32(oversized_chunk).to_bytes(4) + png[33:]
    cases = {
        "empty.jpg": (b"", "empty"),
        "text.jpg": (b"<html>Not found</html>", "not an image"),
        "header.jpg": (jpeg[:40], "truncated"),
        "oversized.png": (oversized_png, "260 megapixels"),
        "layers.PSD": (encode_image(scene, "TIFF"), "export it"),
        "camera.CR3": (b"\0\0\0\x18ftypcrx " + bytes(200), "damaged"),
        "unreadable.jpg": (jpeg, "permission denied"),
    }
    for image_format in FORMAT_NAMES:
        content = encode_image(scene, image_format)
        cases[f"half.{image_format}"] = (content[: len(content) // 2], "truncated")
    for file_name, (content, _) in cases.items():
        Path(file_name).write_bytes(content)
    Path("unreadable.jpg").chmod(0)
    paths = [*cases, "missing.jpg", get_sample_path("a")]
    result = run_cli("identify", *paths, exit_code=1, unprivileged=True)
    *error_rows, missing_row, valid_row = result.rows
    for row, (_, expected_cause) in zip(error_rows, cases.values(), strict=True):
        assert (row["status"], row["box"]) == ("error", None), row
        assert expected_cause in row["reason"], row
    assert "no such file" in missing_row["reason"]
    assert valid_row["name"] == "person-a"


def test_identify_never_crashes_or_misidentifies_on_corrupt_files(gallery, scene):
    random, paths = np.random.default_rng(0), []
    contents = {name: encode_image(scene, name) for name in (*FORMAT_NAMES, "PPM")}
    for extension, content in (contents | {"DNG": encode_dng(scene)}).items():
        for index in range(6):
            data = np.frombuffer(content, np.uint8).copy()
            data[random.integers(0, 60 * 3**index, 3) % len(data)] ^= 0x55
            paths.append(f"{index}.{extension}")
            data.tofile(paths[-1])
    result = run_cli("identify", *paths, exit_code=1)
    assert list(dict.fromkeys(result.get_column("path"))) == paths
    assert set(result.get_column("name")) == {"person-a", None}
