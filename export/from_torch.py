"""PyTorch to ONNX: the one step of an export that needs torch."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import msgspec
import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from engines.backbones import read_backbone
from export.draft import Draft, npz
from export.graphs import Rewrite
from export.samples import gate_photos
from export.sources import Source
from sdk.bundle import Arrays, Graph, Manifest, Tensor, reference_file
from sdk.extractor import GRAPH, codebook_file
from sdk.local import KINDS
from sdk.retriever import TASK
from training.checkpoint import Checkpoint
from training.delg.config import ModelConfig
from training.delg.model import Delg, Extraction
from training.state import load_trained_state

OPSET = 18  # LayerNorm is one operator from 17, and TensorRT 10.3 reads up to 20
MAX_BATCH = 8


def load_network(checkpoint: Checkpoint) -> Extraction:
    config = msgspec.convert(checkpoint.notes["config"]["model"], ModelConfig)
    model = Delg(config, read_backbone(config.backbone, checkpoint.notes["backbone_sha256"]))
    load_trained_state(model, checkpoint.part("model"))
    return Extraction(model).eval().requires_grad_(False)


def new_bundle(source: Source) -> tuple[Draft, dict[str, ModelProto]]:
    """A bundle with everything but its graphs, and those in FP32, yet to pass the gate."""
    network = load_network(source.checkpoint)
    settings = {
        "working_side": source.checkpoint.notes["working_side"],
        "image_side": max(network.sizes),
        "attention_threshold": network.model.get_buffer("attention_threshold").item(),
        "local_features": network.model.config.local_features,
    }
    photos = gate_photos(settings["working_side"])
    inputs = {"image": np.stack([photo.squashed(settings["image_side"]) for photo in photos])}
    results = network(torch.tensor(inputs["image"]))
    outputs = {name: x.numpy() for name, x in zip(network.output_names, results, strict=True)}
    graph = Graph(
        inputs=_tensors(inputs),
        outputs=_tensors(outputs),
        located_by={"descriptors": "positions", "attention": "positions"},
        max_batch=MAX_BATCH,
    )
    draft = Draft(
        Manifest(
            source.name,
            source.revision,
            TASK,
            source.fingerprint,
            source.licence,
            settings,
            graphs={GRAPH: graph},
            files={},
        )
    )
    draft.put(reference_file(GRAPH), npz(inputs | outputs))
    for name in {kind.source for kind in KINDS.values()}:
        draft.put(codebook_file(name), npz(source.checkpoint.part(f"codebook.{name}")))
    return draft, {GRAPH: to_onnx(network, inputs, list(outputs))}


def to_onnx(network: nn.Module, inputs: Arrays, outputs: list[str]) -> ModelProto:
    """Only the batch axis is dynamic."""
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
    model = program.model_proto
    graph = Rewrite(model)
    for node in model.graph.node:
        # The exporter's notes hold stack traces, with the paths of this machine.
        graph.keep(node).ClearField("metadata_props")
    return graph.finish()


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: Tensor(array.dtype.name, array.shape[1:]) for name, array in arrays.items()}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, and on torchvision, which is not used."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
