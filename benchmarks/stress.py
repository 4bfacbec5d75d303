#!/usr/bin/env python3
"""Check killed and concurrent writers, short runs and system calls. Exits with 1 on a failure."""

import json
import random
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

from harness import PICK_CENTER, measure_command, print_table_row, run_benchmarks, run_facecli
from inputs import create_dataset, list_lfw_people


def start_enrollment(directory, output):
    with Path(output).open("wb") as rows:
        command = ["facecli", "enroll", directory, *PICK_CENTER, "--format", "jsonl"]
        return subprocess.Popen(
            [*command, "-g", "faces.gallery"], stdout=rows, stderr=subprocess.DEVNULL
        )


def read_reported_paths(output):
    rows = map(json.loads, Path(output).read_text().split("\n")[:-1])
    return {row["path"] for row in rows if row["status"] == "enrolled"}


def assert_enrolled(paths):
    run_facecli("list")
    with closing(sqlite3.connect("faces.gallery")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert paths <= {path.decode() for (path,) in connection.execute("SELECT path FROM photos")}


def check_killed_writers(arguments):
    """Kill half of the writers at a random time, and half inside a transaction."""
    # With one image per person, images are saved in the order of their rows.
    images = [min(directory.iterdir()) for directory in sorted(arguments.lfw.iterdir())]
    rng = random.Random(0)
    run_facecli("enroll", create_dataset(images[:5]), *PICK_CENTER)
    directory, reported_paths, journal = (
        create_dataset(images),
        set(),
        Path("faces.gallery-journal"),
    )
    transaction_kill_count = 0
    for index in range(50):
        writer = start_enrollment(directory, "rows")
        time.sleep(rng.uniform(0.05, 4))
        while index % 2 and not journal.exists() and writer.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        assert writer.poll() is None, "the writer finished before it was killed"
        writer.kill()
        writer.wait()
        transaction_kill_count += journal.exists()
        reported_paths |= read_reported_paths("rows")
        assert_enrolled(reported_paths)
        journal.unlink(missing_ok=True)  # or it would be taken for the next transaction's
    assert reported_paths, "every kill came before the first row"
    print_table_row(
        f"50 kills, {transaction_kill_count} inside a transaction",
        f"all {len(reported_paths)} reported photos kept",
    )


def check_concurrent_writers(arguments):
    single_images = list_lfw_people(arguments.lfw)[1]
    # Each directory shares half of its images with the next one.
    directories = [
        create_dataset(single_images[100 * index : 100 * index + 200]) for index in range(8)
    ]
    writers = [
        start_enrollment(directory, f"rows{index}") for index, directory in enumerate(directories)
    ]
    assert all(writer.wait() in (0, 1) for writer in writers)
    reported_paths = set().union(*(read_reported_paths(f"rows{index}") for index in range(8)))
    assert_enrolled(reported_paths)
    assert [row["photos"] for row in run_facecli("list").rows] == [1] * len(reported_paths)
    print_table_row(
        "8 writers at once", f"all {len(reported_paths)} reported photos kept, no duplicates"
    )


def check_short_runs(arguments):
    single_images = list_lfw_people(arguments.lfw)[1]
    run_facecli("enroll", directory := create_dataset(single_images[:8]), *PICK_CENTER)
    command = ["facecli", "identify", directory, "-g", "faces.gallery", "--jobs"]
    outputs = {
        subprocess.check_output([*command, str(2 + index % 7)], timeout=60) for index in range(300)
    }
    assert len(outputs) == 1
    print_table_row("300 runs on 2 to 8 threads", "no hang, one output")


def check_network_calls(arguments):
    assert shutil.which("strace"), "this needs strace"
    people = [paths[:3] for paths in list_lfw_people(arguments.lfw)[0] if len(paths) >= 3][:10]
    directory, image = create_dataset(path for paths in people for path in paths), people[0][0]
    commands = [
        ("enroll", directory, *PICK_CENTER),
        ("verify", image.parent.name, image, *PICK_CENTER),
        ("identify", directory, "--annotate", "out"),
        ("identify", directory, "--known", directory, "--encoder", "eigenfaces"),
        ("identify", directory, "--index", "faces.index", "--xmp", "--link", "albums"),
        ("group", directory, "--out", "who", "-g", "none"),
        ("compare", image, image, *PICK_CENTER),
        ("evaluate", directory, *PICK_CENTER),
        ("train",),
        ("inspect-eigenfaces",),
        ("rename", image.parent.name, "Ada"),
        ("remove", "Ada"),
        ("list",),
    ]
    # Telemetry is disabled if CI is set. An empty cache makes the graph builders run too.
    environment = ["env", "-u", "CI", f"XDG_CACHE_HOME={Path('cache').absolute()}"]
    strace = ["strace", "-f", "-qq", "--output=trace", "--signal=none", "--trace=%network"]
    for command in commands:
        measure_command(*environment, *strace, "facecli", *command)
        assert Path("trace").read_text() == "", Path("trace").read_text()
    print_table_row(f"{len(commands)} commands traced", "no socket call of any kind")


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "kills": check_killed_writers,
            "writers": check_concurrent_writers,
            "short_runs": check_short_runs,
            "sockets": check_network_calls,
        },
    )
