"""Properties of the escaping of user text in TSV, CSV, JSON Lines, XML and a terminal."""

import csv
import io
import json
import re
import unicodedata
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from hypothesis import example, given, settings
from hypothesis import strategies as st

from facecli import formatting

SPECIAL_CHARACTERS = "\t\r\n\x00\x1b\x7f\x85\u2028\u202e\udce9\uffff\\\"',; =+-@\uff1d0/nx"
BIDIRECTIONAL_CONTROLS = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
# A file name can also contain surrogates, such as U+DCE9, which stand for undecodable bytes.
texts = st.lists(
    st.one_of(st.sampled_from([*SPECIAL_CHARACTERS, "None"]), st.characters(codec="utf-8")),
    max_size=12,
).map("".join)
text_rows = st.lists(texts, min_size=1, max_size=4)


def is_unsafe_in_terminal(character):
    return (
        unicodedata.category(character) in ("Cc", "Zl", "Zp")
        or unicodedata.bidirectional(character) in BIDIRECTIONAL_CONTROLS
    )


def unescape_tsv_cell(cell):
    return re.sub(
        r"\\(x..|u....|.)", lambda match: match[0].encode().decode("unicode_escape"), cell
    )


@seeded
@given(texts)
def test_terminal_text_has_no_control_characters_and_safe_text_is_unchanged(text):
    escaped = formatting.escape_control_characters(text)
    assert not any(map(is_unsafe_in_terminal, escaped))
    assert escaped.encode().decode() == escaped
    if "\udce9" not in text and not any(map(is_unsafe_in_terminal, text)):
        assert escaped == text


@seeded
@given(text_rows)
def test_tsv_line_round_trips(cells):
    line = formatting.format_tsv_line(cells)
    assert line.splitlines() == [line[:-1]]
    assert [unescape_tsv_cell(cell) for cell in line[:-1].split("\t")] == cells


@seeded
@given(
    st.integers(1, 3).flatmap(
        lambda column_count: st.lists(
            st.tuples(*[texts | st.none() | st.integers()] * column_count), max_size=3
        )
    )
)
@example([["Ada", 5], ["Bob", None]])
def test_tsv_fast_path_equals_formatting_each_line(rows):
    assert formatting.format_tsv_lines(rows) == "".join(map(formatting.format_tsv_line, rows))


@seeded
@given(text_rows)
def test_csv_line_keeps_its_cells_and_adds_only_apostrophes(cells):
    [parsed] = csv.reader(io.StringIO(formatting.format_csv_line(cells), newline=""))
    assert len(parsed) == len(cells)
    for parsed_cell, cell in zip(parsed, cells):
        if re.sub("[\t\r\n]", "", cell).isprintable():
            assert parsed_cell.replace("'", "") == cell.replace("'", "")


@seeded
@given(text_rows, st.sampled_from(",;\t"))
def test_csv_cell_is_never_a_formula_with_any_separator(cells, separator):
    line = formatting.format_csv_line(["path", *cells])
    for row in csv.reader(io.StringIO(line, newline=""), delimiter=separator):
        assert not [cell for cell in row if cell.lstrip().startswith(FORMULA_PREFIXES)]


@seeded
@given(texts)
def test_json_line_round_trips_and_is_safe_in_a_terminal(text):
    line = formatting.format_json_line({"name": text})
    assert json.loads(line.encode()) == {"name": text}
    assert not any(map(is_unsafe_in_terminal, line.removesuffix("\n")))


@seeded
@given(texts)
def test_xml_text_round_trips_through_a_parser(text):
    sanitized = formatting.sanitize_xml_text(text)
    assert (ElementTree.fromstring(f"<a>{escape(sanitized)}</a>").text or "") == sanitized
