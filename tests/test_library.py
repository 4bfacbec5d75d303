"""The Python library: input types, argument validation, exports and thread safety."""

import inspect
import io
import re
import threading
from annotationlib import Format, get_annotations
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    PROBE_DIRECTORY,
    box_contains_point,
    get_non_mated_path,
    get_sample_path,
    resize_face,
    run_cli,
)

import facecli
from facecli import FacecliError, Recognizer, errors


def list_public_methods():
    members = inspect.getmembers(Recognizer, inspect.isfunction)
    return [method for name, method in members if not name.startswith("_")]


def test_every_image_input_type_gives_the_same_row(gallery):
    recognizer, image = Recognizer(), Image.open(get_sample_path("a")).convert("RGB")
    pixels, content = np.asarray(image), get_sample_path("a").read_bytes()
    [expected] = recognizer.identify(get_sample_path("a"))
    with get_sample_path("a").open("rb") as file:
        images = [
            content,
            bytearray(content),
            io.BytesIO(content),
            file,
            image,
            image.convert("LA"),
        ]
        images += [pixels, pixels[..., 0], pixels[..., :1], np.asarray(image.convert("RGBA"))]
        images += [pixels / 255, pixels.astype(np.float32), pixels.astype(np.uint16) * 257]
        images += [np.asfortranarray(pixels), pixels.repeat(2, axis=1)[:, ::2]]
        rows = list(recognizer.identify(images))
    assert [(row.name, row.score, row.box) for row in rows] == [
        ("person-a", expected.score, expected.box)
    ] * 15
    assert [row.path for row in rows[2:4]] == ["<picture 3>", str(get_sample_path("a"))]
    assert recognizer.verify("person-a", pixels)
    assert recognizer.compare(content, image)
    assert next(recognizer.identify(b"no photo")).status == "error"


def test_bgr_arrays_are_converted():
    recognizer = Recognizer(None)
    rgb = (np.asarray(resize_face(get_sample_path("a"))) * (1, 0.8, 0.6)).astype(np.uint8)
    recognizer.enroll(rgb[..., ::-1], name="Ada", channels="bgr")
    assert (
        recognizer.verify("Ada", rgb).score
        > 0.999
        > recognizer.verify("Ada", rgb, channels="bgr").score
    )
    assert recognizer.remove("Ada", photo=rgb) == 1


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda recognizer: recognizer.detect(np.zeros((3, 50, 50))), r"shape=\(3, 50, 50\)"),
        (lambda recognizer: recognizer.verify("person-a", np.zeros(9)), r"shape=\(9,\)"),
        (lambda recognizer: list(recognizer.identify(None)), "got NoneType"),
        (lambda recognizer: recognizer.detect(io.StringIO("text")), "text"),
        (
            lambda recognizer: recognizer.identify(get_sample_path("a"), top=0),
            "`top` must be an integer of at least 1, got 0",
        ),
        (
            lambda recognizer: recognizer.identify(get_sample_path("a"), threshold=float("nan")),
            "threshold",
        ),
        (
            lambda recognizer: recognizer.identify(get_sample_path("a"), channels="BGR"),
            "'rgb' or 'bgr'",
        ),
        (
            lambda recognizer: recognizer.enroll(PEOPLE_DIRECTORY, detector="Haar"),
            "'yunet' or 'haar'",
        ),
        (
            lambda recognizer: recognizer.enroll(get_sample_path("a").read_bytes()),
            "no path to take a name from",
        ),
        (
            lambda recognizer: recognizer.compare(
                get_sample_path("a"), get_sample_path("b"), pick="centre"
            ),
            "'center'",
        ),
        (lambda recognizer: recognizer.train(metric="Fisher"), "metric"),
        (lambda recognizer: recognizer.rename("person-a", None), "must be a string, got None"),
        (lambda recognizer: recognizer.inspect_eigenfaces(components=0), "`components` must"),
        (lambda _: Recognizer(jobs=0), "jobs"),
    ],
)
def test_invalid_argument_raises_facecli_error(gallery, call, message_pattern):
    with pytest.raises(FacecliError, match=message_pattern):
        call(Recognizer())


