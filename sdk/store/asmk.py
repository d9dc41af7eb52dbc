"""The binarised aggregated selective match kernel, ASMK* (Tolias, Avrithis and Jégou, 2013)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdk._util.arrays import hamming_distance, pack_bits, ranges, unpack_bits

SELECTIVITY_EXPONENT = 3
SELECTIVITY_THRESHOLD = 0.125

# By the Hamming distance of two 64-bit signatures.
_SELECTIVITY = (1 - np.arange(65) / 32) ** SELECTIVITY_EXPONENT
_CHANCE_DISTANCE = round(32 * (1 - SELECTIVITY_THRESHOLD))


@dataclass(frozen=True)
class Bag:
    """A bag of visual words: an image's distinct words, sorted, each with a binary signature."""

    words: np.ndarray  # (n,) uint16
    signatures: np.ndarray  # (n,) uint64
    promise: np.ndarray | None = None  # (n,) of a query: how likely each is to match, relatively


def aggregate(words: np.ndarray, signatures: np.ndarray) -> Bag:
    """Merge each word's signatures by bitwise majority, so that bursty features vote once."""
    order = np.argsort(words, kind="stable")
    words, signatures = words[order], signatures[order]
    starts = np.flatnonzero(np.diff(words.astype(int), prepend=-1))
    counts, merged = np.diff(starts, append=len(words)), signatures[starts]
    # The first signature breaks ties, so it also decides for a word that has only two.
    if len(voting := np.flatnonzero(counts > 2)):
        counts = counts[voting]
        bits = unpack_bits(signatures[ranges(starts[voting], counts)])
        first = np.cumsum(counts) - counts
        ones = np.add.reduceat(bits, first, dtype=np.int16)
        merged[voting] = pack_bits(2 * ones + bits[first] > counts[:, None])
    return Bag(words[starts], merged)


def query_bag(views: Sequence[tuple[np.ndarray, np.ndarray]]) -> Bag:
    """From each view's words and signatures: (keypoints, assignments), strongest and nearest first.

    On phone photos of covers, the nearest word matches over five times as often as the fifth, and
    the strongest keypoints over three times as often as the weakest.
    """
    words, signatures = (np.concatenate([view[n].ravel() for view in views]) for n in (0, 1))
    promise = [
        1 / np.outer(np.linspace(1, 3, len(each)), 1 + np.arange(each.shape[1])).ravel()
        for each, _ in views
    ]
    # A word's best keypoint speaks for it: the many of a repeated pattern are no likelier to match.
    bag, best = aggregate(words, signatures), np.zeros(int(words.max(initial=0)) + 1)
    np.maximum.at(best, words, np.concatenate(promise))
    return replace(bag, promise=best[bag.words])


def selectivity(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ASMK's selectivity function: the pairs that are above chance, and their similarity cubed."""
    distances = hamming_distance(first, second)
    close = np.flatnonzero(distances < _CHANCE_DISTANCE)
    return close, _SELECTIVITY.take(distances.take(close))
