"""SFace rebuilt with folded batch normalization, in floats or with its dense layers in int8."""

from collections.abc import Buffer
from dataclasses import dataclass

import numpy as np

from facecli.arrays import FloatArray
from facecli.inference.onnx_graph import (
    Node,
    add_convolution,
    create_channel_constant,
    create_constant,
    create_image_input,
    fold_constants,
    get_weights,
    read_onnx,
)
from facecli.inference.runtime import Graph, ops, ov

# Widens the measured activation ranges. This value minimizes clipping plus rounding error.
ACTIVATION_RANGE_FACTOR = 1.25


@dataclass(frozen=True)
class Layer:
    """A convolution with its batch normalization folded in.

    Attributes:
        kernel: Shape (n_outputs, n_inputs, height, width); `n_inputs` is 1 if it is depthwise.
        bias: Shape (n_outputs,).
        stride: In both directions.
        slope: The following PReLU's, of shape (n_outputs,). None for the fully connected layer.
    """

    kernel: FloatArray
    bias: FloatArray
    stride: int = 1
    slope: FloatArray | None = None

    @property
    def is_dense(self) -> bool:
        """True for pointwise and fully connected layers, which do most of the arithmetic."""
        return bool(self.kernel.shape[1] > 3)


def extract_sface_layers(content: Buffer) -> list[Layer]:
    """Return the layers of SFace's ONNX file, from input to output."""
    nodes = _list_operations(fold_constants(read_onnx(content)))
    layers = []
    for node, batch_norm, activation in zip(nodes, nodes[1:], nodes[2:]):
        if node.get_type_name().endswith("Convolution"):
            scale, shift = _fold_batch_norm(batch_norm)
            [kernel] = get_weights(node)
            [slope] = get_weights(activation)
            stride = node.get_attributes()["strides"][0]
            layers.append(Layer(kernel * scale[:, None, None, None], shift, stride, slope.ravel()))
    return [*layers, _extract_output_layer(nodes)]


def _extract_output_layer(nodes: list[Node]) -> Layer:
    """Fold the fully connected layer and the batch normalizations around it into one layer."""
    batch_norms = [node for node in nodes if node.get_type_name() == "BatchNormInference"]
    input_scale, input_shift = _fold_batch_norm(batch_norms[-2])
    output_scale, output_shift = _fold_batch_norm(batch_norms[-1])
    last_node_by_type = {node.get_type_name(): node for node in nodes}
    [matrix] = get_weights(last_node_by_type["MatMul"])
    [bias] = get_weights(last_node_by_type["Add"])
    kernel = matrix.reshape(len(bias), -1, 7, 7)
    return Layer(
        kernel=kernel * input_scale[:, None, None] * output_scale[:, None, None, None],
        bias=(bias + kernel.sum((2, 3)) @ input_shift) * output_scale + output_shift,
    )


def _list_operations(graph: Graph) -> list[Node]:
    excluded_types = ("Parameter", "Constant", "Result")
    return [node for node in graph.get_ordered_ops() if node.get_type_name() not in excluded_types]


def _fold_batch_norm(batch_norm: Node) -> tuple[FloatArray, FloatArray]:
    """Return the equivalent per-channel scale and shift."""
    gamma, beta, mean, variance = get_weights(batch_norm)
    scale = gamma / np.sqrt(variance + batch_norm.get_attributes()["epsilon"])
    return scale, beta - mean * scale


def build_sface_graph(
    layers: list[Layer],
    activation_ranges: FloatArray | None = None,
    *,
    has_vnni: bool = False,
    output_activations: bool = False,
) -> Graph:
    """Build the graph from a uint8 RGB crop of shape (1, 112, 112, 3) to its 128 features.

    Args:
        layers: From `extract_sface_layers`.
        activation_ranges: Quantizes the dense layers to int8. Shape (3, n_channels): the minimum,
            maximum and mean of each input channel of each dense layer, in layer order.
        has_vnni: The CPU accumulates int8 products in 32 bits, so weights can use all 8 bits.
        output_activations: Output the dense layers' inputs instead, to measure their ranges.
    """
    image, tensor = create_image_input(112, 112)
    tensor = ops.multiply(ops.subtract(tensor, create_constant(127.5)), create_constant(1 / 128))
    dense_inputs = []
    for layer in layers:
        if layer.is_dense:
            dense_inputs.append(tensor)
        if layer.is_dense and activation_ranges is not None:
            channel_count = layer.kernel.shape[1]
            layer_ranges, activation_ranges = np.split(activation_ranges, [channel_count], axis=1)
            tensor = _add_int8_dense_layer(tensor, layer, layer_ranges, has_vnni)
        elif layer.slope is None:
            tensor = _add_fully_connected_layer(tensor, layer)
        else:
            tensor = add_convolution(tensor, layer.kernel, layer.bias, layer.stride)
        if layer.slope is not None:
            tensor = ops.prelu(tensor, create_channel_constant(layer.slope))
    return ov.Model(dense_inputs if output_activations else [tensor], [image])


def _add_fully_connected_layer(tensor: Node, layer: Layer) -> Node:
    flattened = ops.reshape(tensor, ops.constant(np.array([1, -1])), False)
    matrix = create_constant(layer.kernel.reshape(len(layer.bias), -1))
    return ops.add(ops.matmul(flattened, matrix, False, True), create_constant(layer.bias[None]))


def _add_int8_dense_layer(tensor: Node, layer: Layer, ranges: FloatArray, has_vnni: bool) -> Node:
    """Quantize each input channel to 256 levels, folding its step and offset into the weights."""
    minimum, maximum, mean = ranges
    lower_bound = ACTIVATION_RANGE_FACTOR * minimum.clip(max=0)
    upper_bound = ACTIVATION_RANGE_FACTOR * maximum
    step = (upper_bound - lower_bound) / 255
    tensor = ops.fake_quantize(
        tensor,
        create_channel_constant(lower_bound),
        create_channel_constant(upper_bound),
        create_constant(0),
        create_constant(255),
        256,
    )
    kernel = layer.kernel * step[:, None, None]
    # Without VNNI, adjacent products are summed in 16 bits, so each pair's sum must fit too.
    bounded_values = kernel if has_vnni else np.hstack([kernel, kernel[:, ::2] + kernel[:, 1::2]])
    scale = np.abs(bounded_values).max((1, 2, 3), keepdims=True) / 127
    quantized_kernel = np.round(kernel / scale)
    # Bias correction: the mean input gives the same output as before quantization.
    mean_output = layer.bias + layer.kernel.sum((2, 3)) @ mean
    bias = mean_output - (quantized_kernel * scale).sum((2, 3)) @ ((mean - lower_bound) / step)
    weights = ops.convert(ops.constant(quantized_kernel.astype(np.int8)), "f32")
    weights = ops.multiply(weights, create_constant(scale))
    tensor = ops.convolution(tensor, weights, [1, 1], [0, 0], [0, 0], [1, 1])
    return ops.add(tensor, create_channel_constant(bias))
