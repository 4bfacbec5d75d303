"""The `facecli` command: its subcommands, process setup, and exit codes for errors."""

import gc
import io
import os
import signal
import sys
import warnings
from collections import UserDict
from typing import Any, NoReturn

import click

from facecli import __version__
from facecli.cli import common, console
from facecli.errors import FacecliError
from facecli.media.partial_files import delete_partial_files
lazy from facecli.cli.compare import compare_images
lazy from facecli.cli.detect import detect_faces
lazy from facecli.cli.enroll import enroll_people
lazy from facecli.cli.evaluate import evaluate_method
lazy from facecli.cli.group import group_faces
lazy from facecli.cli.identify import identify_faces
lazy from facecli.cli.inspect_eigenfaces import inspect_eigenfaces
lazy from facecli.cli.list import list_gallery
lazy from facecli.cli.redact import redact_faces
lazy from facecli.cli.reject import reject_faces
lazy from facecli.cli.remove import remove_person
lazy from facecli.cli.rename import rename_person
lazy from facecli.cli.train import train_matcher
lazy from facecli.cli.verify import verify_identity
lazy from facecli.cli.watch import watch_source

EXIT_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141
MALLOC_WARM_UP_BYTES = 30 << 20  # just under the 32 MiB limit of glibc's dynamic mmap threshold
# Above the number of objects that startup allocates, none of which is cyclic garbage.
GC_THRESHOLD_OBJECT_COUNT = 200_000


class _LazyCommands(UserDict[str, Any]):
    """Stores a function that returns each command, so that only the one in use is imported."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name]()


class _CommandGroup(click.Group):
    """Lists commands in the given order, rejects repeated options and handles broken pipes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            context = click.Context(command, ctx, name, resilient_parsing=True)
            common.reject_repeated_options(context, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which means "not the same person"
            ctx.exit(EXIT_BROKEN_PIPE)
        except SystemExit as error:  # rich also exits with 1 on a broken pipe
            if isinstance(error.__context__, BrokenPipeError):
                ctx.exit(EXIT_BROKEN_PIPE)
            raise


@click.group(
    cls=_CommandGroup,
    commands=_LazyCommands(
        {
            "enroll": lambda: enroll_people,
            "verify": lambda: verify_identity,
            "identify": lambda: identify_faces,
            "group": lambda: group_faces,
            "redact": lambda: redact_faces,
            "watch": lambda: watch_source,
            "compare": lambda: compare_images,
            "detect": lambda: detect_faces,
            "list": lambda: list_gallery,
            "reject": lambda: reject_faces,
            "rename": lambda: rename_person,
            "remove": lambda: remove_person,
            "train": lambda: train_matcher,
            "evaluate": lambda: evaluate_method,
            "inspect-eigenfaces": lambda: inspect_eigenfaces,
        }
    ),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="facecli %(version)s")
def cli() -> None:
    """Enroll people, then verify and identify their faces. Photos never leave this machine.

    Start with enroll, which stores people's faces in a gallery file, faces.gallery by default. For
    the options of a command, run facecli COMMAND --help.

    \b
    Examples:
      facecli enroll people/
      facecli verify "Ada Lovelace" door.jpg --liveness antispoof.onnx && open_the_door
      find ~/Pictures -name '*.jpg' | facecli identify - | cut -f1,3
    """


def main() -> NoReturn:
    """Run the command line and terminate the process."""
    _configure_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
    signal.signal(signal.SIGTERM, _handle_sigterm)
    exit_code = _run_cli()
    delete_partial_files()
    console.stop_progress()
    # All output is flushed. This skips unloading the runtime, and joining threads after Ctrl-C.
    os._exit(exit_code)


def _configure_libraries() -> None:
    """Apply the process-wide settings that the library leaves to its host program."""
    # Images are processed in parallel, so BLAS and OpenCV threads would only compete for cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    # Pillow's default of 16 MB would split a decoded image's pixels over several blocks.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "128m")
    warnings.filterwarnings("ignore", module=r"PIL\.")  # unusable files get an error row instead
    # Freeing a large block raises glibc's mmap threshold, so that pixel buffers are then reused.
    bytes(MALLOC_WARM_UP_BYTES)
    gc.set_threshold(GC_THRESHOLD_OBJECT_COUNT)


def _handle_sigterm(*_: object) -> None:
    """Delete partial files, then terminate as the default handler does."""
    delete_partial_files()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _run_cli() -> int:
    """Run the subcommand, print any error, and return the exit code."""
    try:
        return int(cli.main(prog_name="facecli", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
    except click.Abort, KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except FacecliError as error:
        console.print_error(str(error))
    except OSError as error:
        target = error.filename or "the output"
        console.print_error(
            f"Cannot use {target} ({error.strerror}); check permissions and free disk space."
        )
    except Exception as error:
        if os.environ.get("FACECLI_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        console.print_error(
            f"Unexpected {error!r}; please report it. Set FACECLI_DEBUG=1 for the traceback."
        )
    return EXIT_ERROR
