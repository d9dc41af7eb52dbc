"""Mixed FP16, written into the graph's own types.

onnxruntime on a CPU computes FP16 graphs in FP32 and so hides overflow. What stays in FP32 is
therefore decided from measured FP32 ranges, not from a trial run.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto

from export.graphs import FLOAT, HALF, PRODUCTS, Rewrite, element_types, set_cast_target

# Other photos reach higher than those measured: leave a factor of 16 at both ends.
LARGEST_SAFE = float(np.finfo(np.float16).max) / 16
SMALLEST_SAFE = float(np.finfo(np.float16).smallest_normal) * 16

# They square, sum or exponentiate inside, where no range can be measured, or they rank values.
_ALWAYS_FP32 = frozenset(
    "Pow Sqrt Exp Log Softplus Reciprocal ReduceL2 ReduceSum ReduceMean ReduceSumSquare"
    " GlobalAveragePool LayerNormalization TopK Resize QuantizeLinear DequantizeLinear".split()
)


def to_fp16(model: ModelProto, peaks: Mapping[str, float], *, safe: bool = False) -> ModelProto:
    """Products go to FP16, and what follows them until something needs FP32.

    With `safe`, only products with weights do: attention and the residual stream stay in FP32.
    """
    graph = Rewrite(model)
    types = element_types(model)
    produced_by = {name: node.op_type for node in model.graph.node for name in node.output}
    before_a_product = _feeding_products(model)
    outputs = {value.name for value in model.graph.output}
    half: set[str] = set()
    converted: set[str] = set()

    def fits(name: str) -> bool:
        if name in graph.constants:
            peak = float(np.abs(graph.array(name)).max(initial=0))
        else:
            peak = peaks.get(name, np.inf)
        return peak == 0 or SMALLEST_SAFE <= peak <= LARGEST_SAFE

    def runs_in_half(node: NodeProto, floats: list[str]) -> bool:
        results = [name for name in node.output if types.get(name) == FLOAT]
        activations = [name for name in floats if name not in graph.constants]
        if node.op_type in _ALWAYS_FP32 or outputs.intersection(node.output):
            return False
        if node.op_type in PRODUCTS:
            quantised = produced_by.get(node.input[1]) == "DequantizeLinear"
            wanted = not quantised and (not safe or node.input[1] in graph.constants)
        elif not results:
            wanted = node.op_type == "Shape" and half.issuperset(floats)
        else:
            follows = bool(activations) and half.issuperset(activations)
            wanted = follows and not safe and bool(before_a_product.intersection(results))
        return wanted and all(map(fits, floats + results))

    def as_type(name: str, to_half: bool) -> str:
        if (name in half) == to_half:
            return name
        copy = f"{name}/{'fp16' if to_half else 'fp32'}"
        if copy not in converted:
            converted.add(copy)
            if name in graph.constants:
                graph.constant(copy, graph.array(name).astype(np.float16))
            else:
                graph.add("Cast", [name], copy, to=HALF if to_half else FLOAT)
        return copy

    for node in model.graph.node:
        floats = {i: name for i, name in enumerate(node.input) if types.get(name) == FLOAT}
        in_half = node.op_type != "Cast" and runs_in_half(node, list(floats.values()))
        graph.keep(node, {i: as_type(name, in_half) for i, name in floats.items()})
        if in_half:
            half.update(name for name in node.output if types.get(name) == FLOAT)
    return graph.finish()


def without_fp16(model: ModelProto) -> ModelProto:
    """The same graph with all its FP16 widened to FP32. INT8 layers stay as they are."""
    graph = Rewrite(model)
    for name, tensor in list(graph.constants.items()):
        if tensor.data_type == HALF:
            graph.constant(name, graph.array(name).astype(np.float32))
    for node in model.graph.node:
        set_cast_target(graph.keep(node), HALF, FLOAT)
    return graph.finish()


def _feeding_products(model: ModelProto) -> set[str]:
    """Tensors with a product somewhere after them. The rest only finish the outputs."""
    feeding: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in PRODUCTS or feeding.intersection(node.output):
            feeding.update(node.input)
    return feeding
