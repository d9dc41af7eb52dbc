"""Visual words and binary signatures: a local descriptor in 10 bytes.

A descriptor is projected to 64 dimensions. Each half picks one of 256 centroids, which makes
65,536 words from a small table. The signs of what remains are the signature.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdk.bundle import Arrays

BITS = 64
CENTROIDS = 256


@dataclass(frozen=True)
class Bag:
    """An image as ASMK sees it: its distinct words in order, with one signature each."""

    words: np.ndarray  # (n,) uint16
    signatures: np.ndarray  # (n,) uint64


@dataclass(frozen=True)
class Codebook:
    mean: np.ndarray  # (d,)
    projection: np.ndarray  # (d, 64)
    centroids: np.ndarray  # (2, 256, 32)
    steps: np.ndarray  # (64,) the mean size of a residual

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Codebook:
        return cls(**{name: array.astype(np.float32) for name, array in arrays.items()})

    def project(self, descriptors: np.ndarray) -> np.ndarray:
        return (descriptors - self.mean) @ self.projection

    def nearest_words(self, projected: np.ndarray, count: int) -> np.ndarray:
        """(n, 64) -> (n, count) uint16."""
        first, second = (
            half @ centroids.T - (centroids**2).sum(axis=1) / 2
            for half, centroids in zip(np.hsplit(projected, 2), self.centroids, strict=True)
        )
        (high, high_fit), (low, low_fit) = _largest(first, count), _largest(second, count)
        shape = len(projected), count * count
        words = (high[:, :, None] * CENTROIDS + low[:, None, :]).reshape(shape)
        best, _ = _largest((high_fit[:, :, None] + low_fit[:, None, :]).reshape(shape), count)
        return np.take_along_axis(words, best, axis=1).astype(np.uint16)

    def centres(self, words: np.ndarray) -> np.ndarray:
        return np.hstack([self.centroids[0][words >> 8], self.centroids[1][words & 255]])

    def encode(self, projected: np.ndarray, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Words and signatures, `count` of them for each descriptor."""
        words = self.nearest_words(projected, count).ravel()
        return words, _pack(np.repeat(projected, count, axis=0) > self.centres(words))

    def decode(self, words: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        return self.centres(words) + _signs(signatures) * self.steps


def aggregate(words: np.ndarray, signatures: np.ndarray) -> Bag:
    """One signature per word, by majority, so that a repeated pattern votes once."""
    order = np.argsort(words, kind="stable")
    distinct, starts = np.unique(words[order], return_index=True)
    if not len(distinct):
        return Bag(distinct, np.zeros(0, "<u8"))
    signs = _signs(signatures[order])
    votes = np.add.reduceat(signs, starts, dtype=np.int16)
    return Bag(distinct, _pack(2 * votes + signs[starts] > 0))  # the first breaks a tie


def word_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """ASMK's selectivity for pairs of signatures: agreement cubed, and 0 near chance."""
    return _SELECTIVITY[count_bits(first ^ second)]


_AGREEMENT = 1 - 2 * np.arange(BITS + 1) / BITS
_SELECTIVITY = np.where(_AGREEMENT > 0.125, _AGREEMENT**3, 0)


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns and values of each row's `count` largest. For so few, faster than a partition."""
    rows = np.arange(len(values))
    columns = np.empty((len(values), count), int)
    found = np.empty(columns.shape, values.dtype)
    for place in range(count):
        best = columns[:, place] = values.argmax(axis=1)
        found[:, place] = values[rows, best]
        values[rows, best] = -np.inf
    return columns, found


def _pack(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits).view("<u8")


def _signs(signatures: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.ascontiguousarray(signatures, "<u8").view(np.uint8))
    return bits.view(np.int8).reshape(-1, BITS) * 2 - 1


def count_bits(x: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):  # from numpy 2
        return np.bitwise_count(x)
    u = np.uint64
    x = x - ((x >> u(1)) & u(0x5555555555555555))
    x = (x & u(0x3333333333333333)) + ((x >> u(2)) & u(0x3333333333333333))
    x = (x + (x >> u(4))) & u(0x0F0F0F0F0F0F0F0F)
    return ((x * u(0x0101010101010101)) >> u(56)).view(np.int64)
