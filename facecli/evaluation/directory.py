"""Evaluation of a labeled dataset directory by cross-validation.

For the open-set identification rates, each fold is enrolled in memory and searched as by
`identify`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from facecli.arrays import FloatArray, IntArray, group_indices_by_label
from facecli.embedding.spec import ModelSpec
from facecli.errors import TooFewFacesError
from facecli.evaluation.results import (
    FAILURE_SCORE,
    MAX_HARD_PAIR_COUNT,
    ComparisonTable,
    Evaluation,
    HardPair,
    Identification,
    Verification,
)
from facecli.formatting import format_person_count
from facecli.gallery import updates
from facecli.gallery.settings import GallerySettings, get_bundled_calibration
from facecli.gallery.snapshot import Snapshot
from facecli.gallery.store import Gallery, StoredFace
from facecli.identification.identify import decide_faces
from facecli.matching.error_rates import (
    compute_fraction,
    compute_hter,
    compute_threshold,
    find_min_hter_threshold,
)
from facecli.matching.fitting.cross_validation import (
    Comparisons,
    CrossValidationScores,
    split_folds,
)
from facecli.matching.fitting.model_selection import (
    fit_final_projection,
    list_default_metrics,
    select_model,
    validate_training_data,
)
from facecli.matching.fitting.projections import LabeledFaces
from facecli.matching.thresholds import MIN_PERSON_COUNT, TARGET_FPIR
from facecli.matching.trained_matcher import Projection, TrainedMatcher
from facecli.options import Pick, TrainOptions
from facecli.pipeline.session import Session
from facecli.training.dataset import Dataset, LabeledPath, embed_dataset, list_labeled_images
from facecli.training.verification import compute_verify_thresholds, describe_duplicate_identities

# With a bundled calibration no threshold is fitted, so the cross-validation's minimum suffices.
MIN_BUNDLED_PERSON_COUNT = 3


def evaluate_directory(
    session: Session,
    dataset_directory: str,
    *,
    spec: ModelSpec,
    options: TrainOptions,
    pick: Pick | None,
) -> Evaluation:
    """Measure verification and identification on the folds that `train` uses.

    An image without a usable face counts as a false non-match if its person has another image.

    Raises:
        TooFewFacesError: The dataset has too few people, or no mated pair.
    """
    images = list_labeled_images(dataset_directory, session)
    dataset = embed_dataset(images, session, spec, pick)
    faces = updates.build_labeled_faces(
        dataset.embeddings, dataset.labels, dataset.crops, spec=spec, job_count=session.job_count
    )
    bundled_calibration = get_bundled_calibration(spec)
    min_person_count = MIN_BUNDLED_PERSON_COUNT if bundled_calibration else MIN_PERSON_COUNT
    if faces.person_count < min_person_count or not faces.multi_image_person_count:
        raise TooFewFacesError(
            f"An evaluation needs {min_person_count} people, one of them with two usable images, "
            f"but {dataset_directory} has {format_person_count(faces.person_count)}, "
            f"{faces.multi_image_person_count} of them with two: add images."
        )
    validate_training_data(faces, options.metric)

    session.observer.begin("Fitting", None)
    model = select_model(
        faces,
        options,
        metrics=list_default_metrics(faces, options),
        bundled_calibration=bundled_calibration,
        job_count=session.job_count,
    )
    projection = fit_final_projection(model, options)
    calibration = model.calibration
    if bundled_calibration and model.metric == "none":
        calibration = bundled_calibration
    adapted_calibration = calibration.adapt_to_gallery(_sample_templates(faces, projection))
    thresholds = adapted_calibration.compute_thresholds(options.false_match_rate, 1)
    settings = GallerySettings(spec, options, TrainedMatcher(projection, calibration), thresholds)
    image_counts = Counter(image.name for image in images)
    failed_probes = [
        LabeledPath(name, row.path) for name, row in dataset.failures if image_counts[name] > 1
    ]
    comparisons = _build_comparison_table(model.scores, dataset, failed_probes, settings)
    verification = Verification.from_comparisons(
        comparisons,
        accuracy=_compute_balanced_accuracy(comparisons.mated_scores, comparisons.non_mated_scores),
        base_threshold=thresholds.verify,
        projection=projection,
    )
    if warning := describe_duplicate_identities(model.scores, dataset.person_names):
        session.observer.note(warning)
    return Evaluation(
        encoder=spec.label,
        detector=spec.detector,
        metric=model.metric,
        people=len(image_counts),
        photos=len(images),
        verification=verification,
        identification=evaluate_identification(
            dataset, GallerySettings(spec, options), session, failure_count=len(failed_probes)
        ),
        unusable=[failure.row for failure in dataset.failures],
        most_confused=_find_hard_pairs(
            model.scores.nearest_non_mated, dataset, projection, is_mated=False
        ),
        least_alike=_find_hard_pairs(model.scores.mated, dataset, projection, is_mated=True),
        comparisons=comparisons,
        projection=projection,
    )


def _sample_templates(faces: LabeledFaces, projection: Projection) -> FloatArray:
    """Return one template each for a sample of the people, as a gallery adapts its thresholds."""
    indices_by_person = group_indices_by_label(faces.labels)
    stride = 1 + len(indices_by_person) // updates.CALIBRATION_SAMPLE_SIZE
    return np.array(
        [
            projection.build_templates(faces.embeddings[indices])[0]
            for indices in indices_by_person[::stride]
        ]
    )


def _build_comparison_table(
    scores: CrossValidationScores,
    dataset: Dataset,
    failed_probes: list[LabeledPath],
    settings: GallerySettings,
) -> ComparisonTable:
    """Combine the cross-validation's comparisons with a mated one for each of `failed_probes`."""
    images = [LabeledPath(sample.name, sample.path) for sample in dataset.samples]
    templates = [LabeledPath(name, "") for name in dataset.person_names]
    missing_templates = [LabeledPath(probe.name, "") for probe in failed_probes]
    failure_count = len(failed_probes)
    failed_indices = len(images) + len(templates) + np.arange(failure_count)
    scored = Comparisons.from_batches([scores.mated, scores.all_non_mated])
    embeddings = [sample.face.best_embedding for sample in dataset.samples]
    probes = [embeddings[index] for index in scored.probe_indices.tolist()]
    thresholds = compute_verify_thresholds(settings, scored.claimed_image_counts, probes)
    failure_thresholds = compute_verify_thresholds(settings, np.ones(failure_count, int))
    return ComparisonTable(
        items=images + templates + failed_probes + missing_templates,
        probe_indices=np.append(scored.probe_indices, failed_indices),
        reference_indices=np.append(
            len(images) + scored.claimed_labels, failed_indices + failure_count
        ),
        is_mated=np.append(
            scored.probe_labels == scored.claimed_labels, np.ones(failure_count, bool)
        ),
        scores=np.append(scored.scores, np.full(failure_count, FAILURE_SCORE)),
        thresholds=np.append(thresholds, failure_thresholds),
    )


