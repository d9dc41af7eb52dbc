"""Pretrained image backbones, as all three papers use them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from engines.backbones import IMAGENET_DEVIATION, IMAGENET_MEAN, hub_folder, is_hub_model
from sdk.errors import InputError
from training.backbones.hub import HubBackbone, load_hub_model
from training.backbones.resnet import ResNet
from training.backbones.vit import VisionTransformer

_CACHE_BYTES = 2 << 30
_CHUNK = 8
_NEVER_USED = r"^fc\.|num_batches_tracked$|^embeddings\.mask_token$"  # but in pretraining


Backbone = VisionTransformer | ResNet | HubBackbone


class _Weights(dict[str, Tensor]):
    """Remembers which were read."""

    def __init__(self, file: bytes) -> None:
        super().__init__({key: x.float() for key, x in safetensors.torch.load(file).items()})
        self.unread = {key for key in self if not re.search(_NEVER_USED, key)}

    def __getitem__(self, key: str) -> Tensor:
        self.unread.discard(key)
        return super().__getitem__(key)


def _from_weights(name: str, file: bytes, sizes: list[int], taps: tuple[int, ...]) -> Backbone:
    remedy = (
        "give the safetensors of a DINOv2 from transformers or of a bottleneck ResNet from timm "
        "or torchvision, or any other model's folder or name on the hub"
    )
    try:
        weights = _Weights(file)
        is_vit = "embeddings.cls_token" in weights
        backbone = VisionTransformer(weights, sizes, taps) if is_vit else ResNet(weights)
    except ValueError as error:
        raise InputError(f"the backbone {name!r}: {error}") from error
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"the backbone {name!r} cannot be used ({error}); {remedy}") from error
    if unread := sorted(weights.unread):
        raise InputError(
            f"the backbone {name!r} has {len(unread)} unknown weights, such as {unread[0]}; "
            + remedy
        )
    return backbone


def build_backbone(
    name: str, file: bytes, sizes: list[int], taps: tuple[int, ...] = (), trainable_stages: int = 0
) -> Backbone:
    """Frozen, but for its last `trainable_stages`."""
    backbone = (
        HubBackbone(load_hub_model(hub_folder(name)))
        if is_hub_model(name)
        else _from_weights(name, file, sizes, taps)
    )
    backbone.requires_grad_(False)
    for stage in backbone.last_stages(trainable_stages) if trainable_stages else []:
        stage.requires_grad_(True)
    return backbone


class Normalise(nn.Module):
    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, deviation: Sequence[float] = IMAGENET_DEVIATION
    ) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (B, S, S, 3) -> float (B, 3, S, S). TensorRT needs the cast to come first."""
        pixels = images.float().permute(0, 3, 1, 2)
        return (pixels - self.get_buffer("mean")) / self.get_buffer("deviation")


class FeatureCache:
    """Caches a frozen network's output for each input, up to 2 GB in total."""

    def __init__(self, network: Callable[[Tensor], Tensor]) -> None:
        self._network = network
        self._known: dict[bytes, Tensor] = {}

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        keys = [hashlib.sha256(image).digest() for image in images.contiguous().cpu().numpy()]
        missing = torch.tensor([i for i, key in enumerate(keys) if key not in self._known])
        new: dict[bytes, Tensor] = {}
        for rows in missing.split(_CHUNK) if len(missing) else []:
            results = self._network(images[rows]).half().cpu()
            new |= {keys[row]: result for row, result in zip(rows.tolist(), results, strict=True)}
        with torch.autocast("cpu", enabled=False):  # bfloat16 autocast cannot stack FP16 tensors
            found = torch.stack([new[key] if key in new else self._known[key] for key in keys])
        if (len(self._known) + len(new)) * found[0].nbytes <= _CACHE_BYTES:
            self._known |= new
        return found.to(images.device).float()
