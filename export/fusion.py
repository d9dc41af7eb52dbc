"""onnxruntime's fused CPU kernels, for what its own optimiser misses in PyTorch's graphs."""

from __future__ import annotations

import math

from onnx import ModelProto, NodeProto, helper

from export.graphs import Rewrite, attribute, shapes

_DOMAIN = "com.microsoft"


def fuse(model: ModelProto) -> ModelProto:
    """The result runs only in onnxruntime. The gate is what shows that it computes the same."""
    fusing = _Fusing(model)
    for node in model.graph.node:
        if not (fusing.gelu(node) or fusing.attention(node)):
            fusing.graph.keep(node)
    fused = fusing.graph.finish()
    fused.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return fused


class _Fusing:
    """Each method takes a pattern's last node. What is then unused goes when the graph is done."""

    def __init__(self, model: ModelProto) -> None:
        self.graph, self.shapes = Rewrite(model), shapes(model)
        self.producers = {name: node for node in model.graph.node for name in node.output}

    def gelu(self, node: NodeProto) -> bool:
        """x * (0.5 * (f(x) + 1)), where f is erf(x / sqrt 2), or the tanh that approximates it.

        Both become the tanh: it takes half the time, and differs far less than INT8 rounds.
        """
        for curve in ("Erf", "Tanh"):
            steps = self._back(node, "Mul", "Mul", "Add", curve)
            if steps and self._takes(steps[1], 0.5) and self._takes(steps[2], 1):
                scaling = self.producers[steps[3].input[0]]
                if self._takes(scaling, 2**0.5 if curve == "Erf" else (2 / math.pi) ** 0.5):
                    self.graph.add("FastGelu", node.input[:1], node.output[0], domain=_DOMAIN)
                    return True
        return False

    def attention(self, node: NodeProto) -> bool:
        """Self-attention over one product that holds the queries, keys and values."""
        steps = self._back(node, "Reshape", "Transpose", "MatMul", "Softmax", "MatMul", "Split")
        if not steps or steps[4].input[0] != steps[5].output[0]:
            return False
        source = self._back(steps[5], "Split", "Transpose", "Reshape")
        if not source or attribute(source[1], "perm") != [0, 2, 1, 3]:
            return False
        name, heads = node.output[0], self.shapes[steps[5].output[0]][1]
        parts = [f"{name}/{part}" for part in "qkv"]
        split = helper.make_node("Split", source[2].input[:1], parts, axis=2, num_outputs=3)
        self.graph.nodes.append(split)
        self.graph.add(
            "MultiHeadAttention", parts, name, domain=_DOMAIN, num_heads=heads, scale=1.0
        )
        return True

    def _back(self, node: NodeProto, *ops: str) -> list[NodeProto]:
        """`node` and a chain of its producers, of these kinds. Empty if there is none."""
        if node.op_type != ops[0]:
            return []
        if len(ops) == 1:
            return [node]
        before = (self.producers[name] for name in node.input if name in self.producers)
        chain = next(filter(None, (self._back(other, *ops[1:]) for other in before)), [])
        return chain and [node, *chain]

    def _takes(self, node: NodeProto, value: float) -> bool:
        arrays = (self.graph.array(name) for name in node.input if name in self.graph.constants)
        return any(a.size == 1 and math.isclose(a.item(), value, rel_tol=1e-5) for a in arrays)
