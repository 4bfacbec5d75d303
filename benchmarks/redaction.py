"""Measures `facecli redact` from the pixels of its copies: coverage, identity and speed."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
from harness import PICK_CENTER, print_table_row, run_benchmarks, run_facecli
from PIL import Image

STYLES = ("solid", "pixelate", "blur")
MAX_BLACK_VALUE = 24  # a solid mask's pixels, with the ringing of JPEG compression
MIN_HIDDEN_FRACTION = 0.9  # of a labeled box, for its face to count as hidden
MIN_FACE_WIDTHS_PIXELS = (20, 12)
PERSON_COUNT = 100
VIDEO_SECONDS = 10


def measure_coverage(arguments):
    """Print the fraction of WIDER FACE's valid boxes that are black in the copies."""
    run_facecli("redact", arguments.wider, "--out", "copies")
    widths, hidden_fractions, area_fractions = [], [], []
    for name, boxes in json.loads(arguments.boxes.read_text()).items():
        is_black = read_black_pixels(Path("copies", name))
        was_black = read_black_pixels(arguments.wider / name)
        area_fractions.append((is_black & ~was_black).mean())
        for left, top, width, height, is_invalid in boxes:
            region = np.s_[max(0, top) : top + height, max(0, left) : left + width]
            # Pixels that were already black are no evidence of a mask.
            is_evidence = ~was_black[region]
            if not is_invalid and is_evidence.any():
                widths.append(width)
                hidden_fractions.append(is_black[region][is_evidence].mean())
    print_table_row("Face width", "Faces", "Hidden")
    for min_width in MIN_FACE_WIDTHS_PIXELS:
        is_hidden = np.array(hidden_fractions)[np.array(widths) >= min_width] >= MIN_HIDDEN_FRACTION
        print_table_row(f"{min_width} px and more", len(is_hidden), f"{is_hidden.mean():.1%}")
    print(f"Masks cover {np.median(area_fractions):.1%} of the median image.")


def measure_identity(arguments):
    """Print how often `identify` names a redacted LFW face, or ranks the right person first."""
    probes = enroll_people(arguments.lfw)
    print_table_row("Style", "Images", "With a detection", "Named", "Rank 1 at any score")
    for style in ("original", *STYLES):
        if style != "original":
            run_facecli("redact", *probes, "--out", style, "--style", style)
        paths = probes if style == "original" else [style]
        named_rows = [row for row in run_facecli("identify", *paths).rows if row["name"]]
        rows = run_facecli("identify", *paths, "--threshold", "-1").rows
        detected_paths = {row["path"] for row in rows if row["box"]}
        rank1_paths = {
            row["path"]
            for row in rows
            if row["candidates"] and row["candidates"][0]["name"] == parse_person_name(row["path"])
        }
        print_table_row(style, len(probes), len(detected_paths), len(named_rows), len(rank1_paths))


def measure_selection(arguments):
    """Print what happens to the central face of LFW images with --keep and with --only."""
    probes = enroll_people(arguments.lfw)
    names = sorted(map(parse_person_name, probes))[::20]
    print_table_row("Option", "Named people hidden", "Other people hidden")
    for label, options in {
        "--keep-enrolled": ["--keep-enrolled"],
        f"--only, {len(names)} people": [word for name in names for word in ("--only", name)],
    }.items():
        run_facecli("redact", *probes, "--out", "copies", *options)
        totals, hidden_counts = Counter(), Counter()
        for path in probes:
            is_named = "--only" not in options or parse_person_name(path) in names
            totals[is_named] += 1
            is_black = read_black_pixels(Path("copies", path.name))
            hidden_counts[is_named] += is_black[100:160, 100:150].mean() > 0.5
        cells = (f"{hidden_counts[key]} of {totals[key]}" for key in (True, False))
        print_table_row(label, *cells)


def measure_video_speed(arguments):
    """Print the speed on a clip that is looped and scaled to 720p, as a multiple of real time."""
    input_options = ["-stream_loop", "-1", "-i", arguments.clip, "-t", str(VIDEO_SECONDS)]
    output_options = ["-vf", "scale=1280:720,setsar=1", "-r", "30", "-preset", "veryfast"]
    subprocess.run(
        ["ffmpeg", "-v", "error", *input_options, *output_options, "720p.mp4"], check=True
    )
    measurement = run_facecli("redact", "720p.mp4", "--out", "copies")
    print(f"{VIDEO_SECONDS / measurement.seconds:.2f}x real time, {measurement.megabytes:.0f} MB")


def enroll_people(lfw_directory):
    """Enroll the first image of `PERSON_COUNT` people, and return the second image of each."""
    image_lists = (sorted(directory.glob("*.jpg")) for directory in sorted(lfw_directory.iterdir()))
    pairs = [paths[:2] for paths in image_lists if len(paths) > 1][:PERSON_COUNT]
    Path("people").mkdir()
    for path, _ in pairs:
        Path("people", path.parent.name).mkdir()
        Path("people", path.parent.name, path.name).write_bytes(path.read_bytes())
    rows = run_facecli("enroll", "people", *PICK_CENTER).rows
    enrolled_names = {row["name"] for row in rows if row["status"] == "enrolled"}
    return [probe for _, probe in pairs if probe.parent.name in enrolled_names]


def parse_person_name(path):
    """Return "Ada_Lovelace" for a path that ends in Ada_Lovelace_0002.jpg."""
    return Path(path).stem.rpartition("_")[0]


def read_black_pixels(path):
    return np.asarray(Image.open(path).convert("L")) <= MAX_BLACK_VALUE


if __name__ == "__main__":
    benchmarks = {
        "coverage": measure_coverage,
        "identity": measure_identity,
        "selection": measure_selection,
        "video": measure_video_speed,
    }
    run_benchmarks(
        __doc__,
        benchmarks,
        ("wider", "A directory of WIDER FACE images"),
        ("boxes", "JSON: for each image's name, a list of [left, top, width, height, invalid]"),
        ("clip", "A video of a moving person"),
    )
