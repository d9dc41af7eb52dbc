"""A search, in four steps: shortlist, verify, expand the query, fuse the scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from more_itertools import chunked

from sdk._util.arrays import unit_rows
from sdk._util.timing import stage
from sdk.bundle.settings import SemanticPart
from sdk.features.extractors import QueryFeatures, Views, WordScores
from sdk.matching import verdict
from sdk.matching.alignment import Picture
from sdk.matching.colours import colour_histogram
from sdk.matching.geometry import inlier_evidence
from sdk.matching.matchers import Map, SiftMatcher
from sdk.matching.word_matches import Candidate
from sdk.preprocess.images import Photo
from sdk.preprocess.thumbnails import decode_thumbnail
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.verification import Checked, check_appearance, stored_picture
from sdk.store.asmk import query_bag
from sdk.store.base import Record
from sdk.store.filters import Filter
from sdk.store.reader import Reader
from sdk.store.store import Store

SHORTLIST_SIZE = 200  # by global vector, and as many by visual words
CANDIDATES = 100  # for spatial verification, by vector and words together
CANDIDATES_BY_WORDS = 20  # by words alone, for an object that the vector misses in clutter
CANDIDATES_BY_COLOUR = 8  # the nearest by vector, when nothing is verified
CANDIDATES_BY_SEMANTIC = 8  # that SigLIP then moves up; past them, query expansion orders better

# Each kind of evidence is added to the cosine.
WORD_WEIGHT, MAX_WORD_EVIDENCE = 20.0, 0.5
CHANCE_WORD_EVIDENCE = 0.2  # that a shared background gives
DOUBTFUL_INLIERS = 4
APPEARANCE_WEIGHT, APPEARANCE_RANGE = 0.04, (-3, 3)
OVERLAP_WEIGHT = 0.3  # of several views of a scene, the nearest comes first
CENTRE_EVIDENCE = 0.2  # of several verified objects, a photo is of the one at its centre
COLOUR_WEIGHT = 0.4
SEMANTIC_WEIGHT = 2.5  # of the centred cosine of SigLIP's part of a vector, for the first hit
SEMANTIC_ORDER_SHARE = 0.4  # of that for the rest: more helps plain objects, and costs buildings
WEAK_FIT_WEIGHT = 0.5  # where colour has a say too: such a fit may be of a shared background
TEXT_WEIGHT, SURPLUS_WEIGHT = 5.0, 0.2  # with words too: of their cosine; of a score past 1

QUERY_EXPANSION_HITS = 5
QUERY_EXPANSION_ALPHA = 3  # a vector's weight is its similarity to this power
AUGMENTATION_NEIGHBOURS = 3


@dataclass(frozen=True)
class Ranked:
    record: Record
    score: float
    similarity: float
    probability: float | None = None
    checked: Checked | None = None


# Given more conditions and a number k: the best hits that also meet those, at least k if there are.
Search = Callable[[Filter, int], Iterator[Ranked]]


class Words(Protocol):
    """A text that hits should fit too."""

    def nearest(self, where: Filter, count: int) -> list[int]: ...

    def cosines(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Shortlist:
    rows: np.ndarray  # of the store, in order
    vectors: np.ndarray
    cosines: np.ndarray
    word_evidence: np.ndarray
    candidates: list[int]  # the rows to verify, best first


class Evidence(NamedTuple):
    """For each shortlisted row."""

    for_order: np.ndarray
    for_first: np.ndarray  # for choosing the first hit


@stage("shortlist")
def score_words(
    store: Store, where: Filter, views: Views, count: int = SHORTLIST_SIZE
) -> WordScores:
    """The best rows by ASMK. It needs no global vector, so it comes first."""
    bag = query_bag([(view.words, view.signatures) for view in views])
    with store.reading(where, vectors=None) as reader:
        return reader.by_words(bag, count)


@dataclass(frozen=True)
class Query:
    features: QueryFeatures
    picture: Picture
    itself: int | None = None  # the row that it was taken from, which is no hit
    words: Words | None = None

    @classmethod
    def of_photo(cls, photo: Photo, features: QueryFeatures, words: Words | None = None) -> Query:
        keypoints = features.views[0].features.positions
        picture = Picture(np.asarray(photo.pixels), photo.pixels.size, keypoints)
        return cls(features, picture, words=words)


@stage("shortlist")
def rank(
    store: Store,
    model: RetrievalModel,
    query: Query,
    where: Filter,
    *,
    verify: bool,
    map_: Map = map,
) -> Search:
    """Does the slow steps once. The order of the hits does not depend on how many are asked for."""
    features, words = query.features, query.words
    by_text = words.nearest(where, SHORTLIST_SIZE) if words else []
    with store.reading(where) as reader:
        if (listed := shortlist(reader, features, query.itself, by_text)) is None:
            return lambda _, __: iter(())
        stored = reader.locals(listed.candidates, model.codec.record) if verify else {}
        candidates = {row: Candidate(*stored[row]) for row in listed.candidates if verify}
    checked, local = dict[int, Checked](), np.zeros(len(listed.rows))
    if verify:
        checked, local = verify_candidates(store, model, query, listed, candidates, map_)
    # SigLIP is good at choosing the first hit, but poor at finding more views of a verified one.
    semantic = _semantic_evidence(model.settings.semantic, features.vector, listed.vectors)
    share = 0 if any(each.verified for each in checked.values()) else SEMANTIC_ORDER_SHARE
    evidence = Evidence(local + share * semantic.clip(0), local + semantic)
    runners_up = np.sort(listed.cosines)[:-3:-1].tolist()

    @stage("shortlist")
    def ordered(more: Filter, k: int) -> Iterator[Ranked]:
        with store.reading([*where, *more]) as reader:
            rows, scores, cosines = fuse(
                reader, features.vector, listed, evidence, k + 1, model.settings.evidence_weight
            )
        if words:
            scores = _with_text(scores, words.cosines(rows))
        order = [n for n in np.lexsort((rows, -scores)).tolist() if rows[n] != query.itself]
        # Past these, a row that was not fetched could come first.
        return ranked(order[: k + len(listed.rows)], rows.tolist(), scores, cosines, k)

    def ranked(
        order: list[int], rows: list[int], scores: np.ndarray, cosines: np.ndarray, k: int
    ) -> Iterator[Ranked]:
        for page in chunked(order, k):
            with store.reading([], vectors=None) as reader:
                records = reader.records(rows[n] for n in page)
            for n in page:
                if record := records.get(rows[n]):
                    cosine, match = float(cosines[n]), checked.get(rows[n])
                    probability = _probability(model, cosine, runners_up, match)
                    yield Ranked(record, float(scores[n]), cosine, probability, match)

    return ordered


def _with_text(scores: np.ndarray, text_cosines: np.ndarray) -> np.ndarray:
    """Every view of the example's object scores about alike, and the words order those."""
    return np.minimum(scores, 1 + SURPLUS_WEIGHT * (scores - 1)) + TEXT_WEIGHT * text_cosines


