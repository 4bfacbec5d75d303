"""Enrollment: face selection, label validation and incremental runs."""

from pathlib import Path

from support import (
    PEOPLE_DIRECTORY,
    compose_scene,
    copy_files,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
)


def create_two_face_image(path, left, right, left_width=120):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    compose_scene((800, 400), (left, left_width, 150, 200), (right, 110, 420, 200)).save(path)


def test_enroll_selects_the_dominant_face():
    create_two_face_image("Ada.jpg", get_sample_path("a", 1), get_non_mated_path(), left_width=220)
    run_cli("enroll", "Ada.jpg")
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "Ada",
        None,
    ]


def test_enroll_selects_the_face_that_matches_the_other_images():
    create_two_face_image("in/Ada/0.jpg", get_sample_path("a", 2), get_non_mated_path())
    copy_files({"in/Ada/1.png": get_sample_path("a", 1)})
    assert run_cli("enroll", "in", "--pick", "center").get_column("status") == ["enrolled"] * 2
    assert run_cli("identify", get_non_mated_path()).get_column("name") == [None]


def test_enroll_requires_pick_for_faces_of_equal_size():
    create_two_face_image("Ada.jpg", get_non_mated_path(), get_sample_path("a", 1))
    assert "several faces" in run_cli("enroll", "Ada.jpg", exit_code=1).stderr
    run_cli("enroll", "Ada.jpg", "--pick", "center")
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "Ada",
        None,
    ]


def test_enroll_skips_a_mislabeled_image_unless_forced():
    copy_files(
        {f"in/Ada/{number}.png": get_sample_path("a", number) for number in (1, 2, 3)}
        | {"in/Ada/0.png": get_non_mated_path()}
    )
    result = run_cli("enroll", "in", exit_code=1)
    assert result.get_column("status") == ["skipped", "enrolled", "enrolled", "enrolled"]
    assert "--force" in result.stderr
    run_cli("verify", "Ada", get_non_mated_path(), exit_code=1)
    run_cli("enroll", "in", exit_code=1)
    run_cli("enroll", "in", "--force")
    assert get_photo_counts() == {"Ada": 4}


def test_enroll_skips_both_images_of_a_label_without_a_majority():
    copy_files({"in/Ada/1.png": get_sample_path("a", 1), "in/Ada/2.png": get_sample_path("b", 1)})
    assert "different people" in run_cli("enroll", "in", exit_code=1).stderr


def test_forced_duplicate_identity_is_reported_and_keeps_the_threshold(gallery):
    before = run_cli("identify", get_non_mated_path()).get_column("threshold")
    assert (
        "Alias looks like person-a"
        in run_cli("enroll", get_sample_path("a"), "--name", "Alias", "--force").stderr
    )
    assert run_cli("identify", get_non_mated_path()).get_column("threshold") == before


def test_repeated_enroll_loads_no_models_and_writes_nothing(gallery_per_encoder):
    before = gallery_per_encoder.read_bytes()
    result = run_cli("enroll", PEOPLE_DIRECTORY, env={"FACECLI_MODELS": "nowhere"})
    assert set(result.get_column("status")) == {"unchanged"}
    assert gallery_per_encoder.read_bytes() == before


def test_enroll_updates_a_moved_path_and_adds_a_changed_file():
    copy_files({"in/Ada/1.png": get_sample_path("a", 1), "in/Ada/2.png": get_sample_path("a", 2)})
    run_cli("enroll", "in")
    Path("in").rename("moved")
    assert run_cli("enroll", "moved").get_column("status") == ["unchanged"] * 2
    copy_files({"moved/Ada/2.png": get_sample_path("a", 3)})
    assert run_cli("enroll", "moved").get_column("status") == ["unchanged", "enrolled"]
    assert run_cli("list", "Ada").get_column("path") == [
        str(Path(f"moved/Ada/{number}.png").resolve()) for number in (1, 2, 2)
    ]


def test_enroll_relabels_an_image_moved_to_another_directory():
    copy_files({"in/Bob/1.png": get_sample_path("a", 1)})
    run_cli("enroll", "in")
    Path("in/Bob").rename("in/Ada")
    run_cli("enroll", "in")
    assert get_photo_counts() == {"Ada": 1}


def test_enroll_refits_eigenfaces_for_a_new_person(gallery_factory):
    gallery_factory("eigenfaces")
    run_cli("remove", "person-j")
    assert run_cli("identify", get_sample_path("j")).get_column("name") == [None]
    run_cli("enroll", PEOPLE_DIRECTORY)
    assert run_cli("identify", get_sample_path("j")).get_column("name") == ["person-j"]


def test_enroll_refuses_another_encoder_or_detector(gallery):
    assert "train --encoder" in run_expecting_error(
        "enroll", get_sample_path("a"), "--encoder", "eigenfaces"
    )
    assert "yunet" in run_expecting_error("enroll", get_sample_path("a"), "--detector", "haar")


def test_enroll_continues_after_unusable_images():
    copy_files({"in/Ada.png": get_sample_path("a", 1)})
    Path("in/Bob.jpg").touch()
    compose_scene((200, 200)).save("in/Cy.jpg")
    assert run_cli("enroll", "in", exit_code=1).get_column("status") == [
        "enrolled",
        "error",
        "no_face",
    ]
    assert get_photo_counts() == {"Ada": 1}


def test_enroll_refuses_a_missing_directory():
    assert "does not exist" in run_expecting_error("enroll", "peeple")
    assert list(Path().iterdir()) == []
