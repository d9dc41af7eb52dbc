"""DINOv2's vision transformer, laid out for export: one QKV matmul and a fixed input size."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 14
HEAD_WIDTH = 64


def head_masks(width: int) -> Tensor:
    """(heads, width): 1 on each head's own channels."""
    return (torch.arange(width) // HEAD_WIDTH == torch.arange(width // HEAD_WIDTH)[:, None]).float()


class Block(nn.Module):
    def __init__(self, width: int, gelu: str = "none") -> None:
        super().__init__()
        self.gelu = gelu
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, class_token_only: bool = False) -> Tensor:
        """(B, N, C) -> (B, N, C), or (B, 1, C) where nothing reads the patch tokens any more."""
        if class_token_only:
            x = x[:, :1] + self.proj(self._attend_from_first(self.norm1(x)))
        else:
            x = x + self.proj(self._attend(self.norm1(x)))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x)), approximate=self.gelu))

    def _attend(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
        q, k, v = qkv.split(qkv.shape[1] // 3, dim=1)
        # The usual 1/sqrt(64) is folded into the query weights when they are loaded.
        if torch.compiler.is_exporting():
            mixed = (q @ k.transpose(2, 3)).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, scale=1.0)
        return mixed.transpose(1, 2).flatten(2)

    def _attend_from_first(self, x: Tensor) -> Tensor:
        """The first row of `_attend`. With one query, per-token keys and values are not needed."""
        weight, bias, width = self.qkv.weight, self.qkv.bias, x.shape[-1]
        q, k, v = (slice(start, start + width) for start in (0, width, 2 * width))
        masks = head_masks(width).to(x)
        # The key bias is omitted: it shifts all of a head's scores equally, which softmax ignores.
        directions = (F.linear(x[:, :1], weight[q], bias[q]) * masks) @ weight[k]
        pooled = (directions @ x.transpose(1, 2)).softmax(-1) @ x
        return (F.linear(pooled, weight[v], bias[v]) * masks).sum(dim=1, keepdim=True)


class VisionTransformer(nn.Module):
    """Gives DELG its two inputs: a shallow map of patch tokens, and the class token."""

    def __init__(self, weights: dict[str, Tensor], sizes: list[int], taps: tuple[int, ...]) -> None:
        """`weights` are named as in transformers' Dinov2Model; `taps` count blocks from 1."""
        super().__init__()
        width = weights["layernorm.weight"].numel()
        depth = sum(name.endswith("norm1.weight") for name in weights)
        if not all(0 < tap < depth for tap in taps):
            raise ValueError(f"taps must name blocks from 1 to {depth - 1}, not {list(taps)}")
        if any(size % PATCH for size in sizes):
            raise ValueError(f"image sizes must be multiples of {PATCH}, not {sizes}")
        self.taps = taps
        self.shallow_width = width * len(taps)
        self.deep_width = width
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.load_state_dict(_renamed(weights, depth))

        positions = weights["embeddings.position_embeddings"]
        self.class_token = nn.Parameter(weights["embeddings.cls_token"] + positions[:, :1])
        for size in sizes:
            resized = _resize_positions(positions[:, 1:], size // PATCH)
            self.register_buffer(f"positions{size}", resized, persistent=False)

    def last_stages(self, count: int) -> list[nn.Module]:
        return [*self.blocks[-count:], self.norm]

    def cell_centres(self, side: int) -> Tensor:
        """Along a side of length 1."""
        return (torch.arange(side // PATCH) * PATCH + PATCH / 2) / side

    def feature_map(self, pixels: Tensor) -> Tensor:
        """(B, 3, S, S) -> the last block's patch tokens, (B, (S/14)^2, C)."""
        x = self._tokens(pixels)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, 1:])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, S, S) -> shallow (B, (S/14)^2, C), deep (B, C)."""
        x = self._tokens(pixels)
        shallow = []
        for number, block in enumerate(self.blocks, 1):
            x = block(x, class_token_only=number == len(self.blocks))
            if number in self.taps:
                # Explicit gain and bias: TensorRT 10.3 is not known to accept a LayerNorm without a
                # bias.
                gain, bias = torch.ones_like(self.norm.weight), torch.zeros_like(self.norm.bias)
                shallow.append(F.layer_norm(x[:, 1:], x.shape[-1:], gain, bias, eps=1e-6))
        return torch.cat(shallow, dim=-1) if shallow else x[..., :0], self.norm(x[:, 0])

    def _tokens(self, pixels: Tensor) -> Tensor:
        x = self.patches(pixels).flatten(2).transpose(1, 2)
        x = x + self.get_buffer(f"positions{pixels.shape[-1]}")
        return torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1)


def _resize_positions(positions: Tensor, side: int) -> Tensor:
    trained = math.isqrt(positions.shape[1])
    grid = positions.transpose(1, 2).unflatten(2, (trained, trained))
    return F.interpolate(grid, (side, side), mode="bicubic").flatten(2).transpose(1, 2).contiguous()


def _renamed(weights: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    """Join Q, K and V, and fold each layer scale into the linear layer before it."""
    state = {}
    for kind in ("weight", "bias"):
        state[f"patches.{kind}"] = weights[f"embeddings.patch_embeddings.projection.{kind}"]
        state[f"norm.{kind}"] = weights[f"layernorm.{kind}"]
        for i in range(depth):
            old, new = f"encoder.layer.{i}", f"blocks.{i}"
            q, k, v = (
                weights[f"{old}.attention.attention.{part}.{kind}"]
                for part in ("query", "key", "value")
            )
            state[f"{new}.qkv.{kind}"] = torch.cat([q / math.sqrt(HEAD_WIDTH), k, v])
            for ours, theirs in (("norm1", "norm1"), ("norm2", "norm2"), ("fc1", "mlp.fc1")):
                state[f"{new}.{ours}.{kind}"] = weights[f"{old}.{theirs}.{kind}"]
            for ours, theirs, n in (("proj", "attention.output.dense", 1), ("fc2", "mlp.fc2", 2)):
                scale = weights[f"{old}.layer_scale{n}.lambda1"]
                scale = scale[:, None] if kind == "weight" else scale
                state[f"{new}.{ours}.{kind}"] = weights[f"{old}.{theirs}.{kind}"] * scale
    return state
