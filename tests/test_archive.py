"""The archive workflow: group, enroll and identify, and the face index."""

import json
import os
import shutil
import signal
import stat
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import (
    PROBE_DIRECTORY,
    compose_scene,
    copy_files,
    create_image_variants,
    execute_sql,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
    start_cli,
)
from xmp_support import run_exiftool

from facecli.arrays import l2_normalize
from facecli.clustering.agglomerative import cluster_embeddings

# A run with these options fails if it analyzes any file.
WITHOUT_MODELS = ("--models", "missing")


@pytest.fixture
def archive():
    """Write five images of a, four of b, two of c and one of x; map each path to its label."""
    image_counts = {"c": 2, "a": 5, "b": 4}
    samples = [
        (label, number) for label, count in image_counts.items() for number in range(1, count + 1)
    ]
    labels = {"images/x.png": "x"}
    copy_files({"images/x.png": get_non_mated_path()})
    for index, (label, number) in enumerate(samples):
        path = f"images/IMG_{7 * index % 11:04}.png"  # a permutation that interleaves the people
        copy_files({path: get_sample_path(label, number)})
        labels[path] = label
    return labels


def get_group_labels(result, labels):
    """Map each group number to the sorted labels of its faces."""
    group_labels = defaultdict(list)
    for row in result.rows:
        group_labels[row["group"]].append(labels[row["path"]])
    return {group: "".join(sorted(members)) for group, members in group_labels.items()}


def test_group_does_not_depend_on_input_order_job_count_or_index(archive):
    expected = {1: "aaaaa", 2: "bbbb", 3: "cc", None: "x"}
    assert get_group_labels(run_cli("group", "images"), archive) == expected
    assert list(Path().iterdir()) == [Path("images")]
    result = run_cli("group", *archive, "-j", 1, "--index", "index")
    assert get_group_labels(result, archive) == expected
    result = run_cli("group", "images", "--index", "index", "--min-faces", 3, *WITHOUT_MODELS)
    assert get_group_labels(result, archive) == {1: "aaaaa", 2: "bbbb", None: "ccx"}


def test_group_separates_twins_who_are_always_in_the_same_images():
    for number in (1, 3):
        twins = (
            (get_sample_path("d", number), 100, 150, 150),
            (get_sample_path("d", number + 1), 100, 450, 150),
        )
        compose_scene((600, 300), *twins).save(f"twins-{number}.jpg")
    group_numbers = run_cli("group", ".").get_column("group")
    assert set(group_numbers[:2]) == set(group_numbers[2:]) == {1, 2}


def test_group_enroll_and_identify_tag_an_unsorted_archive(archive):
    faces = (get_sample_path("a"), 150, 300, 200), (get_sample_path("b"), 120, 450, 200)
    compose_scene((900, 400), *faces).save("images/both.jpg")
    group_command = ("group", "images", "--index", "index", "--out", "images/who")
    run_cli(*group_command)
    assert "no name yet" in run_expecting_error("enroll", "images/who")
    Path("images/who/group-001").rename("images/who/Grandma")
    assert " 2 groups" in run_cli("enroll", "images/who").stderr
    assert get_photo_counts() == {"Grandma": 6}

    result = run_cli(*group_command)
    assert result.get_column("name").count("Grandma") == 6
    assert set(result.get_column("group")) == {1, 2, None}
    entry_names = sorted(path.name for path in Path("images/who").glob("[!.]*"))
    assert entry_names == ["Grandma", "group-002", "group-003", "index.html"]

    outputs = ("--xmp", "--link", "images/albums")
    for _ in range(2):
        assert len(run_cli("identify", "images", "--index", "index", *outputs).rows) == 14
    expected = {Path(path).name for path, label in archive.items() if label == "a"} | {"both.jpg"}
    assert {path.name for path in Path("images/albums/Grandma").iterdir()} == expected
    assert {path.stem for path in Path("images").glob("*.xmp")} == expected

    run_cli("identify", "images/both.jpg", "--known", get_sample_path("b", 1), *outputs)
    assert "Grandma" in Path("images/both.jpg.xmp").read_text()
    assert Path("images/albums/Grandma/both.jpg").exists()
    assert "named face region" in run_expecting_error(
        "enroll", "images", "--from-tags", "-g", "other"
    )


