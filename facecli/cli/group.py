"""The `group` command."""

from collections import Counter, defaultdict
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import RowPrinter, get_time_columns, print_rows
from facecli.cli.stdin import expand_stdin_paths
from facecli.formatting import format_count
from facecli.options import DEFAULT_MIN_FACES
from facecli.types import Row

MAX_TABLE_GROUP_COUNT = 20


@click.command("group")
@common.paths_argument
@common.create_directory_option(
    "--out", "Write each group's face crops to a subdirectory of DIR, with an HTML overview."
)
@common.create_validated_option(
    "--min-faces",
    default=DEFAULT_MIN_FACES,
    metavar="N",
    help=f"Keep only groups of at least N faces. The default is {DEFAULT_MIN_FACES}.",
)
@common.videos_option
@common.index_option
@common.null_option
@common.add_common_options
def group_faces(
    context: common.CommandContext, paths: tuple[str, ...], null: bool, **options: Any
) -> int:
    """Cluster unnamed faces into one group for each person.

    With --out, you can rename the directories of the people you know, and then pass DIR to facecli
    enroll. The command needs no gallery, but if one exists, the faces that match its people are
    excluded from the groups.

    The output is the rows of identify with a group number, where 1 is the largest group. A terminal
    shows only the largest groups. The exit code is 1 if any file could not be read.

    \b
    Example:
      facecli group ~/Pictures --index pictures.index --out who/
    """
    rows = context.get_recognizer().group(expand_stdin_paths(paths, null), **options)
    console.stop_progress()
    if context.is_table:
        _print_largest_groups(rows, has_directories=options["out"] is not None)
        for row in rows:
            if row.status == "error":
                context.observer.warn_if_skipped(row)
    else:
        json_fields = (
            ["group_directory", "duplicate_of"] if context.output_format == "jsonl" else []
        )
        extra_fields = ["group", *json_fields, *get_time_columns(paths, options["videos"])]
        RowPrinter(context.output_format, extra_fields).print_rows(rows)
    if console.is_terminal():
        console.print_message(_format_summary(rows), "bold")
    return 1 if any(row.status == "error" for row in rows) else 0


def _format_summary(rows: list[Row]) -> str:
    group_sizes = Counter(row.group for row in rows if row.group and not row.duplicate_of)
    ungrouped_count = sum(row.status == "unknown" and not row.group for row in rows)
    match_count = sum(row.status == "match" for row in rows)
    return (
        f"{format_count(group_sizes.total(), 'face')} in "
        f"{format_count(len(group_sizes), 'group')}; {ungrouped_count:,} in none; "
        f"{match_count:,} named by the gallery."
    )


def _print_largest_groups(rows: list[Row], *, has_directories: bool) -> None:
    """With `has_directories`, label each group by its directory, whose number is permanent."""
    rows_by_label: dict[str | int, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.group or 0):
        label = row.group_directory if has_directories else row.group
        if label and not row.duplicate_of:
            rows_by_label[label].append(row)
    table = [(label, len(members), members[0].path) for label, members in rows_by_label.items()]
    columns = ["directory" if has_directories else "group", "faces", "first in"]
    print_rows("table", columns, table[:MAX_TABLE_GROUP_COUNT])
