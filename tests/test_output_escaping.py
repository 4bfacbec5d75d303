"""Property tests: any text stays text in sidecars, on the group page and in file names."""

import os
import unicodedata
from html.parser import HTMLParser
from itertools import islice
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from urllib.parse import unquote_to_bytes, urlsplit
from xml.etree import ElementTree

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from facecli import Box, Row
from facecli.clustering.group_page import PageContent, Tile, render_page
from facecli.export.albums.entries import generate_entry_names, get_album_name
from facecli.export.ownership import Ownership
from facecli.export.sidecars import SidecarWriter
from facecli.formatting import escape_control_characters
from facecli.gallery.identity import GalleryIdentity
from facecli.names import is_blank, normalize_name
from facecli.xmp import rdf
from facecli.xmp.image_tags import read_regions

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
SYNTAX_TOKENS = [
    *"<>&\"'/\\|:*?#%.,; \t\r\n\x01\x7f\x85\u2028\u202e\ufffe\uffff",
    *("]]>", "<!--", "&amp;", "%2F", "..", "{0}", "</h3><script>", "javascript:", "CON", "nul."),
    os.fsdecode(b"\xe9"),  # a file name's byte that is not valid UTF-8
]
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
TEXTS = st.lists(st.sampled_from(SYNTAX_TOKENS) | CHARACTERS, min_size=1, max_size=8).map("".join)
LONG_TEXTS = st.builds(lambda text, count: text * count, TEXTS, st.sampled_from([1, 1, 100]))
FILE_NAMES = LONG_TEXTS.map(lambda text: text.replace("/", "")).filter(lambda t: t.strip("."))
PERSON_NAMES = LONG_TEXTS.filter(lambda text: not is_blank(text)).map(normalize_name)


class PageParser(HTMLParser):
    """Collects a page's structure, its attribute values by name, and its text."""

    def __init__(self, content):
        super().__init__()
        self.structure, self.attributes, self.text = [], {}, ""
        self.feed(content.decode())

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))
        for name, value in attributes:
            self.attributes.setdefault(name, []).append(value)

    def handle_data(self, data):
        self.text += data


def parse_page(directory, file_name, person_name):
    tiles = {
        name: [Tile(f"{name}/{file_name}", None, file_name)] for name in ("group-001", directory)
    }
    content = PageContent(tiles, [("group-001", directory)], {"group-001": person_name}, [], 0)
    return PageParser(render_page(Path("who", directory), content))


def assert_portable_file_name(name):
    assert 0 < len(name.encode()) <= 255
    assert PureWindowsPath(name).name == name
    assert not set(name) & set('<>:"/\\|?*')
    assert not any(unicodedata.category(character) == "Cc" for character in name)
    assert name == name.strip(". ")
    assert name.partition(".")[0].rstrip().upper() not in ("CON", "NUL", "PRN", "AUX", "COM1")


@settings(SEEDED, max_examples=60)
@given(name=PERSON_NAMES)
@example(name='<b>A&B</b> "王" ]]>')
def test_sidecar_is_well_formed_and_stable_for_any_name(name):
    with TemporaryDirectory(dir=".") as directory:
        path, sidecar_path = f"{directory}/a.png", Path(directory, "a.png.xmp")
        Image.new("L", (40, 40)).save(path)
        rows, ownership = (
            [Row(path, "match", name, box=Box(5, 5, 20, 20))],
            Ownership(GalleryIdentity()),
        )
        SidecarWriter().write_image(path, rows, ownership)
        content = sidecar_path.read_bytes()
        # Expat is independent of the library that wrote the file.
        [element] = ElementTree.fromstring(content).iter(rdf.expand_name("mwg-rs:Name"))
        assert element.text and len(element) == 0
        if name.isprintable():
            assert element.text == name
        SidecarWriter().write_image(path, rows, ownership)
        assert sidecar_path.read_bytes() == content
        assert read_regions(path) == []  # the tag is still recognized as generated


@SEEDED
@given(directory=FILE_NAMES, file_name=FILE_NAMES, person_name=PERSON_NAMES)
def test_render_page_keeps_its_structure_and_urls_for_any_names(directory, file_name, person_name):
    page = parse_page(directory, file_name, person_name)
    assert page.structure == parse_page("Ada", "a.jpg", "Bea").structure
    assert set(page.attributes["alt"]) == {escape_control_characters(file_name)}
    assert escape_control_characters(directory) in page.text
    assert f"Probably {escape_control_characters(person_name)}" in page.text
    urls = [urlsplit(url) for url in page.attributes["src"]]
    assert not any(url.scheme or url.netloc or url.query or url.fragment for url in urls)
    paths = {os.fsdecode(unquote_to_bytes(url.path)) for url in urls}
    assert paths == {f"group-001/{file_name}", f"{directory}/{file_name}"}


@SEEDED
@given(first_name=PERSON_NAMES, second_name=PERSON_NAMES)
@example(first_name="a/b", second_name="a:b")
def test_get_album_name_is_portable_and_distinct(first_name, second_name):
    assume(first_name != second_name)
    assert_portable_file_name(get_album_name(first_name))
    assert get_album_name(first_name) != get_album_name(second_name)


@SEEDED
@given(stem=FILE_NAMES)
def test_generate_entry_names_is_portable_distinct_and_keeps_the_suffix(stem):
    names = list(islice(generate_entry_names(f"/images/{stem}.jpg"), 3))
    assert len(set(names)) == 3
    for name in names:
        assert_portable_file_name(name)
        assert name.endswith(".jpg")
