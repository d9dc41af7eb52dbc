"""Most calls want only a graph's first output, its vector. The others are its details."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from export.graphs import Rewrite
from sdk.backends.onnx_runtime import DETAILS_SWITCH


def without_details(model: ModelProto) -> ModelProto:
    graph = Rewrite(model)
    graph.nodes += model.graph.node
    return graph.finish(model.graph.output[:1])


def with_optional_details(model: ModelProto) -> ModelProto:
    """onnxruntime runs every node, whatever is asked of it, so these go under a switch."""
    if len(details := model.graph.output[1:]) == 0:
        return model
    lean = without_details(model)
    computed = {name for node in lean.graph.node for name in node.output}
    nodes = [node for node in model.graph.node if node.output[0] not in computed]
    # onnxruntime fuses and packs a weight only within the graph that holds it.
    used = {name for node in nodes for name in node.input}
    wanted = helper.make_graph(nodes, "details", [], [])
    wanted.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in used)
    _rename_own_tensors(wanted)
    skipped = helper.make_graph([], "no details", [], [])
    for value in details:
        kind = value.type.tensor_type.elem_type
        nothing = helper.make_tensor(value.name, kind, [0], [])
        skipped.node.append(helper.make_node("Constant", [], [f"no/{value.name}"], value=nothing))
        skipped.output.append(helper.make_tensor_value_info(f"no/{value.name}", kind, None))
        wanted.output.append(helper.make_tensor_value_info(f"details/{value.name}", kind, None))
        lean.graph.output.append(helper.make_tensor_value_info(value.name, kind, None))
    names = [value.name for value in details]
    lean.graph.node.append(
        helper.make_node("If", [DETAILS_SWITCH], names, then_branch=wanted, else_branch=skipped)
    )
    lean.graph.input.append(helper.make_tensor_value_info(DETAILS_SWITCH, TensorProto.BOOL, []))
    lean.graph.initializer.append(numpy_helper.from_array(np.array(True), DETAILS_SWITCH))
    return lean


def _rename_own_tensors(branch: GraphProto) -> None:
    """A branch may not reuse a name of the graph around it."""
    own = {tensor.name for tensor in branch.initializer}
    own.update(name for node in branch.node for name in node.output if name)
    for tensor in branch.initializer:
        tensor.name = f"details/{tensor.name}"
    for names in (names for node in branch.node for names in (node.input, node.output)):
        names[:] = [f"details/{name}" if name in own else name for name in names]
