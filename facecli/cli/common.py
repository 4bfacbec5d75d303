"""The options that several commands share, and the context that every command receives."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from facecli.cli.console import ConsoleObserver
from facecli.hints import use_command_line_syntax
from facecli.options import (
    CONSTRAINTS,
    DEFAULT_GALLERY,
    Choices,
    Constraint,
    FloatRange,
    IntegerRange,
)
lazy from facecli.api import Recognizer
lazy from facecli.cli.verbose import enable_debug_logging

type Command = Callable[..., int | None]
type Decorator = Callable[[Command], Command]

# This type gives shell completion but checks nothing; the library reports unreadable files.
UNCHECKED_PATH = click.Path(readable=False)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False)


@dataclass(frozen=True)
class CommandContext:
    """The values of the common options, and the observer that reports to the console."""

    gallery_path: Path
    models_directory: Path | None
    output_format: str
    job_count: int | None
    observer: ConsoleObserver

    @property
    def is_table(self) -> bool:
        return self.output_format == "table"

    @functools.cache  # noqa: B019 - kept until exit on purpose: unloading the models takes time
    def get_recognizer(self, *, in_memory: bool = False) -> Recognizer:
        """Return the recognizer for the gallery, or with `in_memory` for a temporary gallery."""
        gallery = None if in_memory else self.gallery_path
        return Recognizer(
            gallery, models=self.models_directory, jobs=self.job_count, observer=self.observer
        )


class _FiniteFloatRange(click.FloatRange):
    """A range that also rejects NaN, which passes click's comparisons."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def create_validated_option(
    *flags: str, constraint: Constraint | None = None, **attributes: Any
) -> Decorator:
    """Create an option that accepts the same values as the library's argument.

    Args:
        *flags: The option's flags. The last one names its entry in `CONSTRAINTS`.
        constraint: Replaces that entry.
        **attributes: Passed to `click.option`.
    """
    argument_name = flags[-1].removeprefix("--").replace("-", "_")
    match constraint or CONSTRAINTS[argument_name]:
        case Choices(values):
            attributes["type"] = click.Choice(values)
        case IntegerRange(minimum):
            attributes["type"] = click.IntRange(minimum)
        case FloatRange(minimum, maximum):
            attributes["type"] = _FiniteFloatRange(minimum, maximum)
    return click.option(*flags, **attributes)


def add_common_options(command: Command) -> Command:
    """Add the options that every command takes, and pass them to it as a `CommandContext`.

    A command accepts them even if it does not use them, so that a script can pass the same
    options to every command. The command returns its exit code, or None for 0.
    """

    @click.option(
        "-g",
        "--gallery",
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        default=DEFAULT_GALLERY,
        envvar="FACECLI_GALLERY",
        help=f"Use this gallery file. The default is $FACECLI_GALLERY, or {DEFAULT_GALLERY}.",
    )
    @click.option(
        "--models",
        type=click.Path(path_type=Path),
        metavar="DIR",
        envvar="FACECLI_MODELS",
        help="Read the YuNet and SFace model files from DIR. The default is $FACECLI_MODELS; "
        "without it, they are downloaded once.",
    )
    @click.option(
        "--format",
        "output_format",
        type=click.Choice(["table", "tsv", "csv", "jsonl"]),
        help="Print in this format. The default is table in a terminal and tsv in a pipe.",
    )
    @create_validated_option(
        "-j", "--jobs", metavar="N", help="Use N CPU cores. The default is all of them."
    )
    @click.option("-v", "--verbose", is_flag=True, help="Log each step to standard error.")
    @functools.wraps(command)
    def run_command(
        *,
        gallery: Path,
        models: Path | None,
        output_format: str | None,
        jobs: int | None,
        verbose: bool,
        **options: Any,
    ) -> int:
        use_command_flags()
        if verbose:
            enable_debug_logging()
        context = CommandContext(
            gallery_path=gallery,
            models_directory=models,
            output_format=output_format or ("table" if sys.stdout.isatty() else "tsv"),
            job_count=jobs,
            observer=ConsoleObserver(quiet=options.get("quiet", False)),
        )
        return command(context, **options) or 0

    return run_command


