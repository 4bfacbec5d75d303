"""The `compare` command."""

from typing import Any

import click

from facecli.cli import common
from facecli.cli.output import print_verification_row


@click.command("compare")
@click.argument("images", nargs=2, type=common.UNCHECKED_PATH, metavar="PHOTO PHOTO")
@common.pick_option
@common.threshold_option
@common.quiet_option
@common.add_common_options
def compare_images(
    context: common.CommandContext, images: tuple[str, str], quiet: bool, **options: Any
) -> int:
    """Check whether two photos show the same person.

    This command needs no gallery, and has the exit codes of verify. It prints the second photo's
    row, with the first photo's path as the name.

    \b
    Example:
      facecli compare passport.jpg selfie.jpg
    """
    row = context.get_recognizer().compare(*images, **options)
    return print_verification_row(context.output_format, row, quiet=quiet)
