"""Following a flat object by Lucas-Kanade: from frame to frame, and from its stored image."""

from __future__ import annotations

import math

import cv2
import numpy as np

from sdk._util.timing import stage
from sdk.matching.alignment import Picture, from_square
from sdk.matching.geometry import plausible, project

TEMPLATE_SIDES = 48, 144  # the least and the most, as the square root of its area
MAX_POINTS, MIN_POINTS = 64, 8
MIN_FLOW_INLIERS, MIN_TEMPLATE_INLIERS = 0.5, 0.3  # fractions of the points in view
MIN_PATCH_CORRELATION = 0.5
_WINDOW = 15
_TOLERANCE = 1.5  # pixels
_STOP = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.03


class Template:
    """The object in a stored image, at about its size in the frame, and corners to follow."""

    def __init__(self, stored: Picture, region: np.ndarray, transform: np.ndarray) -> None:
        self._stored_size = stored.size
        low, extent = region.min(axis=0), np.maximum(np.ptp(region, axis=0), 1)
        self._from_square, self._area = from_square(low, extent), float(extent.prod())
        self._box = project(self._from_square, np.array([[0, 0], [1, 0], [1, 1], [0, 1]]))
        side = np.clip(self._side_in_frame(transform), *TEMPLATE_SIDES)
        width, height = np.maximum(extent * side / math.sqrt(self._area), _WINDOW).astype(int)
        self._size = int(width), int(height)
        self._to_stored = self._from_square @ np.diag([1 / width, 1 / height, 1])
        self._pixels = self._cut(stored, np.eye(3))
        mask: np.ndarray = np.zeros(self._pixels.shape, np.uint8)
        inside = project(np.linalg.inv(self._to_stored), region)
        cv2.fillConvexPoly(mask, np.rint(inside).astype(np.int32), 1)
        mask = cv2.erode(mask, np.ones((7, 7), np.uint8), borderValue=0)
        found = cv2.goodFeaturesToTrack(self._pixels, MAX_POINTS, 0.05, side / 12, mask=mask)
        # A grid, for an image whose pixels the store does not have.
        grid = (np.indices((8, 8)).reshape(2, -1).T + 1) / 9 * self._size
        self._corners = grid if found is None or len(found) < MIN_POINTS else found[:, 0] + 0.5

    @stage("geometry")
    def follow(self, before: Picture, now: Picture, transform: np.ndarray) -> np.ndarray | None:
        """The transform to `now`, given that to `before`. Both are grey, and of one size."""
        to_pixels = np.diag([*np.divide(now.pixels.shape[::-1], now.size), 1])
        points = project(to_pixels @ transform @ self._to_stored, self._corners)
        points = points[_in_view(points, now.pixels.shape[::-1])]
        motion = _fit_flow(before.pixels, now.pixels, points, 3, MIN_FLOW_INLIERS)
        if motion is None:
            return None
        return self._checked(np.linalg.inv(to_pixels) @ motion @ to_pixels @ transform)

    @stage("geometry")
    def lock(self, frame: Picture, transform: np.ndarray) -> np.ndarray | None:
        """`transform` corrected against the stored image. None if the frame does not show that."""
        points = project(transform @ self._to_stored, self._corners)
        points = self._corners[_in_view(points, frame.size)]
        seen = self._cut(frame, transform)
        error = _fit_flow(self._pixels, seen, points, 2, MIN_TEMPLATE_INLIERS)
        if error is None:
            return None
        return self._checked(transform @ self._to_stored @ error @ np.linalg.inv(self._to_stored))

    def _side_in_frame(self, transform: np.ndarray) -> float:
        return math.sqrt(cv2.contourArea(project(transform, self._box).astype(np.float32)))

    def _cut(self, picture: Picture, transform: np.ndarray) -> np.ndarray:
        """With its local contrast normalised, since Lucas-Kanade assumes the same light."""
        step = self._side_in_frame(transform) / math.sqrt(math.prod(self._size))
        pixels = picture.warp(transform @ self._from_square, self._size, step)
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
        smooth = cv2.GaussianBlur(grey.astype(np.float32), (5, 5), 1)
        detail = smooth - cv2.blur(smooth, (_WINDOW, _WINDOW))
        spread = np.sqrt(cv2.blur(detail * detail, (_WINDOW, _WINDOW)) + 4)
        return (128 + 40 * detail / spread).clip(0, 255).astype(np.uint8)

    def _checked(self, transform: np.ndarray) -> np.ndarray | None:
        transform = transform / transform[2, 2]
        return transform if plausible(transform, self._stored_size) else None


def _in_view(points: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.minimum(points, size - points).min(axis=1) > 2


def _fit_flow(
    first: np.ndarray, second: np.ndarray, points: np.ndarray, levels: int, min_share: float
) -> np.ndarray | None:
    """The homography that moves `points` from one image to the other, if enough of them agree."""
    if len(points) < MIN_POINTS:
        return None
    start = (points - 0.5).astype(np.float32)  # OpenCV's origin is a pixel's centre
    end, found, _ = cv2.calcOpticalFlowPyrLK(
        first, second, start, start.copy(), winSize=(_WINDOW,) * 2, maxLevel=levels, criteria=_STOP
    )
    # On a blank or covered patch the flow is zero, and all such points would agree.
    correlations = _patch_correlations(first, start, second, end)
    good = (found[:, 0] > 0) & (correlations >= MIN_PATCH_CORRELATION)
    least = max(MIN_POINTS, min_share * len(points))
    if good.sum() < least:
        return None
    homography, inliers = cv2.findHomography(
        points[good], end[good] + 0.5, cv2.RANSAC, _TOLERANCE, maxIters=100
    )
    return homography if homography is not None and inliers.sum() >= least else None


def _patch_correlations(
    first: np.ndarray, start: np.ndarray, second: np.ndarray, end: np.ndarray
) -> np.ndarray:
    offsets = (np.indices((7, 7)).reshape(2, -1).T * 2 - 6).astype(np.float32)
    patches = []
    for image, centres in ((first, start), (second, end)):
        x, y = np.moveaxis(centres[:, None] + offsets, 2, 0).copy()
        values = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        patches.append(values - values.mean(axis=1, keepdims=True))
    one, other = patches
    return (one * other).sum(axis=1) / np.sqrt((one**2).sum(axis=1) * (other**2).sum(axis=1) + 1)
