"""`watch` on a paced pipe and on a stream served on loopback, and `verify --batch`."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path

import pytest
from support import get_non_mated_path, get_sample_path, run_cli, run_expecting_error, start_cli
from video_support import FRAME_RATE, encode_jpegs, write_video

MATED_SCENE = (2, (get_sample_path("a"), 240))
NON_MATED_SCENE = (2, (get_non_mated_path(), 240))


def stream_frames(frames, pipe):
    """Write encoded `frames` at `FRAME_RATE`, as a camera would, until `pipe` closes."""
    with suppress(OSError, ValueError), pipe:
        for frame in frames:
            pipe.write(frame)
            pipe.flush()
            time.sleep(1 / FRAME_RATE)


def read_row(process):
    return json.loads(process.stdout.readline())


def test_watch_gives_one_row_per_person_in_a_file(gallery):
    write_video("door.mp4", NON_MATED_SCENE, MATED_SCENE, (6, (get_non_mated_path(2), 240)))
    rows = run_cli("watch", "door.mp4").rows
    assert [row["name"] for row in rows] == [None, "person-a", None]
    assert rows[1]["start"] == pytest.approx(2, abs=0.2)
    assert rows[1]["end"] < 3  # reported within a second of the clip's time
    assert datetime.fromisoformat(rows[0]["clock"]).tzinfo
    assert run_cli("watch", "door.mp4", "--once").get_column("name") == [None, "person-a"]
    assert run_cli("watch", "door.mp4", "--once", "--only", "person-b", exit_code=1).stdout == ""
    stream = b"".join(encode_jpegs(NON_MATED_SCENE, MATED_SCENE))
    assert run_cli("watch", "-", stdin=stream).get_column("name") == [None, "person-a"]


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)]
)
def test_watch_reloads_the_gallery_and_exits_cleanly_on_a_signal(gallery, signal_number, exit_code):
    process = start_cli("watch", "-", "--format", "jsonl")
    threading.Thread(
        target=stream_frames, args=(cycle(encode_jpegs(MATED_SCENE)), process.stdin), daemon=True
    ).start()
    assert read_row(process)["name"] == "person-a"
    run_cli("remove", "person-a")
    assert read_row(process)["status"] == "unknown"
    process.send_signal(signal_number)
    assert (process.wait(), process.stderr.read().strip()) == (exit_code, b"")


def test_watch_gives_a_row_for_small_frames_on_a_pipe_that_stays_open(gallery):
    frames = encode_jpegs(MATED_SCENE, quality=50)
    assert sum(map(len, frames)) < 500_000
    process = start_cli("watch", "-", "--once", "--format", "jsonl")
    with suppress(BrokenPipeError):  # the process exits at its first match
        os.write(process.stdin.fileno(), b"".join(frames))
    assert read_row(process)["name"] == "person-a"
    assert process.wait() == 0


@pytest.mark.parametrize("written_fraction", [0, 0.5])
def test_watch_waits_while_the_gallery_is_overwritten(gallery, written_fraction):
    run_cli("rename", "person-a", "Ada", "-g", shutil.copy(gallery, "new.gallery"))
    content = Path("new.gallery").read_bytes()
    process = start_cli("watch", "-", "--format", "jsonl")
    frames = cycle(encode_jpegs(MATED_SCENE))
    threading.Thread(target=stream_frames, args=(frames, process.stdin), daemon=True).start()
    assert read_row(process)["name"] == "person-a"
    gallery.write_bytes(content[: round(written_fraction * len(content))])
    assert process.stderr.readline().startswith(b"Waiting for a readable gallery.")
    gallery.write_bytes(content)
    while (name := read_row(process)["name"]) != "Ada":
        assert name == "person-a"
    process.terminate()
    assert process.wait() == 0


def test_watch_reconnects_and_redacts_the_password(gallery):
    connections = [encode_jpegs(MATED_SCENE), encode_jpegs((2, (get_sample_path("b"), 240)))]
    connections[0][5] = connections[0][5][:100]  # a rejected packet does not end the connection

    class CameraRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if connections else 503)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
            frames = connections.pop(0) if connections else []
            stream_frames((part % (len(frame), frame) for frame in frames), self.wfile)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), CameraRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        redacted_url = f"http://127.0.0.1:{server.server_port}/video"
        url = redacted_url.replace("//", "//admin:s3cret@") + "?pwd=s3cret"
        process = start_cli("watch", url, "--once", "--only", "person-b", "--format", "jsonl")
        stdout, stderr = process.communicate()
        message = run_expecting_error("watch", url)
        server.shutdown()
    assert (process.returncode, json.loads(stdout)["path"]) == (0, redacted_url)
    assert stderr.decode() == f"Lost {redacted_url}; reconnecting.\n"
    assert redacted_url in message
    assert "s3cret" not in message


def test_watch_once_exits_with_143_on_sigterm(gallery):
    process = start_cli("watch", "-", "--once", "--format", "csv")
    assert process.stdout.readline().endswith(b"start,end,time,clock\n")
    process.terminate()
    assert process.wait() == 143


def test_watch_rejects_invalid_sources(gallery):
    assert "no such file" in run_expecting_error("watch", "missing.mp4")
    assert "URL scheme file is not one of" in run_expecting_error("watch", "file:///door.mp4")
    assert "camera" in run_expecting_error("watch", "97")


def test_verify_reads_an_image_from_stdin(gallery):
    result = run_cli("verify", "person-a", "-", stdin=get_sample_path("a").read_bytes())
    assert result.get_column("path") == ["-"]
    run_cli("verify", "person-a", "-", stdin=get_non_mated_path().read_bytes(), exit_code=1)
    assert "empty" in run_expecting_error("verify", "person-a", "-")


def test_verify_batch_gives_the_same_row_as_a_single_verification(gallery):
    batch = run_cli("verify", "--batch", stdin=f"person-a\t{get_sample_path('a')}\n".encode())
    assert batch.rows == run_cli("verify", "person-a", get_sample_path("a")).rows


def test_verify_batch_gives_one_row_per_line(gallery):
    process = start_cli("verify", "--batch", "--format", "jsonl")

    def request_status(line):
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()
        return read_row(process)["status"]

    claim = f"person-a\t{get_sample_path('a')}"
    lines = [
        f"\ufeff{claim}\r",
        f"person-b\t{get_sample_path('a')}",
        "",
        "no tab",
        "\tx",
        "person-a\tmissing\0.jpg",
        f"x{claim}",
    ]
    assert list(map(request_status, lines)) == ["match", "no_match"] + ["error"] * 5
    run_cli("remove", "person-a")
    assert request_status(claim) == "error"
    assert (process.communicate()[0], process.returncode) == (b"", 0)
