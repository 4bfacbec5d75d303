"""Stored formats: files from every release open with all their data."""

import json
from pathlib import Path, PureWindowsPath
from urllib.parse import urlsplit

import pytest
from support import (
    PROBE_DIRECTORY,
    copy_files,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli.database import format_file_uri
from facecli.embedding.sface import SFaceEncoder
from facecli.pipeline.index import DETECTION_REVISION

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
RECORDED_RESULTS = json.loads((FIXTURE_DIRECTORY / "v1-answers.json").read_text())
SELECT_IMAGES = (
    "SELECT name, digest, path, doubt, crop FROM photos JOIN people ON people.id = person"
)


def assert_recorded_results(encoder, **limits):
    expected = RECORDED_RESULTS[encoder]
    rows = run_cli(
        "identify", *(PROBE_DIRECTORY / file for file in expected["visitors"]), **limits
    ).rows
    for row, (name, score) in zip(rows, expected["visitors"].values(), strict=True):
        assert row["name"] == name
        if name:  # non-mated scores vary with the detector's alignment and the normalization
            assert row["score"] == pytest.approx(score, abs=0.04)
    assert run_cli("list", **limits).rows == expected["people"]
    return rows


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_released_gallery_migrates_and_gives_its_recorded_results(encoder, version):
    copy_files({"faces.gallery": FIXTURE_DIRECTORY / f"v{version}-{encoder}.gallery"})
    images = execute_sql(SELECT_IMAGES)
    rows = assert_recorded_results(encoder)
    assert (execute_sql("PRAGMA user_version"), execute_sql(SELECT_IMAGES)) == ([(3,)], images)
    if encoder == "eigenfaces":  # its calibration is stored in the gallery
        assert rows[0]["threshold"] == RECORDED_RESULTS[encoder]["threshold"]
    run_cli("enroll", get_non_mated_path(), "--name", "Newcomer")
    run_cli("train", "--encoder", "sface")
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "person-a",
        "Newcomer",
    ]


def test_version_1_migration_gives_the_comparison_count_of_version_2():
    def get_comparison_count_after_removal(version):
        copy_files({"faces.gallery": FIXTURE_DIRECTORY / f"v{version}-eigenfaces.gallery"})
        run_cli("remove", "person-a")
        return execute_sql(
            "SELECT json_extract(substr(value, 9), '$.comparisons') FROM settings LIMIT 1"
        )

    assert get_comparison_count_after_removal(1) == get_comparison_count_after_removal(2) == [(10,)]


def test_read_only_version_1_gallery_is_migrated_in_memory():
    copy_files(
        dict.fromkeys(
            ["old/faces.gallery", "faces.gallery"], FIXTURE_DIRECTORY / "v1-sface.gallery"
        )
    )
    before = execute_sql("SELECT encoding FROM photos")
    migrated = assert_recorded_results("sface")
    assert not set(before) & set(execute_sql("SELECT encoding FROM photos"))
    Path("old/faces.gallery").chmod(0o400)
    read_only_options = {"env": {"FACECLI_GALLERY": "old/faces.gallery"}, "unprivileged": True}
    assert assert_recorded_results("sface", **read_only_options) == migrated
    assert "read-only" in run_expecting_error("remove", "person-a", **read_only_options)
    assert (
        Path("old/faces.gallery").read_bytes()
        == (FIXTURE_DIRECTORY / "v1-sface.gallery").read_bytes()
    )


def test_failed_migration_changes_nothing():
    copy_files({"faces.gallery": FIXTURE_DIRECTORY / "v1-sface.gallery"})
    size = Path("faces.gallery").stat().st_size
    assert "disk has room" in run_expecting_error("list", max_file_bytes=size)
    assert execute_sql("PRAGMA user_version") == [(1,)]
    assert len(get_photo_counts()) == 6


def test_version_1_index_is_readable_and_its_outdated_entries_are_recomputed(gallery):
    copy_files(dict.fromkeys(["faces.index", "relabeled.index"], FIXTURE_DIRECTORY / "v1.index"))
    command = "identify", PROBE_DIRECTORY / "group.png", "--index"
    expected_names = ["person-d", None, "person-i", "person-h"]
    assert run_cli(*command, "faces.index").get_column("name") == expected_names
    cached = run_cli(*command, "faces.index", "--models", "nowhere")
    assert cached.get_column("name") == expected_names
    # Under the current revisions the stored records are decoded, though their scores are obsolete.
    models = f"yunet {DETECTION_REVISION} sface {SFaceEncoder.revision}"
    execute_sql("UPDATE contents SET models = ?", models, gallery="relabeled.index")
    decoded = run_cli(*command, "relabeled.index", "--models", "nowhere")
    for box, expected in zip(decoded.get_column("box"), cached.get_column("box"), strict=True):
        assert box == pytest.approx(expected, abs=15)


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [(r"\\nas\photos\a #1.gallery", "//nas/photos/a%20%231.gallery"), (r"C:\é", "/C:/%C3%A9")],
)
def test_format_file_uri_omits_the_authority_for_windows_paths(path, expected_path):
    assert urlsplit(format_file_uri(PureWindowsPath(path)))[:3] == ("file", "", expected_path)


def test_version_3_gallery_and_version_2_index_open_with_their_data():
    copy_files(
        {
            "faces.gallery": FIXTURE_DIRECTORY / "v3-sface.gallery",
            "faces.index": FIXTURE_DIRECTORY / "v2.index",
        }
    )
    assert get_photo_counts() == {"person-d": 2, "person-h": 2, "person-i": 2}
    # Without model files, the faces can only come from the index. A later release that raises a
    # revision must recompute them instead, as the version 1 test shows.
    result = run_cli(
        "identify", PROBE_DIRECTORY / "group.png", "--index", "faces.index", "--models", "nowhere"
    )
    assert result.get_column("name") == ["person-d", None, None, "person-h"]
    assert result.rows[2]["reason_code"] == "rejected"
