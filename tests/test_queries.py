"""Capture dates, and the selection of files by people and dates."""

import json
import os
import random
import time
from datetime import date
from pathlib import Path

import pillow_heif
import pytest
from PIL import ExifTags, Image
from support import (
    compose_scene,
    copy_files,
    execute_sql,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)
from video_support import needs_ffmpeg, run_ffmpeg, write_video

from facecli import FacecliError, Recognizer
from facecli.embedding.spec import ModelSpec
from facecli.media.source import MediaSource
from facecli.pipeline.capture_dates import CaptureDateReader, get_capture_day
from facecli.pipeline.index import FaceIndex

XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
 {}="{}"/></rdf:RDF></x:xmpmeta>"""


def create_exif(capture_date):
    exif = Image.Exif()
    if capture_date:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_date
    return exif.tobytes()


def create_xmp(capture_date, name="exif:DateTimeOriginal"):
    return XMP_TEMPLATE.format(name, capture_date).encode()


def read_date(path):
    return CaptureDateReader(None).read_date(MediaSource(path), path, Path(path).stat())


def get_stems(rows):
    """Return the file stems of `rows`, with one repetition for each row."""
    return " ".join(Path(row.path).stem for row in rows)


@pytest.fixture
def recognizer(gallery):
    """Write images whose stems list their people, and open the gallery."""
    capture_dates = {
        "a": "2018:12:31 23:59:59",
        "ab": "2019:01:01 00:00:00",
        "abc": "2019:06:30 12:00:00",
        "b": "2019:07:01 08:00:00",
        "c": None,
    }
    Path("in").mkdir()
    for labels, capture_date in capture_dates.items():
        faces = [(get_sample_path(p), 100, 100 + 180 * n, 100) for n, p in enumerate(labels)]
        image = compose_scene((200 * len(labels), 200), *faces)
        image.save(f"in/{labels}.jpg", exif=create_exif(capture_date))
    with Recognizer() as instance:
        yield instance


def test_identify_selects_whole_files_by_people_and_dates(recognizer):
    cases = [
        ({"with_": "person-a"}, "a ab ab abc abc abc"),
        ({"with_": ["Person-A", "person-b"], "without": "person-c"}, "ab ab"),
        ({"without": ["person-a", "person-b"]}, "c"),
        ({"with_": "person-c", "only": "person-a"}, "abc"),
        ({"before": 2019}, "a"),
        ({"after": "2019", "before": "2019-06"}, "ab ab"),
        ({"after": "2019-06-30", "before": date(2019, 7, 1)}, "abc abc abc"),
        ({"after": "2019-07", "with_": "person-b"}, "b"),
    ]
    for options, expected in cases:
        assert get_stems(recognizer.identify("in", index="index", **options)) == expected, options
    assert get_stems(recognizer.identify("in", after=2019, without="person-a")) == "b"


def test_identify_refuses_malformed_dates_and_contradictions(recognizer):
    for value in ("19", "2019-13", "2019-02-30", "06/2019", "20190630", "", "2019-06-30T10:00"):
        with pytest.raises(FacecliError, match=r"after=.* is not a date"):
            recognizer.identify("in", after=value)
    with pytest.raises(FacecliError, match="excludes its own period"):
        recognizer.identify("in", after=2019, before=2019)
    with pytest.raises(FacecliError, match="Nobody"):
        recognizer.identify("in", without="Nobody")
    error = run_expecting_error("identify", "in", "--with", "person-a", "--without", "person-a")
    assert "--with person-a contradicts --without person-a" in error


def test_date_filter_counts_undated_files_reports_errors_and_skips_decoding(recognizer):
    Path("in/empty.jpg").touch()
    result = run_cli("identify", "in", "--after", "2019-07", "--index", "index", exit_code=1)
    assert [(row["path"], row["taken"]) for row in result.rows] == [
        ("in/b.jpg", "2019-07-01T08:00:00")
    ]
    assert "Left out 1 file without a capture date" in result.stderr
    assert "in/empty.jpg" in result.stderr
    assert execute_sql("SELECT count(*) FROM contents", gallery="index") == [(1,)]


def test_filtered_run_writes_only_selected_files_and_removes_nothing_else(recognizer):
    outputs = {"xmp": True, "link": "links", "copy": "copies", "index": "index"}

    def list_outputs():
        patterns = ("in/*.xmp", "links/*/*", "copies/*/*")
        return [sorted(path.name for path in Path().glob(pattern)) for pattern in patterns]

    list(recognizer.identify("in", with_="person-b", without="person-c", **outputs))
    assert list_outputs() == [["ab.jpg.xmp", "b.jpg.xmp"], *[["ab.jpg", "ab.jpg", "b.jpg"]] * 2]
    list(recognizer.identify("in", **outputs))
    expected, sidecar_content = list_outputs(), Path("in/ab.jpg.xmp").read_bytes()
    Path("in/b.jpg").rename("in/moved.jpg")
    for options in ({"before": 2000}, {"with_": "person-j"}):
        assert list(recognizer.identify("in", threshold=1, **options, **outputs)) == []
        assert list_outputs() == expected
        assert Path("in/ab.jpg.xmp").read_bytes() == sidecar_content
        assert execute_sql("SELECT count(*) FROM contents", gallery="index") == [(5,)]


def test_index_serves_dates_and_follows_changed_files_and_sidecars(recognizer):
    def identify_dates():
        rows = recognizer.identify("in", index="index", only="person-c")
        return [row.taken for row in rows]

    assert identify_dates() == ["2019-06-30T12:00:00", None]
    execute_sql("UPDATE dates SET taken = '2001' WHERE taken = ''", gallery="index")
    assert identify_dates()[1] == "2001"
    resize_face(get_sample_path("c")).save("in/c.jpg", exif=create_exif("2002:01:01 00:00:00"))
    Path("in/abc.xmp").write_bytes(create_xmp("1985-06-01T10:00"))
    assert identify_dates() == ["1985-06-01T10:00:00", "2002-01-01T00:00:00"]
    for path in ("in/abc.xmp", "in/c.jpg"):
        Path(path).unlink()
    assert identify_dates() == ["2019-06-30T12:00:00"]
    assert execute_sql("SELECT count(*) FROM dates", gallery="index") == [(4,)]


def test_index_drops_outdated_revisions_and_keeps_other_models(gallery):
    command = ("identify", get_sample_path("a"), "--index", "index")
    run_cli(*command)
    [(digest, models, faces)] = execute_sql("SELECT * FROM contents", gallery="index")
    detector, revision, encoder, encoder_revision = models.split()
    other_models = f"{detector} {revision} eigenfaces 1"
    outdated_models = [f"haar 0 {encoder} {encoder_revision}", f"{detector} {revision} {encoder} 0"]
    execute_sql("DELETE FROM contents", gallery="index")
    for key in (other_models, *outdated_models):
        execute_sql("INSERT INTO contents VALUES (?, ?, ?)", digest, key, faces, gallery="index")
    run_cli(*command)
    stored_rows = execute_sql("SELECT models FROM contents", gallery="index")
    assert {key for (key,) in stored_rows} == {models, other_models}


@needs_ffmpeg
def test_query_treats_a_video_as_one_dated_file(gallery):
    write_video("undated.mp4", (1, (get_sample_path("a"), 120)), (1, (get_sample_path("b"), 360)))
    run_ffmpeg("-i undated.mp4 -c copy -metadata creation_time=2020-05-15T10:00:00Z dated.mp4")
    with Recognizer() as recognizer:
        options = {"videos": True, "index": "index", "after": "2020-05"}
        rows = list(recognizer.identify(".", with_=["person-a", "person-b"], **options))
        assert get_stems(rows) == "dated dated"
        assert {row.taken for row in rows} == {"2020-05-15T10:00:00+00:00"}
        assert list(recognizer.identify(".", without="person-b", **options)) == []


def test_read_date_reads_exif_and_xmp_from_every_format_and_from_memory():
    image = Image.new("RGB", (64, 64))
    exif, xmp = create_exif("2019:06:30 12:00:00"), create_xmp("2018-01-02T03:04:05.6+09:00")
    for suffix in ("jpg", "png", "webp", "tif"):
        image.save(f"exif.{suffix}", exif=exif)
    pillow_heif.from_pillow(image).save("exif.heic", exif=exif)
    pillow_heif.from_pillow(image).save("xmp.heic", xmp=xmp)
    image.save("xmp.jpg", xmp=xmp, exif=create_exif("0000:00:00 00:00:00"))
    for path in map(str, Path().glob("*.*")):
        expected = "2019-06-30T12:00:00" if "exif" in path else "2018-01-02T03:04:05"
        assert read_date(path) == expected, path
    for image_input in (Path("exif.jpg").read_bytes(), Image.open("exif.jpg")):
        source = MediaSource.from_input(image_input)
        assert CaptureDateReader(None).read_date(source, source.path, None) == "2019-06-30T12:00:00"


def test_read_date_applies_the_precedence_of_sources():
    image = Image.new("RGB", (64, 64))
    image.save("a.jpg", exif=create_exif("    :  :     :  :  "))
    Path("a.jpg.xmp").write_text("<broken Date")
    assert read_date("a.jpg") is None
    Path("a.jpg.json").write_text(json.dumps({"photoTakenTime": {"timestamp": "1000000000"}}))
    assert read_date("a.jpg") == "2001-09-09T01:46:40+00:00"
    Path("a.jpg.xmp").write_bytes(create_xmp("1985", "photoshop:DateCreated"))
    assert read_date("a.jpg") == "1985"
    image.save("a.jpg", exif=create_exif("2019:06:30 12:00:00"))
    assert read_date("a.jpg") == "2019-06-30T12:00:00"
    Path("a.jpg.xmp").write_bytes(create_xmp("1985-06"))
    assert read_date("a.jpg") == "1985-06"


def test_read_date_finds_each_takeout_file_name():
    long_stem = "PXL_20230615_123456789.PORTRAIT"
    json_names = {
        "a.png": "a.png.supplemental-metadata.json",
        "b-edited.png": "b.png.json",
        "a(1).png": "a.png.supplemental-metadata(1).json",
        "c (2).png": "c (2).png.json",
        f"{long_stem}.png": f"{long_stem}.png.supplement.json",
    }
    for day, (file_name, json_name) in enumerate(json_names.items(), 1):
        copy_files({file_name: get_sample_path("a")})
        Path(json_name).write_text(json.dumps({"photoTakenTime": {"timestamp": day * 86400}}))
        assert read_date(file_name) == f"1970-01-0{day + 1}T00:00:00+00:00", file_name


def test_get_capture_day_converts_only_utc_to_local_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", "PST8")
        time.tzset()
        days = [get_capture_day(f"2020-01-01T02:00:00{zone}") for zone in ("+00:00", "+09:00", "")]
    time.tzset()
    assert days == [date(2019, 12, 31), date(2020, 1, 1), date(2020, 1, 1)]


@pytest.mark.parametrize("is_sorted", [True, False])
def test_index_finds_only_current_dates_in_any_lookup_order(is_sorted):
    paths = [f"/images/{number:04}.jpg" for number in range(900)]
    expected_dates = {path: str(1000 + number) for number, path in enumerate(paths) if number % 3}
    if not is_sorted:
        random.Random(0).shuffle(paths)
    with FaceIndex(Path("dates.index"), ModelSpec.from_options()) as index:
        for path, capture_date in expected_dates.items():
            index.add_capture_date(path, "1 2 3", capture_date)
        index.save_pending()
        for path in paths:
            assert index.find_capture_date(path, "1 2 3") == expected_dates.get(path)
            assert index.find_capture_date(path, "1 2 4") is None
