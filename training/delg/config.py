"""The settings of a DELG model and of its training. The defaults are the paper's."""

from __future__ import annotations

from typing import Annotated

import msgspec

from sdk.bundle.settings import LocalFeatureName
from training.config import Count, Fraction, LoopConfig, PositiveCount, Settings, Weight

Side = Annotated[int, msgspec.Meta(ge=32, le=2048)]


class ModelConfig(Settings, frozen=True):
    backbone: str = "resnet50"
    taps: tuple[int, ...] = ()  # a ViT's blocks that feed the local heads
    sizes: Annotated[tuple[Side, ...], msgspec.Meta(min_length=1)] = (352, 512, 720)
    training_size: Side = 512
    trainable_stages: Count = 0  # of the backbone, counted from its end
    whitening_rank: Count = 0  # 0: a full matrix
    whitening_start: Count = 0  # directions that start whitened, from the data; 0: none
    whitening_symmetric: bool = False
    autoencoder_start: bool = False  # from the data, by PCA
    attention_width: PositiveCount = 512
    attention_quantile: Fraction = 0.5
    # TensorRT's TopK takes no more.
    local_count: Annotated[int, msgspec.Meta(ge=1, le=3840)] = 1000
    local_features: LocalFeatureName = "delg"
    adapter: bool = False  # a last linear layer, which alone is trained


class LossConfig(Settings, frozen=True):
    margin: Weight = 0.1
    reconstruction: Weight = 10.0
    attention: Weight = 1.0
    matching: Weight = 0.0  # not in the paper
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 0.1  # of the adapter's loss
    global_rate: Weight = 1.0  # the whitening's learning rate, relative to the loop's
    backbone_rate: Weight = 1.0


class DataConfig(Settings, frozen=True):
    validation_share: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.2
    validation_classes: Annotated[int, msgspec.Meta(ge=2)] = 60  # at most, of each kind
    codebook_views: PositiveCount = 300
    views: PositiveCount = 9  # of each photo, for the adapter
    validation_photos: PositiveCount = 150  # at most, for the adapter


class DelgConfig(Settings, frozen=True):
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    loop: LoopConfig = LoopConfig()
