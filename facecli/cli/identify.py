"""The `identify` command."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import (
    RowPrinter,
    get_time_columns,
    print_records,
    print_rows,
    write_stdout,
)
from facecli.cli.stdin import expand_stdin_paths
from facecli.errors import FacecliError, MissingLabelsError
from facecli.formatting import format_count
from facecli.types import Presence, Row
lazy from facecli.cli.tables import get_table_width, shorten_path

ENROLLMENT_OPTIONS = ("encoder", "detector", "pick")  # these apply only to --known
FILTER_OPTIONS = ("only", "with_", "without", "after", "before")
SUMMARY_PATH_WIDTH_FRACTION = 0.3  # of the summary table's width, for each of its two paths


@click.command("identify")
@common.paths_argument
@common.create_validated_option(
    "--top", default=1, metavar="K", help="List the K most similar people for each face."
)
@common.only_option
@click.option(
    "--with",
    "with_",
    multiple=True,
    metavar="NAME",
    help="Keep only the files that show this person. Repeat the option to require several people.",
)
@click.option(
    "--without",
    multiple=True,
    metavar="NAME",
    help="Leave out the files that show this person. Repeat the option for several people.",
)
@click.option(
    "--after",
    metavar="DATE",
    help="Keep only the files taken in this period or later: 2019, 2019-06 or 2019-06-30.",
)
@click.option("--before", metavar="DATE", help="Keep only the files taken before this period.")
@click.option(
    "--print0", is_flag=True, help="Print only the paths that have a match, for xargs -0."
)
@click.option(
    "--summary", is_flag=True, help="Print one row for each person, with counts and times."
)
@common.create_directory_option("--annotate", "Write copies with boxes and names to DIR.")
@click.option(
    "--xmp", is_flag=True, help="Write the names to PHOTO.EXT.xmp sidecars, for photo managers."
)
@common.create_directory_option(
    "--link", "Maintain a subdirectory of DIR for each person, with links to their photos."
)
@common.create_directory_option(
    "--copy", "Maintain a subdirectory of DIR for each person, with copies of their photos."
)
@common.videos_option
@common.index_option
@click.option(
    "--known",
    type=click.Path(exists=True),
    multiple=True,
    metavar="PATH",
    help="Enroll this directory or photo for this run only, and use it instead of the gallery. "
    "Repeat the option for several paths.",
)
@common.create_encoder_option("Use this encoder with --known. The default is sface.")
@common.detector_option
@common.pick_option
@common.threshold_option
@common.null_option
@common.add_common_options
def identify_faces(
    context: common.CommandContext,
    *,
    paths: tuple[str, ...],
    print0: bool,
    summary: bool,
    known: tuple[str, ...],
    null: bool,
    **options: Any,
) -> int:
    """Identify the faces in photos and videos.

    A PATH is a photo, a video, a directory, or - for a list of paths on standard input. The command
    prints a row for each face in a photo, for each track (a person's continuous appearance) in a
    video, and for each file that has no face. A face that matches nobody in the gallery is unknown.

    The options --encoder, --detector and --pick apply only with --known. The exit code is 1 if any
    file could not be read, or if its output could not be written.

    \b
    Examples:
      facecli identify party/ --annotate labeled/
      facecli identify ~/Pictures --index pictures.index --xmp --link albums/
      facecli identify ~/Pictures --with Ada --with Bea --after 2019 --copy gift/
      facecli identify event/ --known selfie.jpg --print0 | xargs -0 ls -l
      facecli identify lesson.mp4 --summary
    """
    enrollment_options = {name: options.pop(name) for name in ENROLLMENT_OPTIONS}
    if not known and any(enrollment_options.values()):
        raise click.UsageError(
            "--encoder, --detector and --pick require --known; a gallery stores its own models."
        )
    if print0 and summary:
        raise click.UsageError("--print0 and --summary cannot be combined.")
    start_time = time.monotonic()
    recognizer = context.get_recognizer(in_memory=bool(known))
    if known:
        _enroll_known(context, known, enrollment_options)
    else:
        common.use_command_flags(excluded=ENROLLMENT_OPTIONS)
    status_counts: Counter[str] = Counter()
    time_columns = get_time_columns(paths, options["videos"])
    is_filtered = any(options[name] for name in FILTER_OPTIONS)
    prints_error_rows = not (print0 or summary or is_filtered)

    def count_statuses(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            status_counts[row.status] += 1
            if row.status != "error" or prints_error_rows:
                yield row
            else:
                context.observer.warn_if_skipped(row)

    rows = count_statuses(recognizer.identify(expand_stdin_paths(paths, null), **options))
    if summary:
        _print_summary(context, recognizer.summary(rows))
    elif print0:
        for path, _ in groupby(row.path for row in rows if row):
            write_stdout(path + "\0")
    else:
        printer = RowPrinter(context.output_format, time_columns, top=options["top"])
        for row in rows:
            printer.print_rows([row])
        printer.print_header()  # a CSV has its header even with no rows
    console.stop_progress()
    if console.is_terminal():
        noun = "file" if time_columns else "photo"
        console.print_message(
            f"{format_count(context.observer.processed_count, noun)} in "
            f"{time.monotonic() - start_time:.1f} s: {_format_outcome(status_counts, options)}",
            "bold",
        )
    return 1 if status_counts["error"] else 0


def _enroll_known(
    context: common.CommandContext, paths: Sequence[str], options: Mapping[str, Any]
) -> None:
    """Enroll each path in memory. Unlabeled images are one person, who is named after the path."""
    recognizer = context.get_recognizer(in_memory=True)
    rows = []
    for path in paths:
        try:
            rows += recognizer.enroll(path, **options)
        except MissingLabelsError:
            name = Path(path).resolve().name if Path(path).is_dir() else Path(path).stem
            rows += recognizer.enroll(path, name=name, **options)
    for row in rows:
        context.observer.warn_if_skipped(row)
    if not any(rows):
        raise FacecliError(
            f"Nobody could be enrolled from --known {', '.join(paths)}; give photos that each show "
            "one clear face."
        )


def _print_summary(context: common.CommandContext, presences: Sequence[Presence]) -> None:
    if not context.is_table:
        columns = [field.name for field in fields(Presence)]
        print_records(context.output_format, columns, list(map(asdict, presences)))
        return
    # Nine columns do not fit a terminal, so each sighting is one cell of several lines.
    rows = [
        (
            presence.name,
            (presence.count, _format_seconds(presence.seconds)),
            _format_sighting(presence.first_path, presence.first_taken, presence.start),
            _format_sighting(presence.last_path, presence.last_taken, presence.end),
        )
        for presence in presences
    ]
    print_rows("table", ["name", "count", "first", "last"], rows)


def _format_sighting(
    path: str, capture_date: str | None, video_seconds: float | None
) -> tuple[str | None, ...]:
    max_path_width = int(get_table_width() * SUMMARY_PATH_WIDTH_FRACTION)
    return shorten_path(path, max_path_width), capture_date, _format_seconds(video_seconds, "at ")


def _format_seconds(seconds: float | None, prefix: str = "") -> str | None:
    return None if seconds is None else f"{prefix}{seconds:.1f} s"


def _format_outcome(status_counts: Counter[str], options: Mapping[str, Any]) -> str:
    """Format the number of rows of each status, and the output directories."""
    outcome = f"{format_count(status_counts['match'], 'face')} named"
    if not options["only"]:
        outcome += f", {status_counts['unknown']:,} unknown"
    if status_counts["no_face"]:
        outcome += f", {status_counts['no_face']:,} with no face"
    if status_counts["error"]:
        outcome += f", {status_counts['error']:,} with errors"
    outcome += "."
    if options["annotate"]:
        outcome += f" Annotated copies are in {options['annotate']}."
    if options["link"]:
        outcome += f" Albums are in {options['link']}."
    if options["copy"]:
        outcome += f" Copies are in {options['copy']}."
    return outcome
