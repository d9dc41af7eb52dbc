"""onnxruntime's fused CPU kernels, for what its own optimiser misses in PyTorch's graphs."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, helper

from export.passes.graphs import Rewrite, attribute, shapes
from export.passes.patterns import Patterns

_DOMAIN = "com.microsoft"
_ELEMENTWISE_OPS, _PRODUCT_OPS = ("Add", "Cast", "Mul"), ("MatMul", "MatMulInteger")


def fuse(model: ModelProto) -> ModelProto:
    """Fuse GELU and attention, for onnxruntime only. The accuracy gate checks the result."""
    fuser = _Fuser(model)
    for node in model.graph.node:
        if not (fuser.gelu(node) or fuser.attention(node)):
            fuser.graph.keep(node)
    fused = fuser.graph.finish()
    fused.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return fused


class _Fuser:
    """Each method takes a pattern's last node. `Rewrite.finish` prunes the replaced nodes."""

    def __init__(self, model: ModelProto) -> None:
        self.graph, self.shapes = Rewrite(model), shapes(model)
        self.patterns = Patterns(model)

    def gelu(self, node: NodeProto) -> bool:
        """Use FastGelu (tanh) for both forms: twice as fast, with far less error than INT8."""
        is_gelu = self.patterns.is_erf_gelu(node) or self.patterns.is_tanh_gelu(node)
        if is_gelu:
            self.graph.add("FastGelu", node.input[:1], node.output[0], domain=_DOMAIN)
        return is_gelu

    def attention(self, node: NodeProto) -> bool:
        """Fuse self-attention whose queries, keys and values come from one QKV matmul."""
        steps = self.patterns.chain(
            node, "Reshape", "Transpose", "MatMul", "Softmax", "MatMul", "Split"
        )
        if not steps or steps[4].input[0] != steps[5].output[0]:
            return False
        source = self.patterns.chain(steps[5], "Split", "Transpose", "Reshape")
        if not source or attribute(source[1], "perm") != [0, 2, 1, 3]:
            return False
        name, heads = node.output[0], self.shapes[steps[5].output[0]][1]
        parts = self._thirds(source[2].input[0], name)
        self.graph.add(
            "MultiHeadAttention", parts, name, domain=_DOMAIN, num_heads=heads, scale=1.0
        )
        return True

    def _thirds(self, tensor: str, prefix: str) -> list[str]:
        """The last axis in three parts. Splitting a matmul's weights saves copying its output."""
        if self.shapes.get(tensor, [0])[-1:] in ([], [1]):  # it is broadcast
            return [tensor] * 3
        names = [f"{prefix}/{tensor}/{part}" for part in "qkv"]
        node = self.patterns.producers.get(tensor)
        if tensor in self.graph.constants:
            for name, part in zip(names, np.split(self.graph.array(tensor), 3, -1), strict=True):
                self.graph.constant(name, part)
        elif node and node.op_type in _ELEMENTWISE_OPS + _PRODUCT_OPS:
            places = [1] if node.op_type in _PRODUCT_OPS else range(len(node.input))
            inputs = {place: self._thirds(node.input[place], prefix) for place in places}
            for number, name in enumerate(names):
                copy = self.graph.keep(node, {place: x[number] for place, x in inputs.items()})
                copy.name = copy.output[0] = name
        else:
            split = helper.make_node("Split", [tensor], names, axis=-1, num_outputs=3)
            self.graph.nodes.append(split)
        return names
