"""Reading and writing face regions in XMP."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from xmp_support import (
    DISPLAY_IMAGE,
    KEYWORD_TAGS,
    LEFT,
    RIGHT,
    approximate_area,
    compute_stored_area,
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

from facecli import FacecliError, Row
from facecli.embedding.records import SourceAnalysis
from facecli.export.sidecars import SidecarWriter
from facecli.export.writer import FileResult
from facecli.media.image import DecodedImage
from facecli.media.source import MediaSource
from facecli.xmp.image_tags import read_regions

pytestmark = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


@pytest.mark.parametrize("suffix", ["jpg", "heic", "png", "tif", "webp", "avif"])
def test_write_stores_regions_in_stored_coordinates_at_every_orientation(suffix):
    paths = [save_image(f"{orientation}.{suffix}", orientation) for orientation in range(1, 9)]
    for path in paths:
        content = path.read_bytes()
        upright = DecodedImage(content).resize_for_display(1)
        assert np.abs(np.asarray(upright, int) - DISPLAY_IMAGE).mean() < 5
        assert write_sidecar(path, create_rows(Ada=LEFT))
        assert path.read_bytes() == content
    for orientation, tags in enumerate(read_exiftool_tags(*(f"{path}.xmp" for path in paths)), 1):
        (left, top, w, h), size = compute_stored_area(LEFT, orientation)
        [region], applied = (tags["RegionInfo"][k] for k in ("RegionList", "AppliedToDimensions"))
        assert (applied["W"], applied["H"], region["Type"]) == (*size, "Face")
        area = [region["Area"][part] for part in "XYWH"]
        assert area == pytest.approx([left + w / 2, top + h / 2, w, h], abs=1e-5)
        assert [tags[k] for k in KEYWORD_TAGS] == [["Ada"], ["Ada"], ["People|Ada"], ["People/Ada"]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_regions_parses_both_schemas_from_every_format_and_both_sidecars(orientation):
    suffixes = ("jpg", "heic", "png", "tif", "webp")
    embedded = [save_image(f"a.{suffix}", orientation) for suffix in suffixes]
    with_sidecars = [save_image("b.jpg", orientation), save_image("c.heic", orientation)]
    tags = (
        format_mwg_option(orientation, Zoë=LEFT),
        format_microsoft_option("Bea", RIGHT, orientation),
    )
    run_exiftool(*tags, *embedded, "b.jpg.xmp", "c.xmp")
    for path in embedded + with_sidecars:
        regions = [(region.name, region.box) for region in read_regions(path)]
        assert regions == [("Zoë", approximate_area(LEFT)), ("Bea", approximate_area(RIGHT))], path


def test_read_regions_orients_heic_by_its_boxes_and_ignores_exif():
    run_exiftool("-n", "-Orientation=3", path := save_image("a.heic", 6))
    run_exiftool(format_mwg_option(6, Ada=LEFT), path)
    assert read_regions(path)[0].box == approximate_area(LEFT)


def test_read_regions_accepts_display_coordinates_and_rejects_stale_regions():
    run_exiftool(format_mwg_option(1, Ada=LEFT), rotated := save_image("a.jpg", 6))
    assert read_regions(rotated)[0].box == approximate_area(LEFT)
    DISPLAY_IMAGE.crop((0, 0, 400, 400)).save("b.jpg")
    run_exiftool(format_mwg_option(Ada=LEFT), "b.jpg")
    with pytest.raises(FacecliError, match="before it was cropped"):
        read_regions("b.jpg")


def test_read_regions_prefers_the_sidecar_and_returns_only_named_faces():
    run_exiftool(format_mwg_option(Old=LEFT), format_microsoft_option("Old", LEFT), save_image())
    others = "{Name=Rex,Type=Pet,Area={X=.5,Y=.1,W=.1,H=.1}},{Area={X=.5,Y=.9,W=.1,H=.1}}"
    run_exiftool(format_mwg_option(extra=others, New=LEFT, Unknown=RIGHT), "a.jpg.xmp")
    assert [region.name for region in read_regions("a.jpg")] == ["New"]


def test_read_regions_ignores_the_stem_sidecar_of_another_image():
    run_exiftool(format_mwg_option(Ada=LEFT), "-SidecarForExtension=PNG", "a.xmp")
    assert [len(read_regions(save_image(path))) for path in ("a.png", "a.jpg")] == [1, 0]


def test_write_follows_the_rows_and_is_idempotent():
    sidecar = Path(f"{save_image()}.xmp")
    assert not write_sidecar("a.jpg", [Row("a.jpg", "unknown", box=LEFT)])
    assert not sidecar.exists()
    write_sidecar("a.jpg", create_rows(Ada=LEFT, Bea=RIGHT))
    assert read_regions("a.jpg") == []
    before = sidecar.read_bytes(), sidecar.stat().st_ino
    assert not write_sidecar("a.jpg", create_rows(Ada=LEFT._replace(left=42), Bea=RIGHT))
    error_rows = [Row("a.jpg", "error")]
    result = FileResult(SourceAnalysis(MediaSource("a.jpg")), error_rows, create_ownership())
    assert SidecarWriter().write(result) == 0
    assert (sidecar.read_bytes(), sidecar.stat().st_ino) == before

    assert write_sidecar("a.jpg", create_rows(Cy=LEFT, Bea=RIGHT))
    tags = read_exiftool_tags(sidecar)
    assert get_region_names(tags) == tags["Subject"] == ["Bea", "Cy"]
    assert write_sidecar("a.jpg", [Row("a.jpg", "no_face")])
    tags = read_exiftool_tags(sidecar)
    # immich and PhotoPrism remove an imported name only if a list with an item remains.
    placeholder = {"Area": {"X": 0.5, "Y": 0.5, "W": 1, "H": 1, "Unit": "normalized"}}
    assert tags["RegionInfo"]["RegionList"] == [placeholder]
    assert set(tags) == {"SourceFile", "RegionInfo", "State"}
    assert "Bea" not in sidecar.read_text()
    write_sidecar("a.jpg", create_rows(Ada=LEFT))
    assert get_region_names(read_exiftool_tags(sidecar)) == ["Ada"]


def test_write_preserves_a_corrected_or_deleted_name():
    write_sidecar(save_image(), create_rows(Ada=LEFT, Bea=RIGHT))
    run_exiftool(format_mwg_option(Cy=LEFT), "a.jpg.xmp")
    for _ in range(2):
        assert [region.name for region in read_regions("a.jpg")] == ["Cy"]
        write_sidecar("a.jpg", create_rows(Ada=LEFT, Bea=RIGHT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (get_region_names(tags), tags.get("Subject")) == (["Cy"], None)


def test_generated_tags_stay_generated_after_being_rewritten_or_embedded():
    write_sidecar(save_image(), create_rows(Ada=LEFT))
    run_exiftool(
        format_mwg_option(Ada=LEFT), format_microsoft_option("Ada", LEFT), "a.jpg.xmp", "a.jpg"
    )
    assert read_regions("a.jpg") == []
    write_sidecar("a.jpg", create_rows(Bea=LEFT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (get_region_names(tags), tags.get("RegionInfoMP")) == (["Bea"], None)
    assert read_regions("a.jpg") == []
    write_sidecar("a.jpg", create_rows(Ada=LEFT))
    assert get_region_names(read_exiftool_tags("a.jpg.xmp")) == ["Ada"]


@pytest.mark.parametrize("tagged_path", ["a.jpg.xmp", "a.xmp", "a.jpg"])
def test_write_neither_replaces_nor_hides_user_names_and_keywords(tagged_path):
    save_image()
    run_exiftool(format_mwg_option(Mum=LEFT), "-Subject=Beach", "-Subject=Bea", tagged_path)
    original_content = Path(tagged_path).read_bytes()
    assert not write_sidecar("a.jpg", create_rows(Ada=LEFT, mum=RIGHT))
    write_sidecar("a.jpg", create_rows(Ada=LEFT, Bea=RIGHT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (get_region_names(tags), tags["TagsList"]) == (
        ["Mum", "Bea"],
        ["Beach", "Bea", "People/Bea"],
    )
    assert not write_sidecar("a.jpg", create_rows(Ada=LEFT, Bea=RIGHT))
    write_sidecar("a.jpg", create_rows(Cy=RIGHT))
    tags = read_exiftool_tags("a.jpg.xmp")
    assert (get_region_names(tags), tags["Subject"]) == (["Mum", "Cy"], ["Beach", "Bea", "Cy"])
    assert [region.name for region in read_regions("a.jpg")] == ["Mum"]
    assert tagged_path != "a.jpg" or Path(tagged_path).read_bytes() == original_content


def test_write_copies_iptc_keywords():
    run_exiftool("-IPTC:Keywords=Beach", save_image())
    write_sidecar("a.jpg", create_rows(Ada=LEFT))
    assert read_exiftool_tags("a.jpg.xmp")["TagsList"] == ["Beach", "People/Ada"]


# Attributes in place of elements, unusual prefixes, and a property that nobody knows.
COMPACT = """<?xml version="1.0" encoding="{}"?><!-- kept -->
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
 xmlns:r="http://www.metadataworkinggroup.com/schemas/regions/" xmlns:my="http://example.org/my/"
 xmlns:a="http://ns.adobe.com/xmp/sType/Area#" my:Note="café &amp; two&#10;lines">
