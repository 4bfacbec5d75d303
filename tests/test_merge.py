"""`enroll OTHER.gallery`: merging another gallery's people and corrections."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    PERSON_NAMES,
    copy_files,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)

from facecli import FacecliError, Recognizer

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
SELECT_IMAGES = (
    "SELECT name, digest, path, doubt FROM photos JOIN people ON people.id = person ORDER BY 1, 2"
)


def enroll_samples(recognizer, name, letter, numbers=(1, 2)):
    recognizer.enroll([get_sample_path(letter, number) for number in numbers], name=name)


def identify_names(recognizer, *paths):
    return [row.name for row in recognizer.identify(list(paths))]


@pytest.mark.parametrize("fixture", ["v1-sface", "v1-eigenfaces", "v2-sface", "v2-eigenfaces"])
def test_merge_reads_each_released_gallery_without_writing_to_it(fixture):
    source = Path(shutil.copy(FIXTURE_DIRECTORY / f"{fixture}.gallery", "other.gallery"))
    content, modification_time = source.read_bytes(), source.stat().st_mtime_ns
    assert set(run_cli("enroll", source).get_column("status")) == {"enrolled"}
    assert execute_sql(SELECT_IMAGES) == execute_sql(SELECT_IMAGES, gallery=source)
    recognizer = Recognizer()
    assert {row.status for row in recognizer.enroll(source)} == {"unchanged"}
    probes = get_sample_path("a"), get_sample_path("b"), get_non_mated_path()
    assert identify_names(recognizer, *probes) == ["person-a", "person-b", None]
    assert (source.read_bytes(), source.stat().st_mtime_ns) == (content, modification_time)
    assert sorted(path.name for path in Path().iterdir()) == ["faces.gallery", "other.gallery"]


def test_merge_converts_to_the_target_encoder_and_finds_a_gallery_by_its_header(gallery):
    gallery.rename("backup.db")
    run_cli("enroll", "backup.db", "--encoder", "eigenfaces")
    assert get_photo_counts() == dict.fromkeys(PERSON_NAMES, 5)
    assert Recognizer().overview().encoder == "eigenfaces"
    probes = [get_sample_path(name[-1], 1) for name in PERSON_NAMES]
    assert identify_names(Recognizer(), *probes) == PERSON_NAMES


def test_merge_applies_the_identity_checks_unless_forced():
    target, other = Recognizer(), Recognizer("other.gallery")
    for name, letter in (("Ada", "a"), ("Bob", "b"), ("Cy", "c")):
        enroll_samples(target, name, letter, (1, 2, 3))
    enroll_samples(other, "ADA", "a", (3, 4))
    enroll_samples(other, "Bob", "d")  # a namesake
    enroll_samples(other, "Cyrus", "c", (3, 4))  # Cy under another name
    enroll_samples(other, "Eve", "e")
    other.reject("Bob", get_sample_path("b"))
    rows = run_cli("enroll", "other.gallery", exit_code=1).rows
    assert [row["status"] for row in rows] == [
        *["unchanged", "enrolled"],
        *["skipped"] * 4,
        *["enrolled"] * 2,
    ]
    assert "does not match Bob" in rows[2]["reason"]
    assert "it shows Cy," in rows[4]["reason"]
    assert dict(target.people()) == {"Ada": 4, "Bob": 3, "Cy": 3, "Eve": 2}
    assert target.list_rejections("Bob") == []
    target.enroll("other.gallery", force=True)
    assert dict(target.people()) == {"Ada": 4, "Bob": 5, "Cy": 3, "Cyrus": 2, "Eve": 2}


def test_merge_copies_rejections_and_exclusions_under_the_current_name():
    target, other = Recognizer(), Recognizer("other.gallery")
    enroll_samples(target, "Ada", "a")
    target.rename("Ada", "Ada King")
    other.enroll(
        [get_sample_path("a", number) for number in (2, 3, 4)], name="Ada", encoder="eigenfaces"
    )
    other.remove("Ada", photo=get_sample_path("a", 4))
    other.reject("Ada", get_sample_path("a"))
    for _ in range(2):
        assert all(target.enroll("other.gallery"))
    assert target.people() == [("Ada King", 3)]
    assert len(target.list_rejections("Ada King")) == 1
    resize_face(get_sample_path("a")).save("resized.jpg")
    rows = target.identify([get_sample_path("a"), "resized.jpg"])
    assert [(row.name, row.reason_code) for row in rows] == [(None, "rejected")] * 2
    assert target.enroll(get_sample_path("a", 4), name="Ada King")[0].status == "skipped"


def test_merge_reports_conflicting_corrections_and_keeps_those_of_the_target():
    target = Recognizer()
    enroll_samples(target, "Ada", "a", (1, 2, 3, 4))
    copy_files({"other.gallery": "faces.gallery"})
    Recognizer("other.gallery").reject("Ada", get_sample_path("a", 1))
    target.reject("Ada", get_sample_path("a", 2))
    target.remove("Ada", photo=get_sample_path("a", 3))
    images = execute_sql(SELECT_IMAGES)
    reasons = [row.reason for row in target.enroll("other.gallery") if not row]
    expected_causes = ["was rejected as Ada", "was removed from Ada", "but enrolled here"]
    assert all(cause in reason for cause, reason in zip(expected_causes, reasons, strict=True))
    assert execute_sql(SELECT_IMAGES) == images
    assert len(target.list_rejections("Ada")) == 1


def test_merge_skips_a_damaged_crop_and_refuses_unusable_inputs():
    enroll_samples(Recognizer("other.gallery"), "Ada", "a")
    execute_sql("UPDATE photos SET crop = x'ffd8' WHERE id = 1", gallery="other.gallery")
    statuses = run_cli("enroll", "other.gallery", exit_code=1).get_column("status")
    assert statuses == ["error", "enrolled"]
    assert "into itself" in run_expecting_error("enroll", "faces.gallery")
    copy_files({"image.gallery": get_sample_path("a"), "empty.gallery": "faces.gallery"})
    Recognizer("empty.gallery").remove("Ada")
    for inputs, options, cause in (
        ("missing.gallery", {}, "does not exist"),
        ("image.gallery", {}, "not a facecli gallery"),
        ("empty.gallery", {}, "nothing to merge"),
        ("other.gallery", {"name": "Bob"}, "is a gallery"),
        (["other.gallery", get_sample_path("b")], {}, "is a gallery"),
    ):
        with pytest.raises(FacecliError, match=cause):
            Recognizer("new.gallery").enroll(inputs, **options)
    assert not Path("new.gallery").exists()


def test_merge_does_not_roll_back_an_interrupted_write(gallery):
    crashing_script = (
        "import os, sqlite3; db = sqlite3.connect('faces.gallery'); "
        "db.execute('PRAGMA cache_size = 1'); "
        "db.execute('UPDATE photos SET crop = zeroblob(9000)'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", crashing_script], check=True)
    content = gallery.read_bytes()
    assert "interrupted write" in run_expecting_error("enroll", gallery, "-g", "new.gallery")
    assert gallery.read_bytes() == content
