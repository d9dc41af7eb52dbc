"""Colour histograms, which tell plain objects apart where there are no keypoints to match."""

from __future__ import annotations

import cv2
import numpy as np

from sdk._util.arrays import unit_rows

_SIDE, _BORDER = 40, 3
_MIN_CHROMA = 4  # in Lab; a night camera's picture has less everywhere
_BLACK = 12  # added to each channel, since the ratios of dark ones are noise
_CAST = 0.5  # the share of a picture's mean colour and brightness that is put down to its light
_ALONG = np.exp(-0.5 * (np.linspace(-0.5, 0.5, _SIDE, dtype=np.float32) / 0.2) ** 2)
_CENTRE = np.outer(_ALONG, _ALONG).ravel()  # the object is more likely in the middle
_IS_BORDER = np.pad(np.zeros((_SIDE - 2 * _BORDER,) * 2, bool), _BORDER, constant_values=1).ravel()
_BACKGROUND_ODDS = 4  # for a colour that is as common at the border as in the middle
# In logarithms: of red over green, of blue over both, and of brightness.
_BINS = [np.linspace(*x, dtype=np.float32) for x in ((-1, 1.2, 24), (-1.4, 0.8, 24), (1.2, 3.2, 4))]
_BIN_WIDTH = 0.6  # the deviation of a soft bin, in steps


def colour_histogram(pixels: np.ndarray) -> np.ndarray | None:
    """Rooted, so that a dot product is the Bhattacharyya coefficient. None for a grey picture."""
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    chroma = cv2.cvtColor(small, cv2.COLOR_RGB2Lab)[..., 1:] - 128.0
    if np.square(chroma).sum(axis=2).max() < _MIN_CHROMA**2:
        return None
    red, green, blue = np.log(small.reshape(-1, 3).T + np.float32(_BLACK))
    axes = red - green, blue - (red + green) / 2, (red + green + blue) / 3
    first, second, light = map(_soft_bins, axes, _BINS)

    def frequency(weights: np.ndarray) -> np.ndarray:
        """Of each pixel's hue and saturation, among the weighted pixels."""
        return ((second @ (first * weights).T @ first) * second).sum(axis=0) / weights.sum()

    inside, outside = frequency(_CENTRE), frequency(_IS_BORDER)
    weights = _CENTRE * (inside / (inside + _BACKGROUND_ODDS * outside)) ** 2
    return unit_rows(np.sqrt((first * (light * weights)[:, None]) @ second.T).ravel())


def _soft_bins(values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(bins, pixels)"""
    values = (values - _CAST * values.mean()).clip(centres[0], centres[-1])
    distances = (values - centres[:, None]) / (_BIN_WIDTH * (centres[1] - centres[0]))
    return np.exp(-0.5 * np.minimum(distances**2, 20))  # smaller ones would be slow denormals
