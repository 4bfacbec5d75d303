"""The three jobs, with their rows and exit codes."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    PROBE_DIRECTORY,
    compose_scene,
    copy_files,
    get_non_mated_path,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)

VISITOR_NAMES = ["person-d", None, "person-i", "person-h", *PERSON_NAMES, None, None, None]


@pytest.mark.parametrize(
    ("encoder", "detector"), [("sface", "yunet"), ("sface", "haar"), ("eigenfaces", "haar")]
)
def test_identify_names_mated_sample_probes_and_no_non_mated_probe(encoder, detector):
    result = run_cli(
        "identify",
        PROBE_DIRECTORY,
        "--known",
        PEOPLE_DIRECTORY,
        "--encoder",
        encoder,
        "--detector",
        detector,
    )
    assert result.get_column("name") == VISITOR_NAMES
    assert list(Path().iterdir()) == []


def test_eigenfaces_works_with_yunet():
    run_cli("enroll", PEOPLE_DIRECTORY, "--encoder", "eigenfaces", "--detector", "yunet")
    names = run_cli("identify", PROBE_DIRECTORY).get_column("name")
    assert all(given in (true, None) for given, true in zip(names, VISITOR_NAMES, strict=True))
    assert sum(map(bool, names)) >= 8


def test_eigenfaces_needs_no_models():
    bare = {"FACECLI_MODELS": None, "XDG_CACHE_HOME": Path("cache").absolute()}
    run_cli("enroll", PEOPLE_DIRECTORY, "--encoder", "eigenfaces", env=bare)
    assert run_cli("verify", "person-a", get_sample_path("a"), env=bare).get_column("status") == [
        "match"
    ]


def test_eigenfaces_says_how_many_people_it_needs():
    for letter in "ab":
        run_cli(
            "enroll",
            PEOPLE_DIRECTORY / f"person-{letter}",
            "--name",
            letter,
            "--encoder",
            "eigenfaces",
        )
    assert "at least 5 people" in run_expecting_error("verify", "a", get_sample_path("a"))
    assert "enroll 3 more" in run_expecting_error("identify", get_sample_path("a"))


def test_a_row_has_the_documented_fields(gallery):
    [row] = run_cli("identify", get_sample_path("a"), "--top", 3).rows
    assert list(row) == [
        *("path", "status", "name", "score", "threshold", "box", "reason", "candidates"),
        *("reason_code", "taken"),
    ]
    assert (row["path"], row["status"], row["reason"]) == (str(get_sample_path("a")), "match", None)
    scores = [candidate["score"] for candidate in row["candidates"]]
    assert scores[0] == row["score"] >= row["threshold"] > scores[1] >= scores[2]


def test_verify_answers_by_exit_code(gallery_per_encoder):
    Image.new("RGB", (200, 200), "grey").save("blank.png")
    [row] = run_cli("verify", "person-a", get_sample_path("a")).rows
    assert row["distance"] == pytest.approx(2 - 2 * row["score"], abs=1e-3)
    assert run_cli("verify", "person-a", get_sample_path("b"), exit_code=1).get_column(
        "status"
    ) == ["no_match"]
    assert run_cli("verify", "person-a", get_non_mated_path(), "--quiet", exit_code=1).stdout == ""
    assert run_cli("verify", "person-a", "blank.png", exit_code=3).get_column("status") == [
        "no_face"
    ]
    assert "no such file" in run_expecting_error("verify", "person-a", "missing.jpg")
    assert "not enrolled" in run_expecting_error("verify", "nobody", get_sample_path("a"))


def test_a_missing_gallery_is_not_made_by_a_reader():
    assert "facecli enroll" in run_expecting_error("verify", "person-a", get_sample_path("a"))
    assert "facecli enroll" in run_expecting_error("identify", get_sample_path("a"))
    assert list(Path().iterdir()) == []


def test_a_score_equal_to_the_threshold_accepts(gallery):
    [score] = run_cli("verify", "person-a", get_sample_path("a")).get_column("score")
    run_cli("verify", "person-a", get_sample_path("a"), "--threshold", score)
    run_cli(
        "verify",
        "person-a",
        get_sample_path("a"),
        "--threshold",
        round(score + 1e-4, 4),
        exit_code=1,
    )
    run_cli("verify", "person-a", get_sample_path("a"), "--threshold", "nan", exit_code=2)


def test_verify_never_passes_on_a_face_in_the_background(gallery):
    compose_scene(
        (800, 500), (get_non_mated_path(), 220, 180, 250), (get_sample_path("a"), 70, 420, 250)
    ).save("door.jpg")
    run_cli("verify", "person-a", "door.jpg", exit_code=1)
    run_cli("verify", "person-a", "door.jpg", "--pick", "center", exit_code=1)


def test_verify_asks_for_a_pick_between_equal_faces(gallery):
    compose_scene(
        (800, 400), (get_non_mated_path(), 130, 120, 200), (get_sample_path("a"), 110, 400, 200)
    ).save("two.jpg")
    assert "several faces" in run_cli("verify", "person-a", "two.jpg", exit_code=3).stderr
    run_cli("verify", "person-a", "two.jpg", "--pick", "center")
    run_cli("verify", "person-a", "two.jpg", "--pick", "largest", exit_code=1)


def test_compare_needs_no_gallery():
    assert run_cli("compare", get_sample_path("a", 1), get_sample_path("a")).get_column(
        "status"
    ) == ["match"]
    assert run_cli(
        "compare", get_sample_path("a", 1), get_sample_path("b"), exit_code=1
    ).get_column("status") == ["no_match"]
    assert (
        "several"
        in run_cli(
            "compare", get_sample_path("a"), PROBE_DIRECTORY / "group.png", exit_code=3
        ).stderr
    )
    assert "missing.jpg" in run_expecting_error("compare", get_sample_path("a"), "missing.jpg")
    assert list(Path().iterdir()) == []


def test_a_face_that_fits_two_people_is_unknown():
    resize_face(get_sample_path("a", 1)).save("copy.jpg", quality=98)
    copy_files({"twins/Ann.png": get_sample_path("a", 1), "twins/Amy.jpg": "copy.jpg"})
    assert "looks like" in run_cli("enroll", "twins", "--force").stderr
    [row] = run_cli("identify", get_sample_path("a")).rows
    assert row["status"] == "unknown"
    assert "two people almost equally" in row["reason"]
    [claim] = run_cli("verify", "Ann", get_sample_path("a"), exit_code=1).rows
    assert claim["reason_code"] == row["reason_code"] == "ambiguous"


def test_poor_faces_are_not_enrolled_or_named(gallery):
    compose_scene((120, 120), (get_sample_path("a"), 16, 60, 60)).save("tiny.png")
    compose_scene((120, 120), (get_sample_path("a"), 26, 60, 60)).save("small.png")
    resize_face(get_sample_path("a")).filter(ImageFilter.GaussianBlur(9)).save("blurred.png")
    tiny, blurred = run_cli("identify", "tiny.png", "blurred.png").rows
    assert (tiny["name"], blurred["name"]) == (None, None)
    assert "too small" in tiny["reason"]
    assert "blurred" in blurred["reason"]
    reasons = run_cli(
        "enroll", "small.png", "blurred.png", "--name", "Ada", exit_code=1
    ).get_column("reason")
    assert "too small" in reasons[0]
    assert "too blurred" in reasons[1]


def test_things_that_are_not_faces_are_never_named(gallery_per_encoder):
    rng = np.random.default_rng(0)
    Path("things").mkdir()
    for number in range(12):
        noise = rng.integers(0, 256, (4 + 3 * number,) * 2, dtype=np.uint8)
        Image.fromarray(noise).resize((240, 240)).save(f"things/{number}.png")
    smiley = Image.new("RGB", (200, 200), "white")
    draw = ImageDraw.Draw(smiley)
    draw.ellipse((40, 25, 160, 175), "tan", "black")
    for box in ((65, 75, 88, 88), (112, 75, 135, 88), (78, 132, 122, 144)):
        draw.ellipse(box, "black")
    smiley.save("things/smiley.png")
    upside_down = resize_face(get_non_mated_path())
    upside_down.paste(upside_down.crop((20, 85, 164, 190)).rotate(180), (20, 85))
    upside_down.save("things/scrambled.png")
    statuses = run_cli("identify", "things").get_column("status")
    assert set(statuses) == {"no_face", "unknown"}  # so some were taken for faces, and judged


def test_more_photos_of_a_person_score_higher(gallery):
    visits = [get_sample_path(letter) for letter in "abcdefghij"]
    copy_files({f"one/{name}.png": PEOPLE_DIRECTORY / name / "1.png" for name in PERSON_NAMES})
    five = run_cli("identify", *visits).get_column("score")
    one = run_cli("identify", *visits, "--known", "one").get_column("score")
    assert np.mean(five) > np.mean(one) + 0.03
