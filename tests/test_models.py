"""Model downloads, the model cache, network isolation and custom ONNX encoders."""

import shlex
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import (
    CLI_COMMAND,
    PEOPLE_DIRECTORY,
    PERSON_NAMES,
    PROBE_DIRECTORY,
    build_environment,
    copy_files,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    require_program,
    run_cli,
    run_expecting_error,
    start_cli,
)
from video_support import write_video

from facecli.inference.store import SFACE_FILE, YUNET_FILE

COMPARE_ARGUMENTS = ("compare", get_sample_path("a", 1), get_sample_path("a"))
MODEL_FILES = (SFACE_FILE, YUNET_FILE)


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, truncating the first `server.truncation_count` downloads of each."""

    def do_HEAD(self):
        content = self.server.files.get(self.path) or b""
        self.server.request_headers.append(str(self.headers))
        self.send_response(200 if content else 403)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{len(content)}"')
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.server.downloaded_paths.append(self.path)
        content = self.do_HEAD()
        is_truncated = self.server.downloaded_paths.count(self.path) <= self.server.truncation_count
        self.wfile.write(content[:1000] if is_truncated else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(models_directory, shared_directory, monkeypatch, tmp_path):
    """A model hub on loopback, and a cache without downloads."""
    # Compiling takes far longer than downloading, so other tests' compiled models are reused.
    run_cli(*COMPARE_ARGUMENTS)
    compiled_paths = shared_directory.glob("cache/facecli/*.compiled")
    copy_files({Path("cache/facecli", path.name): path for path in compiled_paths})
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.downloaded_paths, server.request_headers, server.truncation_count = [], [], 0
        server.files = {}
        for model in MODEL_FILES:
            content = (models_directory / model.name).read_bytes()
            server.files[f"/{model.repository}/resolve/main/{model.name}"] = content
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.delenv("FACECLI_MODELS")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def copy_models(models_directory, target_directory):
    copy_files({Path(target_directory, m.name): models_directory / m.name for m in MODEL_FILES})


def test_concurrent_first_runs_download_each_file_once(hub):
    processes = [start_cli(*COMPARE_ARGUMENTS) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert len({process.stdout.read() for process in processes}) == 1
    assert run_cli(*COMPARE_ARGUMENTS).stderr == ""
    assert sorted(hub.downloaded_paths) == sorted(hub.files)


def test_corrupt_cache_entries_are_recreated(hub):
    first_result = run_cli(*COMPARE_ARGUMENTS)
    assert "Downloading" in first_result.stderr
    for path in Path("cache/facecli").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    scores = run_cli(*COMPARE_ARGUMENTS).get_column("score")
    assert scores == pytest.approx(first_result.get_column("score"), abs=0.02)


def test_read_only_home_directory_downloads_each_file_once(hub, tmp_path):
    Path("home").mkdir()
    Path("cache").rename("home/.cache")
    for directory in ("home/.cache/facecli", "home/.cache", "home"):
        Path(directory).chmod(0o500)
    Path("tmp").mkdir()
    environment = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "TMPDIR": tmp_path / "tmp"}
    options = {"env": environment, "unprivileged": True}
    run_cli("enroll", PEOPLE_DIRECTORY, **options)
    result = run_cli("inspect-eigenfaces", "--reconstruct", get_sample_path("a"), **options)
    assert "matplotlib" not in result.stderr.lower()
    assert len(hub.downloaded_paths) == 2


@pytest.mark.parametrize("content", [None, b"something else"])
def test_failed_download_suggests_alternatives_and_leaves_no_files(hub, content):
    hub.files = dict.fromkeys(hub.files, content)
    message = run_expecting_error("enroll", PEOPLE_DIRECTORY)
    for expected in (YUNET_FILE.name, SFACE_FILE.name, "--models", "--encoder eigenfaces"):
        assert expected in message
    assert not Path("faces.gallery").exists()
    assert not list(Path("cache").rglob("*.onnx"))


def test_interrupted_download_is_retried_without_a_token_or_telemetry(hub):
    hub.truncation_count = 1
    run_cli(*COMPARE_ARGUMENTS, env={"HF_TOKEN": "hf_secret"})
    assert sorted(hub.downloaded_paths) == sorted([*hub.files] * 2)
    assert not any("hf_secret" in text or "agent/" in text for text in hub.request_headers)


@pytest.mark.parametrize(
    ("byte_range", "expected"),
    [(slice(1000), "truncated at 1,000"), (slice(None, None, -1), "SHA-256")],
)
def test_corrupt_download_error_names_the_cause(hub, byte_range, expected):
    hub.files = {path: content[byte_range] for path, content in hub.files.items()}
    message = run_expecting_error(*COMPARE_ARGUMENTS)
    assert expected in message
    assert "--encoder" not in message  # `compare` has no such option


def test_download_accepts_timeouts_too_large_for_a_socket(hub):
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), 1_500_000_000)
    assert run_cli(*COMPARE_ARGUMENTS, env=timeouts).get_column("status") == ["match"]
    assert sorted(hub.downloaded_paths) == sorted(hub.files)


def test_cached_models_need_no_request(hub, models_directory):
    assert "HF_HUB_OFFLINE" in run_expecting_error(*COMPARE_ARGUMENTS, env={"HF_HUB_OFFLINE": "1"})
    copy_models(models_directory, "cache/facecli")
    assert run_cli(*COMPARE_ARGUMENTS).stderr == ""
    assert hub.request_headers == []


def test_host_program_can_import_the_openvino_converter(models_directory):
    program = """
