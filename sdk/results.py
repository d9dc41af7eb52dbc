"""What `Retriever` and `Verifier` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Point = tuple[float, float]


@dataclass(frozen=True)
class Hit:
    """Coordinates are pixels of the upright originals."""

    id: str
    score: float  # orders the hits: `similarity`, raised by the evidence of local features
    similarity: float  # the cosine of the global vectors
    verified: bool  # geometry shows that this is the same object
    inliers: int
    outline: tuple[Point, ...] | None  # if verified: its corners in the query, top left, clockwise
    metadata: dict[str, Any]
    path: str | None  # None for an image that came from no file
    size: tuple[int, int]  # width and height
    # The inliers, each as its place in the query and its place in this image.
    matches: tuple[tuple[Point, Point], ...] = field(repr=False, default=())


@dataclass(frozen=True)
class Failure:
    id: str
    cause: str

    def __str__(self) -> str:
        return f"{self.id}: {self.cause}"


@dataclass
class AddReport:
    added: int = 0  # new or changed
    skipped: int = 0  # already stored with these pixels; any metadata given was still applied
    failed: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class Verdict:
    same: bool  # `probability` reaches `threshold`
    probability: float
    threshold: float
    inliers: int  # of the geometric check, if the model has one

    def __bool__(self) -> bool:
        return self.same  # or `if verifier.verify(a, b):` would accept every pair


@dataclass(frozen=True)
class Classification:
    label: str | None  # None: "none of these", which takes a threshold
    probability: float  # that the query and the best label's closest example are the same thing
    ranking: list[tuple[str, float]]  # every label with its probability, best first
