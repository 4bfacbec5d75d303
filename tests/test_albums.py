"""Albums of links: what a run adds, moves and removes, and what it leaves to the user."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from support import (
    PROJECT_ROOT,
    copy_files,
    create_image_variants,
    get_non_mated_path,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
    start_cli,
)

from facecli import Observer, Recognizer
from facecli.export.albums.entries import get_album_name
from facecli.export.albums.manifest import MANIFEST_NAME


class NoteCollector(Observer):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def observer():
    return NoteCollector()


@pytest.fixture
def recognizer(gallery, observer):
    with Recognizer(observer=observer) as instance:
        yield instance


def read_albums(directory="albums"):
    """Return the sorted link targets of each album."""
    return {
        album.name: sorted(os.path.relpath(p.resolve()) for p in album.iterdir() if p.is_symlink())
        for album in Path(directory).iterdir()
        if album.is_dir()
    }


def update_albums(recognizer, paths="in", **options):
    rows = list(recognizer.identify(paths, link="albums", index="index", **options))
    assert all(row.status != "error" for row in rows), rows
    return read_albums()


def get_modification_times():
    return {path: path.lstat().st_mtime_ns for path in Path("albums").glob("[!.]*/*")}


def test_link_gives_distinct_files_one_link_each_and_rerun_changes_nothing(recognizer):
    copy_files(
        {
            "in/1/a.png": get_sample_path("a"),
            "in/2/a.png": get_sample_path("a", 1),
            "in/3/A.png": get_sample_path("a", 2),
        }
    )
    copy_files(
        {"in/4/duplicate.png": get_sample_path("a"), "in/stranger.png": get_non_mated_path()}
    )
    assert update_albums(recognizer) == {"person-a": ["in/1/a.png", "in/2/a.png", "in/3/A.png"]}
    assert len({path.name.lower() for path in Path("albums/person-a").iterdir()}) == 3
    before = get_modification_times(), Path("albums", MANIFEST_NAME).read_bytes()
    update_albums(recognizer, sorted(Path("in").absolute().rglob("*.png"), reverse=True))
    assert (get_modification_times(), Path("albums", MANIFEST_NAME).read_bytes()) == before
    Path("in/1/a.png").unlink()
    assert "in/4/duplicate.png" in update_albums(recognizer)["person-a"]


def test_link_removes_only_its_own_outdated_links_and_reports_count(recognizer, observer):
    copy_files({f"in/{number}.png": get_sample_path("a", number) for number in range(1, 5)})
    update_albums(recognizer)
    Path("albums/person-a/mine.png").symlink_to("../../in/1.png")
    copy_files({"in/1.png": get_sample_path("b")})
    Path("in/2.png").unlink()
    Path("in/3.png").write_bytes(b"unreadable")
    rows = list(recognizer.identify("in", link="albums"))
    assert [row.status for row in rows] == ["match", "error", "match"]
    assert read_albums() == {
        "person-a": ["in/1.png", "in/3.png", "in/4.png"],
        "person-b": ["in/1.png"],
    }
    assert not Path("albums/person-a/1.png").exists()
    assert observer.notes == ["Removed 2 links that this gallery wrote earlier."]


def test_deleted_link_stays_deleted_after_threshold_rename_edit_move_and_rebuild(recognizer):
    copy_files({"in/deleted.png": get_sample_path("a"), "in/kept.png": get_sample_path("a", 1)})
    update_albums(recognizer)
    Path("albums/person-a/deleted.png").unlink()
    assert update_albums(recognizer, threshold=1) == {}
    assert update_albums(recognizer) == {"person-a": ["in/kept.png"]}
    recognizer.rename("person-a", "Ada")
    assert update_albums(recognizer) == {"Ada": ["in/kept.png"]}
    resize_face(get_sample_path("a")).save("in/deleted.png")
    assert update_albums(recognizer) == {"Ada": ["in/kept.png"]}
    Path("in/deleted.png").rename("in/moved.png")
    assert update_albums(recognizer) == {"Ada": ["in/kept.png"]}
    with Recognizer("rebuilt.gallery") as rebuilt:
        rebuilt.enroll(get_sample_path("a", 1).parent, name="Ada")
        assert update_albums(rebuilt) == {"Ada": ["in/kept.png"]}


def test_renamed_album_and_copied_links_are_never_removed(recognizer):
    copy_files(
        {
            "in/a.png": get_sample_path("a"),
            "in/b.png": get_sample_path("b"),
            "in/c.png": get_sample_path("c"),
        }
    )
    update_albums(recognizer)
    Path("albums/person-a").rename("albums/Grandma")
    shutil.copytree("albums/person-b", "albums/Favorites", symlinks=True)
    shutil.copytree("albums/person-b", "albums/person-d", symlinks=True)
    expected = {"Grandma": ["in/a.png"], "Favorites": ["in/b.png"], "person-d": ["in/b.png"]}
    assert update_albums(recognizer, threshold=1) == expected
    assert update_albums(recognizer) == expected | {
        "person-b": ["in/b.png"],
        "person-c": ["in/c.png"],
    }


def test_other_in_memory_and_vanished_galleries_remove_nothing(recognizer, gallery):
    copy_files(
        {
            "in/a.png": get_sample_path("a"),
            "in/b.png": get_sample_path("b"),
            "in/c.png": get_sample_path("c"),
        }
    )
    expected = update_albums(recognizer)
    Path("in/c.png").unlink()
    for path in ("other.gallery", None):
        with Recognizer(path) as other:
            other.enroll(get_sample_path("j", 1).parent, name="person-a")
            assert update_albums(other) == expected
    rows = recognizer.identify("in", link="albums")
    gallery.unlink()
    assert [row.status for row in rows] == ["unknown", "unknown"]
    assert read_albums() == expected


def test_only_limits_additions_removals_and_renames(recognizer):
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abcd"})
    assert list(update_albums(recognizer, only="person-a")) == ["person-a"]
    update_albums(recognizer, only=["person-b", "Person-C"])
    recognizer.rename("person-b", "Bea")
    Path("in/c.png").unlink()
    assert set(update_albums(recognizer, only="person-a", threshold=1)) == {"person-b", "person-c"}
    assert set(update_albums(recognizer, "in/d.png")) == {"Bea", "person-d"}


def test_remove_erases_name_from_albums_and_manifest(recognizer):
    copy_files({"in/a.png": get_sample_path("a"), "in/b.png": get_sample_path("b")})
    update_albums(recognizer)
    recognizer.remove("person-a")
    assert update_albums(recognizer) == {"person-b": ["in/b.png"]}
    assert "person-a" not in Path("albums", MANIFEST_NAME).read_text()


def test_links_follow_renamed_directory_and_survive_unmounted_volume(recognizer):
    copy_files(
        {
            "in/old/a.png": get_sample_path("a"),
            "in/volume/2019/b.png": get_sample_path("b"),
            "in/c/c.png": get_sample_path("c"),
        }
    )
    update_albums(recognizer)
    Path("in/old").rename("in/new")
    Path("in/volume").rename("unmounted")
    Path("in/volume").mkdir()
    Path("in/c/c.png").unlink()
    expected = {"person-a": ["in/new/a.png"], "person-b": ["in/volume/2019/b.png"]}
    assert update_albums(recognizer) == expected
    assert update_albums(recognizer, "in/volume") == expected
    Path("in/new/a.png").unlink()
    assert list(update_albums(recognizer, "in/new")) == ["person-b"]


def test_link_never_replaces_users_file(recognizer):
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abc"})
    copy_files(
        {"albums/person-a/a.png": get_non_mated_path(), "albums/person-b": get_non_mated_path()}
    )
    Path("albums/person-c").symlink_to("../in")
    errors = [row for row in recognizer.identify("in", link="albums") if row.status == "error"]
    assert [row.path for row in errors] == ["in/b.png", "in/c.png"]
    assert all("is a file or a link" in row.reason for row in errors)
    [link] = Path("albums/person-a").glob("a-*.png")
    assert link.resolve() == Path("in/a.png").resolve()
    link.unlink()
    copy_files({link: get_non_mated_path()})
    update_albums(recognizer, threshold=1)
    for path in (link, "albums/person-a/a.png", "albums/person-b"):
        assert Path(path).read_bytes() == get_non_mated_path().read_bytes()


def test_any_name_gets_its_own_portable_album(recognizer):
    names = ["..", ".", "../x", "a/b", "a\\b", "a:b", "a_b", "CON", "nul.txt", "Jr.", ".x", "a\nb"]
    names += ["王" * 200, "王" * 201, "Zoë Müller"]
    copy_files({"in/a.png": get_sample_path("a")})
    for old_name, name in zip(["person-a", *names], names):
        recognizer.rename(old_name, name)
        assert update_albums(recognizer) == {get_album_name(name): ["in/a.png"]}
    albums = set(map(get_album_name, names))
    assert len(albums) == len(names)
    assert not any(re.search(r'[<>:"\\|?*\n]|^\.|\.$|^(CON|nul)', album) for album in albums)
    assert "Zoë Müller" in albums


def test_links_survive_moving_the_volume_and_are_not_read_as_images(gallery):
    copy_files(
        {
            "disk/a.png": get_sample_path("a"),
            "disk/c.png": get_sample_path("c"),
            "b.png": get_sample_path("b"),
        }
    )
    run_cli("identify", "disk", "--link", "disk/albums")
    Path("disk/albums/person-c/c.png").unlink()
    Path("disk").rename("moved")
    Path("moved/albums/person-a/mine.png").symlink_to("../../../b.png")
    paths = run_cli("identify", "moved", "--link", "moved/albums", "--only", "person-c").get_column(
        "path"
    )
    assert paths == ["moved/c.png"]
    assert read_albums("moved/albums") == {"person-a": ["b.png", "moved/a.png"], "person-c": []}
    expected = ["moved/a.png", "moved/albums/person-a/mine.png", "moved/c.png"]
    assert run_cli("identify", "moved").get_column("path") == expected


def test_overlapping_runs_link_each_file_once(gallery):
    paths = create_image_variants("in", 20)
    processes = [start_cli("identify", "in", "--link", "albums") for _ in range(2)]
    assert [process.communicate()[1] for process in processes] == [b"", b""]
    assert [process.returncode for process in processes] == [0, 0]
    assert read_albums() == {"person-a": list(map(str, paths))}
    assert (
        "Removed 20 links" in run_cli("identify", "in", "--link", "albums", "--threshold", 1).stderr
    )


def test_interleaved_run_sees_compacted_manifest(recognizer):
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abc"})
    first_run = recognizer.identify("in", link="albums")
    next(first_run)
    update_albums(recognizer)
    Path("albums/person-b/b.png").unlink()
    update_albums(recognizer, threshold=1)
    list(first_run)
    assert read_albums() == {"person-b": [], "person-c": ["in/c.png"]}


def test_manifest_tolerates_incomplete_line_and_refuses_damage(recognizer, observer):
    copy_files({"in/a.png": get_sample_path("a")})
    update_albums(recognizer)
    manifest = Path("albums", MANIFEST_NAME)
    content = manifest.read_bytes()
    manifest.write_bytes(content + b'["add","pers')
    shutil.rmtree("albums/person-a")
    assert update_albums(recognizer) == {}
    assert manifest.read_bytes() == content
    assert MANIFEST_NAME in observer.notes[-1]
    manifest.write_bytes(content.replace(b"add", b'"'))
    assert "is damaged" in run_expecting_error("identify", "in", "--link", "albums")
    manifest.unlink()
    assert update_albums(recognizer) == {"person-a": ["in/a.png"]}


def test_version_2_0_albums_are_adopted_only_by_gallery_that_knows_the_name(recognizer):
    with tarfile.open(PROJECT_ROOT / "tests" / "fixtures" / "albums-2.0.0.tar.gz") as archive:
        archive.extractall(filter="fully_trusted")  # "data" would normalize the marker away
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abcd"})
    Path("albums/person-d").rename("albums/Favorites")
    expected = read_albums()
    assert len(expected) == 4
    with Recognizer("other.gallery") as other:
        other.enroll(get_sample_path("j", 1).parent, name="Jo")
        assert update_albums(other) == expected
    recognizer.rename("person-c", "C/D")
    recognizer.rename("person-b", "Bea")
    Path("albums/person-a/a.png").unlink()
    assert update_albums(recognizer) == {
        "person-a": [],
        "Bea": ["in/b.png"],
        get_album_name("C/D"): ["in/c.png"],
        "person-d": ["in/d.png"],
        "Favorites": ["in/d.png"],
    }
    assert update_albums(recognizer, threshold=1) == {"person-a": [], "Favorites": ["in/d.png"]}
