"""Camera RAW files: previews, development, metadata, and pairs with a JPEG."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from image_support import convert_to_stored, create_reference_scene, encode_image
from PIL import ExifTags, Image
from raw_support import encode_dng
from support import compose_scene, get_sample_path, run_cli

from facecli.media.decoding import decode_full_image, read_exif

CAPTURE_DATE = "2019:06:30 12:00:05"
SIDECAR_WITH_REGION = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
    xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#">
<mwg-rs:Regions rdf:parseType="Resource"><mwg-rs:RegionList><rdf:Bag>
<rdf:li><rdf:Description mwg-rs:Name="Ada" mwg-rs:Type="Face">
<mwg-rs:Area stArea:x="0.27" stArea:y="0.4" stArea:w="0.25" stArea:h="0.45"/>
</rdf:Description></rdf:li>
</rdf:Bag></mwg-rs:RegionList></mwg-rs:Regions></rdf:Description></rdf:RDF></x:xmpmeta>"""


def encode_dated_jpeg(image, capture_date):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_date
    return encode_image(image, "JPEG", exif=exif.tobytes(), quality=92)


def test_identify_reports_full_image_box_from_preview_or_development(gallery):
    scene = compose_scene((960, 640), (get_sample_path("a"), 200, 260, 240))
    scene.save("reference.png")
    Path("raw").mkdir()
    for orientation in range(1, 9):
        stored_image = convert_to_stored(scene, orientation)
        blank_image = Image.new("RGB", stored_image.size, "gray")
        files = {
            "developed": encode_dng(stored_image, orientation=orientation),
            "preview": encode_dng(
                blank_image, preview=stored_image.reduce(2), orientation=orientation
            ),
        }
        for label, content in files.items():
            Path(f"raw/{label}-{orientation}.dng").write_bytes(content)
    Path("raw/square-preview.NEF").write_bytes(
        encode_dng(scene, preview=scene.crop((100, 0, 740, 640)))
    )
    Path("raw/no-extension").write_bytes(encode_dng(scene))
    reference_row, *rows = run_cli("identify", "reference.png", "raw").rows
    assert [row["name"] for row in rows] == ["person-a"] * 18
    for row in rows:
        assert row["box"] == pytest.approx(reference_row["box"], abs=12), row


def test_identify_decodes_detail_of_small_face_from_large_preview(gallery):
    preview = compose_scene((3900, 2600), (get_sample_path("a"), 80, 900, 2000))
    content = encode_dng(Image.new("RGB", (2600, 1736)), preview=preview)
    Path("image.dng").write_bytes(content)
    [row] = run_cli("identify", "image.dng").rows
    left, top, width, height = row["box"]
    assert row["name"] == "person-a"
    assert (left + width / 2, top + height / 2) == pytest.approx((600, 1335), abs=10)


@pytest.mark.parametrize("preview_factor", [1, 2, 8])
def test_decode_full_image_returns_default_crop_of_raw_file(preview_factor):
    scene = create_reference_scene()
    stored_image = convert_to_stored(scene, 8)
    content = encode_dng(stored_image, preview=stored_image.reduce(preview_factor), orientation=8)
    image = decode_full_image(content)
    assert image.size == scene.size
    assert np.corrcoef(np.ravel(image), np.ravel(scene))[0, 1] > 0.97


