"""Normalising a line drawing: centred, scaled to one size, and redrawn with one stroke width."""

from __future__ import annotations

import cv2
import numpy as np

from sdk.errors import ImageError
from sdk.preprocess.images import load_photo
from sdk.preprocess.sources import ImageSource, describe

CANVAS = 105
_INK_BOX = 86
_STROKE_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_SKELETON_SIDE = 112
_MAX_SIDE = 1536
_MIN_CONTRAST = 24  # grey levels between ink and paper


def load_strokes(source: ImageSource) -> np.ndarray:
    """(CANVAS, CANVAS) uint8: 255 on the strokes, whatever the ink, paper, size and margin were."""
    for background in (255, 0):  # white ink on a transparent background shows only on black
        grey = np.asarray(
            load_photo(source, max_side=_MAX_SIDE, background=background).pixels.convert("L")
        )
        ink = _ink_contrast(grey)
        if ink.max() >= _MIN_CONTRAST:
            return _redraw(_skeletonise(_crop_and_binarise(ink)))
    raise ImageError(describe(source), "it is blank; pass a drawing that stands out from its paper")


def reduced(strokes: np.ndarray, side: int) -> np.ndarray:
    """The network's input: (side, side, 1) uint8."""
    return cv2.resize(strokes, (side, side), interpolation=cv2.INTER_AREA)[..., None]


def _ink_contrast(grey: np.ndarray) -> np.ndarray:
    """Each pixel's contrast with the local background, by a top-hat filter: lighting may vary."""
    # Ink covers less area than the background, so the sign of the skewness of the deviations from
    # the local mean tells whether it is dark or light.
    deviations = grey - cv2.blur(grey.astype(np.float32), (max(grey.shape) | 1,) * 2)
    is_dark = (deviations * deviations * deviations).sum() < 0
    kernel = np.ones((max(grey.shape) // 3 | 1,) * 2, np.uint8)
    return cv2.morphologyEx(grey, cv2.MORPH_BLACKHAT if is_dark else cv2.MORPH_TOPHAT, kernel)


def _crop_and_binarise(ink: np.ndarray) -> np.ndarray:
    threshold, mask = cv2.threshold(ink, 0, 255, cv2.THRESH_OTSU)
    x, y, width, height = cv2.boundingRect(mask)
    scale = _SKELETON_SIDE / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    window = np.s_[y : y + height, x : x + width]
    if scale < 1:  # a low threshold, or a hairline would vanish when downscaled
        return cv2.resize(mask[window], size, interpolation=cv2.INTER_AREA) > 16
    return cv2.resize(ink[window], size) > max(threshold, ink.max() / 2.5)


def _removable(second_pass: bool) -> np.ndarray:
    """Lookup table of Guo-Hall thinning (1989), by 8-neighbour pattern, clockwise from north."""
    around = np.roll(np.arange(256) >> np.arange(8)[:, None] & 1, 4 * second_pass, axis=0) > 0
    sides, corners = around[::2], around[1::2]
    following = np.roll(sides, -1, axis=0)
    crossings = (~sides & (corners | following)).sum(axis=0)
    count = np.minimum((sides | corners).sum(axis=0), (corners | following).sum(axis=0))
    kept = (around[4] | around[5] | ~around[7]) & around[6]
    return (crossings == 1) & (count >= 2) & (count <= 3) & ~kept


_REMOVABLE = _removable(False), _removable(True)
_NEIGHBOURS = np.array([[128, 1, 2], [64, 0, 4], [32, 16, 8]], np.float32)


def _skeletonise(mask: np.ndarray) -> np.ndarray:
    skeleton, before = np.pad(mask, 2).astype(np.uint8), -1
    while before != (before := int(skeleton.sum())):
        for removable in _REMOVABLE:
            skeleton[removable[cv2.filter2D(skeleton, -1, _NEIGHBOURS).astype(int)]] = 0
    return skeleton


def _redraw(skeleton: np.ndarray) -> np.ndarray:
    points = np.argwhere(skeleton)
    low, high = points.min(axis=0), points.max(axis=0)
    scale = _INK_BOX / max(float((high - low).max()), _SKELETON_SIDE / 2)  # a dot stays small
    rows, columns = np.rint((points - (low + high) / 2) * scale + CANVAS // 2).astype(int).T
    canvas = np.zeros((CANVAS, CANVAS), np.uint8)
    canvas[rows, columns] = 255
    return cv2.dilate(canvas, _STROKE_KERNEL)
