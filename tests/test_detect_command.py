"""The `detect` command: rows, face numbers, embeddings and crops."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    PROBE_DIRECTORY,
    box_contains_point,
    compose_scene,
    copy_files,
    get_sample_path,
    run_cli,
    run_expecting_error,
)
from video_support import write_video

from facecli import Recognizer

GROUP_IMAGE = PROBE_DIRECTORY / "group.png"


def test_detect_lists_faces_and_failures_in_input_order_without_a_gallery():
    Image.new("RGB", (200, 200), "gray").save("blank.png")
    stdin = b"blank.png\nmissing.jpg\n" + os.fsencode(get_sample_path("a"))
    rows = run_cli("detect", GROUP_IMAGE, "-", stdin=stdin, exit_code=1).rows
    assert [(row["status"], row["face"]) for row in rows] == [
        *[("detected", number) for number in (1, 2, 3, 4)],
        ("no_face", None),
        ("error", None),
        ("detected", 1),
    ]
    assert sorted(row["box"] for row in rows[:4]) == [row["box"] for row in rows[:4]]
    for row in rows[:4]:
        assert 0.5 < row["confidence"] <= 1
        assert [box_contains_point(row["box"], x, y) for x, y in row["landmarks"]] == [True] * 5
        assert "embedding" not in row
    assert list(Path().iterdir()) == [Path("blank.png")]


def test_face_numbers_agree_with_enroll_verify_and_reject(gallery):
    # The small faces are in the background, which a search for the main face skips.
    faces = [("a", 70, 80, 90), ("b", 240, 400, 250), ("c", 70, 720, 400)]
    scene = compose_scene((800, 500), *[(get_sample_path(name), *rest) for name, *rest in faces])
    scene.save("scene.png")
    rows = run_cli("detect", "scene.png").rows
    assert [row["face"] for row in rows] == [1, 2, 3]
    recognizer = Recognizer()
    for row, (letter, *_) in zip(rows, faces):
        name, number = f"person-{letter}", row["face"]
        verified = recognizer.verify(name, "scene.png", face=number)
        [enrolled] = recognizer.enroll("scene.png", name=name, face=number, force=True)
        [rejected] = recognizer.reject("person-j", "scene.png", face=number)
        assert (verified.status, enrolled.status) == ("match", "enrolled")
        assert verified.box == enrolled.box == rejected.box == tuple(row["box"])


def test_detect_uses_the_detector_of_the_gallery(gallery_factory):
    default_rows = run_cli("detect", GROUP_IMAGE).rows
    haar_rows = run_cli("detect", GROUP_IMAGE, "--detector", "haar").rows
    gallery_factory("eigenfaces")
    assert run_cli("detect", GROUP_IMAGE).rows == haar_rows != default_rows


def test_embeddings_are_equal_in_json_csv_and_the_library():
    paths = [get_sample_path("a"), get_sample_path("a", 1), get_sample_path("b")]
    rows = run_cli("detect", *paths, "--embeddings").rows
    probe, mated, non_mated = embeddings = np.array([row["embedding"] for row in rows])
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-4)
    assert probe @ mated > probe @ non_mated + 0.3
    [face] = Recognizer().detect(paths[0])
    assert face.encoding == pytest.approx(probe, abs=1e-5)
    assert face.doubt == pytest.approx(rows[0]["distance_scale"], abs=1e-5)
    csv_text = run_cli("detect", *paths, "--embeddings", output_format="csv").stdout
    for record, row in zip(csv.DictReader(io.StringIO(csv_text)), rows, strict=True):
        assert json.loads(record["embedding"]) == row["embedding"]
        assert [float(record["nose_x"]), float(record["nose_y"])] == row["landmarks"][2]
        assert int(record["width"]) == row["box"][2]


def test_crops_show_their_faces_and_are_not_read_as_input_of_their_parent(gallery):
    copy_files({"in/1/x.png": get_sample_path("a"), "in/2/x.png": get_sample_path("b")})
    copy_files({"in/group.png": GROUP_IMAGE})
    rows = run_cli("detect", "in", "--crops", "in/faces").rows
    assert run_cli("detect", "in", "--crops", "in/faces").rows == rows
    crop_paths = [row["crop"] for row in rows]
    assert sorted(crop_paths) == sorted(map(str, Path("in/faces").glob("*.jpg")))
    assert len(crop_paths) == 6
    assert all(f"-face{row['face']}-" in row["crop"] for row in rows)
    crop_names = {row["path"]: row["name"] for row in run_cli("identify", "in/faces").rows}
    assert [crop_names[path] for path in crop_paths] == run_cli("identify", "in").get_column("name")
    assert "in/group.png" in run_expecting_error("detect", "in", "--crops", "in/group.png/faces")


def test_enroll_applies_a_face_number_to_a_crop_too():
    faces = (get_sample_path("a"), 240, 300, 220), (get_sample_path("b"), 70, 150, 120)
    compose_scene((600, 440), *faces).save("scene.png")
    crop_path = run_cli("detect", "scene.png", "--crops", "faces").rows[1]["crop"]
    small_face, _ = run_cli("detect", crop_path).rows
    result = run_cli("enroll", crop_path, "--name", "Bob", "--face", 1)
    assert result.get_column("box") == [small_face["box"]]


def test_video_tracks_have_times_crops_and_the_numbers_of_reject(gallery):
    first_scene = 0.6, (get_sample_path("a"), 130), (get_sample_path("b"), 350)
    write_video("scenes.mp4", first_scene, (0.6, (get_sample_path("c"), 240)))
    rows = run_cli("detect", "scenes.mp4", "--crops", "faces").rows
    assert [row["face"] for row in rows] == [1, 2, 3]
    assert all(row["start"] <= row["time"] <= row["end"] for row in rows)
    assert all(Path(row["crop"]).is_file() for row in rows)
    result = run_cli("reject", "person-j", "scenes.mp4", "--face", 3)
    assert result.get_column("box") == [rows[2]["box"]]


def test_detect_table_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    arguments = GROUP_IMAGE, "missing.jpg", "--embeddings"
    table = run_cli("detect", *arguments, output_format="table", exit_code=1).stdout
    assert table.split()[:7] == ["photo", "face", "left", "top", "width", "height", "confidence"]
    assert table.count("group.png") == table.count("embedding: [") == 4
    assert "no such file" in table and "None" not in table
    assert max(map(len, table.splitlines())) <= 80


def test_detect_loads_the_encoder_only_for_embeddings():
    arguments = ("detect", get_sample_path("a", 1), "--verbose")
    assert "Loading the encoder" not in run_cli(*arguments).stderr
    assert "Loading the encoder" in run_cli(*arguments, "--embeddings").stderr
