"""Backbones for a machine with no network: the cached ones, else seeded random weights.

Agreement with PyTorch and latency depend on the architecture far more than on training.
"""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

from engines import backbones


def patch_downloads(patch, folder):
    """A model made under this has the real one's fingerprint, so keep it out of EMBEDX_HOME."""
    names = {backbone: name for name, backbone in backbones.BACKBONES.items()}
    checked = backbones._checked

    @functools.cache
    def find(backbone, file):
        if path := _cached(backbone, file):
            return path
        name, path = names[backbone], folder / f"{names[backbone]}.{file}"
        is_tokenizer = file == "tokenizer.json"
        path.write_bytes(_tokenizer() if is_tokenizer else safetensors.numpy.save(_MAKERS[name]()))
        return path

    def read(path, *checks):
        return path.read_bytes() if path.parent == folder else checked(path, *checks)

    patch.setattr(backbones, "_download", find)
    patch.setattr(backbones, "_checked", read)
    # A template's reference outputs are those of the real weights.
    patch.setattr("export.pipeline.find_template", lambda _: None)


def _cached(backbone, file):
    if not importlib.util.find_spec("huggingface_hub"):
        return None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(backbone.repository, file, revision=backbone.revision)
    return Path(path) if isinstance(path, str) else None


class _Weights(dict):
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def normal(self, name, *shape, scale=0.02):
        self[name] = self._rng.standard_normal(shape, np.float32) * np.float32(scale)

    def layer(self, name, outputs, *inputs):
        self.normal(f"{name}.weight", outputs, *inputs, scale=np.prod(inputs) ** -0.5)
        self.normal(f"{name}.bias", outputs)

    def norm(self, name, width, gain=1.0):
        self[f"{name}.weight"] = np.full(width, gain, np.float32)
        self.normal(f"{name}.bias", width)

    def mlp(self, name, width):
        self.layer(f"{name}.mlp.fc1", 4 * width, width)
        self.layer(f"{name}.mlp.fc2", width, 4 * width)


def _dinov2(width):
    weights = _Weights()
    weights.normal("embeddings.cls_token", 1, 1, width)
    weights.normal("embeddings.position_embeddings", 1, 1 + 37 * 37, width, scale=0.5)
    weights.layer("embeddings.patch_embeddings.projection", width, 3, 14, 14)
    for block in (f"encoder.layer.{number}" for number in range(12)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weights.layer(f"{block}.attention.{part}", width, width)
        weights.mlp(block, width)
        for number in (1, 2):
            weights.norm(f"{block}.norm{number}", width)
            weights[f"{block}.layer_scale{number}.lambda1"] = np.full(width, 0.3, np.float32)
    weights.norm("layernorm", width)
    return weights


def _resnet50():
    weights = _Weights()

    def convolution(conv, norm, outputs, inputs, side, gain=2**0.5):
        weights.layer(conv, outputs, inputs, side, side)
        del weights[f"{conv}.bias"]
        weights.norm(norm, outputs, gain)
        weights[f"{norm}.running_mean"] = np.zeros(outputs, np.float32)
        weights[f"{norm}.running_var"] = np.ones(outputs, np.float32)

    convolution("conv1", "bn1", inputs := 64, 3, 7)
    for stage, depth in enumerate((3, 4, 6, 3)):
        width, first = 64 << stage, f"layer{stage + 1}.0.downsample"
        convolution(f"{first}.0", f"{first}.1", 4 * width, inputs, 1)
        for block in (f"layer{stage + 1}.{number}" for number in range(depth)):
            convolution(f"{block}.conv1", f"{block}.bn1", width, inputs, 1)
            convolution(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            # A small last gain keeps the residual stream from growing block by block.
            convolution(f"{block}.conv3", f"{block}.bn3", inputs := 4 * width, width, 1, gain=0.3)
    return weights


def _siglip(width):
    weights = _Weights()
    for tower, places in (("vision_model", 196), ("text_model", 64)):
        weights.normal(f"{tower}.embeddings.position_embedding.weight", places, width, scale=0.5)
        for block in (f"{tower}.encoder.layers.{number}" for number in range(12)):
            for part in ("q", "k", "v", "out"):
                weights.layer(f"{block}.self_attn.{part}_proj", width, width)
            weights.mlp(block, width)
            for number in (1, 2):
                weights.norm(f"{block}.layer_norm{number}", width)
    weights.normal("text_model.embeddings.token_embedding.weight", 257, width, scale=1)
    weights.norm("text_model.final_layer_norm", width)
    weights.layer("text_model.head", width, width)
    weights.layer("vision_model.embeddings.patch_embedding", width, 3, 16, 16)
    weights.norm("vision_model.post_layernorm", width)
    head = "vision_model.head"
    weights.normal(f"{head}.probe", 1, 1, width, scale=1)
    weights.normal(f"{head}.attention.in_proj_weight", 3 * width, width, scale=width**-0.5)
    weights.normal(f"{head}.attention.in_proj_bias", 3 * width)
    weights.layer(f"{head}.attention.out_proj", width, width)
    weights.norm(f"{head}.layernorm", width)
    weights.mlp(head, width)
    return weights


def _tokenizer():
    """A token for each byte."""
    tokens = ["<pad>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, [])
    )
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.enable_padding(pad_token="<pad>")
    return tokenizer.to_str().encode()


_MAKERS = {
    "dinov2-small": lambda: _dinov2(384),
    "dinov2-base": lambda: _dinov2(768),
    "resnet50": _resnet50,
    "resnet50-tv": _resnet50,
    "siglip2-base": lambda: _siglip(768),
}
