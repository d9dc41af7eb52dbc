"""Places in a frame: fitting them, comparing them, and a quick look at their colours."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import cv2
import numpy as np

from sdk.matching.alignment import Picture, from_square, visible_part
from sdk.matching.geometry import GeometricMatch, project

Mask = Callable[[np.ndarray], np.ndarray]  # which of (n, 2) points it covers

_MASK_SIDE = 640
_MIN_CHANGE = 8  # grey levels
_CELLS = 12
_MIN_CHROMA = 6  # with less, as from a grey camera, only lightness is compared
_MIN_MATCHES_FOR_AFFINE = 6


def fit(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares transform: a similarity for few matches, else affine."""
    if len(source) >= _MIN_MATCHES_FOR_AFFINE:
        tolerance = 0.1 * float(np.linalg.norm(target.std(axis=0))) + 1
        affine, inliers = cv2.estimateAffine2D(
            source, target, ransacReprojThreshold=tolerance, maxIters=100
        )
        if affine is not None and inliers.sum() >= _MIN_MATCHES_FOR_AFFINE:
            return np.vstack([affine, [0, 0, 1]])
    x, y = source @ (1, 1j), target @ (1, 1j)
    factor = np.vdot(x - x.mean(), y - y.mean()) / (np.var(x) * len(x) + 1e-9)
    shift = y.mean() - factor * x.mean()
    return np.array(
        [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag], [0, 0, 1]]
    )


def overlap(first: np.ndarray, second: np.ndarray, *, of: Literal["union", "smaller"]) -> float:
    """The area that two convex outlines share, as a fraction."""
    # Shifted a little, since OpenCV loses corners where edges all but coincide.
    first, second = first.astype(np.float32), np.add(second, (0.013, 0.007)).astype(np.float32)
    shared = cv2.intersectConvexConvex(first, second)[0]
    if shared <= 0:
        return 0.0
    areas = cv2.contourArea(first), cv2.contourArea(second)
    return shared / max(min(areas) if of == "smaller" else sum(areas) - shared, 1e-9)


def mask_of(regions: Sequence[np.ndarray], size: tuple[int, int]) -> Mask:
    scale = _MASK_SIDE / max(size)
    mask = np.zeros((_MASK_SIDE + 1,) * 2, np.uint8)
    for region in regions:
        cv2.fillConvexPoly(mask, np.rint(region * scale - 0.5).astype(np.int32), 1)
    return functools.partial(_covers, mask, scale)


def mask_of_changes(before: Picture, now: Picture) -> Mask:
    """Where two grey frames of one size differ by more than noise."""
    difference = cv2.blur(cv2.absdiff(before.pixels, now.pixels), (9, 9))
    scale = np.divide(difference.shape[::-1], now.size)
    return functools.partial(_covers, difference >= _MIN_CHANGE, scale)


def _covers(mask: np.ndarray, scale: float | np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = (points * scale).clip(0, np.subtract(mask.shape[::-1], 1)).astype(int).T
    return mask[y, x] > 0


def colour_correlation(
    stored: Picture, frame: Picture, match: GeometricMatch, *, detail: bool = False
) -> float:
    """Of the two aligned images in Lab, on a grid so coarse that a rough fit is enough.

    With `detail`, broad shading is left out, since any two images share that by chance.
    """
    region = visible_part(stored.object_region(match.stored), match.transform, frame.size)
    low, extent = region.min(axis=0), np.maximum(np.ptp(region, axis=0), 1)
    to_stored = from_square(low, extent)
    area = cv2.contourArea(project(match.transform, region).astype(np.float32))
    cells = []
    for picture, to_here, side in (
        (stored, to_stored, math.sqrt(extent.prod())),
        (frame, match.transform @ to_stored, math.sqrt(area)),
    ):
        large = picture.warp(to_here, (4 * _CELLS,) * 2, side / (4 * _CELLS))
        small = cv2.resize(large, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
        lab = cv2.cvtColor(small, cv2.COLOR_RGB2Lab) * np.array([1, 2, 2], np.float32)
        shading = cv2.blur(lab, (5, 5)) if detail else lab.mean(axis=(0, 1))
        cells.append((lab - shading).reshape(-1, 3))
    has_colour = all(np.abs(lab[:, 1:]).max() >= _MIN_CHROMA for lab in cells)
    first, second = (lab[:, : 3 if has_colour else 1].ravel() for lab in cells)
    return float(first @ second / (math.sqrt((first @ first) * (second @ second)) + 1e-9))
