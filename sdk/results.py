"""What the three classes return. Coordinates are pixels of the upright original image."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from sdk._util.forks import cached_property

Point = tuple[float, float]


@dataclass(frozen=True)
class Hit:
    """A stored image that a search found.

    Attributes:
        id: The image's id in the store.
        score: What hits are ordered by: `similarity`, plus the evidence of local features.
        similarity: The cosine between the global vectors of the query and this image. It is 0
            from `find_all` and trackers, which compute no vector.
        verified: Whether geometry and appearance both show this image's object in the query.
        inliers: The number of keypoint matches that agree with the fitted transform.
        outline: If verified, this image's corners in the query, clockwise from its top left.
        metadata: What was stored with the image.
        path: The image's file, or None if it came from no file.
        size: The image's width and height.
        matches: The inliers, each as a point in the query and a point in this image.
        probability: That this image shows the query's object. None for a search by text.
        track: From a tracker: a number that stays with the object.
    """

    id: str
    score: float
    similarity: float
    verified: bool
    inliers: int
    outline: tuple[Point, ...] | None
    metadata: dict[str, Any]
    path: str | None
    size: tuple[int, int]
    matches: tuple[tuple[Point, Point], ...] = field(repr=False, default=())
    probability: float | None = None
    track: int | None = None

    @property
    def box(self) -> tuple[float, float, float, float] | None:
        """If verified, the (x0, y0, x1, y1) around `outline`, which may leave the query."""
        if self.outline is None:
            return None
        xs, ys = zip(*self.outline, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def homography(self) -> np.ndarray | None:
        """If verified, the (3, 3) transform from this image's pixels to the query's."""
        if self.outline is None:
            return None
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * self.size
        return cv2.getPerspectiveTransform(corners.astype("f"), np.array(self.outline, "f"))


@dataclass(frozen=True)
class Failure:
    """An image that could not be added.

    Attributes:
        id: The id that the image would have had.
        cause: Why it failed, with the remedy if there is one.
    """

    id: str
    cause: str

    def __str__(self) -> str:
        return f"{self.id}: {self.cause}"


@dataclass
class AddReport:
    """What `Retriever.add` did.

    Attributes:
        added: The number of images that were new or had changed. An id counts once.
        skipped: The number already stored with these pixels. Their metadata was still applied.
        failed: The images that could not be read.
        updated: Of those skipped, the number whose metadata changed.
        moved: Of those skipped, the number of renamed files whose records followed them.
    """

    added: int = 0
    skipped: int = 0
    failed: list[Failure] = field(default_factory=list)
    updated: int = 0
    moved: int = 0


@dataclass(frozen=True)
class Item:
    """A stored image.

    Attributes:
        id: The image's id in the store.
        metadata: What was stored with the image.
        path: The image's file, or None if it came from no file.
        size: The image's width and height.
        vector: Its global vector: float32, of unit length.
    """

    id: str
    metadata: dict[str, Any]
    path: str | None
    size: tuple[int, int]
    vector: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True)
class PruneReport:
    """What `Retriever.prune` did.

    Attributes:
        dropped: The ids whose files had vanished.
        kept: The ids whose files are missing, but may be on a drive that is not mounted.
    """

    dropped: list[str]
    kept: list[str]


@dataclass(frozen=True)
class Verdict:
    """Whether two images show the same object. It is true in an `if` when they do.

    Attributes:
        same: Whether `probability` reaches `threshold`.
        probability: That they show the same object, calibrated for equal priors.
        threshold: The threshold that was applied.
        inliers: The number of keypoint matches that agree; 0 if the model checks no geometry.
    """

    same: bool
    probability: float
    threshold: float
    inliers: int

    def __bool__(self) -> bool:
        return self.same  # or `if verifier.verify(a, b):` would accept every pair


@dataclass(frozen=True)
class Classification:
    """Which of a gallery's labels an image shows.

    Attributes:
        label: The best label, or None if its probability is below the threshold.
        probability: That the image and the best label's closest example show the same object.
        ranking: Every label with its probability, best first.
    """

    label: str | None
    probability: float
    ranking: list[tuple[str, float]]


@dataclass(frozen=True)
class Spot:
    """Where a phrase is in an image. A phrase that is absent has a spot too.

    Attributes:
        phrase: The phrase that was located.
        point: The (x, y) of the heatmap's peak.
        box: The (x0, y0, x1, y1) of the region around the peak.
        similarity: The cosine between the phrase and the whole image.
        size: The image's width and height.
        grid: The heatmap, before it is enlarged to `size`.
    """

    phrase: str
    point: Point
    box: tuple[float, float, float, float]
    similarity: float
    size: tuple[int, int]
    grid: np.ndarray = field(repr=False, compare=False)

    @cached_property
    def heatmap(self) -> np.ndarray:
        """(height, width) float32, from 0 to 1. Made on first use, since it can be large."""
        return cv2.resize(self.grid, self.size, interpolation=cv2.INTER_LINEAR)
