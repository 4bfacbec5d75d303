"""Behavior in pipes and scripts: streaming, signals, determinism and CSV output."""

import csv
import io
import json
import os
import signal
from pathlib import Path

from support import (
    PEOPLE_DIRECTORY,
    PROBE_DIRECTORY,
    compose_scene,
    copy_files,
    get_sample_path,
    run_cli,
    run_expecting_error,
    start_cli,
)


def test_identify_exits_quietly_on_broken_pipe(gallery):
    process = start_cli("identify", *[PROBE_DIRECTORY] * 200)
    assert process.stdout.readline().split(b"\t")[1:3] == [b"match", b"person-d"]
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")


def test_table_output_exits_quietly_on_broken_pipe(gallery):
    process = start_cli("list", "--format", "table")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")


def test_identify_streams_rows_for_stdin_paths_and_exits_on_sigint(gallery):
    process = start_cli("identify", "-", "--format", "jsonl")
    for letter in "ab":
        process.stdin.write(os.fsencode(get_sample_path(letter)) + b"\n")
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["name"] == f"person-{letter}"
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.stderr.read().strip()) == (130, b"")


def test_sigint_stops_a_batch(gallery):
    process = start_cli("identify", *[PROBE_DIRECTORY] * 500)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert len(process.stdout.readlines()) < 3000
    assert process.wait() == 130


def test_identify_output_is_independent_of_job_count(gallery_per_encoder):
    outputs = {
        run_cli("identify", *[PROBE_DIRECTORY] * 3, "--top", 3, "-j", job_count).stdout
        for job_count in (1, 2, 7)
    }
    assert len(outputs) == 1


def test_enrollment_is_independent_of_job_count():
    serial, parallel = (
        run_cli("identify", PROBE_DIRECTORY, "--known", PEOPLE_DIRECTORY, "-j", job_count).stdout
        for job_count in (1, 5)
    )
    assert serial == parallel


def test_only_limits_rows_and_print0_to_one_person(gallery):
    faces = (get_sample_path("d"), 100, 150, 150), (get_sample_path("d", 1), 100, 450, 150)
    compose_scene((600, 300), *faces).save("a\nb.jpg")
    rows = run_cli("identify", PROBE_DIRECTORY, "--only", "Person-D").rows
    assert [Path(row["path"]).name for row in rows] == ["group.png", "person-d.png"]
    result = run_cli("identify", ".", get_sample_path("a"), "--only", "person-d", "--print0")
    assert result.stdout == "./a\nb.jpg\0"
    assert "did you mean" in run_expecting_error("identify", PROBE_DIRECTORY, "--only", "persn-d")


def test_windows_broken_pipe_error_exits_quietly(gallery, tmp_path):
    Path("sitecustomize.py").write_text(
        "import errno, io, sys\n"
        "class Closed(io.TextIOWrapper):\n"
        "    def write(self, text):\n"
        "        raise OSError(errno.EINVAL, 'Invalid argument')\n"
        "sys.stdout = Closed(sys.stdout.detach())\n"
    )
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run_cli("list", exit_code=141, env={"PYTHONPATH": search_path})
    assert result.stderr == ""


def test_csv_path_is_never_a_formula_with_any_separator(gallery):
    names = ["\uff1d1+1", "\uff0b1", "\uff20A", "a;=1+1", 'b;"=1+1";', "c; -1", "d\t=1", "e\n=1"]
    copy_files({name: get_sample_path("a") for name in [*names, "f;g-h"]})
    stdout = run_cli("identify", *names, "f;g-h", output_format="csv").stdout
    for separator in ",;\t":
        cells = [
            cell for row in csv.reader(io.StringIO(stdout), delimiter=separator) for cell in row
        ]
        assert not [
            cell for cell in cells if cell.lstrip(' "')[:1] in set("=+-@\uff1d\uff0b\uff20")
        ]
    paths = [record["path"] for record in csv.DictReader(io.StringIO(stdout))]
    assert [path.replace("'", "") for path in paths[:-1]] == names
    assert paths[-1] == "f;g-h"
