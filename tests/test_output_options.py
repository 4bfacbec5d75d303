"""Options and guards that apply to every output, and the index's handling of missing files."""

import os
import shutil
from pathlib import Path

import click
import cv2
import numpy as np
import pytest
from support import (
    PROBE_DIRECTORY,
    PROJECT_ROOT,
    copy_files,
    execute_sql,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)

from facecli import FacecliError, Observer, Recognizer
from facecli.cli.main import cli
from facecli.media.file_discovery import MediaFileFinder
from facecli.media.volumes import DeletionDetector, DirectoryState, read_directory_states

LIBRARY = Path("Pictures/Photos Library.photoslibrary")


def list_indexed_names():
    rows = execute_sql("SELECT path FROM files", gallery="index")
    assert execute_sql("SELECT count(*) FROM contents", gallery="index") == [(len(rows),)]
    return sorted(Path(os.fsdecode(path)).name for (path,) in rows)


def test_repeated_only_limits_rows_and_every_output(gallery):
    copy_files({f"in/{letter}.png": get_sample_path(letter) for letter in "abc"})
    outputs = ("--xmp", "--link", "albums", "--annotate", "annotated")
    result = run_cli("identify", "in", "--only", "person-a", "--only", "person-c", *outputs)
    assert result.get_column("name") == ["person-a", "person-c"]
    for pattern in ("in/*.xmp", "albums/*/*", "annotated/*"):
        assert sorted(path.name[0] for path in Path().glob(pattern)) == ["a", "c"]


def test_repeated_known_enrolls_every_path():
    copy_files({"IMG_1.png": get_sample_path("a", 1), "IMG_2.png": get_sample_path("b", 1)})
    probes = [get_sample_path(letter) for letter in "abc"]
    result = run_cli("identify", *probes, "--known", "IMG_1.png", "--known", "IMG_2.png")
    assert result.get_column("name") == ["IMG_1", "IMG_2", None]


def test_every_single_valued_option_is_refused_when_repeated():
    options = [
        (name, parameter.opts)
        for name, command in cli.commands.items()
        for parameter in command.params
        if isinstance(parameter, click.Option) and not (parameter.is_flag or parameter.multiple)
    ]
    assert len(options) > 50
    for name, flags in options:
        with pytest.raises(click.UsageError, match="takes one value, but was given 2 times"):
            cli.main([name, flags[0], "1", flags[-1], "2"], standalone_mode=False)
    assert "--top takes one value" in run_expecting_error(
        "identify", PROBE_DIRECTORY, "--top", 1, "--top=2"
    )


def test_annotate_writes_float_tiff_and_reports_one_error_row_per_failed_file(gallery):
    copy_files({"in/b.png": get_sample_path("b"), "in/c.png": get_sample_path("c")})
    cv2.imwrite("in/a.tif", np.asarray(resize_face(get_sample_path("a")), np.float32) / 255)
    run_cli("identify", "in", "--annotate", "out")
    assert sorted(path.name[0] for path in Path("out").iterdir()) == ["a", "b", "c"]
    copy_files(
        {
            next(Path("out").glob("b-*")): get_sample_path("b"),
            "albums/person-b": get_sample_path("b"),
        }
    )
    next(Path("out").glob("c-*")).unlink()
    result = run_cli("identify", "in", "--annotate", "out", "--link", "albums", exit_code=1)
    assert result.get_column("status") == ["match", "match", "error", "match"]
    assert len(list(Path("out").iterdir())) == 3


