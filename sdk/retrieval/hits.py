"""From what a search found to the `Hit` that a caller gets, in pixels of the originals."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np

from sdk.matching.geometry import GeometricMatch
from sdk.results import Hit, Point
from sdk.store.base import Record

ToOriginal = Callable[[np.ndarray], np.ndarray]


def make_hit(
    record: Record,
    score: float,
    similarity: float,
    probability: float | None = None,
    match: GeometricMatch | None = None,
    to_original: ToOriginal = np.asarray,
    *,
    verified: bool = False,
    track: int | None = None,
) -> Hit:
    outline: tuple[Point, ...] | None = None
    matches: tuple[tuple[Point, Point], ...] = ()
    if match is not None:
        in_stored = match.stored / match.stored_size * record.origin.size
        matches = tuple(zip(_points(to_original(match.query)), _points(in_stored), strict=True))
        outline = _points(to_original(match.outline)) if verified else None
    return Hit(
        id=record.id,
        score=score,
        similarity=similarity,
        verified=outline is not None,
        inliers=len(matches),
        outline=outline,
        metadata=json.loads(record.metadata),
        path=record.origin.path,
        size=record.origin.size,
        matches=matches,
        probability=probability,
        track=track,
    )


def _points(array: np.ndarray) -> tuple[Point, ...]:
    return tuple(map(tuple, array.round(2).tolist()))
