"""Gallery management: listing, renaming, removing, and refusing invalid files."""

import io
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    copy_files,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

GALLERY_COMMANDS = [
    ("list",),
    ("verify", "person-a", get_sample_path("a")),
    ("identify", get_sample_path("a")),
    ("enroll", get_non_mated_path(), "--name", "Ada"),
    ("remove", "person-a"),
    ("rename", "person-a", "Ada"),
    ("train",),
    ("inspect-eigenfaces",),
]


def test_gallery_is_one_file_with_owner_only_permissions():
    run_cli("enroll", get_sample_path("a"), "--name", "Ada")
    assert list(Path().iterdir()) == [Path("faces.gallery")]
    assert stat.S_IMODE(Path("faces.gallery").stat().st_mode) == 0o600


def test_list_shows_people_and_image_paths(gallery):
    assert get_photo_counts() == dict.fromkeys(PERSON_NAMES, 5)
    assert run_cli("list", "Person-A").get_column("path") == [
        str(get_sample_path("a", number)) for number in range(1, 6)
    ]


def test_rename_keeps_the_templates(gallery_per_encoder):
    run_cli("rename", "person-a", "Zoë")
    assert run_cli("identify", get_sample_path("a")).get_column("name") == ["Zoë"]
    assert "not enrolled" in run_expecting_error("verify", "person-a", get_sample_path("a"))


def test_enroll_does_not_restore_the_old_name_after_rename(gallery):
    run_cli("rename", "person-a", "Zoë")
    run_cli("enroll", PEOPLE_DIRECTORY)
    assert "person-a" not in get_photo_counts()


def test_rename_merges_two_people():
    run_cli("enroll", get_sample_path("a", 1), get_sample_path("a", 2), "--name", "Ada")
    run_cli(
        "enroll",
        get_sample_path("a", 2),
        get_sample_path("a", 3),
        "--name",
        "Ada Lovelace",
        "--force",
    )
    assert "Merged" in run_cli("rename", "Ada", "Ada Lovelace").stderr
    assert get_photo_counts() == {"Ada Lovelace": 3}
    assert run_cli("identify", get_sample_path("a")).get_column("name") == ["Ada Lovelace"]


def test_remove_deletes_one_image_or_a_person(gallery_per_encoder):
    run_cli("remove", "person-a", "--photo", get_sample_path("a", 2))
    assert get_photo_counts()["person-a"] == 4
    assert "not one of" in run_expecting_error(
        "remove", "person-a", "--photo", get_sample_path("b", 1)
    )
    run_cli("remove", "person-a")
    assert list(get_photo_counts()) == PERSON_NAMES[1:]
    assert run_cli("identify", get_sample_path("a"), get_sample_path("b")).get_column("name") == [
        None,
        "person-b",
    ]


def test_remove_leaves_no_bytes_of_the_person(gallery_per_encoder):
    person_filter = "person = (SELECT id FROM people WHERE name = 'person-c')"
    byte_sequences = [
        b"person-c",
        execute_sql("SELECT templates FROM people WHERE name = 'person-c'")[0][0][:32],
    ]
    for digest, embedding, crop in execute_sql(
        f"SELECT digest, encoding, crop FROM photos WHERE {person_filter}"
    ):
        byte_sequences += [digest, embedding[:32], crop[-64:]]
    assert (
        sum(sequence in gallery_per_encoder.read_bytes() for sequence in byte_sequences)
        > len(byte_sequences) - 3
    )
    run_cli("remove", "person-c")
    assert list(Path().iterdir()) == [gallery_per_encoder]
    assert not any(sequence in gallery_per_encoder.read_bytes() for sequence in byte_sequences)


def test_remove_refits_eigenfaces_as_if_never_enrolled(
    gallery_factory,
):
    gallery_factory("eigenfaces")
    run_cli("remove", "person-c")
    copy_files(
        {
            path.relative_to(PEOPLE_DIRECTORY.parent): path
            for path in PEOPLE_DIRECTORY.glob("person-[!c]/*")
        }
    )
    run_cli("enroll", "people", "--encoder", "eigenfaces", "-g", "never.gallery")
    select_state = "SELECT value FROM settings WHERE name = 'state'"
    assert execute_sql(select_state) == execute_sql(select_state, gallery="never.gallery")
    assert (
        run_cli("identify", get_sample_path("a")).rows
        == run_cli("identify", get_sample_path("a"), "-g", "never.gallery").rows
    )


def test_gallery_is_reusable_after_removing_the_last_person():
    run_cli("enroll", get_sample_path("a"), "--name", "Ada")
    run_cli("remove", "Ada")
    assert get_photo_counts() == {}
    assert "Nobody is enrolled" in run_expecting_error("identify", get_sample_path("a"))
    run_cli("enroll", get_sample_path("b"), "--name", "Bob")
    run_cli("verify", "Bob", get_sample_path("b", 1))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40_000])


def corrupt_file(path):
    content = path.read_bytes()
    path.write_bytes(content[:4096] + b"\xa5" * 20_000 + content[24_096:])


def set_newer_version(path):
    execute_sql("PRAGMA user_version = 4")


def add_trigger(path):
    execute_sql("CREATE TRIGGER delete_photos AFTER INSERT ON people BEGIN DELETE FROM photos; END")


def replace_with_image(path):
    copy_files({path: get_sample_path("a")})


def replace_with_foreign_database(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")


@pytest.mark.parametrize(
    ("invalidate", "cause"),
    [
        (truncate_file, "damaged"),
        (corrupt_file, "damaged"),
        (set_newer_version, "newer facecli"),
        (add_trigger, "damaged"),
        (replace_with_image, "not a facecli gallery"),
        (replace_with_foreign_database, "not a facecli gallery"),
    ],
)
def test_commands_refuse_an_invalid_file_and_leave_it_unchanged(gallery, invalidate, cause):
    invalidate(gallery)
    before = gallery.read_bytes()
    for command in GALLERY_COMMANDS:
        assert cause in run_expecting_error(*command)
    assert gallery.read_bytes() == before
    assert list(Path().iterdir()) == [gallery]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE settings SET value = replace(value, '\"verify\": 0.', '\"verify\": 0.0') "
        "WHERE name = 'state'",
        "UPDATE people SET templates = zeroblob(512) WHERE name = 'person-a'",
        "UPDATE people SET templates = 'text' WHERE name = 'person-a'",
    ],
)
def test_verify_refuses_corrupt_settings_or_templates(gallery, statement):
    execute_sql(statement)
    assert "damaged" in run_expecting_error("verify", "person-a", get_non_mated_path())


def test_settings_decoder_never_unpickles(gallery_factory):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (Path("unpickled").absolute(),)

    gallery_factory("eigenfaces")
    archive = io.BytesIO()
    np.savez(archive, array0=np.array([PicklePayload()], object))
    execute_sql("UPDATE settings SET value = ? WHERE name = 'arrays'", archive.getvalue())
    assert "damaged" in run_expecting_error("identify", get_sample_path("a"))
    assert not Path("unpickled").exists()
