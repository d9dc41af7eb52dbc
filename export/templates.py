"""The shipped models' graphs without their weights, which export with no PyTorch.

A template is a zip file in `engines/graphs`: a manifest, the FP32 graphs, their bindings to the
published weights, the INT8 decisions, and PyTorch's outputs. `export.write_templates` makes them.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import onnx
import safetensors.numpy
from onnx import ModelProto, numpy_helper

from engines import GRAPHS
from engines.backbones import BACKBONES, SIGLIP_TABLE, read_backbone, siglip_tokenizer
from export.bindings import Binding
from export.draft import Draft, npy, npz
from export.quantisation.sensitivity import Decisions
from export.samples import GATE_TEXTS, gate_images, sample_texts
from export.sources import Source
from sdk._util.arrays import Arrays
from sdk.bundle.layout import MANIFEST, TABLE_FILE, TOKENIZER_FILE, graph_file, reference_file
from sdk.bundle.manifest import Manifest, revision_name
from sdk.bundle.settings import EmbeddingSettings

CONTENTS = "contents.json"
CONSTANTS = "constants.npz"  # that are no published tensor's rows; templates share them


class GraphContents(msgspec.Struct):
    bindings: dict[str, Binding]
    kept: dict[str, str]  # the other large constants' keys
    int8: dict[str, Decisions]  # by variant


def published_tensors(source: Source) -> Arrays:
    """All that a source's graphs are made from: its backbones, and its own checkpoint."""
    notes, tensors = source.checkpoint.notes, dict(source.checkpoint.arrays)
    named = [*notes["config"]["model"].values(), notes.get("joined", {}).get("backbone")]
    for name in dict.fromkeys(name for name in named if str(name) in BACKBONES):
        weights = safetensors.numpy.load(read_backbone(name))
        tensors |= {f"{name}/{key}": weights[key] for key in sorted(weights)}
    return tensors


def template_path(source: Source, folder: Path = GRAPHS) -> Path:
    return folder / f"{revision_name(source.name, source.revision)}.zip"


def find_template(source: Source, folder: Path = GRAPHS) -> Template | None:
    if not (path := template_path(source, folder)).is_file():
        return None
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = Manifest.parse(files[MANIFEST], path / MANIFEST)
    contents = msgspec.json.decode(files[CONTENTS], type=dict[str, GraphContents])
    template = Template(source, folder, manifest, contents, files)
    return template if manifest.fingerprint == source.fingerprint else None


@dataclass(frozen=True)
class Template:
    source: Source
    folder: Path
    manifest: Manifest
    contents: dict[str, GraphContents]
    files: dict[str, bytes]

    def new_bundle(self) -> tuple[Draft, Iterator[tuple[str, ModelProto]]]:
        """As `from_torch.new_bundle`. `Variants.validate_and_add` completes each reference."""
        draft, tensors = Draft(self.manifest), published_tensors(self.source)
        for name in self.manifest.files:
            draft.put(name, self.files[name])
        if isinstance(self.manifest.settings, EmbeddingSettings):
            backbone = self.source.checkpoint.notes["config"]["model"]["backbone"]
            table = tensors.pop(f"{backbone}/{SIGLIP_TABLE}")
            draft.put(TABLE_FILE, npy(table.astype(np.float16)))
            draft.put(
                TOKENIZER_FILE, siglip_tokenizer(backbone, self.manifest.settings.length).encode()
            )
        return draft, ((graph, self._graph(graph, draft, tensors)) for graph in self.contents)

    def _graph(self, graph: str, draft: Draft, tensors: Arrays) -> ModelProto:
        model, contents = (
            onnx.load_from_string(self.files[graph_file(graph, "fp32")]),
            self.contents[graph],
        )
        with np.load(self.folder / CONSTANTS) as kept:
            for tensor in model.graph.initializer:
                if binding := contents.bindings.get(tensor.name):
                    tensor.CopyFrom(
                        numpy_helper.from_array(binding.bind(tensors, kept), tensor.name)
                    )
                elif key := contents.kept.get(tensor.name):
                    tensor.CopyFrom(numpy_helper.from_array(kept[key], tensor.name))
        draft.put(reference_file(graph), npz(self._reference(graph, draft)))
        return model

    def _reference(self, graph: str, draft: Draft) -> Arrays:
        """PyTorch's embeddings. Its other outputs are large, so only one item's are shipped."""
        spec, settings = self.manifest.graphs[graph], self.manifest.settings
        inputs = (
            gate_images(settings) if "image" in spec.inputs else sample_texts(draft, GATE_TEXTS)
        )
        with np.load(io.BytesIO(self.files[reference_file(graph)])) as shipped:
            return inputs | {n: shipped[n].astype(spec.outputs[n].dtype) for n in shipped}
