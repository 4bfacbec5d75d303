"""The `reject` command."""

import click

from facecli.cli import common, console
from facecli.cli.output import RowPrinter
from facecli.formatting import format_count


@click.command("reject")
@click.argument("name")
@click.argument("images", nargs=-1, required=True, type=common.UNCHECKED_PATH, metavar="PHOTO...")
@common.face_option
@click.option("--undo", is_flag=True, help="Allow the faces in these photos to match NAME again.")
@common.add_common_options
def reject_faces(
    context: common.CommandContext,
    *,
    name: str,
    images: tuple[str, ...],
    face: int | None,
    undo: bool,
) -> int:
    """Correct a wrong name: record that a face is not NAME.

    Without --face, the command rejects the face in PHOTO that is most similar to NAME. That face
    never gets the name again, and neither does a face that is more similar to it than to NAME. The
    next identify run updates tags and albums. The exit code is 1 if any photo was skipped.

    \b
    Examples:
      facecli reject "Ada Lovelace" holiday/cousin.jpg
      facecli reject "Ada Lovelace" holiday/party.jpg --face 3
      facecli reject "Ada Lovelace" holiday/cousin.jpg --undo
    """
    rows = context.get_recognizer().reject(name, images, face=face, undo=undo)
    RowPrinter(context.output_format).print_rows(rows)
    failures = [row for row in rows if row.name is None]
    if not context.is_table:
        for row in failures:
            context.observer.warn_if_skipped(row)
    change_count = len(rows) - len(failures)
    if undo:
        console.print_message(f"Undid {format_count(change_count, 'rejection')} as {name}.", "bold")
    else:
        console.print_message(f"Rejected {format_count(change_count, 'face')} as {name}.", "bold")
    return 1 if failures else 0
