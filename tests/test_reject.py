"""Rejections: a face that is not a given person never gets that person's name."""

from pathlib import Path

import pytest
from PIL import Image
from support import (
    PEOPLE_DIRECTORY,
    compose_scene,
    copy_files,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)
from video_support import write_video

from facecli import FacecliError, Recognizer


def identify_names(*paths, **options):
    with Recognizer() as recognizer:
        return [row.name for row in recognizer.identify(list(paths), **options)]


def test_rejection_holds_in_identify_and_verify_until_undone(gallery_per_encoder):
    options = ("--threshold", "0", "--index", "faces.index")
    assert run_cli("identify", get_sample_path("b"), *options).get_column("name") == ["person-b"]
    [row] = run_cli("reject", "PERSON-B", get_sample_path("b")).rows
    assert (row["status"], row["name"]) == ("rejected", "person-b")
    copy_files({"moved.png": get_sample_path("b")})
    resize_face(get_sample_path("b")).save("resized.jpg")
    rows = run_cli(
        "identify", "moved.png", "resized.jpg", get_sample_path("b", 1), "--index", "faces.index"
    ).rows
    assert [(row["name"], row["reason_code"]) for row in rows] == [
        (None, "rejected"),
        (None, "rejected"),
        ("person-b", None),
    ]
    assert run_cli("identify", get_sample_path("b"), *options).get_column("name") != ["person-b"]
    with Recognizer() as recognizer:
        for image in (get_sample_path("b"), "resized.jpg"):
            row = recognizer.verify("person-b", image, threshold=0)
            assert (row.status, row.reason_code) == ("no_match", "rejected")
    assert run_cli("reject", "person-b", "moved.png", "--undo").get_column("status") == ["restored"]
    assert identify_names(get_sample_path("b"), "resized.jpg") == ["person-b"] * 2


def test_rejection_competes_with_the_person_for_other_faces():
    recognizer = Recognizer()
    recognizer.enroll([get_sample_path("a", 1), get_sample_path("a", 2)], name="Ada")
    probes = get_sample_path("b", 1), get_sample_path("b", 2), get_sample_path("a")
    assert identify_names(*probes, threshold=-1) == ["Ada"] * 3
    recognizer.reject("Ada", get_sample_path("b"))
    assert identify_names(*probes, threshold=-1) == [None, None, "Ada"]


def test_rejected_face_goes_to_the_other_person_of_an_ambiguous_pair():
    recognizer = Recognizer()
    for name in ("Ada", "Twin"):
        recognizer.enroll([get_sample_path("a", 1), get_sample_path("a", 2)], name=name, force=True)
    assert identify_names(get_sample_path("a")) == [None]
    recognizer.reject("Ada", get_sample_path("a"))
    assert identify_names(get_sample_path("a")) == ["Twin"]
    assert recognizer.verify("Twin", get_sample_path("a"))


def test_reject_selects_the_nearest_or_the_numbered_face(gallery):
    compose_scene(
        (640, 320), (get_sample_path("b"), 120, 160, 160), (get_sample_path("a"), 100, 480, 160)
    ).save("pair.png")
    recognizer = Recognizer()
    recognizer.reject("person-a", "pair.png", face=1)
    assert identify_names("pair.png") == ["person-b", "person-a"]
    recognizer.reject("person-a", ["pair.png", "pair.png"])
    assert identify_names("pair.png") == ["person-b", None]
    assert len(recognizer.list_rejections("person-a")) == 2
    recognizer.reject("person-a", "pair.png", face=2, undo=True)
    assert identify_names("pair.png") == ["person-b", "person-a"]
    Path("pair.png").unlink()
    assert [row.status for row in recognizer.reject("person-a", "pair.png", undo=True)] == [
        "restored"
    ]
    assert recognizer.list_rejections("person-a") == []


def test_rejection_holds_in_videos_and_watch(gallery):
    write_video("door.mp4", (1.2, (get_sample_path("a"), 240)))
    recognizer = Recognizer()
    assert identify_names("door.mp4") == ["person-a"]
    recognizer.reject("person-a", "door.mp4")
    for rows in (recognizer.identify("door.mp4"), recognizer.watch("door.mp4")):
        assert [(row.name, row.reason_code) for row in rows] == [(None, "rejected")]


