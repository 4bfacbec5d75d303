"""Albums of copies: what a run writes, refreshes and removes, and what it leaves to the user."""

import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from support import (
    copy_files,
    get_non_mated_path,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)

from facecli import Recognizer


@pytest.fixture
def recognizer(gallery):
    copy_files({f"in/{label}.png": get_sample_path(label) for label in "abc"})
    with Recognizer() as instance:
        yield instance


def update_copies(recognizer, paths="in", **options):
    """Run `identify` with `copy`, and return the content of each copy by its relative path."""
    rows = list(recognizer.identify(paths, copy="out", index="index", **options))
    assert all(row.status != "error" for row in rows), rows
    return {str(path.relative_to("out")): path.read_bytes() for path in Path("out").glob("*/*")}


def read_sample(label, number=None):
    return get_sample_path(label, number).read_bytes()


def test_copy_writes_each_distinct_file_once_and_is_not_read_as_input(gallery):
    sources = {"in/1/x.png": ("a", 1), "in/2/x.png": ("a", 2), "in/3/same.png": ("a", 1)}
    copy_files({path: get_sample_path(*sample) for path, sample in sources.items()})
    statuses = []
    for _ in range(2):
        assert run_cli("identify", "in", "--copy", "in/out").get_column("path") == list(sources)
        paths = sorted(Path("in/out/person-a").iterdir())
        statuses.append([(path.lstat().st_ino, path.lstat().st_ctime_ns) for path in paths])
    assert statuses[0] == statuses[1]
    assert [path.read_bytes() for path in paths] == [read_sample("a", 2), read_sample("a", 1)]
    assert not any(path.is_symlink() for path in paths)
    assert paths[1].stat().st_mtime_ns == Path("in/1/x.png").stat().st_mtime_ns


def test_edited_or_deleted_copy_is_never_overwritten_restored_or_removed(recognizer):
    update_copies(recognizer)
    Path("out/person-a/a.png").write_bytes(b"edited")
    Path("out/person-b/b.png").unlink()
    expected = {"person-a/a.png": b"edited"}
    assert update_copies(recognizer, threshold=1) == expected
    copy_files({f"in/{label}.png": get_sample_path(label, 1) for label in "ab"})
    recognizer.rename("person-a", "Ada")
    assert update_copies(recognizer) == expected | {"person-c/c.png": read_sample("c")}


def test_intact_copy_follows_an_edit_a_move_and_a_rename(recognizer):
    update_copies(recognizer)
    copy_files({"in/a.png": get_sample_path("a", 1), "in/c.png": get_non_mated_path()})
    Path("in/b.png").rename("in/moved.png")
    assert update_copies(recognizer, only="person-b")["person-a/a.png"] == read_sample("a")
    recognizer.rename("person-a", "Ada")
    expected = {"Ada/a.png": read_sample("a", 1), "person-b/b.png": read_sample("b")}
    assert update_copies(recognizer) == expected
    assert update_copies(recognizer, threshold=1) == {}


def test_copy_outlives_a_deleted_or_damaged_original(recognizer):
    expected = update_copies(recognizer)
    Path("in/a.png").unlink()
    Path("in/b.png").write_bytes(read_sample("b")[:200])
    recognizer.rename("person-a", "Ada")
    rows = recognizer.identify("in", copy="out")
    assert [row.status for row in rows] == ["error", "match"]
    Path("in/b.png").unlink()
    expected["Ada/a.png"] = expected.pop("person-a/a.png")
    assert update_copies(recognizer) == expected
    shutil.rmtree("in")
    assert update_copies(recognizer, "out", threshold=1) == expected


def test_copy_outlives_another_capture_at_its_originals_path(recognizer):
    contents = set()
    for day, label in enumerate("aab", 1):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:05:0{day} 10:00:00"
        resize_face(get_sample_path(label, day)).save("IMG_0001.jpg", exif=exif)
        contents.add(Path("IMG_0001.jpg").read_bytes())
        assert set(update_copies(recognizer, "IMG_0001.jpg").values()) == contents


def test_copy_neither_replaces_nor_hides_the_users_files(recognizer):
    user_files = {"out/person-a/a.png": get_non_mated_path(), "out/person-b/b.png": "in/b.png"}
    copy_files(user_files)
    assert len(update_copies(recognizer)) == 4
    expected = {
        "person-a/a.png": get_non_mated_path().read_bytes(),
        "person-b/b.png": read_sample("b"),
    }
    assert update_copies(recognizer, threshold=1) == expected
    assert {row.path for row in recognizer.identify(".")} > {f"./{path}" for path in user_files}


def test_full_disk_leaves_no_partial_copy_and_a_rerun_writes_it(recognizer):
    list(recognizer.identify("in"))  # fills the model cache before the size limit
    error = run_expecting_error("identify", "in", "--copy", "out", max_file_bytes=3000)
    assert "Cannot write" in error
    assert list(Path("out").glob("*/*")) == []
    assert len(update_copies(recognizer)) == 3
