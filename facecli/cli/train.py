"""The `train` command."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import common
from facecli.cli.output import print_records, print_rows
from facecli.formatting import format_percent
from facecli.options import DEFAULT_FALSE_MATCH_RATE, DEFAULT_MARGIN

if TYPE_CHECKING:
    from facecli.training.train import GalleryMetrics

# The table's label for each rate, by its key in the other output formats.
RATE_LABELS = {
    "missed": "false non-match rate (FNMR)",
    "impostors_accepted": "false match rate (FMR)",
}


@click.command("train")
@click.argument("folder", required=False, type=common.EXISTING_DIRECTORY, metavar="[DIRECTORY]")
@common.create_encoder_option("Convert the gallery to this encoder.")
@common.components_option
@common.create_validated_option(
    "--false-match-rate",
    metavar="R",
    help="Calibrate the threshold of verify to accept this fraction of impostors. It is a target, "
    f"not a bound. The default is {DEFAULT_FALSE_MATCH_RATE}.",
)
@common.metric_option
@common.create_validated_option(
    "--margin",
    metavar="M",
    help=f"Use this margin in the triplet loss. The default is {DEFAULT_MARGIN}.",
)
@common.pick_option
@common.add_common_options
def train_matcher(context: common.CommandContext, **options: Any) -> None:
    """Learn a distance metric and calibrate the thresholds.

    The command trains on the faces in the gallery. DIRECTORY adds more training data, with a
    subdirectory for each person; those people are not enrolled. The command prints the error rates
    of verify before and after, on held-out faces.

    An option that you omit keeps its value from the last training. The defaults below apply until
    you first set it.

    \b
    Examples:
      facecli train --false-match-rate 0.00001
      facecli train other-people/ --metric triplet
      facecli train --encoder sface
    """
    before, after = map(_flatten_metrics, context.get_recognizer().train(**options))
    if context.is_table:
        _print_comparison(before, after)
    else:
        records = [{"stage": "before", **before}, {"stage": "after", **after}]
        print_records(context.output_format, list(records[0]), records)


def _flatten_metrics(metrics: GalleryMetrics) -> dict[str, Any]:
    record = asdict(metrics)
    rates: dict[str, Any] = record.pop("rates")
    return record | rates


def _print_comparison(before: dict[str, Any], after: dict[str, Any]) -> None:
    rows = []
    for key in before:
        if key in RATE_LABELS:
            rows.append((RATE_LABELS[key], format_percent(before[key]), format_percent(after[key])))
        elif before[key] is not None or after[key] is not None:
            rows.append((key.replace("_", " "), before[key], after[key]))
    print_rows("table", ["", "before", "after"], rows)
