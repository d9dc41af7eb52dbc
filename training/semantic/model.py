"""The fully convolutional visual path, and the model that pairs it with a text path."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import tokenizers
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.errors import InputError
from training.backbones import siglip
from training.backbones.loading import Backbone, Normalise, build_backbone
from training.semantic.config import ModelConfig
from training.semantic.text import PretrainedText, RecipeEncoder, RecipeWords, Sru

_PRETRAINED = "siglip2-base"


def weldon(features: Tensor, highest: int, lowest: int) -> Tensor:
    """WELDON pooling (Durand et al., 2016): (B, cells, C) -> (B, C).

    Per channel, the mean of the `highest` largest values plus the mean of the `lowest` smallest.
    """
    by_channel = features.transpose(1, 2)
    pooled = by_channel.topk(highest, dim=-1).values.mean(dim=-1)
    return pooled - (-by_channel).topk(lowest, dim=-1).values.mean(dim=-1) if lowest else pooled


class VisualPath(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes) -> None:
        super().__init__()
        self.config, self.normalise = config, Normalise()
        self.backbone: Backbone | siglip.ImageTower
        if config.backbone == _PRETRAINED:
            if (config.side, config.pooling, config.trainable_stages) != (
                siglip.SIDE,
                "average",
                0,
            ):
                raise InputError(
                    f'{_PRETRAINED} needs side = {siglip.SIDE}, pooling = "average" and '
                    "trainable_stages = 0"
                )
            self.backbone = siglip.ImageTower.without_background(_PRETRAINED).requires_grad_(False)
            width = len(self.backbone.background)
        else:
            self.backbone = build_backbone(
                config.backbone, backbone_file, [config.side], (), config.trainable_stages
            )
            width = self.backbone.deep_width
        self.mapping = nn.Linear(width, config.map_width) if config.map_width else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.projection = nn.Linear(config.map_width or width, config.width)

    def features(self, image: Tensor) -> Tensor:
        if isinstance(self.backbone, siglip.ImageTower):
            return self.backbone(image)[0][:, None]  # it pools by itself
        return self.backbone.feature_map(self.normalise(image))

    def pool(self, mapped: Tensor) -> Tensor:
        config, cells = self.config, mapped.shape[1]
        if config.pooling == "average":
            pooled = mapped.mean(dim=1)
        elif max(config.highest, config.lowest) > cells:
            raise InputError(f"the map has {cells} cells; lower model.highest and model.lowest")
        else:
            pooled = weldon(mapped, config.highest, config.lowest)
        x = self.projection(self.dropout(pooled)).float()
        return F.normalize(x.tanh() if config.tanh else x, dim=-1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image embedding, and each cell's projection (without bias) for heatmaps."""
        if isinstance(self.backbone, siglip.ImageTower):
            vector, patches = map(self.mapping, self.backbone(image))
            return self.pool(vector[:, None]), F.linear(patches, self.projection.weight)
        mapped = self.mapping(self.features(image))
        return self.pool(mapped), F.linear(mapped, self.projection.weight)


class Semantic(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes, learned_tokenizer: str) -> None:
        """`learned_tokenizer` is empty where the words are pretrained."""
        super().__init__()
        self.config = config
        self.visual = VisualPath(config, backbone_file)
        if config.pretrained_words:
            weights = siglip.read_weights(_PRETRAINED)
            self.tokenizer = siglip.tokenizer(_PRETRAINED, config.tokens)
            self.words = nn.Embedding.from_pretrained(weights[siglip.TABLE])
        else:
            self.tokenizer = learned_tokenizer
            count = len(json.loads(learned_tokenizer)["model"]["vocab"])
            self.words = nn.Embedding(count, config.word_width)
            # In a plain sum, a rare word's first value stays as noise.
            nn.init.normal_(self.words.weight, std=0.01 if config.text == "recipe-words" else 0.1)
        self.text: PretrainedText | Sru | RecipeEncoder | RecipeWords
        if config.text == _PRETRAINED:
            self.text = PretrainedText(weights, config)
        else:
            paths: Any = {"sru": Sru, "recipe": RecipeEncoder, "recipe-words": RecipeWords}
            self.text = paths[config.text](self.words.embedding_dim, config)


def learn_tokenizer(texts: Iterable[str], config: ModelConfig) -> str:
    """Lower-cased words, with one entry for all that are unknown."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=config.vocabulary + 2,
        min_frequency=2,  # so that training meets unknown words too
        special_tokens=["<pad>", "<unk>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.enable_padding(length=config.tokens, pad_token="<pad>")
    tokenizer.enable_truncation(config.tokens)
    return tokenizer.to_str()
