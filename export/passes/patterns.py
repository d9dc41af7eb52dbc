"""Recognising the chains of operators that PyTorch's exporter writes."""

from __future__ import annotations

import math

from onnx import ModelProto, NodeProto, numpy_helper

TANH_GELU_SCALE = math.sqrt(2 / math.pi)
TANH_GELU_CUBIC = 0.044715


class Patterns:
    """Each method takes a pattern's last node."""

    def __init__(self, model: ModelProto) -> None:
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def chain(self, node: NodeProto, *ops: str) -> list[NodeProto]:
        """Match `node` and a chain of its producers to the op types `ops`. Empty if no match."""
        if node.op_type != ops[0]:
            return []
        if len(ops) == 1:
            return [node]
        before = (self.producers[name] for name in node.input if name in self.producers)
        chain = next(filter(None, (self.chain(other, *ops[1:]) for other in before)), [])
        return chain and [node, *chain]

    def is_erf_gelu(self, node: NodeProto) -> bool:
        """x * (0.5 * (erf(x / sqrt 2) + 1))."""
        steps = self.chain(node, "Mul", "Mul", "Add", "Erf", "Div")
        return self._matches(steps, {1: 0.5, 2: 1, 4: math.sqrt(2)})

    def is_tanh_gelu(self, node: NodeProto) -> bool:
        """x * (0.5 * (tanh(a * (x + b * x^3)) + 1))."""
        steps = self.chain(node, "Mul", "Mul", "Add", "Tanh", "Mul", "Add", "Mul", "Pow")
        return self._matches(steps, {1: 0.5, 2: 1, 4: TANH_GELU_SCALE, 6: TANH_GELU_CUBIC, 7: 3})

    def _matches(self, steps: list[NodeProto], values: dict[int, float]) -> bool:
        """Whether the chain starts from its last node's first input, with these constants."""
        if not steps or steps[-1].input[0] != steps[0].input[0]:
            return False
        return all(self._has_constant(steps[index], value) for index, value in values.items())

    def _has_constant(self, node: NodeProto, value: float) -> bool:
        tensors = (self._constants[name] for name in node.input if name in self._constants)
        arrays = map(numpy_helper.to_array, tensors)
        return any(a.size == 1 and math.isclose(a.item(), value, rel_tol=1e-5) for a in arrays)
