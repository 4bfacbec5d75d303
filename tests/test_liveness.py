"""The liveness check of `verify` and `watch`."""

import math
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from liveness_support import GRAY_LOGIT, TINT_WEIGHT, write_liveness_model, write_print
from PIL import Image
from support import (
    compose_scene,
    get_non_mated_path,
    get_sample_path,
    run_cli,
    run_expecting_error,
)
from video_support import write_video

from facecli import Box, FacecliError, Recognizer
from facecli.detection.liveness import (
    FLIP_TTA_MARGIN,
    MIN_LIVE_LOG_ODDS,
    MIN_LIVE_PROBABILITY,
    extract_context_crop,
)
from facecli.media.image import DecodedImage

# Read at import time, because each test runs without the FACECLI_ variables.
REAL_MODEL_PATH = (
    os.environ.get("FACECLI_LIVENESS") and Path(os.environ["FACECLI_LIVENESS"]).resolve()
)
LIVE_PATH = get_sample_path("a")


@pytest.fixture
def model(gallery):
    return write_liveness_model()


def compute_sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def get_outcomes(result):
    return [(row["status"], row["name"], row["reason_code"]) for row in result.rows]


def watch_scenes(model, *scenes):
    """Run `watch` on a video of `scenes`, each a duration and the path of one centered face."""
    write_video("door.mp4", *((seconds, (path, 240)) for seconds, path in scenes))
    return run_cli("watch", "door.mp4", "--liveness", model)


def test_verify_rejects_a_print_that_matches_without_the_check(model):
    print_path = write_print(LIVE_PATH)
    [unchecked_row] = run_cli("verify", "person-a", print_path).rows
    assert "liveness" not in unchecked_row
    result = run_cli("verify", "person-a", print_path, "--liveness", model, exit_code=1)
    assert get_outcomes(result) == [("no_match", None, "spoof")]
    assert result.rows[0]["score"] == unchecked_row["score"]
    assert result.rows[0]["liveness"] < MIN_LIVE_PROBABILITY


def test_verify_refuses_a_face_too_small_for_the_check(model):
    compose_scene((160, 120), (LIVE_PATH, 40, 80, 60)).save("small.png")
    result = run_cli("verify", "person-a", "small.png", "--liveness", model, exit_code=3)
    assert get_outcomes(result) == [("unknown", None, "too_small")]
    assert "liveness" in result.rows[0]["reason"]


def test_verify_batch_requires_both_liveness_and_a_match(model, monkeypatch):
    monkeypatch.setenv("FACECLI_LIVENESS", model)
    paths = [LIVE_PATH, write_print(LIVE_PATH), get_non_mated_path(), LIVE_PATH]
    claims = "".join(f"person-a\t{path}\n" for path in paths)
    result = run_cli("verify", "--batch", stdin=claims.encode())
    assert result.get_column("status") == ["match", "no_match", "no_match", "match"]
    assert [code == "spoof" for code in result.get_column("reason_code")] == [0, 1, 0, 0]
    assert result.rows[0]["liveness"] == pytest.approx(compute_sigmoid(GRAY_LOGIT), abs=1e-4)


def test_liveness_does_not_depend_on_the_image_orientation(gallery):
    # Only the face's lower half is tinted, and this model reads only the upper half.
    model = write_liveness_model(rows=(16, 48))
    pixels = np.array(
        compose_scene((320, 320), (LIVE_PATH, 100, 160, 160)).convert("L").convert("RGB")
    )
    pixels[170:] = pixels[170:] * (1, 0.88, 0.72)
    with Recognizer() as recognizer:
        for quarter_turns in range(4):
            rotated_pixels = np.ascontiguousarray(np.rot90(pixels, quarter_turns))
            row = recognizer.verify("person-a", rotated_pixels, liveness=model)
            assert row.liveness == pytest.approx(compute_sigmoid(GRAY_LOGIT), abs=1e-3)


def test_library_takes_the_model_from_the_argument_or_the_environment(model, monkeypatch):
    gray_pixels = np.asarray(Image.open(LIVE_PATH).convert("RGB"), int).clip(0, 235)
    tinted_pixels = (gray_pixels + np.array([20, 0, 0])).astype(np.uint8)
    expected = pytest.approx(compute_sigmoid(GRAY_LOGIT - TINT_WEIGHT * 20 / 255), abs=0.005)
    with Recognizer() as recognizer:
        assert recognizer.verify("person-a", tinted_pixels).liveness is None
        row = recognizer.verify("person-a", tinted_pixels, liveness=Path(model))
        assert (bool(row), row.reason_code, row.liveness) == (False, "spoof", expected)
        monkeypatch.setenv("FACECLI_LIVENESS", model)
        assert recognizer.verify("person-a", tinted_pixels) == row
        with pytest.raises(FacecliError, match="`liveness` is empty"):
            recognizer.watch("door.mp4", liveness="")


def test_unusable_model_is_an_error_before_any_row(model, monkeypatch):
    write_video("door.mp4", (0.2, (LIVE_PATH, 240)))
    commands = [("verify", "person-a", LIVE_PATH), ("verify", "--batch"), ("watch", "door.mp4")]
    options = {"stdin": f"person-a\t{LIVE_PATH}\n".encode(), "output_format": "csv"}
    for command in commands:
        assert "--liveness is empty" in run_expecting_error(*command, "--liveness", "", **options)
        for value, expected in (("", "FACECLI_LIVENESS is empty"), ("x.onnx", "no file x.onnx")):
            monkeypatch.setenv("FACECLI_LIVENESS", value)
            assert expected in run_expecting_error(*command, **options)