def shortlist(
    reader: Reader, query: QueryFeatures, without: int | None = None, also: Sequence[int] = ()
) -> Shortlist | None:
    """The nearest by global vector and by ASMK. None if no image passes the reader's filter."""
    nearest = reader.shortlist(query.vector, SHORTLIST_SIZE)
    rows = np.concatenate([nearest, np.array([*query.word_scores, *also], np.int64)])
    rows, vectors = reader.vectors(rows[rows != without])
    if not (still_stored := set(rows.tolist())):
        return None
    by_words = {row: score for row, score in query.word_scores.items() if row in still_stored}
    word_scores = np.array([by_words.get(row, 0.0) for row in rows.tolist()])
    cosines, word_evidence = (
        vectors @ query.vector,
        np.minimum(WORD_WEIGHT * word_scores, MAX_WORD_EVIDENCE),
    )
    best = rows[np.argsort(-(cosines + word_evidence), kind="stable")[:CANDIDATES]]
    candidates = dict.fromkeys([*best.tolist(), *list(by_words)[:CANDIDATES_BY_WORDS]])
    return Shortlist(rows, vectors, cosines, word_evidence, list(candidates))


def verify_candidates(
    store: Store,
    model: RetrievalModel,
    query: Query,
    listed: Shortlist,
    candidates: dict[int, Candidate],
    map_: Map,
) -> tuple[dict[int, Checked], np.ndarray]:
    """The candidates that a transform fits, by row, and the evidence that they give.

    This is the slow step, so it holds the store only to read thumbnails.
    """
    rows = list(candidates)
    found = model.matcher.match(query.features.views, list(candidates.values()), map_)
    matches = {rows[number]: match for number, match in found.items()}
    nearest = np.argsort(-listed.cosines, kind="stable")[:CANDIDATES_BY_COLOUR]
    with store.reading([], vectors=None) as reader:
        thumbnails = reader.thumbnails({*matches, *listed.rows[nearest].tolist()})
    picture = query.picture
    pictures = {
        row: stored_picture(model, candidates[row], thumbnails.get(row))
        for row, match in matches.items()
        if verdict.can_align(match)
    }
    checked = check_appearance(model, picture, matches, pictures, map_)

    evidence = np.zeros(len(listed.rows))
    evidence[np.searchsorted(listed.rows, list(checked))] = [
        _match_evidence(each, picture.size) for each in checked.values()
    ]
    # Where RootSIFT verifies nothing, the object may be plain, and DINOv2 ignores its colour.
    if isinstance(model.matcher, SiftMatcher) and not any(x.verified for x in checked.values()):
        others = [thumbnails.get(row) for row in listed.rows[nearest].tolist()]
        if (colours := _colour_similarities(picture.pixels, others)) is not None:
            evidence *= WEAK_FIT_WEIGHT
            evidence[nearest] += COLOUR_WEIGHT * colours
    return checked, evidence


