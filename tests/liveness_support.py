"""A generated liveness model, for which gray faces are live and red-tinted faces are prints."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

GRAY_LOGIT = 5.0
TINT_WEIGHT = 80.0  # subtracted from the live logit per unit of mean red minus mean blue


def write_liveness_model(
    path="antispoof.onnx",
    *,
    rows=(48, 80),
    side=128,
    class_count=2,
    live_bias=GRAY_LOGIT,
    activation="Identity",
):
    """Write a classifier of the mean color in `rows` of the central columns, and return `path`."""
    weights = np.zeros((3, class_count), np.float32)
    weights[:, 0] = -TINT_WEIGHT, 0, TINT_WEIGHT
    bias = np.zeros(class_count, np.float32)
    bias[0] = live_bias
    constants = {
        "starts": np.array([rows[0], 48]),
        "ends": np.array([rows[1], 80]),
        "axes": np.array([2, 3]),
        "weights": weights,
        "bias": bias,
    }
    nodes = [
        helper.make_node("Slice", ["input", "starts", "ends", "axes"], ["center"]),
        helper.make_node("ReduceMean", ["center"], ["color"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["color", "weights", "bias"], ["logits"]),
        helper.make_node(activation, ["logits"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        "liveness",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, side, side])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", class_count])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


def write_print(source_path, path="print.png"):
    """Write a red-tinted copy of a sample image, and return `path`."""
    pixels = np.asarray(Image.open(source_path).convert("RGB")) * (1, 0.88, 0.72)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path
