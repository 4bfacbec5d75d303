"""The OpenVINO runtime: compilation, the compiled model cache and thread-safe inference."""

import hashlib
import os
import sys
import threading
import zlib
from collections.abc import Buffer, Callable
from contextlib import nullcontext, suppress
from functools import cache
from importlib import import_module
from queue import SimpleQueue
from typing import Any

import numpy as np

from facecli.arrays import FloatArray, ImageArray
from facecli.inference.store import load_or_create
from facecli.parallel import count_usable_cores, run_in_thread

_CONVERTER_MODULE = "openvino.tools.ovc"
_CHECKSUM_BYTES = 4


def _import_openvino() -> Any:
    """Import OpenVINO without its model converter, which sends telemetry when it is imported.

    `openvino.convert_model` remains available to the host program, and is imported on first use.
    """
    if "openvino" in sys.modules or _CONVERTER_MODULE in sys.modules:
        return import_module("openvino")
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        openvino = import_module("openvino")
    finally:
        del sys.modules[_CONVERTER_MODULE]

    def import_lazily(name: str) -> Any:
        if name == "convert_model":
            return import_module(_CONVERTER_MODULE).convert_model
        if name == "tools":
            return import_module("openvino.tools")
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")

    vars(openvino).setdefault("__getattr__", import_lazily)
    return openvino


ov = _import_openvino()
ops = ov.opset13
Graph = Any  # openvino.Model, which has no type information

# One inference per worker thread has a higher throughput than one inference on several cores.
_CONFIG = {
    "INFERENCE_NUM_THREADS": 1,
    "NUM_STREAMS": 1,
    "ENABLE_CPU_PINNING": False,
}
# OpenVINO's bindings initialize NumPy on first use, and deadlock if two threads do so at once.
_first_call_lock = threading.Lock()


@cache
def get_core() -> Any:
    return ov.Core()


def compile_graph(graph: Graph, precision: str = "f32") -> bytes:
    """Compile `graph` for this CPU in `precision`, "f32" or "bf16", and serialize it."""
    model = get_core().compile_model(graph, "CPU", _build_config(precision))
    return bytes(model.export_model().getvalue())


def has_bf16() -> bool:
    """Return whether bf16 is usable. OpenVINO's own answer ignores ONEDNN_MAX_CPU_ISA."""
    is_limited = bool(os.environ.get("ONEDNN_MAX_CPU_ISA"))
    return "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not is_limited


def _build_config(precision: str) -> dict[str, Any]:
    # Always explicit, because the default is bf16 on some CPUs.
    return _CONFIG | {"INFERENCE_PRECISION_HINT": precision}


def load_compiled_model(cache_key: str, compile_model: Callable[[], bytes]) -> memoryview:
    """Return a serialized compiled model from the cache, compiling it on a miss.

    Args:
        cache_key: Identifies the graph and precision. The OpenVINO version and CPU are added.
        compile_model: Returns the result of `compile_graph`.
    """
    property_names = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    cpu_properties = [get_core().get_property("CPU", name) for name in property_names]
    key = repr((cache_key, ov.__version__, cpu_properties, os.environ.get("ONEDNN_MAX_CPU_ISA")))

    def create_entry() -> bytes:
        content = compile_model()
        return content + _compute_checksum(content)

    def is_intact(entry: memoryview) -> bool:
        return _compute_checksum(entry[:-_CHECKSUM_BYTES]) == entry[-_CHECKSUM_BYTES:]

    file_name = f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.compiled"
    return load_or_create(file_name, create_entry, is_intact)[:-_CHECKSUM_BYTES]


def _compute_checksum(content: Buffer) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


class Network:
    """A thread-safe compiled network, with a pool of at most one inference request per core.

    Args:
        content: A serialized model from `compile_graph`.
        precision: The precision that it was compiled in.
        preload: Start loading the first request on a background thread.
    """

    def __init__(self, content: Buffer, precision: str = "f32", *, preload: bool = True) -> None:
        with _first_call_lock:  # A tensor shares its memory, whereas bytes are copied twice.
            self._content = ov.Tensor(np.require(np.frombuffer(content, np.uint8), None, "W"), True)
        self._config = _build_config(precision)
        self._idle_requests: list[Any] = []
        self._semaphore: SimpleQueue[None] = SimpleQueue()  # faster than threading.Semaphore
        for _ in range(count_usable_cores()):
            self._semaphore.put(None)
        self._has_run = False
        # Loading releases the GIL, so it overlaps with the rest of startup.
        self._pending_requests = [run_in_thread(self._create_request)] if preload else []

    def __call__(self, image: ImageArray) -> list[FloatArray]:
        """Return each output, without its batch axis, for uint8 RGB of shape (H, W, 3)."""
        self._semaphore.get()
        try:
            request = self._acquire_request()
            with nullcontext() if self._has_run else _first_call_lock:
                outputs = self._run_request(request, image)
        finally:
            self._semaphore.put(None)
        self._has_run = True
        return outputs

    def _acquire_request(self) -> Any:
        with suppress(IndexError):
            return self._idle_requests.pop()
        with suppress(IndexError):
            return self._pending_requests.pop().result()
        return self._create_request()

    def _run_request(self, request: _InferenceRequest, image: ImageArray) -> list[FloatArray]:
        outputs = request.run_inference(image)
        self._idle_requests.append(request)
        return outputs

    def _create_request(self) -> _InferenceRequest:
        return _InferenceRequest(get_core().import_model(self._content, "CPU", self._config))


class _InferenceRequest:
    """Reuses its input tensor, since wrapping each array adds 10% to a small network's time."""

    def __init__(self, model: Any) -> None:
        self._request = model.create_infer_request()
        tensor = self._request.get_input_tensor()
        with _first_call_lock:
            self._input = tensor.data[0]

    def run_inference(self, image: ImageArray) -> list[FloatArray]:
        self._input[...] = image
        return [output[0] for output in self._request.infer().values()]
