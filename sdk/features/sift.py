"""RootSIFT features from the built-in graphs, each of which takes one size of canvas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from more_itertools import flatten, map_reduce, take

from sdk._util.arrays import Arrays
from sdk._util.timing import stage
from sdk.features.graphs import SIFT_PREFIX, FeatureGraphs
from sdk.features.local import MIN_IMAGE_SIDE, LocalFeatures
from sdk.features.tiles import tile_grid
from sdk.preprocess.images import MIN_STRIP_ASPECT, Photo

QUERY_KEYPOINTS = 1500
# A small image is enlarged to fill its canvas, which finds its finest keypoints too.
MAX_ENLARGEMENT = 2.0
# A keypoint's least difference of Gaussians, in grey levels: half of OpenCV's default, or blurred
# photos get too few points.
MIN_CONTRAST = 1.7
# A photo that spans fewer grey levels counts as stretched to this many, by at most this factor.
GREY_RANGE, MAX_STRETCH = 160, 8


@dataclass(frozen=True)
class Canvas:
    graph: str
    height: int
    width: int  # at least the height: portraits are turned by a quarter

    def scale_for(self, size: tuple[int, int]) -> float:
        return min(self.width / max(size), self.height / min(size), MAX_ENLARGEMENT)

    def inputs(self, photos: Sequence[Photo]) -> Arrays:
        columns = zip(*(self._draw(photo) for photo in photos), strict=True)
        return dict(zip(("canvas", "size", "min_contrast"), map(np.stack, columns), strict=True))

    def _draw(self, photo: Photo) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        grey = np.asarray(photo.pixels.convert("L"))
        if _is_portrait(photo.pixels.size):
            grey = cv2.rotate(grey, cv2.ROTATE_90_COUNTERCLOCKWISE)
        scale = self.scale_for(photo.pixels.size)
        height, width = (round(side * scale) for side in grey.shape)
        method = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
        grey = cv2.resize(grey, (width, height), interpolation=method)
        margins = 0, self.height - height, 0, self.width - width
        filled = np.array([width, height], np.float32)
        # Lowering the threshold of a dark photo is the same as stretching its levels.
        levels = np.sort(grey[::8, ::8], axis=None, kind="stable")
        grey_range = int(levels[-1 - len(levels) // 200]) - int(levels[len(levels) // 200])
        threshold = np.array(
            [MIN_CONTRAST * np.clip(grey_range / GREY_RANGE, 1 / MAX_STRETCH, 1)], np.float32
        )
        return cv2.copyMakeBorder(grey, *margins, cv2.BORDER_REPLICATE), filled, threshold


class Sift:
    def __init__(self, graphs: FeatureGraphs) -> None:
        self._graphs = graphs
        canvases = [
            Canvas(name, *spec.inputs["canvas"].shape)
            for name, spec in graphs.specs.items()
            if name.startswith(SIFT_PREFIX)
        ]
        self._canvases = sorted(canvases, key=lambda canvas: canvas.height * canvas.width)
        graphs.prepare(*(canvas.graph for canvas in canvases))

    @stage("local features")
    def __call__(self, photos: Sequence[Photo]) -> list[LocalFeatures]:
        """A strip that is too long for a canvas goes through in pieces."""
        pieces = [self._pieces(photo) for photo in photos]
        found = iter(self._on_canvases(list(flatten(pieces))))
        return [
            self._joined(photo.pixels.size, parts, take(len(parts), found))
            for photo, parts in zip(photos, pieces, strict=True)
        ]

    def _pieces(self, photo: Photo) -> list[Photo]:
        size, widest = photo.pixels.size, max(canvas.width for canvas in self._canvases)
        if max(size) <= max(widest, MIN_STRIP_ASPECT * min(size)):
            return [photo]
        side = max(widest, min(size))
        return [Photo(photo.pixels.crop(tile), tile) for tile in tile_grid(size, (side, side))]

    def _joined(
        self, size: tuple[int, int], pieces: list[Photo], found: list[LocalFeatures]
    ) -> LocalFeatures:
        """The strongest of each square in turn, so that every part of a strip keeps some."""
        if len(pieces) == 1:
            return found[0]
        columns = (
            [f.positions + piece.box[:2] for piece, f in zip(pieces, found, strict=True)],
            [f.descriptors for f in found],
            [np.asarray(f.angle_scale) for f in found],
        )
        joined = LocalFeatures(size, *map(np.vstack, columns))
        squares = joined.positions[:, int(_is_portrait(size))] // min(size)
        order = np.lexsort((np.concatenate([np.arange(len(f)) for f in found]), squares))
        turns = np.arange(len(order)) - np.searchsorted(squares[order], squares[order])
        return joined.subset(order[np.argsort(turns, kind="stable")][:QUERY_KEYPOINTS])

    def _on_canvases(self, photos: Sequence[Photo]) -> list[LocalFeatures]:
        """Photos that share a canvas go through its graph as one batch."""
        sizes = [photo.pixels.size for photo in photos]
        empty = np.zeros((0, 2)), np.zeros((0, 128), "f"), np.zeros((0, 2))
        found = [LocalFeatures(size, *empty) for size in sizes]
        large = [number for number, size in enumerate(sizes) if min(size) >= MIN_IMAGE_SIDE]
        for canvas, numbers in map_reduce(large, lambda n: self.canvas_for(sizes[n])).items():
            inputs = canvas.inputs([photos[n] for n in numbers])
            outputs = self._graphs[canvas.graph].run(inputs)
            for row, number in enumerate(numbers):
                keypoints, descriptors = outputs["keypoints"][row], outputs["descriptors"][row]
                found[number] = _features(
                    sizes[number], keypoints, descriptors, inputs["size"][row]
                )
        return found

    def canvas_for(self, size: tuple[int, int]) -> Canvas:
        """The smallest canvas if the image fits it unreduced, else the one that suits its shape."""
        if (smallest := self._canvases[0]).scale_for(size) >= 1:
            return smallest
        return max(self._canvases, key=lambda canvas: canvas.scale_for(size))


def _is_portrait(size: tuple[int, int]) -> bool:
    return size[1] > size[0]


def _features(
    size: tuple[int, int],
    keypoints: np.ndarray,
    descriptors: np.ndarray,
    filled: np.ndarray,
) -> LocalFeatures:
    """From the canvas, of which the image of this `size` fills `filled`, back to the image."""
    count = np.count_nonzero(keypoints[:, 3])
    x, y, angle, diameter = keypoints[:count].T.astype(float)
    x, y = x / filled[0], y / filled[1]
    if _is_portrait(size):
        x, y, angle = 1 - y, x, angle + np.pi / 2
    log_size = np.log(diameter * max(size) / filled[0])
    angle_scale = np.column_stack([angle % (2 * np.pi), log_size])
    return LocalFeatures(size, np.column_stack([x, y]) * size, descriptors[:count], angle_scale)
