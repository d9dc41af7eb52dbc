"""How a user's own model wants its pictures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdk.bundle.settings import Resample
from sdk.errors import InputError

MAX_SIDE = 2048


@dataclass(frozen=True)
class Preprocessing:
    side: int
    mean: tuple[float, ...]  # of each of the network's channels, for pixels from 0 to 1
    deviation: tuple[float, ...]
    resample: Resample = "bilinear"
    crop_from: int = 0  # see ImageSettings
    bgr: bool = False
    crop_rounds: bool = True

    def __post_init__(self) -> None:
        if not 8 <= self.side <= MAX_SIDE:
            raise InputError(f"a size of {self.side} pixels: choose one from 8 to {MAX_SIDE}")
        if self.crop_from and not self.side <= self.crop_from <= 2 * MAX_SIDE:
            raise InputError(
                f"cannot crop {self.side} pixels from {self.crop_from}; "
                f"choose from {self.side} to {2 * MAX_SIDE}"
            )
        values = [*self.mean, *self.deviation]
        if (len(self.mean), len(self.deviation)) != (3, 3) or not np.isfinite(values).all():
            raise InputError(f"mean {self.mean}, std {self.deviation}: give three numbers each")
        if max(self.mean) > 1 or not 0 < min(self.deviation) <= max(self.deviation) <= 1:
            raise InputError(
                f"mean {self.mean}, std {self.deviation}: these are for pixels from 0 to 1, and "
                "std must be above 0; divide values meant for 0 to 255 by 255"
            )

    def normalised(self, images: np.ndarray) -> np.ndarray:
        """uint8 RGB (..., S, S, 3) -> float32, with the channels still last."""
        pixels = images[..., ::-1] if self.bgr else images
        return ((pixels / 255 - self.mean) / self.deviation).astype(np.float32)

    def __str__(self) -> str:
        how = f"cropped from {self.crop_from}" if self.crop_from else "squashed"
        order = "BGR" if self.bgr else "RGB"
        return f"{self.side} pixels, {how}, {order}, mean {self.mean}, std {self.deviation}"
