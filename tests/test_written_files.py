"""Generated images are written atomically, replace no user file, and are skipped as input."""

import errno
import io
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from support import (
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    copy_files,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    resize_face,
    run_cli,
    run_expecting_error,
)

from facecli import Box, FacecliError, Recognizer, Row
from facecli.export.annotate import annotate_image
from facecli.media import files, provenance


def test_annotate_colors_boxes_by_status_and_overwrites_no_input(gallery):
    sources = {"in/one/door.png": get_sample_path("a"), "in/two/door.png": get_non_mated_path()}
    copy_files(sources)
    run_cli("identify", "in", "--annotate", "in/one")
    assert all(Path(path).read_bytes() == source.read_bytes() for path, source in sources.items())
    run_cli("identify", *sources, "--annotate", "out")
    images = [np.asarray(Image.open(path), int) for path in Path("out").glob("door-*.jpg")]
    green_minus_red = [image[..., 1] - image[..., 0] for image in images]
    green_fractions = sorted((difference > 60).mean() for difference in green_minus_red)
    red_fractions = sorted((difference < -60).mean() for difference in green_minus_red)
    assert green_fractions[0] == red_fractions[0] == 0
    assert min(green_fractions[1], red_fractions[1]) > 0.02


def count_distinct_annotations(names):
    """Annotate one image under each of `names`, and count the distinct results."""
    contents = set()
    with Recognizer() as recognizer:
        for old_name, name in pairwise(["person-a", *names]):
            recognizer.rename(old_name, name)
            list(recognizer.identify(get_sample_path("a"), annotate=name))
            contents |= {path.read_bytes() for path in Path(name).iterdir()}
    return len(contents)


def test_annotate_draws_a_distinct_glyph_for_each_accent(gallery):
    assert count_distinct_annotations(["Zoe", "Zoë", "Zoé", "Zoő"]) == 4


def test_annotate_into_the_input_directory_is_idempotent(gallery):
    copy_files({"in/door.png": get_sample_path("a")})
    for _ in range(2):
        assert len(run_cli("identify", "in", "--annotate", "in/annotated").rows) == 1
    assert len(list(Path("in/annotated").iterdir())) == 1


def test_discovery_skips_annotated_copies_by_marker_and_not_by_name(gallery):
    copy_files(
        {"in/door.png": get_sample_path("a"), "in/one/real-0123456789.jpg": get_sample_path("b")}
    )
    paths = ["in/door.png", "in/one/real-0123456789.jpg"]
    for directory in ("in/one", "in", "in"):
        assert run_cli("identify", "in", "--annotate", directory).get_column("path") == paths
    copy = next(Path("in").glob("door-*.jpg")).rename("in/renamed.jpg")
    assert run_cli("identify", "in").get_column("path") == paths
    assert run_cli("identify", copy).get_column("path") == [str(copy)]


def test_enroll_and_identify_skip_generated_figures():
    shutil.copytree(PEOPLE_DIRECTORY, ".", dirs_exist_ok=True)
    run_cli("enroll", ".")
    for _ in range(2):
        run_cli("inspect-eigenfaces", "--reconstruct", get_sample_path("a"))
    assert {Path(path).parts[0] for path in run_cli("enroll", ".").get_column("path")} == set(
        PERSON_NAMES
    )
    assert list(get_photo_counts()) == PERSON_NAMES
    assert "Skipped 6 files that facecli made" in run_cli("identify", "eigenfaces").stderr


def test_full_disk_leaves_no_partial_copy_and_rerun_replaces_a_truncated_one(gallery):
    command = ("identify", get_sample_path("a"), "--annotate", "out")
    run_cli("identify", get_sample_path("a"))  # fills the model cache before the size limit
    assert "Cannot write out/person-a-" in run_expecting_error(*command, max_file_bytes=3000)
    assert list(Path("out").iterdir()) == []
    run_cli(*command)
    [copy] = Path("out").iterdir()
    content = copy.read_bytes()
    for length in (3000, 0):
        copy.write_bytes(content[:length])
        run_cli(*command)
        assert copy.read_bytes() == content


@pytest.mark.parametrize("is_link", [False, True])
def test_figure_replaces_neither_a_user_file_nor_a_symlink_target(gallery, is_link):
    user_path = Path("user.png" if is_link else "eigenfaces/eigenfaces.png")
    copy_files({user_path: get_sample_path("a"), "eigenfaces/other.png": get_sample_path("b")})
    if is_link:
        Path("eigenfaces/eigenfaces.png").symlink_to("../user.png")
    assert "eigenfaces.png is" in run_cli("inspect-eigenfaces", exit_code=2).stderr
    assert user_path.read_bytes() == get_sample_path("a").read_bytes()
    assert Path("eigenfaces/eigenfaces.png").is_symlink() == is_link


def test_annotated_copy_keeps_the_color_profile_and_drops_exif(gallery):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Example"
    resize_face(get_sample_path("a")).save("a.jpg", icc_profile=profile, exif=exif)
    run_cli("identify", "a.jpg", "--annotate", "out")
    [copy] = map(Image.open, Path("out").iterdir())
    assert (copy.info["icc_profile"], dict(copy.getexif())) == (profile, {})


def test_annotate_draws_cjk_names_with_a_system_font(gallery):
    if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", ":lang=ja|ko"]):
        pytest.skip("the system has no CJK font")
    # The names have equal lengths, so missing-glyph boxes would make the images identical.
    assert count_distinct_annotations(["王伟", "李娜", "ゆき", "민준", "서연"]) == 5


def test_annotate_image_treats_pixels_and_bytes_equally_and_does_not_modify_its_input():
    rows = [Row("<image>", "match", "Ada", box=Box(20, 40, 140, 160))]
    image, content = resize_face(get_sample_path("a")), io.BytesIO()
    image.save(content, "PNG")
    copies = [annotate_image(rows, image, Path("out")) for image in (image, content.getvalue())]
    assert copies[0].read_bytes() == copies[1].read_bytes()
    assert copies[0].name.startswith("_image_-")
    assert image == resize_face(get_sample_path("a"))


def test_create_video_file_is_atomic_and_adds_the_marker():
    path, header_bytes = Path("out/clip.mp4"), b"\0\0\0\x14ftypisom\0\0\2\0isom"
    with pytest.raises(FacecliError, match="No space"), files.create_video_file(path) as partial:
        partial.write_bytes(header_bytes)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list(Path("out").iterdir()) == []
    for _ in range(2):
        with files.create_video_file(path) as partial:
            partial.write_bytes(header_bytes)
    assert provenance.parse_marker(path.read_bytes()) == "annotated"
    path.write_bytes(header_bytes)
    with pytest.raises(FacecliError, match="not replaced"), files.create_video_file(path):
        pass
