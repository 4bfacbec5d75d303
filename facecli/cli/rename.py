"""The `rename` command."""

import click

from facecli.cli import common, console


@click.command("rename")
@click.argument("old")
@click.argument("new")
@click.option("--force", is_flag=True, help="Merge even if the faces appear to differ.")
@common.add_common_options
def rename_person(context: common.CommandContext, old: str, new: str, force: bool) -> None:
    """Rename a person, or merge two.

    If NEW is already enrolled, it receives the photos of OLD. A directory that is still named OLD
    is enrolled as NEW from then on.

    \b
    Example:
      facecli rename Ada "Ada Lovelace"
    """
    is_merged = context.get_recognizer().rename(old, new, force=force)
    console.print_message(f"Merged {old} into {new}." if is_merged else f"Renamed {old} to {new}.")