import sys
import facecli
assert facecli.Recognizer(None).compare(*sys.argv[2:])
assert not [name for name in sys.modules if "telemetry" in name or ".ovc" in name]
sys.modules["openvino_telemetry"] = None  # so that this test sends no telemetry either
import openvino
print(len(openvino.convert_model(sys.argv[1]).outputs))
"""
    arguments = [models_directory / YUNET_FILE.name, *COMPARE_ARGUMENTS[1:]]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments]) == b"12\n"


def test_models_directory_is_validated_and_never_written(models_directory, gallery):
    copy_models(models_directory, "models")
    run_cli(*COMPARE_ARGUMENTS, "--models", "models")
    assert len(list(Path("models").iterdir())) == 2
    Path("models", SFACE_FILE.name).write_bytes(b"other weights")
    assert "SHA-256" in run_expecting_error(*COMPARE_ARGUMENTS, "--models", "models")
    message = run_expecting_error("identify", get_sample_path("a"), "--models", "nowhere")
    assert "nowhere" in message and "--models" in message


def trace_network_calls(*commands):
    """Run `commands` in order, and return the last exit code and every network system call.

    The trace covers native libraries, threads and child processes. `socket` is made to fail, so
    that a regression sends nothing.
    """
    script = " && ".join(shlex.join(map(str, [*CLI_COMMAND, *command])) for command in commands)
    strace_options = (
        "--follow-forks --seccomp-bpf --quiet=all --signal=none --output=trace "
        "--trace=%network --inject=socket:error=EACCES"
    )
    # Telemetry libraries disable themselves if CI is set.
    variables = {"CI": None, "HF_HUB_OFFLINE": None, "HOME": Path("home").absolute()}
    command = ["strace", *strace_options.split(), "sh", "-c", script]
    process = subprocess.run(command, env=build_environment(variables), stdin=subprocess.DEVNULL)
    return process.returncode, Path("trace").read_text()


@require_program("strace")
def test_commands_make_no_network_system_calls():
    Path("home").mkdir()
    write_video("a.mp4", (0.5, (get_sample_path("a"), 240)))
    commands = [
        ("enroll", PEOPLE_DIRECTORY),
        ("verify", "person-a", get_sample_path("a")),
        ("identify", PROBE_DIRECTORY, "a.mp4", "--annotate", "out"),
        COMPARE_ARGUMENTS,
        ("evaluate", PEOPLE_DIRECTORY),
        ("train",),
        ("inspect-eigenfaces",),
        ("rename", "person-a", "Ada"),
        ("remove", "Ada"),
        ("list",),
    ]
    assert trace_network_calls(*commands) == (0, "")
    assert not list(Path("home").rglob("*intel*"))

    # Positive control: FFmpeg's native socket for a stream appears in the trace.
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        exit_code, trace = trace_network_calls(("watch", url))
    assert exit_code == 2
    assert "socket(AF_INET" in trace


def test_gallery_gives_the_same_names_in_every_precision(gallery):
    expected = run_cli("identify", PROBE_DIRECTORY)
    for environment in ({"FACECLI_PRECISION": "f32"}, {"ONEDNN_MAX_CPU_ISA": "AVX2"}):
        result = run_cli("identify", PROBE_DIRECTORY, env=environment)
        assert result.get_column("name") == expected.get_column("name"), environment
        assert result.get_column("score") == pytest.approx(expected.get_column("score"), abs=0.05)


def find_normalization_nodes(graph):
    return [node for node in graph.node if node.op_type in ("Sub", "Mul")][:2]


def export_sface(models_directory, *, has_normalization, dimension_count):
    """Save SFace as a custom encoder, with an orthogonal projection to `dimension_count`."""
    model = onnx.load(models_directory / SFACE_FILE.name)
    graph = model.graph
    if not has_normalization:
        first_convolution = next(node for node in graph.node if node.op_type == "Conv")
        first_convolution.input[0] = graph.input[0].name
        for node in find_normalization_nodes(graph):
            graph.node.remove(node)
    projection = np.linalg.qr(np.random.default_rng(0).normal(size=(dimension_count, 128)))[0].T
    graph.initializer.append(numpy_helper.from_array(projection.astype(np.float32), "projection"))
    graph.node.append(helper.make_node("MatMul", [graph.output[0].name, "projection"], ["output"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("output", 1, [1, dimension_count]))
    onnx.save(model, "custom.onnx")
    return "custom.onnx"


@pytest.mark.parametrize(("has_normalization", "dimension_count"), [(True, 128), (False, 512)])
def test_custom_encoder_is_calibrated_by_the_gallery(
    models_directory, has_normalization, dimension_count
):
    encoder = export_sface(
        models_directory, has_normalization=has_normalization, dimension_count=dimension_count
    )
    person_directory = PEOPLE_DIRECTORY / "person-a"
    result = run_cli("enroll", person_directory, "--name", "person-a", "--encoder", encoder)
    assert "cannot match faces yet" in result.stderr
    assert "at least 5 people" in run_expecting_error("verify", "person-a", get_sample_path("a"))
    run_cli("enroll", PEOPLE_DIRECTORY)
    assert list(get_photo_counts()) == PERSON_NAMES
    probes = [*map(get_sample_path, "abcdefghij"), *map(get_non_mated_path, (1, 2, 3))]
    names = run_cli("identify", *probes).get_column("name")
    assert all(name in (expected, None) for name, expected in zip(names, PERSON_NAMES + [None] * 3))
    assert sum(map(bool, names)) >= 9
    Path(encoder).write_bytes(b"other weights")
    assert "moved or changed" in run_expecting_error("identify", get_sample_path("a"))


def test_custom_encoder_with_one_arithmetic_operation_is_not_normalized_twice(models_directory):
    def compute_scores(encoder):
        gallery_options = "-g", f"{encoder}.gallery"
        run_cli("enroll", PEOPLE_DIRECTORY, "--encoder", encoder, *gallery_options)
        result = run_cli("identify", *map(get_sample_path, "abc"), *gallery_options)
        return result.get_column("score")

    reference_path = export_sface(models_directory, has_normalization=True, dimension_count=128)
    expected = compute_scores(reference_path)
    # SFace starts with Sub and Mul. Replace them with one operation and a batch normalization.
    variants = [("Sub", 127.5, 1 / 128, 0), ("Div", 128, 1, 127.5 / 128)]
    for operation, operand, scale, mean in variants:
        model = onnx.load(reference_path)
        graph = model.graph
        parameters = {"scale": scale, "bias": 0, "mean": mean, "variance": 1}
        graph.initializer.append(numpy_helper.from_array(np.float32(operand), "operand"))
        for name, value in parameters.items():
            graph.initializer.append(numpy_helper.from_array(np.full(3, value, np.float32), name))
        first, second = find_normalization_nodes(graph)
        outputs = second.output[:]
        first.CopyFrom(helper.make_node(operation, [graph.input[0].name, "operand"], ["result"]))
        second.CopyFrom(helper.make_node("BatchNormalization", ["result", *parameters], outputs))
        onnx.save(model, f"{operation}.onnx")
        assert compute_scores(f"{operation}.onnx") == pytest.approx(expected, abs=0.005), operation


def test_enroll_rejects_an_invalid_encoder(models_directory):
    for path in (models_directory / YUNET_FILE.name, get_sample_path("a")):
        message = run_expecting_error("enroll", PEOPLE_DIRECTORY, "--encoder", path)
        assert "not a 112 x 112 face encoder" in message
    message = run_expecting_error("enroll", PEOPLE_DIRECTORY, "--encoder", "eigenface")
    assert "eigenfaces" in message and "ONNX" in message
    assert list(Path().iterdir()) == []
