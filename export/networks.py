"""For each kind of checkpoint: its networks, and what else goes into its bundle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import torch
from torch import nn

from engines.backbones import is_hub_model, read_backbone
from export.draft import Draft, npy, npz
from export.joint import JointExtraction
from export.samples import GATE_TEXTS, gate_images, sample_texts
from export.sources import Source
from sdk._util.arrays import Arrays
from sdk.bundle.layout import (
    EMBEDDING,
    HEAD_FILE,
    IMAGE_GRAPH,
    RETRIEVAL,
    RETRIEVAL_GRAPH,
    TABLE_FILE,
    TEXT_GRAPH,
    TOKENIZER_FILE,
    VERIFICATION,
    VERIFICATION_GRAPH,
    codebook_file,
)
from sdk.bundle.manifest import MAX_BATCH, Graph, Manifest
from sdk.bundle.settings import (
    CosineCalibration,
    EmbeddingSettings,
    HeatmapConfig,
    ImageSettings,
    RetrievalSettings,
    SemanticPart,
    VerificationSettings,
)
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.preprocess import text
from training.backbones import siglip
from training.checkpoint import Checkpoint
from training.delg import config as delg_config
from training.delg.model import Delg, Extraction
from training.semantic import config as semantic_config
from training.semantic.model import Semantic
from training.siamese import config as siamese_config
from training.siamese.model import Siamese
from training.state import load_trained_state


@dataclass(frozen=True)
class Network:
    module: nn.Module
    inputs: Arrays  # the gate's, as the SDK makes them
    outputs: tuple[str, ...] = ("vector",)
    located_by: dict[str, str] = field(default_factory=dict)
    exact_inputs: Arrays | None = None  # for PyTorch, where the SDK's are rounded
    tolerance: float = Graph.tolerance
    max_batch: int = MAX_BATCH


Networks = dict[str, Network]


def fill(source: Source) -> tuple[Draft, Networks]:
    """A draft with its settings and side files, and the networks that it still needs graphs of."""
    task, prepare = _PAPERS[source.checkpoint.notes["paper"]]
    identity = source.name, source.revision, task, source.fingerprint, source.licence
    draft = Draft(Manifest(*identity, settings=ImageSettings(), graphs={}, files={}))
    networks, config = prepare(source, draft), source.checkpoint.notes["config"]["model"]
    if is_hub_model(config.get("backbone") or config["tower"]):
        _set_settings(draft, replace(draft.manifest.settings, foreign=True))
    for network in networks.values():
        network.module.eval().requires_grad_(False)
    return draft, networks


def _backbone(checkpoint: Checkpoint, name: str) -> bytes:
    return read_backbone(name, checkpoint.notes["backbone_sha256"])


def _set_settings(draft: Draft, settings: ImageSettings) -> None:
    draft.manifest = replace(draft.manifest, settings=settings)


def _delg(source: Source, draft: Draft) -> Networks:
    checkpoint = source.checkpoint
    config = msgspec.convert(checkpoint.notes["config"]["model"], delg_config.ModelConfig)
    model = Delg(config, _backbone(checkpoint, config.backbone))
    load_trained_state(model, checkpoint.part("model"))
    settings = RetrievalSettings(
        working_side=checkpoint.notes["working_side"],
        image_side=max(config.sizes),
        attention_threshold=model.get_buffer("attention_threshold").item(),
        local_features=config.local_features,
    )
    if tuned := checkpoint.notes.get("tuned"):
        calibration = CosineCalibration(**tuned["calibration"])
        settings = replace(settings, evidence_weight=tuned["weight"], calibration=calibration)
    _set_settings(draft, settings)
    for name in sorted({kind.codebook for kind in FEATURE_TYPES.values()}):
        draft.put(codebook_file(name), npz(checkpoint.part(f"codebook.{name}")))
    located_by = {"descriptors": "positions", "attention": "positions"}
    inputs = gate_images(settings)
    return {
        RETRIEVAL_GRAPH: Network(Extraction(model), inputs, Extraction.output_names, located_by)
    }


def _joint(source: Source, draft: Draft) -> Networks:
    network, joined = _delg(source, draft)[RETRIEVAL_GRAPH], source.checkpoint.notes["joined"]
    assert isinstance(network.module, Extraction)
    tower = siglip.ImageTower.without_background(joined["backbone"])
    module = JointExtraction(network.module, tower, joined["weight"])
    centre = tuple(round(x, 4) for x in source.checkpoint.arrays["semantic.centre"].tolist())
    part = SemanticPart(joined["fingerprint"], module.split, joined["weight"], centre)
    _set_settings(draft, replace(draft.manifest.settings_as(RetrievalSettings), semantic=part))
    return {RETRIEVAL_GRAPH: replace(network, module=module, outputs=module.output_names)}


def _siamese(source: Source, draft: Draft) -> Networks:
    checkpoint = source.checkpoint
    config = msgspec.convert(checkpoint.notes["config"]["model"], siamese_config.ModelConfig)
    model = Siamese(config, b"" if config.takes_drawings else _backbone(checkpoint, config.tower))
    load_trained_state(model, checkpoint.part("model"))
    settings = VerificationSettings(
        working_side=checkpoint.notes["working_side"],
        image_side=config.side,
        drawings=config.takes_drawings,
        geometry=config.geometry and not config.takes_drawings,
        same_vectors=source.same_vectors,
    )
    _set_settings(draft, settings)
    slope, geometry, offset = checkpoint.arrays["calibration"]
    inputs = gate_images(settings)
    dimensions = model.tower.eval()(torch.tensor(inputs["image"][:1])).shape[1]
    head = {
        "weights": slope * model.head_weights(dimensions).detach().numpy(),
        "bias": slope * checkpoint.arrays["model.head.bias"][0] + offset,
        "geometry": geometry,
    }
    draft.put(HEAD_FILE, npz(head))
    return {VERIFICATION_GRAPH: Network(model.tower, inputs)}


def _siglip(source: Source, draft: Draft) -> Networks:
    checkpoint = source.checkpoint
    name = checkpoint.notes["config"]["model"]["backbone"]
    weights = siglip.read_weights(name)
    settings = EmbeddingSettings(
        image_side=siglip.SIDE, resample="bilinear", heatmap=siglip.HEATMAP, length=siglip.LENGTH
    )
    tokenizer, table, textual = (
        siglip.tokenizer(name),
        weights[siglip.TABLE],
        siglip.TextTower(weights),
    )
    ids, _ = text.Tokeniser(tokenizer, siglip.LENGTH).encode(["background"])
    visual = siglip.ImageTower(weights, textual(table[ids])[0].detach())
    return _two_towers(draft, settings, visual, textual, tokenizer, table.numpy())


def _semantic(source: Source, draft: Draft) -> Networks:
    checkpoint = source.checkpoint
    config = msgspec.convert(checkpoint.notes["config"]["model"], semantic_config.ModelConfig)
    model = Semantic(config, _backbone(checkpoint, config.backbone), checkpoint.notes["tokenizer"])
    load_trained_state(model, checkpoint.part("model"))
    settings = EmbeddingSettings(
        image_side=config.side,
        heatmap=HeatmapConfig(top_share=config.heatmap_share),
        length=config.tokens,
        lines=tuple(config.lines),
        masked=config.masked,
    )
    table = model.words.weight.detach().numpy()
    return _two_towers(draft, settings, model.visual, model.text, model.tokenizer, table)


def _two_towers(
    draft: Draft,
    settings: EmbeddingSettings,
    visual: nn.Module,
    textual: nn.Module,
    tokenizer: str,
    table: np.ndarray,
) -> Networks:
    _set_settings(draft, settings)
    draft.put(TOKENIZER_FILE, tokenizer.encode())
    draft.put(TABLE_FILE, npy(table.astype(np.float16)))
    texts = sample_texts(draft, GATE_TEXTS)
    tokeniser = text.Tokeniser(tokenizer, settings.length, settings.lines)
    exact = texts | {"tokens": table[tokeniser.encode(GATE_TEXTS, warn=False)[0]]}
    return {
        IMAGE_GRAPH: Network(visual, gate_images(settings), ("vector", "patches")),
        TEXT_GRAPH: Network(textual, texts, exact_inputs=exact),
    }


_PAPERS: dict[str, tuple[str, Callable[[Source, Draft], Networks]]] = {
    "delg": (RETRIEVAL, _delg),
    "joint": (RETRIEVAL, _joint),
    "siamese": (VERIFICATION, _siamese),
    "siglip": (EMBEDDING, _siglip),
    "semantic": (EMBEDDING, _semantic),
}
