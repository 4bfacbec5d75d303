"""The `group` command and `--summary` across model changes, copies and repeated faces."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from group_support import create_archive, find_crop, list_crops
from PIL import Image, ImageEnhance, ImageOps, PngImagePlugin
from support import PROJECT_ROOT, compose_scene, copy_files, get_sample_path, resize_face, run_cli

from facecli import Recognizer
from facecli.clustering.group_state import find_deleted_faces

F32 = {"FACECLI_PRECISION": "f32"}


def add_metadata(path, comment):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", comment)
    Image.open(path).copy().save(path, pnginfo=metadata)


def save_with_capture_time(image, path, second):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = f"2024:05:01 10:00:{second:02}"
    image.save(path, exif=exif, quality=92)


def test_group_keeps_deletions_through_moves_metadata_edits_and_a_precision_change():
    create_archive()
    run_cli("group", "images", "--out", "who")
    shutil.rmtree(find_crop("c1").parent)
    for stem in ("a1", "a2", "b1"):
        find_crop(stem).unlink()
    expected = list_crops()
    Path("images").rename("moved")
    for stem in ("a1", "a3"):  # with the same model, even a new name is followed
        add_metadata(Path(f"moved/{stem}.png").rename(f"moved/renamed-{stem}.png"), "first")
    copy_files({"moved/copy.png": "moved/a2.png"})
    run_cli("group", "moved", "--out", "who")
    assert list_crops() == expected
    for stem in ("b1", "b2", "pair4"):
        add_metadata(f"moved/{stem}.png", "second")
    run_cli("group", "moved", "--out", "who", env=F32)
    assert list_crops() == expected


@pytest.mark.parametrize("directory", ["images", "moved"])
def test_group_keeps_the_deletions_of_version_2_0_0_with_other_embeddings(directory):
    """In the fixture, c's group, a2 and b's pair4 were deleted before the last run, pair5 after."""
    create_archive()
    Path("images").rename(directory)
    shutil.copytree(PROJECT_ROOT / "tests/fixtures/v2-groups", "who")
    expected = list_crops()
    assert expected == {
        "Ada": "a1 a3 pair4",
        "group-001": "b1 b2 b3 pair5",
        "group-004": "d1 d2 d3",
    }
    run_cli("group", directory, "--out", "who", env=F32)
    assert list_crops() == expected
    copy_files({f"{directory}/c4.png": get_sample_path("d", 4)})
    table = run_cli("group", directory, "--out", "who", output_format="table").stdout
    assert list_crops() == expected | {"group-004": "c4 d1 d2 d3"}
    assert all(name in table for name in expected)
    [deleted] = find_deleted_faces(Path("who"))["Ada"]
    assert (Path(deleted.path).name, deleted.identity.box.left < 100) == ("pair5.png", True)


@pytest.fixture
def takeout():
    """Two images of a and one of b, each with an identical copy and two edited ones."""
    for label in ("a1", "a2", "b1"):
        image = compose_scene((400, 360), (get_sample_path(label[0], label[1]), 140, 200, 180))
        Path("takeout/album").mkdir(parents=True, exist_ok=True)
        save_with_capture_time(image, f"takeout/{label}.jpg", int(label[1]))
        copy_files({f"takeout/album/{label}.jpg": f"takeout/{label}.jpg"})
        edited = ImageEnhance.Contrast(image.crop((30, 20, 380, 350))).enhance(1.2)
        save_with_capture_time(edited, f"takeout/{label}-edited.jpg", int(label[1]))
        ImageOps.scale(image, 0.6).save(f"takeout/{label}-sent.jpg", quality=70)


def test_group_counts_copies_once_with_and_without_an_index(takeout):
    rows = run_cli("group", "takeout", "--out", "who").rows
    assert {(Path(row["path"]).name[0], row["group"]) for row in rows} == {("a", 1), ("b", None)}
    assert sum(bool(row["duplicate_of"]) for row in rows) == 6
    assert len(list(Path("who").rglob("*.jpg"))) == 2
    for _ in range(2):
        assert run_cli("group", "takeout", "--out", "who", "--index", "i").rows == rows
    assert len(list(Path("who").rglob("*.jpg"))) == 2


def test_summary_counts_copies_once_and_burst_shots_separately(takeout, gallery):
    for second in (1, 2):  # too similar to tell apart by their pixels
        save_with_capture_time(
            resize_face(get_sample_path("c", 1), 140 + second), f"takeout/{second}.jpg", second
        )
    copy_files({f"takeout/d{number}.png": get_sample_path("d", number) for number in range(1, 6)})
    expected = {"person-a": 2, "person-b": 1, "person-c": 2, "person-d": 5}
    with Recognizer(gallery) as recognizer:
        for index in (None, "i", "i"):
            rows = list(recognizer.identify("takeout", index=index))
            assert {p.name: p.count for p in recognizer.summary(rows)} == expected
    assert "embedding" not in json.dumps(dataclasses.asdict(rows[0])) + repr(rows[0])


def test_group_merges_a_photo_strip_and_a_mirror_image_but_not_two_people():
    copy_files({f"in/{p}{n}.png": get_sample_path(p, n) for p in "ab" for n in (1, 2)})
    strip = [(get_sample_path("a", n), 100, 160 * n - 380, 100) for n in (3, 4, 5)]
    compose_scene((700, 200), *strip, (get_sample_path("c", 1), 100, 590, 100)).save("in/strip.png")
    ImageOps.mirror(resize_face(get_sample_path("b", 4), 70)).save("reflection.png")
    mirror = (get_sample_path("b", 3), 100, 100, 100), ("reflection.png", 100, 280, 100)
    compose_scene((400, 200), *mirror).save("in/mirror.png")
    assert run_cli("group", "in").get_column("group") == [1, 1, 2, 2, 2, 2, 1, 1, 1, None]


def test_rejected_face_stays_out_of_the_persons_directory():
    create_archive()
    run_cli("group", "images", "--out", "who")
    find_crop("d1").parent.rename("who/Dan")
    find_crop("d3").unlink()
    run_cli("enroll", "who")
    rows = run_cli("group", "images", "--out", "who", "--min-faces", 1).rows
    assert [row["name"] for row in rows if "images/d" in row["path"]] == ["Dan", "Dan", None]
    assert list_crops()["Dan"] == "d1 d2"
    assert not list(Path("who").rglob("d3-*"))


def save_borderline_reference(path, probe_paths):
    """Occlude an image of d by the narrowest band at which none of `probe_paths` matches it."""
    for bottom in range(58, 72):
        image = Image.open(get_sample_path("d", 1)).convert("L")
        image.paste(40, (10, 40, 82, bottom))
        with Recognizer(None) as recognizer:
            assert all(recognizer.enroll(image, name="Dan", force=True))
            if not any(recognizer.identify(probe_paths)):
                return image.save(path)
    raise AssertionError("every occluded reference still matches")


def test_page_suggests_the_enrolled_person_until_a_face_is_rejected():
    save_borderline_reference("occluded.png", [get_sample_path("d", n) for n in (2, 3, 4)])
    run_cli("enroll", "occluded.png", "--name", "Dan", "--force")
    copy_files({f"in/{p}{n}.png": get_sample_path(p, n) for p in "ad" for n in (2, 3, 4)})
    run_cli("group", "in", "--out", "who")
    sections = Path("who/index.html").read_text().split("<section")
    [section] = [section for section in sections if "Probably" in section]
    assert "Probably <b>Dan</b>" in section and "in/d2.png" in section
    run_cli("reject", "Dan", "in/d2.png")
    run_cli("group", "in", "--out", "who")
    assert "Probably" not in Path("who/index.html").read_text()
