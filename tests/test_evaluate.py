"""Tests of the evaluate command, by cross-validation and with a pairs file."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    copy_files,
    get_sample_path,
    run_cli,
    run_expecting_error,
)

from facecli import Recognizer
from facecli.evaluation.evaluate import HEADER_LINE
from facecli.evaluation.pairs import read_pairs
from facecli.matching.fitting.cross_validation import split_folds
from facecli.training.dataset import LabeledPath


def read_scores(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def build_pairs_text():
    lines = ["2\t10"]
    for number in (1, 3):
        lines += [f"{name}\t{number}\t{number + 1}" for name in PERSON_NAMES]
        lines += [
            f"{name}\t{number}\t{PERSON_NAMES[index - 1]}\t5"
            for index, name in enumerate(PERSON_NAMES)
        ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(("encoder", "min_accuracy"), [("sface", 0.97), ("eigenfaces", 0.85)])
def test_evaluate_directory_reports_rates_without_creating_gallery(encoder, min_accuracy):
    [result] = run_cli("evaluate", PEOPLE_DIRECTORY, "--encoder", encoder).rows
    assert (result["people"], result["photos"], result["unusable_photos"]) == (10, 50, 0)
    assert min(result["accuracy"], result["rank1"], 1 - result["equal_error_rate"]) >= min_accuracy
    assert result["strangers_named"] == result["named_wrong"] == 0
    assert result["missed_at_false_match_rate"]["0.0001"] is None  # too few comparisons
    assert sorted(path.name for path in Path().rglob("*")) == [
        "det.png",
        "evaluation",
        "scores.png",
    ]


def test_evaluate_lists_mislabeled_and_faceless_images():
    shutil.copytree(PEOPLE_DIRECTORY, "people")
    copy_files({"people/person-a/wrong.png": get_sample_path("b")})
    Image.new("RGB", (200, 200), "gray").save("people/person-c/blank.png")
    [result] = run_cli("evaluate", "people").rows
    assert [row["path"] for row in result["unusable"]] == ["people/person-c/blank.png"]
    assert result["least_alike"][0]["photo"] == "people/person-a/wrong.png"
    assert all(name in str(result["most_confused"][0]) for name in ("person-a", "person-b"))
    assert 0.9 < result["rank1"] <= 50 / 52  # both count as failures


def test_read_pairs_accepts_bom_crlf_and_spaces():
    images = [LabeledPath(path.parent.name, str(path)) for path in PEOPLE_DIRECTORY.glob("*/*")]
    text = build_pairs_text()
    windows_text = "\ufeff" + text.replace("\n", "\r\n")
    spaced_text = text.replace("\t", " ").replace("\n", " \n\n")
    results = []
    for variant in (text, windows_text, spaced_text):
        Path("pairs.txt").write_bytes(variant.encode())
        results.append(read_pairs(Path("pairs.txt"), images))
    assert len(results[0]) == 40
    assert results[0] == results[1] == results[2]


def test_evaluate_pairs_follows_lfw_protocol():
    Path("pairs.txt").write_text(build_pairs_text())
    Path("scores.csv").write_text(HEADER_LINE + "an earlier run\n")
    options = ("--pairs", "pairs.txt", "--scores", "scores.csv")
    [result] = run_cli("evaluate", PEOPLE_DIRECTORY, *options).rows
    rows = read_scores("scores.csv")
    assert [row["label"] for row in rows] == 2 * (10 * ["1"] + 10 * ["0"])
    paths = [str(get_sample_path("a", number)) for number in (1, 2)]
    assert [rows[0]["probe"], rows[0]["reference"]] == paths
    [comparison] = run_cli("compare", *paths).rows
    assert float(rows[0]["score"]) == pytest.approx(comparison["score"], abs=2e-3)
    assert (result["accuracy"], result["genuine_trials"], result["impostor_trials"]) == (1, 20, 20)


def test_evaluate_tsv_rounds_rates_to_six_significant_digits():
    mated_lines = ["person-a\t1\t2", "person-b\t1\t2", "person-c\t1\t2"]
    non_mated_lines = [f"person-a\t1\t{name}\t1" for name in ("person-b", "person-c", "person-d")]
    Path("pairs.txt").write_text("\n".join(["2\t3", *(mated_lines + non_mated_lines) * 2]) + "\n")
    shutil.copytree(PEOPLE_DIRECTORY, "people")
    Image.new("L", (200, 200)).save("people/person-c/2.png")  # 1 pair in 6 has no face
    result = run_cli("evaluate", "people", "--pairs", "pairs.txt", output_format="tsv")
    assert "accuracy\t0.833333" in result.stdout.splitlines()


def test_evaluate_pairs_counts_faceless_image_as_error():
    shutil.copytree(PEOPLE_DIRECTORY, "people")
    Image.new("RGB", (200, 200), "gray").save("people/person-a/1.png")
    Path("pairs.txt").write_text(build_pairs_text())
    assert run_cli("evaluate", "people", "--pairs", "pairs.txt").get_column("accuracy") == [38 / 40]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2\t10\n", "", "does not start with"),
        ("2\t10\n", "3\t10\n", "declares 60"),
        ("person-a\t1\t2", "person-a\t1\t9", "Line 2 of pairs.txt refers to image 9"),
        ("person-a\t1\t2", "person-a", "Line 2 of pairs.txt is not a pair"),
    ],
)
def test_evaluate_pairs_reports_malformed_file(old, new, cause):
    Path("pairs.txt").write_text(build_pairs_text().replace(old, new, 1))
    assert cause in run_expecting_error("evaluate", PEOPLE_DIRECTORY, "--pairs", "pairs.txt")


def test_evaluate_scores_file_reproduces_rates_and_keeps_names_as_text():
    name = '=SUM(1,2) "Zoë"'
    sources = {
        f"people/{letter}/{number}.png": get_sample_path(letter, number)
        for letter in "bcd"
        for number in (1, 2, 3)
    }
    sources |= {f"people/{name}/{number}.png": get_sample_path("b", number) for number in (4, 5)}
    copy_files(sources)
    Image.new("RGB", (200, 200), "gray").save("people/c/blank.png")
    output = run_cli("evaluate", "people", "--scores", "new/scores.csv")
    [result], rows = output.rows, read_scores("new/scores.csv")
    assert {row["probe_name"] for row in rows} == {"b", "c", "d", "'" + name}
    assert [row["probe"] for row in rows if not row["score"]] == ["people/c/blank.png"]
    is_accepted = {"0": [], "1": []}
    for row in rows:
        assert row["label"] == str(int(row["probe_name"] == row["reference_name"]))
        is_accepted[row["label"]].append(float(row["score"] or "-inf") >= float(row["threshold"]))
    assert len(is_accepted["1"]) == result["genuine_trials"] == 12
    assert len(is_accepted["0"]) == result["impostor_trials"] == 11 * 3
    assert 1 - np.mean(is_accepted["1"]) == pytest.approx(result["missed"])
    assert np.mean(is_accepted["0"]) == result["impostors_accepted"] == 5 / 33


def test_evaluate_scores_does_not_replace_another_file():
    Path("roster.csv").write_text("name,photo\n")
    for path in ("roster.csv", "."):
        error = run_expecting_error("evaluate", PEOPLE_DIRECTORY, "--scores", path)
        assert "is not a scores file" in error
    assert Path("roster.csv").read_text() == "name,photo\n"


def test_evaluate_rejects_too_few_people():
    copy_files({"people/Ada/1.png": get_sample_path("a"), "people/Bob/1.png": get_sample_path("b")})
    assert "needs 3 people" in run_expecting_error("evaluate", "people")


@pytest.mark.parametrize("encoder", ["sface", "eigenfaces"])
def test_evaluate_identification_rates_equal_those_of_identify(encoder):
    shutil.copytree(PEOPLE_DIRECTORY, "people")
    copy_files({"people/person-a/wrong.png": get_sample_path("b")})
    images = np.array(sorted(Path("people").glob("*/*")))
    outcomes = {"named_right": [], "named_wrong": [], "strangers_named": []}
    for fold in split_folds(
        np.unique([path.parent.name for path in images], return_inverse=True)[1]
    ):
        recognizer = Recognizer(None)
        copy_files(
            {f"fold-{fold.non_mated_probes[0]}" / path: path for path in images[fold.enrolled]}
        )
        recognizer.enroll(f"fold-{fold.non_mated_probes[0]}/people", encoder=encoder, force=True)
        for row in recognizer.identify(list(images[fold.mated_probes])):
            outcomes["named_right"].append(row.name == Path(row.path).parent.name)
            outcomes["named_wrong"].append(row.name not in (None, Path(row.path).parent.name))
        outcomes["strangers_named"] += map(
            bool, recognizer.identify(list(images[fold.non_mated_probes]))
        )
    [result] = run_cli("evaluate", "people", "--encoder", encoder).rows
    assert result["named_right"] < 1
    assert {rate: result[rate] for rate in outcomes} == {
        rate: np.mean(flags) for rate, flags in outcomes.items()
    }
