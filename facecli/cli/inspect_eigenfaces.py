"""The `inspect-eigenfaces` command."""

from itertools import accumulate
from typing import Any

import click

from facecli.cli import common, console
from facecli.cli.output import print_rows
from facecli.formatting import format_count, format_percent
from facecli.options import DEFAULT_EIGENFACE_COUNT, DISPLAYED_COMPONENTS_RANGE


@click.command("inspect-eigenfaces")
@click.argument("folder", required=False, type=common.EXISTING_DIRECTORY, metavar="[DIRECTORY]")
@common.create_output_option("eigenfaces")
@common.create_validated_option(
    "--components",
    constraint=DISPLAYED_COMPONENTS_RANGE,
    metavar="K",
    help=f"Show K components, and reconstruct from up to K. By default, {DEFAULT_EIGENFACE_COUNT} "
    "are shown and all are used.",
)
@click.option(
    "--reconstruct",
    type=common.UNCHECKED_PATH,
    metavar="PHOTO",
    help="Reconstruct the face in PHOTO from an increasing number of components.",
)
@common.create_validated_option(
    "--region", default="face", help="Analyze this part of the face. The default is face."
)
@common.create_validated_option(
    "--detector",
    help="Use this face detector on DIRECTORY, or none if each image is already a face crop. The "
    "default is haar.",
)
@common.pick_option
@common.add_common_options
def inspect_eigenfaces(context: common.CommandContext, **options: Any) -> None:
    """Draw the principal components of a set of faces.

    The faces come from the gallery, or from DIRECTORY, which contains a subdirectory for each
    person and needs no gallery or download. The command prints the variance that each component
    explains, and suggests how many to keep. It draws the top components and their effect on the
    mean face, the eigenvalue decay, the people in the first two components, and a reconstruction.

    \b
    Examples:
      facecli inspect-eigenfaces people/ --reconstruct visitor.jpg
      facecli inspect-eigenfaces --region eyes --out figures/
    """
    report = context.get_recognizer().inspect_eigenfaces(**options)
    format_ratio = format_percent if context.is_table else float
    ratios = report.explained[: options["components"] or DEFAULT_EIGENFACE_COUNT]
    rows = [
        (component_number, format_ratio(ratio), format_ratio(cumulative_ratio))
        for component_number, (ratio, cumulative_ratio) in enumerate(
            zip(ratios, accumulate(ratios)), 1
        )
    ]
    print_rows(context.output_format, ["component", "variance", "cumulative"], rows)
    retained_variance = sum(report.explained[: report.suggested])
    console.print_message(
        f"Suggested k: {report.suggested}, which explains {retained_variance:.0%} "
        f"of the variance in {format_count(report.faces, 'face')}.",
        "bold",
    )
    if report.errors:
        errors = ", ".join(f"{error:.1f} with k={count}" for count, error in report.errors.items())
        console.print_message(f"Reconstruction error, in gray levels: {errors}.")
    console.print_message(f"Wrote {', '.join(map(str, report.pictures))}.")
