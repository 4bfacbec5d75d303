#!/usr/bin/env python3
"""Measure identification error rates through the CLI, with default settings."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import (
    PICK_CENTER,
    format_percent,
    print_table_row,
    run_baseline,
    run_benchmarks,
    run_facecli,
)
from inputs import FACE_WIDTH_FRACTION, create_dataset, create_scenes, list_lfw_people
from PIL import Image

EMPTY_ROW = {"name": None, "candidates": [{"name": None, "score": -np.inf}]}
COLUMNS = ("Known", "Named right", "Named wrong", "Rank 1", "FNIR at 1% FPIR", "Strangers", "Named")
TOOLS = {"facecli": run_facecli, "stock": run_baseline}


class ProbeResult(NamedTuple):
    expected_name: str
    assigned_name: str | None
    best_candidate: str | None
    score: float


def find_rows_at_points(measurement, points):
    """For each (path, x, y), yield the row whose box contains the point, or `EMPTY_ROW`."""
    rows_by_path = defaultdict(list)
    for row in measurement.rows:
        if row["box"]:
            rows_by_path[Path(row["path"])].append(row)

    def compute_offset(row, x, y):
        left, top, width, height = row["box"]
        return max(abs(left + width / 2 - x) / width, abs(top + height / 2 - y) / height)

    for path, x, y in points:
        rows = [row for row in rows_by_path[path] if compute_offset(row, x, y) <= 0.5]
        yield min(rows, key=lambda row: compute_offset(row, x, y), default=EMPTY_ROW)


def find_central_rows(measurement, directory):
    """Return (path, row of the central face) for each image of a dataset directory."""
    paths = sorted(directory.glob("*/*"))
    centers = [(path, *np.array(Image.open(path).size) / 2) for path in paths]
    return list(zip(paths, find_rows_at_points(measurement, centers)))


def evaluate_open_set(label, enrollment_directory, probe_directory, *options, tool="facecli"):
    """Enroll one dataset with `options`, identify another, and print a row of `COLUMNS`."""
    run_tool, gallery = TOOLS[tool], f"{enrollment_directory}.{tool}"
    Path(gallery).unlink(missing_ok=True)
    pick_options = PICK_CENTER if tool == "facecli" else ()
    run_tool("enroll", enrollment_directory, *pick_options, *options, gallery=gallery)
    measurement = run_tool("identify", probe_directory, gallery=gallery)

    enrolled_names = {directory.name for directory in enrollment_directory.iterdir()}
    mated, non_mated = [], []
    for path, row in find_central_rows(measurement, probe_directory):
        candidate = row["candidates"][0]
        result = ProbeResult(path.parent.name, row["name"], candidate["name"], candidate["score"])
        (mated if result.expected_name in enrolled_names else non_mated).append(result)

    threshold = np.quantile([result.score for result in non_mated], 0.99, method="higher")
    mated_cells = format_mated_rates(mated, threshold) if mated else [""] * 4
    fpir = format_percent(result.assigned_name is not None for result in non_mated)
    print_table_row(label, len(mated), *mated_cells, len(non_mated), fpir)


def format_mated_rates(results, threshold):
    """Return the rates of right names, wrong names and rank-1 hits, and the FNIR at `threshold`."""
    outcomes = []
    for expected_name, assigned_name, best_candidate, score in results:
        is_right = assigned_name == expected_name
        is_wrong = assigned_name is not None and not is_right
        is_rank_one = best_candidate == expected_name
        outcomes.append((is_right, is_wrong, is_rank_one, not is_rank_one or score <= threshold))
    return [format_percent(flags) for flags in zip(*outcomes)]


def measure_lfw(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    enrollment = create_dataset(paths[0] for paths in people)
    probes = create_dataset([path for paths in people for path in paths[1:]] + single_images)
    print_table_row(f"{len(people)} people", *COLUMNS)
    evaluate_open_set("facecli", enrollment, probes)
    evaluate_open_set("stock", enrollment, probes, tool="stock")
    evaluate_open_set("facecli, haar", enrollment, probes, "--detector", "haar")
    evaluate_open_set("facecli, eigenfaces", enrollment, probes, "--encoder", "eigenfaces")


def measure_orl(arguments):
    def list_images(person_numbers, image_numbers):
        pairs = product(person_numbers, image_numbers)
        return [arguments.orl / f"s{person}" / f"{number}.pgm" for person, number in pairs]

    enrollment = create_dataset(list_images(range(1, 31), range(1, 6)))
    probes = create_dataset(
        list_images(range(1, 41), range(6, 11)) + list_images(range(31, 41), range(1, 6))
    )
    print_table_row("30 people", *COLUMNS)
    evaluate_open_set("facecli", enrollment, probes)
    evaluate_open_set("stock", enrollment, probes, tool="stock")
    evaluate_open_set("facecli, eigenfaces", enrollment, probes, "--encoder", "eigenfaces")


def measure_gallery_sizes(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    print_table_row("Enrolled", *COLUMNS)
    for person_count in (10, 100, 2000):
        padding_count = max(0, person_count - len(people))
        enrolled_paths = [paths[0] for paths in people[:person_count]]
        mated_paths = [path for paths in people[:person_count] for path in paths[1:]]
        evaluate_open_set(
            f"{person_count} people, one photo each",
            create_dataset(enrolled_paths + single_images[:padding_count]),
            create_dataset(mated_paths + single_images[padding_count:]),
        )
    people = [paths for paths in people if len(paths) >= 6]
    enrolled_paths = [path for paths in people for path in paths[:-2]]
    enrollment = create_dataset(enrolled_paths)
    probes = create_dataset([path for paths in people for path in paths[-2:]] + single_images)
    label = f"{len(people)} people, {len(enrolled_paths)} photos"
    evaluate_open_set(label, enrollment, probes)
    evaluate_open_set(f"{label}, eigenfaces", enrollment, probes, "--encoder", "eigenfaces")
    enrollment = create_dataset(paths[0] for paths in people)
    evaluate_open_set(f"{len(people)} people, one photo each", enrollment, probes)


def measure_face_sizes(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    enrollment = create_dataset(paths[0] for paths in people[:400])
    run_facecli("enroll", enrollment, *PICK_CENTER)
    run_baseline("enroll", enrollment)
    directory, faces = create_scenes([paths[1] for paths in people], 160, single_images)
    points = [(face.path, face.x, face.y) for face in faces]
    for tool, run_tool in TOOLS.items():
        hits_by_width = defaultdict(list)
        for face, row in zip(faces, find_rows_at_points(run_tool("identify", directory), points)):
            hits_by_width[face.width].append(row["name"] == face.name)
        cells = [
            f"{width} px: {sum(hits)}/{len(hits)}" for width, hits in sorted(hits_by_width.items())
        ]
        print_table_row(tool, *cells)

    def scale_down(image, index):
        side = round((14, 20, 28)[index % 3] / FACE_WIDTH_FRACTION)
        return image.resize((side, side), Image.Resampling.BOX)

    def scale_down_every_tenth(image, index):
        return image if index % 10 else scale_down(image, index)

    enrollment = create_dataset((paths[0] for paths in people[:500]), scale_down_every_tenth)
    probes = create_dataset(single_images[:900], scale_down)
    for tool in TOOLS:
        evaluate_open_set(f"{tool}, tiny strangers", enrollment, probes, tool=tool)


def compare_methods(arguments):
    """Run `evaluate` for each encoder and metric, on ORL and on LFW."""
    people = [paths for paths in list_lfw_people(arguments.lfw)[0] if len(paths) > 2]
    directories = arguments.orl, create_dataset(path for paths in people for path in paths[:6])
    fields = ("equal_error_rate", "rank1", "named_right", "strangers_named")
    metrics = ("none", "fisher", "triplet", "logistic")
    for encoder, metric in product(("eigenfaces", "sface"), metrics):
        options = ("--encoder", encoder, "--metric", metric, *PICK_CENTER)
        rows = [run_facecli("evaluate", directory, *options).rows[0] for directory in directories]
        cells = [f"{100 * row[field]:.1f}" for row in rows for field in fields]
        print_table_row(encoder, metric, *cells)
    print_table_row(*(f"{row['people']} people, {row['photos']} photos" for row in rows))


if __name__ == "__main__":
    benchmarks = {
        "lfw": measure_lfw,
        "orl": measure_orl,
        "gallery_sizes": measure_gallery_sizes,
        "face_sizes": measure_face_sizes,
        "methods": compare_methods,
    }
    run_benchmarks(__doc__, benchmarks, ("orl", "the ORL faces, as s1/1.pgm to s40/10.pgm"))
