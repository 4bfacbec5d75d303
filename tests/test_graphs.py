"""The rebuilt graphs, compared with OpenCV's output for the published ONNX files."""

import subprocess
import sys
from itertools import batched

import cv2
import numpy as np
import pytest
from support import PERSON_NAMES, compose_scene, get_sample_path

from facecli.arrays import l2_normalize
from facecli.detection.yunet.detector import YuNetDetector
from facecli.embedding.alignment import extract_aligned_crop
from facecli.inference import networks
from facecli.inference.runtime import Network, compile_graph, ops, ov
from facecli.inference.sface_graph import build_sface_graph, extract_sface_layers
from facecli.inference.store import SFACE_FILE, YUNET_FILE, ModelStore
from facecli.media.image import DecodedImage

STRIDES = (8, 16, 32)
SKIN_TINT = np.array([1, 0.8, 0.65])  # the gray samples would hide swapped channels


@pytest.fixture
def crops(models_directory):
    detector = YuNetDetector(ModelStore(models_directory))
    images = (DecodedImage(get_sample_path(name[-1]).read_bytes()) for name in PERSON_NAMES)
    faces = (extract_aligned_crop(image, detector.detect(image)[0]) for image in images)
    return [(face * SKIN_TINT).astype(np.uint8) for face in faces]


def compute_reference_embeddings(models_directory, crops):
    network = cv2.FaceRecognizerSF.create(str(models_directory / SFACE_FILE.name), "")
    return np.array([network.feature(crop[..., ::-1].copy())[0] for crop in crops])


def compute_embeddings(network, crops):
    return np.array([network(crop)[0].ravel() for crop in crops])


def compute_reference_predictions(models_directory, pixels):
    """Return each grid cell's confidence, and its log size, center and landmarks."""
    network = cv2.dnn.readNetFromONNX(str(models_directory / YUNET_FILE.name))
    network.setInput(cv2.dnn.blobFromImage(np.float32(pixels), swapRB=True))
    heads = [f"{head}_{stride}" for head in ("cls", "obj", "bbox", "kps") for stride in STRIDES]
    outputs = [output[0] for output in network.forward(heads)]
    outputs_by_head = batched(outputs, len(STRIDES), strict=True)
    class_score, objectness, box, landmarks = map(np.concatenate, outputs_by_head)
    return np.sqrt(class_score * objectness).ravel(), np.hstack([box[:, 2:], box[:, :2], landmarks])


def create_three_face_image():
    faces = (
        (get_sample_path("a"), 24, 30, 40),
        (get_sample_path("b"), 50, 90, 170),
        (get_sample_path("c"), 130, 220, 130),
    )
    return (np.asarray(compose_scene((320, 256), *faces)) * SKIN_TINT).astype(np.uint8)


def test_yunet_f32_matches_the_reference(models_directory, monkeypatch):
    monkeypatch.setenv("FACECLI_PRECISION", "f32")
    confidence, geometry = networks.load_yunet(ModelStore(models_directory), 256, 320)(
        create_three_face_image()
    )
    expected_confidence, expected_geometry = compute_reference_predictions(
        models_directory, create_three_face_image()
    )
    assert (expected_confidence > 0.8).sum() >= 3
    assert confidence == pytest.approx(expected_confidence, abs=1e-3)
    assert geometry == pytest.approx(expected_geometry, abs=1e-3)


def test_yunet_in_native_precision_matches_the_reference(models_directory):
    shape = (256, 320)
    network = networks.load_yunet_by_shape(ModelStore(models_directory), [shape])[shape]
    confidence, geometry = network(create_three_face_image())
    expected_confidence, expected_geometry = compute_reference_predictions(
        models_directory, create_three_face_image()
    )
    is_face = expected_confidence > 0.8
    assert is_face.sum() >= 3
    assert confidence[is_face] == pytest.approx(expected_confidence[is_face], abs=0.01)
    assert geometry[is_face] == pytest.approx(expected_geometry[is_face], abs=0.05)


def test_sface_f32_matches_the_reference(models_directory, monkeypatch, crops):
    monkeypatch.setenv("FACECLI_PRECISION", "f32")
    rebuilt = compute_embeddings(networks.load_sface(ModelStore(models_directory)), crops)
    assert rebuilt == pytest.approx(compute_reference_embeddings(models_directory, crops), abs=1e-3)


def test_sface_int8_approximates_the_reference(models_directory, crops):
    """The graph is built directly, since `load_sface` may select f32 on this CPU."""
    layers = extract_sface_layers((models_directory / SFACE_FILE.name).read_bytes())
    ranges = np.load(networks.ACTIVATION_RANGES_PATH).astype(np.float32)
    embeddings = l2_normalize(
        compute_embeddings(Network(compile_graph(build_sface_graph(layers, ranges))), crops)
    )
    expected = l2_normalize(compute_reference_embeddings(models_directory, crops))
    cosines = (embeddings * expected).sum(axis=1)
    assert cosines.min() > 0.997
    assert cosines.max() < 0.9999
    assert embeddings @ expected.T == pytest.approx(expected @ expected.T, abs=0.025)


CONCURRENT_LOADING_CODE = """
import builtins, sys, threading, time
import numpy as np
from facecli.inference import runtime

barrier = threading.Barrier(4)
get_input_tensor, import_module = runtime.ov.InferRequest.get_input_tensor, builtins.__import__

def get_input_tensor_at_barrier(request):
    tensor = get_input_tensor(request)
    barrier.wait()
    return tensor

def import_with_delay(name, *arguments):
    if name == "numpy":  # Widen the race window in the bindings' one-time initialization.
        time.sleep(0.1)
    return import_module(name, *arguments)

content = sys.stdin.buffer.read()
runtime.ov.InferRequest.get_input_tensor = get_input_tensor_at_barrier
builtins.__import__ = import_with_delay
networks = [runtime.Network(content) for _ in range(4)]
print(sum(network(np.ones((2, 2, 3), np.uint8))[0].sum() for network in networks))
"""


def test_concurrent_network_loading_does_not_deadlock():
    image = ops.parameter([1, 2, 2, 3], np.uint8)
    content = compile_graph(ov.Model([ops.convert(image, "f32")], [image]))
    command = [sys.executable, "-c", CONCURRENT_LOADING_CODE]
    assert subprocess.check_output(command, input=content, timeout=20) == b"48.0\n"
