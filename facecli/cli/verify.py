"""The `verify` command."""

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from facecli.cli import common, stdin
from facecli.cli.output import RowPrinter, print_verification_row
from facecli.errors import FacecliError
from facecli.types import Row

type ClaimVerifier = Callable[[str, str | io.BytesIO], Row]


@click.command("verify")
@click.argument("name", required=False)
@click.argument("photo", required=False, type=common.UNCHECKED_PATH)
@click.option(
    "--batch",
    is_flag=True,
    help="Verify each line of standard input, which has a name, a tab and a path.",
)
@common.pick_option
@common.face_option
@common.threshold_option
@common.liveness_option
@common.quiet_option
@common.add_common_options
def verify_identity(
    context: common.CommandContext, *, batch: bool, quiet: bool, **options: Any
) -> int:
    """Check whether a photo shows the claimed person.

    The exit code is 0 if the face is accepted as NAME, 1 if it is not, 2 for an error, and 3 if the
    photo has no usable face or several equally prominent ones. If PHOTO is -, the image is read
    from standard input. With --batch, the command keeps running, and each row's status is the
    result.

    A printed photo of the person is accepted unless you pass --liveness.

    \b
    Examples:
      facecli verify "Ada Lovelace" door.jpg --liveness antispoof.onnx --quiet && open_the_door
      take_photo | facecli verify "Ada Lovelace" -
      facecli verify --batch < claims.tsv
    """
    name, image_path = options.pop("name"), options.pop("photo")
    if batch and (name is not None or quiet):
        raise click.UsageError("--batch cannot be combined with NAME, PHOTO or --quiet.")
    if not batch and image_path is None:
        raise click.UsageError("Give NAME and PHOTO, or --batch.")
    verify_claim: ClaimVerifier = partial(context.get_recognizer().verify, **options)
    if not batch:
        image = _read_stdin_image() if image_path == "-" else image_path
        return print_verification_row(context.output_format, verify_claim(name, image), quiet=quiet)
    context.get_recognizer().load(liveness=options["liveness"])
    printer = RowPrinter(context.output_format, ["distance"])
    printer.print_header()
    for lines in stdin.read_line_batches(b"\n"):
        for line in lines:
            printer.print_rows([_verify_line(line, verify_claim)])
    return 0


def _read_stdin_image() -> io.BytesIO:
    file = io.BytesIO(sys.stdin.buffer.read())
    file.name = "-"  # becomes the row's path
    return file


def _verify_line(line: str, verify_claim: ClaimVerifier) -> Row:
    """Verify one "name<TAB>path" line. A failure gives an error row, so every line gets a row."""
    name, _, raw_path = line.removeprefix("\ufeff").partition("\t")
    path = stdin.normalize_path_line(raw_path)
    if not path:
        return Row("", "error", reason="a line must have a name, a tab and an image path")
    try:
        return verify_claim(name, path)
    except FacecliError as error:
        return Row(path, "error", reason=str(error).removesuffix("."))
