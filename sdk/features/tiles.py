"""Covering an image with overlapping tiles of one size."""

from __future__ import annotations

import itertools
import math

import numpy as np

OVERLAP = 48  # pixels, at least: a keypoint near a tile's edge is lost or badly described

Tile = tuple[int, int, int, int]  # x0, y0, x1, y1


def span(side: int, count: int) -> int:
    """The length that `count` tiles cover."""
    return count * (side - OVERLAP) + OVERLAP


def tile_grid(size: tuple[int, int], tile: tuple[int, int]) -> list[Tile]:
    """As few tiles as cover the image, evenly spread, and none past its edges."""
    columns, rows = (_intervals(length, side) for length, side in zip(size, tile, strict=True))
    return [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in itertools.product(rows, columns)]


def _intervals(length: int, side: int) -> list[tuple[int, int]]:
    if length <= side:
        return [(0, length)]
    count = math.ceil((length - OVERLAP) / (side - OVERLAP))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [(start, start + side) for start in starts]
