"""Identity checks: no face is enrolled under a wrong name, and renames and removals persist."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    PROBE_DIRECTORY,
    copy_files,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
    start_cli,
)

from facecli import Recognizer


def copy_person_images(directory, letter, numbers=(1, 2, 3)):
    copy_files({f"{directory}/{number}.png": get_sample_path(letter, number) for number in numbers})


def test_enroll_validates_images_that_reuse_one_path():
    def enroll_snapshot(source, exit_code):
        copy_files({"snapshot.png": source})
        run_cli("enroll", "snapshot.png", "--name", "Ada", exit_code=exit_code)

    enroll_snapshot(get_sample_path("a", 1), 0)
    enroll_snapshot(get_sample_path("a", 2), 0)
    enroll_snapshot(get_sample_path("b", 1), 1)
    run_cli("enroll", "/dev/stdin", "--name", "Ada", stdin=get_sample_path("a", 3).read_bytes())
    run_cli(
        "enroll",
        "/dev/stdin",
        "--name",
        "Ada",
        stdin=get_sample_path("b", 2).read_bytes(),
        exit_code=1,
    )
    assert get_photo_counts() == {"Ada": 3}
    assert run_cli("identify", get_sample_path("a"), get_sample_path("b")).get_column("name") == [
        "Ada",
        None,
    ]


def test_eigenfaces_enroll_validates_a_reused_path_and_a_copy(gallery_factory):
    gallery_factory("eigenfaces")
    for source, exit_code in ((get_sample_path("a"), 0), (get_non_mated_path(), 1)):
        copy_files({"snapshot.png": source})
        run_cli("enroll", "snapshot.png", "--name", "person-a", exit_code=exit_code)
    assert (
        "it shows person-b"
        in run_cli("enroll", get_sample_path("b", 1), "--name", "Bob", exit_code=1).stderr
    )


def test_label_validation_counts_copies_as_one_vote():
    copy_person_images("in/Ada", "a", (1, 2))
    copy_files({"in/Ada/x.png": get_sample_path("b"), "in/Ada/y.png": get_sample_path("b")})
    resize_face(get_sample_path("b"), 100).save("in/Ada/z.jpg", quality=70)
    assert (
        run_cli("enroll", "in", exit_code=1).get_column("status")
        == ["enrolled"] * 2 + ["skipped"] * 3
    )


def test_enroll_gives_a_shared_face_to_the_label_with_more_images():
    copy_person_images("in/Tony", "a")
    copy_files({"in/Colin/1.png": get_sample_path("a", 1)})
    result = run_cli("enroll", "in", exit_code=1)
    assert result.get_column("status") == ["skipped"] + ["enrolled"] * 3
    assert "it shows Tony" in result.stderr
    assert (
        "it shows Tony"
        in run_cli("enroll", get_sample_path("a"), "--name", "Colin", exit_code=1).stderr
    )
    assert get_photo_counts() == {"Tony": 3}


def test_verify_rejects_a_face_that_matches_another_person_better(gallery):
    resize_face(get_sample_path("a", 1), 40).save("poor.jpg", quality=40)
    run_cli("enroll", "poor.jpg", "--name", "Colin", "--force")
    [row] = run_cli("verify", "Colin", get_sample_path("a"), exit_code=1).rows
    assert row["score"] > Recognizer().overview().verify_threshold
    assert row["reason_code"] == "other_person"
    run_cli("verify", "person-a", get_sample_path("a"))


def test_rename_merges_different_people_only_with_force(gallery_per_encoder):
    assert "--force" in run_expecting_error("rename", "person-a", "person-b")
    assert list(get_photo_counts()) == PERSON_NAMES
    run_cli("rename", "person-a", "person-b", "--force")
    assert get_photo_counts()["person-b"] == 10


def test_enroll_resolves_a_former_name_until_it_is_reused():
    copy_person_images("in/Ada", "a")
    run_cli("enroll", "in")
    run_cli("rename", "Ada", "Ada King")
    run_cli("rename", "Ada King", "Lady Lovelace")
    copy_person_images("in/Ada", "a", [4])
    run_cli("enroll", "in")
    run_cli("enroll", get_sample_path("a", 5), "--name", "Ada")
    run_cli("enroll", get_sample_path("b", 1), "--name", "Ada")
    assert get_photo_counts() == {"Ada": 1, "Lady Lovelace": 5}
    run_cli("remove", "Lady Lovelace")
    assert b"ada king" not in Path("faces.gallery").read_bytes()


def test_remove_excludes_an_image_and_warns_of_remaining_files():
    copy_person_images("in/Ada", "a")
    copy_person_images("in/Bob", "b", [1])
    run_cli("enroll", "in")
    run_cli("remove", "Ada", "--photo", "in/Ada/2.png")
    run_cli("remove", "Bob", "--photo", "in/Bob/1.png")
    run_cli("rename", "Ada", "Ada King")
    assert run_cli("enroll", "in", exit_code=1).get_column("status") == [
        "unchanged",
        "skipped",
        "unchanged",
        "skipped",
    ]
    assert get_photo_counts() == {"Ada King": 2}
    run_cli("enroll", "in", "--force")
    assert "`enroll` will add Bob again" in run_cli("remove", "Bob").stderr
    shutil.rmtree("in")
    assert "can still be found" not in run_cli("remove", "Ada King").stderr


@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_enroll_detects_an_extra_directory_level(encoder):
    copy_person_images("n/family/Ada", "a", (1, 2, 3, 4))
    copy_person_images("n/family/Bob", "b", (1, 2))
    assert (
        "n/family seems to contain a directory for each"
        in run_cli("enroll", "n", "--encoder", encoder, exit_code=1).stderr
    )
    assert get_photo_counts() == {}
    run_cli("enroll", "n", "--encoder", encoder, "--force")
    assert set(run_cli("enroll", "n/family").get_column("status")) == {"enrolled"}
    assert get_photo_counts() == {"Ada": 4, "Bob": 2}


def test_enroll_from_the_wrong_directory_level_relabels_nothing():
    copy_person_images("people/Ada/home", "a", (1, 2))
    copy_person_images("people/Ada/work", "a", (3, 4))
    copy_person_images("people/Bob", "b")
    run_cli("enroll", "people")
    assert run_cli("enroll", ".").get_column("status") == ["unchanged"] * 7
    result = run_cli("enroll", "people/Ada", exit_code=1)
    assert result.get_column("status") == ["skipped"] * 4
    assert all("it shows Ada" in reason for reason in result.get_column("reason"))
    assert get_photo_counts() == {"Ada": 4, "Bob": 3}


def test_enroll_follows_a_renamed_directory():
    copy_person_images("in/Ada", "a")
    run_cli("enroll", "in")
    Path("in/Ada").rename("in/Ada King")
    copy_person_images("in/Ada King", "a", [4])
    run_cli("enroll", "in")
    assert get_photo_counts() == {"Ada King": 4}


def test_labeling_distinguishes_short_names_from_camera_names():
    copy_files(
        {
            "in/Sam.png": get_sample_path("a"),
            "in/Win_1.png": get_sample_path("b"),
            "in/SAM_0412.png": get_sample_path("c"),
        }
    )
    assert run_cli("enroll", "in", exit_code=1).get_column("name") == [None, "Sam", "Win"]
    rows = run_cli("identify", PROBE_DIRECTORY, "--known", "in/SAM_0412.png").rows
    assert [(Path(row["path"]).stem, row["name"]) for row in rows if row["name"]] == [
        ("person-c", "SAM_0412")
    ]


def test_running_identify_reloads_a_changed_gallery():
    run_cli("enroll", get_sample_path("a", 1), "--name", "Ada")
    process = start_cli("identify", "-", "--format", "jsonl")

    def identify_probe():
        process.stdin.write(os.fsencode(get_sample_path("a")) + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())["name"]

    names = [identify_probe()]
    for change in (
        ("rename", "Ada", "Ann"),
        ("remove", "Ann"),
        ("enroll", PEOPLE_DIRECTORY),
        ("train", "--encoder", "eigenfaces"),
    ):
        run_cli(*change)
        names.append(identify_probe())
    process.stdin.close()
    assert (names, process.wait()) == (["Ada", "Ann", None, "person-a", "person-a"], 0)


def test_enroll_with_another_face_number_replaces_the_enrolled_face():
    group_image = PROBE_DIRECTORY / "group.png"

    def enroll_face(name, face_number, **options):
        [row] = run_cli(
            "enroll", group_image, "--name", name, "--face", face_number, **options
        ).rows
        return row

    assert enroll_face("Ida", 1)["status"] == "enrolled"
    assert enroll_face("Ida", 1)["status"] == "unchanged"
    row = enroll_face("Ida", 3)
    assert row["status"] == "enrolled"
    assert "replaces the other face" in row["reason"]
    assert enroll_face("Dan", 1)["status"] == "enrolled"
    assert enroll_face("Ida", 1, exit_code=None)["reason_code"] == "duplicate_identity"
    result = run_cli("identify", get_sample_path("i", 1), get_sample_path("d", 1))
    assert result.get_column("name") == ["Ida", "Dan"]


def test_face_option_selects_by_position():
    group_image = PROBE_DIRECTORY / "group.png"
    run_cli("enroll", group_image, "--name", "Ida", "--face", 3)
    run_cli("enroll", group_image, "--name", "Dan", "--face", 1)
    assert run_cli("identify", get_sample_path("i", 1), get_sample_path("d", 1)).get_column(
        "name"
    ) == ["Ida", "Dan"]
    run_cli("verify", "Ida", group_image, "--face", 3)
    run_cli("verify", "Ida", group_image, "--face", 2, exit_code=1)
    assert "shows 4 faces" in run_cli("verify", "Ida", group_image, "--face", 5, exit_code=3).stderr
