"""ONNX loading, shared OpenVINO operations, and the graphs of user-supplied models."""

from collections.abc import Buffer
from typing import Any

import numpy as np
lazy from openvino.passes import ConstantFolding, Manager  # `runtime` must import OpenVINO first

from facecli.arrays import FloatArray
from facecli.errors import ModelError
from facecli.hints import Argument
from facecli.inference.runtime import Graph, get_core, ops, ov

Node = Any  # an OpenVINO operation

_ARITHMETIC_OPS = {"Subtract", "Add", "Multiply", "Divide"}
# These move or convert values without changing their scale.
_LAYOUT_OPS = {
    *("Identity", "Convert", "ConvertLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
    *("Gather", "Slice", "StridedSlice", "Split", "VariadicSplit", "Concat"),
}


def read_onnx(content: Buffer) -> Graph:
    """Parse an ONNX file and remove unused inputs, which some exporters add for the weights."""
    graph = get_core().read_model(bytes(content))
    for parameter in graph.get_parameters():
        if not parameter.output(0).get_target_inputs():
            graph.remove_parameter(parameter)
    return graph


def fold_constants(graph: Graph) -> Graph:
    """Apply constant folding in place, which dequantizes the weights, and return `graph`."""
    passes = Manager()
    passes.register_pass(ConstantFolding())
    passes.run_passes(graph)
    return graph


def get_producer(node: Node) -> Node:
    return node.input_value(0).get_node()


def get_consumers(node: Node) -> list[Node]:
    return [port.get_node() for output in node.outputs() for port in output.get_target_inputs()]


def get_weights(node: Node) -> list[FloatArray]:
    """Return copies of a node's constant inputs. Depthwise kernels have shape (C, 1, H, W)."""
    arrays = (value.get_node().get_data().copy() for value in node.input_values()[1:])
    return [array[:, 0] if array.ndim == 5 else array for array in arrays]


def create_constant(values: Any) -> Node:
    return ops.constant(np.ascontiguousarray(values, dtype=np.float32))


def create_channel_constant(values: FloatArray) -> Node:
    return create_constant(values.reshape(1, -1, 1, 1))


def create_image_input(height: int, width: int) -> tuple[Node, Node]:
    """Return a uint8 parameter of shape (1, height, width, 3), and its f32 NCHW conversion."""
    image = ops.parameter([1, height, width, 3], np.uint8)
    # The reshapes stop OpenVINO from moving the transpose before the conversion, which is slower.
    rows = ops.convert(ops.reshape(image, ops.constant(np.array([height, -1])), False), "f32")
    pixels = ops.reshape(rows, ops.constant(np.array([1, height, width, 3])), False)
    return image, ops.transpose(pixels, ops.constant(np.array([0, 3, 1, 2])))


def add_convolution(tensor: Node, kernel: FloatArray, bias: FloatArray, stride: int = 1) -> Node:
    """Append a convolution with "same" padding to an NCHW `tensor`.

    Args:
        tensor: The input node.
        kernel: Shape (n_outputs, n_inputs, side, side). It is depthwise if `n_inputs` is 1.
        bias: Shape (n_outputs,).
        stride: In both directions.
    """
    padding = [kernel.shape[-1] // 2] * 2
    geometry = ([stride] * 2, padding, padding, [1, 1])
    if kernel.shape[1] == 1:
        tensor = ops.group_convolution(tensor, create_constant(kernel[:, None]), *geometry)
    else:
        tensor = ops.convolution(tensor, create_constant(kernel), *geometry)
    return ops.add(tensor, create_channel_constant(bias))


def build_custom_graph(content: bytes, name: str) -> Graph:
    """Adapt an ArcFace-style encoder to a uint8 input of shape (1, 112, 112, 3).

    Args:
        content: The ONNX file.
        name: The file's name, for error messages.

    Raises:
        ModelError: The file is invalid, or its input or output has another shape.
    """
    try:
        graph = read_onnx(content)
        shape = graph.input().partial_shape
        is_channels_last = shape[3].is_static and shape[3].get_length() == 3
        _set_input_shape(graph, [1, 112, 112, 3] if is_channels_last else [1, 3, 112, 112])
        if sum(length > 1 for length in graph.output(0).shape) != 1:
            raise ValueError(f"its first output has shape {graph.output(0).shape}")
    except Exception as error:  # OpenVINO's errors share no narrower base class.
        raise ModelError(
            f"{name} is not a 112 x 112 face encoder ({_describe_error(error)}): "
            f"{Argument('encoder')} takes sface, eigenfaces or an ONNX file that maps an aligned "
            "crop to a vector."
        ) from error
    mean, scale = (0.0, 1.0) if _has_input_normalization(graph) else (127.5, 127.5)
    return _add_preprocessing(graph, "NHWC" if is_channels_last else "NCHW", mean=mean, scale=scale)


def build_liveness_graph(content: bytes, name: str, input_side: int) -> Graph:
    """Adapt a liveness model to a uint8 input of shape (1, input_side, input_side, 3).

    Args:
        content: An ONNX file that maps NCHW RGB in [0, 1] to the logits of (live, spoof).
        name: The file's name, for error messages.
        input_side: The width and height of the input, in pixels.

    Raises:
        ModelError: The file is invalid, or its input or output has another shape or meaning.
    """
    input_shape = [1, 3, input_side, input_side]
    try:
        graph = read_onnx(content)
        if len(graph.inputs) != 1 or len(graph.outputs) != 1:
            raise ValueError(f"it has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs")
        _set_input_shape(graph, input_shape)
        if list(graph.output().shape) != [1, 2]:
            raise ValueError(f"its output has shape {graph.output().shape}")
        # Probabilities differ by at most 1, so read as logits they would pass nearly every face.
        if _has_probability_output(graph):
            raise ValueError("its outputs are probabilities")
    except Exception as error:  # OpenVINO's errors share no narrower base class.
        raise ModelError(
            f"{name} is not a liveness model ({_describe_error(error)}): {Argument('liveness')} "
            f"takes an ONNX file that maps an input of shape {input_shape} to two logits."
        ) from error
    return _add_preprocessing(graph, "NCHW", mean=0.0, scale=255.0)


def _set_input_shape(graph: Graph, expected_shape: list[int]) -> None:
    shape = graph.input().partial_shape
    if not shape.compatible(ov.PartialShape(expected_shape)):
        raise ValueError(f"its input has shape {shape}")
    graph.reshape(expected_shape)


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else "it cannot be loaded"


def _add_preprocessing(graph: Graph, layout: str, *, mean: float, scale: float) -> Graph:
    """Make `graph`, whose input has `layout`, take uint8 NHWC and receive (x - mean) / scale."""
    builder = ov.preprocess.PrePostProcessor(graph)
    builder.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    builder.input().model().set_layout(ov.Layout(layout))
    builder.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(scale)
    builder.output(0).tensor().set_element_type(ov.Type.f32)
    return builder.build()


def _has_probability_output(graph: Graph) -> bool:
    node = get_producer(graph.output().get_node())
    while node.get_type_name() in _LAYOUT_OPS:
        node = get_producer(node)
    return node.get_type_name() in ("Softmax", "Sigmoid")


def _has_input_normalization(graph: Graph) -> bool:
    """Return whether the first operation that changes pixel values is elementwise arithmetic."""
    consumers = get_consumers(graph.input().get_node())
    for node in consumers:
        if (operation_type := node.get_type_name()) in _LAYOUT_OPS:
            consumers += get_consumers(node)
        elif operation_type != "ShapeOf":
            return operation_type in _ARITHMETIC_OPS
    return False
