"""A user's own model as the source of a retrieval bundle, which an Embedder takes too."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

from onnx import ModelProto

from engines import SHIPPED
from engines.preprocessing import Preprocessing
from export.draft import Draft, npz
from export.samples import gate_images
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk.bundle.layout import RETRIEVAL, RETRIEVAL_GRAPH, codebook_file, reference_file
from sdk.bundle.manifest import Graph, Manifest, Tensor
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import RetrievalSettings
from sdk.features.graphs import BUILTIN

OUTPUT = "global"


@dataclass(frozen=True)
class Converted:
    model: ModelProto  # from uint8 `image` to a unit vector
    outputs: Arrays  # for the gate's inputs, by the model's own library
    max_batch: int


@dataclass(frozen=True)
class ForeignSource:
    given_name: str
    digest: str  # of the network and its weights
    preprocessing: Preprocessing
    convert: Callable[[Arrays], Converted]
    revision: int = 1

    @property
    def name(self) -> str:
        return f"{self.given_name}-own" if self.given_name in SHIPPED else self.given_name

    @property
    def fingerprint(self) -> str:
        return sha256(json.dumps([self.digest, asdict(self.preprocessing)]).encode())

    def new_bundle(
        self, say: Callable[[str], None]
    ) -> tuple[Draft, Iterator[tuple[str, ModelProto]]]:
        """As `from_torch.new_bundle`."""
        steps = self.preprocessing
        say(f"{self.name}: converting, for {steps}")
        settings = RetrievalSettings(
            image_side=steps.side,
            working_side=max(RetrievalSettings.working_side, steps.side),
            resample=steps.resample,
            crop_from=steps.crop_from,
            crop_rounds=steps.crop_rounds,
            foreign=True,
            attention_threshold=0.0,
            local_features="rootsift",
        )
        inputs = gate_images(settings)
        converted = self.convert(inputs)
        tensors = Tensor.describe(inputs), Tensor.describe(converted.outputs)
        graphs = {RETRIEVAL_GRAPH: Graph(*tensors, {}, converted.max_batch)}
        identity = self.name, self.revision, RETRIEVAL, self.fingerprint
        draft = Draft(Manifest(*identity, "the model's own", settings, graphs, files={}))
        draft.put(reference_file(RETRIEVAL_GRAPH), npz(inputs | converted.outputs))
        draft.put(codebook_file("rootsift"), Bundle(BUILTIN).read(codebook_file("rootsift")))
        return draft, iter([(RETRIEVAL_GRAPH, converted.model)])
