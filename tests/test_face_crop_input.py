"""Tests of the detector "none", for images that are already face crops."""

from pathlib import Path

import pytest
from PIL import Image
from support import get_non_mated_path, get_sample_path, run_cli, run_expecting_error

from facecli import Recognizer

LETTERS = "abcdef"
TIGHT_BOX = (14, 34, 78, 98)  # from the eyebrows to the mouth of a sample image


def write_tight_crop(source, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.open(source).crop(TIGHT_BOX).save(path)
    return path


@pytest.fixture(autouse=True)
def _write_crop_dataset(_isolate_environment):
    for letter in LETTERS:
        for number in (1, 2, 3):
            write_tight_crop(get_sample_path(letter, number), f"crops/{letter}/{number}.png")


@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_gallery_remembers_detector_none_and_rejects_non_mated_crops(encoder):
    enrolled = run_cli("enroll", "crops", "--detector", "none", "--encoder", encoder)
    assert enrolled.get_column("status") == ["enrolled"] * 18
    assert Recognizer().overview().detector == "none"
    probes = [f"crops/{letter}/1.png" for letter in LETTERS]
    probes += [
        write_tight_crop(get_non_mated_path(number), f"{number}.png") for number in (1, 2, 3)
    ]
    result = run_cli("identify", *probes)
    assert result.get_column("name") == [*LETTERS, None, None, None]
    assert result.get_column("box") == [[0, 0, 64, 64]] * 9

    other_encoder = "sface" if encoder == "eigenfaces" else "eigenfaces"
    assert "aligned differently" in run_expecting_error("train", "--encoder", other_encoder)


def test_identify_known_aligns_crops_and_never_embeds_one_without_landmarks():
    probe = write_tight_crop(get_sample_path("a"), "probe.png")
    Image.open(probe).rotate(15, Image.Resampling.BICUBIC).save("tilted.png")
    Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 50).save("pattern.png")
    options = ("--known", "crops/a", "--detector", "none")
    result = run_cli("identify", probe, "tilted.png", "pattern.png", *options)
    assert result.get_column("status") == ["match", "match", "no_face"]


def test_eigenfaces_commands_use_every_crop_without_models():
    options = ("--detector", "none", "--models", "missing")
    [result] = run_cli("evaluate", "crops", "--encoder", "eigenfaces", *options).rows
    assert (result["detector"], result["photos"], result["unusable_photos"]) == ("none", 18, 0)
    assert result["equal_error_rate"] < 0.3
    assert "18 faces" in run_cli("inspect-eigenfaces", "crops", "--components", 1, *options).stderr
    assert "stores its own detector" in run_expecting_error("inspect-eigenfaces", *options)


def test_merge_aligns_unaligned_crops_for_neural_encoder():
    options = ("--detector", "none", "--encoder", "eigenfaces", "--gallery", "crops.gallery")
    run_cli("enroll", "crops/a", "--name", "Ada", *options)
    run_cli("enroll", "crops.gallery", "--encoder", "sface")
    assert run_cli("identify", get_sample_path("a", 4)).get_column("name") == ["Ada"]
