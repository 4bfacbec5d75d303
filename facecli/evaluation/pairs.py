"""Evaluation by the LFW protocol: each fold is tested with a model fitted to the other folds.

A pairs file has the format of LFW's pairs.txt. The first line is `FOLD_COUNT PAIR_COUNT`, or
`PAIR_COUNT` alone, and each fold has that many mated and that many non-mated pairs. A mated pair is
`name 1 2`, and a non-mated pair is `name 1 other_name 2`. An image's number is the one at the end
of its file name.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from facecli.arrays import BoolArray, FloatArray
from facecli.embedding.spec import ModelSpec
from facecli.errors import FacecliError, TooFewFacesError
from facecli.evaluation.results import (
    FAILURE_SCORE,
    MAX_HARD_PAIR_COUNT,
    ComparisonTable,
    Evaluation,
    HardPair,
    Verification,
)
from facecli.gallery import updates
from facecli.gallery.settings import GallerySettings, create_default_settings
from facecli.matching.error_rates import find_min_hter_threshold
from facecli.matching.fitting.cross_validation import FOLD_COUNT
from facecli.matching.fitting.model_selection import list_default_metrics, validate_training_data
from facecli.matching.fitting.projections import LabeledFaces, fit_projections
from facecli.matching.scores import compute_paired_scores
from facecli.matching.trained_matcher import Projection
from facecli.names import compute_name_key
from facecli.options import Metric, Pick, TrainOptions
from facecli.pipeline.session import Session
from facecli.training.dataset import Dataset, LabeledPath, embed_dataset, list_labeled_images
from facecli.training.verification import compute_verify_thresholds

_FORMAT_HINT = "pass a file in the format of LFW's pairs.txt"


def evaluate_pairs(
    session: Session,
    dataset_directory: str,
    pairs_path: Path,
    *,
    spec: ModelSpec,
    options: TrainOptions,
    pick: Pick | None,
) -> Evaluation:
    """Measure verification on the pairs of images that `pairs_path` lists.

    A pair with an unusable image gets `FAILURE_SCORE`, and counts as an error in the accuracy.

    Raises:
        FacecliError: The pairs file is invalid.
        TooFewFacesError: A fold has no usable mated pair or no usable non-mated pair to tune on.
    """
    pairs = read_pairs(pairs_path, list_labeled_images(dataset_directory, session))
    images = sorted({image for pair in pairs for image in (pair.first, pair.second)})
    dataset = embed_dataset(images, session, spec, pick)
    faces = updates.build_labeled_faces(
        dataset.embeddings, dataset.labels, dataset.crops, spec=spec, job_count=session.job_count
    )
    validate_training_data(faces, options.metric)
    metric = list_default_metrics(faces, options)[-1]
    protocol = _PairProtocol(pairs, dataset, faces, pairs_path)
    scores, accuracy = protocol.cross_validate(metric, options)

    base_threshold = thresholds = None
    settings = create_default_settings(spec, options)
    if metric == "none" and settings.thresholds:
        base_threshold = settings.thresholds.verify
        thresholds = _compute_pair_thresholds(pairs, dataset, settings)
    index_by_image = {image: index for index, image in enumerate(images)}
    comparisons = ComparisonTable(
        items=images,
        probe_indices=np.array([index_by_image[pair.first] for pair in pairs]),
        reference_indices=np.array([index_by_image[pair.second] for pair in pairs]),
        is_mated=protocol.is_mated,
        scores=scores,
        thresholds=thresholds,
    )
    projection = Projection()  # each fold has its own, so scores are displayed unchanged
    return Evaluation(
        encoder=spec.label,
        detector=spec.detector,
        metric=metric,
        people=len({image.name for image in images}),
        photos=len(images),
        verification=Verification.from_comparisons(
            comparisons, accuracy=accuracy, base_threshold=base_threshold, projection=projection
        ),
        identification=None,
        unusable=[failure.row for failure in dataset.failures],
        most_confused=_find_hard_pairs(pairs, scores, is_mated=False),
        least_alike=_find_hard_pairs(pairs, scores, is_mated=True),
        comparisons=comparisons,
        projection=projection,
    )


class _PairProtocol:
    """Pairs as rows of a dataset. Every mask has shape (n_pairs,)."""

    def __init__(
        self, pairs: Sequence[Pair], dataset: Dataset, faces: LabeledFaces, pairs_path: Path
    ) -> None:
        self._faces = faces
        self._pairs_path = pairs_path
        row_by_path = {sample.path: row for row, sample in enumerate(dataset.samples)}
        first_rows = [row_by_path.get(pair.first.path, -1) for pair in pairs]
        second_rows = [row_by_path.get(pair.second.path, -1) for pair in pairs]
        self._rows = np.column_stack([first_rows, second_rows])  # -1 for an unusable image
        self._is_usable = (self._rows >= 0).all(axis=1)
        self._fold_indices = np.array([pair.fold_index for pair in pairs])
        self.is_mated = np.array([pair.is_mated for pair in pairs])

    def cross_validate(self, metric: Metric, options: TrainOptions) -> tuple[FloatArray, float]:
        """Return each pair's score when its fold is held out, and the overall accuracy."""
        scores = np.full(len(self._rows), FAILURE_SCORE)
        is_correct = np.zeros(len(self._rows), bool)
        fold_masks = [
            self._is_usable & (self._fold_indices == fold_index)
            for fold_index in np.unique(self._fold_indices)
        ]
        is_learned = self._faces.needs_pca or metric != "none"
        for index, is_test in enumerate(fold_masks):
            is_tuning = is_training = self._is_usable & ~is_test
            if is_learned and len(fold_masks) > 2:
                # Scores of training pairs are optimistic, so the threshold gets its own fold.
                is_tuning = fold_masks[(index + 1) % len(fold_masks)]
                is_training = is_training & ~is_tuning
            if len(np.unique(self.is_mated[is_tuning])) < 2 or not is_training.any():
                raise TooFewFacesError(
                    f"{self._pairs_path} has too few usable pairs to tune a threshold: each fold "
                    "needs mated and non-mated pairs."
                )
            training_faces = self._faces.select_rows(np.unique(self._rows[is_training]))
            [projection] = fit_projections(training_faces, [metric], options)
            threshold = find_min_hter_threshold(
                self._score_pairs(is_tuning & self.is_mated, projection),
                self._score_pairs(is_tuning & ~self.is_mated, projection),
            )
            scores[is_test] = self._score_pairs(is_test, projection)
            is_correct[is_test] = (scores[is_test] >= threshold) == self.is_mated[is_test]
        return scores, float(is_correct.mean())

    def _score_pairs(self, mask: BoolArray, projection: Projection) -> FloatArray:
        first_rows, second_rows = self._rows[mask].T
        return compute_paired_scores(
            projection.project_embeddings(self._faces.embeddings[first_rows]),
            projection.project_embeddings(self._faces.embeddings[second_rows]),
        )


