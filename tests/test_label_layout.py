"""The labels of annotated copies: their text, and a layout without overlaps."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageDraw
from support import PROBE_DIRECTORY

from facecli import Recognizer
from facecli.export.annotate import compute_label_bounds

IMAGE_SIZE = 640, 480


def has_overlap(first, second):
    return (np.minimum(first[2:], second[2:]) > np.maximum(first[:2], second[:2])).all()


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(0, 600), st.integers(0, 60), st.integers(15, 120)),
        min_size=1,
        max_size=25,
    )
)
def test_labels_stay_inside_the_image_and_never_overlap(faces):
    boxes = np.array([(left, top, left + 40, top + 40) for left, top, _ in faces], float)
    labels = compute_label_bounds(boxes, [(width, 18) for *_, width in faces], IMAGE_SIZE)
    assert all((label[:2] >= 0).all() and (label[2:] <= IMAGE_SIZE).all() for label in labels)
    assert not any(has_overlap(first, second) for first, second in combinations(labels, 2))


def test_label_is_below_its_box_unless_it_would_cover_a_face():
    boxes = np.array([(100, 100, 140, 140), (100, 142, 140, 182)], float)
    upper, lower = compute_label_bounds(boxes, [(30, 18)] * 2, IMAGE_SIZE)
    assert (upper.tolist(), lower.tolist()) == ([100, 82, 130, 100], [100, 182, 130, 200])


def test_label_is_omitted_if_the_image_has_no_room():
    boxes = np.array([(0, 0, 10, 10)] * 2, float)
    assert compute_label_bounds(boxes, [(30, 18)] * 2, (32, 20))[1] is None


def test_labels_have_face_numbers_only_if_the_image_has_several_faces(gallery, monkeypatch):
    drawn_texts, draw_text = [], ImageDraw.ImageDraw.text

    def record_text(draw, position, text, *arguments, **options):
        drawn_texts.append(text)
        draw_text(draw, position, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)

    def list_labels(file_name, **options):
        drawn_texts.clear()
        list(Recognizer().identify(PROBE_DIRECTORY / file_name, annotate="out", **options))
        return sorted(drawn_texts)

    assert list_labels("group.png") == ["1 person-d", "2", "3 person-i", "4 person-h"]
    assert list_labels("group.png", only="person-i") == ["3 person-i"]
    assert list_labels("stranger-1.png") == ["unknown"]
