"""The commands, recipes and examples in the documentation, run as they are written."""

import csv
import inspect
import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest
from liveness_support import write_liveness_model, write_print
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    PROBE_DIRECTORY,
    PROJECT_ROOT,
    build_environment,
    copy_files,
    get_non_mated_path,
    get_sample_path,
    require_program,
    run_cli,
)
from video_support import write_video

from facecli import Recognizer, Row
from facecli.types import ReasonCode

DOCS_DIRECTORY = PROJECT_ROOT / "docs"
README_PATH = PROJECT_ROOT / "README.md"
SPECIAL_CHARACTERS_PATH = "photos/a\tb\\n é\n.png"
SCORE_TOLERANCE = 0.03  # covers the difference between int8, bf16 and f32 inference
PTY_RUNNER_CODE = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"


def find_code_blocks(text):
    return re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)


def run_shell(script, **variables):
    environment = build_environment({"HOME": Path.cwd(), "LC_ALL": "C"} | variables)
    return subprocess.check_output(["bash", "-c", script], env=environment, text=True)


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def run_recipe(heading, page="scripting.md", prelude="", **variables):
    """Run the first code block under `heading` in bash, and return its standard output."""
    section = (DOCS_DIRECTORY / page).read_text().split(f"# {heading}\n")[1]
    return run_shell(prelude + find_code_blocks(section)[0], **variables)


def tokenize_output(text):
    """Split terminal output into words and decimal numbers, without styles or elapsed times."""
    plain_text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]| in [0-9.]+ s", "", text)
    return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in plain_text.split()]


def assert_console_examples(page_path):
    """Run the commands of the page's `console` blocks in a terminal, and compare their output."""
    blocks = re.findall(r"```console\n(.*?)```", page_path.read_text(), re.DOTALL)
    examples = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n)*)", "".join(blocks), re.MULTILINE)
    assert examples
    for command, expected in examples:
        # With `exit`, bash holds the terminal open, so the last command cannot receive SIGHUP.
        script = f"set -o pipefail; {command}; exit"
        output = subprocess.check_output(
            [sys.executable, "-c", PTY_RUNNER_CODE, "bash", "-c", script],
            stdin=subprocess.DEVNULL,
            env=build_environment({"TERM": "dumb", "COLUMNS": 80}),
            text=True,
        )
        # Standard error and a pipeline's last command write to the terminal in either order.
        actual_lines, expected_lines = (
            sorted(filter(None, map(tokenize_output, text.splitlines())), key=is_summary_line)
            for text in (output, expected)
        )
        assert actual_lines == [
            pytest.approx(words, abs=SCORE_TOLERANCE) for words in expected_lines
        ], command


def is_summary_line(words):
    """Return whether a tokenized line is a sentence, which a command writes to standard error."""
    return str(words[-1]).endswith(".")


def list_heading_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def sample_directory():
    Path("sample_gallery").symlink_to(PROJECT_ROOT / "sample_gallery")


@pytest.fixture
def images(gallery):
    copy_files(
        {
            "photos/1/x.png": get_sample_path("d"),
            "photos/2/x.png": PROBE_DIRECTORY / "group.png",
            SPECIAL_CHARACTERS_PATH: get_sample_path("d", 1),
        }
    )


def test_readme_examples_print_the_documented_output(sample_directory):
    assert_console_examples(README_PATH)
    [python_code] = re.findall(r"```python\n(.*?)```", README_PATH.read_text(), re.DOTALL)
    names = [line.split()[0] for line in run_python(python_code).splitlines()]
    assert names == ["person-d", "None", "person-i", "person-h"]


@pytest.mark.parametrize("page", ["corrections.md", "redaction.md", "scripting.md", "tags.md"])
def test_console_examples_print_the_documented_output(page, gallery, sample_directory):
    assert_console_examples(DOCS_DIRECTORY / page)


def test_redaction_python_example_keeps_one_person(gallery, sample_directory):
    code = find_code_blocks((DOCS_DIRECTORY / "redaction.md").read_text())[-1]
    assert run_python(code) == "['person-d']\n"


def test_door_check_recipe_handles_each_exit_code(gallery):
    write_liveness_model()
    outputs = [run_recipe("Checking one photo", "door.md", name="person-a")]
    probes = [get_sample_path("a"), write_print(get_sample_path("a")), get_non_mated_path()]
    for probe in [*probes, PROBE_DIRECTORY / "group.png"]:
        copy_files({"door.jpg": probe})
        outputs.append(run_recipe("Checking one photo", "door.md", name="person-a"))
    assert [output.split()[0] for output in outputs] == ["the", "open", "that", "that", "look"]


def test_print0_recipe_copies_one_persons_images(images):
    run_recipe("One person's photos", name="person-d")
    copied_paths = sorted(str(path.relative_to("found")) for path in Path("found").rglob("*.png"))
    assert copied_paths == ["photos/1/x.png", "photos/2/x.png", SPECIAL_CHARACTERS_PATH]


def test_sorting_recipe_copies_each_image_for_each_matched_person(images):
    run_recipe("Sorting photos by person")
    assert {str(path) for path in Path("sorted").rglob("*.png")} == {
        *(f"sorted/person-{letter}/photos/2/x.png" for letter in "dhi"),
        *(f"sorted/person-d/{path}" for path in ("photos/1/x.png", SPECIAL_CHARACTERS_PATH)),
    }


def test_attendance_recipe_lists_present_and_absent_people(images):
    run_recipe("An attendance CSV")
    rows = read_csv_rows("attendance.csv")
    present_names = {row["name"] for row in rows if row["status"] == "match"}
    assert present_names == {"person-d", "person-h", "person-i"}
    assert Path("absent.txt").read_text().split() == sorted(set(PERSON_NAMES) - present_names)


