"""Finding every stored object in a frame, from coarse scales to fine.

At each scale, word matches in each tile propose places. A place is then rectified from the frame's
real pixels, and searched like a close-up. What is found is left out of the finer scales.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from more_itertools import chunked, flatten

from sdk._util.forks import cached_property
from sdk._util.timing import stage
from sdk.features.extractors import SiftExtractor
from sdk.features.local import QuantisedFeatures
from sdk.matching import verdict
from sdk.matching.alignment import Picture, from_square, visible_part
from sdk.matching.geometry import GeometricMatch, plausible, project
from sdk.matching.matchers import Map
from sdk.matching.places import Mask, colour_correlation, fit, mask_of, overlap
from sdk.matching.scene import DETAIL, Level, Scene, View, detail_of
from sdk.matching.word_matches import Candidate, propose
from sdk.preprocess.images import Photo
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.ranking import score_words
from sdk.retrieval.verification import Checked, check_appearance, stored_picture
from sdk.store.filters import Filter
from sdk.store.store import Store

TILE_CANDIDATES, VIEW_CANDIDATES = 40, 8  # by visual words
MIN_PROPOSAL_INLIERS = 5
# A place is inspected if its colours' correlation, plus this much for each inlier, reaches that.
INLIER_WEIGHT, MIN_PROPOSAL_SCORE = 0.05, 0.7
SAME_PLACE, SAME_ATTEMPT, WELL_PLACED = 0.4, 0.6, 0.7  # overlaps
VIEW_MARGIN = 0.2
# In a small object the appearance check sees no print, so its colours must agree well too.
SMALL_SIDE, LARGE_SIDE = 128, 256
GOOD_CORRELATION, CORRELATION_WEIGHT = 0.82, 12.0
REFUTING_LOG_ODDS = -2.0


@dataclass(frozen=True)
class Sighting:
    """A stored image at one place in a frame: proposed, or verified."""

    row: int
    match: GeometricMatch  # to the frame
    stored: Picture
    score: float  # a proposal's rank, or the log odds once it is inspected
    verified: bool = False
    also: tuple[int, ...] = ()  # the other rows that are verified there

    @property
    def refuted(self) -> bool:
        """Whether it fits well and looks wrong, as a look-alike does."""
        return self.match.verified and self.score < REFUTING_LOG_ODDS

    @cached_property
    def region(self) -> np.ndarray:
        """The object's outline in the frame, without the stored image's background."""
        return project(self.match.transform, self.stored.object_region(self.match.stored))


class Finder:
    """Finds objects in one frame."""

    def __init__(
        self, store: Store, model: RetrievalModel, where: Filter, scene: Scene, map_: Map
    ) -> None:
        self._store, self._model, self._where = store, model, where
        assert isinstance(model.extractor, SiftExtractor)
        self._scene, self._map, self._extractor = scene, map_, model.extractor
        self._stored: dict[int, Candidate] = {}
        self._pictures: dict[int, Picture] = {}
        self._tried: list[Sighting] = []

    def find(self, known: Sequence[Sighting] = (), changed: Mask | None = None) -> list[Sighting]:
        """The objects at places other than those of `known`.

        With `changed`, finer scales are searched only where the frame has changed.
        """
        found, detail, coarsest = list(known), None, None
        for level in self._scene.levels():
            detail, new = self._search_level(level, detail, found)
            detail = detail[changed(detail["point"])] if changed else detail
            found += new
            coarsest = detail if coarsest is None else coarsest
        for level in self._scene.tilted_levels():
            if not found:  # a last resort, since it costs half as much again
                found += self._search_level(level, coarsest, found)[1]
        return found[len(known) :]

    def inspect(self, proposal: Sighting, rivals: Iterable[int] = ()) -> Sighting | None:
        """The stored image that best explains a place, verified or not. None if none fits."""
        rows = list(dict.fromkeys([proposal.row, *rivals]))
        best = self._search_view(proposal, rows)
        if best and overlap(best.region, proposal.region, of="union") < WELL_PLACED:
            # The view was badly placed, and the match now tells better.
            again = self._search_view(best, [best.row, *rows])
            best = again if again and again.verified >= best.verified else best
        return best

    def _search_level(
        self, level: Level, coarser: np.ndarray | None, known: list[Sighting]
    ) -> tuple[np.ndarray, list[Sighting]]:
        """Its detail and its new objects. The `coarser` level's detail shows where to look."""
        mask = mask_of([each.region for each in known], self._scene.size)
        if coarser is not None:
            level = level.with_detail(coarser, mask(coarser["point"]))
        batches = chunked(self._scene.cut(level), self._model.batch_size)
        results = list(flatten(self._map(functools.partial(self._scan, mask), batches)))
        detail = np.concatenate([np.zeros(0, DETAIL), *(each for each, _ in results)])
        return detail, self._settle(flatten(proposals for _, proposals in results), known)

    def _scan(self, mask: Mask, tiles: list[Photo]) -> list[tuple[np.ndarray, list[Sighting]]]:
        """For each tile, its detail, and the places that they propose."""
        results = []
        for tile, features in zip(tiles, self._extractor.sift(tiles), strict=True):
            detail, proposals = detail_of(tile, features), []
            if len(free := features.subset(~mask(detail["point"]))) >= MIN_PROPOSAL_INLIERS:
                proposals = self._propose(tile, self._extractor.quantise([free])[0])
            results.append((detail, proposals))
        return results

    @stage("geometry")
    def _propose(self, tile: Photo, features: QuantisedFeatures) -> list[Sighting]:
        candidates = self._candidates(features, TILE_CANDIDATES)
        rows, proposals = list(candidates), []
        found = propose(features, list(candidates.values()), MIN_PROPOSAL_INLIERS)
        pictures = self._load_pictures(rows[each.candidate] for each in found)
        low, high = np.reshape(tile.box, (2, 2))
        to_frame = from_square(low, (high - low) / tile.pixels.size)
        for number, in_stored, in_tile in found:
            stored, in_frame = pictures[rows[number]], tile.to_original(in_tile)
            transform = to_frame @ fit(in_stored, in_tile)
            if not plausible(transform, stored.size):
                continue
            match = GeometricMatch(transform, in_stored, in_frame, stored.size, False, 0)
            correlation = colour_correlation(stored, self._scene.picture, match, detail=True)
            if correlation + INLIER_WEIGHT * match.inliers >= MIN_PROPOSAL_SCORE:
                score = correlation + 0.1 * np.log(match.inliers)
                proposals.append(Sighting(rows[number], match, stored, score))
        return proposals

    def _settle(self, proposals: Iterable[Sighting], known: list[Sighting]) -> list[Sighting]:
        """Inspect the best proposal for each place, then the next wherever that failed."""
        waiting, found = sorted(proposals, key=lambda each: -each.score), list[Sighting]()
        while waiting := [each for each in waiting if self._is_open(each, known + found)]:
            places: list[list[Sighting]] = []
            for each in waiting:
                place = next((p for p in places if same_place(each, p[0])), None)
                place.append(each) if place else places.append([each])
            self._tried += [place[0] for place in places]
            results = self._map(lambda p: self.inspect(p[0], [x.row for x in p[1:4]]), places)
            for each in sorted((x for x in results if x and x.verified), key=lambda x: -x.score):
                if not any(same_place(each, other) for other in known + found):
                    found.append(each)
        return found

    def _is_open(self, proposal: Sighting, found: list[Sighting]) -> bool:
        return not any(same_place(proposal, each) for each in found) and not any(
            each is proposal or overlap(proposal.region, each.region, of="union") > SAME_ATTEMPT
            for each in self._tried
        )

    def _search_view(self, proposal: Sighting, rows: list[int]) -> Sighting | None:
        view, model = self._view_of(proposal), self._model
        (features,) = self._extractor.quantise(self._extractor.sift([view.photo]))
        candidates = self._candidates(features, VIEW_CANDIDATES, rows)
        rows = list(candidates)
        found = model.matcher.match([features], list(candidates.values()), map)
        matches = {rows[number]: match for number, match in found.items()}
        pictures = self._load_pictures(matches)
        query = Picture(view.pixels, view.photo.pixels.size, features.features.positions)
        checked = check_appearance(model, query, matches, pictures, map)
        judged = [self._judge(row, each, view) for row, each in checked.items()]
        ranked = sorted(filter(None, judged), key=lambda each: (-each.verified, -each.score))
        also = tuple(each.row for each in ranked[1:] if each.verified)
        return replace(ranked[0], also=also) if ranked else None

    def _judge(self, row: int, checked: Checked, view: View) -> Sighting | None:
        """A match in a view, as a sighting in the frame."""
        transform, stored = view.to_frame @ checked.match.transform, self._pictures[row]
        transform /= transform[2, 2]
        if checked.appearance is None or not plausible(transform, stored.size):
            return None
        in_frame = project(view.to_frame, checked.match.query)
        match = replace(checked.match, transform=transform, query=in_frame)
        log_odds = verdict.match_log_odds(match, checked.appearance)
        side = math.sqrt(cv2.contourArea(match.outline.astype(np.float32)))
        if stored.has_pixels and side < LARGE_SIDE:
            shortfall = GOOD_CORRELATION - colour_correlation(stored, self._scene.picture, match)
            smallness = np.interp(side, (SMALL_SIDE, LARGE_SIDE), (1, 0))
            log_odds -= float(CORRELATION_WEIGHT * smallness * max(shortfall, 0))
        return Sighting(row, match, stored, log_odds, checked.verified and log_odds >= 0)

    def _view_of(self, sighting: Sighting) -> View:
        match, size = sighting.match, np.array(sighting.stored.size)
        region = sighting.stored.object_region(match.stored)
        region = visible_part(region, match.transform, self._scene.size)
        margin = VIEW_MARGIN * np.ptp(region, axis=0) + 1
        low = np.maximum(region.min(axis=0) - margin, -size * VIEW_MARGIN / 2)
        extent = np.minimum(region.max(axis=0) + margin, size * (1 + VIEW_MARGIN / 2)) - low
        return self._scene.rectify(
            match.transform @ from_square(low, extent), extent[0] / extent[1]
        )

    @stage("shortlist")
    def _candidates(
        self, features: QuantisedFeatures, count: int, first: Sequence[int] = ()
    ) -> dict[int, Candidate]:
        rows = [*first, *score_words(self._store, self._where, [features], count)]
        with self._store.reading([], vectors=None) as reader:
            new = reader.locals(set(rows) - set(self._stored), self._model.codec.record)
        self._stored |= {row: Candidate(*stored) for row, stored in new.items()}
        return {row: self._stored[row] for row in rows if row in self._stored}

    def _load_pictures(self, rows: Iterable[int]) -> dict[int, Picture]:
        if new := set(rows) - set(self._pictures):
            with self._store.reading([], vectors=None) as reader:
                thumbnails = reader.thumbnails(new)
            for row in new:
                self._pictures[row] = stored_picture(
                    self._model, self._stored[row], thumbnails.get(row)
                )
        return self._pictures


def same_place(first: Sighting, second: Sighting) -> bool:
    return overlap(first.region, second.region, of="smaller") > SAME_PLACE