<r:Regions><rdf:Description><r:RegionList><rdf:Seq>
<rdf:li><rdf:Description r:Name="Zoë" r:Type="Face"><r:Area a:x=".2" a:y=".3" a:w=".2" a:h=".3"/>
</rdf:Description></rdf:li>
<rdf:li><rdf:Description r:Type="Focus"><r:Area a:x=".5" a:y=".5"/></rdf:Description></rdf:li>
</rdf:Seq></r:RegionList></rdf:Description></r:Regions></rdf:Description></rdf:RDF></x:xmpmeta>
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_write_preserves_the_content_of_an_existing_sidecar(encoding):
    sidecar = Path(f"{save_image()}.xmp")
    sidecar.write_text(COMPACT.format(encoding), encoding)
    sidecar.chmod(0o640)
    write_sidecar("a.jpg", create_rows(Ada=LEFT, Bea=RIGHT))
    tags = read_exiftool_tags(sidecar)
    assert (tags["Rating"], tags["Note"]) == (4, "café & two\nlines")
    assert get_region_names(tags) == ["Zoë", "Bea", None]
    assert "<!-- kept -->" in sidecar.read_text()
    assert sidecar.stat().st_mode & 0o777 == 0o640


def test_write_escapes_names():
    name = "<b>A&B</b>, \"王\"|'x'\x01"
    assert write_sidecar(save_image(), create_rows(**{name: LEFT}))
    assert get_region_names(read_exiftool_tags("a.jpg.xmp")) == [name[:-1] + "\\x01"]
    assert not write_sidecar("a.jpg", create_rows(**{name: LEFT}))
    assert read_regions("a.jpg") == []


@pytest.mark.parametrize(
    "content",
    [
        "",
        COMPACT.format("utf-8")[:400],
        "<notes>mine</notes>",
        COMPACT.format("utf-8").replace("<!-- kept -->", '<!DOCTYPE x [<!ENTITY e "Eve">]>'),
    ],
)
def test_unreadable_sidecar_is_reported_and_unchanged(content):
    Path(f"{save_image()}.xmp").write_text(content)
    for operation in (read_regions, lambda path: write_sidecar(path, create_rows(Ada=RIGHT))):
        with pytest.raises(FacecliError, match=r"a\.jpg\.xmp cannot be read"):
            operation("a.jpg")
    assert Path("a.jpg.xmp").read_text() == content


def test_write_refuses_a_symlinked_sidecar():
    Path("other.xmp").write_text(COMPACT.format("utf-8"))
    Path(f"{save_image()}.xmp").symlink_to("other.xmp")
    with pytest.raises(FacecliError, match="is a link"):
        write_sidecar("a.jpg", create_rows(Ada=RIGHT))
    assert Path("a.jpg.xmp").is_symlink()
    assert Path("other.xmp").read_text() == COMPACT.format("utf-8")
