"""Loaders for each network. The graph builders are imported only on a cache miss."""

import hashlib
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from facecli.arrays import FloatArray, l2_normalize
from facecli.errors import ModelError
from facecli.inference.runtime import Graph, Network, compile_graph, has_bf16, load_compiled_model
from facecli.inference.store import SFACE_FILE, YUNET_FILE, ModelStore
lazy from facecli.inference.onnx_graph import build_custom_graph, build_liveness_graph
lazy from facecli.inference.sface_graph import build_sface_graph, extract_sface_layers
lazy from facecli.inference.yunet_graph import build_yunet_graph

Shape = tuple[int, int]  # height and width, in pixels

GRAPH_CACHE_VERSION = 9  # Increment it when a graph builder or the activation ranges change.
# Between the int8 and float outputs for a synthetic image, on which they differ more than on a
# face. A lower cosine means that this CPU's int8 kernels saturate.
MIN_INT8_COSINE = 0.95
ACTIVATION_RANGES_PATH = Path(__file__).with_name("sface_ranges.npy")


def load_yunet(store: ModelStore, height: int, width: int) -> Network:
    """Load YuNet for refinement, in f32, because bf16's rounding degrades the landmarks."""
    return Network(_load_compiled_yunet(store.read_model(YUNET_FILE), (height, width), "f32"))


def load_yunet_by_shape(store: ModelStore, shapes: Iterable[Shape]) -> dict[Shape, Network]:
    """Return YuNet for each input shape, in bf16 where that is faster. Each loads on first use."""
    content = store.read_model(YUNET_FILE)
    precision = "bf16" if _get_precision() == "auto" and has_bf16() else "f32"
    return {
        shape: Network(_load_compiled_yunet(content, shape, precision), precision, preload=False)
        for shape in shapes
    }


def _load_compiled_yunet(content: memoryview, shape: Shape, precision: str) -> memoryview:
    return load_compiled_model(
        f"{GRAPH_CACHE_VERSION} {YUNET_FILE.sha256} {shape} {precision}",
        lambda: compile_graph(build_yunet_graph(content, *shape), precision),
    )


def load_sface(store: ModelStore) -> Network:
    """Load SFace, with its dense layers in int8 on x86-64 unless FACECLI_PRECISION is f32.

    Raises:
        ModelError: The model file is unavailable, or FACECLI_PRECISION is invalid.
    """
    uses_int8 = _get_precision() == "auto" and platform.machine().lower() in ("x86_64", "amd64")
    precision = "bf16" if uses_int8 and has_bf16() else "f32"  # of the remaining layers
    compiled_model = load_compiled_model(
        f"{GRAPH_CACHE_VERSION} {SFACE_FILE.sha256} {uses_int8} {precision}",
        lambda: _compile_sface(store.read_model(SFACE_FILE), precision, uses_int8=uses_int8),
    )
    network = Network(compiled_model, precision)
    # Validate the file while the network loads, so that a cache hit does not hide a corrupt file.
    store.read_model(SFACE_FILE)
    return network


def _compile_sface(content: memoryview, precision: str, *, uses_int8: bool) -> bytes:
    layers = extract_sface_layers(content)
    float_model = compile_graph(build_sface_graph(layers), precision)
    if not uses_int8:
        return float_model
    activation_ranges = np.load(ACTIVATION_RANGES_PATH).astype(np.float32)
    expected_output = _run_test_image(float_model, precision)
    # OpenVINO does not report whether its kernels use VNNI, so both variants are measured.
    candidates = []
    for has_vnni in (False, True):
        graph = build_sface_graph(layers, activation_ranges, has_vnni=has_vnni)
        int8_model = compile_graph(graph, precision)
        candidates.append((_run_test_image(int8_model, precision) @ expected_output, int8_model))
    cosine, int8_model = max(candidates)
    return int8_model if cosine > MIN_INT8_COSINE else float_model


def load_custom_recognizer(content: bytes, name: str) -> Network:
    """Load a user's ONNX encoder from the file's `content`; `name` is for error messages."""
    return _load_user_model("encoder", content, lambda: build_custom_graph(content, name))


def load_liveness_network(content: bytes, name: str, input_side: int) -> Network:
    """Load a user's ONNX liveness model. The arguments are those of `build_liveness_graph`."""
    return _load_user_model(
        "liveness", content, lambda: build_liveness_graph(content, name, input_side)
    )


def _load_user_model(model_type: str, content: bytes, build_graph: Callable[[], Graph]) -> Network:
    cache_key = f"{GRAPH_CACHE_VERSION} {model_type} {hashlib.sha256(content).hexdigest()}"
    return Network(load_compiled_model(cache_key, lambda: compile_graph(build_graph())))


def _get_precision() -> str:
    precision = os.environ.get("FACECLI_PRECISION") or "auto"
    if precision not in ("auto", "f32"):
        raise ModelError(f"FACECLI_PRECISION is {precision}: set it to auto or f32.")
    return precision


def _run_test_image(compiled_model: bytes, precision: str) -> FloatArray:
    """Return the unit output for a fixed image of random 8 x 8 blocks."""
    block_colors = np.random.default_rng(0).integers(40, 216, (14, 14, 3), dtype=np.uint8)
    image = block_colors.repeat(8, axis=0).repeat(8, axis=1)
    return l2_normalize(Network(compiled_model, precision)(image)[0].ravel())
