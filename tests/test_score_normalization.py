"""Score normalization and the decision policy: shared conditions and kinship name nobody."""

import os
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    get_non_mated_path,
    get_sample_path,
    resize_face,
    run_cli,
)

from facecli import Recognizer
from facecli.arrays import l2_normalize
from facecli.embedding.custom import CustomOnnxEncoder
from facecli.embedding.sface import SFaceEncoder
from facecli.matching.scores import compute_score_matrix
from facecli.matching.thresholds import Calibration

AGES_DIRECTORY = os.environ.get("TEST_AGES_DIRECTORY")  # PERSON/ageNN.jpg
DISTINCT_PEOPLE = [*map(get_sample_path, "abcdefghij"), *map(get_non_mated_path, (1, 2, 3))]


def add_glasses_and_mask(path):
    image = resize_face(path)
    [face] = Recognizer(None).detect(image)
    pen = ImageDraw.Draw(image)
    *eyes, (nose_x, nose_y), _, _ = face.landmarks
    for x, y in eyes:
        pen.ellipse((x - 29, y - 19, x + 29, y + 24), fill=(14, 12, 12))
    pen.ellipse((nose_x - 62, nose_y - 6, nose_x + 62, nose_y + 80), fill=(160, 200, 228))
    return image


def add_grainy_blur(path):
    blurred = np.asarray(resize_face(path).filter(ImageFilter.GaussianBlur(8)))
    noise = np.random.default_rng(int(blurred.sum())).normal(0, 12, blurred.shape)
    return Image.fromarray((blurred + noise).clip(0, 255).astype(np.uint8))


def write_morphs(directory, first_path, second_path, weights):
    """Write cross-fades of two people, whose scores cover the range between both."""
    first, second = resize_face(first_path), resize_face(second_path)
    Path(directory).mkdir()
    for index, weight in enumerate(weights):
        Image.blend(first, second, weight).save(f"{directory}/{index:02}.png")


@pytest.mark.parametrize("degrade", [add_glasses_and_mask, add_grainy_blur])
def test_shared_degradation_matches_no_non_mated_pair(degrade):
    for directory, paths in (("enrolled", DISTINCT_PEOPLE[:6]), ("probes", DISTINCT_PEOPLE[6:])):
        Path(directory).mkdir()
        for name, path in zip("abcdefg", paths):
            degrade(path).save(f"{directory}/{name}.png")
    run_cli("enroll", "enrolled", exit_code=None)
    rows = [row for row in run_cli("identify", "probes").rows if row["box"]]
    assert len(rows) >= 5
    assert not any(row["name"] for row in rows)
    recognizer = Recognizer(None)
    assert not any(recognizer.compare(*pair) for pair in combinations(Path("probes").iterdir(), 2))


@pytest.mark.parametrize("degrade", [add_glasses_and_mask, add_grainy_blur])
def test_normalization_lowers_the_scores_of_a_shared_condition(degrade, monkeypatch):
    """These degradations differ from those that the normalization was fitted to."""
    images = [degrade(path) for path in DISTINCT_PEOPLE]

    def compute_mean_score():
        recognizer = Recognizer(None)
        faces = [face for image in images for face in recognizer.detect(image)]
        assert len(faces) >= 8
        vectors = np.array([face.encoding * face.doubt for face in faces])
        return compute_score_matrix(vectors, vectors)[np.triu_indices(len(faces), 1)].mean()

    normalized_score = compute_mean_score()
    monkeypatch.setattr(SFaceEncoder, "build_embedding", CustomOnnxEncoder.build_embedding)
    assert normalized_score < compute_mean_score() - 0.1


def test_enroll_skips_a_degraded_image_that_it_cannot_validate():
    Path("in/Ada").mkdir(parents=True)
    add_glasses_and_mask(get_non_mated_path()).save("in/Ada/0.png")
    resize_face(get_sample_path("a", 1)).save("in/Ada/1.png")
    degraded, clear = run_cli("enroll", "in", exit_code=1).rows
    assert "too occluded, blurred or dark" in degraded["reason"]
    assert degraded["reason_code"] == "label_conflict"
    assert clear["status"] == "enrolled"


def test_compare_raises_the_threshold_for_a_covered_face_in_either_order():
    add_glasses_and_mask(get_sample_path("a")).save("covered.png")
    [clear] = run_cli("compare", get_sample_path("a"), get_sample_path("a", 1)).rows
    pair = "covered.png", get_sample_path("b")
    [forward], [backward] = (
        run_cli("compare", *paths, exit_code=1).rows for paths in (pair, pair[::-1])
    )
    assert forward["threshold"] == backward["threshold"] > clear["threshold"] + 0.03
    assert forward["reason"] is None  # the score is far from the threshold
    assert run_cli("compare", *pair, "--threshold", 0.9, exit_code=1).rows[0]["threshold"] == 0.9


