"""The `enroll` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import RowPrinter
from facecli.cli.stdin import expand_stdin_paths
from facecli.formatting import format_count, format_person_count
from facecli.types import Row


@click.command("enroll")
@common.paths_argument
@click.option("--name", metavar="NAME", help="Enroll every photo as this person.")
@click.option("--from-tags", is_flag=True, help="Take the names from the photos' face tags.")
@common.pick_option
@common.face_option
@common.create_encoder_option("Use this encoder for a new gallery. The default is sface.")
@common.detector_option
@click.option(
    "--force",
    is_flag=True,
    help="Also enroll photos that appear to show someone else, or that were removed or rejected.",
)
@common.null_option
@common.add_common_options
def enroll_people(
    context: common.CommandContext, paths: tuple[str, ...], null: bool, **options: Any
) -> int:
    """Add people's photos to the gallery.

    A PATH is usually a directory with a subdirectory for each person (people/Ada Lovelace/*.jpg),
    or with one photo of each person (people/Ada Lovelace.jpg). It can also be a photo, a CSV file
    with a name and a photo's path in each row, or another gallery, whose people and rejections are
    copied.

    The gallery is created if it does not exist. When you run the command again, it analyzes only
    new and changed photos. The exit code is 1 if any photo was skipped.

    \b
    Examples:
      facecli enroll people/
      facecli enroll holiday/ada1.jpg holiday/ada2.jpg --name "Ada Lovelace"
      facecli enroll roster.csv
      facecli enroll other.gallery
      facecli enroll ~/Pictures --from-tags
      facecli enroll people/ --encoder eigenfaces -g classic.gallery
    """
    printer = RowPrinter(context.output_format)

    def print_row(row: Row) -> None:
        if not context.is_table:
            printer.print_rows([row])
            context.observer.warn_if_skipped(row)
        elif row.reason:  # a table lists only the rows that need attention
            printer.print_rows([row])

    inputs = expand_stdin_paths(paths, null)
    rows = context.get_recognizer().enroll(inputs, on_row=print_row, **options)
    console.stop_progress()
    console.print_message(_format_summary(rows, context.gallery_path), "bold")
    return 0 if all(rows) else 1


def _format_summary(rows: Sequence[Row], gallery_path: Path) -> str:
    enrolled_rows = [row for row in rows if row.status == "enrolled"]
    names = {row.name for row in enrolled_rows}
    summary = f"Enrolled {format_count(len(enrolled_rows), 'photo')}"
    if len(names) == 1:
        summary += f" of {enrolled_rows[0].name}"
    elif names:
        summary += f" of {format_person_count(len(names))}"
    summary += f" in {gallery_path}"
    if unchanged_count := sum(row.status == "unchanged" for row in rows):
        summary += f"; {unchanged_count:,} unchanged"
    if skipped_count := sum(not row for row in rows):
        summary += f"; {skipped_count:,} skipped"
    return f"{summary}."
