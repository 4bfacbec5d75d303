"""The memory budget, the pixel limits, and the Pillow settings of a host program."""

import io
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import pytest
from PIL import Image
from support import compose_scene, get_sample_path, run_cli

from facecli.errors import PhotoError
from facecli.media import memory_budget
from facecli.media.image import open_image

LOW_MEMORY_SCRIPT = """
import resource, sys
from facecli.errors import PhotoError
from facecli.media.image import DecodedImage
content = open(sys.argv[1], "rb").read()
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 30_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    DecodedImage(content)
except PhotoError as error:
    print(error)
"""
HOST_SETTINGS_SCRIPT = """
import sys, warnings
from PIL import Image

def get_settings():
    pillow_filters = [entry for entry in warnings.filters if "PIL" in repr(entry)]
    return Image.MAX_IMAGE_PIXELS, Image.core.get_block_size(), pillow_filters

Image.MAX_IMAGE_PIXELS = 1000
expected_settings = get_settings()
import facecli
recognizer = facecli.Recognizer(None)
for path in sys.argv[1:]:
    assert len(recognizer.detect(path)) == 1, path
assert get_settings() == expected_settings
"""


def encode_empty_png(side, color_type):
    """Return a PNG file that declares `side` x `side` pixels and has no pixel data."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, color_type, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def test_identify_rejects_each_color_type_above_its_pixel_limit(gallery):
    cases = {"gray": (23000, 0, 500), "color": (17000, 2, 260), "transparent": (14000, 6, 160)}
    for label, (side, color_type, _) in cases.items():
        Path(f"{label}.png").write_bytes(encode_empty_png(side, color_type))
    rows = run_cli("identify", *(f"{label}.png" for label in cases), exit_code=1).rows
    for row, (*_, max_megapixels) in zip(rows, cases.values(), strict=True):
        assert f"limit of {max_megapixels} megapixels" in row["reason"]


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "JPEG"])
def test_failed_allocation_is_not_reported_as_damage(image_format):
    Image.new("RGB", (4000, 3000), "gray").save("large", image_format, progressive=True, method=0)
    process = subprocess.run(
        [sys.executable, "-c", LOW_MEMORY_SCRIPT, "large"], capture_output=True
    )
    assert b"not enough free memory" in process.stdout, process


def test_open_image_blocks_until_other_thread_releases_budget(monkeypatch):
    Image.new("RGB", (1000, 1000)).save(file := io.BytesIO(), "PNG")
    monkeypatch.setattr(memory_budget, "MEMORY_BUDGET_BYTES", 10_000_000)
    is_waiting, has_opened = threading.Event(), threading.Event()
    original_wait = memory_budget._condition.wait

    def signal_and_wait(timeout):
        is_waiting.set()
        return original_wait(timeout)

    def open_in_thread():
        with open_image(file.getvalue()):
            has_opened.set()

    monkeypatch.setattr(memory_budget._condition, "wait", signal_and_wait)
    with open_image(file.getvalue()):
        with open_image(file.getvalue()):
            assert not is_waiting.is_set()  # a thread never waits for its own reservation
        threading.Thread(target=open_in_thread, daemon=True).start()
        assert is_waiting.wait(60)
        assert not has_opened.is_set()
    assert has_opened.wait(memory_budget.RESERVATION_TIMEOUT_SECONDS / 2)


def test_open_image_releases_budget_after_decoding_error():
    with pytest.raises(PhotoError), open_image(encode_empty_png(1000, 2)):
        pass
    assert memory_budget._reserved_bytes_by_thread[threading.get_ident()] == 0


def test_library_reads_images_above_host_pixel_limit_and_leaves_host_settings():
    paths = [f"image.{extension}" for extension in ("jpg", "png", "tif", "avif", "gif")]
    for path in paths:
        compose_scene((320, 240), (get_sample_path("a"), 100, 160, 120)).save(path)
    subprocess.run([sys.executable, "-c", HOST_SETTINGS_SCRIPT, *paths], check=True)
