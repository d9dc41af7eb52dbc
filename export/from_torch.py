"""PyTorch to ONNX: the one step of an export that needs torch."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import numpy as np
import onnxscript.optimizer
import torch
from onnx import ModelProto
from torch import nn

from export.draft import Draft, npz
from export.networks import Network, fill
from export.passes.graphs import OPSET, Rewrite
from export.sources import Source
from sdk._util.arrays import Arrays
from sdk.bundle.layout import reference_file
from sdk.bundle.manifest import Graph, Tensor


def new_bundle(source: Source) -> tuple[Draft, Iterator[tuple[str, ModelProto]]]:
    """Return a draft with no graphs yet, and its FP32 graphs, which have not been validated."""
    draft, networks = fill(source)
    for name, network in networks.items():
        outputs = run(network)
        draft.put(reference_file(name), npz(network.inputs | outputs))
        draft.manifest.graphs[name] = describe(network, outputs)
    return draft, (
        (name, to_onnx(n.module, n.inputs, list(n.outputs))) for name, n in networks.items()
    )


def describe(network: Network, outputs: Arrays) -> Graph:
    tensors = Tensor.describe(network.inputs), Tensor.describe(outputs)
    return Graph(*tensors, network.located_by, network.max_batch, tolerance=network.tolerance)


def run(network: Network, device: str = "cpu") -> Arrays:
    inputs = network.exact_inputs or network.inputs
    results = network.module.to(device)(*(torch.tensor(x, device=device) for x in inputs.values()))
    results = results if isinstance(results, tuple) else (results,)
    pairs = zip(network.outputs, results, strict=True)
    return {name: (x.float() if x.is_floating_point() else x).cpu().numpy() for name, x in pairs}


def to_onnx(network: nn.Module, inputs: Arrays, outputs: list[str]) -> ModelProto:
    """Export `network` with only the batch axis dynamic."""
    example = tuple(torch.tensor(array[:2]) for array in inputs.values())
    batch = torch.export.Dim("batch")
    with _quiet():
        program = torch.onnx.export(
            network,
            example,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        # Fold slices and transposes of weights: only a plain constant can be quantised to INT8.
        onnxscript.optimizer.fold_constants(
            program.model, should_fold=lambda node: node.op_type in ("Slice", "Transpose") or None
        )
    model = program.model_proto
    graph = Rewrite(model)
    # TensorRT accepts uint8 only as a Cast's input, so Shape nodes read the Cast's output instead.
    pixels = {name for name, array in inputs.items() if array.dtype == np.uint8}
    casts = [n for n in model.graph.node if n.op_type == "Cast" and n.input[0] in pixels]
    cast_of = {node.input[0]: node.output[0] for node in casts}
    for node in sorted(model.graph.node, key=lambda node: node not in casts):
        is_size = node.op_type == "Shape" and node.input[0] in cast_of
        copy = graph.keep(node, {0: cast_of[node.input[0]]} if is_size else None)
        copy.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return graph.finish()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's messages about its internals and about torchvision (unused)."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
