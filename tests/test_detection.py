"""Detection: recall by size, roll and color, duplicates, false boxes, and the sensitive mode."""

import math
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    box_contains_point,
    compose_scene,
    get_sample_path,
    resize_face,
    run_cli,
)

from facecli.detection import haar
from facecli.detection.base import Detection
from facecli.detection.yunet.detector import YuNetDetector
from facecli.embedding.alignment import REFERENCE_LANDMARKS, extract_aligned_crop
from facecli.inference.store import ModelStore
from facecli.media.geometry import create_transform, transform_points, warp_image
from facecli.media.image import DecodedImage

LETTERS = "abcdefghij"


@pytest.fixture(scope="module")
def yunet(models_directory):
    return YuNetDetector(ModelStore(models_directory))


def compose_people(size, placements):
    """Compose a scene of the sample people in order, each placed at a (face width, x, y)."""
    faces = [(get_sample_path(LETTERS[n % 10]), *item) for n, item in enumerate(placements)]
    return compose_scene(size, *faces)


def assert_people_identified(path, placements):
    rows = run_cli("identify", path).rows
    assert len(rows) == len(placements)
    for index, (_, x, y) in enumerate(placements):
        names = [row["name"] for row in rows if box_contains_point(row["box"], x, y)]
        assert names == [PERSON_NAMES[index % 10]]


def find_detections_at(detections, image, x, y):
    return [face for face in detections if box_contains_point(face.compute_box(image), x, y)]


def test_identify_finds_every_face_size_in_12_megapixels(gallery):
    placements = [(72, 300, 500), (72, 700, 2507), (96, 1000, 1500), (250, 1500, 700)]
    placements.append((1300, 3000, 1500))
    compose_people((4032, 3024), placements).save("large.jpg", quality=90)
    assert_people_identified("large.jpg", placements)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_identify_finds_48_pixel_faces_in_12_megapixels(gallery, mode):
    placements = [(48, 200 + 390 * n, 300 + 271 * n) for n in range(10)]
    compose_people((4032, 3024), placements).convert(mode).save("large.jpg", quality=90)
    assert_people_identified("large.jpg", placements)


def test_identify_finds_faces_along_a_panorama(gallery):
    """Tile seams are about 2,016 px apart here."""
    widths_and_x = [(48, 900), (48, 3830), (48, 4070), (600, 8100), (48, 11000), (200, 12150)]
    placements = [(width, x, 700) for width, x in [*widths_and_x, (48, 15900)]]
    compose_people((16000, 1500), placements).save("panorama.jpg", quality=90)
    assert_people_identified("panorama.jpg", placements)


