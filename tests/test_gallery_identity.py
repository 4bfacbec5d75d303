"""Gallery ids and person ids: stable across migration, rename, merge and copies."""

import os
from contextlib import closing
from pathlib import Path

import pytest
from support import copy_files, execute_sql, get_photo_counts, get_sample_path, run_cli

from facecli import Observer, Recognizer
from facecli.gallery.snapshot import GalleryProvider
from facecli.pipeline.session import Session

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


def read_identity(path="faces.gallery"):
    session = Session(Path(os.environ["FACECLI_MODELS"]), 1, Observer())
    with closing(GalleryProvider(path and Path(path), session)) as provider:
        return provider.get_snapshot_or_empty().identity


@pytest.mark.parametrize("fixture", ["v1-eigenfaces", "v2-edited"])
def test_gallery_id_is_equal_after_in_memory_and_on_disk_migration(fixture):
    copy_files(
        dict.fromkeys(
            ["faces.gallery", "read-only.gallery"], FIXTURE_DIRECTORY / f"{fixture}.gallery"
        )
    )
    Path("read-only.gallery").chmod(0o400)
    identities = [read_identity(path) for path in ("read-only.gallery", "faces.gallery") * 2]
    assert (
        len({(identity.gallery_id, identity.get_person_id("person-b")) for identity in identities})
        == 1
    )
    assert identities[0].gallery_id and identities[0].get_person_id("person-b")
    assert (
        Path("read-only.gallery").read_bytes()
        == (FIXTURE_DIRECTORY / f"{fixture}.gallery").read_bytes()
    )


def test_migration_from_version_2_keeps_former_names_and_removed_images():
    copy_files({"faces.gallery": FIXTURE_DIRECTORY / "v2-edited.gallery"})
    identity = read_identity()
    assert execute_sql("PRAGMA user_version") == [(3,)]
    assert identity.get_current_name(identity.get_person_id("person-a")) == "Zoë"
    copy_files(
        {
            f"people/person-{letter}/{number}.png": get_sample_path(letter, number)
            for letter in "ab"
            for number in (1, 2)
        }
    )
    assert run_cli("enroll", "people", exit_code=1).get_column("status") == [
        *["unchanged"] * 3,
        "skipped",
    ]
    assert get_photo_counts() == {"person-b": 1, "Zoë": 2}


def test_person_id_follows_rename_and_merge_until_removal(gallery):
    before = read_identity()
    first_id, second_id = before.get_person_id("person-a"), before.get_person_id("PERSON-B")
    recognizer = Recognizer()
    recognizer.rename("person-a", "Ada")
    recognizer.rename("person-b", "Ada", force=True)
    recognizer.rename("person-c", "person-a")
    after = read_identity()
    assert after.get_current_name(first_id) == after.get_current_name(second_id) == "Ada"
    assert after.get_person_id("person-b") == first_id
    assert after.get_person_id("person-a") == before.get_person_id("person-c")
    assert before.get_current_name(first_id) == "person-a"
    recognizer.remove("Ada")
    recognizer.enroll(get_sample_path("a"), name="Ada")
    after = read_identity()
    assert after.get_current_name(first_id) is after.get_current_name(second_id) is None
    assert after.get_person_id("nobody") is after.get_current_name("not an id") is None


def test_copies_share_the_gallery_id_but_not_the_ids_of_later_people():
    Recognizer().enroll(get_sample_path("a"), name="Ada")
    gallery_id = read_identity().gallery_id
    Recognizer().remove("Ada")
    assert read_identity().gallery_id == gallery_id
    copy_files({"copy.gallery": "faces.gallery"})
    for path, letter in (("faces.gallery", "b"), ("copy.gallery", "c"), ("other.gallery", "b")):
        Recognizer(path).enroll(get_sample_path(letter), name=letter)
    original, copy = read_identity(), read_identity("copy.gallery")
    assert original.gallery_id == copy.gallery_id != read_identity("other.gallery").gallery_id
    assert copy.get_current_name(original.get_person_id("b")) is None
    assert read_identity("missing.gallery").gallery_id is read_identity(None).gallery_id is None
