"""The `detect` command."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import RecordWriter, get_time_columns
from facecli.cli.stdin import expand_stdin_paths
from facecli.formatting import TIME_COLUMNS, OutputRecord, format_count
from facecli.types import Box, DetectionRow
lazy from facecli.cli.tables import DetectionTable

# Left and right are the sides in an upright image of the face.
LANDMARK_NAMES = ("left_eye", "right_eye", "nose", "left_mouth", "right_mouth")
LANDMARK_COLUMNS = tuple(f"{name}_{axis}" for name in LANDMARK_NAMES for axis in "xy")
COLUMNS = ("path", "status", "face", *Box._fields, "confidence", *LANDMARK_COLUMNS, "reason")


@click.command("detect")
@common.paths_argument
@click.option(
    "--embeddings", is_flag=True, help="Also print each face's embedding and distance scale."
)
@common.create_directory_option("--crops", "Write a JPEG of each face to DIR.")
@common.videos_option
@common.create_validated_option(
    "--detector", help="Use this face detector. The default is the gallery's, or yunet."
)
@common.null_option
@common.add_common_options
def detect_faces(
    context: common.CommandContext, paths: tuple[str, ...], null: bool, **options: Any
) -> int:
    """Find and number the faces in photos and videos.

    The command prints a row for each face, with its number, box, confidence and landmarks. The
    number is the N that enroll, verify and reject take as --face N. No gallery is needed; if there
    is one, its detector and encoder are used. The exit code is 1 if any file could not be read.

    \b
    Examples:
      facecli detect team.jpg
      facecli detect party/ --crops faces/
      facecli detect party/ --embeddings --format jsonl > faces.jsonl
    """
    rows = context.get_recognizer().detect_all(expand_stdin_paths(paths, null), **options)
    extra_fields = ["crop"] if options["crops"] else []
    if options["embeddings"]:
        extra_fields += ["distance_scale", "embedding"]
    extra_fields += get_time_columns(paths, options["videos"])
    if context.is_table:
        write_records = DetectionTable().print_records
    else:
        write_records = RecordWriter(context.output_format, [*COLUMNS, *extra_fields]).write_records
    face_count = error_count = 0
    for row in rows:
        record = _convert_to_record(row, extra_fields)
        write_records([record if context.output_format == "jsonl" else _flatten_record(record)])
        face_count += row.status == "detected"
        error_count += row.status == "error"
    write_records([])  # a CSV has its header even with no rows
    console.stop_progress()
    if console.is_terminal():
        file_count = format_count(context.observer.processed_count, "file")
        console.print_message(f"{format_count(face_count, 'face')} in {file_count}.", "bold")
    return 1 if error_count else 0


def _convert_to_record(row: DetectionRow, extra_fields: Sequence[str]) -> dict[str, Any]:
    """Convert `row` to its JSON object, with rounded numbers. A track always has its times."""
    record: dict[str, Any] = {
        "path": row.path,
        "status": row.status,
        "face": row.face,
        "box": row.box,
        "confidence": row.confidence and round(row.confidence, 4),
        "landmarks": row.landmarks and [[round(x, 1), round(y, 1)] for x, y in row.landmarks],
        "reason": row.reason,
    }
    if row.start is not None:
        extra_fields = [*extra_fields, *TIME_COLUMNS]
    record |= {field: getattr(row, field) for field in extra_fields}
    if row.embedding is not None and row.distance_scale is not None:
        record["distance_scale"] = round(row.distance_scale, 6)
        record["embedding"] = [round(value, 6) for value in row.embedding.tolist()]
    return record


def _flatten_record(record: dict[str, Any]) -> OutputRecord:
    """Give each coordinate a column, and the embedding one cell with a JSON array."""
    flat_record = record | dict(zip(Box._fields, record["box"] or ()))
    flat_record |= zip(LANDMARK_COLUMNS, chain.from_iterable(record["landmarks"] or ()))
    if record.get("embedding"):
        flat_record["embedding"] = json.dumps(record["embedding"], separators=(",", ":"))
    return flat_record
