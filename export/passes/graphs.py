"""Reading and rewriting ONNX graphs: what the precision passes have in common."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET = 18  # LayerNorm is one operator from 17, and TensorRT 10.3 reads up to 20
MATMUL_OPS = ("Conv", "MatMul", "Gemm")
FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
FP16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Layer:
    """A matmul or convolution with constant weights."""

    node: NodeProto
    weight: np.ndarray
    in_axis: int  # of the weight
    out_axis: int

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"


def attribute(node: NodeProto, name: str, default: object = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def weight_axes(node: NodeProto) -> tuple[int, int]:
    """The input-channel and output-channel axes of a layer's weight."""
    return (1, 0) if node.op_type == "Conv" or attribute(node, "transB") else (0, 1)


def weight_layers(model: ModelProto) -> dict[str, Layer]:
    """Layers keyed by output name, in execution order.

    Those whose weight is also read transposed are left out: no per-channel scale suits both.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = {
        node.output[0]: Layer(
            node, numpy_helper.to_array(constants[node.input[1]]), *weight_axes(node)
        )
        for node in model.graph.node
        if node.op_type in MATMUL_OPS
        and node.input[1] in constants
        and attribute(node, "group", 1) == 1
    }
    ways = {(layer.node.input[1], layer.in_axis) for layer in layers.values()}
    return {n: x for n, x in layers.items() if (x.node.input[1], x.out_axis) not in ways}


def layers_by_weight(model: ModelProto) -> dict[str, list[Layer]]:
    """Group layers by weight: an image pyramid's levels share weights, and so a precision."""
    groups = collections.defaultdict(list)
    for layer in weight_layers(model).values():
        groups[layer.node.input[1]].append(layer)
    return dict(groups)


def peak_along(array: np.ndarray, axis: int) -> np.ndarray:
    return np.abs(array).max(tuple(a for a in range(array.ndim) if a != axis), keepdims=True)


def shaped_along(values: np.ndarray, axis: int, dimensions: int) -> np.ndarray:
    return values.reshape([-1 if a == axis else 1 for a in range(dimensions)])


def _typed_values(model: ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    # Shape inference copies the model, so pass only small constants: no others can decide a shape.
    graph = model.graph
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= 64]
    inputs = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer]
    for value in graph.input:
        shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        inputs.append(
            helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape)
        )
    outline = helper.make_model(
        helper.make_graph(graph.node, graph.name, inputs, [], small),
        opset_imports=model.opset_import,
    )
    inferred = onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
    return {value.name: value.type.tensor_type for value in (*inferred.input, *inferred.value_info)}


def element_types(model: ModelProto) -> dict[str, int]:
    return {name: tensor.elem_type for name, tensor in _typed_values(model).items()}


def shapes(model: ModelProto) -> dict[str, list[int]]:
    """Tensor shapes at batch size 1. An axis that cannot be inferred is 0."""
    return {n: [dim.dim_value for dim in t.shape.dim] for n, t in _typed_values(model).items()}


def multiply_adds(model: ModelProto) -> dict[str, int]:
    """Multiply-adds per item of each matmul (attention's too) and convolution, by output name."""
    shape, counts = shapes(model), {}
    for node in model.graph.node:
        if node.op_type in MATMUL_OPS:
            depth = (
                shape[node.input[1]][1:] if node.op_type == "Conv" else shape[node.input[0]][-1:]
            )
            counts[node.output[0]] = math.prod(shape[node.output[0]] + depth)
            if not counts[node.output[0]] or not depth:
                raise ValueError(f"the shape of {node.output[0]} cannot be inferred")
    return counts


class Rewrite:
    """Builds a graph node by node from another, and keeps only what its outputs need."""

    def __init__(self, source: ModelProto) -> None:
        self.source = source
        self.constants = {tensor.name: tensor for tensor in source.graph.initializer}
        self.nodes: list[NodeProto] = []

    def constant(self, name: str, array: np.ndarray) -> str:
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def add(self, op: str, inputs: Iterable[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, list(inputs), [output], output, **attributes))
        return output

    def keep(self, node: NodeProto, inputs: Mapping[int, str] | None = None) -> NodeProto:
        """Copy `node`, replacing its inputs at the given indices."""
        copy = NodeProto()
        copy.CopyFrom(node)
        for index, name in (inputs or {}).items():
            copy.input[index] = name
        self.nodes.append(copy)
        return copy

    def finish(self, outputs: Sequence[ValueInfoProto] = ()) -> ModelProto:
        """Build the model, pruned to `outputs` (default: all of the source's)."""
        old = self.source.graph
        outputs = outputs or old.output
        used, nodes = {value.name for value in outputs}, []
        for node in reversed(self.nodes):
            if used.intersection(node.output):
                used.update(node.input)
                nodes.append(node)
        model = helper.make_model(
            helper.make_graph(nodes[::-1], old.name, old.input, outputs),
            opset_imports=self.source.opset_import,
            ir_version=self.source.ir_version,
            producer_name="embedx",
        )
        # Added last, since each helper above copies what it is given.
        model.graph.initializer.extend(t for name, t in self.constants.items() if name in used)
        return model


def set_cast_target(node: NodeProto, old: int, new: int) -> None:
    for found in node.attribute:
        if node.op_type == "Cast" and found.name == "to" and found.i == old:
            found.i = new
