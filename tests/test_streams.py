"""`watch` on RTSP and RTMP from a real server on loopback, and the units of live reading."""

import json
import os
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from av.device import DeviceInfo
from hypothesis import given, settings
from hypothesis import strategies as st
from support import get_sample_path, run_cli, run_expecting_error, start_cli
from video_support import run_ffmpeg, write_video

from facecli.errors import PhotoError
from facecli.media.video import stream_sources
from facecli.media.video.live import MAX_LATENCY_SECONDS, LatencyEstimator
from facecli.media.video.stream_sources import redact_url

HOST = "127.0.0.1"
SHORT_GOP_H264 = "-c:v libx264 -preset ultrafast -g 40"


class MediaServer:
    """mediamtx, with the RTSP, RTSPS and RTMP listeners only, all on loopback."""

    def __init__(self, exit_stack):
        self._exit_stack = exit_stack
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(3)]
            self.ports = dict(zip(("rtsp", "rtsps", "rtmp"), (s.getsockname()[1] for s in sockets)))
        permissions = [{"action": "publish"}, {"action": "read"}]
        config = {
            **dict.fromkeys(("api", "metrics", "pprof", "playback", "hls", "webrtc", "srt"), False),
            **{f"{scheme}Address": f"{HOST}:{port}" for scheme, port in self.ports.items()},
            "readTimeout": "10m",  # so that the publisher outlasts a frozen server
            "rtspTransports": ["tcp"],
            "rtspEncryption": "optional",
            "rtspServerKey": "key.pem",
            "rtspServerCert": "certificate.pem",
            "authInternalUsers": [
                {"user": "admin", "pass": "s3cret", "permissions": permissions},
                {"user": "any", "permissions": [p | {"path": "public"} for p in permissions]},
            ],
            "paths": {"all_others": {}},
        }
        Path("mediamtx.yml").write_text(json.dumps(config))
        self.process = self._start_process("mediamtx mediamtx.yml")
        self._wait_for_log("[RTMP] listener opened")

    def get_url(self, scheme, path="public", credentials=""):
        return f"{scheme}://{credentials}{HOST}:{self.ports[scheme]}/{path}"

    def publish_video(self, encoder_options, *, seconds=2, scheme="rtsp"):
        """Loop a clip of person-a at the path `public`."""
        write_video("source.mp4", (1, (get_sample_path("a"), 240)))
        run_ffmpeg(
            f"-stream_loop -1 -i source.mp4 -f lavfi -i sine -t {seconds} {encoder_options} "
            "-c:a aac stream.mp4"
        )
        output_options = "-f flv" if scheme == "rtmp" else "-f rtsp -rtsp_transport tcp"
        self._start_process(
            "ffmpeg -nostdin -v error -re -stream_loop -1 -i stream.mp4 -c copy "
            f"{output_options} {self.get_url(scheme)}"
        )
        self._wait_for_log("is publishing")

    def _start_process(self, command):
        process = subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE, text=True)
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.kill)
        return process

    def _wait_for_log(self, text):
        assert any(text in line for line in self.process.stdout)


