"""A search: shortlist by vector and by words, check geometry, expand the query, fuse the scores."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sdk import geometry
from sdk.extractor import QueryFeatures
from sdk.geometry import Fit
from sdk.local import LocalCoder, unit_rows
from sdk.metadata import Filter
from sdk.store.base import Record
from sdk.store.store import Store
from sdk.timing import stage

CHECKED = 100  # by vector and words together
CHECKED_BY_WORDS = 20  # by words alone, for an object that the vector misses in clutter
_HEAD = 200

# Evidence from words and from geometry is added to the cosine.
_WORD_WEIGHT = 20.0
_MOST_FROM_WORDS = 0.5

_EXPANSION = 5  # best hits that join the query
_NEIGHBOURS = 3  # that smooth each vector of the head
_SHARPNESS = 3  # a weight is a similarity to this power


@dataclass(frozen=True)
class Ranked:
    record: Record
    score: float
    similarity: float
    fit: Fit | None


@stage("shortlist")
def rank(
    store: Store,
    query: QueryFeatures,
    coder: LocalCoder,
    k: int,
    where: Filter,
    *,
    verify: bool,
    map_: Callable[..., Iterable[Fit | None]] = map,
) -> list[Ranked]:
    """The `k` best, in an order that does not depend on `k`."""
    with store.reading(where) as reader:
        nearest = reader.shortlist(query.vector, _HEAD)
        if not len(nearest):
            return []
        words = reader.by_words(query.bag, _HEAD)
        head = np.union1d(nearest, np.fromiter(words, np.int64))
        vectors = reader.vectors(head)
        evidence = np.array([words.get(row, 0.0) for row in head.tolist()])
        evidence = np.minimum(_WORD_WEIGHT * evidence, _MOST_FROM_WORDS)
        best = head[np.argsort(-(vectors @ query.vector + evidence), kind="stable")[:CHECKED]]
        checked = dict.fromkeys([*best.tolist(), *list(words)[:CHECKED_BY_WORDS]] if verify else [])
        stored = reader.locals(checked)

    # The slow part runs with the store released, so that other threads can use it.
    fits = _fits(query, coder, {row: stored[row] for row in checked}, map_)
    evidence += [geometry.evidence(fits.get(row)) for row in head.tolist()]
    expanded, smoothed = _expand(query.vector, vectors, evidence)

    with store.reading(where) as reader:
        gained = reader.shortlist(expanded, k + len(head))
        if k > _HEAD:
            nearest = reader.shortlist(query.vector, k)
        rows = reader.present(np.concatenate([head, nearest, gained]))
        if not len(rows):
            return []
        vectors = reader.vectors(rows)
        similarity, widened = vectors @ query.vector, vectors @ expanded
        bonus = np.zeros(len(rows))
        _, here, in_head = np.intersect1d(rows, head, return_indices=True)
        widened[here], bonus[here] = smoothed[in_head] @ expanded, evidence[in_head]
        # Expansion only ever raises a score, so an image's own copy stays first.
        scores = np.maximum(similarity, widened) + bonus
        best = np.argsort(-scores, kind="stable")[:k]
        records = reader.records(rows[best].tolist())
    found = zip(rows[best].tolist(), scores[best].tolist(), similarity[best].tolist(), strict=True)
    return [Ranked(records[row], score, cosine, fits.get(row)) for row, score, cosine in found]


@stage("geometry")
def _fits(
    query: QueryFeatures,
    coder: LocalCoder,
    packed: dict[int, tuple[bytes, tuple[int, int]]],
    map_: Callable[..., Iterable[Fit | None]],
) -> dict[int, Fit]:
    def check(row: int) -> Fit | None:
        stored = coder.unpack(*packed[row])
        fits = [geometry.check(stored, view, coder.kind.rules) for view in query.views]
        return max(filter(None, fits), key=lambda fit: (fit.verified, fit.inliers), default=None)

    rows = list(packed)
    rows = [rows[i] for i in coder.promising(query.words, [packed[row][0] for row in rows])]
    return {row: fit for row, fit in zip(rows, map_(check, rows), strict=True) if fit}


def _expand(
    query: np.ndarray, vectors: np.ndarray, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The query joined by its best hits, and each vector joined by its nearest in the head."""
    among = vectors @ vectors.T
    np.fill_diagonal(among, -1)
    nearest = np.argsort(-among, axis=1, kind="stable")[:, :_NEIGHBOURS]
    weights = np.take_along_axis(among, nearest, axis=1).clip(0) ** _SHARPNESS
    smoothed = unit_rows(vectors + np.einsum("nk,nkd->nd", weights, vectors[nearest]))
    scores = vectors @ query + evidence
    best = np.argsort(-scores, kind="stable")[:_EXPANSION]
    return unit_rows(query + scores[best].clip(0, 1) ** _SHARPNESS @ smoothed[best]), smoothed
