"""Seeded property tests of metric learning, error rates, thresholds and the template search."""

import numpy as np
import pytest
from support import PEOPLE_DIRECTORY, execute_sql, run_cli

from facecli.arrays import l2_normalize
from facecli.embedding.spec import ModelSpec
from facecli.gallery.settings import get_bundled_calibration
from facecli.matching import error_rates
from facecli.matching.fitting.projections import (
    compute_loss_and_gradient,
    fit_fisher_projection,
    fit_triplet_projection,
    mine_triplets,
)
from facecli.matching.scores import aggregate_templates, compute_person_scores
from facecli.matching.search import TemplateBlock, TemplateSearch
from facecli.parallel import map_ordered

BUNDLED_CALIBRATION = get_bundled_calibration(ModelSpec.from_options())


def generate_faces(rng, person_count, image_count=6):
    """Return vectors and labels. In 8 of 32 dimensions, within-class variance dominates."""
    labels = np.repeat(np.arange(person_count), image_count)
    noise = rng.normal(size=(len(labels), 32)) * np.where(np.arange(32) < 8, 1.5, 0.4)
    return l2_normalize(rng.normal(size=(person_count, 32))[labels] + noise), labels


def measure_equal_error_rate(vectors, labels):
    pairs = np.triu_indices(len(labels), 1)
    scores = (l2_normalize(vectors) @ l2_normalize(vectors).T)[pairs]
    is_mated = (labels[:, None] == labels)[pairs]
    return error_rates.compute_equal_error_rate(scores[is_mated], scores[~is_mated])


