"""From any of Pillow's modes to opaque 8-bit RGB."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

WHITE, BLACK = 255, 0
_SAMPLE_SIDE = 512
_NEAR_WHITE = 230
_MIN_TRANSPARENT, _MIN_WHITE_OUTLINE = 0.1, 1 / 3  # fractions that make white artwork
_HOT_PIXELS = 0.001  # the fraction that may lie far above the rest
_MAX_FLOAT_WHITE = 16  # above it, floats are counts, and not a scale from 0 to 1


@dataclass(frozen=True)
class Flattening:
    """What is decided once for a whole image, so that it can be converted band by band."""

    white: float | None  # the value that stands for white, in deep grey
    background: int  # the grey level behind transparent pixels

    @classmethod
    def of(cls, image: Image.Image, background: int | None = None) -> Flattening:
        is_deep = image.mode == "F" or image.mode.startswith("I")
        if background is None:
            is_lost = image.has_transparency_data and not is_deep and _is_white_artwork(image)
            background = BLACK if is_lost else WHITE
        return cls(_white_level(image) if is_deep else None, background)

    def __call__(self, image: Image.Image) -> Image.Image:
        if self.white is not None:
            values = _levels(image)
            grey = np.rint(values * (255 / self.white)).clip(0, 255).astype(np.uint8)
            if "transparency" in image.info:
                grey[values == image.info["transparency"]] = self.background
            image = Image.fromarray(grey)
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        rgba = image.convert("RGBA")
        canvas = Image.new("RGB", image.size, (self.background,) * 3)
        canvas.paste(rgba, mask=rgba)
        return canvas


def _sample(image: Image.Image) -> Image.Image:
    size = min(image.width, _SAMPLE_SIDE), min(image.height, _SAMPLE_SIDE)
    return image.resize(size, Image.Resampling.NEAREST)


def _levels(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)


def _white_level(image: Image.Image) -> float:
    """By the bits that the peak needs, since sensors use 10 or 12 of 16, but for hot pixels."""
    values = np.sort(_levels(_sample(image)), axis=None)
    usual = float(values[-1 - int(len(values) * _HOT_PIXELS)])
    peak = float(values[-1] if usual == 0 or values[-1] <= 2 * usual else usual)
    if image.mode == "F" and peak <= _MAX_FLOAT_WHITE:
        return max(peak, 1)
    return 2 ** max(8, int(peak).bit_length()) - 1


def _is_white_artwork(image: Image.Image) -> bool:
    """Whether much of the outline of what is opaque would vanish on a white background."""
    rgba = np.asarray(_sample(image).convert("RGBA"))
    opaque = (rgba[..., 3] >= 128).astype(np.uint8)
    if not 0 < opaque.mean() <= 1 - _MIN_TRANSPARENT:
        return False
    # Several pixels wide, so that the pale fringe of a cut-out photo does not decide.
    outline = opaque > cv2.erode(opaque, np.ones((9, 9), np.uint8))
    return bool((rgba[outline, :3].min(axis=1) >= _NEAR_WHITE).mean() > _MIN_WHITE_OUTLINE)
