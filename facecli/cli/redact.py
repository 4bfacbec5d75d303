"""The `redact` command."""

from collections import Counter
from itertools import groupby
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import RowPrinter, print_rows
from facecli.cli.stdin import expand_stdin_paths
from facecli.formatting import TIME_COLUMNS, format_count
from facecli.options import DEFAULT_REDACTION_STYLE
from facecli.types import Row


@click.command("redact")
@common.paths_argument
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    required=True,
    metavar="DIR",
    help="Write the copies to DIR.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="NAME",
    help="Keep this person visible. Repeat the option for several people.",
)
@click.option("--keep-enrolled", is_flag=True, help="Keep every enrolled person visible.")
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="Hide only this person, and any face that could be theirs. Repeat the option for several "
    "people.",
)
@common.create_validated_option(
    "--style",
    default=DEFAULT_REDACTION_STYLE,
    help=f"Hide faces in this style. The default is {DEFAULT_REDACTION_STYLE}.",
)
@common.null_option
@common.add_common_options
def redact_faces(
    context: common.CommandContext, paths: tuple[str, ...], null: bool, **options: Any
) -> int:
    """Write copies of images and videos with faces hidden.

    By default every face is hidden, and no gallery is needed. The options --keep, --keep-enrolled
    and --only select people from the gallery.

    The copies have the input's directory structure and none of its metadata, and they replace the
    copies of an earlier run. A face can be missed, so review the copies before you publish them.
    The exit code is 1 if any file could not be copied.

    \b
    Examples:
      facecli redact street.jpg --out public/
      facecli redact trip/ --out public/ --keep "Ada Lovelace" --style blur
      facecli redact concert.mp4 --out public/ --only "Alan Turing"
    """
    printer = RowPrinter(context.output_format, [*TIME_COLUMNS, "output"])

    def print_row(row: Row) -> None:
        if row.status == "error":
            context.observer.warn_if_skipped(row)
        if not context.is_table:
            printer.print_rows([row])

    recognizer = context.get_recognizer()
    rows = recognizer.redact(expand_stdin_paths(paths, null), on_row=print_row, **options)
    console.stop_progress()
    if context.is_table:
        print_rows("table", ["copy", "hidden", "visible"], _summarize_copies(rows))
    else:
        printer.print_rows([])  # a CSV has its header even with no rows
    error_count = sum(row.status == "error" for row in rows)
    if console.is_terminal():
        copies = format_count(len({row.output for row in rows if row.output}), "copy", "copies")
        failures = f"; {format_count(error_count, 'file')} failed" if error_count else ""
        console.print_message(f"Wrote {copies} to {options['out']}{failures}.", "bold")
    return 1 if error_count else 0


def _summarize_copies(rows: list[Row]) -> list[tuple[str, int, str]]:
    """Return each copy's path, its count of redacted rows, and who is visible in it."""
    table = []
    for output_path, group in groupby(rows, lambda row: row.output):
        if output_path:
            file_rows = list(group)
            name_counts = Counter(row.name for row in file_rows if row.status == "kept")
            unknown_count = name_counts.pop(None, 0)
            names = [*map(str, name_counts), *[f"{unknown_count} unknown"] * bool(unknown_count)]
            hidden_count = sum(row.status == "redacted" for row in file_rows)
            table.append((output_path, hidden_count, ", ".join(names)))
    return table
