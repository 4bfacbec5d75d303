#!/usr/bin/env python3
"""Time `identify` over indexed images: a rerun with `--xmp --link`, or with --query a query."""

import argparse
import hashlib
import io
import sqlite3
import subprocess
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path
from statistics import median

from PIL import ExifTags, Image

SAMPLE_DIRECTORY = Path(__file__).resolve().parent.parent / "sample_gallery"
IMAGES_PER_DIRECTORY = 200
IDENTIFY_ARGUMENTS = ("identify", "images", "--index", "index", "--xmp", "--link", "albums")
FIRST_YEAR = 2010  # each of the ten people is photographed in a year of their own
QUERIES = {
    "names": ("--with", "person-h", "--without", "person-a"),
    "dates": ("--after", "2015", "--before", "2018"),
}


def measure_seconds(command, directory, *arguments):
    start_time = time.perf_counter()
    full_command = [command, *arguments, "--gallery", "faces.gallery"]
    subprocess.run(full_command, cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def create_archive(command, image_count):
    """Create distinct JPEG files, and index them with the faces of the ten that were analyzed.

    The rows are inserted with SQL, so that the index keeps the format that `command` wrote.
    """
    contents = []
    Path("images").mkdir()
    for year, path in enumerate(sorted(SAMPLE_DIRECTORY.glob("visitors/person-*.png")), FIRST_YEAR):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{year}:06:01 12:00:00"
        Image.open(path).save(buffer := io.BytesIO(), "JPEG", exif=exif)
        contents.append(buffer.getvalue())
        Path("images", f"{path.stem}.jpg").write_bytes(contents[-1])
    measure_seconds(command, ".", "enroll", SAMPLE_DIRECTORY / "people")
    measure_seconds(command, ".", "identify", "images", "--index", "index")
    with closing(sqlite3.connect("index")) as connection, connection:
        for index in range(image_count - len(contents)):
            original = contents[index % len(contents)]
            path = Path(f"images/{index // IMAGES_PER_DIRECTORY:04}/{index:06}.jpg").resolve()
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content := original + str(index).encode())
            status, digest = path.stat(), hashlib.sha256(content).digest()
            signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            connection.execute(
                "INSERT INTO files VALUES (?, ?, ?)", (bytes(path), signature, digest)
            )
            connection.execute(
                "INSERT INTO contents SELECT ?, models, faces FROM contents WHERE digest = ?",
                (digest, hashlib.sha256(original).digest()),
            )


def prepare_directory(command, directory, image_count):
    """Create the archive and write its outputs, unless an earlier invocation did."""
    if not directory.exists():
        directory.mkdir(parents=True)
        with chdir(directory):
            create_archive(command, image_count)
        measure_seconds(command, directory, *IDENTIFY_ARGUMENTS)
    assert sum(1 for _ in directory.glob("albums/*/*")) == image_count


def measure_queries(command, directory, image_count, round_count):
    """Print each query's first time, which may read new sidecars, and the median of the rest."""
    for name, options in QUERIES.items():
        arguments = ("identify", "images", "--index", "index", *options)
        first_seconds, *seconds = (
            measure_seconds(command, directory, *arguments) for _ in range(1 + round_count)
        )
        print(f"| {name} | {image_count:,} | {first_seconds:.2f} s | {median(seconds):.2f} s |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=["facecli"], help="executables to compare")
    parser.add_argument("--image-counts", nargs="+", type=int, default=[5_000, 20_000])
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the archives")
    parser.add_argument("--directory", type=Path, help="keep and reuse the archives there")
    parser.add_argument("--query", action="store_true", help="time queries instead of a rerun")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.directory or Path(temporary_directory)
        for image_count in options.image_counts:
            directories = {c: root / f"{n}-{image_count}" for n, c in enumerate(options.commands)}
            for command, directory in directories.items():
                prepare_directory(command, directory, image_count)
            if options.query and options.rounds:
                for command, directory in directories.items():
                    measure_queries(command, directory, image_count, options.rounds)
                continue
            rounds = [
                [measure_seconds(*job, *IDENTIFY_ARGUMENTS) for job in directories.items()]
                for _ in range(options.rounds)
            ]
            for command, seconds in zip(directories, zip(*rounds)):
                print(f"| {command} | {image_count:,} | {median(seconds):.2f} s |", flush=True)


if __name__ == "__main__":
    main()
