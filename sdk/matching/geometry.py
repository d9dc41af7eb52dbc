"""Spatial verification by RANSAC: do two sets of local features show one object?"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np

from sdk.features.local import LocalFeatures
from sdk.matching.correspondences import Neighbours

MIN_MATCHES = 5
MIN_MATCHES_FOR_HOMOGRAPHY = 10
ANGLE_TOLERANCE = np.radians(30)
SCALE_TOLERANCE = np.log(2.0)
MAX_ZOOM = 12.0
MAX_STRETCH = 4.0
# Verifiers are calibrated on `evidence`, so a change to these needs new revisions of them.
INLIER_WEIGHT = 0.15
VERIFIED_WEIGHT = 0.3
_MAX_GROUPS_TRIED = 128


@dataclass(frozen=True, kw_only=True)
class MatchConfig:
    """What suits one kind of local features."""

    ratio: float  # of the distances to the nearest and second-nearest descriptor
    tolerance: float  # RANSAC's residual, as a fraction of the query's longer side
    chance_inliers: int  # that unrelated images reach
    min_inliers: int  # for `verified`
    min_coverage: float  # of the stored image or the query, for `verified`
    precise: bool = True  # whether its fits align two images well enough to compare their pixels
    # If set, an inlier with this cosine counts as one, and a closer one as far more.
    typical_cosine: float | None = None


@dataclass(frozen=True)
class GeometricMatch:
    transform: np.ndarray  # (3, 3), from the stored image to the query
    stored: np.ndarray  # (inliers, 2)
    query: np.ndarray  # (inliers, 2)
    stored_size: tuple[int, int]
    verified: bool  # by geometry alone: enough inliers, spread widely enough
    beyond_chance: int  # inliers
    precise: bool = True

    @property
    def inliers(self) -> int:
        return len(self.stored)

    @property
    def outline(self) -> np.ndarray:
        return project(self.transform, corners(self.stored_size))

    def covers(self, point: np.ndarray) -> bool:
        """Whether this point of the query lies within the outline."""
        return cv2.pointPolygonTest(self.outline.astype(np.float32), point.tolist(), False) >= 0

    def overlap(self, query_size: tuple[int, int]) -> float:
        """The intersection over union of the outline and the query's frame."""
        outline, frame = self.outline.astype(np.float32), corners(query_size).astype(np.float32)
        shared = within_frame(outline, query_size)[0]
        return shared / (cv2.contourArea(outline) + cv2.contourArea(frame) - shared)