def test_identify_gives_advice_only_for_a_near_miss(gallery):
    add_glasses_and_mask(get_non_mated_path()).save("covered.png")
    [row] = run_cli("identify", "covered.png").rows
    assert (row["status"], row["reason"], row["reason_code"]) == ("unknown", None, None)
    [row] = run_cli("identify", "covered.png", "--threshold", row["score"] + 0.1).rows
    assert (row["status"], row["reason_code"]) == ("unknown", "occluded")


def test_verify_and_identify_refuse_the_same_scores():
    run_cli("enroll", PEOPLE_DIRECTORY / "person-a", "--name", "person-a")
    write_morphs("morphs", get_sample_path("a"), get_non_mated_path(), np.linspace(0.3, 0.39, 24))
    identified = run_cli("identify", "morphs").rows
    claims = "".join(f"person-a\t{row['path']}\n" for row in identified)
    verified = run_cli("verify", "--batch", stdin=claims.encode()).rows
    for rows in (identified, verified):
        assert {"possible_relative", None} == {row["reason_code"] for row in rows}
        assert all((row["score"] >= row["threshold"]) == (row["status"] == "match") for row in rows)
    assert [row["name"] for row in verified] == [row["name"] for row in identified]

    refused = next(row for row in verified if row["reason_code"] == "possible_relative")
    threshold = refused["score"] - 0.02
    run_cli("verify", "person-a", refused["path"], "--threshold", threshold)


def test_threshold_includes_the_margin_over_a_competitor(gallery):
    write_morphs("morphs", get_sample_path("a"), get_sample_path("b"), np.linspace(0.3, 0.7, 30))
    rows = run_cli("identify", "morphs", "--top", 2, "--threshold", 0.2).rows
    assert all((row["score"] >= row["threshold"]) == (row["status"] == "match") for row in rows)
    row = min(rows, key=lambda row: row["score"] - row["candidates"][1]["score"])
    assert row["reason_code"] == "ambiguous"
    assert row["threshold"] > row["candidates"][1]["score"] > 0.2
    [impostor] = run_cli("verify", "person-b", rows[0]["path"], "--threshold", 0, exit_code=1).rows
    assert impostor["reason_code"] == "other_person"


def test_calibration_follows_the_similarity_of_a_gallery():
    calibration = Calibration(tuple(SFaceEncoder.get_non_mated_quantiles("yunet")))
    diverse = l2_normalize(np.random.default_rng(0).normal(size=(300, 128)).astype(np.float32))
    similar = l2_normalize(diverse + 0.04)
    threshold = calibration.interpolate_threshold(1e-5)
    assert calibration.adapt_to_gallery(diverse) == calibration
    assert calibration.adapt_to_gallery(similar).interpolate_threshold(1e-5) > threshold + 0.05
    assert calibration.relax_to_gallery(diverse).interpolate_threshold(1e-5) < threshold - 0.05
    assert calibration.relax_to_gallery(diverse[:50]) == calibration
    assert calibration.relax_to_gallery(similar).z_quantiles == pytest.approx(
        calibration.z_quantiles
    )


def test_clear_adults_get_no_reason(gallery):
    rows = run_cli("identify", PEOPLE_DIRECTORY, *DISTINCT_PEOPLE[10:]).rows
    expected_names = [name for name in PERSON_NAMES for _ in range(5)] + [None] * 3
    assert [row["name"] for row in rows] == expected_names
    assert not any(row["reason"] for row in rows)


@pytest.mark.skipif(not AGES_DIRECTORY, reason="requires FG-NET in TEST_AGES_DIRECTORY")
def test_young_children_are_not_named_as_each_other(monkeypatch):
    """Real children are needed for this, and their photos cannot be bundled."""
    people = [
        paths
        for directory in sorted(Path(AGES_DIRECTORY).iterdir())
        if (paths := sorted(directory.glob("age0[0-5]*.jpg")))
    ]
    probes = [path for paths in people[1::2] for path in paths]

    def count_false_matches():
        recognizer = Recognizer(None)
        for index, paths in enumerate(people[::2]):
            recognizer.enroll(paths, name=f"child-{index}", force=True)
        threshold = Recognizer(None).compare(*probes[:2]).threshold
        return sum(map(bool, recognizer.identify(probes, threshold=threshold)))

    assert count_false_matches() <= 0.02 * len(probes)
    monkeypatch.setattr(SFaceEncoder, "build_embedding", CustomOnnxEncoder.build_embedding)
    assert count_false_matches() > 0.2 * len(probes)