def test_raw_reader_ignores_preview_that_an_editor_cropped():
    scene, packet = create_reference_scene(), b'<rdf:Description crs:HasCrop="True"/>'
    image = decode_full_image(encode_dng(scene, preview=scene.crop((0, 0, 360, 240)), xmp=packet))
    assert np.corrcoef(np.ravel(image), np.ravel(scene))[0, 1] > 0.97


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
def test_xmp_region_of_raw_file_refers_to_stored_full_image(gallery):
    stored_image = convert_to_stored(create_reference_scene(), 6)
    Path("a.dng").write_bytes(
        encode_dng(stored_image, preview=stored_image.reduce(2), orientation=6)
    )
    Path("b.jpg").write_bytes(encode_image(create_reference_scene(), "JPEG", 6, quality=92))
    run_cli("identify", "a.dng", "b.jpg", "--xmp")
    command = ["exiftool", "-j", "-struct", "-RegionInfo", *sorted(Path().glob("*.xmp"))]
    raw_info, *_, jpeg_info = (
        tags["RegionInfo"] for tags in json.loads(subprocess.check_output(command))
    )
    assert raw_info["AppliedToDimensions"] == jpeg_info["AppliedToDimensions"]
    raw_area, jpeg_area = raw_info["RegionList"][0]["Area"], jpeg_info["RegionList"][0]["Area"]
    assert raw_area == pytest.approx(jpeg_area, abs=0.03)


def test_identify_reads_one_file_of_raw_and_jpeg_pair(gallery):
    scene = create_reference_scene()
    files = {
        "pair.DNG": encode_dng(scene, preview=scene, capture_date=CAPTURE_DATE),
        "pair.jpg": encode_dated_jpeg(scene, CAPTURE_DATE),
        "single.dng": encode_dng(scene, preview=scene, capture_date="2001:02:03 04:05:06"),
        "same-stem.dng": encode_dng(scene, preview=scene, capture_date="2010:01:01 00:00:00"),
        "same-stem.jpg": encode_dated_jpeg(scene, "2020:01:01 00:00:00"),
        "empty-jpeg.dng": encode_dng(scene, preview=scene),
        "empty-jpeg.jpg": b"",
    }
    Path("card").mkdir()
    for file_name, content in files.items():
        Path("card", file_name).write_bytes(content)
    result = run_cli("identify", "card", exit_code=1)
    assert {Path(path).name for path in result.get_column("path")} == set(files) - {"pair.DNG"}
    assert "1 RAW file" in result.stderr
    [summary] = run_cli("identify", "card/single.dng", "--summary").rows
    assert summary["first_taken"] == "2001-02-03T04:05:06"


def test_enroll_from_tags_reads_sidecar_of_paired_raw_file():
    scene = create_reference_scene()
    Path("card").mkdir()
    Path("card/pair.dng").write_bytes(encode_dng(scene, preview=scene))
    scene.save("card/pair.jpg")
    Path("card/pair.xmp").write_text(SIDECAR_WITH_REGION)
    rows = run_cli("enroll", "card", "--from-tags", "--gallery", "tags.gallery").rows
    enrolled = [(row["path"], row["name"]) for row in rows if row["status"] == "enrolled"]
    assert enrolled == [("card/pair.dng", "Ada")]


def test_read_exif_finds_capture_date_in_each_raw_container():
    def build_box(box_type, payload):
        return (8 + len(payload)).to_bytes(4) + box_type + payload

    scene, directory = create_reference_scene(), Image.Exif()
    directory[ExifTags.Base.DateTimeOriginal] = CAPTURE_DATE
    tiff_body = encode_dng(scene, capture_date=CAPTURE_DATE)[4:]
    canon_boxes = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48") + build_box(
        b"CMT2", directory.tobytes().removeprefix(b"Exif\0\0")
    )
    raf_header = b"FUJIFILMCCD-RAW".ljust(84) + (88).to_bytes(4)
    for content in (
        b"II*\0" + tiff_body,
        b"IIRO" + tiff_body,
        b"IIU\0" + tiff_body,
        build_box(b"ftyp", b"crx ") + build_box(b"moov", build_box(b"uuid", canon_boxes)),
        raf_header + encode_dated_jpeg(scene, CAPTURE_DATE),
    ):
        tags = read_exif(io.BytesIO(content)).get_ifd(ExifTags.IFD.Exif)
        assert tags[ExifTags.Base.DateTimeOriginal] == CAPTURE_DATE
