"""A search, in four steps: shortlist, verify, expand the query, fuse the scores."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdk._util.arrays import unit_rows
from sdk._util.timing import stage
from sdk.features.extractors import QueryFeatures, Views, WordScores
from sdk.matching import verdict
from sdk.matching.alignment import Picture
from sdk.matching.colours import colour_histogram
from sdk.matching.geometry import inlier_evidence
from sdk.matching.matchers import Map
from sdk.matching.word_matches import Candidate
from sdk.preprocess.images import Photo
from sdk.preprocess.thumbnails import decode_thumbnail
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.verification import Checked, check_appearance, stored_picture
from sdk.store.asmk import aggregate
from sdk.store.base import Record
from sdk.store.metadata import Filter
from sdk.store.reader import Reader
from sdk.store.store import Store

SHORTLIST_SIZE = 200  # by global vector, and as many by visual words
CANDIDATES = 100  # for spatial verification, by vector and words together
CANDIDATES_BY_WORDS = 20  # by words alone, for an object that the vector misses in clutter
CANDIDATES_BY_COLOUR = 8  # the nearest by vector, when nothing is verified

# Each kind of evidence is added to the cosine.
WORD_WEIGHT, MAX_WORD_EVIDENCE = 20.0, 0.5
CHANCE_WORD_EVIDENCE = 0.2  # that a shared background gives
DOUBTFUL_INLIERS = 4
APPEARANCE_WEIGHT, APPEARANCE_RANGE = 0.04, (-3, 3)
OVERLAP_WEIGHT = 0.3  # of several views of a scene, the nearest comes first
CENTRE_EVIDENCE = 0.2  # of several verified objects, a photo is of the one at its centre
COLOUR_WEIGHT = 0.3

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


@dataclass(frozen=True)
class Shortlist:
    rows: np.ndarray  # of the store, in order
    vectors: np.ndarray
    cosines: np.ndarray
    word_evidence: np.ndarray
    candidates: list[int]  # the rows to verify, best first


@stage("shortlist")
def score_words(
    store: Store, where: Filter, views: Views, count: int = SHORTLIST_SIZE
) -> WordScores:
    """The best rows by ASMK. It needs no global vector, so it comes first."""
    words = np.concatenate([view.words.ravel() for view in views])
    bag = aggregate(words, np.concatenate([view.signatures.ravel() for view in views]))
    with store.reading(where, vectors=None) as reader:
        return reader.by_words(bag, count)


@stage("shortlist")
def rank(
    store: Store,
    model: RetrievalModel,
    photo: Photo,
    query: QueryFeatures,
    k: int,
    where: Filter,
    *,
    verify: bool,
    map_: Map = map,
) -> list[Ranked]:
    """The `k` best, in an order that does not depend on `k`."""
    with store.reading(where) as reader:
        if (listed := shortlist(reader, query)) is None:
            return []
        stored = reader.locals(listed.candidates) if verify else {}
    checked: dict[int, Checked] = {}
    evidence = np.zeros(len(listed.rows))
    if verify:
        candidates = {
            r: Candidate(model.codec.parse(stored[r][0]), stored[r][1]) for r in listed.candidates
        }
        checked, evidence = verify_candidates(store, model, photo, query, listed, candidates, map_)
    with store.reading(where) as reader:
        rows, scores, cosines = fuse(reader, query.vector, listed, evidence, k)
        records = reader.records(rows)
    runners_up = np.sort(listed.cosines)[:-3:-1].tolist()
    return [
        Ranked(
            records[row],
            score,
            cosine,
            _probability(model, cosine, runners_up, checked.get(row)),
            checked.get(row),
        )
        for row, score, cosine in zip(rows, scores, cosines, strict=True)
    ]


def shortlist(reader: Reader, query: QueryFeatures) -> Shortlist | None:
    """The nearest by global vector and by ASMK. None if no image passes the reader's filter."""
    nearest = reader.shortlist(query.vector, SHORTLIST_SIZE)
    rows = reader.present(np.concatenate([nearest, np.fromiter(query.word_scores, np.int64)]))
    if not len(rows):
        return None
    vectors, still_stored = reader.vectors(rows), set(rows.tolist())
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
    photo: Photo,
    query: QueryFeatures,
    listed: Shortlist,
    candidates: dict[int, Candidate],
    map_: Map,
) -> tuple[dict[int, Checked], np.ndarray]:
    """The candidates that a transform fits, by row, and the evidence for each shortlisted row.

    This is the slow step, so it holds the store only to read thumbnails.
    """
    rows = list(candidates)
    found = model.matcher.match(query.views, list(candidates.values()), map_)
    matches = {rows[number]: match for number, match in found.items()}
    nearest = np.argsort(-listed.cosines, kind="stable")[:CANDIDATES_BY_COLOUR]
    with store.reading([], vectors=None) as reader:
        thumbnails = reader.thumbnails({*matches, *listed.rows[nearest].tolist()})
    picture = Picture(
        np.asarray(photo.pixels), photo.pixels.size, query.views[0].features.positions
    )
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
    # DINOv2 is trained to ignore colour. A vector with a semantic part already holds it.
    if model.settings.semantic is None and not any(each.verified for each in checked.values()):
        others = [thumbnails.get(row) for row in listed.rows[nearest].tolist()]
        evidence[nearest] += COLOUR_WEIGHT * _colour_similarities(picture.pixels, others)
    return checked, evidence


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
def _colour_similarities(query: np.ndarray, thumbnails: list[bytes | None]) -> np.ndarray:
    """Above the least similar one's. All 0 unless every picture is there and has colour."""
    histograms = []
    for pixels in (query, *map(decode_thumbnail, thumbnails)):
        if pixels is None or (histogram := colour_histogram(pixels)) is None:
            return np.zeros(len(thumbnails))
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
    reader: Reader, query: np.ndarray, listed: Shortlist, evidence: np.ndarray, k: int
) -> tuple[list[int], list[float], list[float]]:
    """The `k` best rows, with their scores and their cosines to the query."""
    bonus = evidence + listed.word_evidence
    expanded, augmented = expand_query(query, listed.vectors, listed.cosines + bonus)
    found = [listed.rows, reader.shortlist(expanded, k + len(listed.rows))]
    if k > SHORTLIST_SIZE:
        found.append(reader.shortlist(query, k))
    rows = reader.present(np.concatenate(found))
    if not len(rows):
        return [], [], []
    vectors = reader.vectors(rows)
    cosines, to_expanded = vectors @ query, vectors @ expanded
    _, here, there = np.intersect1d(rows, listed.rows, assume_unique=True, return_indices=True)
    to_expanded[here] = augmented[there] @ expanded
    scores = np.maximum(cosines, to_expanded).astype(float)
    scores[here] += bonus[there]
    # Expansion and weak word evidence find more views of the best hit, but are poor at choosing it.
    direct = listed.cosines + evidence + np.maximum(listed.word_evidence - CHANCE_WORD_EVIDENCE, 0)
    if len(here):
        first = here[direct[there].argmax()]
        scores[first] = max(
            scores[first], np.nextafter(np.delete(scores, first).max(initial=-1), 9)
        )
    best = np.argsort(-scores, kind="stable")[:k]
    return rows[best].tolist(), scores[best].tolist(), cosines[best].tolist()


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
