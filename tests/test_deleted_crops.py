"""A crop that the user deletes from a group directory never gets that directory's name."""

from pathlib import Path

import pytest
from support import get_sample_path, resize_face, run_cli

from facecli import Recognizer


@pytest.fixture
def crops():
    """Group five images of one person, and return each image's crop by the image's number."""
    Path("images").mkdir()
    for number in range(1, 6):
        resize_face(get_sample_path("b", number)).save(f"images/{number}.png")
    Recognizer().group("images", out="who")
    [directory] = Path("who").glob("group-*")
    return {int(path.name[0]): path for path in directory.glob("*.jpg")}


def rename_group_directory(crops):
    directory = crops[1].parent.rename("who/Ada")
    return {number: directory / path.name for number, path in crops.items()}


def get_unnamed_numbers():
    rows = Recognizer().identify("images")
    return [int(Path(row.path).stem) for row in rows if row.name != "Ada"]


def test_enroll_rejects_crops_deleted_before_and_after_naming(crops):
    crops[1].unlink()
    crops = rename_group_directory(crops)
    assert "Rejected 1 face" in run_cli("enroll", "who").stderr
    assert get_unnamed_numbers() == [1]
    recognizer = Recognizer()
    recognizer.rename("Ada", "Ada Lovelace")
    crops[2].unlink()
    recognizer.enroll("who")
    recognizer.rename("Ada Lovelace", "Ada")
    assert get_unnamed_numbers() == [1, 2]
    assert recognizer.people() == [("Ada", 3)]


def test_restoring_a_crop_or_undoing_its_rejection_lasts(crops):
    crops, recognizer = rename_group_directory(crops), Recognizer()
    crops[1].rename("trash.jpg")
    crops[2].unlink()
    recognizer.enroll("who/Ada", name="Ada")
    assert get_unnamed_numbers() == [1, 2]
    Path("trash.jpg").rename(crops[1])
    recognizer.reject("Ada", "images/2.png", undo=True)
    recognizer.enroll("who")
    assert (get_unnamed_numbers(), recognizer.list_rejections("Ada")) == ([], [])


def test_deleted_crop_is_rejected_by_identity_when_its_image_has_moved(crops):
    rename_group_directory(crops)[1].unlink()
    Path("images/1.png").rename("images/9.png")
    Recognizer().enroll("who")
    assert get_unnamed_numbers() == [9]


def test_enrolling_one_crop_under_another_name_rejects_nothing(crops):
    crops[1].unlink()
    recognizer = Recognizer()
    recognizer.enroll(crops[2], name="Bob")
    assert recognizer.list_rejections("Bob") == []


def test_reject_removes_the_enrolled_crop_of_the_face_and_keeps_it_out(crops):
    rename_group_directory(crops)
    recognizer = Recognizer()
    recognizer.enroll("who")
    recognizer.reject("Ada", "images/3.png")
    statuses = [row.status for row in recognizer.enroll("who")]
    assert statuses == ["unchanged", "unchanged", "skipped", "unchanged", "unchanged"]
    assert get_unnamed_numbers() == [3]
