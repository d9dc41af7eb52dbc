"""Matching by the network's own local features, whose keypoints have no orientation or scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdk._util.timing import stage
from sdk.features.local import LocalFeatures, QuantisedFeatures
from sdk.matching.correspondences import neighbours_on_host
from sdk.matching.geometry import GeometricMatch, MatchConfig, project, verify_geometry
from sdk.matching.matchers import Map, MatcherParts
from sdk.matching.word_matches import Candidate

COARSE = MatchConfig(
    ratio=0.95, tolerance=0.05, chance_inliers=16, min_inliers=30, min_coverage=0.1, precise=False
)
# On a fine grid, a true match's neighbours are as close as it is, so no ratio test helps.
FINE_SIDE = 448
FINE = replace(
    COARSE, ratio=1.0, tolerance=0.03, chance_inliers=14, min_inliers=40, typical_cosine=0.65
)
RELAYS, RELAYED_WEIGHT = 3, 0.7


class DelgMatcher:
    """Matches every candidate to every view."""

    def __init__(self, parts: MatcherParts) -> None:
        self._parts = parts
        self._config = FINE if parts.image_side >= FINE_SIDE else COARSE

    @stage("geometry")
    def match(
        self, views: Sequence[QuantisedFeatures], candidates: Sequence[Candidate], map_: Map
    ) -> dict[int, GeometricMatch]:
        codec, is_fine = self._parts.codec, self._config is FINE
        queries = [codec.comparable(view) for view in views]

        @stage("geometry")
        def directly(candidate: Candidate) -> GeometricMatch | None:
            stored = self._decoded(candidate)
            upright, *turned = (self._fit(stored, query) for query in queries)
            if is_fine:  # among so many keypoints, a weak turned fit is nearly always chance
                turned = [each for each in turned if each and each.verified]
            return _best([upright, *turned])

        found = {n: match for n, match in enumerate(map_(directly, candidates)) if match}
        return self._with_relayed(found, candidates, queries[0].size, map_) if is_fine else found

    def _with_relayed(
        self,
        found: dict[int, GeometricMatch],
        candidates: Sequence[Candidate],
        size: tuple[int, int],
        map_: Map,
    ) -> dict[int, GeometricMatch]:
        """Query expansion by geometry (Chum et al., 2007): a hit's view may match what the query's
        cannot. Such a match orders the hits, and is never verified."""
        verified = [n for n, match in found.items() if match.verified]
        relays = []
        for number in sorted(verified, key=lambda n: -found[n].beyond_chance)[:RELAYS]:
            features = self._decoded(candidates[number])
            in_query = project(found[number].transform, features.positions)
            inside = np.flatnonzero(((in_query >= 0) & (in_query <= size)).all(axis=1))
            relays.append((found[number], features.subset(inside)))

        @stage("geometry")
        def best_way(number: int) -> GeometricMatch | None:
            if number in verified or not relays:
                return found.get(number)
            stored = self._decoded(candidates[number])
            ways = [_through(hit, self._fit(stored, features)) for hit, features in relays]
            return _best([found.get(number), *ways])

        return {n: m for n, m in enumerate(map_(best_way, range(len(candidates)))) if m}

    def _decoded(self, candidate: Candidate) -> LocalFeatures:
        return self._parts.codec.decode(*candidate, self._parts.codebook)

    def _fit(self, stored: LocalFeatures, query: LocalFeatures) -> GeometricMatch | None:
        neighbours = neighbours_on_host(stored.descriptors, query.descriptors)
        return verify_geometry(stored, query, neighbours, self._config)


def _through(hit: GeometricMatch, to_hit: GeometricMatch | None) -> GeometricMatch | None:
    return to_hit and replace(
        to_hit,
        transform=np.matmul(hit.transform, to_hit.transform),
        query=project(hit.transform, to_hit.query),
        verified=False,
        beyond_chance=round(RELAYED_WEIGHT * min(hit.beyond_chance, to_hit.beyond_chance)),
    )


def _best(matches: Sequence[GeometricMatch | None]) -> GeometricMatch | None:
    return max(
        filter(None, matches), key=lambda m: (m.verified, m.beyond_chance, m.inliers), default=None
    )
