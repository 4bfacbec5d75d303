"""Sidecars across runs: ownership, deletions, copied metadata and files from facecli 2.0.0."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import PROJECT_ROOT, get_sample_path, run_cli
from xmp_support import (
    DISPLAY_IMAGE,
    LEFT,
    RIGHT,
    approximate_area,
    create_ownership,
    create_rows,
    format_microsoft_option,
    format_mwg_option,
    get_region_names,
    read_exiftool_tags,
    run_exiftool,
    save_image,
    write_sidecar,
)

from facecli import Box, Row
from facecli.export.sidecars import SidecarWriter
from facecli.xmp.image_tags import read_regions

pytestmark = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


def read_names(path="a.jpg.xmp"):
    return re.findall(r"<mwg-rs:Name>(.*?)<", Path(path).read_text())


def read_user_names(path="a.jpg"):
    return [region.name for region in read_regions(path)]


def delete_region(name, path="a.jpg.xmp"):
    pattern = rf"<rdf:li [^>]*>\s*<mwg-rs:Name>{name}<.*?</rdf:li>"
    text, count = re.subn(pattern, "", Path(path).read_text(), flags=re.DOTALL)
    assert count == 1
    Path(path).write_text(text)


BOTH_ROWS = create_rows(Ada=LEFT, Bea=RIGHT)
UNKNOWN_ROWS = [Row("a.jpg", "unknown", box=box) for box in (LEFT, RIGHT)]


def test_identify_preserves_deletions_and_reports_removals(gallery):
    for name in ("kept", "tag", "file"):
        save_image(f"{name}.jpg")
    run_cli("identify", ".", "--xmp")
    delete_region("person-a", "tag.jpg.xmp")
    Path("file.jpg.xmp").unlink()
    assert (
        "Removed 3 tags"
        in run_cli("identify", ".", "--xmp", "--threshold", "0.99", exit_code=None).stderr
    )
    run_cli("rename", "person-a", "Ada", output_format=None)
    run_cli("identify", ".", "--xmp")
    assert not Path("file.jpg.xmp").exists()
    run_cli("identify", ".", "--xmp", "--known", get_sample_path("a", 1), exit_code=None)
    assert read_names("kept.jpg.xmp") == ["Ada", "person-b"]
    assert "Ada" not in read_names("tag.jpg.xmp")
    assert "person" not in Path(".facecli-tags").read_text().replace('"person":', "")


@pytest.mark.parametrize("deleted_path", ["a.jpg.xmp", "a.xmp", None])
def test_deleted_tag_or_sidecar_never_returns(deleted_path):
    if deleted_path == "a.xmp":
        run_exiftool("-Rating=3", "a.xmp")
    write_sidecar(save_image(), BOTH_ROWS)
    if deleted_path:
        delete_region("Ada", deleted_path)
    else:
        Path("a.jpg.xmp").unlink()
    write_sidecar("a.jpg", UNKNOWN_ROWS)
    write_sidecar("a.jpg", BOTH_ROWS, gallery_id=None)
    write_sidecar("a.jpg", BOTH_ROWS, gallery_id="rebuilt")
    write_sidecar("a.jpg", create_rows(Eve=LEFT, Bea=RIGHT), names=("Eve", "Bea"))
    assert {path.name: read_names(path) for path in Path().glob("*.xmp")} == (
        {"a.jpg.xmp": ["Bea"], deleted_path: ["Bea"]} if deleted_path else {}
    )
    write_sidecar("a.jpg", create_rows(Cy=LEFT))
    assert "Cy" in read_names()


def test_deleted_sidecar_does_not_affect_another_image_of_that_name():
    write_sidecar(save_image(), create_rows(Ada=LEFT))
    Path("a.jpg.xmp").unlink()
    assert write_sidecar(save_image(), create_rows(Ada=RIGHT))


def test_journal_survives_a_partial_line_and_compaction():
    write_sidecar(save_image(), BOTH_ROWS)
    journal = Path(".facecli-tags")
    journal.write_text(journal.read_text() * 5 + '\n["a.jpg","tru')
    Path("a.jpg.xmp").unlink()
    assert not write_sidecar("a.jpg", BOTH_ROWS)
    assert len(journal.read_text().split()) == 2


def test_deleted_keyword_never_returns():
    write_sidecar(save_image(), BOTH_ROWS)
    run_exiftool("-Subject-=Ada", "a.jpg.xmp")
    write_sidecar("a.jpg", UNKNOWN_ROWS)
    write_sidecar("a.jpg", create_rows(Eve=LEFT, Bea=RIGHT), names=("Eve", "Bea"))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (tags["Subject"], tags["PersonInImage"]) == (["Bea"], ["Eve", "Bea"])


def test_tag_that_the_user_moved_or_added_again_is_the_users():
    write_sidecar(save_image(), create_rows(Ada=LEFT))
    run_exiftool("-RegionAreaX=0.77", "-RegionAreaY=0.64", "a.jpg.xmp")
    write_sidecar("a.jpg", create_rows(Ada=LEFT))
    assert read_regions("a.jpg")[0].box.left > 0.5
    run_exiftool(format_mwg_option(Ada=LEFT), "a.jpg.xmp")
    write_sidecar("a.jpg", UNKNOWN_ROWS)
    assert read_user_names() == ["Ada"]


@pytest.mark.parametrize("gallery_id", ["other", None])
def test_other_gallery_neither_removes_nor_replaces_tags(gallery_id):
    write_sidecar(save_image(), create_rows(Ada=LEFT))
    for rows in (UNKNOWN_ROWS, create_rows(Cy=LEFT)):
        assert not write_sidecar("a.jpg", rows, gallery_id=gallery_id)
    write_sidecar("a.jpg", create_rows(Eve=RIGHT), gallery_id=gallery_id, names=["Eve"])
    assert SidecarWriter().write_image("a.jpg", UNKNOWN_ROWS, create_ownership()) == 1
    tags = read_exiftool_tags("a.jpg.xmp")
    assert get_region_names(tags) == tags["Subject"] == ["Eve"]


def test_only_limits_additions_and_removals():
    write_sidecar(save_image(), BOTH_ROWS, only=["Ada"])
    assert read_names() == ["Ada"]
    write_sidecar("a.jpg", BOTH_ROWS)
    assert not write_sidecar("a.jpg", create_rows(Cy=LEFT), only=["Cy"])
    write_sidecar("a.jpg", UNKNOWN_ROWS, only=["Bea"])
    assert read_names() == ["Ada"]


def save_rated_image():
    options = ("-Rating=5", "-Label=Red", "-Title=Title", "-IPTC:Caption-Abstract=Café")
    run_exiftool(*options, "-EXIF:Copyright=Zoë", "-Subject=Beach", path := save_image())
    return path


def test_new_sidecar_has_the_metadata_and_permissions_of_the_image():
    save_rated_image().chmod(0o600)
    write_sidecar("a.jpg", create_rows(Ada=LEFT))
    tags = read_exiftool_tags("a.jpg.xmp")
    values = [tags[key] for key in ("Rating", "Label", "Title", "Description", "Rights", "Subject")]
    assert values == [5, "Red", "Title", "Café", "Zoë", ["Beach", "Ada"]]
    assert Path("a.jpg.xmp").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not shutil.which("darktable-cli"), reason="needs darktable-cli")
def test_darktable_reads_the_metadata_of_the_image_from_the_sidecar():
    write_sidecar(save_rated_image(), create_rows(Ada=LEFT))
    options = ["--core", "--disable-opencl", "--configdir", "config", "--cachedir", "cache"]
    command = ["darktable-cli", "a.jpg", "a.jpg.xmp", "out.jpg", "--width", "64", *options]
    subprocess.run(command, check=True, capture_output=True)
    tags = read_exiftool_tags("out.jpg")
    assert [tags[key] for key in ("Rating", "Title", "Rights")] == [5, "Title", "Zoë"]
    assert (tags["Description"], tags["Colorlabels"]) == ("Café", [0])


@pytest.mark.parametrize("source", ["a.jpg", "a.xmp"])
def test_copies_follow_their_source_and_edits_in_the_sidecar_persist(source):
    save_image()
    options = ("-Rating=2", "-Label=Red", "-Title=Old", "-Subject=Beach")
    run_exiftool(format_mwg_option(Wrong=LEFT), *options, source)
    write_sidecar("a.jpg", create_rows(Bea=RIGHT))
    run_exiftool("-Title=Edited", "a.jpg.xmp")
    options = ("-Rating=4", "-Label=", "-Subject-=Beach", "-Subject+=Lake")
    other_names = ["-RegionName=Bea"] if source == "a.xmp" else []
    run_exiftool("-RegionName=Mum", *other_names, *options, source)
    assert read_user_names() == ["Mum"]
    write_sidecar("a.jpg", create_rows(Bea=RIGHT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (tags["Rating"], tags.get("Label"), tags["Title"]) == (4, None, "Edited")
    assert (get_region_names(tags), tags["Subject"]) == (["Bea", "Mum"], ["Bea", "Lake"])
    assert sorted(tags["TagsList"]) == ["Lake", "People/Bea"]

    delete_region("Mum")
    run_exiftool("-Title=Newest", source)
    os.utime("a.jpg.xmp", (0, 0))
    write_sidecar("a.jpg", create_rows(Bea=RIGHT))
    assert (read_names(), read_user_names()) == (["Bea"], [])
    assert read_exiftool_tags("a.jpg.xmp")["Title"] == "Newest"
    Path(".facecli-tags").unlink()
    assert not write_sidecar("a.jpg", create_rows(Bea=RIGHT))


def test_copies_remain_when_the_stem_sidecar_is_deleted():
    run_exiftool(format_mwg_option(Mum=LEFT), "-Rating=2", "-Subject=Beach", "a.xmp")
    write_sidecar(save_image(), create_rows(Bea=RIGHT))
    Path("a.xmp").unlink()
    for _ in range(2):
        write_sidecar("a.jpg", UNKNOWN_ROWS)
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (tags["Rating"], tags["Subject"], read_user_names()) == (2, ["Beach"], ["Mum"])


def test_stem_sidecar_receives_names_and_removals_unless_it_is_shared():
    run_exiftool("-Rating=3", "a.xmp", "b.xmp")
    write_sidecar(save_image(), BOTH_ROWS)
    assert read_names("a.xmp") == ["Ada", "Bea"]
    assert read_user_names() == []
    write_sidecar("a.jpg", UNKNOWN_ROWS)
    tags = read_exiftool_tags("a.xmp")
    assert (get_region_names(tags), tags["Rating"], tags.get("Subject")) == ([None], 3, None)
    save_image("b.png")
    write_sidecar(save_image("b.jpg"), BOTH_ROWS)
    assert read_names("b.xmp") == []


@pytest.mark.parametrize("option", ["-SidecarForExtension=CR2", "-RawFileName=a.CR2", None])
def test_sidecar_of_a_raw_file_is_neither_copied_nor_written(option):
    run_exiftool("-Orientation#=8", "-Rating=-1", option or "-Label=Red", "a.xmp")
    if option is None:
        Path("a.NEF").touch()
    original_content = Path("a.xmp").read_bytes()
    write_sidecar(save_image(), BOTH_ROWS)
    assert not {"Orientation", "Rating"} & set(read_exiftool_tags("a.jpg.xmp"))
    assert Path("a.xmp").read_bytes() == original_content


def test_regions_and_deletions_follow_a_crop():
    write_sidecar(save_image(), BOTH_ROWS)
    delete_region("Ada")
    DISPLAY_IMAGE.crop((0, 100, 600, 400)).save("a.jpg")
    rows = create_rows(Ada=Box(200, 0, 120, 80), Bea=RIGHT._replace(top=80))
    assert SidecarWriter().write_image("a.jpg", rows, create_ownership()) == 0
    region_info = read_exiftool_tags("a.jpg.xmp")["RegionInfo"]
    [region] = region_info["RegionList"]
    assert (region["Name"], region_info["AppliedToDimensions"]["H"]) == ("Bea", 300)
    assert region["Area"]["Y"] == pytest.approx(155 / 300, abs=1e-5)


@pytest.mark.parametrize("orientation", [6, 8])
def test_microsoft_regions_use_their_own_coordinates_and_yield_to_mwg(orientation):
    option = format_microsoft_option("Mum", LEFT, 14 - orientation)
    run_exiftool(option, save_image("a.jpg", orientation), "b.jpg.xmp")
    run_exiftool(option, format_mwg_option(orientation, Cy=LEFT), save_image("c.jpg", orientation))
    write_sidecar(save_image("b.jpg", orientation), create_rows(Bea=RIGHT))
    for path, name in {"a.jpg": "Mum", "b.jpg": "Mum", "c.jpg": "Cy"}.items():
        regions = [(region.name, region.box) for region in read_regions(path)]
        assert regions == [(name, approximate_area(LEFT))]


def test_tags_embedded_by_exiftool_are_not_the_users_until_corrected():
    write_sidecar(save_image(), BOTH_ROWS)
    run_exiftool("-tagsfromfile", "a.jpg.xmp", "-all:all", "a.jpg")
    Path("a.jpg.xmp").unlink()
    assert read_user_names() == []
    assert not write_sidecar("a.jpg", BOTH_ROWS)
    write_sidecar("a.jpg", create_rows(Bea=RIGHT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert get_region_names(tags) == tags["Subject"] == ["Bea"]
    run_exiftool("-RegionName=Mum", "-RegionName=Bea", "a.jpg")
    assert read_user_names() == ["Mum"]


def test_v2_sidecars_keep_deletions_and_are_adopted_only_by_a_gallery_with_the_name():
    shutil.copytree(PROJECT_ROOT / "tests" / "fixtures" / "v2-sidecars", ".", dirs_exist_ok=True)
    boxes = Box(39, 58, 95, 119), Box(410, 218, 96, 115)
    names = ("person-a", "person-b")
    rows = create_rows(**dict(zip(names, boxes)))
    assert not write_sidecar(save_image("kept.jpg"), create_rows(Cy=boxes[0]))
    assert read_user_names("kept.jpg") == []
    run_exiftool("-Rating=5", "kept.jpg")
    for path in ("kept.jpg", save_image("deleted.jpg"), save_image("raw.jpg")):
        write_sidecar(path, rows, names=names)
        write_sidecar(path, create_rows(Ada=boxes[0], Bea=boxes[1]))
    kept, deleted, raw = read_exiftool_tags("kept.jpg.xmp", "deleted.jpg.xmp", "raw.jpg.xmp")
    assert (get_region_names(kept), kept["Subject"], kept["Rating"]) == (["Ada", "Bea"],) * 2 + (5,)
    assert (get_region_names(deleted), deleted.get("Subject")) == (["Bea"], None)
    assert not {"Orientation", "Rating", "SidecarForExtension"} & set(raw)
