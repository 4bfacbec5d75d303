"""YuNet rebuilt for one image size, with each level's four heads merged into one."""

from collections.abc import Buffer

import numpy as np

from facecli.inference.onnx_graph import (
    Node,
    add_convolution,
    create_constant,
    create_image_input,
    fold_constants,
    get_consumers,
    get_producer,
    get_weights,
    read_onnx,
)
from facecli.inference.runtime import Graph, ops, ov

STRIDES_PIXELS = (8, 16, 32)
HEADS = ("cls", "bbox", "obj", "kps")  # class, box, objectness and landmarks
HEAD_ORDER = [0, 5, 3, 4, 1, 2, *range(6, 16)]  # class, objectness, extents, then the points


def build_yunet_graph(content: Buffer, height: int, width: int) -> Graph:
    """Build YuNet for RGB input of one size.

    Args:
        content: The published ONNX file.
        height: The input height in pixels, a multiple of 32.
        width: The input width, likewise.

    Returns:
        A graph with two outputs: each cell's confidence, of shape (1, n_cells), and its log width,
        log height, center and five landmarks in units of its stride, of shape (1, n_cells, 14).
    """
    published = fold_constants(read_onnx(content))
    image, planes = create_image_input(height, width)
    [first] = get_consumers(published.input().get_node())
    kernel = get_weights(first)[0][:, ::-1]  # The published network takes BGR.
    for port, value in zip(first.inputs(), (planes, create_constant(kernel))):
        port.replace_source_output(value.output(0))
    grids = []
    for stride in STRIDES_PIXELS:
        heads = [
            _find_head_layers(published.output(f"{name}_{stride}").get_node()) for name in HEADS
        ]
        grid = get_producer(get_producer(heads[0][0]))
        for parallel in zip(*heads):
            kernel = np.concatenate([get_weights(get_producer(layer))[0] for layer in parallel])
            bias = np.concatenate([get_weights(layer)[0].ravel() for layer in parallel])
            grid = add_convolution(grid, kernel[HEAD_ORDER], bias[HEAD_ORDER])
        grid = ops.transpose(grid, _create_int_constant(0, 2, 3, 1))
        grids.append(ops.reshape(grid, _create_int_constant(1, -1, 16), False))
    split = ops.variadic_split(
        ops.concat(grids, 1), _create_int_constant(2), _create_int_constant(2, 14)
    )
    logits, shapes = split.outputs()
    confidence = ops.sqrt(ops.reduce_prod(ops.sigmoid(logits), _create_int_constant(2)))
    graph = ov.Model([confidence.output(0), shapes], [image])
    graph.validate_nodes_and_infer_types()  # The backbone still has the published input size.
    return graph


def _find_head_layers(node: Node) -> tuple[Node, Node]:
    """Return the bias nodes of the two convolutions that precede the output `node`."""
    while node.get_type_name() != "Add":
        node = get_producer(node)
    return get_producer(get_producer(node)), node


def _create_int_constant(*values: int) -> Node:
    return ops.constant(np.array(values))
