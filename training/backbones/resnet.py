"""A bottleneck ResNet of any depth, with frozen batch norms folded into the convolutions."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GEM_POWER = 3.0


def generalised_mean(features: Tensor) -> Tensor:
    """GeM pooling (Radenovic et al., 2018): (B, C, H, W) -> (B, C).

    Computed in FP32, since a cube overflows FP16 from 41 up.
    """
    return features.float().clamp(min=1e-6).pow(GEM_POWER).mean(dim=(2, 3)).pow(1 / GEM_POWER)


def _convolution(weights: dict[str, Tensor], conv: str, norm: str, stride: int = 1) -> nn.Conv2d:
    kernel = weights[f"{conv}.weight"]
    scale = weights[f"{norm}.weight"] * torch.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
    out_channels, in_channels, side, _ = kernel.shape
    layer = nn.Conv2d(in_channels, out_channels, side, stride, padding=side // 2)
    layer.weight = nn.Parameter(kernel * scale[:, None, None, None])
    layer.bias = nn.Parameter(weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale)
    return layer


class Bottleneck(nn.Module):
    def __init__(self, weights: dict[str, Tensor], name: str, stride: int) -> None:
        super().__init__()
        self.reduce = _convolution(weights, f"{name}.conv1", f"{name}.bn1")
        self.mix = _convolution(weights, f"{name}.conv2", f"{name}.bn2", stride)
        self.expand = _convolution(weights, f"{name}.conv3", f"{name}.bn3")
        self.shortcut: nn.Module = nn.Identity()
        if f"{name}.downsample.0.weight" in weights:
            self.shortcut = _convolution(
                weights, f"{name}.downsample.0", f"{name}.downsample.1", stride
            )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.expand(F.relu(self.mix(F.relu(self.reduce(x))))))


class ResNet(nn.Module):
    """Gives DELG its two inputs: the conv4 map, and the GeM of conv5."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        """`weights` are named as in timm and torchvision."""
        super().__init__()
        self.stem = _convolution(weights, "conv1", "bn1", stride=2)
        self.stages = nn.ModuleList()
        for stage in range(1, 5):
            blocks = nn.Sequential()
            while f"layer{stage}.{len(blocks)}.conv1.weight" in weights:
                stride = 2 if stage > 1 and not len(blocks) else 1
                blocks.append(Bottleneck(weights, f"layer{stage}.{len(blocks)}", stride))
            self.stages.append(blocks)
        self.shallow_width = len(weights["layer3.0.conv3.weight"])
        self.deep_width = len(weights["layer4.0.conv3.weight"])

    def last_stages(self, count: int) -> list[nn.Module]:
        return [self.stem, *self.stages][-count:]

    def cell_centres(self, side: int) -> Tensor:
        """Along a side of length 1. Padding centres cell i on pixel 16 i."""
        return (torch.arange(-(-side // 16)) * 16 + 0.5) / side

    def feature_map(self, pixels: Tensor) -> Tensor:
        """(B, 3, S, S) -> conv5, (B, (S/32)^2, D)."""
        return self.stages[3](self._conv4(pixels)).flatten(2).transpose(1, 2)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, S, S) -> shallow (B, (S/16)^2, C), deep (B, D)."""
        shallow = self._conv4(pixels)
        return shallow.flatten(2).transpose(1, 2), generalised_mean(self.stages[3](shallow))

    def _conv4(self, pixels: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem(pixels)), 3, 2, 1)
        return self.stages[2](self.stages[1](self.stages[0](x)))
