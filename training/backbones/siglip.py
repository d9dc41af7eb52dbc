"""SigLIP 2's two towers, laid out for export."""

from __future__ import annotations

import copy
import math

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.backbones import SIGLIP_TABLE, read_backbone, siglip_tokenizer
from sdk.bundle.settings import HeatmapConfig
from training.backbones.vit import HEAD_WIDTH, Block, head_masks

SIDE = 224
LENGTH = 64  # it was trained on texts padded to this length, and pools the last position
TABLE = SIGLIP_TABLE
HEATMAP = HeatmapConfig(centre=0.5)
_SMOOTHING = 0.8  # the heatmap blur's sigma, in patches
_HEAD = "vision_model.head"

Weights = dict[str, Tensor]


def read_weights(name: str) -> Weights:
    return safetensors.torch.load(read_backbone(name))


def tokenizer(name: str, length: int = LENGTH) -> str:
    return siglip_tokenizer(name, length)


def _load(layer: nn.Module, weights: Weights, name: str) -> None:
    layer.load_state_dict(
        {kind: weights[f"{name}.{kind}"] for kind in ("weight", "bias")}, assign=True
    )


def _linear(weights: Weights, name: str) -> nn.Linear:
    outputs, inputs = weights[f"{name}.weight"].shape
    layer = nn.Linear(inputs, outputs, device="meta")
    _load(layer, weights, name)
    return layer


def _norm(weights: Weights, name: str) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.weight"]), eps=1e-6)
    _load(layer, weights, name)
    return layer


def _blocks(weights: Weights, tower: str) -> nn.ModuleList:
    blocks = nn.ModuleList()
    while f"{(old := f'{tower}.encoder.layers.{len(blocks)}')}.mlp.fc1.bias" in weights:
        with torch.device("meta"):
            block = Block(len(weights[f"{old}.mlp.fc2.bias"]), gelu="tanh")
        joined = {}
        for kind in ("weight", "bias"):
            q, k, v = (weights[f"{old}.self_attn.{part}_proj.{kind}"] for part in "qkv")
            joined[f"qkv.{kind}"] = torch.cat([q / math.sqrt(HEAD_WIDTH), k, v])
        _load(block.qkv, joined, "qkv")
        _load(block.proj, weights, f"{old}.self_attn.out_proj")
        for number in (1, 2):
            _load(block.get_submodule(f"norm{number}"), weights, f"{old}.layer_norm{number}")
            _load(block.get_submodule(f"fc{number}"), weights, f"{old}.mlp.fc{number}")
        blocks.append(block)
    return blocks


class TextTower(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.positions = nn.Parameter(weights["text_model.embeddings.position_embedding.weight"])
        self.blocks = _blocks(weights, "text_model")
        self.norm = _norm(weights, "text_model.final_layer_norm")
        self.head = _linear(weights, "text_model.head")

    def forward(self, tokens: Tensor) -> Tensor:
        """Token embeddings (B, LENGTH, C) -> text embeddings (B, C)."""
        x = tokens + self.positions
        x = torch.cat([x[:, -1:], x[:, :-1]], dim=1)  # move the pooled position first
        for number, block in enumerate(self.blocks, 1):
            x = block(x, class_token_only=number == len(self.blocks))
        return F.normalize(self.head(self.norm(x[:, 0])), dim=-1)


class _Head(nn.Module):
    """The attention-pooling head, without its attention weights."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        values = {
            f"v.{kind}": weights[f"{_HEAD}.attention.in_proj_{kind}"].chunk(3)[2]
            for kind in ("weight", "bias")
        }
        self.values = _linear(values, "v")
        self.proj = _linear(weights, f"{_HEAD}.attention.out_proj")
        self.norm = _norm(weights, f"{_HEAD}.layernorm")
        self.fc1, self.fc2 = (_linear(weights, f"{_HEAD}.mlp.fc{number}") for number in (1, 2))

    def forward(self, values: Tensor) -> Tensor:
        x = self.proj(values)
        x = x + self.fc2(F.gelu(self.fc1(self.norm(x)), approximate="tanh"))
        return F.normalize(x, dim=-1)


class ImageTower(nn.Module):
    def __init__(self, weights: Weights, background: Tensor) -> None:
        """`background` is the text embedding of the word "background"."""
        super().__init__()
        embeddings = "vision_model.embeddings"
        width, _, patch, _ = weights[f"{embeddings}.patch_embedding.weight"].shape
        self.patches = nn.Conv2d(3, width, patch, patch)
        _load(self.patches, weights, f"{embeddings}.patch_embedding")
        self.positions = nn.Parameter(weights[f"{embeddings}.position_embedding.weight"])
        self.blocks = _blocks(weights, "vision_model")
        self.norm = _norm(weights, "vision_model.post_layernorm")

        q, k, _ = weights[f"{_HEAD}.attention.in_proj_weight"].chunk(3)
        q_bias = weights[f"{_HEAD}.attention.in_proj_bias"][:width]
        # The probe (the pooling query) is constant, so each head's scores are a dot product with
        # one fixed direction.
        probe = (q @ weights[f"{_HEAD}.probe"].ravel() + q_bias) / math.sqrt(HEAD_WIDTH)
        self.directions = nn.Parameter((probe[:, None] * k).unflatten(0, (-1, HEAD_WIDTH)).sum(1).T)
        self.register_buffer("masks", head_masks(width))
        self.picture_head = _Head(weights)
        # A copy, so that it can be quantised while the image's head, which is cheap, stays in
        # float.
        self.patch_head = copy.deepcopy(self.picture_head)
        along = torch.arange(SIDE // patch) / _SMOOTHING
        blur = (-((along[:, None] - along) ** 2) / 2).exp()
        blur = torch.kron(blur, blur) / blur.sum(dim=1).max() ** 2
        # Pad the blur with the mean over all patches.
        self.register_buffer("blur", blur + (1 - blur.sum(dim=1, keepdim=True)) / len(blur))
        self.background = nn.Parameter(background)

    @classmethod
    def without_background(cls, name: str) -> ImageTower:
        """For a model that has no use for the text tower, which gives `background`."""
        weights = read_weights(name)
        return cls(weights, torch.zeros_like(weights["vision_model.post_layernorm.weight"]))

    def tokens(self, image: Tensor) -> Tensor:
        pixels = image.float().permute(0, 3, 1, 2) / 127.5 - 1
        x = self.patches(pixels).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 (B, S, S, 3) -> the image embedding (B, C), and patch embeddings (B, N, C).

        A patch embedding is the pooling head's output for that patch alone, blurred with its
        neighbours.
        """
        x = self.tokens(image)
        attention = (x @ self.directions).transpose(1, 2).softmax(dim=-1)
        # Pool before projecting, so that the image embedding needs none of the per-patch work.
        by_head = self.picture_head.values(attention @ x) * self.get_buffer("masks")
        vector = self.picture_head(by_head.sum(dim=1))
        patches = self.get_buffer("blur") @ self.patch_head(self.patch_head.values(x))
        # Some patches respond to every phrase. Projecting out the background direction suppresses
        # them.
        likeness = (patches * self.background).sum(dim=-1, keepdim=True)
        return vector, patches - likeness * self.background
