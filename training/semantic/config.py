"""The settings of a visual-semantic model and of its training. The defaults are Engilberge's."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from training.backbones import siglip
from training.config import Count, Fraction, LoopConfig, PositiveCount, Settings, Weight


class ModelConfig(Settings, frozen=True):
    width: PositiveCount = 2400  # of the shared space

    backbone: str = "resnet50"
    side: Annotated[int, msgspec.Meta(ge=32, le=1024)] = 256
    trainable_stages: Count = 2  # of the backbone, counted from its end
    map_width: Count = 2400  # of the 1x1 convolution; 0: none
    pooling: Literal["weldon", "average"] = "weldon"
    highest: PositiveCount = 15
    lowest: Count = 15
    dropout: Fraction = 0.5
    heatmap_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.075

    text: Literal["sru", "recipe", "recipe-words", "siglip2-base"] = "sru"
    word_vectors: Literal["learned", "siglip2-base"] = "learned"  # pretrained ones stay fixed
    word_width: PositiveCount = 620  # of learned ones
    vocabulary: PositiveCount = 30_000  # of learned ones, at most
    length: PositiveCount = 32  # tokens of a caption, or of a recipe's line
    layers: PositiveCount = 4  # of the SRU
    text_dropout: Fraction = 0.25
    ingredients: PositiveCount = 20
    instructions: PositiveCount = 20
    recipe_width: PositiveCount = 300  # of its LSTMs
    tanh: bool = False  # AdaMine's, before the last norm

    @property
    def masked(self) -> bool:
        return self.text != "siglip2-base"

    @property
    def pretrained_words(self) -> bool:
        return "siglip2-base" in (self.text, self.word_vectors)

    @property
    def tokens(self) -> int:
        return self.length if self.masked else siglip.LENGTH

    @property
    def lines(self) -> tuple[int, ...]:
        return (self.ingredients, self.instructions) if self.text.startswith("recipe") else ()


class LossConfig(Settings, frozen=True):
    kind: Literal["hardest", "adamine"] = "hardest"
    margin: Weight = 0.2
    easy_steps: Count = 0  # not in the paper: "hardest" starts with all violating negatives
    semantic: Weight = 0.3  # AdaMine's weight for its class triplets
    mining: Literal["adaptive", "average"] = "adaptive"  # AdaMine's, or over all triplets
    # Staged unfreezing: until these steps, only the visual projection learns.
    text_from: Count = 0
    visual_from: Count = 0
    backbone_rate: Weight = 1.0  # relative to the loop's


class DataConfig(Settings, frozen=True):
    augment: bool = True  # random crops and flips; without them a frozen backbone runs only once
    validation_share: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.1
    validation_images: Annotated[int, msgspec.Meta(ge=2)] = 1000  # at most


class SemanticConfig(Settings, frozen=True):
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    loop: LoopConfig = LoopConfig()
