"""The DELG network: one pass gives a global vector and attentive local descriptors."""

from __future__ import annotations

import math

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.errors import InputError
from training.delg.config import ModelConfig
from training.resnet import ResNet
from training.vit import VisionTransformer

LOCAL_WIDTH = 128
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class Whitening(nn.Module):
    """x + M (x - centre) - centre, starting as the identity. A low-rank M keeps it small."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(width))
        self.down = nn.Linear(width, rank, bias=False) if rank else nn.Identity()
        self.up = nn.Linear(rank or width, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, pooled: Tensor) -> Tensor:
        centred = F.normalize(pooled.float(), dim=-1) - self.centre
        return F.normalize(centred + self.up(self.down(centred)), dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, hidden)
        self.norm = nn.BatchNorm1d(hidden)
        self.score = nn.Linear(hidden, 1)

    def forward(self, shallow: Tensor) -> Tensor:
        """(B, N, C) -> (B, N), positive."""
        if self.training:
            hidden = self.norm(self.hidden(shallow).transpose(1, 2)).transpose(1, 2)
        else:  # the same arithmetic, in operators that every runtime fuses
            mean, variance = (
                self.norm.get_buffer("running_mean"),
                self.norm.get_buffer("running_var"),
            )
            scale = self.norm.weight * torch.rsqrt(variance + self.norm.eps)
            hidden = self.hidden(shallow) * scale + (self.norm.bias - mean * scale)
        return F.softplus(self.score(F.relu(hidden)).float()).squeeze(-1)


class Delg(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes) -> None:
        super().__init__()
        self.config = config
        self.backbone = _backbone(config, backbone_file).requires_grad_(False)
        if config.trainable_stages:
            for stage in self.backbone.last_stages(config.trainable_stages):
                stage.requires_grad_(True)
        width = self.backbone.shallow_width
        self.whitening = Whitening(self.backbone.deep_width, config.whitening_rank)
        self.attention = Attention(width, config.attention_width)
        self.encoder = nn.Linear(width, LOCAL_WIDTH)
        self.decoder = nn.Linear(LOCAL_WIDTH, width)
        self.register_buffer("attention_threshold", torch.zeros(()))
        for name, values in (("mean", _IMAGENET_MEAN), ("deviation", _IMAGENET_DEVIATION)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        """uint8 (B, S, S, 3) -> float (B, 3, S, S). TensorRT needs the cast to come first."""
        pixels = images.float().permute(0, 3, 1, 2)
        return (pixels - self.get_buffer("mean")) / self.get_buffer("deviation")

    def cell_centres(self, side: int) -> Tensor:
        """(N, 2): x and y of each cell of the shallow map, in the unit square."""
        stride = self.backbone.stride
        along = (
            torch.arange(math.ceil(side / stride)) * stride + self.backbone.first_centre
        ) / side
        return torch.stack(torch.meshgrid(along, along, indexing="xy"), dim=-1).flatten(0, 1)

    def describe(self, images: Tensor) -> Tensor:
        """Global vectors at one scale."""
        return self.whitening(self.backbone(self.normalise(images))[1])


class Extraction(nn.Module):
    """What is exported: the pyramid, and a fixed number of local features from all its scales."""

    output_names = ("global", "descriptors", "positions", "attention")

    def __init__(self, model: Delg) -> None:
        super().__init__()
        self.model = model
        self.sizes = sorted(model.config.sizes, reverse=True)
        self.register_buffer("centres", torch.cat([model.cell_centres(s) for s in self.sizes]))
        self.count = min(model.config.local_count, len(self.get_buffer("centres")))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """uint8 (B, S, S, 3) -> (B, D), (B, K, 128), (B, K, 2) in the unit square, (B, K)."""
        model, pixels = self.model, self.model.normalise(image)
        vectors, maps = [], []
        for size in self.sizes:
            # Each level comes from the one above, since small steps need no antialiasing.
            if size != pixels.shape[-1]:
                pixels = F.interpolate(pixels, (size, size), mode="bilinear")
            shallow, deep = model.backbone(pixels)
            vectors.append(model.whitening(deep))
            maps.append(shallow)
        shallow = torch.cat(maps, dim=1)
        attention, cells = model.attention(shallow).topk(self.count, dim=1)
        descriptors = model.encoder(shallow).gather(1, cells[..., None].expand(-1, -1, LOCAL_WIDTH))
        return (
            F.normalize(sum(vectors[1:], vectors[0]), dim=-1),
            F.normalize(descriptors, dim=-1),
            F.embedding(cells, self.get_buffer("centres")),
            attention,
        )


def _backbone(config: ModelConfig, file: bytes) -> VisionTransformer | ResNet:
    try:
        weights = {name: weight.float() for name, weight in safetensors.torch.load(file).items()}
        if "embeddings.cls_token" in weights:
            return VisionTransformer(weights, [*config.sizes, config.training_size], config.taps)
        return ResNet(weights)
    except ValueError as error:
        raise InputError(f"the backbone {config.backbone!r}: {error}") from error
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(
            f"the backbone {config.backbone!r} cannot be used ({error}); give the safetensors of "
            "a DINOv2 from transformers, or of a bottleneck ResNet from timm or torchvision"
        ) from error