def _semantic_evidence(
    part: SemanticPart | None, query: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Positive for the best few. Uncentred, a dark or empty picture is near to every query."""
    if part is None:
        return np.zeros(len(vectors))
    centred = unit_rows(unit_rows(np.vstack([query, vectors])[:, part.start :]) - part.centre)
    cosines = centred[1:] @ centred[0]
    return SEMANTIC_WEIGHT * (cosines - np.sort(cosines)[-CANDIDATES_BY_SEMANTIC:][0])


def _match_evidence(checked: Checked, size: tuple[int, int]) -> float:
    """A look-alike's inliers say less, and a verified match's place in the query says more."""
    match = checked.match
    evidence = inlier_evidence(match.beyond_chance - DOUBTFUL_INLIERS)
    if checked.appearance is not None:
        evidence += APPEARANCE_WEIGHT * np.clip(checked.appearance, *APPEARANCE_RANGE)
    if checked.verified:
        evidence += OVERLAP_WEIGHT * match.overlap(size)
        evidence += CENTRE_EVIDENCE * match.covers(np.array(size) / 2)
    return max(float(evidence), 0)


@stage("appearance")
def _colour_similarities(query: np.ndarray, thumbnails: list[bytes | None]) -> np.ndarray | None:
    """Above the least similar one's. None unless every picture is there and has colour."""
    histograms = []
    for pixels in (query, *map(decode_thumbnail, thumbnails)):
        if pixels is None or (histogram := colour_histogram(pixels)) is None:
            return None
        histograms.append(histogram)
    similarities = np.stack(histograms[1:]) @ histograms[0]
    return similarities - similarities.min()


def expand_query(
    query: np.ndarray, vectors: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Alpha query expansion, over database-side augmentation (Radenović, Tolias and Chum, 2018).

    Returns the query joined by its best hits, and each of `vectors` joined by its neighbours.
    """
    among, rows, augmented = vectors @ vectors.T, np.arange(len(vectors)), vectors.copy()
    among[rows, rows] = -1
    for _ in range(AUGMENTATION_NEIGHBOURS):
        nearest = among.argmax(axis=1)
        weights = among[rows, nearest].clip(0) ** QUERY_EXPANSION_ALPHA
        augmented += weights[:, None] * vectors[nearest]
        among[rows, nearest] = -1
    augmented, best = (
        unit_rows(augmented),
        np.argsort(-scores, kind="stable")[:QUERY_EXPANSION_HITS],
    )
    weights = scores[best].clip(0, 1) ** QUERY_EXPANSION_ALPHA
    return unit_rows(query + weights @ augmented[best]), augmented


def fuse(
    reader: Reader,
    query: np.ndarray,
    listed: Shortlist,
    evidence: Evidence,
    k: int,
    weight: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows among which are the `k` best, with their scores and their cosines to the query."""
    bonus = weight * (evidence.for_order + listed.word_evidence)
    expanded, augmented = expand_query(query, listed.vectors, listed.cosines + bonus)
    found = [reader.shortlist(expanded, k + len(listed.rows))]
    if k > SHORTLIST_SIZE:
        found.append(reader.shortlist(query, k))
    new_rows, vectors = reader.vectors(np.setdiff1d(np.concatenate(found), listed.rows))
    vectors = vectors.reshape(-1, len(query))
    # Expansion and weak word evidence find more views of the best hit, but are poor at choosing it.
    strong = evidence.for_first + np.maximum(listed.word_evidence - CHANCE_WORD_EVIDENCE, 0)
    direct = listed.cosines + weight * strong
    # Any other row that was removed meanwhile drops out when the records are read.
    is_best_stored = len(reader.present(listed.rows[[direct.argmax()]]))
    still_listed = reader.passing if is_best_stored else reader.present
    kept = np.searchsorted(listed.rows, still_listed(listed.rows))
    cosines = np.concatenate([listed.cosines[kept], vectors @ query])
    to_expanded = np.concatenate([augmented[kept] @ expanded, vectors @ expanded])
    scores = np.maximum(cosines, to_expanded).astype(float)
    scores[: len(kept)] += bonus[kept]
    if len(kept):
        first = direct[kept].argmax()
        scores[first] = max(
            scores[first], np.nextafter(np.delete(scores, first).max(initial=-1), 9)
        )
    return np.concatenate([listed.rows[kept], new_rows]), scores, cosines


def _probability(
    model: RetrievalModel, cosine: float, highest: list[float], checked: Checked | None
) -> float:
    """`highest` holds the shortlist's two highest cosines: a vector that stands out says more."""
    others = highest[1:] if cosine >= highest[0] - 1e-6 else highest
    prior = model.settings.calibration.log_odds(cosine, cosine - others[0] if others else 0)
    if checked is None:
        return verdict.probability(prior)
    log_odds = verdict.log_odds(prior, 0, checked.match, checked.appearance)
    return verdict.probability(log_odds)
