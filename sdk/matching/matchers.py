"""Which of a query's candidates show its object, for each kind of local features."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from more_itertools import chunked, flatten

from sdk._util.timing import stage
from sdk.features.codebook import Codebook
from sdk.features.codecs import Codec
from sdk.features.extractors import STORED_KEYPOINTS
from sdk.features.graphs import FeatureGraphs
from sdk.features.local import LocalFeatures, QuantisedFeatures
from sdk.matching.correspondences import NeighbourSearch
from sdk.matching.geometry import GeometricMatch, MatchConfig, verify_geometry
from sdk.matching.word_matches import Candidate, count_inliers

SIFT_CONFIG = MatchConfig(
    ratio=0.95, tolerance=0.0125, chance_inliers=4, min_inliers=12, min_coverage=0.05
)

MIN_WORD_INLIERS = 7  # for a candidate to be matched in full
ALWAYS_MATCHED = 2  # the best by word inliers, however few those are

Map = Callable[..., Iterable[Any]]  # `map`, or a thread pool's


class Matcher(Protocol):
    def match(
        self, views: Sequence[QuantisedFeatures], candidates: Sequence[Candidate], map_: Map
    ) -> dict[int, GeometricMatch]:
        """By index, the candidates that a transform fits. `views` are the query's rotations."""


@dataclass(frozen=True)
class MatcherParts:
    """What a matcher is made from."""

    codec: Codec
    codebook: Codebook
    graphs: FeatureGraphs
    image_side: int = 0  # of the network's input, if the features are its own


MatcherFactory = Callable[[MatcherParts], Matcher]


class SiftMatcher:
    """Verifies all candidates by their word matches, and matches in full the few that pass."""

    def __init__(self, parts: MatcherParts) -> None:
        self._parts, self._neighbours = parts, NeighbourSearch(parts.graphs)

    @property
    def batch_size(self) -> int:
        """How many pairs keep the hardware busy."""
        return self._neighbours.batch_size

    @stage("geometry")
    def match(
        self, views: Sequence[QuantisedFeatures], candidates: Sequence[Candidate], map_: Map
    ) -> dict[int, GeometricMatch]:
        codec, codebook = self._parts.codec, self._parts.codebook
        query, passed = codec.comparable(views[0]), self.screen(views[0], candidates)

        def match_batch(numbers: list[int]) -> list[GeometricMatch | None]:
            return self.match_pairs(
                [(codec.decode(*candidates[n], codebook), query) for n in numbers]
            )

        found = flatten(map_(match_batch, chunked(passed, self.batch_size)))
        return {number: match for number, match in zip(passed, found, strict=True) if match}

    @stage("geometry")
    def screen(self, query: QuantisedFeatures, candidates: Sequence[Candidate]) -> list[int]:
        """The candidates that deserve a full match. Among equals, the earlier is preferred."""
        if len(candidates) <= ALWAYS_MATCHED:
            return list(range(len(candidates)))
        inliers = count_inliers(query, candidates)
        count = max(ALWAYS_MATCHED, np.count_nonzero(inliers >= MIN_WORD_INLIERS))
        return np.argsort(-inliers, kind="stable")[:count].tolist()

    @stage("geometry")
    def match_pairs(
        self, pairs: Sequence[tuple[LocalFeatures, LocalFeatures]]
    ) -> list[GeometricMatch | None]:
        """Full matches of stored features to a query's, both in the codebook's space."""
        pairs = [(stored.strongest(STORED_KEYPOINTS), query) for stored, query in pairs]
        found = self._neighbours(
            [(stored.descriptors, query.descriptors) for stored, query in pairs]
        )
        return [
            verify_geometry(*pair, neighbours, SIFT_CONFIG)
            for pair, neighbours in zip(pairs, found, strict=True)
        ]