def test_rejection_removes_the_tag_and_link_and_holds_in_group(gallery):
    copy_files({"images/a.png": get_sample_path("a")})
    recognizer = Recognizer()
    assert identify_names("images", xmp=True, link="albums") == ["person-a"]
    assert list(Path("albums").glob("person-a/*.png"))
    recognizer.reject("person-a", "images/a.png")
    assert identify_names("images", xmp=True, link="albums") == [None]
    assert not list(Path("albums").glob("person-a/*.png"))
    assert not any("person-a" in path.read_text() for path in Path("images").glob("*.xmp"))
    assert [row.reason_code for row in recognizer.group("images")] == ["rejected"]


def test_reject_reports_one_row_for_each_unusable_input(gallery):
    Path("damaged.png").write_bytes(get_sample_path("a").read_bytes()[:200])
    Image.new("RGB", (200, 200)).save("blank.png")
    inputs = "damaged.png", "missing.png", PEOPLE_DIRECTORY, "blank.png", get_sample_path("a")
    statuses = run_cli("reject", "person-a", *inputs, exit_code=1).get_column("status")
    assert statuses == ["error", "error", "error", "no_face", "rejected"]
    recognizer = Recognizer()
    assert "no face 2" in recognizer.reject("person-a", get_sample_path("a"), face=2)[0].reason
    assert recognizer.reject("person-a", get_sample_path("b"), undo=True)[0].status == "skipped"
    assert "not enrolled" in run_expecting_error("reject", "Nobody", get_sample_path("a"))
    with pytest.raises(FacecliError, match="empty"):
        recognizer.reject("person-a", [])


def test_rejection_follows_rename_merge_and_a_change_of_encoder(gallery_factory):
    gallery_factory("eigenfaces")
    resize_face(get_sample_path("a")).save("resized.jpg")
    recognizer = Recognizer()
    recognizer.reject("person-a", get_sample_path("a"))
    recognizer.rename("person-a", "Ada")
    recognizer.rename("Ada", "person-b", force=True)
    recognizer.train(encoder="sface")
    [row] = recognizer.identify("resized.jpg")
    assert (row.reason_code, row.candidates[0].name) == ("rejected", "person-b")


def test_rejecting_an_enrolled_image_removes_it_and_keeps_it_out(gallery_per_encoder):
    recognizer = Recognizer()
    recognizer.enroll(get_non_mated_path(), name="person-a", force=True)
    [row] = recognizer.reject("person-a", get_non_mated_path())
    assert "removed" in row.reason
    [row] = recognizer.enroll(get_non_mated_path(), name="person-a")
    assert (row.status, "rejected" in row.reason) == ("skipped", True)
    assert len(recognizer.photos("person-a")) == 5
    assert (
        recognizer.enroll(get_non_mated_path(), name="person-a", force=True)[0].status == "enrolled"
    )
    assert identify_names(get_non_mated_path()) == ["person-a"]


def test_rejection_outlasts_the_last_image_until_remove():
    recognizer = Recognizer()
    recognizer.enroll(get_sample_path("a"), name="Ada")
    recognizer.reject("Ada", get_sample_path("a"))
    assert get_photo_counts() == {}
    assert (
        recognizer.enroll(get_sample_path("a"), name="Ada", encoder="eigenfaces")[0].status
        == "skipped"
    )
    assert recognizer.remove("Ada") == 0
    assert recognizer.enroll(get_sample_path("a"), name="Ada")[0].status == "enrolled"


def test_list_shows_rejections_apart_and_remove_erases_them(gallery):
    before = run_cli("list", "person-a", output_format="tsv").stdout
    Recognizer().reject("person-a", get_non_mated_path())
    result = run_cli("list", "person-a", output_format="tsv")
    assert (result.stdout, str(get_non_mated_path()) in result.stderr) == (before, True)
    assert run_cli("list", "person-a", "--rejected").get_column("path") == [
        str(get_non_mated_path())
    ]
    [(digest, embedding, crop)] = execute_sql("SELECT digest, embedding, crop FROM rejections")
    run_cli("remove", "person-a")
    for trace in (b"person-a", digest, embedding[:32], crop[-64:]):
        assert trace not in gallery.read_bytes()
