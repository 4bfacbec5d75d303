"""Enrolling from rosters, as spreadsheet programs save them."""

from pathlib import Path

import pytest
from support import copy_files, get_photo_counts, get_sample_path, run_cli, run_expecting_error

from facecli import FacecliError
from facecli.enrollment.inputs import read_roster


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('name,photo\n"King, Zoë",images/a.png\nBob,images/b.png\n', "utf-8"),
        (
            "sep=;\r\nStaff;;\r\n\r\nId;Photo ;Name\r\n"
            "1;images\\a.png;King, Zoë\r\n;;\r\n2; images\\b.png ;Bob\r\n",
            "utf-8-sig",
        ),
        ("Name\tPhoto\rKing, Zoë\timages/a.png\rBob\timages/b.png", "utf-16"),
    ],
)
def test_roster_is_read_in_each_spreadsheet_dialect(text, encoding):
    copy_files(
        {"staff/images/a.png": get_sample_path("a"), "staff/images/b.png": get_sample_path("b")}
    )
    Path("staff/Roster.CSV").write_bytes(text.encode(encoding))
    assert run_cli("enroll", "staff/Roster.CSV").get_column("name") == ["King, Zoë", "Bob"]


def test_roster_with_nul_padding_is_read_under_an_ascii_locale():
    copy_files({"a.png": get_sample_path("a")})
    Path("r.csv").write_text("name,photo\nZoë\0\0,a.png\n")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_cli("enroll", "r.csv", env=ascii_locale).get_column("name") == ["Zoë"]


def test_corrected_roster_relabels_and_a_malformed_one_names_the_cause():
    copy_files({"a.png": get_sample_path("a")})
    for name in ("Bob", "Ada"):
        Path("r.csv").write_text(f"name,photo\n{name},a.png\n")
        run_cli("enroll", "r.csv")
    assert get_photo_counts() == {"Ada": 1}
    for content, cause in (
        ("name,photo\nZoë,a.png".encode("cp1252"), "CSV UTF-8"),
        (b"Ada,a.png", "no header"),
        (b"name,photo\nKing, Ada,a.png", "Line 2"),
        (b"name,photo\nAda,", "no photo for Ada"),
        (b'name,photo\n"Ada\nKing",a.png', "line break"),
    ):
        Path("r.csv").write_bytes(content)
        assert cause in run_expecting_error("enroll", "r.csv")


def test_enroll_joins_first_and_last_name_columns():
    copy_files({"a.png": get_sample_path("a"), "b.png": get_sample_path("b")})
    Path("r.csv").write_text("Last Name,First Name,Photo\nKing,Ada,a.png\nByron,Ada,b.png\n")
    assert run_cli("enroll", "r.csv").get_column("name") == ["Ada King", "Ada Byron"]


@pytest.mark.parametrize(
    ("header", "cells", "expected_name"),
    [
        ("FirstName,last_name", " Mary Ann , van Dyke", "Mary Ann van Dyke"),
        ("Surname,Given-Name", "King,", "King"),
        ("First,Last", ",", ""),
        ("Name,Surname", "Ada,King", "Ada King"),
        ("Name,Surname", "Kingsley,King", "Kingsley King"),
        ("Name,Surname", "Ada King,KING", "Ada King"),
        ("Name,First name", "King,Ada", "Ada King"),
        ("Name,First name", '"King, Ada",Ada', "King, Ada"),
        ("Name,First name,Last name", "Lady Lovelace,Ada,King", "Lady Lovelace"),
        ("Name,First name,Last name", ",Ada,King", "Ada King"),
        ("Full name,Last name", "Lady Lovelace,King", "Lady Lovelace"),
    ],
)
def test_read_roster_builds_the_full_name(header, cells, expected_name):
    Path("r.csv").write_text(f"{header},photo\n{cells},a.png\n")
    assert read_roster(Path("r.csv")) == [(expected_name, "a.png")]


@pytest.mark.parametrize(
    ("header", "cause"),
    [("first name,class,photo", "no header"), ("first,last,Last,photo", "two columns named")],
)
def test_read_roster_refuses_missing_or_repeated_name_columns(header, cause):
    Path("r.csv").write_text(f"{header}\nAda,King,a.png\n")
    with pytest.raises(FacecliError, match=cause):
        read_roster(Path("r.csv"))
