"""A verdict on each of a query's candidates: by geometry, then appearance, then among rivals."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from more_itertools import chunked, flatten

from sdk._util.forks import cached_property
from sdk._util.timing import stage
from sdk.matching.alignment import NO_PIXELS, Picture
from sdk.matching.geometry import GeometricMatch, relate
from sdk.matching.matchers import Map
from sdk.matching.verdict import can_align, is_verified
from sdk.matching.word_matches import Candidate
from sdk.preprocess.thumbnails import decode_thumbnail
from sdk.retrieval.model import RetrievalModel

# With no thumbnail, or only a coarse fit, geometry alone stands for the appearance check.
UNSEEN_LOG_ODDS = 2.0
CONVINCING_LOG_ODDS = 3.0  # no rival takes the place of a match that looks this good
RIVAL_MARGIN = 1.0


@dataclass(frozen=True)
class Checked:
    """A candidate that a transform fits."""

    match: GeometricMatch
    appearance: float | None  # log odds; None if the fit is too weak to align by

    @cached_property
    def verified(self) -> bool:
        return self.appearance is not None and is_verified(self.match, self.appearance)


@stage("appearance")
def stored_picture(model: RetrievalModel, candidate: Candidate, thumbnail: bytes | None) -> Picture:
    pixels, (records, size) = decode_thumbnail(thumbnail), candidate
    return Picture(
        NO_PIXELS if pixels is None else pixels, size, model.codec.positions(records, size)
    )


@stage("appearance")
def check_appearance(
    model: RetrievalModel,
    query: Picture,
    matches: Mapping[int, GeometricMatch],
    pictures: Mapping[int, Picture],
    map_: Map,
) -> dict[int, Checked]:
    """By row of the store. `pictures` are needed only for the matches that `can_align`."""
    checked = {
        row: Checked(match, UNSEEN_LOG_ODDS if match.verified else None)
        for row, match in matches.items()
    }
    aligned = {
        row: picture
        for row, match in matches.items()
        if query.has_pixels and can_align(match) and (picture := pictures[row]).has_pixels
    }

    def compare(pairs: dict[int, tuple[Picture, Picture, GeometricMatch]]) -> dict[int, float]:
        batches = chunked(pairs.values(), model.appearance.batch_size)
        return dict(zip(pairs, flatten(map_(model.appearance, batches)), strict=True))

    scores = compare({row: (picture, query, matches[row]) for row, picture in aligned.items()})
    checked |= {row: Checked(matches[row], score) for row, score in scores.items()}

    # Two images that claim one place are photos of one object only if they agree with each other.
    rivals = _rivals(
        {row: score for row, score in scores.items() if checked[row].verified}, matches
    )
    contests = {
        row: (pictures[row], pictures[rival], related)
        for row, rival in rivals.items()
        if (related := relate(matches[row], matches[rival]))
    }
    for row, score in compare(contests).items():
        if not is_verified(matches[row], score):
            checked[row] = replace(checked[row], appearance=score)
    return checked


def _rivals(scores: Mapping[int, float], matches: Mapping[int, GeometricMatch]) -> dict[int, int]:
    """For each row that is not convincing alone, the best one that explains its place better."""
    rivals, best_first = {}, sorted(scores, key=lambda row: -scores[row])
    for row in best_first:
        if scores[row] < CONVINCING_LOG_ODDS:
            place = np.median(matches[row].query, axis=0)
            better = (r for r in best_first if scores[r] >= scores[row] + RIVAL_MARGIN)
            if (rival := next((r for r in better if matches[r].covers(place)), None)) is not None:
                rivals[row] = rival
    return rivals
