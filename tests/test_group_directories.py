"""The directories and the page that `group --out` writes, and the user's edits to them."""

import hashlib
import os
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest
from group_support import find_crop, list_crops
from support import copy_files, get_photo_counts, get_sample_path, resize_face, run_cli

from facecli import Box, FacecliError
from facecli.clustering.group_directories import Grouping, write_groups
from facecli.clustering.group_matching import GroupFace
from facecli.clustering.group_state import find_deleted_faces
from facecli.detection.face_identity import FaceIdentity
from facecli.media.provenance import is_unnamed_group

WHO = Path("who")


def create_face(label, path=None):
    """The label `a3` means person-a's third image, which is copied to `path`."""
    path = path or f"images/{label}.png"
    copy_files({path: get_sample_path(label[0], label[1])})
    identity = FaceIdentity(hashlib.sha256(label.encode()).digest(), Box(10, 20, 70, 80))
    embedding = np.random.default_rng(int(label, 16)).normal(size=128).astype(np.float16)
    return GroupFace(identity, path, embedding)


def create_faces(labels):
    return list(map(create_face, labels.split()))


def render_crops(faces):
    return ((face, resize_face(face.path)) for face in faces)


def write_labels(*groups, **fields):
    """Write groups given as space-separated labels, and return the result."""
    return write_groups(WHO, Grouping(list(map(create_faces, groups)), **fields), render_crops)


def list_deleted_faces():
    return {
        directory: " ".join(sorted(Path(face.path).stem for face in faces))
        for directory, faces in find_deleted_faces(WHO).items()
    }


def move_crop(label, directory):
    crop = find_crop(label)
    (WHO / directory).mkdir(exist_ok=True)
    crop.rename(WHO / directory / crop.name)


class Page(HTMLParser):
    """Each section's own faces and those in its aside, and every tag and URL."""

    def __init__(self):
        super().__init__()
        self.faces, self.aside_faces, self.tags, self.urls = {}, {}, set(), []
        self.feed((WHO / "index.html").read_text())

    def handle_starttag(self, tag, attributes):
        attributes = {key: os.fsdecode(unquote_to_bytes(value)) for key, value in attributes}
        self.tags.add(tag)
        self.urls += [attributes[key] for key in ("href", "src") if key in attributes]
        if tag == "section":
            self._name = attributes["id"]
        if tag in ("section", "aside"):
            sections = self.faces if tag == "section" else self.aside_faces
            self._labels = sections.setdefault(self._name, [])
        if tag == "img":
            self._labels.append(attributes["alt"][:2])


def test_write_groups_creates_private_directories_and_a_page_by_size_and_quality():
    result = write_labels(
        "a3 a1 a2", "b2 b1", "a4 a5", similar_pairs=[(0, 2)], ungrouped_faces=create_faces("c1")
    )
    assert list_crops() == {"group-001": "a1 a2 a3", "group-002": "b1 b2", "group-003": "a4 a5"}
    assert (result.directories, result.added_count) == (sorted(list_crops()), 7)
    assert not any(path.stat().st_mode & 0o077 for path in [WHO, *WHO.rglob("*")])
    page = Page()
    assert list(page.faces.values()) == [["a3", "a1", "a2"], ["b2", "b1"], ["a4", "a5"], ["c1"]]
    assert page.aside_faces == {"group-001": ["a4", "a5"], "group-003": ["a3", "a1", "a2"]}
    assert all((WHO / url).is_file() for url in page.urls if url[0] != "#")
    assert {"../images/a3.png", "../images/c1.png"} <= set(page.urls)


def test_page_omits_ungrouped_faces_that_were_deleted_or_grouped_since():
    write_labels("a1 a2 a3", ungrouped_faces=create_faces("b1 c1"))
    find_crop("a3").unlink()
    write_labels("a1 a2", "b1 b2", ungrouped_faces=create_faces("a3 c1"))
    assert Page().faces[".ungrouped"] == ["c1"]
    assert len(list(WHO.rglob("*.webp"))) == 1


def test_rerun_adds_nothing_and_keeps_renames_moves_and_deletions():
    groups = "a1 a2 a3 b5", "b1 b2 b3", "c1 c2", "d1 d2", "a4 a5"
    write_labels(*groups)
    (WHO / "group-001").rename(WHO / "Ada")
    (WHO / "group-005").rename(WHO / "Ada/group-005")
    move_crop("b5", "group-002")
    find_crop("b2").unlink()
    shutil.rmtree(WHO / "group-003")
    expected = list_crops()
    for _ in range(2):
        assert (write_labels(*groups).added_count, list_crops()) == (0, expected)
    assert {name: " ".join(sorted(faces)) for name, faces in Page().faces.items()} == expected
    assert "c1.png" not in (WHO / ".facecli-groups.json").read_text()


def test_new_faces_join_only_unnamed_directories():
    write_labels("a1 a2", "b1 b2", "c1 c2")
    (WHO / "group-001").rename(WHO / "Ada")
    shutil.rmtree(WHO / "group-003")
    assert write_labels("b1 b2 b3", "a1 a2 a3", "c1 c2 c3", "d1 d2").added_count == 4
    write_labels("a1 a2 a3 a4", "c1 c2 c3 c4 c5")
    assert list_crops() == {
        "Ada": "a1 a2",
        "group-002": "b1 b2 b3",
        "group-004": "a3 a4",
        "group-005": "d1 d2",
        "group-006": "c3 c4 c5",
    }
    assert Page().aside_faces == {"group-004": ["a1", "a2"], "Ada": ["a3", "a4"]}


