"""The `watch` command."""

import signal
from typing import NoReturn

import click

from facecli.cli import common
from facecli.cli.output import RowPrinter
from facecli.formatting import TIME_COLUMNS

EXIT_TERMINATED = 128 + signal.SIGTERM


@click.command("watch")
@click.argument("source", type=common.UNCHECKED_PATH)
@common.only_option
@click.option(
    "--once",
    is_flag=True,
    help="Exit with 0 at the first match, or with 1 if the source ends first.",
)
@common.threshold_option
@common.liveness_option
@common.add_common_options
def watch_source(
    context: common.CommandContext,
    *,
    source: str,
    only: tuple[str, ...],
    once: bool,
    threshold: float | None,
    liveness: str | None,
) -> int:
    """Identify people as they enter a camera's view.

    SOURCE is a camera's number or device, a stream's URL, a video file, or - for a video stream on
    standard input. The command prints a row as soon as a person is matched or is found to be
    unknown, and reconnects if a stream drops. A printed photo of a person matches them
    unless you pass --liveness.

    \b
    Examples:
      facecli watch rtsp://camera.local/stream
      facecli watch 0 --only "Ada Lovelace" --liveness antispoof.onnx --once && open_the_door
    """

    def handle_sigterm(*_: object) -> NoReturn:
        # A script that waits for a match must not mistake SIGTERM for one.
        raise click.exceptions.Exit(EXIT_TERMINATED if once else 0)

    signal.signal(signal.SIGTERM, handle_sigterm)
    rows = context.get_recognizer().watch(source, only=only, threshold=threshold, liveness=liveness)
    printer = RowPrinter(context.output_format, [*TIME_COLUMNS, "clock"])
    printer.print_header()
    for row in rows:
        printer.print_rows([row])
        if once and row:
            return 0
    return 1 if once else 0
