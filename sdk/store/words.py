"""ASMK search over the inverted file. A large one stays on disk, except for segment headers."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sdk._util.arrays import ranges
from sdk._util.forks import cached_property
from sdk.store.asmk import Bag, selectivity
from sdk.store.base import Connection
from sdk.store.inverted import POSTING, WORDS, Bags, header, read_postings, word_chunks
from sdk.store.schema import Commit
from sdk.store.spares import Spares

# A search reads the words that promise most for their cost, up to this many postings, but always at
# least this many words.
MAX_POSTINGS = 2_000_000
MIN_WORDS_READ = 200
_LIST_COST = 50  # of fetching one segment's list, in postings
_POSTINGS_PER_READ = 150_000  # so that a large segment is shared out, and buffers stay small
# 100 MB, for the smallest segments, which cost most per posting to read
MAX_CACHED_POSTINGS = 10_000_000

# Scores are divided by the square root of the word counts. Without this floor, chance matches would
# score high for images with few words.
_MIN_WORDS = 200

_Scores = tuple[np.ndarray, np.ndarray]  # rows, and their scores


class _Cached(NamedTuple):
    starts: np.ndarray  # of each word's postings
    images: np.ndarray
    signatures: np.ndarray


class _Segment:
    """An immutable segment of the inverted file."""

    def __init__(self, connection: Connection, number: int) -> None:
        images, self.counts = header(connection, number)
        self.rows, self.weights = images["row"].copy(), _weights(images)
        self.size = int(self.counts.sum())
        self._number, self._was_searched = number, False
        self._cached: _Cached | None = None

    def use_cache(self, connection: Connection, *, fits: bool) -> _Cached | None:
        """From the second search on, so that a process that searches once does not pay for it."""
        is_wanted = fits and self._was_searched
        cached = (self._cached or self._read_all(connection)) if is_wanted else None
        self._cached, self._was_searched = cached, True
        return cached

    def batches(self, words: np.ndarray) -> list[np.ndarray]:
        """Indices into `words`, for each read."""
        reads = 1 + int(self.counts[words].sum()) // _POSTINGS_PER_READ
        return np.array_split(np.arange(len(words)), reads)

    def read(self, connection: Connection, words: np.ndarray) -> bytes:
        """These words' posting lists."""
        counts = self.counts[words]
        keys = (self._number * WORDS + words[counts > 0]).tolist()
        data = connection.joined("SELECT data FROM postings WHERE key IN ? ORDER BY key", keys)
        if len(data) != int(counts.sum()) * POSTING.itemsize:
            raise ValueError("a posting list has the wrong length")
        return data

    def sums(self, lists: bytes | _Cached, words: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """For each image, the selectivity summed over these words of a query."""
        counts = self.counts[words].astype(int)
        asked = np.repeat(signatures, counts)
        if isinstance(lists, bytes):
            postings = np.frombuffer(lists, POSTING)
            close, similarity = selectivity(postings["signature"], asked)
            images = postings["image"][close]
        else:
            places = ranges(lists.starts[words], counts)
            close, similarity = selectivity(lists.signatures.take(places), asked)
            images = lists.images.take(places.take(close))
        return np.bincount(images, similarity, len(self.rows))

    def scores(self, sums: np.ndarray) -> _Scores:
        return _scored(self.rows, self.weights, sums)

    def _read_all(self, connection: Connection) -> _Cached:
        images, signatures = np.empty(self.size, np.uint16), np.empty(self.size, np.uint64)
        ends = np.cumsum(self.counts, dtype=np.int32)
        starts = ends - self.counts
        for chunk in word_chunks():
            postings = read_postings(connection, self._number, chunk)[2]
            part = slice(starts[chunk[0]], ends[chunk[-1]])
            images[part], signatures[part] = postings["image"], postings["signature"]
        return _Cached(starts, images, signatures)


def _weights(images: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(images["words"].clip(_MIN_WORDS), dtype=float)


@dataclass(frozen=True)
class WordIndex:
    """A snapshot of the inverted file at one commit. It is immutable, so threads can share it."""

    commit: Commit | None = None
    bags: dict[int, bytes] = field(default_factory=dict)  # the unsealed bags, by row
    segments: dict[int, _Segment] = field(default_factory=dict)
    # The number of sealed postings of each word.
    counts: np.ndarray = field(default_factory=lambda: np.zeros(WORDS, int))

    def updated(self, connection: Connection) -> WordIndex:
        if (latest := Commit.latest(connection)) == self.commit:
            return self
        known = self if self.commit and self.commit.is_in(connection) else WordIndex()
        rows = [row for (row,) in connection.execute("SELECT row FROM bags ORDER BY row")]
        new = [row for row in rows if row not in known.bags]
        bags = known.bags | dict(connection.execute("SELECT * FROM bags WHERE row IN ?", new))
        numbers = connection.rows("SELECT segment FROM segments WHERE size > 0").tolist()
        if rows == list(known.bags) and set(numbers) == set(known.segments):
            same = replace(known, commit=latest)  # as after a change of metadata
            vars(same)["_unsealed"] = known._unsealed
            return same
        segments = {n: known.segments.get(n) or _Segment(connection, n) for n in numbers}
        counts = sum((segment.counts for segment in segments.values()), np.zeros(WORDS, int))
        return WordIndex(latest, {row: bags[row] for row in rows}, segments, counts)

    def scores(self, connection: Connection, bag: Bag, spares: Spares) -> _Scores:
        """The rows that score above 0 by ASMK, and their scores. Deleted rows may be among them."""
        promise = np.ones(len(bag.words)) if bag.promise is None else bag.promise
        chosen = self._worth_reading(bag.words, promise)
        asked, signatures = bag.words[chosen].astype(np.int64), bag.signatures[chosen]
        signature_of, is_asked = np.zeros(WORDS, np.uint64), np.zeros(WORDS, bool)
        signature_of[asked], is_asked[asked] = signatures, True

        images, image_indices, words, stored = self._unsealed
        shared = np.flatnonzero(is_asked.take(words))
        close, similarity = selectivity(stored[shared], signature_of.take(words[shared]))
        sums = np.bincount(image_indices[shared[close]], similarity, len(images))
        parts = [_scored(images["row"], _weights(images), sums)]
        parts += self._sealed_scores(connection, asked, signatures, spares)

        rows, scores = map(np.concatenate, zip(*parts, strict=True))
        read = promise[chosen].sum() / promise.sum() if len(chosen) else 1
        return rows, scores / (read * max(len(bag.words), 5 * _MIN_WORDS) ** 0.5)

    def _sealed_scores(
        self, connection: Connection, words: np.ndarray, signatures: np.ndarray, spares: Spares
    ) -> Iterator[_Scores]:
        """Each segment's, once it is all read. Sums are exact, so their order does not matter."""
        total_size, reads = 0, list[tuple[_Segment, np.ndarray]]()
        for segment in sorted(self.segments.values(), key=lambda segment: segment.size):
            total_size += segment.size
            if cached := segment.use_cache(connection, fits=total_size <= MAX_CACHED_POSTINGS):
                yield segment.scores(segment.sums(cached, words, signatures))
            else:
                reads += [(segment, batch) for batch in segment.batches(words)]
        left = collections.Counter(segment for segment, _ in reads)
        partial: dict[_Segment, np.ndarray] = {}
        arriving = spares.read(connection, lambda x, on: x[0].read(on, words[x[1]]), reads)
        with contextlib.closing(arriving):
            for (segment, batch), data in arriving:
                sums = segment.sums(data, words[batch], signatures[batch])
                partial[segment] = partial[segment] + sums if segment in partial else sums
                left[segment] -= 1
                if not left[segment]:
                    yield segment.scores(partial.pop(segment))

    @cached_property
    def _unsealed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The images that are in no segment yet; then each entry's image, word and signature."""
        bags = Bags.of(list(self.bags.items()))
        return (
            bags.images,
            bags.image_indices,
            bags.entries["word"].copy(),
            bags.entries["signature"],
        )

    def _worth_reading(self, words: np.ndarray, promise: np.ndarray) -> np.ndarray:
        """Indices into `words`, in order."""
        if (counts := self.counts[words]).sum() <= MAX_POSTINGS:
            return np.arange(len(words))
        costs = counts + _LIST_COST * len(self.segments)
        order = np.argsort(costs / promise, kind="stable")
        within = int(np.searchsorted(np.cumsum(costs[order]), MAX_POSTINGS, "right"))
        return np.sort(order[: max(within, MIN_WORDS_READ)])


def _scored(rows: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> _Scores:
    found = np.flatnonzero(sums > 0)
    return rows.take(found), sums.take(found) * weights.take(found)
