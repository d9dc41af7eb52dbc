"""Two matched images, resampled onto one small grid: the inputs of the appearance graph."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from sdk._util.arrays import Arrays
from sdk._util.forks import cached_property
from sdk.matching.geometry import GeometricMatch, corners, project, within_frame

MIN_INLIERS = 7  # a fit with fewer is too unsure to align by
GRID = 96  # pixels to a side
CELLS = 16
_SUPERSAMPLING = 2
_MIDDLE = 0.6  # of a stored image, each way, that is always compared
_BACKGROUND_TOLERANCE = 14  # grey levels
_MIN_PLAIN_BORDER = 0.6  # the fraction of a border that has one colour, in a packshot
NO_PIXELS = np.zeros((1, 1, 3), np.uint8)  # of a stored image that has no thumbnail


@dataclass(frozen=True, eq=False)
class Picture:
    """An image's pixels at any resolution, and its keypoints."""

    pixels: np.ndarray  # (height, width, 3) uint8 RGB
    size: tuple[int, int]  # that `keypoints` and transforms refer to
    keypoints: np.ndarray  # (n, 2)

    @property
    def has_pixels(self) -> bool:
        return self.pixels is not NO_PIXELS

    @cached_property
    def pyramid(self) -> list[np.ndarray]:
        levels = [self.pixels]
        while min(levels[-1].shape[:2]) >= GRID * _SUPERSAMPLING:
            height, width = levels[-1].shape[:2]
            even = levels[-1][: height // 2 * 2, : width // 2 * 2]
            levels.append(cv2.resize(even, (width // 2, height // 2), interpolation=cv2.INTER_AREA))
        return levels

    @cached_property
    def object_hull(self) -> np.ndarray | None:
        """The convex hull of what stands on a plain background. None if there is no such one."""
        pixels = self.pixels
        border = np.vstack([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])[::4].astype(int)
        colour = np.median(border, axis=0)
        is_plain = np.abs(border - colour).max(axis=1) <= _BACKGROUND_TOLERANCE
        if is_plain.mean() < _MIN_PLAIN_BORDER:
            return None
        plain = cv2.inRange(pixels, colour - _BACKGROUND_TOLERANCE, colour + _BACKGROUND_TOLERANCE)
        contours = cv2.findContours(
            cv2.bitwise_not(plain), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )[0]
        if not contours:
            return None
        hull = cv2.convexHull(np.vstack(contours))[:, 0] + 0.5
        return hull / pixels.shape[1::-1] * self.size if len(hull) > 2 else None

    def warp(self, to_here: np.ndarray, size: tuple[int, int], step: float) -> np.ndarray:
        """An image of this `size`, whose unit square `to_here` maps, `step` pixels to each."""
        scale = np.divide(self.pixels.shape[1::-1], self.size)
        level = math.floor(math.log2(max(step * scale[0], 1)) + 0.3)
        level = min(level, len(self.pyramid) - 1) if level else 0
        source = self.pyramid[level] if level else self.pixels
        warp = (
            _scaling(scale[0] / 2**level, scale[1] / 2**level, -0.5)
            @ to_here
            @ _scaling(1 / size[0], 1 / size[1], 0)
            @ _scaling(1, 1, 0.5)
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(source, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def sample(self, from_grid: np.ndarray, step: float) -> np.ndarray:
        """As `warp`, onto the grid, and antialiased."""
        large = self.warp(from_grid, (GRID * _SUPERSAMPLING,) * 2, step / _SUPERSAMPLING)
        return cv2.resize(large, (GRID, GRID), interpolation=cv2.INTER_AREA)

    def object_region(self, inliers: np.ndarray) -> np.ndarray:
        """The convex outline of what this image is of, given the keypoints that matched."""
        hull = self.object_hull
        return _surroundings(inliers, self.size) if hull is None else hull


def from_square(low: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """The transform from the unit square to a box."""
    return np.array([[extent[0], 0, low[0]], [0, extent[1], low[1]], [0, 0, 1]])


def visible_part(region: np.ndarray, transform: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Of a convex `region` of a stored image, what `transform` puts within a query of this size."""
    area, seen = within_frame(project(transform, region), size)
    return project(np.linalg.inv(transform), seen[:, 0]) if area > 1 else region


def align(stored: Picture, query: Picture, match: GeometricMatch) -> Arrays:
    """The grid spans the part of the stored object that lies within the query."""
    whole = stored.object_region(match.stored)
    in_query = project(match.transform, whole).astype(np.float32)
    area, to_stored = within_frame(in_query, query.size)[0], np.linalg.inv(match.transform)
    region = visible_part(whole, match.transform, query.size)
    low, extent = region.min(axis=0), np.maximum(np.ptp(region, axis=0), 1)
    from_grid = from_square(low, extent)
    mask = np.zeros((GRID, GRID), np.uint8)
    cv2.fillConvexPoly(mask, np.rint((region - low) / extent * GRID - 0.5).astype(np.int32), 1)

    to_query = match.transform @ from_grid
    middle, right, down = project(to_query, 0.5 + np.array([[0, 0], [1, 0], [0, 1]]) / GRID)
    jacobian = np.stack([right - middle, down - middle])
    stored_step = math.sqrt(extent.prod()) / GRID
    query_step = math.sqrt(abs(np.linalg.det(jacobian)))
    stretch = np.linalg.svd(jacobian / extent[:, None], compute_uv=False)

    def counts(points: np.ndarray) -> np.ndarray:
        cells = np.floor((points - low) / extent * CELLS).clip(-1, CELLS).astype(int) + 1
        found = np.bincount(cells @ (1, CELLS + 2), minlength=(CELLS + 2) ** 2)
        return found.reshape(CELLS + 2, CELLS + 2)[1:-1, 1:-1]

    # Only those near the outline, since a homography folds far points back through infinity.
    near = (query.keypoints >= in_query.min(axis=0)) & (query.keypoints <= in_query.max(axis=0))
    theirs = np.vstack([query.keypoints[near.all(axis=1)], match.query[:1]])
    along = (np.arange(CELLS)[:, None] + 0.5) / CELLS * extent + low
    x, y = (along / stored.size - 0.5).T
    maps = [counts(stored.keypoints), counts(project(to_stored, theirs)), counts(match.stored)]
    residuals = np.linalg.norm(project(match.transform, match.stored) - match.query, axis=1)
    ratios = [
        match.inliers,
        stored_step * stored.pixels.shape[1] / stored.size[0],
        query_step * query.pixels.shape[1] / query.size[0],
        query_step / stored_step,
        stretch[0] / stretch[1],
        0.01
        + cv2.contourArea(region.astype(np.float32))
        / max(cv2.contourArea(whole.astype(np.float32)), 1),
        0.01 + area / math.prod(query.size),
        extent.prod() / math.prod(stored.size),
        0.1 + np.median(residuals) / query_step,
    ]
    return {
        "stored": stored.sample(from_grid, stored_step),
        "query": query.sample(to_query, query_step),
        "mask": mask,
        "maps": np.stack([*maps, np.hypot(x, y[:, None])]).astype(np.float32),
        "geometry": np.array([*np.log(ratios), stored.object_hull is not None], np.float32),
    }


def _surroundings(inliers: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Where the object should be, with no plain background: around the inliers, and in the middle.

    So a match on a logo, or on the shelf behind, is judged together with what the photo is of.
    """
    size, middle, reach = np.array(image_size), inliers.mean(axis=0), 3 * inliers.std(axis=0)
    low = np.clip(middle - reach, 0, (0.5 - _MIDDLE / 2) * size)
    high = np.clip(middle + reach, (0.5 + _MIDDLE / 2) * size, size)
    return corners((1, 1)) * (high - low) + low


def _scaling(x: float, y: float, shift: float) -> np.ndarray:
    return np.array([[x, 0, shift], [0, y, shift], [0, 0, 1]])
