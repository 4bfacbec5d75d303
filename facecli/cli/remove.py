"""The `remove` command."""

import click

from facecli.cli import common, console
from facecli.formatting import format_count


@click.command("remove")
@click.argument("name")
@click.option("--photo", type=common.UNCHECKED_PATH, metavar="PATH", help="Remove only this photo.")
@common.add_common_options
def remove_person(context: common.CommandContext, name: str, photo: str | None) -> None:
    """Erase a person, or one of their photos, from the gallery.

    No data about a removed person remains in the gallery file, including their rejections. A
    single removed photo is skipped when its directory is enrolled again. The original photos are
    not changed.

    \b
    Examples:
      facecli remove "Ada Lovelace"
      facecli remove "Ada Lovelace" --photo "people/Ada Lovelace/blurred.jpg"
    """
    removed_count = context.get_recognizer().remove(name, photo=photo)
    count_text = format_count(removed_count, "photo")
    console.print_message(
        f"Removed {count_text} of {name}." if photo else f"Removed {name}, with {count_text}."
    )
