"""Terminal output, help, logging, and the modules that a command imports."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from support import (
    CLI_COMMAND,
    PEOPLE_DIRECTORY,
    PROBE_DIRECTORY,
    copy_files,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli import __version__
from facecli.cli.main import cli
from facecli.cli.tables import MAX_RICH_ROW_COUNT, print_table

TERMINAL_WIDTH = 80


def run_in_pty(*arguments):
    """Return everything that the command writes to a terminal, without escape sequences."""
    parent_descriptor, child_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(TERMINAL_WIDTH)}
    command = [*CLI_COMMAND, *map(str, arguments)]
    output = b""
    with subprocess.Popen(
        command, stdout=child_descriptor, stderr=child_descriptor, env=environment
    ):
        os.close(child_descriptor)
        with suppress(OSError):  # Linux raises EIO once the command has exited
            while chunk := os.read(parent_descriptor, 4096):
                output += chunk
    os.close(parent_descriptor)
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output.decode())


def run_with_table(*arguments, exit_code=0):
    """Return the command's table, after checking that it fits the terminal and has no None."""
    table = run_cli(*arguments, output_format="table", exit_code=exit_code).stdout
    assert max(map(len, table.splitlines())) <= TERMINAL_WIDTH
    assert "None" not in table
    return table


def test_terminal_shows_progress_tables_and_summaries():
    output = run_in_pty("enroll", PEOPLE_DIRECTORY)
    assert re.search(r"Enrolling .* \d+/50 .* left", output)
    assert "Enrolled 50 photos of 10 people" in output
    run_cli("rename", "person-a", "[red]:smile:")
    output = run_in_pty("identify", PROBE_DIRECTORY)
    assert re.search(r"photo +status +name +score", output)
    assert re.search(r"match +\[red\]:smile: +0\.\d{4}", output)
    assert re.search(r"14 photos in .*: 13 faces named, 4 unknown", output)
    assert "10 people, 50 photos; yunet and sface; thresholds" in run_in_pty("list")


def test_tables_fit_80_columns_and_keep_file_names_whole(gallery, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(TERMINAL_WIDTH))
    path = "a-long-directory-name/" * 4 + "2019/IMG_0001.png"
    copy_files({path: get_sample_path("a")})
    table = run_with_table("identify", path, "missing.jpg", "--top", 3, exit_code=1)
    assert re.search(r"…/.*2019/IMG_0001.png +match +person-a", table)
    assert "no such file or directory" in table
    assert re.search(r"IMG_0001.png +match +person-a", run_with_table("verify", "person-a", path))
    assert re.search(r"person-a +1 +….*IMG_0001.png", run_with_table("identify", path, "--summary"))
    assert re.search(r"before +after", run_with_table("train"))
    table = run_with_table("evaluate", PEOPLE_DIRECTORY)
    assert re.search(r"verification accuracy +\d+(\.\d+)?%", table)


def test_long_table_formats_cells_like_a_short_one(capsys):
    print_table(["name", "time", "score"], [("Ada", None, 1 / 3)] * (MAX_RICH_ROW_COUNT + 1))
    assert capsys.readouterr().out.splitlines()[-1].split() == ["Ada", "0.3333"]


def test_verbose_logs_to_stderr_and_leaves_stdout_unchanged(gallery):
    default = run_cli("identify", get_sample_path("a"))
    verbose = run_cli("identify", get_sample_path("a"), "--verbose")
    assert (default.stderr, verbose.stdout) == ("", default.stdout)
    assert re.search(r"\d+ ms facecli\.api\.base: .*gallery=faces.gallery", verbose.stderr)
    assert "Loading the encoder sface" in verbose.stderr
    assert "person-a.png: faces=1" in verbose.stderr


def test_option_ranges_are_usage_errors(gallery):
    for flag, value in [("--top", 0), ("--threshold", 2), ("--threshold", "nan"), ("--pick", "x")]:
        message = run_expecting_error("identify", get_sample_path("a"), flag, value)
        assert f"Invalid value for '{flag}'" in message


def test_version_and_help_are_printed():
    assert run_cli("--version", output_format=None).stdout == f"facecli {__version__}\n"
    for name in cli.commands:
        help_text = run_cli(name, "--help", output_format=None).stdout
        assert re.search(rf"Examples?:\n +facecli {name}", help_text)
    assert "Usage" in run_cli(output_format=None, exit_code=2).stderr


def test_shell_completion_lists_commands():
    request = {"_FACECLI_COMPLETE": "bash_complete", "COMP_WORDS": "facecli id", "COMP_CWORD": 1}
    assert run_cli(output_format=None, env=request).stdout == "plain,identify\n"
    script = run_cli(output_format=None, env={"_FACECLI_COMPLETE": "bash_source"}).stdout
    assert "complete -o" in script


def list_imported_modules(*arguments):
    report = run_cli(*arguments, output_format=None, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    return set(re.findall(r"\| +(\w+)", report))


def test_help_imports_no_heavy_library():
    libraries = {"click", "numpy", "PIL", "rich", "cv2", "openvino"}
    assert list_imported_modules("--help") & libraries == {"click"}


@pytest.mark.parametrize("command", [("verify", "person-a"), ("identify",)])
def test_matching_imports_no_training_plotting_or_video_library(gallery_per_encoder, command):
    run_cli(*command, get_sample_path("a"))  # fills the compiled model cache
    libraries = {"numpy", "sklearn", "scipy", "matplotlib", "onnx", "rich", "av"}
    assert list_imported_modules(*command, get_sample_path("a")) & libraries == {"numpy"}
