"""Augmentation: a photo rotated, warped, relit and pasted on clutter, with a known homography."""

from __future__ import annotations

import cv2
import numpy as np

from sdk.matching.alignment import Picture
from sdk.preprocess.images import load_photo

WORKING_SIDE = 640  # photos are downscaled to this longest side as they are loaded
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)


def load_square(path: str, side: int) -> np.ndarray:
    """As a search gives it to the network."""
    return load_photo(path, max_side=WORKING_SIDE).resize_square(side)


def view_pair(
    photo: np.ndarray, clutter: np.ndarray, side: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A catalogue-like and a snapshot-like view, (2, side, side, 3), and their homographies.

    A homography maps the photo's unit square into the view's. The two views differ by at most
    45 degrees, since a search with these features tries all four 90-degree rotations.
    """
    rotation = 90.0 * rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])
    catalogue = _homography(rng, rotation, scale=rng.uniform(0.9, 1.2), distortion=0.3)
    angle = rotation + rng.triangular(-45, 0, 45)
    snapshot = _homography(rng, angle, scale=rng.uniform(0.5, 1.2), distortion=1.0)
    white = np.full_like(clutter, 255)
    views = [
        _relight(_paste(photo, catalogue, white, side), rng, strength=0.3),
        _relight(_paste(photo, snapshot, clutter, side), rng, strength=1.0),
    ]
    return np.stack(views), np.stack([catalogue, snapshot]).astype(np.float32)


def random_crop(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Of a square `photo`, at its size."""
    side = len(photo)
    part = round(side * rng.uniform(0.45, 0.9))
    top, left = rng.integers(side - part, size=2)
    crop = photo[top : top + part, left : left + part]
    return cv2.resize(crop, (side, side), interpolation=cv2.INTER_CUBIC)


def transplanted(photo: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A square `photo`'s object, or else its middle, turned and relit over the middle of `other`.

    An object is often photographed in one place only, which must not come to stand for it.
    """
    side = len(photo)
    mask: np.ndarray = np.zeros((side, side), np.float32)
    if (hull := Picture(photo, (side, side), np.zeros((0, 2))).object_hull) is not None:
        cv2.fillConvexPoly(mask, hull.astype(np.int32), 1)
        scale = rng.uniform(0.45, 1.0)
    else:
        axes = np.rint(side * rng.uniform((0.17, 0.28), (0.3, 0.45))).astype(int).tolist()
        cv2.ellipse(mask, (side // 2, side // 2), axes, 0, 0, 360, 1, -1)
        mask, scale = cv2.GaussianBlur(mask, (0, 0), side / 60), rng.uniform(0.7, 1.3)
    angle = rng.uniform(-180, 180) if rng.random() < 0.3 else rng.triangular(-45, 0, 45)
    move = _homography(rng, angle, scale, distortion=1.0)
    moved = _paste(photo, move, other, side)
    share = _paste(mask, move, np.zeros_like(mask), side)[..., None]
    return _relight(share * moved + (1 - share) * other, rng, strength=0.7)


def _homography(
    rng: np.random.Generator, degrees: float, scale: float, distortion: float
) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    stretch = np.exp(rng.uniform(-0.3, 0.3) * distortion)  # photos are resized to a square
    corners = (_CORNERS - 0.5 + rng.uniform(-0.1, 0.1, (4, 2)) * distortion) * scale
    corners = corners @ np.array([[cos, sin], [-sin, cos]]) * (stretch, 1 / stretch)
    corners += 0.5 + rng.uniform(-0.15, 0.15, 2) * distortion
    return cv2.getPerspectiveTransform(_CORNERS, corners.astype(np.float32))


def _paste(
    photo: np.ndarray, homography: np.ndarray, background: np.ndarray, side: int
) -> np.ndarray:
    to_pixels = np.array([[side, 0, -0.5], [0, side, -0.5], [0, 0, 1]])
    source, view = (
        cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
        for image in (photo, background)
    )
    warp = to_pixels @ homography @ np.linalg.inv(to_pixels)
    cv2.warpPerspective(source, warp, (side, side), view, borderMode=cv2.BORDER_TRANSPARENT)
    return view


def _relight(view: np.ndarray, rng: np.random.Generator, strength: float) -> np.ndarray:
    def around_one(spread: float, shape: tuple[int, ...] = ()) -> np.ndarray:
        return np.exp(rng.uniform(-spread, spread, shape) * strength).astype(np.float32)

    size = view.shape[1], view.shape[0]
    x = (view.astype(np.float32) / 255) ** around_one(0.5)
    grey = x.mean(axis=2, keepdims=True)
    x = grey + (x - grey) * around_one(0.6)
    x = (x - x.mean()) * around_one(0.4) + x.mean()
    shade = cv2.resize(around_one(0.35, (3, 3)), size, interpolation=cv2.INTER_CUBIC)
    glare = cv2.resize(rng.random((6, 6), np.float32) ** 12, size, interpolation=cv2.INTER_CUBIC)
    x = x * shade[..., None] * around_one(0.15, (3,)) + glare[..., None] * strength * rng.random()
    x = cv2.GaussianBlur(x, (0, 0), 0.1 + rng.random() * strength)
    x = x + rng.standard_normal(x.shape, np.float32) * (0.02 * strength * rng.random())
    return (x.clip(0, 1) * 255).astype(np.uint8)
