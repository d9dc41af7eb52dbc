"""A frame at its real resolution: cut into tiles at several scales, or rectified at one place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from sdk._util.forks import cached_property
from sdk._util.timing import stage
from sdk.features.local import LocalFeatures
from sdk.features.tiles import Tile, span, tile_grid
from sdk.matching.alignment import Picture
from sdk.matching.geometry import corners, project
from sdk.preprocess.images import Photo

TILE = 640, 480  # the largest canvas of the SIFT graphs
MAX_ENLARGEMENT = 2.0  # of tiles
MAX_TILES = 20  # at one scale, for it to be an enlargement
VIEW = 384, 320  # their smallest canvas
MAX_VIEW_ENLARGEMENT = 4.0

# A tile is searched at a finer scale if it has so many keypoints that no object explains. To be
# enlarged, it needs fine and crisp ones, as of small print, and a share of all those.
MIN_KEYPOINTS, MIN_KEYPOINTS_TO_ENLARGE, MIN_SHARE_TO_ENLARGE = 4, 25, 0.4
MAX_FINE_SIZE, MIN_CRISP_CONTRAST = 5.0, 0.2  # pixels; a fraction of the tile's grey range
DETAIL = np.dtype([("point", "f8", (2,)), ("fine", "?")])


@dataclass(frozen=True)
class Level:
    """The frame at one scale."""

    scale: tuple[float, float]  # across and down
    tiles: list[Tile]

    def with_detail(self, detail: np.ndarray, explained: np.ndarray) -> Level:
        """With only the tiles that may hold something new, by a coarser level's keypoints."""
        least, share = MIN_KEYPOINTS, 0.0
        if max(self.scale) > 0.7 * MAX_ENLARGEMENT:
            least, share = MIN_KEYPOINTS_TO_ENLARGE, MIN_SHARE_TO_ENLARGE
            detail, explained = detail[detail["fine"]], explained[detail["fine"]]
        (x, y), tiles = (detail["point"] * self.scale).T, []
        for x0, y0, x1, y1 in self.tiles:
            inside = (x >= x0) & (x < x1) & (y >= y0) & (y < y1)
            if (inside & ~explained).sum() >= max(least, share * inside.sum()):
                tiles.append((x0, y0, x1, y1))
        return Level(self.scale, tiles)


@dataclass(frozen=True)
class View:
    """A part of the frame, warped so that an object there appears as it does in a stored image."""

    pixels: np.ndarray  # at no more than the frame's own resolution
    photo: Photo  # grey, and enlarged for finding keypoints
    to_frame: np.ndarray  # from the pixels of `photo`


class Scene:
    def __init__(self, pixels: np.ndarray, original_size: tuple[int, int] | None = None) -> None:
        self.size = pixels.shape[1], pixels.shape[0]
        self._tile = TILE if self.size[0] >= self.size[1] else TILE[::-1]
        self._reduction = np.divide(original_size or self.size, self.size)
        self.picture = Picture(pixels, self.size, np.zeros((0, 2)))

    @cached_property
    def grey(self) -> np.ndarray:
        return cv2.cvtColor(self.picture.pixels, cv2.COLOR_RGB2GRAY)

    def to_original(self, points: np.ndarray) -> np.ndarray:
        return points * self._reduction

    def levels(self) -> Iterator[Level]:
        """From the whole frame in one tile, each about twice as fine as the last."""
        scale, across = 0.0, 1
        while scale < 0.75 * MAX_ENLARGEMENT:
            coarser, scale = scale, self._scale_for(across)
            level = self._level((scale, scale))
            if coarser >= 0.9 and len(level.tiles) > MAX_TILES:
                return
            yield level
            across *= 2

    def tilted_levels(self) -> list[Level]:
        """Stretched each way, which undoes a steep view from above or from the side (ASIFT)."""
        coarse, fine = self._scale_for(1), self._scale_for(2)
        coarse = min(coarse, fine / 2)
        return [self._level((coarse, fine)), self._level((fine, coarse))]

    @stage("resize")
    def cut(self, level: Level) -> list[Photo]:
        """The level's tiles. Each photo's `box` is its place in the frame."""
        if not level.tiles:
            return []
        method = cv2.INTER_CUBIC if max(level.scale) > 1 else cv2.INTER_AREA
        grey = cv2.resize(
            self.grey, _whole(np.multiply(self.size, level.scale)), None, 0, 0, method
        )
        x, y = np.divide(self.size, grey.shape[::-1]).tolist()
        return [
            Photo(Image.fromarray(grey[y0:y1, x0:x1]), (x0 * x, y0 * y, x1 * x, y1 * y))
            for x0, y0, x1, y1 in level.tiles
        ]

    @stage("resize")
    def rectify(self, from_square: np.ndarray, aspect: float) -> View:
        """`from_square` maps the unit square to the frame. `aspect` is width over height."""
        area = cv2.contourArea(project(from_square, corners((1, 1))).astype(np.float32))
        native = np.sqrt(area * np.array([aspect, 1 / aspect]))
        zoom = min(VIEW[0] / native.max(), VIEW[1] / native.min(), MAX_VIEW_ENLARGEMENT)
        size, kept = (_whole(native * factor) for factor in (zoom, min(zoom, 1)))
        grey = cv2.cvtColor(self.picture.warp(from_square, size, 1 / zoom), cv2.COLOR_RGB2GRAY)
        pixels = self.picture.warp(from_square, kept, max(1 / zoom, 1))
        to_frame = from_square @ np.diag([1 / size[0], 1 / size[1], 1])
        return View(pixels, Photo(Image.fromarray(grey), (0, 0, *size)), to_frame)

    def _scale_for(self, across: int) -> float:
        """At which the frame fills this many tiles each way."""
        spans = [span(side, across) for side in self._tile]
        return min(float(np.divide(spans, self.size).min()), MAX_ENLARGEMENT)

    def _level(self, scale: tuple[float, float]) -> Level:
        return Level(scale, tile_grid(_whole(np.multiply(self.size, scale)), self._tile))


def detail_of(tile: Photo, features: LocalFeatures) -> np.ndarray:
    """A tile's keypoints in the frame, as `DETAIL`."""
    assert features.angle_scale is not None
    grey, detail = np.asarray(tile.pixels), np.zeros(len(features), DETAIL)
    contrast = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    x, y = features.positions.clip(0, np.subtract(features.size, 1)).astype(int).T
    is_crisp = contrast[y, x] >= MIN_CRISP_CONTRAST * max(np.ptp(grey), 64)
    detail["fine"] = is_crisp & (features.angle_scale[:, 1] <= math.log(MAX_FINE_SIZE))
    detail["point"] = tile.to_original(features.positions)
    return detail


def _whole(size: np.ndarray) -> tuple[int, int]:
    return max(math.floor(size[0] + 1e-6), 1), max(math.floor(size[1] + 1e-6), 1)
