"""Tests of the train and inspect-eigenfaces commands."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    copy_files,
    create_image_variants,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli.embedding.base import Embedding
from facecli.embedding.spec import ModelSpec
from facecli.gallery.settings import create_default_settings
from facecli.gallery.snapshot import Snapshot
from facecli.gallery.store import Gallery
from facecli.matching.search import Neighbor, TemplateSearch
from facecli.options import TrainOptions
from facecli.training.verification import compute_verify_thresholds

PROBE_PATHS = [*map(get_sample_path, "abcdefghij"), *map(get_non_mated_path, (1, 2, 3))]
EXPECTED_NAMES = PERSON_NAMES + [None] * 3


def count_correct_names():
    """Count the correctly identified probes, and assert that none gets a wrong name."""
    names = run_cli("identify", *PROBE_PATHS).get_column("name")
    assert all(
        name in (expected, None) for name, expected in zip(names, EXPECTED_NAMES, strict=True)
    )
    return sum(map(bool, names))


def test_train_default_does_not_raise_fnmr(gallery_per_encoder):
    result = run_cli("train")
    before, after = result.rows
    assert after["missed"] <= before["missed"]
    assert after["genuine_trials"] > 0
    assert "too few to measure a rate of 1 in 10,000" in result.stderr
    assert "under two names" not in result.stderr
    assert count_correct_names() == 10


@pytest.mark.parametrize("metric", ["fisher", "triplet", "logistic"])
def test_train_metric_identifies_mated_and_rejects_non_mated(gallery_per_encoder, metric):
    assert run_cli("train", "--metric", metric).rows[1]["metric"] == metric
    assert count_correct_names() >= 9


def test_train_counts_and_names_duplicate_identities():
    # The labels of "a" and "f" differ by the number of folds, so they are held out together.
    layout = {"a": "a12", "b": "b12", "c": "c12", "d": "d12", "e": "e12", "f": "a34", "g": "c34"}
    copy_files(
        {
            f"people/{name}/{number}.png": get_sample_path(letter, number)
            for name, (letter, *numbers) in layout.items()
            for number in numbers
        }
    )
    run_cli("enroll", "people", "--force")
    result = run_cli("train")
    for row in result.rows:
        assert (row["impostor_trials"], row["impostors_accepted"]) == (14 * 6, 8 / 84)
    listed_pairs = result.stderr.split("under two names: ")[1].split(".")[0]
    assert set(listed_pairs.split("; ")) == {"a and f", "c and g"}


@pytest.mark.parametrize("target_fmr", [1e-2, 1e-4, 1e-7])
def test_compute_verify_thresholds_equals_decision_policy(target_fmr):
    spec, options = ModelSpec.from_options(), TrainOptions(false_match_rate=target_fmr)
    settings = create_default_settings(spec, options)
    policy = Snapshot(settings, TemplateSearch([])).create_policy(None, is_verification=True)
    cases = list(product((1, 2, 5), (-0.02, 0.0, 0.1), (None, "blurred")))
    image_counts = np.array([image_count for image_count, _, _ in cases])
    probes = [Embedding(np.ones(1), 1.0, offset, covariate) for _, offset, covariate in cases]
    expected = [
        policy.decide_match(probe, Neighbor("Ada", 1.0, int(image_count))).threshold
        for probe, image_count in zip(probes, image_counts)
    ]
    thresholds = compute_verify_thresholds(settings, image_counts, probes)
    assert thresholds == pytest.approx(expected, abs=2e-4)
    assert thresholds.max() > settings.thresholds.verify


def test_train_measures_again_instead_of_showing_rates_of_older_release():
    shutil.copy(Path(__file__).parent / "fixtures/v2-eigenfaces.gallery", "faces.gallery")
    with Gallery.open(Path("faces.gallery")) as old_gallery:
        stored_rates = old_gallery.load_settings().matcher.error_rates
    assert (stored_rates.impostors_accepted, stored_rates.impostor_trials) == (None, 0)
    before, after = run_cli("train").rows
    assert before["impostor_trials"] == after["impostor_trials"] > 0


def test_train_logistic_metric_displays_probabilities(gallery):
    run_cli("train", "--metric", "logistic")
    [mated] = run_cli("verify", "person-a", get_sample_path("a")).get_column("score")
    [non_mated] = run_cli("verify", "person-a", get_non_mated_path(), exit_code=1).get_column(
        "score"
    )
    assert 0 < non_mated < 0.5 < mated < 1


def test_train_lower_target_fmr_raises_threshold_persistently(gallery_per_encoder):
    before, after = run_cli("train", "--false-match-rate", 1e-6).rows
    assert after["identify_threshold"] >= after["verify_threshold"] > before["verify_threshold"]
    run_cli("remove", "person-j")
    [threshold] = run_cli("verify", "person-a", get_sample_path("a", 1)).get_column("threshold")
    assert threshold > before["verify_threshold"]


def test_train_changes_encoder_without_source_images():
    shutil.copytree(PEOPLE_DIRECTORY, "people")
    run_cli("enroll", "people", "--encoder", "eigenfaces")
    shutil.rmtree("people")
    assert run_cli("train", "--encoder", "sface").get_column("encoder") == ["eigenfaces", "sface"]
    assert count_correct_names() == 10
    assert (
        run_cli("train", "--encoder", "eigenfaces", "--components", 20).rows[1]["components"] == 20
    )
    assert count_correct_names() >= 7


def test_train_uses_external_dataset_without_enrolling_it():
    shutil.copytree(PEOPLE_DIRECTORY, "people", ignore=shutil.ignore_patterns("person-a"))
    run_cli("enroll", PEOPLE_DIRECTORY / "person-a", "--name", "Ada", "--encoder", "eigenfaces")
    before, after = run_cli("train", "people").rows
    assert before["verify_threshold"] is None
    assert after["impostor_trials"] > 100
    assert get_photo_counts() == {"Ada": 5}
    assert run_cli(
        "identify", get_sample_path("a"), get_sample_path("b"), get_non_mated_path()
    ).get_column("name") == ["Ada", None, None]


def test_train_with_too_few_people_leaves_gallery_unchanged():
    run_cli("enroll", get_sample_path("a"), "--name", "Ada")
    before = Path("faces.gallery").read_bytes()
    assert "needs 5 people" in run_expecting_error("train", "--metric", "triplet")
    assert "at least 5 people" in run_expecting_error("train", "--encoder", "eigenfaces")
    assert "--components counts eigenfaces" in run_expecting_error("train", "--components", 5)
    assert Path("faces.gallery").read_bytes() == before


def test_inspect_eigenfaces_reports_variance_and_reconstruction(gallery_per_encoder):
    result = run_cli("inspect-eigenfaces", "--reconstruct", get_sample_path("a"))
    variance = result.get_column("variance")
    assert variance == sorted(variance, reverse=True)
    assert result.get_column("cumulative") == pytest.approx(np.cumsum(variance), abs=1e-5)
    assert "Suggested k" in result.stderr
    steps = result.stderr.split(" levels: ")[1].splitlines()[0].split(", ")
    errors = [float(step.split()[0]) for step in steps]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.8 * errors[0]
    images = list(Path("eigenfaces").iterdir())
    assert len(images) == 6
    assert all(np.asarray(Image.open(path)).std() > 5 for path in images)


def test_inspect_eigenfaces_draws_regions_with_special_characters_in_names(gallery):
    run_cli("rename", "person-a", r"_$\frac{$ 山田")
    for region in ("eyes", "nose", "mouth"):
        result = run_cli(
            "inspect-eigenfaces", "--region", region, "--components", 4, "--out", "out"
        )
        assert (len(result.rows), len(result.stderr.splitlines())) == (4, 2)
    figure_names = {path.stem for path in Path("out").iterdir()}
    assert {"eigeneyes", "eigennoses", "eigenmouths"} <= figure_names


def test_train_retains_omitted_options_and_external_fit():
    shutil.copytree(PEOPLE_DIRECTORY, "people", ignore=shutil.ignore_patterns("person-a"))
    run_cli("enroll", PEOPLE_DIRECTORY / "person-a", "--name", "Ada", "--encoder", "eigenfaces")
    trained = run_cli("train", "people", "--metric", "triplet", "--components", 20).rows[1]
    scores = run_cli("identify", get_sample_path("a")).get_column("score")
    stricter = run_cli("train", "--false-match-rate", 1e-5).rows[1]
    assert (stricter["metric"], stricter["components"]) == ("triplet", 20)
    assert stricter["verify_threshold"] > trained["verify_threshold"]
    assert run_cli("identify", get_sample_path("a")).get_column("score") == scores


def test_train_rejects_options_without_effect(gallery):
    assert "--metric triplet" in run_expecting_error("train", "--margin", 0.5)
    assert "dataset directory" in run_expecting_error("train", "--pick", "center")
    assert "--components counts" in run_expecting_error(
        "evaluate", PEOPLE_DIRECTORY, "--components", 5
    )


def test_inspect_eigenfaces_on_directory_needs_no_gallery_or_models():
    result = run_cli(
        "inspect-eigenfaces",
        PEOPLE_DIRECTORY,
        "--reconstruct",
        get_non_mated_path(),
        env={"FACECLI_MODELS": "nowhere"},
    )
    assert "50 faces" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["eigenfaces"]
    assert {"face-components.png", "face-stranger.png"} < {
        path.name for path in Path("eigenfaces").iterdir()
    }


def test_eigenfaces_fit_balances_person_with_many_images(gallery_factory):
    gallery_factory("eigenfaces")
    create_image_variants("more/person-a", 100)
    run_cli("enroll", "more")
    assert run_cli("identify", get_sample_path("a"), get_non_mated_path()).get_column("name") == [
        "person-a",
        None,
    ]