def _compute_balanced_accuracy(mated_scores: FloatArray, non_mated_scores: FloatArray) -> float:
    """Return 1 - HTER, testing each half of the scores at the best threshold of the other half."""
    even, odd = slice(0, None, 2), slice(1, None, 2)
    half_total_error_rates = []
    for test, tuning in ((even, odd), (odd, even)):
        threshold = find_min_hter_threshold(mated_scores[tuning], non_mated_scores[tuning])
        hter = compute_hter(mated_scores[test], non_mated_scores[test], threshold)
        half_total_error_rates.append(hter)
    return 1 - float(np.mean(half_total_error_rates))


def _find_hard_pairs(
    comparisons: Comparisons, dataset: Dataset, projection: Projection, *, is_mated: bool
) -> list[HardPair]:
    """Return the lowest mated or highest non-mated comparisons, one for each pair of names."""
    hard_pairs: dict[frozenset[str], HardPair] = {}
    for index in np.argsort(comparisons.scores if is_mated else -comparisons.scores):
        probe = dataset.samples[comparisons.probe_indices[index]]
        claimed_name = dataset.person_names[comparisons.claimed_labels[index]]
        score = projection.to_display_score(float(comparisons.scores[index]))
        names = frozenset([probe.name, claimed_name])
        hard_pairs.setdefault(names, HardPair(probe.path, claimed_name, score))
        if len(hard_pairs) == MAX_HARD_PAIR_COUNT:
            break
    return list(hard_pairs.values())