def corners(size: tuple[int, int]) -> np.ndarray:
    """From the top left, clockwise."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64) * size


def within_frame(outline: np.ndarray, size: tuple[int, int]) -> tuple[float, np.ndarray]:
    """The area and the corners of the part of a convex outline that lies in an image."""
    # Slightly larger, since OpenCV loses corners where edges all but coincide, as a copy's do.
    frame = corners(size) + (corners((2, 2)) - 1) * 0.013
    return cv2.intersectConvexConvex(outline.astype(np.float32), frame.astype(np.float32))


def project(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(np.float64), transform)[0]


def verify_geometry(
    stored: LocalFeatures, query: LocalFeatures, neighbours: Neighbours, config: MatchConfig
) -> GeometricMatch | None:
    """Fit an affine map by RANSAC, and refine it to a homography. None if nothing fits."""
    match = _fit(stored, query, neighbours, config)
    if (match and match.verified) or not config.precise or not neighbours.has_repeats():
        return match
    # The query shows something twice, and each copy fails the other in the ratio test.
    repeated = _fit(stored, query, neighbours.without_ties(), config)
    return repeated if repeated and repeated.verified else match


def _fit(
    stored: LocalFeatures, query: LocalFeatures, neighbours: Neighbours, config: MatchConfig
) -> GeometricMatch | None:
    i, _ = neighbours.correspondences(config.ratio)
    if stored.angle_scale is not None and query.angle_scale is not None and len(i):
        changes = query.angle_scale[neighbours.nearest] - stored.angle_scale
        consistent = _weakly_consistent(changes, i)
        i = i[consistent[i]]
        # Under a steep view or blur, most true matches fail the ratio test. Once a transform is
        # known, a nearest neighbour that lies where it should is hardly ever there by chance.
        doubtful = np.setdiff1d(np.flatnonzero(consistent), i, assume_unique=True)
    else:
        doubtful = i[:0]
    rows = np.concatenate([i, doubtful])
    source, target = stored.positions[rows], query.positions[neighbours.nearest[rows]]
    kept = distinct(source) & distinct(target)
    source, target, putative = source[kept], target[kept], kept[: len(i)].sum()
    if putative < MIN_MATCHES:
        return None

    tolerance = max(3.0, config.tolerance * max(query.size))
    affine, mask = cv2.estimateAffine2D(
        source[:putative],
        target[:putative],
        ransacReprojThreshold=tolerance,
        maxIters=1000,
        confidence=0.999,
    )
    if affine is None:
        return None
    transform = np.vstack([affine, [0, 0, 1]])
    if mask.sum() < MIN_MATCHES or not plausible(transform, stored.size, query.size):
        return None
    inliers = np.linalg.norm(project(transform, source) - target, axis=1) < tolerance
    if inliers.sum() < MIN_MATCHES:
        return None
    transform, inliers = _refine(transform, inliers, source, target, tolerance, stored, query)

    source, target = source[inliers], target[inliers]
    support = len(source)
    if config.typical_cosine:
        cosines = neighbours.best[rows[kept][inliers]].clip(0)
        support = round(float(((cosines / config.typical_cosine) ** 4).sum()))
    verified = min(len(source), support) >= config.min_inliers and (
        coverage(source, stored.size) >= config.min_coverage
        or coverage(target, query.size) >= config.min_coverage
    )
    beyond_chance = max(support - config.chance_inliers, 0)
    return GeometricMatch(
        transform, source, target, stored.size, verified, beyond_chance, config.precise
    )


def relate(first: GeometricMatch, second: GeometricMatch) -> GeometricMatch | None:
    """The match of one stored image to another, by way of the query that both match."""
    back = np.linalg.inv(second.transform)
    transform = back @ first.transform
    if not plausible(transform / transform[2, 2], first.stored_size, second.stored_size):
        return None
    return replace(first, transform=transform, query=project(back, first.query))


def inlier_evidence(inliers: int) -> float:
    """On the scale of a cosine. 20 inliers say much more than 5, and 400 little more than 100."""
    return INLIER_WEIGHT * float(np.log1p(max(inliers, 0) / 2))


def evidence(match: GeometricMatch | None) -> float:
    """From geometry alone."""
    if match is None:
        return 0.0
    return inlier_evidence(match.beyond_chance) + VERIFIED_WEIGHT * match.verified


def _weakly_consistent(changes: np.ndarray, voters: np.ndarray) -> np.ndarray:
    """Weak geometric consistency (Jégou et al., 2008): true matches rotate and scale alike.

    Marks the `changes` of angle and log scale that are near the commonest among the rows `voters`.
    """
    changes = changes.astype(np.float32)

    def near(centres: np.ndarray, others: np.ndarray) -> np.ndarray:
        angle, scale = centres.T[:, :, None] - others.T[:, None, :]
        return (np.cos(angle) > np.cos(ANGLE_TOLERANCE)) & (np.abs(scale) < SCALE_TOLERANCE)

    tried = changes[voters[:: -(-len(voters) // _MAX_GROUPS_TRIED)]]
    best = np.count_nonzero(near(tried, changes[voters]), axis=1).argmax()
    return near(tried[best, None], changes)[0]


def distinct(points: np.ndarray) -> np.ndarray:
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
    if inliers.sum() < MIN_MATCHES_FOR_HOMOGRAPHY:
        return transform, inliers
    residuals = np.where(inliers, 0, np.inf)
    for reach in (1, 2, 1, 0.5):
        near = residuals < reach * tolerance
        if near.sum() < MIN_MATCHES_FOR_HOMOGRAPHY:
            break
        homography = cv2.findHomography(source[near], target[near])[0]
        if homography is None or not plausible(homography, stored.size, query.size):
            break
        residuals = np.linalg.norm(project(homography, source) - target, axis=1)
        if (residuals < tolerance).sum() >= 0.9 * inliers.sum():
            transform, inliers = homography, residuals < tolerance
    return transform, inliers


def plausible(
    transform: np.ndarray, stored: tuple[int, int], query: tuple[int, int] | None = None
) -> bool:
    """False for a map that mirrors, collapses, or folds the image through infinity.

    With no `query` size, as for a frame that is searched at many scales, any zoom will do.
    """
    depths = corners(stored) @ transform[2, :2] + transform[2, 2]
    if not np.isfinite(transform).all() or depths.min() <= depths.max() / MAX_STRETCH:
        return False
    centre, right, down = project(transform, np.array(stored) / 2 + [[0, 0], [1, 0], [0, 1]])
    jacobian = np.stack([right - centre, down - centre]) * min(max(stored), 640)
    longest, shortest = np.linalg.svd(jacobian, compute_uv=False)
    if query and not max(query) / MAX_ZOOM < shortest <= longest < max(query) * MAX_ZOOM:
        return False
    return bool(np.linalg.det(jacobian) > 0 and shortest > longest / MAX_STRETCH)


def coverage(points: np.ndarray, size: tuple[int, int]) -> float:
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