def test_identify_finds_each_face_of_a_crowd_once(gallery):
    placements = [(60, 50 + 90 * (n % 20), 60 + 110 * (n // 20)) for n in range(120)]
    compose_people((1820, 680), placements).save("crowd.jpg", quality=92)
    assert_people_identified("crowd.jpg", placements)


def test_detect_finds_20_pixel_faces_in_a_web_photo(yunet):
    placements = [(20, 40 + 49 * n, 50 + 167 * n % 660) for n in range(20)]
    image = DecodedImage(compose_people((1024, 768), placements))
    detections = yunet.detect(image)
    counts = [len(find_detections_at(detections, image, x, y)) for _, x, y in placements]
    assert counts.count(1) == len(detections) >= 18


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_identify_finds_a_rotated_face_beside_an_upright_one(gallery, degrees):
    for letter, neighbor in zip(LETTERS, reversed(LETTERS)):
        pair = compose_scene((900, 600), (get_sample_path(neighbor), 140, 250, 300))
        pair.paste(resize_face(get_sample_path(letter)).rotate(degrees, expand=True), (520, 200))
        pair.save(f"{letter}.jpg", quality=92)
    rows = run_cli("identify", ".").rows
    upright_names = [row["name"] for row in rows if box_contains_point(row["box"], 250, 300)]
    rotated_names = {
        row["path"][-5]: row["name"] for row in rows if box_contains_point(row["box"], 620, 300)
    }
    assert upright_names == PERSON_NAMES[::-1]
    assert all(name in (f"person-{letter}", None) for letter, name in rotated_names.items())
    assert sum(map(bool, rotated_names.values())) >= 9


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_detect_finds_every_face_of_a_rotated_group_scan(yunet, degrees):
    placements = [(50, 150 + 280 * (n % 5), 300 + 350 * (n // 5)) for n in range(10)]
    scan = compose_people((1500, 1000), placements).convert("L").rotate(-degrees, expand=True)
    rolls = [face.roll for face in yunet.detect(DecodedImage(scan))]
    errors = [math.remainder(math.degrees(roll) - degrees, 360) for roll in rolls]
    assert errors == pytest.approx([0] * len(placements), abs=20)


@pytest.mark.parametrize("detector", ["yunet", "haar"])
def test_identify_names_tilted_sideways_and_inverted_portraits(detector):
    upright, paths = compose_scene((500, 500), (get_sample_path("d"), 140, 250, 250)), []
    for degrees in (-35, -20, 20, 35, 90, 180, 270):
        paths.append(f"{degrees % 360}.jpg")
        upright.rotate(degrees, Image.Resampling.BICUBIC).save(paths[-1], quality=92)
    rows = run_cli("identify", *paths, "--known", PEOPLE_DIRECTORY, "--detector", detector).rows
    assert [row["name"] for row in rows] == ["person-d"] * len(paths)
    assert all(box_contains_point(row["box"], 250, 250) for row in rows)


def test_identify_reports_a_head_with_one_visible_eye(gallery):
    """The sample has no profile, so each head is cropped at the nose and widened instead."""
    for letter in LETTERS:
        half = Image.open(get_sample_path(letter)).crop((0, 0, 52, 112))
        profile = Image.new("L", (230, 224), 20)
        profile.paste(half.resize((166, 224), Image.Resampling.BICUBIC))
        profile.save(f"{letter}.png")
    rows = run_cli("identify", ".").rows
    assert [bool(row["box"]) for row in rows] == [True] * len(LETTERS)
    assert all(row["name"] in (name, None) for row, name in zip(rows, PERSON_NAMES))


def test_identify_finds_no_face_in_random_patterns(gallery):
    rng = np.random.default_rng(0)
    for cell_count in (6, 12, 25, 50, 100, 200):
        cells = Image.fromarray(rng.integers(0, 256, (cell_count, cell_count, 3), dtype=np.uint8))
        for mode in ("RGB", "L"):
            pattern = cells.resize((600, 600), Image.Resampling.BICUBIC).convert(mode)
            pattern.save(f"{cell_count}-{mode}.jpg")
    assert set(run_cli("identify", ".").get_column("status")) == {"no_face"}


def test_identify_names_faces_that_fill_or_cross_the_frame(gallery):
    resize_face(get_sample_path("a"), 2000).crop((100, 700, 2100, 3000)).save("tight.jpg")
    compose_people((900, 600), [(200, 95, 300)]).save("clipped.jpg")
    assert run_cli("identify", "tight.jpg", "clipped.jpg").get_column("name") == ["person-a"] * 2


def test_identify_finds_no_face_in_degenerate_shapes(gallery_per_encoder):
    sizes = [(1, 1), (1, 5000), (9000, 2), (19, 19)]
    for index, size in enumerate(sizes):
        Image.new("RGB", size, "gray").save(f"{index}.jpg")
    assert run_cli("identify", ".").get_column("status") == ["no_face"] * len(sizes)


@pytest.mark.parametrize("detector", ["yunet", "haar"])
def test_verify_selects_the_foreground_face_unless_one_is_numbered(detector):
    subject = (get_sample_path("d"), 1100, 1200, 1500)
    for path, other in (
        ("selfie.jpg", (get_sample_path("a"), 90, 3500, 400)),
        ("pair.jpg", (get_sample_path("b"), 900, 3000, 1500)),
    ):
        compose_scene((4032, 3024), subject, other).save(path, quality=90)
    run_cli("enroll", PEOPLE_DIRECTORY, "--detector", detector)
    [foreground] = run_cli("verify", "person-d", "selfie.jpg").rows
    [background] = run_cli("verify", "person-a", "selfie.jpg", "--face", 2).rows
    [ambiguous] = run_cli("verify", "person-d", "pair.jpg", exit_code=3).rows
    assert box_contains_point(foreground["box"], 1200, 1500)
    assert box_contains_point(background["box"], 3500, 400)
    assert "several faces" in ambiguous["reason"]


def test_haar_loads_its_cascade_from_a_non_ascii_path(monkeypatch, tmp_path):
    """OpenCV on Windows cannot open such a path, so it must never be given one."""
    cascade_path = Path(shutil.copy(haar.CASCADE_PATH, tmp_path / "顔.xml"))
    classifier = cv2.CascadeClassifier
    monkeypatch.setattr(haar, "CASCADE_PATH", cascade_path)
    monkeypatch.setattr(cv2, "CascadeClassifier", lambda: classifier())
    scene = compose_scene((500, 500), (get_sample_path("d"), 140, 250, 250))
    [face] = haar.HaarDetector().detect(DecodedImage(scene))
    assert math.dist(face.center, (250, 250)) < 35


def test_sensitive_mode_covers_tiny_faces_without_marking_them_refined(yunet):
    placements = [(150, 200, 400), *[(12, 400 + 60 * n, 80 + 63 * n) for n in range(10)]]
    image = DecodedImage(compose_people((1024, 768), placements).convert("L"))
    detections = yunet.detect_sensitively(image)
    covered_count = sum(bool(find_detections_at(detections, image, x, y)) for _, x, y in placements)
    assert covered_count >= 10 > 3 >= len(yunet.detect(image))
    assert any(face.is_refined for face in find_detections_at(detections, image, 200, 400))
    assert not any(face.is_refined for face in detections if face.confidence < 0.7)
    assert not all(face.is_refined for face in detections)


@pytest.mark.parametrize("fast", [False, True])
def test_sensitive_mode_covers_rotated_and_frame_filling_faces(yunet, fast):
    frame, centers = compose_scene((1280, 720)), [(180 + 300 * n, 360) for n in range(4)]
    for index, (x, y) in enumerate(centers):
        face = resize_face(get_sample_path(LETTERS[index])).rotate(90 * index, expand=True)
        frame.paste(face, (x - face.width // 2, y - face.height // 2))
    image = DecodedImage(frame, is_upright=True)
    detections = yunet.detect_sensitively(image, fast=fast)
    assert all(find_detections_at(detections, image, x, y) for x, y in centers)

    image = DecodedImage(compose_people((1280, 720), [(800, 640, 300)]), is_upright=True)
    detections = find_detections_at(yunet.detect_sensitively(image, fast=fast), image, 640, 360)
    assert max(face.width for face in detections) > 550


@pytest.mark.parametrize("degrees", [0, 25, -100, 180])
def test_alignment_inverts_a_similarity_transform(degrees):
    crop = np.asarray(resize_face(get_sample_path("a")).resize((112, 112)))
    to_scene = create_transform((56, 56), (150, 140), 1.2, math.radians(degrees))
    scene = Image.fromarray(warp_image(crop, cv2.invertAffineTransform(to_scene), (300, 300)))
    landmarks = transform_points(REFERENCE_LANDMARKS, to_scene)
    face = Detection((150, 140), 100, 120, landmarks, 1.0)
    aligned = extract_aligned_crop(DecodedImage(scene), face)
    assert math.remainder(math.degrees(face.roll) - degrees, 360) == pytest.approx(0, abs=1)
    assert cv2.absdiff(aligned, crop)[4:-4, 4:-4].mean() < 2