def test_library_rejects_each_type_of_unsuitable_model(gallery, models_directory):
    Path("empty.onnx").touch()
    expected_messages = {
        ".": "no file",
        "empty.onnx": "not a liveness model",
        LIVE_PATH: "cannot be loaded",
        next(models_directory.glob("*yunet*")): "12 outputs",
        write_liveness_model("small.onnx", side=80): "its input has shape",
        write_liveness_model("three.onnx", class_count=3): "its output has shape",
        write_liveness_model("softmax.onnx", activation="Softmax"): "probabilities",
        write_liveness_model("nan.onnx", live_bias=math.nan): "logit nan",
    }
    with Recognizer() as recognizer:
        for path, expected in expected_messages.items():
            with pytest.raises(FacecliError, match=expected):
                recognizer.verify("person-a", LIVE_PATH, liveness=path)


def test_watch_reports_a_print_after_a_live_face_as_a_spoof(model):
    print_path = write_print(LIVE_PATH)
    result = watch_scenes(model, (1.2, LIVE_PATH), (1.2, print_path), (1.2, LIVE_PATH))
    match, spoof = ("match", "person-a", None), ("unknown", None, "spoof")
    assert get_outcomes(result) == [match, spoof, match]
    assert set(result.get_column("start")) == {0}  # one track throughout
    assert [row["liveness"] >= MIN_LIVE_PROBABILITY for row in result.rows] == [True, False, True]
    assert result.rows[2]["time"] >= 2.4  # identified from the latest live frames


def test_watch_does_not_combine_a_print_with_another_persons_live_face(model):
    other_path, print_path = get_non_mated_path(), write_print(LIVE_PATH)
    result = watch_scenes(model, (1.2, other_path), (1.2, print_path), (1.2, other_path))
    assert set(result.get_column("status")) == {"unknown"}
    assert "spoof" in result.get_column("reason_code")


def test_watch_requires_several_consecutive_live_frames(model):
    print_path = write_print(LIVE_PATH)
    result = watch_scenes(model, *[(0.45, LIVE_PATH), (0.15, print_path)] * 4)
    assert get_outcomes(result) == [("unknown", None, "spoof")]
    assert get_outcomes(watch_scenes(model, (0.4, LIVE_PATH))) == [("unknown", None, "too_brief")]


def test_watch_matches_a_motionless_live_face(model):
    _, jpeg = cv2.imencode(
        ".jpg", np.asarray(compose_scene((480, 320), (LIVE_PATH, 100, 240, 160)))
    )
    result = run_cli("watch", "-", "--once", "--liveness", model, stdin=jpeg.tobytes() * 75)
    assert result.get_column("name") == ["person-a"]


def compute_reference_crop(pixels, box):
    """Return the crop that the model's authors specify, computed on the whole padded image."""
    side = round(1.5 * max(box.width, box.height))
    padded = cv2.copyMakeBorder(pixels, *[side] * 4, cv2.BORDER_REFLECT_101)
    left, top = box.left + (box.width + side) // 2, box.top + (box.height + side) // 2
    square = padded[top : top + side, left : left + side]
    return cv2.resize(square, (128, 128), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize(
    "box",
    [Box(300, 200, 100, 120), Box(0, 0, 90, 110), Box(400, 100, 400, 500), Box(799, 599, 1, 1)],
)
def test_extract_context_crop_reflects_image_borders(box):
    image = compose_scene((800, 600))
    crop = extract_context_crop(DecodedImage(image), box)
    error = abs(crop.astype(int) - compute_reference_crop(np.asarray(image), box))
    assert error.max() <= 8  # a large crop is downscaled first, which shifts the reflection axis


@pytest.mark.skipif(not REAL_MODEL_PATH, reason="requires the model at FACECLI_LIVENESS")
def test_real_model_matches_opencv_and_gates_the_status(gallery):
    network = cv2.dnn.readNetFromONNX(str(REAL_MODEL_PATH))
    with Recognizer() as recognizer:
        for letter in "abcde":
            scene = compose_scene((480, 360), (get_sample_path(letter), 120, 240, 180))
            pixels = (np.asarray(scene) * (1, 0.8, 0.65)).astype(np.uint8)
            row = recognizer.verify(f"person-{letter}", pixels, liveness=REAL_MODEL_PATH)
            crop, log_odds = compute_reference_crop(pixels, row.box), []
            for view in (crop, cv2.flip(crop, 1)):
                network.setInput(cv2.dnn.blobFromImage(view, 1 / 255))
                live_logit, spoof_logit = network.forward()[0]
                log_odds.append(live_logit - spoof_logit)
            is_borderline = abs(log_odds[0] - MIN_LIVE_LOG_ODDS) < FLIP_TTA_MARGIN
            expected = compute_sigmoid(np.mean(log_odds) if is_borderline else log_odds[0])
            assert row.liveness == pytest.approx(expected, abs=1e-3)
            assert bool(row) == (row.liveness >= MIN_LIVE_PROBABILITY)