def _compute_pair_thresholds(
    pairs: Sequence[Pair], dataset: Dataset, settings: GallerySettings
) -> FloatArray:
    """Return the thresholds of `verify` for each first image, with the second one enrolled."""
    embedding_by_path = {sample.path: sample.face.best_embedding for sample in dataset.samples}
    has_probe = np.array([pair.first.path in embedding_by_path for pair in pairs])
    probes = [embedding_by_path[pair.first.path] for pair in compress(pairs, has_probe)]
    image_counts = np.ones(len(pairs), int)
    thresholds = compute_verify_thresholds(settings, image_counts)
    thresholds[has_probe] = compute_verify_thresholds(settings, image_counts[has_probe], probes)
    return thresholds


def _find_hard_pairs(
    pairs: Sequence[Pair], scores: FloatArray, *, is_mated: bool
) -> list[HardPair]:
    """Return the mated pairs with the lowest scores, or the non-mated with the highest."""
    hard_pairs = [
        HardPair(pair.first.path, pair.second.path, Projection().to_display_score(score))
        for pair, score in zip(pairs, scores.tolist())
        if pair.is_mated == is_mated and score != FAILURE_SCORE
    ]
    hard_pairs.sort(key=lambda pair: pair.score, reverse=not is_mated)
    return hard_pairs[:MAX_HARD_PAIR_COUNT]


@dataclass(frozen=True)
class Pair:
    first: LabeledPath
    second: LabeledPath
    fold_index: int

    @property
    def is_mated(self) -> bool:
        return self.first.name == self.second.name


def read_pairs(pairs_path: Path, images: Sequence[LabeledPath]) -> list[Pair]:
    """Parse `pairs_path`, and resolve its names and image numbers in `images`.

    A file with one fold is split into `FOLD_COUNT`, so that thresholds are tuned on other pairs.

    Raises:
        FacecliError: The file is unreadable or malformed, or refers to a missing image.
    """
    fields_by_line_number = _read_fields(pairs_path)
    header = next(iter(fields_by_line_number.values()), [])
    pair_lines = list(fields_by_line_number.items())[1:]
    if len(header) not in (1, 2) or not all(field.isdecimal() and int(field) for field in header):
        raise FacecliError(
            f"{pairs_path} does not start with the number of folds and of pairs, such as "
            f"`10 300`: {_FORMAT_HINT}."
        )
    fold_count = int(header[0]) if len(header) == 2 else 1
    fold_size = 2 * int(header[-1])
    if len(pair_lines) != fold_count * fold_size:
        raise FacecliError(
            f"{pairs_path} has {len(pair_lines)} pairs, but its first line declares "
            f"{fold_count * fold_size}: correct the first line or the pairs."
        )

    images_by_key = {
        (compute_name_key(image.name), int(match[0])): image
        for image in images
        if (match := re.search(r"\d+$", Path(image.path).stem))
    }

    def find_image(line_number: int, name: str, number: str) -> LabeledPath:
        key = (compute_name_key(name), int(number)) if number.isdecimal() else None
        if key is None or key not in images_by_key:
            raise FacecliError(
                f"Line {line_number} of {pairs_path} refers to image {number} of {name}, which is "
                "not in the dataset: pass the directory that the pairs were made for."
            )
        return images_by_key[key]

    pairs = []
    for index, (line_number, fields) in enumerate(pair_lines):
        match fields:
            case [first_name, first_number, second_number]:
                second_name = first_name
            case [first_name, first_number, second_name, second_number]:
                pass
            case _:
                raise FacecliError(
                    f"Line {line_number} of {pairs_path} is not a pair: write `name 1 2` or "
                    "`name 1 other_name 2`."
                )
        pair = Pair(
            first=find_image(line_number, first_name, first_number),
            second=find_image(line_number, second_name, second_number),
            fold_index=index // fold_size if fold_count > 1 else index % FOLD_COUNT,
        )
        pairs.append(pair)
    return pairs


def _read_fields(pairs_path: Path) -> dict[int, list[str]]:
    """Return the fields of each non-empty line, split at tabs if it has any, else at spaces."""
    try:
        text = pairs_path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise FacecliError(f"Cannot read {pairs_path} ({cause}): {_FORMAT_HINT}.") from error
    fields_by_line_number = {}
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line:
            fields = line.split("\t" if "\t" in line else None)
            fields_by_line_number[line_number] = [field.strip() for field in fields]
    return fields_by_line_number
