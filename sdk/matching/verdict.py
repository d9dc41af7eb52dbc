"""The log odds that two images show one object, from their embeddings, geometry and appearance.

The Retriever and the Verifier both decide here. Each brings a prior from its own embeddings.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from sdk._util.timing import stage
from sdk.features.extractors import STORED_KEYPOINTS
from sdk.features.graphs import APPEARANCE_GRAPH, FeatureGraphs
from sdk.matching.alignment import MIN_INLIERS, Picture, align
from sdk.matching.geometry import GeometricMatch, coverage

# The appearance graph is trained against close look-alikes, which share as many keypoints as one
# object does. Real ones are rarer and differ more, so inliers count for something too.
EVEN_INLIERS, INLIER_LOG_ODDS = 28, 2.0  # for each factor of e
ENOUGH_INLIERS = 80  # more say nothing more: a reworded pack has hundreds
MAX_CROWDING = 4
SURE_INLIERS = 12  # from which a fit is no accident, and appearance decides
# A fit that spans too little to verify by geometry may be a shared logo. It may also be a plain
# pack with one label, so it counts if it is firm and the whole object looks right by a margin.
NARROW_INLIERS, NARROW_COVERAGE, NARROW_LOG_ODDS = 20, 0.025, 1.0

# The more alike two views are, the surer it is that one textured object's keypoints would match.
ALIKE_LOG_ODDS = 4.0
KEYPOINTS_PER_LOG_ODD = 100


class AppearanceCheck:
    """Compares aligned images in the built-in graph, by colour, print and unmatched keypoints."""

    def __init__(self, graphs: FeatureGraphs) -> None:
        self._graphs = graphs
        graphs.prepare(APPEARANCE_GRAPH)

    @property
    def batch_size(self) -> int:
        return self._graphs[APPEARANCE_GRAPH].batch_size

    @stage("appearance")
    def __call__(self, pairs: Sequence[tuple[Picture, Picture, GeometricMatch]]) -> list[float]:
        """For each stored image, query and match: the log odds against a look-alike."""
        if not pairs:
            return []
        aligned = [align(*pair) for pair in pairs]
        inputs = {name: np.stack([each[name] for each in aligned]) for name in aligned[0]}
        different, same = self._graphs[APPEARANCE_GRAPH].run(inputs)["probabilities"].T.clip(1e-6)
        return np.log(same / different).tolist()


def can_align(match: GeometricMatch | None) -> TypeGuard[GeometricMatch]:
    return match is not None and match.precise and match.inliers >= MIN_INLIERS


def match_log_odds(match: GeometricMatch, appearance: float) -> float:
    """From the aligned images alone."""
    # Where one patch matches very well, the rest of the same object would have matched too.
    expected = STORED_KEYPOINTS * coverage(match.stored, match.stored_size)
    crowding = min(max(match.inliers / max(expected, 1), 1), MAX_CROWDING)
    inliers = min(max(match.inliers, SURE_INLIERS), ENOUGH_INLIERS)
    return appearance + INLIER_LOG_ODDS * math.log(inliers / EVEN_INLIERS / crowding)


def is_verified(match: GeometricMatch, appearance: float) -> bool:
    if match.verified:
        return match_log_odds(match, appearance) >= 0
    return (
        match.inliers >= NARROW_INLIERS
        and coverage(match.stored, match.stored_size) >= NARROW_COVERAGE
        and match_log_odds(match, appearance) >= NARROW_LOG_ODDS
    )


def log_odds(
    prior: float,
    keypoints: int,
    match: GeometricMatch | None = None,
    appearance: float | None = None,
) -> float:
    """`keypoints` is the count of the image that has fewer. `appearance` needs a match."""
    unmatched = prior - keypoints / KEYPOINTS_PER_LOG_ODD * probability(
        2 * (prior - ALIKE_LOG_ODDS)
    )
    if match is None or appearance is None:
        return unmatched
    # Few inliers often mean an object that is not flat, which aligns badly: the prior then counts.
    prior_weight = min(EVEN_INLIERS / match.inliers, 1)
    aligned = match_log_odds(match, appearance) + prior_weight * max(prior, 0)
    if match.inliers >= SURE_INLIERS and not (match.verified or is_verified(match, appearance)):
        aligned = min(aligned, prior)  # one matching patch, such as a logo, proves nothing
    trust = min(max((match.inliers - MIN_INLIERS + 1) / (SURE_INLIERS - MIN_INLIERS + 1), 0), 1)
    return trust * aligned + (1 - trust) * unmatched


def probability(log_odds: float) -> float:
    # Never quite 1, so that some threshold lies above every probability.
    return 1 / (1 + math.exp(-min(max(log_odds, -700), 36)))
