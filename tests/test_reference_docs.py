"""The examples and the schemas in the reference pages, compared with the real behavior."""

import re
from pathlib import Path

import pytest
from support import PROJECT_ROOT
from test_docs import DOCS_DIRECTORY, find_code_blocks, run_shell

from facecli.gallery.schema import GALLERY_FORMAT
from facecli.pipeline.index import INDEX_FORMAT


@pytest.mark.parametrize("page", ["gallery.md", "methods.md", "models.md", "formats.md"])
def test_first_example_prints_the_documented_output(page, models_directory):
    Path("sample_gallery").symlink_to(PROJECT_ROOT / "sample_gallery")
    Path("models").symlink_to(models_directory)
    script, expected, *_ = find_code_blocks((DOCS_DIRECTORY / page).read_text())
    assert run_shell("set -eo pipefail\n" + script) == expected


@pytest.mark.parametrize("database_format", [GALLERY_FORMAT, INDEX_FORMAT], ids=lambda f: f.noun)
def test_formats_page_names_every_table_and_column(database_format):
    page_text = (DOCS_DIRECTORY / "formats.md").read_text()
    section = page_text.split(f"\n## {database_format.noun.title()}\n")[1].split("\n## ")[0]
    schema = " ".join(database_format.schemas[database_format.version])
    identifiers = set(re.findall(r"\b[a-z_]+\b", schema))
    assert identifiers - set(re.findall(r"`(\w+)`", section)) == set()