def test_video_examples_list_tracks_durations_and_absent_people(gallery):
    write_video(
        "lesson.mp4",
        (1, (get_sample_path("a"), 130), (get_sample_path("b"), 350)),
        (1, (get_non_mated_path(), 130)),
    )
    assert_console_examples(DOCS_DIRECTORY / "video.md")
    assert run_recipe("Attendance from a clip", "video.md").split() == PERSON_NAMES[2:]
    durations = [(row["name"], row["seconds"]) for row in read_csv_rows("attendance.csv")]
    assert durations == [("person-a", "1.0"), ("person-b", "1.0")]


def test_door_camera_recipe_opens_only_for_a_match(gallery):
    write_liveness_model()
    paths = get_non_mated_path(), get_sample_path("a"), write_print(get_sample_path("b"))
    scenes = [(1.2, (path, 240)) for path in paths]
    output = run_recipe("A door camera", "door.md", camera=write_video("door.mp4", *scenes))
    assert output == "ring the bell\nopen for person-a\nring the bell\n"


def test_badge_reader_recipe_opens_only_for_a_match(gallery):
    write_liveness_model()
    copy_files({"door.jpg": get_sample_path("a")})
    Path("badges").write_text("person-b\nperson-a\nnobody\n")
    lines = run_recipe("A badge reader", "door.md", "exec <badges\n").splitlines()
    assert lines == ["stay shut: no_match", "open", "stay shut: error"]


def test_archive_example_creates_albums_and_sidecars():
    shutil.copytree(PEOPLE_DIRECTORY, "Pictures")
    script = find_code_blocks((DOCS_DIRECTORY / "archives.md").read_text())[0]
    assert script in find_code_blocks(README_PATH.read_text())
    run_shell("set -e\n" + script)
    assert len({link.resolve().parent for link in Path("albums/Grandma").iterdir()}) == 1
    assert len(list(Path("Pictures").rglob("*.xmp"))) == 5


@require_program("jq")
def test_jq_recipe_prints_only_unknown_faces(images):
    [unknown_row] = [row for row in run_cli("identify", "photos").rows if not row["name"]]
    expected = {"path": unknown_row["path"], "box": unknown_row["box"]}
    assert json.loads(run_recipe("Unknown faces with jq")) == expected


@require_program("parallel")
def test_parallel_recipe_gives_the_rows_of_one_process(images, gallery):
    gallery.chmod(0o400)
    expected = run_cli("identify", "photos", output_format="tsv").stdout
    assert run_recipe("A large batch with GNU parallel") == expected


def test_python_examples_print_the_documented_output(sample_directory):
    code, expected, camera_code = find_code_blocks((DOCS_DIRECTORY / "python.md").read_text())
    assert run_python(code) == expected
    write_video("a.mp4", (0.1, (get_sample_path("a"), 240)))
    camera_code = camera_code.replace("VideoCapture(0)", "VideoCapture('a.mp4')")
    assert run_python(camera_code).count("person-a") == 2


def test_readme_first_command_needs_no_model_files(sample_directory):
    command = re.search(r"facecli identify sample_gallery.*", README_PATH.read_text())[0]
    names = [line.split("\t")[2] for line in run_shell(command, FACECLI_MODELS="").splitlines()]
    assert names[4:] == [*PERSON_NAMES, "", "", ""]


def test_command_reference_matches_the_help_text():
    command = [sys.executable, DOCS_DIRECTORY / "make_commands.py"]
    expected = subprocess.check_output(command, text=True)
    assert (DOCS_DIRECTORY / "commands.md").read_text() == expected


def test_python_page_lists_every_method_with_its_parameters():
    text = (DOCS_DIRECTORY / "python.md").read_text()
    documented = {
        name: re.findall(r"\w+", parameters)
        for name, parameters in re.findall(r"^\| `(\w+)\((.*?)\)`", text, re.MULTILINE)
    }
    assert documented == {
        name: list(inspect.signature(method).parameters)[1:]
        for name, method in inspect.getmembers(Recognizer, inspect.isfunction)
        if not name.startswith("_")
    }


def test_scripting_page_lists_every_row_field_status_and_reason_code():
    documented_names = set(re.findall(r"`(\w+)`", (DOCS_DIRECTORY / "scripting.md").read_text()))
    codes = {code for literal in get_args(ReasonCode) for code in get_args(literal)}
    assert {"match", "spoof"} <= codes
    assert (codes | {field.name for field in fields(Row)}) - documented_names == set()


def test_relative_links_resolve():
    pages = [*PROJECT_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")]
    for page in [*pages, PROJECT_ROOT / "sample_gallery" / "README.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target_path = page.parent / target if target else page
            assert target_path.exists(), (page, target)
            assert not anchor or anchor in list_heading_anchors(target_path), (page, target, anchor)


def test_encoder_example_works_as_a_single_new_module():
    shutil.copytree(PROJECT_ROOT / "facecli", "facecli")
    code = find_code_blocks((DOCS_DIRECTORY / "development.md").read_text())[0]
    Path("facecli/embedding/pattern.py").write_text(code)
    probes = get_sample_path("a", 1), get_non_mated_path()
    options = "--known", PEOPLE_DIRECTORY, "--encoder", "pattern"
    # A new interpreter imports the copy of the package.
    result = run_cli("identify", *probes, *options, env={"PYTHONPATH": Path.cwd()})
    assert result.get_column("name") == ["person-a", None]
