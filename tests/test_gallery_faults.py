"""Gallery changes under refused permissions, competing writers, full disks and wrong labels."""

import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from support import copy_files, execute_sql, get_photo_counts, get_sample_path, start_cli

from facecli import FacecliError, Recognizer
from facecli.database import Database
from facecli.enrollment import enroll as enrollment


def test_enroll_creates_a_gallery_where_chmod_is_refused(monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", raise_permission_error)
    assert Recognizer().enroll(get_sample_path("a"), name="Ada")[0].status == "enrolled"


def test_writer_reports_that_it_waits_for_another_writer(gallery):
    with closing(sqlite3.connect(gallery, isolation_level=None)) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        process = start_cli("rename", "person-a", "Ada")
        assert b"Waiting for another process" in process.stderr.readline()
    process.communicate(timeout=120)
    assert process.returncode == 0
    assert "Ada" in get_photo_counts()


@pytest.mark.parametrize("image", [None, get_sample_path("a", 1)], ids=["person", "image"])
def test_remove_can_be_repeated_after_vacuum_fails(gallery, monkeypatch, image):
    def raise_disk_full_error(database):
        raise database._create_access_error("database or disk is full")

    recognizer = Recognizer()
    with monkeypatch.context() as patch, pytest.raises(FacecliError, match="repeat the same"):
        patch.setattr(Database, "vacuum", raise_disk_full_error)
        recognizer.remove("person-a", photo=image)
    assert execute_sql("PRAGMA freelist_count") != [(0,)]
    assert recognizer.remove("person-a", photo=image) == 0
    assert execute_sql("PRAGMA freelist_count") == [(0,)]
    with pytest.raises(FacecliError, match=r"not enrolled|not one of"):
        recognizer.remove("person-a", photo=image)


@pytest.mark.parametrize(
    ("encoder", "file_name", "batch_size"),
    [
        ("sface", "{number}.png", 48),
        ("sface", "{letter}{number}.png", 48),
        ("sface", "{number}.png", 2),
        ("eigenfaces", "{number}.png", 48),
    ],
)
def test_enroll_accepts_directories_that_were_swapped_back(
    monkeypatch, encoder, file_name, batch_size
):
    monkeypatch.setattr(enrollment, "VALIDATION_BATCH_SIZE", batch_size)
    for name, letter in {"Ada": "b", "Bob": "a", "Cy": "c", "Di": "d", "Ed": "e"}.items():
        copy_files(
            {
                f"people/{name}/{file_name.format(letter=letter, number=number)}": get_sample_path(
                    letter, number
                )
                for number in range(1, 6)
            }
        )
    recognizer = Recognizer()
    recognizer.enroll("people", encoder=encoder)
    for old, new in (("Ada", "swap"), ("Bob", "Ada"), ("swap", "Bob")):
        Path("people", old).rename(Path("people", new))
    rows = recognizer.enroll("people")
    assert [row.status for row in rows] == ["enrolled"] * 10 + ["unchanged"] * 15
    assert dict(recognizer.people()) == dict.fromkeys(["Ada", "Bob", "Cy", "Di", "Ed"], 5)
    assert [
        row.name for row in recognizer.identify([get_sample_path("a", 1), get_sample_path("b", 1)])
    ] == [
        "Ada",
        "Bob",
    ]


def test_enroll_accepts_a_roster_whose_names_were_swapped_back():
    recognizer = Recognizer()
    for names in (("Bob", "Ada"), ("Ada", "Bob")):
        lines = [
            f"{name},{get_sample_path(letter, number)}"
            for name, letter in zip(names, "ab")
            for number in (1, 2, 3)
        ]
        Path("roster.csv").write_text("\n".join(["name,photo", *lines]))
        assert [row.status for row in recognizer.enroll("roster.csv")] == ["enrolled"] * 6
    assert [
        row.name for row in recognizer.identify([get_sample_path("a"), get_sample_path("b")])
    ] == ["Ada", "Bob"]


def test_large_enrollment_reports_rows_as_they_are_saved(monkeypatch):
    monkeypatch.setattr(enrollment, "MAX_INPUT_ORDER_IMAGE_COUNT", 3)
    monkeypatch.setattr(enrollment, "SAVE_INTERVAL_SECONDS", -1)
    copy_files(
        {"people/Ada/1.png": get_sample_path("a", 1)}
        | {f"people/Bob/{number}.png": get_sample_path("b", number) for number in (1, 2, 3)}
    )
    reported = []

    def record_row(row):
        reported.append((row.name, *execute_sql("SELECT count(*) FROM photos")[0]))

    rows = Recognizer().enroll("people", on_row=record_row)
    assert reported == [("Bob", 3)] * 3 + [("Ada", 4)]
    assert [row.name for row in rows] == ["Ada", "Bob", "Bob", "Bob"]


def write_damaged_images(directory):
    """Write PNG files that each fail at another stage of decoding, and return their paths."""
    content = get_sample_path("a").read_bytes()
    start = content.index(b"IDAT") - 4
    pixels = content[start + 8 : start + 8 + int.from_bytes(content[start : start + 4])]

    def create_chunk(chunk_type, data):
        return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)

    variants = {
        "empty": b"",
        "truncated-header": content[:20],
        "truncated-pixels": content[:400],
        "chunk-type": content[:start] + create_chunk(b"IDAT", pixels[:300]) + b"\xff" * 400,
        "pixels": content[: start + 40] + b"\xff" * 200 + content[start + 240 :],
    }
    for name, variant in variants.items():
        Path(directory, f"{name}.png").write_bytes(variant)
    Path(directory, "dangling.png").symlink_to("missing.png")
    return {str(Path(directory, f"{name}.png")) for name in variants}


def test_damaged_images_stop_no_command_that_reads_a_dataset():
    copy_files(
        {
            f"people/{letter}/{number}.png": get_sample_path(letter, number)
            for letter in "abcdef"
            for number in (1, 2, 3)
        }
    )
    damaged_paths = write_damaged_images("people/a")
    recognizer = Recognizer()
    for from_tags, enrolled_count in ((True, 0), (False, 18)):
        rows = recognizer.enroll("people", from_tags=from_tags)
        assert sum(map(bool, rows)) == enrolled_count
        error_paths = [row.path for row in rows if row.status == "error"]
        assert sorted(set(error_paths)) == sorted(error_paths)
        assert damaged_paths <= set(error_paths)
    assert recognizer.train("people")[1].rates.genuine_trials > 0
    assert recognizer.evaluate("people").people == 6
