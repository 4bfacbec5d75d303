"""Name keys, names derived from paths, and names in the output formats."""

import csv
import io
import os
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    copy_files,
    get_photo_counts,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli.names import compute_name_key, is_blank, normalize_name

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
names = st.text(
    st.sampled_from("aAßẞİıσςΣéÅ\u212b\u0301\u0345 _\t\u00a0") | st.characters(codec="utf-8"),  # noqa: RUF001
    max_size=10,
).filter(lambda name: not is_blank(name))


@seeded
@given(names)
def test_name_key_ignores_normal_form_whitespace_and_underscores(name):
    spellings = [
        unicodedata.normalize("NFC", name),
        unicodedata.normalize("NFD", name),
        unicodedata.normalize("NFD", name).casefold(),
        name.replace(" ", "_"),
        name.replace("_", "  "),
        f"\t{name} ",
    ]
    assert {compute_name_key(spelling) for spelling in spellings} == {compute_name_key(name)}


@seeded
@given(names)
def test_name_key_and_normalization_are_idempotent(name):
    assert normalize_name(normalize_name(name)) == normalize_name(name)
    assert compute_name_key(compute_name_key(name)) == compute_name_key(name)


@seeded
@given(names, st.sampled_from("x7é李"))
def test_name_key_distinguishes_an_added_letter(name, letter):
    assert compute_name_key(name + letter) != compute_name_key(name)


@seeded
@given(st.binary(max_size=8))
def test_name_from_any_file_name_is_valid_utf8(raw_bytes):
    name = normalize_name(os.fsdecode(b"A" + raw_bytes))
    assert name.encode().decode() == name


def test_spellings_of_a_name_are_one_person_and_typos_get_a_suggestion():
    run_cli("enroll", get_sample_path("a", 1), "--name", "Zoë Müller")
    run_cli("enroll", get_sample_path("a", 2), "--name", unicodedata.normalize("NFD", "zoë_müller"))
    assert get_photo_counts() == {"Zoë Müller": 2}
    result = run_cli("verify", " ZOË  MÜLLER", get_sample_path("a"))
    assert result.get_column("name") == ["Zoë Müller"]
    for typo in ["Zoe Muller", "Zoë Müler", "zoë"]:
        message = run_expecting_error("verify", typo, get_sample_path("a"))
        assert "did you mean Zoë Müller?" in message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Ada_1": "a1", "Ada (2)": "a2", "Bob": "b1"}, {"Ada": 2, "Bob": 1}),
        ({"Ada": "a1", "Ada copy": "a2", "ada-3": "a3"}, {"Ada": 3}),
        ({"Ada_Lovelace_0001": "a1", "Bob_1": "b1"}, {"Ada_Lovelace": 1, "Bob": 1}),
        ({"s1/1": "a1", "s1/2": "a2", "s2/1": "b1"}, {"s1": 2, "s2": 1}),
        ({"s1": "a1", "s2": "b1"}, {"s1": 1, "s2": 1}),
        ({"emp_1041": "a1", "emp_1042": "b1"}, {"emp_1041": 1, "emp_1042": 1}),
        ({"emp_1041": "a1", "emp_1041_2": "a2", "emp_1042": "b1"}, {"emp_1041": 2, "emp_1042": 1}),
        ({"1041": "a1", "1042": "b1"}, {"1041": 1, "1042": 1}),
        ({"Ada/2024/IMG_1": "a1", "Ada/2025/IMG_1": "a2"}, {"Ada": 2}),
    ],
)
def test_enroll_derives_names_from_files_and_directories(files, expected):
    copy_files({f"in/{name}.png": get_sample_path(*source) for name, source in files.items()})
    run_cli("enroll", "in")
    assert get_photo_counts() == expected
    assert set(run_cli("enroll", "in").get_column("status")) == {"unchanged"}


def test_enroll_keeps_a_later_numbered_name_separate():
    copy_files({"in/emp_1041.png": get_sample_path("a", 1)})
    run_cli("enroll", "in")
    copy_files({"in/emp_1042.png": get_sample_path("b", 1)})
    run_cli("enroll", "in")
    assert get_photo_counts() == {"emp_1041": 1, "emp_1042": 1}


def test_eigenfaces_keeps_numbered_names_separate():
    copy_files(
        {
            f"in/emp_{1041 + index}.png": PEOPLE_DIRECTORY / name / "1.png"
            for index, name in enumerate(PERSON_NAMES)
        }
    )
    run_cli("enroll", "in", "--encoder", "eigenfaces")
    assert list(get_photo_counts()) == [f"emp_{1041 + index}" for index in range(10)]


@pytest.mark.parametrize("pattern", ["IMG_000{}", "DSC0123{}", "PXL_2024010{}_101500", "{}"])
def test_enroll_rejects_camera_file_names_as_person_names(pattern):
    copy_files(
        {
            f"alice/{pattern.format(number)}.png": get_sample_path("a", number)
            for number in (1, 2, 3)
        }
    )
    assert "--name" in run_expecting_error("enroll", "alice")
    run_cli("enroll", "alice", "--name", "Alice")
    assert get_photo_counts() == {"Alice": 3}


def test_enroll_rejects_person_directories_with_only_numbered_files():
    assert "for each person" in run_expecting_error("enroll", *sorted(PEOPLE_DIRECTORY.iterdir()))
    assert not Path("faces.gallery").exists()


def test_csv_marks_names_that_a_spreadsheet_would_evaluate():
    special_names = ["=cmd|'/c calc'!A1", "@Ann", "+44", "007", "1/2", "TRUE"]
    for letter, name in zip("abcdef", special_names):
        run_cli("enroll", get_sample_path(letter, 1), f"--name={name}")
    probes = [get_sample_path(letter, 1) for letter in "abcdef"]
    records = csv.DictReader(io.StringIO(run_cli("identify", *probes, output_format="csv").stdout))
    assert [record["name"] for record in records] == [f"'{name}" for name in special_names]
    assert run_cli("identify", *probes).get_column("name") == special_names


def test_control_characters_in_a_name_are_escaped_in_tsv_and_tables():
    name = "[red]A\x1b[2J\t:x:\nB"
    run_cli("enroll", get_sample_path("a", 1), "--name", name)
    assert run_cli("identify", get_sample_path("a")).get_column("name") == [name]
    escaped = r"[red]A\x1b[2J\t:x:\nB"
    tsv_line = run_cli("identify", get_sample_path("a"), output_format="tsv").stdout
    assert tsv_line.split("\t")[2] == escaped
    assert escaped in run_cli("list", output_format="table").stdout


def test_enroll_rejects_a_blank_name():
    assert "blank" in run_expecting_error("enroll", get_sample_path("a"), "--name", " ")
    assert "blank" in run_expecting_error("enroll", get_sample_path("a"), "--name", "_")
