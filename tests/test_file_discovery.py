"""File discovery in directories and in path lists."""

import csv
import io
import os
from pathlib import Path

import pytest
from support import copy_files, get_photo_counts, get_sample_path, run_cli, run_expecting_error

from facecli import Observer
from facecli.media.file_discovery import MediaFileFinder
from facecli.media.formats import is_video

SPECIAL_FILE_NAMES = [
    "with space.png",
    'comma,quote".png',
    "tab\t.png",
    "line\nbreak.png",
    "back\\slash.png",
    "写真 фото.png",
    "[bold]:smile:.png",
    os.fsdecode(b"latin\xe9.png"),
]


def test_discovery_skips_hidden_and_companion_files_and_counts_unsupported_ones(gallery):
    copy_files(
        {
            f"in/{name}": get_sample_path("a")
            for name in ("b.png", "a/z.png", ".hidden.png", ".x/1.png")
        }
    )
    copy_files({"in/@eaDir/b.png/SYNOPHOTO_THUMB_M.jpg": get_sample_path("a")})
    for name in ("._b.png", "Thumbs.db", "b.png.xmp", "b.png.json", "b.AAE", "1.X3F", "2.jxl"):
        Path("in", name).write_bytes(b"\0\5\26\7 clutter")
    Path("in/a/loop").symlink_to("..")
    Path("in/self").symlink_to("self")
    os.mkfifo("in/pipe.jpg")
    result = run_cli("identify", "in")
    assert result.get_column("path") == ["in/a/z.png", "in/b.png"]
    assert "2 images in an unsupported format" in result.stderr
    assert ".x3f" in result.stderr and ".jxl" in result.stderr


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [("1.X3F", "export as JPEG"), ("1.MOV", "1 video: pass --videos to identify, group or detect")],
)
def test_directory_with_only_skipped_files_is_an_error(gallery, name, expected_hint):
    Path("in").mkdir()
    Path("in", name).write_bytes(b"unread")
    assert expected_hint in run_expecting_error("identify", "in")
    assert expected_hint in run_expecting_error("enroll", "in")
    assert expected_hint in run_cli("identify", "in", get_sample_path("a")).stderr


def test_find_files_detects_videos_by_content_with_include_videos():
    copy_files({"in/photo.mov": get_sample_path("a")})
    for name in ("clip", "clip.MP4", "clip.LRV", "song.m4a"):
        Path("in", name).write_bytes(b"\0\0\0\x14ftypisom\0\0\2\0isom")
    paths = list(MediaFileFinder(Observer(), include_videos=True).find_files("in"))
    assert paths == ["in/clip", "in/clip.MP4", "in/photo.mov"]
    assert list(map(is_video, paths)) == [True, True, False]


def test_discovery_follows_symlinked_directories(gallery):
    copy_files({"elsewhere/1.png": get_sample_path("a")})
    Path("in").mkdir()
    Path("in/album").symlink_to("../elsewhere")
    assert run_cli("identify", "in").get_column("path") == ["in/album/1.png"]


def test_unreadable_directory_gets_an_error_row(gallery):
    copy_files({"in/locked/1.png": get_sample_path("a"), "in/open/1.png": get_sample_path("a")})
    Path("in/locked").chmod(0)
    result = run_cli("identify", "in", exit_code=1, unprivileged=True)
    Path("in/locked").chmod(0o700)
    assert result.get_column("status") == ["error", "match"]


def test_special_characters_in_paths_survive_every_output_format(gallery):
    copy_files({f"in/{name}": get_sample_path("a") for name in SPECIAL_FILE_NAMES})
    paths = sorted(f"in/{name}" for name in SPECIAL_FILE_NAMES)
    assert run_cli("identify", "in").get_column("path") == paths
    assert run_cli("identify", "in", "--print0").stdout.split("\0") == [*paths, ""]
    path_list = b"".join(os.fsencode(path) + b"\0" for path in paths)
    assert run_cli("identify", "-", "-0", stdin=path_list).get_column("path") == paths

    lines = run_cli("identify", "in", output_format="tsv").stdout.split("\n")[:-1]
    assert [line.split("\t")[2] for line in lines] == ["person-a"] * len(paths)
    assert {"in/line\\nbreak.png", "in/back\\\\slash.png"} < {line.split("\t")[0] for line in lines}
    records = csv.DictReader(io.StringIO(run_cli("identify", "in", output_format="csv").stdout))
    expected_paths = [path.replace("\udce9", "\\xe9") for path in paths]
    assert [record["path"] for record in records] == expected_paths
    assert "[bold]:smile:" in run_cli("identify", "in", output_format="table").stdout


def test_enroll_and_remove_accept_special_characters_in_paths():
    names = SPECIAL_FILE_NAMES[-5:]
    copy_files({f"in/{name}": get_sample_path("a", number) for number, name in enumerate(names, 1)})
    run_cli("enroll", "in", "--name", "Ada")
    assert {Path(path).name for path in run_cli("list", "Ada").get_column("path")} == set(names)
    run_cli("remove", "Ada", "--photo", f"in/{names[-1]}")
    assert get_photo_counts() == {"Ada": 4}


@pytest.mark.parametrize(
    "path_list",
    [
        b"a.png\nb.png\n",
        b"a.png\r\nb.png\r\n",
        b"\xef\xbb\xbfa.png\r\n\r\nb.png",
        b"a.png \n  \nb.png",
    ],
)
def test_stdin_path_list_accepts_crlf_bom_and_blank_lines(gallery, path_list):
    copy_files({"a.png": get_sample_path("a"), "b.png": get_sample_path("b")})
    assert run_cli("identify", "-", stdin=path_list).get_column("name") == ["person-a", "person-b"]


def test_nul_separated_path_list_requires_the_null_option(gallery):
    assert "-0" in run_cli("identify", "-", stdin=b"a.png\0b.png\0", exit_code=2).stderr


def test_empty_directory_gives_a_note_and_a_csv_header(gallery):
    Path("empty").mkdir()
    result = run_cli("identify", "empty", output_format="csv")
    assert result.stdout.startswith("path,status,name,score,")
    assert "no images in empty" in result.stderr
