#!/usr/bin/env python3
"""Measure false matches among people of one origin and one gender or age group.

References come from UTKFace and probes from FairFace, so no pair is one person. Both directories
hold ORIGIN-COHORT/*.jpg under the same names; FairFace's east_asian is UTKFace's asian.
"""

import argparse
import contextlib
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from accuracy import find_rows_at_points
from harness import PICK_CENTER, format_percent, print_table_row, run_facecli
from inputs import create_directory
from PIL import Image

from facecli import Recognizer

CANDIDATE_COUNT = 10
# Only the highest-scoring pairs can match, so only this fraction of them goes through `compare`.
COMPARED_PAIR_FRACTION = 0.003


def identify_probes(references, probe_directory):
    """Enroll each reference as one person, and return the central row of each probe by its path."""
    enrollment = create_directory()
    for name, path in references.items():
        (enrollment / name).mkdir()
        shutil.copy(path, enrollment / name)
    gallery = f"{enrollment}.gallery"
    run_facecli("enroll", enrollment, *PICK_CENTER, gallery=gallery)
    options = "--top", CANDIDATE_COUNT, "--index", "faces.index"
    measurement = run_facecli("identify", probe_directory, *options, gallery=gallery)
    paths = sorted(probe_directory.iterdir())
    centers = [(path, *np.array(Image.open(path).size) / 2) for path in paths]
    return dict(zip(paths, find_rows_at_points(measurement, centers)))


def count_false_matches(references, rows_by_path):
    pairs = [
        (candidate["score"], references[candidate["name"]], path)
        for path, row in rows_by_path.items()
        for candidate in row["candidates"]
        if candidate["name"]
    ]
    compared_count = int(COMPARED_PAIR_FRACTION * len(references) * len(rows_by_path))
    recognizer = Recognizer(None)
    return sum(
        bool(recognizer.compare(reference, probe, pick="center"))
        for _, reference, probe in sorted(pairs, reverse=True)[:compared_count]
    )


def find_mixed_faces(reference_directory, probe_directory):
    """Group both sets together, and flag each face whose group holds faces of both."""
    arguments = "group", reference_directory, probe_directory, "--index", "faces.index"
    directories_by_group = defaultdict(list)
    for row in run_facecli(*arguments, gallery="none.gallery").rows:
        directories_by_group[row["group"] or row["path"]].append(Path(row["path"]).parent)
    return [
        len(set(directories)) > 1
        for directories in directories_by_group.values()
        for _ in directories
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("utkface", "fairface"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--cohorts", default="*", help="a glob of UTKFace's directories")
    arguments = parser.parse_args()
    print_table_row("Cohort", "Pairs", "False matches in 10,000", "FPIR", "Faces in mixed groups")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for reference_directory in sorted(arguments.utkface.glob(arguments.cohorts)):
            cohort = reference_directory.name
            probe_directory = arguments.fairface / cohort.replace("asian", "east_asian")
            references = {path.stem: path for path in sorted(reference_directory.iterdir())}
            rows_by_path = identify_probes(references, probe_directory)
            pair_count = len(references) * len(rows_by_path)
            print_table_row(
                cohort,
                f"{pair_count:,}",
                f"{1e4 * count_false_matches(references, rows_by_path) / pair_count:.1f}",
                format_percent(row["name"] is not None for row in rows_by_path.values()),
                format_percent(find_mixed_faces(reference_directory, probe_directory)),
            )


if __name__ == "__main__":
    main()
