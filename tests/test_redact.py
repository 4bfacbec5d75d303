"""`redact` on still images: who is hidden, what a copy contains, and where it is written."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from image_support import encode_image
from PIL import ExifTags, Image, ImageCms
from support import (
    PROBE_DIRECTORY,
    compose_scene,
    copy_files,
    get_non_mated_path,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli import FacecliError, Recognizer
from facecli.redaction.masks import Mask, Rectangle, apply_masks

FACE_X_BY_PERSON = {"a": 110, "b": 320, "non-mated": 530}


@pytest.fixture
def scene():
    """Write in/scene.png, which shows two enrolled people and a non-mated one."""
    paths = get_sample_path("a"), get_sample_path("b"), get_non_mated_path()
    faces = ((path, 90, x, 130) for path, x in zip(paths, FACE_X_BY_PERSON.values()))
    image = compose_scene((640, 260), *faces)
    Path("in").mkdir()
    image.save("in/scene.png")
    return image


def list_visible_people(scene, path="out/scene.png"):
    """Return whose face is unchanged in the copy, and assert that every other one is black."""
    original, copy = np.asarray(scene), np.asarray(Image.open(path).convert("RGB"))
    people = []
    for person, x in FACE_X_BY_PERSON.items():
        region = np.s_[110:165, x - 25 : x + 25]
        if np.array_equal(copy[region], original[region]):
            people.append(person)
        else:
            assert copy[region].max() < 16, person
    return people


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_redact_without_gallery_hides_whole_heads(scene):
    rows = run_cli("redact", "in", "--out", "out").rows
    assert {(row["status"], row["output"]) for row in rows} == {("redacted", "out/scene.png")}
    copy = np.asarray(Image.open("out/scene.png"))
    for x in FACE_X_BY_PERSON.values():  # with hair and ears, a sample head is 110 x 135 px here
        assert not copy[62:195, x - 52 : x + 52].any()
    is_changed = (copy != np.asarray(scene)).any(axis=2)
    assert not copy[is_changed].any() and is_changed.mean() < 0.6
    assert not Path("faces.gallery").exists()


def test_redact_replaces_copy_when_selection_changes(gallery, scene):
    for options, expected in [
        (["--keep-enrolled"], ["a", "b"]),
        (["--keep", "PERSON-B"], ["b"]),
        (["--only", "person-b"], ["a", "non-mated"]),
        ([], []),
    ]:
        rows = run_cli("redact", "in", "--out", "out", *options).rows
        assert list_visible_people(scene) == expected
        assert sum(row["status"] == "kept" for row in rows) == len(expected)
        assert list_files("out") == ["scene.png"]


def test_redact_applies_rejections(gallery, scene):
    run_cli("reject", "person-a", "in/scene.png")
    run_cli("redact", "in", "--out", "out", "--keep-enrolled")
    assert list_visible_people(scene) == ["b"]
    run_cli("redact", "in", "--out", "out", "--only", "person-a")
    assert "a" in list_visible_people(scene)


def test_redact_only_hides_near_misses_and_tiny_faces(gallery):
    # Blends with a non-mated face lower the person's score step by step, through the threshold.
    person, non_mated = Image.open(get_sample_path("a")), Image.open(get_non_mated_path())
    Path("in").mkdir()
    for percent in range(30, 80, 5):
        Image.blend(person, non_mated, percent / 100).save(f"in/{percent}.png")
    near_miss_paths = [
        row["path"]
        for row in run_cli("identify", "in").rows
        if row["status"] == "unknown"
        and row["candidates"][0]["name"] == "person-a"
        and row["score"] > row["threshold"] - 0.12
    ]
    assert near_miss_paths
    compose_scene((320, 240), (get_sample_path("a"), 15, 160, 120)).save("tiny.png")
    rows = run_cli(
        "redact", *near_miss_paths, "tiny.png", "--out", "out", "--only", "person-a"
    ).rows
    assert {row["status"] for row in rows} == {"redacted"}
    assert {row["path"] for row in rows if row["reason_code"] == "near_miss"} == {*near_miss_paths}
    assert not np.asarray(Image.open("out/tiny.png"))[114:128, 154:166].any()


def test_redact_reports_invalid_selection_before_writing(gallery_factory, scene):
    command = "redact", "in", "--out", "out"
    assert "faces.gallery" in run_expecting_error(*command, "--keep-enrolled")
    gallery_factory("sface")
    for option in ("--keep", "--only"):
        assert "persn-a" in run_expecting_error(*command, option, "person-b", option, "persn-a")
    assert "--only" in run_expecting_error(*command, "--only", "person-a", "--keep", "person-b")
    gallery_factory("eigenfaces")
    assert "too inaccurate" in run_expecting_error(*command, "--keep", "person-a")
    assert not Path("out").exists()


def test_redact_styles_leave_no_identity_at_any_face_size(gallery):
    Path("in").mkdir()
    for letter, width in zip("abcd", (28, 70, 200, 500)):
        face = get_sample_path(letter, 1), width, width + 40, width + 50
        compose_scene((2 * width + 80, 2 * width + 100), face).save(f"in/{letter}.jpg")
    shutil.copy(get_sample_path("e", 1), "in/e.png")  # the mask extends past every edge
    for style in ("solid", "pixelate", "blur"):
        run_cli("redact", "in", "--out", f"out/{style}", "--style", style)
    assert run_cli("identify", "in").get_column("status") == ["match"] * 5
    rows = run_cli("identify", "out").rows
    assert len({row["path"] for row in rows}) == 15
    assert all(row["name"] is None and (row["score"] or 0) < 0.3 for row in rows), rows


def test_apply_masks_never_uncovers_neighbor_within_visible_face():
    pixels = np.full((100, 200), 255, np.uint8)
    neighbor = Mask(face=Rectangle(90, 20, 150, 80), head=Rectangle(60, -10, 180, 90))
    apply_masks(pixels, [neighbor], [Rectangle(40, 20, 100, 80)], "solid")
    assert not pixels[20:80, 90:150].any()
    assert pixels[40:60, 50:90].all()
    assert not pixels[:18, 60:180].any()


def test_redact_copy_has_color_profile_and_no_other_metadata(scene):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "private-name"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "private-location"
    options = {"exif": exif.tobytes(), "xmp": b"<private-tag/>", "icc_profile": profile}
    secondary_image = {"save_all": True, "append_images": [scene], "comment": b"private-comment"}
    motion_photo = encode_image(scene, "MPO", **options, **secondary_image) + b"ftyp private-clip"
    Path("in/motion.jpg").write_bytes(motion_photo)
    Path("in/phone.heic").write_bytes(encode_image(scene, "HEIF", **options))
    Path("in/rotated.jpg").write_bytes(encode_image(scene, "JPEG", 6, icc_profile=profile))
    Path("in/scene.png").write_bytes(encode_image(scene, "PNG", **options))
    run_cli("redact", "in", "--out", "out")
    assert list_files("out") == ["motion.jpg", "phone.jpg", "rotated.jpg", "scene.png"]
    for path in Path("out").iterdir():
        content, copy = path.read_bytes(), Image.open(path)
        assert b"private" not in content and content.count(b"\xff\xd8\xff") <= 1
        assert (copy.size, copy.info["icc_profile"]) == (scene.size, profile)
        assert not copy.getexif() and not list_visible_people(scene, path)


def test_redact_converts_pixel_formats_and_refuses_multiple_frames(scene):
    scene.convert("CMYK").save("in/cmyk.jpg")
    Image.fromarray(np.asarray(scene.convert("L"), np.uint16) * 257).save("in/deep.tif")
    scene.convert("P").save("in/palette.gif")
    transparent = scene.convert("RGBA")
    transparent.putalpha(0)
    transparent.save("in/transparent.png")
    for name in ("animated.gif", "animated.png", "animated.webp", "pages.tif"):
        scene.save(f"in/{name}", save_all=True, append_images=[scene.rotate(180)])
    rows = run_cli("redact", "in", "--out", "out", exit_code=1).rows
    assert ["several frames" in row["reason"] for row in rows if not row["output"]] == [True] * 4
    names = ["cmyk.jpg", "deep.png", "palette.png", "scene.png"]
    assert list_files("out") == [*names, "transparent.png"]
    assert not any(list_visible_people(scene, f"out/{name}") for name in names)
    # Faces under transparent pixels are erased, not carried along.
    assert np.asarray(Image.open("out/transparent.png")).min() == 255


def test_redact_keeps_directory_structure_and_resolves_name_collisions():
    names = ["x/a/1.bmp", "x/a/1.png", "x/a/1.png.tif", "x/b/1.png", "y/1.png"]
    copy_files(dict.fromkeys(names, get_sample_path("a")))
    Path("empty").mkdir()
    for index, (inputs, expected) in enumerate(
        [
            (["x", "x/b/1.png"], ["a/1.bmp.png", "a/1.png", "a/1.png.png", "b/1.png"]),
            (["empty", "y"], ["y/1.png"]),
            (["x/b", "y"], ["b/1.png", "y/1.png"]),
            (["x/b/1.png", "y/1.png"], ["x/b/1.png", "y/1.png"]),
            (["x/a/1.bmp", "y/1.png"], ["1.bmp.png", "1.png"]),
        ]
    ):
        run_cli("redact", *inputs, "--out", f"out{index}")
        assert list_files(f"out{index}") == expected


def test_redact_skips_its_copies_in_output_directory_inside_input(scene):
    for _ in range(2):
        run_cli("redact", "in", "--out", "in/public")
        assert list_files("in") == ["public/scene.png", "scene.png"]


def test_redact_never_writes_to_originals(scene):
    original = Path("in/scene.png").read_bytes()
    copy_files({"other/scene.png": "in/scene.png"})
    Path("links").mkdir()
    Path("links/scene.png").symlink_to("../in/scene.png")
    Path("alias").symlink_to("in")
    assert "is an input directory" in run_expecting_error("redact", "in", "--out", "alias")
    for output_directory in ("in", "other", "links"):
        result = run_cli("redact", "in/scene.png", "--out", output_directory, exit_code=1)
        assert result.get_column("status") == ["error"]
        assert Path(output_directory, "scene.png").read_bytes() == original


def test_redact_removes_earlier_copy_of_failed_file_and_reports_orphans():
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abc"})
    assert "also holds" not in run_cli("redact", "in", "--out", "out").stderr
    Path("in/a.png").write_bytes(Path("in/a.png").read_bytes()[:2000])
    Path("in/c.png").unlink()
    result = run_cli("redact", "in", "--out", "out", exit_code=1)
    assert (result.rows[0]["status"], result.rows[0]["output"]) == ("error", None)
    assert list_files("out") == ["b.png", "c.png"]
    assert "also holds 1 media file" in result.stderr and "out/c.png" in result.stderr


def test_recognizer_redact_writes_copies_of_in_memory_images(gallery, scene):
    content = io.BytesIO((PROBE_DIRECTORY / "person-b.png").read_bytes())
    inputs, reported_rows = [np.asarray(scene), content, Image.new("RGB", (64, 64))], []
    with Recognizer() as recognizer:
        rows = recognizer.redact(inputs, out="out", keep="person-b", on_row=reported_rows.append)
        assert [row.status for row in recognizer.redact("a\0b.jpg", out="out")] == ["error"]
        with pytest.raises(FacecliError, match="style"):
            recognizer.redact(inputs, out="out", style="emoji")
    assert rows == reported_rows and rows[-1].status == "no_face"
    assert [row.name for row in rows if row.status == "kept"] == ["person-b"] * 2
    assert list_files("out") == ["picture 1.jpg", "picture 2.jpg", "picture 3.jpg"]