def test_named_faces_leave_only_unnamed_directories():
    write_labels("a1 a2", "a3 a4", "b1 b2")
    (WHO / "group-001").rename(WHO / "Ada")
    write_labels(named_faces=create_faces("a1 a2 a3 a4"))
    assert list_crops() == {"Ada": "a1 a2", "group-003": "b1 b2"}
    assert "../images/a1.png" in Page().urls


def test_track_is_matched_after_its_keyframe_changes():
    def write_track(time, left):
        face = create_face("a1")
        identity = replace(face.identity, box=Box(left, 0, 70, 80), time=time)
        face = replace(
            face, identity=identity, embedding=face.embedding + time / 50, interval=(1, 9)
        )
        return write_groups(WHO, Grouping([[face]]), render_crops).added_count

    assert [write_track(2.0, 0), write_track(7.0, 300)] == [1, 0]


def test_another_person_at_the_same_path_and_box_is_a_new_face():
    for label in ("a1", "b1"):
        write_groups(WHO, Grouping([[create_face(label, "x.png")]]), render_crops)
    assert list_crops() == {"group-001": "x", "group-002": "x"}


@pytest.mark.parametrize("has_reruns", [False, True])
def test_find_deleted_faces_follows_renames_moves_and_merges(has_reruns):
    groups = "a1 a2 a3 a4 b5", "b1 b2 b3", "c1 c2 c3", "d1 d2 d3", "e1 e2 e3"

    def rewrite_groups():
        if has_reruns:
            assert write_labels(*groups).added_count == 0

    write_labels(*groups)
    find_crop("a4").unlink()  # before naming
    rewrite_groups()
    (WHO / "group-001").rename(WHO / "Ada")
    (WHO / "group-002").rename(WHO / "Bob")
    rewrite_groups()
    deleted_crop = find_crop("b3").rename(find_crop("b3").name)  # after naming
    move_crop("b5", "Bob")
    move_crop("c1", "Bob")
    shutil.rmtree(WHO / "group-003")  # a deleted group rejects nothing
    find_crop("d3").unlink()
    move_crop("d1", "Ada")
    move_crop("d2", "Ada")
    move_crop("e1", "Eve")  # the others stay where they were
    move_crop("e2", "Eve")
    rewrite_groups()
    assert list_deleted_faces() == {"Ada": "a4 b5 d3", "Bob": "b3"}
    [deleted] = find_deleted_faces(WHO)["Bob"]
    assert deleted.identity == create_face("b3").identity
    assert deleted.crop_digest == hashlib.sha256(deleted_crop.read_bytes()).digest()
    deleted_crop.rename(WHO / "Bob" / deleted_crop.name)
    shutil.rmtree(WHO / "Ada")
    assert list_deleted_faces() == {}


def test_interrupted_run_is_finished_by_the_next():
    def render_two_crops(faces):
        for index, crop in enumerate(render_crops(faces)):
            if index == 2:
                raise KeyboardInterrupt
            yield crop

    with pytest.raises(KeyboardInterrupt):
        write_groups(WHO, Grouping([create_faces("a1 a2 a3")]), render_two_crops)
    assert write_labels("a1 a2 a3").added_count == 1
    assert list_crops() == {"group-001": "a1 a2 a3"}


def test_users_page_and_directories_are_not_modified():
    copy_files(
        {"who/index.html": get_sample_path("a"), "who/group-001/mine.png": get_sample_path("b")}
    )
    with pytest.raises(FacecliError, match=r"index\.html is not marked"):
        write_labels("a1 a2")
    (WHO / "index.html").unlink()
    write_labels("a1 a2")
    assert list_crops() == {"group-001": "", "group-002": "a1 a2"}
    (WHO / ".facecli-groups.json").write_text("{")
    with pytest.raises(FacecliError, match="delete it"):
        write_labels("a1 a2")
    (WHO / ".facecli-groups.json").unlink()
    assert write_labels("a1 a2").added_count == 0


def test_page_escapes_names_and_paths():
    path = os.fsdecode(b'javascript:<i>"#?%20\xe9\n.png')
    face = create_face("a1", path)
    face = replace(face, identity=replace(face.identity, time=1.5))
    write_groups(WHO, Grouping([[face]], probable_names={0: "<u>"}), render_crops)
    assert "Probably <b>&lt;u&gt;</b>" in (WHO / "index.html").read_text()
    (WHO / "group-001").rename(WHO / '<script>"&')
    write_labels()
    page = Page()
    assert not page.tags & {"script", "i"}
    assert page.urls[0] == f"../{path}#t=1.50"
    assert (WHO / page.urls[1]).is_file()


def test_crops_are_read_only_by_enroll_or_as_an_explicit_input():
    write_labels("a1 a2 a3", ungrouped_faces=create_faces("b1"))
    shutil.rmtree("images")
    copy_files({"1.png": get_sample_path("a")})
    (WHO / "group-001").rename(WHO / "Ada")
    run_cli("enroll", WHO)
    assert get_photo_counts() == {"Ada": 3}
    assert run_cli("identify", ".").get_column("name") == ["Ada"]
    assert len(run_cli("identify", WHO, WHO / "Ada").rows) == 6


def test_crops_among_the_sources_are_not_read_as_sources(gallery):
    grouping = Grouping([[create_face("a1")]], ungrouped_faces=create_faces("b1"))
    write_groups(Path("images"), grouping, render_crops)
    assert run_cli("identify", "images").get_column("path") == ["images/a1.png", "images/b1.png"]


def test_is_unnamed_group_accepts_only_default_names():
    assert all(map(is_unnamed_group, ["group-001", "group-1234 (2)", "New folder"]))
    assert not any(map(is_unnamed_group, ["Grandma", "group-001 Ada", "Group", "001"]))
