"""Putative correspondences: mutual nearest neighbours that pass Lowe's ratio test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdk._util.arrays import padded
from sdk.features.graphs import NEIGHBOURS_GRAPH, FeatureGraphs

# The graph's shapes are fixed, so numpy is faster for a pair that would fill less of it than this.
MIN_GRAPH_FILL = 0.3
# So many close matches with a runner-up as close mean that the query has copies of an object.
MIN_TIES, CLOSE_COSINE, TIE_MARGIN = 30, 0.85, 0.02


class Neighbours(NamedTuple):
    """Of stored descriptors among a query's, by cosine."""

    nearest: np.ndarray  # (stored,) a row of the query
    best: np.ndarray  # (stored,)
    second: np.ndarray  # (stored,)
    query_best: np.ndarray  # (query,) each row's highest cosine to a stored one

    def correspondences(self, ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """Stored rows, and the query's rows that they match."""
        # For unit vectors, squared distance is 2 (1 - cosine). The margin rules out exact repeats.
        rows = np.flatnonzero(1 - self.best + 1e-4 < ratio**2 * (1 - self.second))
        rows = rows[self.best[rows] >= self.query_best[self.nearest[rows]]]
        return rows, self.nearest[rows]

    def has_repeats(self) -> bool:
        return int(self._ties().sum()) >= MIN_TIES

    def without_ties(self) -> Neighbours:
        """As if each close match that has a twin had none."""
        return self._replace(second=np.where(self._ties(), 0, self.second))

    def _ties(self) -> np.ndarray:
        return (self.best >= CLOSE_COSINE) & (self.best - self.second < TIE_MARGIN)


def neighbours_on_host(stored: np.ndarray, query: np.ndarray) -> Neighbours:
    if len(stored) < 2 or len(query) < 2:
        return Neighbours(np.zeros(0, int), *np.zeros((3, 0)))
    cosines = stored @ query.T
    rows, nearest, query_best = np.arange(len(stored)), cosines.argmax(axis=1), cosines.max(axis=0)
    best = cosines[rows, nearest]
    cosines[rows, nearest] = -1
    return Neighbours(nearest, best, cosines.max(axis=1), query_best)


class NeighbourSearch:
    """Brute-force search between projected SIFT descriptors, in the built-in graph."""

    def __init__(self, graphs: FeatureGraphs) -> None:
        self._graphs = graphs
        inputs = graphs.specs[NEIGHBOURS_GRAPH].inputs
        self._stored_rows, self._query_rows = inputs["stored"].shape[0], inputs["query"].shape[0]
        graphs.prepare(NEIGHBOURS_GRAPH)

    @property
    def batch_size(self) -> int:
        return self._graphs[NEIGHBOURS_GRAPH].batch_size

    def __call__(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Neighbours]:
        """For each pair of stored and query descriptors."""
        least = MIN_GRAPH_FILL * self._stored_rows * self._query_rows
        large = {n: pair for n, pair in enumerate(pairs) if len(pair[0]) * len(pair[1]) >= least}
        found = dict(zip(large, self._in_graph(list(large.values())), strict=True))
        return [found.get(n) or neighbours_on_host(*pair) for n, pair in enumerate(pairs)]

    def _in_graph(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[Neighbours]:
        if not pairs:
            return []
        inputs = {
            "stored": np.stack([padded(stored, self._stored_rows) for stored, _ in pairs]),
            "query": np.stack([padded(query, self._query_rows) for _, query in pairs]),
        }
        outputs = self._graphs[NEIGHBOURS_GRAPH].run(inputs)
        # Padding has a cosine of 0 to everything, so it is nobody's match.
        return [
            Neighbours(
                outputs["nearest"][n, : len(stored)].clip(max=len(query) - 1),
                outputs["cosines"][n, 0, : len(stored)],
                outputs["cosines"][n, 1, : len(stored)],
                outputs["query_best"][n],
            )
            for n, (stored, query) in enumerate(pairs)
        ]
