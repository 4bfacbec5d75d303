#!/usr/bin/env python3
"""Measure how time and memory scale with the size of the gallery and the input."""

import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    PICK_CENTER,
    measure_command,
    measure_median_seconds,
    print_table_row,
    run_benchmarks,
    run_facecli,
)
from inputs import (
    create_dataset,
    create_padded_gallery,
    create_resized_copies,
    create_scenes,
    create_synthetic_index,
    list_lfw_people,
)
from PIL import Image

from facecli import Recognizer

LIBRARY_CODE = "import sys, facecli; list(facecli.Recognizer(sys.argv[1]).identify(sys.argv[2]))"


def format_cost(measurement):
    return f"{measurement.seconds:.2f} s, {measurement.megabytes:.0f} MB"


def run_generated_command(generate_arguments, gallery):
    return run_facecli(*generate_arguments(), gallery=gallery)


def measure_large_galleries(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    run_facecli("enroll", create_dataset(paths[0] for paths in people[:100]), *PICK_CENTER)
    probes, unenrolled_paths = create_dataset(single_images[:1000]), iter(single_images[1000:])
    probe_path = people[0][1]
    galleries = [create_padded_gallery("faces.gallery", size) for size in (100, 100_000, 1_000_000)]
    jobs = {
        "identify, 1,000 photos": (3, lambda: ("identify", probes)),
        "one verify": (9, lambda: ("verify", probe_path.parent.name, probe_path, *PICK_CENTER)),
        "enroll one photo": (5, lambda: ("enroll", next(unenrolled_paths), *PICK_CENTER)),
    }
    print_table_row("Embeddings", 100, "100,000", "1,000,000")
    for label, (round_count, job) in jobs.items():
        timed_jobs = [partial(run_generated_command, job, gallery) for gallery in galleries]
        times = measure_median_seconds(round_count, *timed_jobs)
        print_table_row(
            label, *(f"{seconds:.2f} s, {seconds / times[0]:.2f}x" for seconds in times)
        )
    peaks = (run_facecli("identify", probes, gallery=gallery).megabytes for gallery in galleries)
    print_table_row("identify, peak memory", *(f"{peak:.0f} MB" for peak in peaks))
    for command in (["list"], ["remove", probe_path.parent.name]):
        print_table_row(
            command[0],
            *(format_cost(run_facecli(*command, gallery=gallery)) for gallery in galleries),
        )


def measure_archives(arguments):
    """Measure the index on real images, and `group` on indexed synthetic embeddings."""
    people, single_images = list_lfw_people(arguments.lfw)
    run_facecli("enroll", create_dataset(paths[0] for paths in people[:100]), *PICK_CENTER)
    scenes = create_scenes([paths[1] for paths in people], 80, single_images)[0]
    for label, directory in (("LFW", arguments.lfw), ("80 12-megapixel photos", scenes)):
        first, second = (run_facecli("identify", directory, "--index", label) for _ in range(2))
        assert first.stdout == second.stdout
        bytes_per_face = Path(label).stat().st_size / len(first.rows)
        print_table_row(
            label,
            format_cost(first),
            format_cost(second),
            f"{first.seconds / second.seconds:.0f}x",
            f"{bytes_per_face:.0f} B a face",
        )
    for face_count in (10_000, 100_000):
        directory, index = create_synthetic_index(face_count)
        print_table_row(
            f"group, {face_count:,} faces",
            format_cost(run_facecli("group", directory, "--index", index, gallery="none")),
        )


def measure_library_calls(arguments):
    """Compare one call per image with one call for all images, on one worker thread."""
    people, single_images = list_lfw_people(arguments.lfw)
    recognizer, frames = (
        Recognizer(jobs=1),
        [np.asarray(Image.open(image)) for image in single_images[:100]],
    )
    recognizer.enroll(create_dataset(paths[0] for paths in people[:100]), pick="center")
    calls = {
        "one call": lambda: list(recognizer.identify(frames)),
        "a call a frame": lambda: [list(recognizer.identify(frame)) for frame in frames],
        "detect": lambda: list(map(recognizer.detect, frames)),
    }
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(15)]
    for label, times in zip(calls, np.transpose(rounds)):
        print_table_row(label, f"{1000 * np.median(times) / len(frames):.2f} ms a frame")


def measure_memory(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    run_facecli("enroll", create_dataset(paths[0] for paths in people[:100]), *PICK_CENTER)
    scenes = create_scenes([paths[1] for paths in people], 40, single_images)[0]
    for label, paths in (
        ("12-megapixel", [scenes]),
        ("small", [create_dataset(single_images[:1000])]),
    ):
        print_table_row(
            f"identify, {label} photos, once and ten times",
            *(format_cost(run_facecli("identify", *paths * n)) for n in (1, 10)),
        )


def measure_other_commands(arguments):
    """Measure the remaining commands on 200 and 2,000 images."""
    images = [image for paths in list_lfw_people(arguments.lfw)[0] for image in paths[:8]]
    columns = []
    for image_count in (200, 2000):
        directory, name = create_dataset(images[:image_count]), images[0].parent.name
        run_sface = partial(run_facecli, gallery=f"sface-{image_count}")
        run_eigenfaces = partial(run_facecli, gallery=f"eigenfaces-{image_count}")
        columns.append(
            {
                "enroll": run_sface("enroll", directory, *PICK_CENTER),
                "identify": run_sface("identify", directory),
                "identify from Python": measure_command(
                    sys.executable, "-c", LIBRARY_CODE, f"sface-{image_count}", directory
                ),
                "identify --annotate": run_sface(
                    "identify", directory, "--annotate", f"out-{image_count}"
                ),
                "group --out": run_sface(
                    "group", directory, "--out", f"who-{image_count}", gallery="none"
                ),
                "train": run_sface("train"),
                "evaluate": run_sface("evaluate", directory, *PICK_CENTER),
                "inspect-eigenfaces": run_sface("inspect-eigenfaces"),
                "list": run_sface("list"),
                "remove": run_sface("remove", name),
                "enroll, eigenfaces": run_eigenfaces(
                    "enroll", directory, *PICK_CENTER, "--encoder", "eigenfaces"
                ),
                "identify, eigenfaces": run_eigenfaces("identify", directory),
                "train, eigenfaces": run_eigenfaces("train"),
                "remove, eigenfaces": run_eigenfaces("remove", name),
            }
        )
    print_table_row("Photos", 200, "2,000")
    for label in columns[0]:
        print_table_row(label, *(format_cost(column[label]) for column in columns))
    print_table_row(
        "--help",
        f"{measure_median_seconds(9, lambda: measure_command('facecli', '--help'))[0]:.2f} s",
    )


def measure_training(arguments):
    images = [image for paths in list_lfw_people(arguments.lfw)[0] for image in paths[:8]][:2000]
    print_table_row("Faces", "enroll", "train", "train --encoder eigenfaces")
    for image_count in (2000, 20_000):
        run_on_gallery = partial(run_facecli, gallery=f"{image_count}.gallery")
        enrolled = run_on_gallery(
            "enroll", create_resized_copies(images, image_count), *PICK_CENTER
        )
        print_table_row(
            image_count,
            *map(
                format_cost,
                (
                    enrolled,
                    run_on_gallery("train"),
                    run_on_gallery("train", "--encoder", "eigenfaces"),
                ),
            ),
        )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "large_galleries": measure_large_galleries,
            "archives": measure_archives,
            "library": measure_library_calls,
            "memory": measure_memory,
            "other_commands": measure_other_commands,
            "training": measure_training,
        },
    )
