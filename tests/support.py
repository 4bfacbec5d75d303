"""Helpers that run the CLI as a script would, and compose images from the sample faces."""

import ctypes
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from forked_command import run_forked
from PIL import Image

PROJECT_ROOT = Path(__file__).resolve().parent.parent
PEOPLE_DIRECTORY = PROJECT_ROOT / "sample_gallery" / "people"
PROBE_DIRECTORY = PROJECT_ROOT / "sample_gallery" / "visitors"
PERSON_NAMES = [f"person-{letter}" for letter in "abcdefghij"]
CLI_COMMAND = [sys.executable, "-m", "facecli"]
COMMAND_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.01
SAMPLE_FACE_WIDTH_PIXELS = 70  # in a sample image of 92 x 112 pixels


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]

    def get_column(self, field):
        return [row[field] for row in self.rows]


def require_program(name):
    """Return a mark that skips a test if the executable `name` is not installed."""
    return pytest.mark.skipif(not shutil.which(name), reason=f"requires {name}")


def wait_until(condition, timeout=COMMAND_TIMEOUT_SECONDS):
    """Poll `condition` until it returns a true value, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(POLL_INTERVAL_SECONDS)


def build_environment(overrides):
    """Return the current environment with `overrides`, in which None unsets a variable."""
    variables = os.environ | overrides
    return {name: str(value) for name, value in variables.items() if value is not None}


def _build_process_options(env, unprivileged=False, max_file_bytes=None):
    def apply_limits():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs inherit SIG_IGN
        if unprivileged and os.getuid() == 0:
            _drop_root_capabilities()
        if max_file_bytes:  # writes past it fail as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    return {"env": build_environment(env or {}), "preexec_fn": apply_limits}


def _drop_root_capabilities():
    """Drop the two capabilities that let root bypass file permissions."""
    pr_capbset_drop, dac_override, dac_read_search = 24, 1, 2
    for capability in (dac_override, dac_read_search):
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, capability, 0, 0, 0) == 0


def run_cli(*arguments, exit_code=0, output_format="jsonl", stdin=b"", env=None, **limits):
    """Run the CLI, assert that it did not crash, and return its `CommandResult`.

    Args:
        *arguments: Converted to strings.
        exit_code: The expected exit code, or None to accept any.
        output_format: The value of --format, or None to omit the option.
        stdin: The bytes of standard input.
        env: Overrides for `build_environment`.
        **limits: `unprivileged=True` enforces file permissions for root, and `max_file_bytes`
            simulates a full disk.
    """
    format_options = ["--format", output_format] if output_format else []
    arguments = [*map(str, arguments), *format_options]
    if env or limits:  # these can change how the interpreter and the libraries start
        process = subprocess.run(
            [*CLI_COMMAND, *arguments],
            input=stdin,
            capture_output=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
            **_build_process_options(env, **limits),
        )
    else:
        process = run_forked(arguments, stdin=stdin, timeout=COMMAND_TIMEOUT_SECONDS)
    result = CommandResult(
        process.returncode, os.fsdecode(process.stdout), os.fsdecode(process.stderr)
    )
    assert "Traceback" not in result.stderr and "Unexpected" not in result.stderr, result.stderr
    assert exit_code in (None, result.exit_code), result
    return result


def start_cli(*arguments, env=None):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [*CLI_COMMAND, *map(str, arguments)], **pipes, **_build_process_options(env)
    )


def run_expecting_error(*arguments, **options):
    """Run the CLI, assert that it exits with 2 and no output, and return the error message."""
    result = run_cli(*arguments, exit_code=2, **options)
    assert result.stdout == ""
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]


def get_photo_counts(*options):
    return {row["name"]: row["photos"] for row in run_cli("list", *options).rows}


def execute_sql(statement, *values, gallery="faces.gallery"):
    with closing(sqlite3.connect(gallery, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def get_sample_path(letter, number=None):
    """Return a sample person's enrollment image `number` (1 to 5), or by default their probe."""
    name = f"person-{letter}"
    if number is None:
        return PROBE_DIRECTORY / f"{name}.png"
    return PEOPLE_DIRECTORY / name / f"{number}.png"


def get_non_mated_path(number=1):
    return PROBE_DIRECTORY / f"stranger-{number}.png"


def copy_files(files):
    """Copy `files`, a mapping from target path to source path, creating directories."""
    for target, source in files.items():
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def create_image_variants(directory, count):
    """Write `count` distinct images of person-a to a new `directory`, and return their paths."""
    Path(directory).mkdir(parents=True)
    paths = [Path(directory, f"{index:03}.jpg") for index in range(count)]
    for index, path in enumerate(paths):
        resize_face(get_sample_path("a", 1 + index % 5), 80 + index // 5).save(path)
    return paths


def resize_face(source, face_width=2 * SAMPLE_FACE_WIDTH_PIXELS):
    image = Image.open(source).convert("RGB")
    size = [round(side * face_width / SAMPLE_FACE_WIDTH_PIXELS) for side in image.size]
    return image.resize(size, Image.Resampling.LANCZOS)


def compose_scene(size, *faces):
    """Return a smooth random image of `size` with `faces`, each a (path, face width, x, y)."""
    colors = np.random.default_rng(0).integers(40, 160, (6, 8, 3), dtype=np.uint8)
    canvas = Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)
    for source, width, x, y in faces:
        tile = resize_face(source, width)
        canvas.paste(tile, (x - tile.width // 2, y - tile.height // 2))
    return canvas


def box_contains_point(box, x, y):
    left, top, width, height = box
    return left <= x <= left + width and top <= y <= top + height
