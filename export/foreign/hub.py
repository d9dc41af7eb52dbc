"""A Hugging Face or timm image model, converted through PyTorch."""

from __future__ import annotations

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from engines.backbones import hub_folder, read_backbone
from export.errors import ExportError
from export.foreign.source import OUTPUT, Converted, ForeignSource
from export.from_torch import run, to_onnx
from export.networks import Network
from export.passes.folding import folded
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk.bundle.manifest import MAX_BATCH
from training.backbones.hub import HubModel, load_hub_model
from training.backbones.loading import Normalise


class _UnitVector(nn.Module):
    def __init__(self, model: HubModel) -> None:
        super().__init__()
        self.normalise = Normalise(model.preprocessing.mean, model.preprocessing.deviation)
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return F.normalize(self.model(self.normalise(image))[1], dim=-1)


def hub_source(name: str) -> ForeignSource:
    folder = hub_folder(name)
    model = load_hub_model(folder)

    def convert(inputs: Arrays) -> Converted:
        network = Network(_UnitVector(model).eval(), inputs, (OUTPUT,))
        try:
            graph = to_onnx(network.module, inputs, [OUTPUT])
        except Exception as error:  # the exporter passes on whatever the model's code raises
            raise ExportError(
                f"PyTorch cannot convert {name} ({str(error)[:300]}); "
                "write an ONNX file with its own tools, and export that"
            ) from error
        return Converted(folded(graph), run(network), MAX_BATCH)

    digest = sha256(read_backbone(str(folder))) + sha256((folder / "config.json").read_bytes())
    return ForeignSource(Path(name).absolute().name, digest, model.preprocessing, convert)