def test_photo_library_is_read_only_and_only_its_originals_are_read(gallery):
    original = LIBRARY / "originals/0/a.png"
    copy_files(
        {
            original: get_sample_path("a"),
            LIBRARY / "resources/derivatives/0/a_1.png": get_sample_path("a", 1),
        }
    )
    copy_files(
        {LIBRARY / "cover.png": get_sample_path("b"), "Pictures/c.png": get_sample_path("c")}
    )
    Path("shortcut").symlink_to(original.parent)
    before = sorted(LIBRARY.rglob("*"))
    result = run_cli("identify", "Pictures", "--xmp", "--link", "albums")
    assert result.get_column("path") == [str(original), "Pictures/c.png"]
    assert "Wrote no tags for 1 file" in result.stderr
    assert Path("Pictures/c.png.xmp").exists() and Path("albums/person-a/a.png").exists()
    with Recognizer() as recognizer, Recognizer(LIBRARY / "faces.gallery") as inside:
        rows = recognizer.identify([original, "shortcut", LIBRARY / "resources"], xmp=True)
        assert [row.name for row in rows] == ["person-a"] * 2
        for option in ("link", "annotate", "index"):
            with pytest.raises(FacecliError, match="photo library"):
                list(recognizer.identify(original, **{option: "shortcut/new/output"}))
        with pytest.raises(FacecliError, match="photo library"):
            recognizer.group(original, out=LIBRARY / "who")
        with pytest.raises(FacecliError, match="photo library"):
            inside.enroll(original, name="Ada")
    assert sorted(LIBRARY.rglob("*")) == before


def test_discovery_skips_caches_but_not_similarly_named_directories():
    caches = ["Catalog Previews.lrdata/1", "CaptureOne/Cache/Proxies", "storage/cache/thumbnails"]
    caches += ["appdata_oc1x/preview", "@__thumb", "iPod Photo Cache", "immich/thumbs", "tagged"]
    ordinary = ["Previews", "cache", "thumbnails", "thumbs"]
    copy_files({f"in/{directory}/1.png": get_sample_path("a") for directory in caches + ordinary})
    Path("in/immich/thumbs/.immich").touch()
    Path("in/tagged/CACHEDIR.TAG").touch()
    finder = MediaFileFinder(Observer())
    assert list(finder.find_files("in")) == [f"in/{directory}/1.png" for directory in ordinary]
    assert list(finder.find_files("in/tagged")) == ["in/tagged/1.png"]


@pytest.mark.parametrize("method", ["identify", "group"])
def test_index_keeps_unmounted_volume_and_erases_deleted_files(gallery, method):
    copy_files(
        {"in/volume/2019/a.png": get_sample_path("a"), "in/emptied/b.png": get_sample_path("b")}
    )
    copy_files({"in/removed/c.png": get_sample_path("c"), "in/d.png": get_sample_path("d")})
    with Recognizer() as recognizer:
        search = getattr(recognizer, method)
        list(search("in", index="index"))
        Path("in/volume").rename("unmounted")
        Path("in/volume").mkdir()
        Path("in/emptied/b.png").unlink()
        shutil.rmtree("in/removed")
        assert list(search(["in/emptied", "in/volume"], index="index")) == []
        assert list_indexed_names() == ["a.png", "c.png", "d.png"]
        list(search("in", index="index"))
        assert list_indexed_names() == ["a.png", "d.png"]


def test_deletion_detector_keeps_files_whose_mount_point_vanished(tmp_path):
    copy_files({"media/other/a.png": get_sample_path("a")})
    path, mount_point = str(tmp_path / "media/volume/2019/a.png"), str(tmp_path / "media/volume")
    assert not DeletionDetector({mount_point: DirectoryState("2", True)}).is_deleted(path)
    assert DeletionDetector({mount_point: DirectoryState("2", False)}).is_deleted(path)
    *directories, root = read_directory_states([str(tmp_path / "media")]).values()
    assert root.is_mount_point and not any(state.is_mount_point for state in directories)


def test_version_1_index_is_migrated_with_its_contents(gallery):
    copy_files({"index": PROJECT_ROOT / "tests" / "fixtures" / "v1.index"})
    contents = execute_sql("SELECT * FROM contents", gallery="index")
    result = run_cli("identify", get_sample_path("a"), "--index", "index")
    assert result.get_column("name") == ["person-a"]
    assert execute_sql("PRAGMA user_version", gallery="index") == [(2,)]
    assert contents and set(contents) <= set(execute_sql("SELECT * FROM contents", gallery="index"))
