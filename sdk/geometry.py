"""The geometric check: do two sets of local features, from any source, show one object?"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

_FEWEST_MATCHES = 5
_FEWEST_FOR_HOMOGRAPHY = 10
_ANGLE_TOLERANCE = np.radians(30)
_SCALE_TOLERANCE = np.log(2.0)
_MOST_ZOOM = 12.0
_MOST_STRETCH = 4.0
_INLIER_WEIGHT = 0.15
_VERIFIED_WEIGHT = 0.3


@dataclass(frozen=True)
class LocalFeatures:
    size: tuple[int, int]  # width and height of the image that the positions refer to
    positions: np.ndarray  # (n, 2) x and y; the image spans (0, 0) to `size`
    descriptors: np.ndarray  # (n, d) float32, unit rows
    frames: np.ndarray | None = None  # (n, 2) angle in radians and log scale, where known


@dataclass(frozen=True)
class Rules:
    """What suits one source of features."""

    ratio: float  # of the distances to the nearest and second-nearest descriptor
    tolerance: float  # RANSAC's residual, as a share of the query's longer side
    chance_inliers: int  # that unrelated images reach
    least_inliers: int  # for `verified`
    least_coverage: float  # of the stored image or the query, for `verified`


@dataclass(frozen=True)
class Fit:
    transform: np.ndarray  # (3, 3), from the stored image to the query
    stored: np.ndarray  # (inliers, 2)
    query: np.ndarray  # (inliers, 2)
    stored_size: tuple[int, int]
    verified: bool
    beyond_chance: int  # inliers

    @property
    def inliers(self) -> int:
        return len(self.stored)

    @property
    def outline(self) -> np.ndarray:
        return project(self.transform, corners(self.stored_size))


def corners(size: tuple[int, int]) -> np.ndarray:
    """From the top left, clockwise."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64) * size


def project(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(np.float64), transform)[0]


def check(stored: LocalFeatures, query: LocalFeatures, rules: Rules) -> Fit | None:
    """Match, fit an affine map by RANSAC, and refine it to a homography. None if nothing fits."""
    i, j = match(stored.descriptors, query.descriptors, rules.ratio)
    if stored.frames is not None and query.frames is not None and len(i):
        agreeing = _largest_agreeing_group(query.frames[j] - stored.frames[i])
        i, j = i[agreeing], j[agreeing]
    distinct = _distinct(stored.positions[i]) & _distinct(query.positions[j])
    source, target = stored.positions[i[distinct]], query.positions[j[distinct]]
    if len(source) < _FEWEST_MATCHES:
        return None

    tolerance = max(3.0, rules.tolerance * max(query.size))
    affine, mask = cv2.estimateAffine2D(
        source, target, ransacReprojThreshold=tolerance, maxIters=1000, confidence=0.999
    )
    if affine is None:
        return None
    transform, inliers = np.vstack([affine, [0, 0, 1]]), mask.ravel().astype(bool)
    if inliers.sum() < _FEWEST_MATCHES or not _plausible(transform, stored.size, query.size):
        return None
    transform, inliers = _refine(transform, inliers, source, target, tolerance, stored, query)

    source, target = source[inliers], target[inliers]
    verified = len(source) >= rules.least_inliers and (
        max(_coverage(source, stored.size), _coverage(target, query.size)) >= rules.least_coverage
    )
    return Fit(
        transform, source, target, stored.size, verified, max(len(source) - rules.chance_inliers, 0)
    )


def check_both_ways(first: LocalFeatures, second: LocalFeatures, rules: Rules) -> Fit | None:
    """The better fit, so that the order of two images does not change the verdict."""
    return max(check(first, second, rules), check(second, first, rules), key=evidence)


def evidence(fit: Fit | None) -> float:
    """On the scale of a cosine. 20 inliers say much more than 5, and 400 little more than 100."""
    if fit is None:
        return 0.0
    return _INLIER_WEIGHT * float(np.log1p(fit.beyond_chance / 2)) + _VERIFIED_WEIGHT * fit.verified


