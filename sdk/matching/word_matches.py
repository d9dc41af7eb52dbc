"""Fast spatial matching (Philbin et al., 2007) of many candidates at once, by visual words alone.

Two keypoints that share a word and have close signatures are a match. With its change of
orientation and scale, one match proposes a whole similarity transform. A candidate's score is the
number of its matches that agree with its best proposal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdk._util.arrays import hamming_distance, ranges
from sdk.features.codebook import CENTROIDS
from sdk.features.codecs import SiftCodec
from sdk.features.local import QuantisedFeatures
from sdk.matching.geometry import distinct

MAX_HAMMING_DISTANCE = 24  # of 64 bits
HYPOTHESES = 24  # for each candidate, from its closest matches
# A match agrees within this many pixels, plus a fraction of its distance from the proposing one.
TOLERANCE, RELATIVE_TOLERANCE = 4.0, 0.3
REPEAT_HYPOTHESES, REPEAT_RELATIVE_TOLERANCE = 64, 0.3
MAX_ROTATION_SCALE_ERROR = 0.6  # relative, of the two as one complex number


class Candidate(NamedTuple):
    """A stored image's local features, as its codec's records."""

    records: np.ndarray
    size: tuple[int, int]


class Proposal(NamedTuple):
    """A place where a candidate may be: its word matches that agree on one transform."""

    candidate: int
    stored: np.ndarray  # (n, 2)
    query: np.ndarray  # (n, 2)


class _Matches(NamedTuple):
    """By candidate, and closest first within each.

    Points are complex numbers, so that a rotation and a scale are one product.
    """

    image: np.ndarray
    source: np.ndarray
    target: np.ndarray
    factor: np.ndarray


def count_inliers(query: QuantisedFeatures, candidates: Sequence[Candidate]) -> np.ndarray:
    """For each candidate, the word matches that agree on one similarity transform."""
    counts, matches = np.zeros(len(candidates), int), _match(query, candidates, repeats=False)
    if len(matches.image):
        present, starts, agree = _agreement(matches, HYPOTHESES, RELATIVE_TOLERANCE)
        counts[present] = np.add.reduceat(agree, starts, axis=1, dtype=np.int16).max(axis=0)
    return counts


def propose(
    query: QuantisedFeatures, candidates: Sequence[Candidate], min_inliers: int
) -> list[Proposal]:
    """Every place where a candidate may be, repeats too: each match supports only one."""
    matches, proposals = _match(query, candidates, repeats=True), []
    if not len(matches.image):
        return []
    present, starts, agree = _agreement(matches, REPEAT_HYPOTHESES, REPEAT_RELATIVE_TOLERANCE)
    most = np.add.reduceat(agree, starts, axis=1, dtype=np.int16).max(axis=0)
    ends = [*starts[1:], len(matches.image)]
    for number in np.flatnonzero(most >= min_inliers):
        free = agree[:, starts[number] : ends[number]]
        while (counts := free.sum(axis=1)).max() >= min_inliers:
            chosen = free[counts.argmax()].copy()
            free &= ~chosen
            rows = starts[number] + np.flatnonzero(chosen)
            # One for each spot: a keypoint may have two orientations, or a pattern one partner.
            rows = rows[distinct(_as_points(matches.source[rows]))]
            if len(rows) >= min_inliers:
                points = (_as_points(side[rows]) for side in (matches.source, matches.target))
                proposals.append(Proposal(int(present[number]), *points))
    return proposals


def _match(query: QuantisedFeatures, candidates: Sequence[Candidate], *, repeats: bool) -> _Matches:
    """Each keypoint keeps only its closest match, so that a repeated pattern cannot outvote.

    With `repeats`, a stored one may match several of the query's.
    """
    records = np.frombuffer(b"".join(c.records.data for c in candidates), SiftCodec.record)
    stored, asked, distances = _word_matches(query, records)
    image = np.searchsorted(np.cumsum([len(c.records) for c in candidates]), stored, "right")
    kept = np.lexsort((distances, image))
    for keypoints in (stored, image << 16 | asked)[repeats:]:
        kept = kept[np.sort(np.unique(keypoints[kept], return_index=True)[1])]
    image, matched, asked = image[kept], records[stored[kept]], asked[kept]

    sizes = np.array([c.size for c in candidates]).reshape(-1, 2)
    source = _as_complex(SiftCodec.positions(matched, sizes[image]))
    target = _as_complex(query.features.positions[asked])
    assert query.features.angle_scale is not None
    angle, scale = (query.features.angle_scale[asked] - SiftCodec.angle_scale(matched)).T
    return _Matches(image, source, target, np.exp(scale + 1j * angle).astype(np.complex64))


def _agreement(
    matches: _Matches, hypotheses: int, relative_tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidates that have matches, where each one's begin, and (hypotheses, matches) flags."""
    image, source, target, factor = matches
    present, starts, lengths = np.unique(image, return_index=True, return_counts=True)
    proposers = starts + np.arange(hypotheses)[:, None] % lengths

    def proposed(values: np.ndarray) -> np.ndarray:
        """The value of each proposer of each match's candidate."""
        return np.repeat(values[proposers], lengths, axis=1)

    factors = proposed(factor)
    expected = (source - proposed(source)) * factors
    errors = np.abs(target - proposed(target) - expected)
    agree = errors < TOLERANCE + relative_tolerance * np.abs(expected)
    agree &= np.abs(factor - factors) < MAX_ROTATION_SCALE_ERROR * np.abs(factor)
    return present, starts, agree


def _word_matches(
    query: QuantisedFeatures, records: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of `records`, rows of the query's keypoints, and their Hamming distances."""
    words, stored_words = query.words.ravel(), records["word"].astype(np.intp)
    order = np.argsort(words, kind="stable")
    used, first, counts = np.unique(words[order], return_index=True, return_counts=True)
    slot_of = np.full(CENTROIDS**2, -1, np.int16)
    slot_of[used] = np.arange(len(used))
    slots = slot_of.take(stored_words)
    slots = slots[stored := np.flatnonzero(slots >= 0)]
    asked, stored = order[ranges(first[slots], counts[slots])], np.repeat(stored, counts[slots])
    distances = hamming_distance(records["signature"][stored], query.signatures.ravel()[asked])
    close = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
    return stored[close], asked[close] // query.words.shape[1], distances[close]


def _as_points(numbers: np.ndarray) -> np.ndarray:
    return np.column_stack([numbers.real, numbers.imag]).astype(float)


def _as_complex(points: np.ndarray) -> np.ndarray:
    return points.astype(np.float32).view(np.complex64)[:, 0]