class _SearchOutcome(NamedTuple):
    is_mated: bool  # the probe's person is enrolled
    is_rank1: bool  # the nearest person is the probe's
    is_match: bool  # `identify` names the nearest person
    score: float  # of the nearest person


_ACQUISITION_FAILURE = _SearchOutcome(
    is_mated=True, is_rank1=False, is_match=False, score=FAILURE_SCORE
)


def evaluate_identification(
    dataset: Dataset, settings: GallerySettings, session: Session, *, failure_count: int
) -> Identification:
    """Measure the decisions of `identify` over all folds.

    Args:
        dataset: The embedded images.
        settings: The models and training options of each fold's gallery.
        session: Provides the threads.
        failure_count: The number of mated probes without a usable face, which count as misses.

    Returns:
        The rates, all None if no fold has enough people to calibrate a gallery.
    """
    outcomes = list(_iterate_outcomes(dataset, settings, session))
    if not outcomes:
        return Identification()
    outcomes += [_ACQUISITION_FAILURE] * failure_count
    is_mated, is_rank1, is_match, scores = (np.array(column) for column in zip(*outcomes))

    fnir = None
    threshold = compute_threshold(scores[~is_mated], TARGET_FPIR)
    if threshold is not None:
        is_false_negative = ~is_rank1 | (scores < threshold)
        fnir = compute_fraction(is_false_negative[is_mated])
    return Identification(
        rank1=compute_fraction(is_rank1[is_mated]),
        fnir_at_1pct_fpir=fnir,
        named_right=compute_fraction((is_match & is_rank1)[is_mated]),
        named_wrong=compute_fraction((is_match & ~is_rank1)[is_mated]),
        strangers_named=compute_fraction(is_match[~is_mated]),
    )


def _iterate_outcomes(
    dataset: Dataset, settings: GallerySettings, session: Session
) -> Iterator[_SearchOutcome]:
    for fold in split_folds(dataset.labels):
        snapshot = _enroll_fold(dataset, fold.enrolled, settings, session)
        if snapshot.uncalibrated_reason:
            continue
        policy = snapshot.create_policy(None)
        for indices, is_mated in ((fold.mated_probes, True), (fold.non_mated_probes, False)):
            probes = [dataset.samples[index] for index in indices]
            results = decide_faces([probe.face for probe in probes], snapshot, policy, session)
            for probe, (decision, candidates) in zip(probes, results):
                yield _SearchOutcome(
                    is_mated=is_mated,
                    is_rank1=candidates[0].name == probe.name,
                    is_match=decision.is_match,
                    score=candidates[0].score,
                )


def _enroll_fold(
    dataset: Dataset, indices: IntArray, settings: GallerySettings, session: Session
) -> Snapshot:
    """Store the samples at `indices` in an in-memory gallery, without label validation."""
    with Gallery.open(None, create=True) as gallery, gallery.begin_write():
        for index in indices.tolist():
            sample = dataset.samples[index]
            person_id = gallery.find_person(sample.name) or gallery.add_person(sample.name)
            # A gallery orders images by digest. The suffix keeps two copies of a file distinct.
            digest = sample.digest + index.to_bytes(4)
            quality_scale = sample.face.quality.quality_scale
            face = StoredFace(digest, "", quality_scale, dataset.embeddings[index], sample.crop)
            gallery.add_image(person_id, face)
        gallery.save_settings(replace(settings, needs_fit=True))
        updates.apply_pending_updates(gallery, session)
        return Snapshot.from_gallery(gallery)
