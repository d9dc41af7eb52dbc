"""Constant folding for graphs that others wrote: only a plain constant can be quantised."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx
from onnx import ModelProto

from sdk.backends.onnx_runtime import import_onnxruntime


def folded(model: ModelProto) -> ModelProto:
    """By onnxruntime's basic optimisations, which keep to standard operators."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        ort.InferenceSession(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            # This one would flatten the batch into the rows that the other passes read.
            disabled_optimizers=["MatMulAddFusion"],
        )
        result = onnx.load(path)
    del result.opset_import[:]  # onnxruntime lists all its domains
    result.opset_import.extend(model.opset_import)
    return result
