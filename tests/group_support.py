"""The archive from which facecli 2.0.0 wrote tests/fixtures/v2-groups, and its crops."""

from pathlib import Path

from support import compose_scene, copy_files, get_sample_path


def create_archive():
    """Write three images each of persons a to d, and two that show both a and b."""
    copy_files({f"images/{p}{n}.png": get_sample_path(p, n) for p in "abcd" for n in (1, 2, 3)})
    for n in (4, 5):
        faces = (get_sample_path("a", n), 70, 70, 80), (get_sample_path("b", n), 70, 210, 80)
        compose_scene((280, 160), *faces).save(f"images/pair{n}.png")


def list_crops(directory="who"):
    """Map each subdirectory to the sorted file stems of its crops' source images."""
    return {
        path.name: " ".join(sorted(crop.stem.rpartition("-")[0] for crop in path.rglob("*.jpg")))
        for path in Path(directory).glob("[!.]*/")
    }


def find_crop(stem, directory="who"):
    [path] = Path(directory).rglob(f"{stem}-*.jpg")
    return path
