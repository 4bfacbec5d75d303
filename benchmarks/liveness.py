#!/usr/bin/env python3
"""Measure the error rates and the latency of `verify --liveness` on the NUAA imposter database.

The constants in facecli/detection/liveness.py were selected on the subjects whose number is a
multiple of 4. The other subjects are held out.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

from harness import PICK_CENTER, format_percent, print_table_row, run_facecli
from inputs import create_dataset


def start_batch(*options):
    command = ["facecli", "verify", "--batch", "-g", "faces.gallery", "--format", "jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, *PICK_CENTER, *options], **pipes, text=True, bufsize=1)


def verify_image(process, path):
    """Return whether `path` is accepted as its directory's subject, and the latency in seconds."""
    start_time = time.perf_counter()
    process.stdin.write(f"{path.parent.name}\t{path}\n")
    row = json.loads(process.stdout.readline())
    return row["status"] == "match", time.perf_counter() - start_time


def measure_liveness(nuaa_directory, model_path):
    """Enroll each subject's first and last live frame, and verify all their other frames."""
    subjects = [sorted(path.iterdir()) for path in sorted(nuaa_directory.glob("live/*"))]
    enrolled_paths = [path for paths in subjects for path in (paths[0], paths[-1])]
    run_facecli("enroll", create_dataset(enrolled_paths), *PICK_CENTER)
    names = {path.parent.name for path in enrolled_paths}
    outcomes, added_seconds = defaultdict(list), []
    with start_batch() as unchecked, start_batch("--liveness", model_path) as checked:
        for path in sorted(nuaa_directory.glob("*/*/*")):
            if path in enrolled_paths or path.parent.name not in names:
                continue
            is_match, unchecked_seconds = verify_image(unchecked, path)
            is_accepted, checked_seconds = verify_image(checked, path)
            split = "held-out" if int(path.parent.name) % 4 else "development"
            outcomes[split, path.parent.parent.name].append((is_match, is_accepted))
            added_seconds.append(checked_seconds - unchecked_seconds)
    print_table_row("Subjects", "Frames", "Count", "Accepted", "Accepted with --liveness")
    for labels, pairs in sorted(outcomes.items()):
        print_table_row(*labels, len(pairs), *map(format_percent, zip(*pairs)))
    print(f"Median added latency: {1000 * statistics.median(added_seconds):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nuaa", type=Path, help="frames as live/SUBJECT/* and print/SUBJECT/*")
    parser.add_argument("model", type=Path, help="the ONNX liveness model")
    arguments = parser.parse_args()
    paths = arguments.nuaa.absolute(), arguments.model.absolute()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measure_liveness(*paths)


if __name__ == "__main__":
    main()
