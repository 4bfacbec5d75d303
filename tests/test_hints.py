"""Messages name arguments in the library, and only the running command's flags in a command."""

import ast
import re

import pytest
from support import (
    PROBE_DIRECTORY,
    PROJECT_ROOT,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli import FacecliError, Recognizer
from facecli.cli.main import cli

GROUP_IMAGE = PROBE_DIRECTORY / "group.png"
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]+")


def list_flags(command_name):
    return {flag for parameter in cli.commands[command_name].params for flag in parameter.opts}


def test_library_names_arguments_where_the_command_shows_flags(gallery):
    reason = Recognizer().verify("person-a", GROUP_IMAGE).reason
    assert "`pick`" in reason and "`face`" in reason and "--" not in reason
    [row] = run_cli("verify", "person-a", GROUP_IMAGE, exit_code=3).rows
    assert FLAG_PATTERN.findall(row["reason"]) == ["--pick", "--face"]
    with pytest.raises(FacecliError, match=r"Recognizer\.train\(encoder='eigenfaces'\)"):
        Recognizer().enroll(get_sample_path("a"), name="Ada", encoder="eigenfaces")
    assert "`facecli train --encoder eigenfaces`" in run_expecting_error(
        "enroll", get_sample_path("a"), "--name", "Ada", "--encoder", "eigenfaces"
    )


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_flag"),
    [
        (["identify", get_sample_path("a"), "--known", GROUP_IMAGE], 2, "--pick"),
        (["compare", GROUP_IMAGE, get_sample_path("a")], 3, "--pick"),
        (["group", get_sample_path("a"), "--models", "."], 2, "--models"),
    ],
)
def test_command_suggests_only_its_own_flags(arguments, exit_code, expected_flag):
    flags = set(FLAG_PATTERN.findall(run_cli(*arguments, exit_code=exit_code).stderr))
    assert expected_flag in flags
    assert flags <= list_flags(arguments[0])


def test_library_strings_contain_no_literal_flags():
    all_flags = set().union(*map(list_flags, cli.commands))
    occurrences = []
    for path in (PROJECT_ROOT / "facecli").rglob("*.py"):
        # The group page is a stored file, whose instructions quote complete commands.
        if path.parent.name == "cli" or path.name == "group_page.py":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                flags = all_flags.intersection(FLAG_PATTERN.findall(str(node.value)))
                occurrences += [f"{path.name}:{node.lineno} {flag}" for flag in flags]
    assert occurrences == []
