"""Durability: images that were reported as enrolled survive signals, crashes and full disks."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import (
    CLI_COMMAND,
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    create_image_variants,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
    start_cli,
)


def list_stored_paths():
    return {Path(path.decode()) for (path,) in execute_sql("SELECT path FROM photos")}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_interrupted_enroll_keeps_every_reported_image(gallery_factory, encoder, signal_number):
    gallery_factory(encoder)
    images = create_image_variants("more/person-a", 200)
    process = start_cli("enroll", "more", "--format", "jsonl", "--jobs", 1)
    first_line = process.stdout.readline()
    process.send_signal(signal_number)
    lines = (first_line + process.stdout.read()).split(b"\n")[:-1]
    assert process.wait() in (-signal.SIGKILL, 130)
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "person-a",
        None,
    ]
    assert {Path(json.loads(line)["path"]).resolve() for line in lines} <= list_stored_paths()
    statuses = run_cli("enroll", "more").get_column("status")
    assert len(lines) <= statuses.count("unchanged") < len(images)
    assert get_photo_counts()["person-a"] == 5 + len(images)


def test_crashed_transaction_is_rolled_back(gallery):
    crashing_script = (
        "import os, sqlite3; db = sqlite3.connect('faces.gallery'); "
        "db.execute('PRAGMA cache_size = 1'); "
        "db.execute('UPDATE photos SET crop = zeroblob(9000)'); "
        "db.execute('DELETE FROM people'); os._exit(0)"
    )
    before = gallery.read_bytes()
    subprocess.run([CLI_COMMAND[0], "-c", crashing_script], check=True)
    assert gallery.read_bytes() != before
    assert get_photo_counts() == dict.fromkeys(PERSON_NAMES, 5)
    assert gallery.read_bytes() == before


@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_concurrent_writers_create_one_gallery(encoder):
    names = PERSON_NAMES[:8]
    writers = [
        start_cli("enroll", PEOPLE_DIRECTORY / name, "--name", name, "--encoder", encoder)
        for name in names
    ]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert get_photo_counts() == dict.fromkeys(names, 5)
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "person-a",
        None,
    ]
    assert list(Path().iterdir()) == [Path("faces.gallery")]


def test_enroll_on_a_full_disk_changes_nothing(gallery):
    create_image_variants("more/person-a", 20)
    result = run_cli("enroll", "more", exit_code=2, max_file_bytes=gallery.stat().st_size + 20_000)
    assert "disk has room" in result.stderr
    assert result.stdout == ""
    assert get_photo_counts() == dict.fromkeys(PERSON_NAMES, 5)
    run_cli("enroll", "more")
    assert get_photo_counts()["person-a"] == 25


def test_readers_succeed_during_a_write_transaction(gallery_per_encoder):
    with closing(sqlite3.connect(gallery_per_encoder)) as writer:
        writer.execute("DELETE FROM people")
        assert writer.in_transaction
        assert run_cli("identify", get_sample_path("a")).get_column("name") == ["person-a"]
        assert list(get_photo_counts()) == PERSON_NAMES


def test_read_only_directory_allows_reads_and_refuses_writes(gallery_per_encoder):
    gallery_per_encoder.chmod(0o400)
    Path().chmod(0o500)
    assert run_cli("identify", get_sample_path("a"), unprivileged=True).get_column("name") == [
        "person-a"
    ]
    run_cli("verify", "person-a", get_sample_path("a"), unprivileged=True)
    assert "writable" in run_expecting_error("remove", "person-a", unprivileged=True)
    assert "writable" in run_expecting_error(
        "enroll", get_non_mated_path(), "--name", "Ada", unprivileged=True
    )
    Path().chmod(0o700)
