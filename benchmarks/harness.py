"""Runs benchmarks in a temporary directory, and measures each process's time and peak memory."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

BASELINE_SCRIPT = Path(__file__).resolve().with_name("stock_opencv.py")
PICK_CENTER = ("--pick", "center")
# A child inherits its parent's peak memory, so a small intermediate process spawns the command.
MEASUREMENT_CODE = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start_time, usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measurement:
    """A process's wall-clock time, peak resident memory and standard output."""

    seconds: float
    megabytes: float
    stdout: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


def measure_command(*command, gallery="faces.gallery"):
    """Run `command` with FACECLI_GALLERY set to `gallery`, and exit if it fails."""
    process = subprocess.run(
        [sys.executable, "-S", "-c", MEASUREMENT_CODE, *map(str, command)],
        env=os.environ | {"FACECLI_GALLERY": str(gallery)},
        capture_output=True,
        text=True,
    )
    if process.returncode not in (0, 1) or "Traceback" in process.stderr:
        sys.exit(f"{command} failed: {process.stderr[-800:]}")
    seconds, kibibytes = map(float, process.stderr.splitlines()[-1].split())
    return Measurement(seconds, kibibytes * 1024 / 1e6, process.stdout)


def run_facecli(*arguments, gallery="faces.gallery"):
    return measure_command("facecli", *arguments, "--format", "jsonl", gallery=gallery)


def run_baseline(*arguments, gallery="stock.npz"):
    return measure_command(sys.executable, BASELINE_SCRIPT, *arguments, gallery=gallery)


def measure_median_seconds(round_count, *jobs):
    """Return each job's median time. Jobs alternate, so that background load affects all equally.

    Args:
        round_count: How often each job runs.
        *jobs: Functions without arguments that return a `Measurement`.
    """
    rounds = [[job().seconds for job in jobs] for _ in range(round_count)]
    return [statistics.median(job_seconds) for job_seconds in zip(*rounds)]


def format_percent(flags):
    """Format the fraction of true values in `flags`."""
    return f"{statistics.fmean(flags):.2%}"


def print_table_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_benchmarks(description, benchmarks, *path_arguments):
    """Parse the command line, and run the benchmarks that --only selects, or all of them.

    Args:
        description: The script's help text.
        benchmarks: Maps each --only value to a function of the parsed arguments.
        *path_arguments: The name and help text of each path argument after `lfw`.
    """
    parser = argparse.ArgumentParser(description=description)
    lfw_argument = "lfw", "Labeled Faces in the Wild: a directory for each person"
    for name, help_text in [lfw_argument, *path_arguments]:
        parser.add_argument(name, type=lambda path: Path(path).absolute(), help=help_text)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    arguments = parser.parse_args()
    for name in arguments.only:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            os.environ["FACECLI_GALLERY"] = "faces.gallery"
            benchmarks[name](arguments)
