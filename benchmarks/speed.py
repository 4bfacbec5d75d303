#!/usr/bin/env python3
"""Time facecli and other tools on the same cores. The OpenCV baseline requires FACECLI_MODELS."""

import os
import shutil
from functools import cache, partial
from itertools import cycle
from pathlib import Path

from harness import (
    PICK_CENTER,
    measure_command,
    measure_median_seconds,
    print_table_row,
    run_baseline,
    run_benchmarks,
    run_facecli,
)
from inputs import create_dataset, create_directory, create_scenes, list_lfw_people
from video import write_video


def compare_timings(label, round_count, *jobs):
    """Print each job's median time, and its ratio to the first job's, which is facecli."""
    facecli_seconds, *baseline_seconds = measure_median_seconds(round_count, *jobs)
    cells = [f"{seconds:.2f} s, {seconds / facecli_seconds:.2f}x" for seconds in baseline_seconds]
    print_table_row(label, f"{facecli_seconds:.2f} s", *cells)


def crop_to_unique_size(image, index):
    width, height = 320 + index * 37 % 900, 320 + index * 53 % 700
    bounds = 300 - width // 2, 300 - height // 2, 300 + width // 2, 300 + height // 2
    return image.resize((600, 600)).crop(bounds)


def repeat_files(paths, file_count):
    """Return a directory of `file_count` copies of `paths`, each with a different trailer."""
    directory = create_directory()
    for index, path in zip(range(file_count), cycle(paths)):
        trailer = (12).to_bytes(4) + b"free" + index.to_bytes(4)  # an ISO box that readers skip
        (directory / f"{index:03}{path.suffix}").write_bytes(path.read_bytes() + trailer)
    return directory


def measure_real_photos(arguments):
    """Time `identify` on camera originals from --phone, and on crowds from --events."""
    people, _ = list_lfw_people(arguments.lfw)
    enrollment = create_dataset(paths[0] for paths in people[:100])
    run_facecli("enroll", enrollment, *PICK_CENTER)
    run_baseline("enroll", enrollment)
    directories = {"event photos": arguments.events} if arguments.events else {}
    for suffix, file_count in (("jpg", 60), ("heic", 24)) if arguments.phone else ():
        paths = sorted(arguments.phone.glob(f"*.{suffix}"))
        directories[f"{file_count} phone .{suffix} files"] = repeat_files(paths, file_count)
    for label, directory in directories.items():
        compare_timings(
            f"identify, {label}",
            3,
            partial(run_facecli, "identify", directory),
            partial(run_baseline, "identify", directory),
        )


def measure_recognition(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    enrollment = create_dataset(paths[0] for paths in people[:100])
    run_facecli("enroll", enrollment, *PICK_CENTER)
    run_baseline("enroll", enrollment)
    enrolled_path, probe_path = people[0][:2]
    name = enrolled_path.parent.name
    # face_recognition embeds its gallery at every run, so that has only one image.
    dlib_gallery = create_directory()
    shutil.copy(enrolled_path, dlib_gallery)

    def create_dlib_jobs(path, process_count):
        if not arguments.face_recognition:
            return []
        # Threads inside each of its processes would more than double its time.
        environment = ("env", "OPENBLAS_NUM_THREADS=1", "OMP_NUM_THREADS=1")
        command = (arguments.face_recognition, "--cpus", process_count, dlib_gallery, path)
        return [cache(partial(measure_command, *environment, *command))]  # slow, so timed once

    def measure_identify(label, directory):
        flat_directory = create_directory()  # face_recognition does not search subdirectories
        for path in directory.rglob("*.jpg"):
            os.link(path, flat_directory / path.name)
        compare_timings(
            f"identify, {label}",
            3,
            partial(run_facecli, "identify", flat_directory),
            partial(run_baseline, "identify", flat_directory),
            *create_dlib_jobs(flat_directory, os.cpu_count()),
        )

    print_table_row("Work", "facecli", "Stock OpenCV", "face_recognition")
    compare_timings(
        "one verify",
        15,
        partial(run_facecli, "verify", name, probe_path, *PICK_CENTER),
        partial(run_baseline, "verify", name, probe_path),
        *create_dlib_jobs(probe_path, 1),
    )
    mated_paths = [paths[1] for paths in people]
    resized_images = create_dataset(single_images[1000:1200], crop_to_unique_size)
    smooth_scenes, _ = create_scenes(mated_paths, 40)
    cluttered_scenes, _ = create_scenes(mated_paths, 40, single_images)
    measure_identify("1,000 small photos", create_dataset(single_images[:1000]))
    measure_identify("200 photos of 200 sizes", resized_images)
    measure_identify("40 12-megapixel photos, smooth backgrounds", smooth_scenes)
    measure_identify("40 12-megapixel photos, busy backgrounds", cluttered_scenes)
    video_path = write_video("minute.mp4", zip(mated_paths[:30], single_images), (1280, 720), 2)
    compare_timings(
        "identify, a minute of 720p",
        3,
        partial(run_facecli, "identify", video_path),
        partial(run_baseline, "identify", video_path),
    )


def enroll_into_new_gallery(directory):
    Path("faces.gallery").unlink(missing_ok=True)
    return run_facecli("enroll", directory, *PICK_CENTER)


def measure_enrollment(arguments):
    people, single_images = list_lfw_people(arguments.lfw)
    directory = create_dataset(single_images[:1000])
    first_seconds, repeat_seconds, baseline_seconds = measure_median_seconds(
        3,
        partial(enroll_into_new_gallery, directory),
        partial(run_facecli, "enroll", directory, *PICK_CENTER),
        partial(run_baseline, "enroll", directory),
    )
    baseline_cell = f"{baseline_seconds:.2f} s, {baseline_seconds / first_seconds:.2f}x"
    print_table_row("enroll, 1,000 photos", f"{first_seconds:.2f} s", baseline_cell)
    speedup = first_seconds / repeat_seconds
    print_table_row("enroll again", f"{repeat_seconds:.2f} s", f"{speedup:.1f}x the first run")
    directory = create_dataset(path for paths in people[:300] for path in paths[:3])
    compare_timings(
        "enroll, two or three photos each of 300 people",
        3,
        partial(enroll_into_new_gallery, directory),
        partial(run_baseline, "enroll", directory),
    )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "recognition": measure_recognition,
            "enrollment": measure_enrollment,
            "real_photos": measure_real_photos,
        },
        ("--phone", "a directory of camera originals, as .jpg and .heic"),
        ("--events", "a directory of event photos, such as WIDER FACE"),
        ("--face-recognition", "the face_recognition executable, to time it too"),
    )