@pytest.mark.parametrize("seed", range(3))
def test_triplet_gradient_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    vectors, labels = generate_faces(rng, 6)
    vectors, projection = vectors.astype(float), rng.normal(size=(32, 5))
    triplets = mine_triplets(vectors, labels, "random", rng)
    loss, gradient = compute_loss_and_gradient(projection, vectors, triplets, 0.2)
    anchors, positives, negatives = (l2_normalize(vectors[rows] @ projection) for rows in triplets)
    distance_differences = ((anchors - positives) ** 2).sum(1) - ((anchors - negatives) ** 2).sum(1)
    assert loss == pytest.approx(np.maximum(distance_differences + 0.2, 0).mean(), abs=1e-5)
    for step in 1e-6 * np.eye(projection.size).reshape(-1, *projection.shape):
        upper_loss, lower_loss = (
            compute_loss_and_gradient(projection + delta, vectors, triplets, 0.2)[0]
            for delta in (step, -step)
        )
        assert (upper_loss - lower_loss) / 2 == pytest.approx((gradient * step).sum(), abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_triplet_mining_beats_random_on_held_out_people(seed):
    rng = np.random.default_rng(seed)
    training_set, (vectors, labels) = generate_faces(rng, 60), generate_faces(rng, 60)
    errors = {
        mining: measure_equal_error_rate(
            vectors @ fit_triplet_projection(*training_set, 0.2, mining), labels
        )
        for mining in ("hard", "semi-hard", "random")
    }
    assert max(errors["hard"], errors["semi-hard"]) < errors["random"]
    assert errors["random"] < measure_equal_error_rate(vectors, labels)


def test_fisher_projection_lowers_eer_on_held_out_people():
    rng = np.random.default_rng(0)
    training_set, (vectors, labels) = generate_faces(rng, 60), generate_faces(rng, 60)
    projected = vectors @ fit_fisher_projection(*training_set)
    assert (
        measure_equal_error_rate(projected, labels) < measure_equal_error_rate(vectors, labels) / 3
    )


@pytest.mark.parametrize("seed", range(5))
def test_compute_threshold_never_exceeds_target_rate(seed):
    non_mated_scores = np.random.default_rng(seed).normal(size=3000).round(1)  # with many ties
    for rate in (0.1, 0.01, 0.001):
        assert (
            non_mated_scores >= error_rates.compute_threshold(non_mated_scores, rate)
        ).mean() <= rate
    assert error_rates.compute_threshold(non_mated_scores, 1e-4) is None
    assert error_rates.compute_fraction(np.zeros(0, bool)) is None


def test_identify_threshold_rises_with_gallery_size_from_verify_threshold():
    thresholds = [BUNDLED_CALIBRATION.compute_thresholds(1e-4, 10**power) for power in range(8)]
    assert all(pair.identify >= pair.verify == thresholds[0].verify for pair in thresholds)
    assert (np.diff([pair.identify for pair in thresholds[2:]]) > 0).all()
    assert thresholds[-1].identify < 0.8


@pytest.mark.parametrize("seed", range(3))
def test_adapt_to_gallery_rises_for_kin_but_not_for_duplicate_identity(seed):
    rng = np.random.default_rng(seed)
    people = l2_normalize(rng.normal(size=(8, 128)))
    family = l2_normalize(people + 0.7 * l2_normalize(rng.normal(size=128)))
    with_duplicate = np.concatenate([people, l2_normalize(people[:1] + 0.3 * people[1:2, ::-1])])
    assert (
        BUNDLED_CALIBRATION.adapt_to_gallery(people)
        == BUNDLED_CALIBRATION.adapt_to_gallery(with_duplicate)
        == BUNDLED_CALIBRATION
    )
    assert (
        BUNDLED_CALIBRATION.adapt_to_gallery(family).interpolate_threshold(1e-4)
        > BUNDLED_CALIBRATION.interpolate_threshold(1e-4) + 0.1
    )


def test_comparison_count_follows_enroll_and_remove(gallery):
    def get_comparison_count():
        return execute_sql(
            "SELECT json_extract(substr(value, 9), '$.comparisons') FROM settings LIMIT 1"
        )[0][0]

    assert get_comparison_count() == 10
    run_cli("remove", "person-a")
    assert get_comparison_count() == 9
    run_cli("enroll", PEOPLE_DIRECTORY)
    assert get_comparison_count() == 10


@pytest.mark.parametrize("count", [1, 2, 7])
def test_template_search_equals_brute_force(count):
    rng, blocks = np.random.default_rng(count), []
    for block in range(9):
        sizes = rng.integers(1, 4, 30)
        templates = l2_normalize(rng.normal(size=(sizes.sum(), 16))) * rng.uniform(
            1, 1.2, (sizes.sum(), 1)
        )
        blocks.append(
            TemplateBlock(
                [f"{block}-{index}" for index in range(30)],
                sizes,
                templates,
                sizes.cumsum() - sizes,
                row_ids=np.arange(0),
            )
        )
    probes, names = (
        l2_normalize(rng.normal(size=(40, 16))),
        np.concatenate([block.names for block in blocks]),
    )
    score_matrix = np.concatenate(
        [
            compute_person_scores(probes, block.templates, block.template_offsets)
            for block in blocks
        ],
        axis=1,
    )
    nearest_names = [
        [neighbor.name for neighbor in nearest]
        for nearest in TemplateSearch(blocks).find_nearest(probes, count)
    ]
    assert nearest_names == names[np.argsort(-score_matrix)[:, :count]].tolist()


def test_aggregate_templates_keeps_one_template_per_cluster():
    rng = np.random.default_rng(0)
    centroids = l2_normalize(rng.normal(size=(2, 128)))
    templates = aggregate_templates(
        l2_normalize(centroids[[0, 0, 0, 1, 1]] + 0.04 * rng.normal(size=(5, 128)))
    )
    assert (l2_normalize(templates) @ centroids.T).round().tolist() == [[1, 0], [0, 1]]


def test_map_ordered_preserves_order_and_propagates_exceptions():
    assert list(map_ordered(str, range(1000), 4)) == list(map(str, range(1000)))
    with pytest.raises(ZeroDivisionError):
        list(map_ordered(lambda number: 1 / (number - 500), range(1000), 4))


def test_error_rates_match_values_counted_by_definition():
    mated_scores = np.array([-np.inf, 0.4, 0.6, 0.9])
    non_mated_scores = np.array([0.1, 0.2, 0.3, 0.6])
    assert error_rates.compute_fmr(non_mated_scores, 0.6) == 1 / 4
    assert error_rates.compute_fnmr(mated_scores, 0.6) == 2 / 4
    assert error_rates.compute_hter(mated_scores, non_mated_scores, 0.6) == 3 / 8
    assert error_rates.compute_equal_error_rate(mated_scores, non_mated_scores) == 1 / 4
    assert error_rates.compute_fnmr_at_fmr(mated_scores, non_mated_scores, 0.25) == 1 / 4
    assert 0.3 < error_rates.find_min_hter_threshold(mated_scores, non_mated_scores) <= 0.4
