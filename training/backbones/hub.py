"""Image models of transformers and timm, loaded strictly. No code from a repository runs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from engines.backbones import IMAGENET_DEVIATION, IMAGENET_MEAN
from engines.preprocessing import Preprocessing
from sdk.errors import Error, InputError
from sdk.preprocess.images import Photo

_MAX_PIXEL_ERROR = 0.03  # mean, between our preprocessing and the library's, in deviations


class HubModel(nn.Module):
    """From normalised pixels to the last feature map, as its library lays it out, and a vector."""

    preprocessing: Preprocessing
    own_preprocessing: Callable[[Image.Image], Tensor]


class _Transformers(HubModel):
    def __init__(self, folder: Path) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # The saved class, since any other would leave weights out or make some up.
        saved = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        model, report = saved.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            attn_implementation="eager",
        )
        if odd := {kind: sorted(names)[:4] for kind, names in report.items() if names}:
            raise InputError(f"the weights in {folder} do not fit its config.json: {odd}")
        self.projection = getattr(model, "visual_projection", None) or nn.Identity()
        self.network = getattr(model, "vision_model", None) or model.base_model
        processor = _image_processor(folder)
        self.own_preprocessing = lambda image: processor(image, return_tensors="pt").pixel_values[0]
        self.preprocessing = _described(processor.to_dict())

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(pixel_values=pixels)
        hidden, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
        if pooled is None:
            pooled = hidden[:, 0] if hidden.ndim == 3 else hidden.mean(dim=(2, 3))
        return hidden, self.projection(pooled.flatten(1))


def _image_processor(folder: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def _described(processor: dict[str, Any]) -> Preprocessing:
    size = processor["size"]
    side = resized = size.get("shortest_edge") or size["height"]
    if processor.get("do_center_crop"):
        side = processor["crop_size"]["height"]
    elif processor.get("crop_pct") and side < 384:  # as ConvNeXt's and ResNet's processor does
        resized = int(side / processor["crop_pct"])
    crops = resized != side or (size.get("shortest_edge") and not processor.get("crop_pct"))
    normalises = processor.get("do_normalize", True)
    resample: Any = Image.Resampling(processor["resample"]).name.lower()
    return Preprocessing(
        side,
        tuple(processor["image_mean"]) if normalises else (0.0,) * 3,
        tuple(processor["image_std"]) if normalises else (1.0,) * 3,
        resample,
        resized if crops else 0,
        crop_rounds=False,
    )


class _Timm(HubModel):
    def __init__(self, folder: Path) -> None:
        import timm

        super().__init__()
        self.network: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
        data = timm.data.resolve_model_data_config(self.network)
        self.own_preprocessing = timm.data.create_transform(**data)
        side = data["input_size"][1]
        crop_from = 0 if data["crop_mode"] == "squash" else math.floor(side / data["crop_pct"])
        self.preprocessing = Preprocessing(
            side, tuple(data["mean"]), tuple(data["std"]), data["interpolation"], crop_from
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.network.forward_features(pixels)
        return hidden, self.network.forward_head(hidden, pre_logits=True)


def load_hub_model(folder: Path) -> HubModel:
    try:
        is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
        model = (_Timm if is_timm else _Transformers)(folder).float().eval().requires_grad_(False)
        _check_preprocessing(model, folder)
    except (Error, ModuleNotFoundError):
        raise
    except Exception as error:  # the libraries' errors share no base class
        raise InputError(
            f"{folder} cannot be loaded as an image model ({str(error)[:400]}). A model that needs "
            "its repository's own code is not run; write an ONNX file of it, and export that"
        ) from error
    return model


def _check_preprocessing(model: HubModel, folder: Path) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image, steps = Image.fromarray(noise).resize((640, 480)), model.preprocessing
    square = Photo(image, (0, 0, *image.size)).resize_square(
        steps.side, steps.resample, steps.crop_from, steps.crop_rounds
    )
    ours, theirs = steps.normalised(square), model.own_preprocessing(image).permute(1, 2, 0).numpy()
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _MAX_PIXEL_ERROR * theirs.std():
        raise InputError(
            f"the preprocessing of {folder} is more than a resize, a centre crop and a "
            "normalisation; write an ONNX file of it, and export that with --mean and --std"
        )


class HubBackbone(nn.Module):
    """Such a model as a frozen backbone. It sees every image at its own size."""

    def __init__(self, model: HubModel) -> None:
        super().__init__()
        self.model, steps = model, model.preprocessing
        deviation = torch.tensor(steps.deviation).view(3, 1, 1)
        shift = (torch.tensor(IMAGENET_MEAN) - torch.tensor(steps.mean)).view(3, 1, 1)
        gain = torch.tensor(IMAGENET_DEVIATION).view(3, 1, 1) / deviation
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("shift", shift / deviation, persistent=False)
        shallow, deep = self(torch.zeros(1, 3, steps.side, steps.side))
        self._cells = math.isqrt(shallow.shape[1])
        self.shallow_width, self.deep_width = shallow.shape[2], deep.shape[1]

    def train(self, mode: bool = True) -> HubBackbone:
        return super().train(False)  # its batch norms and dropout stay frozen too

    def last_stages(self, count: int) -> list[nn.Module]:
        raise InputError(f"trainable_stages={count}: such a backbone stays frozen; set it to 0")

    def cell_centres(self, side: int) -> Tensor:
        return (torch.arange(self._cells) + 0.5) / self._cells

    def feature_map(self, pixels: Tensor) -> Tensor:
        return self(pixels)[0]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, S, S), normalised for ImageNet -> (B, cells, C), (B, D)."""
        if pixels.shape[-1] != (side := self.model.preprocessing.side):
            pixels = F.interpolate(pixels, (side, side), mode="bilinear")
        hidden, vector = self.model(pixels * self.get_buffer("gain") + self.get_buffer("shift"))
        if hidden.ndim == 4:
            channels_first = hidden.shape[2] == hidden.shape[3]
            hidden = hidden.flatten(2).transpose(1, 2) if channels_first else hidden.flatten(1, 2)
        return hidden[:, -(math.isqrt(hidden.shape[1]) ** 2) :], vector  # without class tokens