def match(stored: np.ndarray, query: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers of the mutual nearest neighbours that pass the ratio test."""
    if len(stored) < 2 or len(query) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    similarity = stored @ query.T
    rows, nearest = np.arange(len(stored)), similarity.argmax(axis=1)
    best = similarity[rows, nearest]
    similarity[rows, nearest] = -1
    second = similarity.max(axis=1)
    similarity[rows, nearest] = best
    # For unit vectors, squared distance is 2 (1 - cosine). The margin rules out exact repeats.
    rows = rows[1 - best + 1e-4 < ratio**2 * (1 - second)]
    rows = rows[best[rows] >= similarity.max(axis=0)[nearest[rows]]]
    return rows, nearest[rows]


def _largest_agreeing_group(changes: np.ndarray) -> np.ndarray:
    """True matches all turn and grow about alike; false ones scatter."""
    angle, scale = changes.T
    agree = np.cos(angle[:, None] - angle) > np.cos(_ANGLE_TOLERANCE)
    agree &= np.abs(scale[:, None] - scale) < _SCALE_TOLERANCE
    return agree[agree.sum(axis=1).argmax()]


def _distinct(points: np.ndarray) -> np.ndarray:
    """One match per spot, so that features piled on one point count once."""
    first = np.unique(np.floor(points / 2) @ (1, 1 << 16), return_index=True)[1]
    return np.bincount(first, minlength=len(points)) > 0


def _refine(
    transform: np.ndarray,
    inliers: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    tolerance: float,
    stored: LocalFeatures,
    query: LocalFeatures,
) -> tuple[np.ndarray, np.ndarray]:
    """Grow the inliers under a homography, for as long as it stays one that a camera could give."""
    if inliers.sum() < _FEWEST_FOR_HOMOGRAPHY:
        return transform, inliers
    residuals = np.where(inliers, 0, np.inf)
    for reach in (1, 2, 1, 0.5):
        near = residuals < reach * tolerance
        if near.sum() < _FEWEST_FOR_HOMOGRAPHY:
            break
        homography = cv2.findHomography(source[near], target[near])[0]
        if homography is None or not _plausible(homography, stored.size, query.size):
            break
        residuals = np.linalg.norm(project(homography, source) - target, axis=1)
        if (residuals < tolerance).sum() >= 0.9 * inliers.sum():
            transform, inliers = homography, residuals < tolerance
    return transform, inliers


def _plausible(transform: np.ndarray, stored: tuple[int, int], query: tuple[int, int]) -> bool:
    """False for a map that mirrors, collapses, or folds the image through infinity."""
    depths = corners(stored) @ transform[2, :2] + transform[2, 2]
    if not np.isfinite(transform).all() or depths.min() <= depths.max() / _MOST_STRETCH:
        return False
    centre, right, down = project(transform, np.array(stored) / 2 + [[0, 0], [1, 0], [0, 1]])
    jacobian = np.stack([right - centre, down - centre]) * max(stored) / max(query)
    longest, shortest = np.linalg.svd(jacobian, compute_uv=False)
    return bool(
        np.linalg.det(jacobian) > 0
        and shortest > max(1 / _MOST_ZOOM, longest / _MOST_STRETCH)
        and longest < _MOST_ZOOM
    )


def _coverage(points: np.ndarray, size: tuple[int, int]) -> float:
    """The area of an evenly filled box with the points' spread, as a share of the image.

    Two products with one logo have many inliers in a small area. The outermost points are left
    out, so that a few chance matches cannot widen it.
    """
    points = points / size
    for _ in range(2):
        centred = points - points.mean(axis=0)
        inverse = np.linalg.inv(np.cov(centred.T) + 1e-6 * np.eye(2))
        distances = (centred @ inverse * centred).sum(axis=1)
        points = points[distances <= np.quantile(distances, 0.9)]
    return 12 * float(np.sqrt(max(np.linalg.det(np.cov(points.T)), 0)))
