"""Three towers and the weighted-L1 head that they share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.errors import InputError
from training.backbones.loading import Normalise, build_backbone
from training.siamese.config import ModelConfig


def _as_floats(drawings: Tensor) -> Tensor:
    return drawings.float().permute(0, 3, 1, 2) / 255


def _channels_last(pixels: Tensor) -> Tensor:
    """A third faster on a CPU."""
    return pixels if torch.compiler.is_exporting() else pixels.to(memory_format=torch.channels_last)


class KochTower(nn.Module):
    """Unpadded convolutions, each but the last pooled, and a sigmoid layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, side = 1, config.side
        for filters, kernel in zip(config.filters, config.kernels, strict=True):
            if layers:
                layers.append(nn.MaxPool2d(2))
                side //= 2
            layers += [nn.Conv2d(channels, filters, kernel), nn.ReLU()]
            channels, side = filters, side - kernel + 1
            if side < 1:
                raise InputError(
                    f"the kernels {config.kernels} leave nothing of {config.side} pixels; "
                    "make them smaller"
                )
        self.width = config.width
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * side * side, self.width), nn.Sigmoid()
        )
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                (initialise_as_koch if config.initialisation == "koch" else _initialise_as_he)(
                    layer
                )

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(_channels_last(_as_floats(image)))


def initialise_as_koch(layer: nn.Conv2d | nn.Linear) -> None:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, 0, 0.01 if isinstance(layer, nn.Conv2d) else 0.2)
    nn.init.normal_(layer.bias, 0.5, 0.01)


def _initialise_as_he(layer: nn.Conv2d | nn.Linear) -> None:
    assert layer.bias is not None
    nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)


class CompactTower(nn.Module):
    """Padded convolutions with batch norm, halving the map before every second one.

    Trained on rotated and mirrored alphabets, it can ensemble eight views with no more training.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, side = 1, (config.side + 1) // 2
        for number, (filters, kernel) in enumerate(
            zip(config.filters, config.kernels, strict=True)
        ):
            if number and number % 2 == 0:
                layers.append(nn.MaxPool2d(2))
                side //= 2
            if side < 1 or kernel % 2 == 0:
                raise InputError(
                    "the compact tower needs odd kernels, and fewer layers or a larger side"
                )
            conv = nn.Conv2d(channels, filters, kernel, 1 if number else 2, kernel // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
            channels = filters
        self.width, self.symmetries = config.width, config.symmetries
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * side**2, self.width)
        )

    def forward(self, image: Tensor) -> Tensor:
        pixels = _as_floats(image)
        if self.symmetries and not self.training:
            for axis in (2, 3):
                pixels = torch.cat([pixels, pixels.flip(axis)], dim=1)
            pixels = torch.cat([pixels, pixels.transpose(2, 3)], dim=1)
        views = pixels.shape[1]
        pixels = pixels.reshape(-1, 1, *pixels.shape[2:])
        vectors = F.normalize(self.layers(_channels_last(pixels)).float(), dim=-1)
        return vectors.reshape(-1, views * self.width) / views**0.5


class PretrainedTower(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.backbone = build_backbone(
            config.tower, backbone_file, [config.side], (), config.trainable_stages
        )
        self.width = self.backbone.deep_width

    def forward(self, image: Tensor) -> Tensor:
        return F.normalize(self.backbone(self.normalise(image))[1].float(), dim=-1)


class Siamese(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes = b"") -> None:
        super().__init__()
        self.config = config
        self.tower: KochTower | CompactTower | PretrainedTower
        if not config.takes_drawings:
            self.tower = PretrainedTower(config, backbone_file)
        elif len(config.filters) != len(config.kernels):
            raise InputError(f"filters {config.filters} and kernels {config.kernels} must pair up")
        else:
            self.tower = (KochTower if config.tower == "koch" else CompactTower)(config)
        # The paper's formula has no bias, but without one two identical images would score 0.5.
        self.head = nn.Linear(self.tower.width, 1)
        initialise_as_koch(self.head)

    def logits(self, first: Tensor, second: Tensor) -> Tensor:
        """(..., D) and (..., D) -> (...): the log odds that they show the same thing."""
        with torch.autocast(first.device.type, enabled=False):
            distances = (first.float() - second.float()).abs()
            return distances @ self.head_weights(distances.shape[-1]) + self.head.bias

    def head_weights(self, dimensions: int) -> Tensor:
        """The head's weights, tiled so that concatenated views give the mean of their logits."""
        views = dimensions // self.tower.width
        return self.head.weight[0].repeat(views) / views**0.5

    def layers(self) -> list[list[nn.Parameter]]:
        """Trainable parameters by layer, input to head. A batch norm joins its convolution."""
        layers: list[list[nn.Parameter]] = []
        for module in self.modules():
            own = [weight for weight in module.parameters(recurse=False) if weight.requires_grad]
            if own and isinstance(module, nn.BatchNorm2d):
                layers[-1] += own
            elif own:
                layers.append(own)
        return layers