def use_command_flags(*, excluded: Collection[str] = ()) -> None:
    """Make library messages show the running command's flags, except those named in `excluded`."""
    flags = {}
    for parameter in click.get_current_context().command.params:
        if not parameter.name or parameter.name in excluded:
            continue
        if isinstance(parameter, click.Option):
            flags[parameter.name] = max(parameter.opts, key=len)
        else:
            flags[parameter.name] = parameter.human_readable_name.strip("[].")
    use_command_line_syntax(flags)


def reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raise a usage error if a single-valued option is repeated; click would keep the last value.

    Args:
        context: The command's context, with `resilient_parsing`, which ignores other errors.
        arguments: The command line after the command's name.
    """
    _, _, parameters = context.command.make_parser(context).parse_args(list(arguments))
    for option, occurrence_count in Counter(parameters).items():
        takes_one_value = isinstance(option, click.Option) and not (
            option.multiple or option.is_flag or option.count
        )
        if takes_one_value and occurrence_count > 1:
            raise click.UsageError(
                f"{max(option.opts, key=len)} takes one value, but was given {occurrence_count} "
                "times.",
                context,
            )


def create_encoder_option(help_text: str) -> Decorator:
    return click.option("--encoder", metavar="sface|eigenfaces|FILE.onnx", help=help_text)


def create_directory_option(flag: str, help_text: str, default: str | None = None) -> Decorator:
    directory_type = click.Path(path_type=Path, file_okay=False)
    return click.option(flag, type=directory_type, default=default, metavar="DIR", help=help_text)


def create_output_option(default: str) -> Decorator:
    help_text = f"Write the figures to DIR. The default is {default}."
    return create_directory_option("--out", help_text, default)


paths_argument = click.argument(
    "paths", nargs=-1, required=True, type=UNCHECKED_PATH, metavar="PATH..."
)
pick_option = create_validated_option(
    "--pick", help="If several faces are in the foreground, use the most central or the largest."
)
face_option = create_validated_option(
    "--face", metavar="N", help="Use the Nth face from the left, as numbered by facecli detect."
)
only_option = click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="Limit all output to this person. Repeat the option for several people.",
)
videos_option = click.option(
    "--videos", is_flag=True, help="Also read the videos inside directories."
)
index_option = click.option(
    "--index",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    envvar="FACECLI_INDEX",
    help="Cache every face in FILE, so that the next run analyzes only new files. The default is "
    "$FACECLI_INDEX; without it, nothing is cached.",
)
threshold_option = create_validated_option(
    "--threshold",
    metavar="T",
    help="Accept scores of at least T, instead of using the calibrated threshold.",
)
# The library reads the variable, because click treats an empty one as unset.
liveness_option = click.option(
    "--liveness",
    type=UNCHECKED_PATH,
    metavar="MODEL",
    help="Reject printed photos with this ONNX model. The default is $FACECLI_LIVENESS; without "
    "it, there is no check.",
)
quiet_option = click.option(
    "-q", "--quiet", is_flag=True, help="Print nothing, and report the result by the exit code."
)
null_option = click.option(
    "-0",
    "--null",
    is_flag=True,
    help="Read NUL-separated paths from standard input, as find -print0 writes them.",
)
detector_option = create_validated_option(
    "--detector",
    help="Use this face detector. Choose none if each image is already cropped to the face. The "
    "default is yunet, or haar with eigenfaces.",
)
components_option = create_validated_option(
    "--components",
    metavar="K",
    help="Keep K eigenfaces. By default, the decay of the eigenvalues determines K.",
)
metric_option = create_validated_option(
    "--metric",
    help="Learn this distance metric. The default is auto, which keeps a learned metric only "
    "if it lowers the error.",
)