def test_errors_and_return_types_are_exported():
    names = {name for name, _ in inspect.getmembers(errors, inspect.isclass)}
    for method in list_public_methods():
        return_type = get_annotations(method, format=Format.STRING)["return"]
        names.update(re.findall(r"\b[A-Z]\w+", return_type))
    assert names - {"Iterator", "None"} <= set(facecli.__all__)
    assert all(inspect.isclass(getattr(facecli, name)) for name in facecli.__all__)


def test_docstrings_describe_every_parameter():
    for method in [Recognizer.__init__, *list_public_methods()]:
        parameters = list(get_annotations(method, format=Format.STRING))[:-1]
        assert re.findall(r"^    ([a-z_]+): ", inspect.getdoc(method), re.M) == parameters, method


def test_in_memory_gallery_supports_all_changes_and_writes_no_file():
    recognizer = Recognizer(None)
    recognizer.enroll(PEOPLE_DIRECTORY)
    with pytest.raises(FacecliError, match="The encoder of this gallery is sface"):
        recognizer.enroll(PEOPLE_DIRECTORY, encoder="eigenfaces")
    assert recognizer.people() == [(name, 5) for name in PERSON_NAMES]
    assert recognizer.verify("person-a", get_sample_path("a"))
    assert not recognizer.rename("person-a", "Ada")
    assert recognizer.remove("person-b") == 5
    assert [
        row.name for row in recognizer.identify([get_sample_path("a"), get_sample_path("b")])
    ] == [
        "Ada",
        None,
    ]
    before, after = recognizer.train(false_match_rate=1e-6)
    assert after.verify_threshold > before.verify_threshold
    assert recognizer.evaluate(PEOPLE_DIRECTORY).identification.named_right == 1
    assert list(Path().iterdir()) == []


def test_detect_returns_boxes_landmarks_and_embeddings():
    recognizer = Recognizer()
    faces = recognizer.detect(PROBE_DIRECTORY / "group.png")
    mated, non_mated = faces[:2]
    [reference] = recognizer.detect(get_sample_path("d", 1))
    assert [face.box for face in faces] == sorted(face.box for face in faces)
    assert all(box_contains_point(mated.box, x, y) for x, y in mated.landmarks)
    assert mated.confidence > 0.8
    assert mated.encoding @ reference.encoding > 0.6
    assert non_mated.encoding @ reference.encoding < 0.4
    assert recognizer.detect(np.zeros((50, 50))) == []


def test_generator_is_read_on_the_calling_thread_and_may_reuse_its_array(gallery):
    threads, names, frame = set(), [], np.zeros((112, 92), np.uint8)

    def generate_frames():
        for number, letter in enumerate("abcdefghij" * 3):
            threads.add(threading.current_thread())
            assert number > 3 or len(names) == number  # a row does not wait for the next frame
            frame[:] = Image.open(get_sample_path(letter))
            yield frame

    for row in Recognizer().identify(generate_frames()):
        names.append(row.name)
    assert (names, threads) == (PERSON_NAMES * 3, {threading.current_thread()})


def test_threads_share_a_recognizer_while_the_gallery_changes(gallery):
    recognizer = Recognizer()

    def identify_and_enroll(number):
        if number % 10 == 5:
            recognizer.enroll(get_non_mated_path(1 + number // 10), name=f"new-{number}")
        return next(recognizer.identify(get_sample_path("abcdefghij"[number % 10]))).name

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(identify_and_enroll, range(30))) == PERSON_NAMES * 3
    assert len(recognizer.people()) == 13


def test_gallery_is_reloaded_only_after_a_change(gallery):
    recognizer = Recognizer()
    snapshot, original_bytes = recognizer._gallery_provider.get_snapshot(), gallery.read_bytes()
    assert recognizer.verify("person-a", get_sample_path("a"))
    assert recognizer._gallery_provider.get_snapshot() is snapshot
    run_cli("remove", "person-a")
    assert not next(recognizer.identify(get_sample_path("a")))
    Path("restored").write_bytes(original_bytes)
    Path("restored").replace(gallery)
    assert next(recognizer.identify(get_sample_path("a")))
