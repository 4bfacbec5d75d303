"""The `evaluate` command."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import common, console
from facecli.cli.output import print_records, print_rows, write_stdout
from facecli.formatting import format_one_in, format_percent

if TYPE_CHECKING:
    from facecli.evaluation.results import Evaluation

# The table's label for each rate, by its key in the other output formats.
RATE_LABELS = {
    "accuracy": "verification accuracy",
    "equal_error_rate": "equal error rate",
    "missed": "verify: false non-match rate (FNMR)",
    "impostors_accepted": "verify: false match rate (FMR)",
    "rank1": "rank-1 identification rate",
    "fnir_at_1pct_fpir": "FNIR at an FPIR of 1 in 100",
    "named_right": "identify: correct name",
    "named_wrong": "identify: wrong name",
    "strangers_named": "identify: strangers named (FPIR)",
}
# The table headers of each list of images. TSV and CSV omit these lists.
LIST_HEADERS = {
    "unusable": ["no usable face", "reason"],
    "most_confused": ["most confused (check the labels)", "with", "score"],
    "least_alike": ["least similar (check the labels)", "to", "score"],
}
MAX_LISTED_IMAGE_COUNT = 10
# The precision of a float in TSV and CSV. Fixed decimals would round a small FMR to zero.
SIGNIFICANT_DIGIT_COUNT = 6


@click.command("evaluate")
@click.argument("folder", type=common.EXISTING_DIRECTORY, metavar="DIRECTORY")
@click.option(
    "--pairs",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Compare only the pairs in FILE, which has the format of LFW's pairs.txt.",
)
@click.option(
    "--scores",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the score and label of every comparison to FILE, as CSV.",
)
@common.pick_option
@common.create_encoder_option("Evaluate this encoder. The default is sface.")
@common.detector_option
@common.metric_option
@common.components_option
@common.create_output_option("evaluation")
@common.add_common_options
def evaluate_method(context: common.CommandContext, **options: Any) -> None:
    """Measure the error rates on your own labeled photos.

    DIRECTORY contains a subdirectory for each person. The command prints the error rates of
    verification and identification, and draws the detection error tradeoff (DET) curve and the
    score histograms. It neither reads nor changes a gallery.

    \b
    Examples:
      facecli evaluate people/
      facecli evaluate people/ --encoder eigenfaces --metric triplet
      facecli evaluate lfw/ --pairs pairs.txt --pick center --format jsonl
    """
    evaluation = context.get_recognizer().evaluate(**options)
    record = _build_record(evaluation)
    if context.output_format == "jsonl":
        print_records("jsonl", [], [record])
    elif context.is_table:
        _print_tables(record)
    else:
        rows = [(key, _round_float(value)) for key, value in _flatten_record(record)]
        print_rows(context.output_format, ["figure", "value"], rows)
    console.print_message(f"Wrote {' and '.join(map(str, evaluation.pictures))}.")


def _build_record(evaluation: Evaluation) -> dict[str, Any]:
    """Convert `evaluation` to its JSON object. Its field names are the public keys."""
    return {
        "encoder": evaluation.encoder,
        "detector": evaluation.detector,
        "metric": evaluation.metric,
        "people": evaluation.people,
        "photos": evaluation.photos,
        "unusable_photos": len(evaluation.unusable),
        **asdict(evaluation.verification),
        **(asdict(evaluation.identification) if evaluation.identification else {}),
        "unusable": [{"path": row.path, "reason": row.reason} for row in evaluation.unusable],
        "most_confused": [asdict(pair) for pair in evaluation.most_confused],
        "least_alike": [asdict(pair) for pair in evaluation.least_alike],
    }


def _flatten_record(record: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield the key and value of each scalar, for TSV and CSV."""
    for key, value in record.items():
        if key == "missed_at_false_match_rate":
            yield from ((f"missed_at_{fmr}", fnmr) for fmr, fnmr in value.items())
        elif key not in LIST_HEADERS:
            yield key, value


def _round_float(value: object) -> object:
    """Round a float to `SIGNIFICANT_DIGIT_COUNT` digits, and return any other value unchanged."""
    return float(f"{value:.{SIGNIFICANT_DIGIT_COUNT}g}") if isinstance(value, float) else value


def _print_tables(record: dict[str, Any]) -> None:
    rows: list[tuple[str, object]] = []
    for key, value in record.items():
        if key == "missed_at_false_match_rate":
            for fmr, fnmr in value.items():
                label = f"FNMR at an FMR of {format_one_in(float(fmr))}"
                rows.append((label, format_percent(fnmr)))
        elif key in RATE_LABELS:
            rows.append((RATE_LABELS[key], format_percent(value)))
        elif key not in LIST_HEADERS:
            rows.append((key.replace("_", " "), value))
    print_rows("table", ["figure", "value"], rows)
    for key, headers in LIST_HEADERS.items():
        if entries := record[key][:MAX_LISTED_IMAGE_COUNT]:
            write_stdout("\n")
            print_rows("table", headers, [list(entry.values()) for entry in entries])
