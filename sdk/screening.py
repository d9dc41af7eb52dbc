"""Which candidates deserve the geometric check, judged for all at once by their visual words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdk.codebook import CENTROIDS, count_bits

ALWAYS_CHECKED = 16  # the best by votes, however few those are
ENOUGH_VOTES = 5
_MOST_BITS = 20  # of 64, in which two signatures of one point may differ
_ANGLE_BINS = 12
_SCALE_BINS = 16
_SCALE_STEP = np.log(2.0) * 0.75


@dataclass(frozen=True)
class QueryWords:
    """A row for each word of each of the query's points."""

    words: np.ndarray
    signatures: np.ndarray
    frames: np.ndarray


def votes(
    query: QueryWords,
    words: np.ndarray,
    signatures: np.ndarray,
    frames: np.ndarray,
    sizes: Sequence[int],
) -> np.ndarray:
    """For each candidate, the most matches by word that turn and grow alike.

    The candidates' points come one image after another, `sizes` of each.
    """
    order = np.argsort(query.words, kind="stable")
    per_word = np.bincount(query.words, minlength=CENTROIDS**2)
    stored = np.flatnonzero(per_word[words])
    counts, starts = per_word[words[stored]], (np.cumsum(per_word) - per_word)[words[stored]]
    asked = order[np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)]
    stored = np.repeat(stored, counts)
    distances = count_bits(signatures[stored] ^ query.signatures[asked])
    close = np.flatnonzero(distances <= _MOST_BITS)
    # One vote for each stored point, by its closest match, so that a pattern cannot outvote.
    close = close[np.argsort(distances[close], kind="stable")]
    close = close[np.unique(stored[close], return_index=True)[1]]
    stored, asked = stored[close], asked[close]

    angle, scale = (query.frames[asked] - frames[stored]).T
    turn = np.floor(angle / (2 * np.pi) * _ANGLE_BINS).astype(int) % _ANGLE_BINS
    growth = (scale / _SCALE_STEP + _SCALE_BINS / 2).clip(0, _SCALE_BINS - 1).astype(int)
    image = np.searchsorted(np.cumsum(sizes), stored, "right")
    bins = np.zeros((len(sizes), _ANGLE_BINS, _SCALE_BINS), int)
    np.add.at(bins, (image, turn, growth), 1)
    bins += np.roll(bins, 1, axis=1)  # a true group may straddle an edge
    return (bins[..., 1:] + bins[..., :-1]).max(axis=(1, 2))


def worth_checking(votes: np.ndarray) -> np.ndarray:
    """Their places. Among equals the first, which the shortlist liked better."""
    order = np.argsort(-votes, kind="stable")
    return order[: max(ALWAYS_CHECKED, int((votes >= ENOUGH_VOTES).sum()))]
