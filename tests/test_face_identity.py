import pytest

from facecli.detection.face_identity import FaceIdentity
from facecli.types import Box

FACE = FaceIdentity(b"first", Box(100, 100, 40, 50))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (FaceIdentity(b"first", Box(104, 95, 44, 56)), True),
        (FaceIdentity(b"first", Box(122, 100, 40, 50)), False),  # an adjacent face
        (FaceIdentity(b"first", Box(60, 50, 120, 150)), False),  # a larger face around it
        (FaceIdentity(b"second", FACE.box), False),
    ],
)
def test_is_same_face_tolerates_box_shifts_within_one_file(other, expected):
    assert FACE.is_same_face(other) == other.is_same_face(FACE) == expected


def test_is_same_face_distinguishes_times_in_a_video():
    first, near, far = (FaceIdentity(b"video", FACE.box, time) for time in (3.0, 3.2, 9.0))
    assert first.is_same_face(near)
    assert not first.is_same_face(far)


def test_find_match_returns_the_highest_iou():
    near, far = (FaceIdentity(b"first", Box(left, 100, 40, 50)) for left in (102, 112))
    assert FACE.find_match([far, near]) == near
    assert FACE.find_match([FaceIdentity(b"second", FACE.box)]) is None