@pytest.fixture
def certificate():
    """A self-signed certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        f"-out certificate.pem -subj /CN=camera -addext subjectAltName=IP:{HOST}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    return Path("certificate.pem").absolute()


@pytest.fixture
def server(certificate):
    if not (shutil.which("mediamtx") and shutil.which("ffmpeg")):
        pytest.skip("needs mediamtx and ffmpeg")
    with ExitStack() as exit_stack:
        yield MediaServer(exit_stack)


def test_watch_joins_rtmp_between_keyframes(gallery, server):
    server.publish_video(SHORT_GOP_H264, scheme="rtmp")
    assert run_cli("watch", server.get_url("rtmp"), "--once").get_column("name")[-1] == "person-a"


def test_watch_waits_for_a_keyframe_longer_than_the_read_timeout(gallery, server):
    hevc = "-c:v libx265 -preset ultrafast -x265-params log-level=0:keyint=240:scenecut=0"
    server.publish_video(hevc, seconds=12)
    result = run_cli("watch", server.get_url("rtsp"), "--once")
    assert result.get_column("name")[-1] == "person-a"
    assert "Lost" not in result.stderr


def test_watch_gives_no_row_while_the_server_is_frozen(gallery, server):
    server.publish_video("-c:v libx264 -preset superfast -g 10")  # B-frames stay in the decoder
    process = start_cli("watch", server.get_url("rtsp"), "--format", "jsonl")
    while json.loads(process.stdout.readline())["status"] != "match":
        pass
    server.process.send_signal(signal.SIGSTOP)
    assert process.stderr.readline().startswith(b"Lost rtsp://")
    os.set_blocking(process.stdout.fileno(), False)
    assert not process.stdout.read()
    os.set_blocking(process.stdout.fileno(), True)
    server.process.send_signal(signal.SIGCONT)
    assert json.loads(process.stdout.readline())["start"] > 5
    process.terminate()
    assert process.wait() == 0


def test_watch_distinguishes_rtsp_errors_and_verifies_certificates(gallery, server, certificate):
    server.publish_video(SHORT_GOP_H264)
    wrong_password = run_expecting_error("watch", server.get_url("rtsp", "door", "admin:wr0ng@"))
    missing_stream = run_expecting_error("watch", server.get_url("rtsp", "door", "admin:s3cret@"))
    assert "rejected the user name or password" in wrong_password and "wr0ng" not in wrong_password
    assert "no stream at this path" in missing_stream and "s3cret" not in missing_stream
    url = server.get_url("rtsps")
    assert "certificate" in run_expecting_error("watch", url, "--once")
    assert run_cli("watch", url, "--once", env={"SSL_CERT_FILE": certificate}).rows[-1]["name"]


def test_watch_verifies_the_https_certificate_and_host_name(gallery, certificate):
    write_video("door.ts", (2, (get_sample_path("a"), 240)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, "key.pem")
    trusted = {"SSL_CERT_FILE": certificate}
    with ThreadingHTTPServer((HOST, 0), SimpleHTTPRequestHandler) as http_server:
        http_server.socket = context.wrap_socket(http_server.socket, server_side=True)
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        url = f"https://{HOST}:{http_server.server_port}/door.ts"
        assert "certificate" in run_expecting_error("watch", url, "--once")
        other_host = url.replace(HOST, "localhost")
        assert "certificate" in run_expecting_error("watch", other_host, "--once", env=trusted)
        assert run_cli("watch", url, "--once", env=trusted).rows[-1]["name"] == "person-a"
        http_server.shutdown()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://cam.example?user=me@home.example&auth=SECRET", "http://cam.example"),
        ("http://cam.example:81?user=me&auth=SECRET", "http://cam.example:81"),
        ("http://cam.example:81?user=me@home.example&auth=SECRET", "http://***"),
        ("rtsp://admin:12?a=b@cam.example/live", "rtsp://***"),
        ("rtsp://admin:SE@CRET@[::1]:554/live#SECRET", "rtsp://[::1]:554/live"),
        ("rtsp://cam.example/user=a&password=SECRET&x", "rtsp://cam.example/user=a&password=***&x"),
        ("rtsp://admin:SE/CRET@cam.example/live", "rtsp://***"),
        ("rtsp://admin:12/34@cam.example/live", "rtsp://***"),
        ("rtsp://admin:12?34@cam.example/live?a=b", "rtsp://***"),
        ("rtsp://admin:12#34@cam.example/live", "rtsp://***"),
        ("rtsp://admin:[SECRET@cam.example/live", "rtsp://***"),
        ("clips/me@home?.mp4", "clips/me@home?.mp4"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected


SECRETS = st.text("1aж@:/?#[]%&;= \\\t", max_size=8)
HOSTS = st.sampled_from(["cam.example", "cam.example:554", "192.0.2.1:80", "[2001:db8::1]:554"])
SCHEMES = st.sampled_from([*stream_sources.PROTOCOLS_BY_SCHEME, "RTSP", "ftp"])
PATHS = st.sampled_from(["", "/", "/live/1"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)


@seeded
@given(scheme=SCHEMES, user=SECRETS, password=SECRETS, host=HOSTS, path=PATHS)
def test_redact_url_hides_any_unescaped_user_and_password(scheme, user, password, host, path):
    redacted_url = redact_url(f"{scheme}://{user}:{password}@{host}{path}")
    assert redacted_url in (f"{scheme}://{host}{path}", f"{scheme}://***")


@seeded
@given(
    scheme=SCHEMES, host=HOSTS, path=PATHS, prefix=st.sampled_from(["?pwd=", "#"]), secret=SECRETS
)
def test_redact_url_hides_any_query_and_fragment(scheme, host, path, prefix, secret):
    redacted_url = redact_url(f"{scheme}://{host}{path}{prefix}{secret}")
    assert redacted_url in (f"{scheme}://{host}{path}", f"{scheme}://***")


def find_late_frames(arrival_times, *, is_real_time=False):
    """Return the indices of the late frames in a stream whose timestamps state 25 per second."""
    estimator = LatencyEstimator(is_real_time=is_real_time)
    latencies = [
        estimator.estimate_latency(index / 25, arrival, arrival - arrival_times[max(0, index - 1)])
        for index, arrival in enumerate(arrival_times)
    ]
    return [index for index, latency in enumerate(latencies) if latency > MAX_LATENCY_SECONDS]


@pytest.mark.parametrize("is_real_time", [False, True])
def test_latency_estimator_rejects_frames_buffered_during_a_stall(is_real_time):
    arrival_times = [5 if 25 <= index < 125 else index / 25 for index in range(200)]
    late_indices = find_late_frames(arrival_times, is_real_time=is_real_time)
    assert [index for index in late_indices if index > 10] == list(range(25, 94))


def test_latency_estimator_recovers_when_a_paused_source_resumes():
    arrival_times = [index / 25 + 60 * (index >= 25) for index in range(200)]
    assert find_late_frames(arrival_times) == list(range(25, 33))


def test_latency_estimator_skips_the_backlog_of_a_new_connection():
    arrival_times = [max(4, index / 25) for index in range(200)]
    late_indices = find_late_frames(arrival_times, is_real_time=True)
    assert set(range(100)) <= set(late_indices) <= set(range(110))


@pytest.mark.parametrize("actual_frame_rate", [0.5, 5, 60])
def test_latency_estimator_tolerates_synthetic_timestamps(actual_frame_rate):
    assert find_late_frames([index / actual_frame_rate for index in range(500)]) == []


def test_camera_index_selects_each_platforms_device(monkeypatch):
    devices = [
        DeviceInfo("@microphone", "Microphone", False, ["audio"]),
        DeviceInfo("@camera", "Camera", False, ["video"]),
    ]
    monkeypatch.setattr(stream_sources, "enumerate_input_devices", lambda _: devices)
    cameras = [stream_sources.find_camera(0, name) for name in ("linux", "darwin", "win32")]
    assert [(camera.device_format, camera.url) for camera in cameras] == [
        ("v4l2", "/dev/video0"),
        ("avfoundation", "0:none"),
        ("dshow", "video=@camera"),
    ]
    with pytest.raises(PhotoError, match="no camera 1 among the 1 connected"):
        stream_sources.find_camera(1, "win32")