def test_identify_reports_an_unreadable_sidecar_and_leaves_it_unchanged(gallery):
    copy_files({"a.png": get_sample_path("a"), "b.png": get_sample_path("b")})
    Path("a.png.xmp").write_text("<broken")
    result = run_cli("identify", ".", "--xmp", exit_code=1)
    assert result.get_column("status") == ["match", "error", "match"]
    assert Path("a.png.xmp").read_text() == "<broken"
    assert Path("b.png.xmp").exists()


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
def test_enroll_from_tags_uses_the_face_in_each_named_region():
    faces = (get_sample_path("a"), 220, 200, 200), (get_sample_path("b"), 70, 600, 200)
    compose_scene((800, 400), *faces).save("IMG_1.jpg")
    areas = (("Ada", 0.25, 0.3, 0.7), ("Bob", 0.75, 0.1, 0.25), ("Nobody", 0.55, 0.05, 0.1))
    regions = ",".join(
        f"{{Name={name},Type=Face,Area={{X={x},Y=0.53,W={width},H={height},Unit=normalized}}}}"
        for name, x, width, height in areas
    )
    run_exiftool(f"-RegionInfo={{RegionList=[{regions}]}}", "IMG_1.jpg")
    result = run_cli("enroll", ".", "--from-tags", exit_code=1)
    assert result.get_column("status") == ["enrolled", "enrolled", "no_face"]
    result = run_cli("identify", get_sample_path("a", 1), get_sample_path("b", 1))
    assert result.get_column("name") == ["Ada", "Bob"]


def test_index_gives_the_same_rows_after_file_and_gallery_changes(gallery_per_encoder):
    shutil.copytree(PROBE_DIRECTORY, "in")
    compose_scene((200, 200)).save("in/empty.jpg")

    def assert_same_rows(*options):
        command = ("identify", "in", "--top", 3)
        assert run_cli(*command, "--index", "index", *options).stdout == run_cli(*command).stdout

    assert_same_rows()
    assert stat.S_IMODE(Path("index").stat().st_mode) == 0o600
    [(max_bytes,)] = execute_sql("SELECT max(length(faces)) FROM contents", gallery="index")
    assert max_bytes < 4 * 2000  # group.png has four faces

    Path("in/group.png").rename("in/moved.png")
    Path("in/stranger-1.png").unlink()
    run_cli("remove", "person-d")
    assert_same_rows(*WITHOUT_MODELS)

    original_status = Path("in/person-a.png").stat()
    copy_files({"in/person-a.png": get_sample_path("b", 1)})
    os.utime("in/person-a.png", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert_same_rows()
    for table in ("files", "contents"):
        assert execute_sql(f"SELECT count(*) FROM {table}", gallery="index") == [(14,)]


def test_index_follows_the_encoder_and_refuses_foreign_or_damaged_files(gallery, monkeypatch):
    command = ("identify", PROBE_DIRECTORY)
    with monkeypatch.context() as patch:
        patch.setenv("FACECLI_INDEX", "index")
        run_cli(*command)
    assert Path("index").exists()
    run_cli("train", "--encoder", "eigenfaces")
    assert run_cli(*command, "--index", "index").stdout == run_cli(*command).stdout
    gallery_content = gallery.read_bytes()
    assert "not a facecli index" in run_expecting_error(*command, "--index", gallery)
    assert gallery.read_bytes() == gallery_content
    execute_sql("UPDATE contents SET faces = x'0102030405'", gallery="index")
    assert "delete it" in run_expecting_error(*command, "--index", "index")


def test_index_keeps_an_interrupted_runs_results_and_serves_concurrent_runs(gallery):
    create_image_variants("in", 250)
    command = ("identify", "in", "--index", "index")
    process = start_cli(*command, "--format", "jsonl", "-j", 1)
    first_row = json.loads(process.stdout.readline())
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    result = run_cli("identify", first_row["path"], "--index", "index", *WITHOUT_MODELS)
    assert result.rows == [first_row]
    processes = [start_cli(*command) for _ in range(2)]
    outputs = {process.communicate()[0].decode() for process in processes}
    assert outputs == {run_cli(*command, *WITHOUT_MODELS, output_format="tsv").stdout}


def test_summary_orders_files_by_capture_date(gallery):
    images = {"1.jpg": ("a", None, 9), "2.jpg": ("a", 1, 2), "3.jpg": ("b", None, 5)}
    for path, (label, number, day) in images.items():
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:05:0{day} 10:00:00"
        resize_face(get_sample_path(label, number)).save(path, exif=exif)
    first, second = run_cli("identify", ".", get_non_mated_path(), "--summary").rows
    assert (first["name"], first["count"]) == ("person-a", 2)
    assert (first["first_path"], first["last_path"]) == ("./2.jpg", "./1.jpg")
    assert first["first_taken"] == "2024-05-02T10:00:00"
    assert second["last_taken"] == "2024-05-05T10:00:00"


@pytest.mark.parametrize("seed", range(2))
def test_cluster_embeddings_recovers_identities_of_unbalanced_sizes(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(400), [900, 60, *rng.integers(1, 5, 398)]))
    centers = rng.normal(size=(400, 128))
    vectors = l2_normalize(centers[labels] + 0.6 * rng.normal(size=(len(labels), 128)))
    clusters = cluster_embeddings(vectors, [set() for _ in labels], 0.5, 2).members
    cluster_labels = sorted(tuple(set(labels[indices])) for indices in clusters)
    assert cluster_labels == [(label,) for label in range(400)]
