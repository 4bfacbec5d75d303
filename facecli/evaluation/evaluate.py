"""The `evaluate` command: run one of the protocols, and write its figures and its scores file."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from facecli.embedding.spec import ModelSpec
from facecli.errors import FacecliError
from facecli.evaluation.directory import evaluate_directory
from facecli.evaluation.pairs import evaluate_pairs
from facecli.evaluation.results import ComparisonTable, Evaluation
from facecli.formatting import format_csv_line
from facecli.matching.trained_matcher import Projection
from facecli.media import files
from facecli.media.foreign_directories import check_output_path
from facecli.options import DetectorName, Pick, TrainOptions
from facecli.pipeline.session import Session
from facecli.training.train import apply_option_changes
lazy from facecli.evaluation.error_figures import draw_det_curve, draw_score_histograms

HEADER_LINE = "probe,probe_name,reference,reference_name,label,score,threshold\n"


def run_evaluation(
    session: Session,
    dataset_directory: str,
    *,
    pairs_path: Path | None,
    encoder: str | None,
    detector: DetectorName | None,
    changes: Mapping[str, Any],
    pick: Pick | None,
    output_directory: Path | None,
    scores_path: Path | None,
) -> Evaluation:
    """Measure a method on labeled images, without reading or changing a gallery.

    Args:
        session: Provides the models, the threads and the observer.
        dataset_directory: Has one subdirectory per person.
        pairs_path: An LFW pairs file. Without it, the whole dataset is cross-validated.
        encoder: An encoder's name or an ONNX file; None for the default.
        detector: None for the encoder's default.
        changes: Values of `TrainOptions` fields; None selects the default.
        pick: Selects the face in an image where none dominates.
        output_directory: Receives the figures; None draws nothing.
        scores_path: Receives every comparison as CSV.

    Raises:
        FacecliError: An argument or the pairs file is invalid, or there are too few faces.
    """
    spec = ModelSpec.from_options(encoder, detector)
    options = apply_option_changes(TrainOptions(), changes, spec)
    if scores_path:
        validate_scores_path(scores_path)
    if pairs_path:
        evaluation = evaluate_pairs(
            session, dataset_directory, pairs_path, spec=spec, options=options, pick=pick
        )
    else:
        evaluation = evaluate_directory(
            session, dataset_directory, spec=spec, options=options, pick=pick
        )
    if scores_path:
        write_scores(scores_path, evaluation.comparisons, evaluation.projection)
    if output_directory is None:
        return evaluation
    figure_paths = (
        draw_det_curve(evaluation, output_directory),
        draw_score_histograms(evaluation, output_directory),
    )
    return replace(evaluation, pictures=figure_paths)


def validate_scores_path(path: Path) -> None:
    """Raise `FacecliError` unless `path` is absent, empty or an earlier scores file."""
    check_output_path(path)
    if not os.path.lexists(path):
        return
    if path.is_file() and not path.is_symlink():
        with files.translate_write_errors(path), path.open("rb") as file:
            if file.read(len(HEADER_LINE)) in (b"", HEADER_LINE.encode()):
                return
    raise FacecliError(
        f"{path} exists and is not a scores file, so it is not replaced: choose another path."
    )


def write_scores(path: Path, comparisons: ComparisonTable, projection: Projection) -> None:
    """Write `comparisons` atomically, with scores on the display scale of `projection`.

    The label is 1 for a mated comparison and 0 for a non-mated one. The score is empty if an
    image has no usable face, and the threshold is empty if the protocol calibrates none.
    """
    validate_scores_path(path)
    with (
        files.write_atomically(path, private=False) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write(HEADER_LINE)
        file.writelines(_iterate_lines(comparisons, projection))


def _iterate_lines(comparisons: ComparisonTable, projection: Projection) -> Iterator[str]:
    # There can be millions of rows, so each path and name is escaped only once.
    text_cells = [
        format_csv_line([item.path, item.name]).removesuffix("\n") for item in comparisons.items
    ]
    scores = np.where(np.isfinite(comparisons.scores), comparisons.scores, np.nan)
    thresholds = comparisons.thresholds
    if thresholds is None:
        thresholds = np.full(len(scores), np.nan)
    for probe_index, reference_index, is_mated, score, threshold in zip(
        comparisons.probe_indices,
        comparisons.reference_indices,
        comparisons.is_mated,
        projection.to_display_scale(scores),
        projection.to_display_scale(thresholds),
    ):
        yield (
            f"{text_cells[probe_index]},{text_cells[reference_index]},{int(is_mated)},"
            f"{_format_score(score)},{_format_score(threshold)}\n"
        )


def _format_score(score: float) -> str:
    return "" if math.isnan(score) else f"{score:.8f}"
