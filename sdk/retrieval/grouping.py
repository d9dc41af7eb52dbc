"""The best hits of a search, or the best of each of several groups."""

from __future__ import annotations

import itertools
import json

from sdk.retrieval.ranking import Ranked, Search
from sdk.store.filters import Condition
from sdk.store.metadata import members, normalise, token

_HITS_PER_GROUP = 5  # that are fetched at first


def best_hits(search: Search, k: int, group_by: str | None) -> list[Ranked]:
    """An image with no value for the key is its own group. One with a list is in each member's."""
    if group_by is None:
        return list(itertools.islice(search([], k), k))
    best: dict[str, Ranked] = {}
    seen: set[str] = set()
    while True:
        # Each round leaves out the groups so far, so that a large one cannot hide the rest.
        others = [Condition(group_by, tuple(sorted(seen)), negated=True)] if seen else []
        before = len(best)
        for ranked in search(others, _HITS_PER_GROUP * k):
            groups = _groups(ranked, group_by)
            if ranked.record.id not in best and not groups & seen:
                best[ranked.record.id], seen = ranked, seen | groups
                if len(best) == k:
                    return list(best.values())
        if len(best) == before:
            return list(best.values())


def _groups(ranked: Ranked, key: str) -> set[str]:
    values = members(json.loads(ranked.record.metadata))
    return {token(*pair) for pair in values if normalise(pair[0]) == normalise(key)}
