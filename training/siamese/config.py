"""The settings of a Siamese network and of its training. The defaults are the paper's."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from training.config import Count, Fraction, LoopConfig, PositiveCount, Settings, Weight

AtLeastTwo = Annotated[int, msgspec.Meta(ge=2)]


class ModelConfig(Settings, frozen=True):
    tower: str = "koch"  # "koch" or "compact" for drawings; a pretrained backbone for photos
    side: Annotated[int, msgspec.Meta(ge=16, le=1024)] = 105
    filters: tuple[PositiveCount, ...] = (64, 128, 128, 256)
    kernels: tuple[PositiveCount, ...] = (10, 7, 4, 4)
    width: PositiveCount = 4096
    # Of Koch's tower. His own saturates the sigmoid layer, which then takes long to learn.
    initialisation: Literal["koch", "he"] = "koch"
    # The compact tower concatenates its vectors for all 8 rotations and flips. Needs data.turns.
    symmetries: bool = False
    trainable_stages: Count = 0  # of a backbone, counted from its end
    geometry: bool = False  # add geometric verification to the probability

    @property
    def takes_drawings(self) -> bool:
        return self.tower in ("koch", "compact")


class LossConfig(Settings, frozen=True):
    penalty: Literal["l2", "l1"] = "l2"
    # One value per layer, the head last. The last value also applies to any remaining layers.
    penalties: Annotated[tuple[Weight, ...], msgspec.Meta(min_length=1)] = (0.0,)
    rates: Annotated[tuple[Weight, ...], msgspec.Meta(min_length=1)] = (1.0,)  # times the loop's
    momenta: Annotated[tuple[Fraction, ...], msgspec.Meta(min_length=1)] = (0.9,)
    pairs: Weight = 1.0
    ranking: Weight = 0.0  # not in the paper: a positive must outscore every other class


class DataConfig(Settings, frozen=True):
    # "pairs": `loop.batch` pairs. "episodes": all pairs among `views` of `loop.batch` classes.
    sampler: Literal["pairs", "episodes"] = "pairs"
    views: AtLeastTwo = 3
    most_examples: Count = 0  # use only the last N examples of each class; 0: all
    distortion: Weight = 1.0  # times the paper's affine ranges
    bending: Weight = 0.0  # not in the paper: elastic distortion, as a fraction of the side
    turns: bool = False  # not in the paper: rotated and mirrored alphabets are new classes
    validation_share: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.2
    validation_runs: PositiveCount = 16  # of 20 trials each


class SiameseConfig(Settings, frozen=True):
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    loop: LoopConfig = LoopConfig()
