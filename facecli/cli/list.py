"""The `list` command."""

import click

from facecli.cli import common, console
from facecli.cli.output import print_rows
from facecli.formatting import format_count, format_person_count
from facecli.types import Box


@click.command("list")
@click.argument("name", required=False)
@click.option(
    "--rejected", is_flag=True, help="Print the faces rejected as NAME instead of the photos."
)
@common.add_common_options
def list_gallery(context: common.CommandContext, name: str | None, rejected: bool) -> None:
    """List the enrolled people, or one person's photos.

    With NAME, the command also reports on standard error which faces you marked as someone else
    with facecli reject.

    \b
    Examples:
      facecli list
      facecli list "Ada Lovelace"
    """
    if name is None and rejected:
        raise click.UsageError("--rejected requires a NAME.")
    if name is None:
        _print_people(context)
    elif rejected:
        _print_rejections(context, name)
    else:
        _print_images(context, name)


def _print_people(context: common.CommandContext) -> None:
    people = context.get_recognizer().people()
    print_rows(context.output_format, ["name", "photos"], people)
    if not context.is_table:
        return
    image_count = sum(person.photos for person in people)
    summary = f"{format_person_count(len(people))}, {format_count(image_count, 'photo')}"
    if people:
        settings = context.get_recognizer().overview()
        summary += f"; {settings.detector} and {settings.encoder}"
        if settings.verify_threshold is not None:
            summary += f"; thresholds {settings.verify_threshold} to verify"
        if settings.verify_threshold is not None and settings.identify_threshold is not None:
            summary += f" and {settings.identify_threshold} to identify"
    console.print_message(f"{summary}.", "bold")


def _print_images(context: common.CommandContext, name: str) -> None:
    recognizer = context.get_recognizer()
    cells = [(row.name, row.path) for row in recognizer.photos(name)]
    print_rows(context.output_format, ["name", "path"], cells)
    for row in recognizer.list_rejections(name):
        assert row.box is not None
        console.print_message(f"Rejected as {row.name}: {row.path}, the face at {row.box[:2]}.")


def _print_rejections(context: common.CommandContext, name: str) -> None:
    rows = context.get_recognizer().list_rejections(name)
    cells = [(row.name, row.path, *(row.box or ()), row.time) for row in rows]
    print_rows(context.output_format, ["name", "path", *Box._fields, "time"], cells)
