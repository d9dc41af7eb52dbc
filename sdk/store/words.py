"""ASMK search over the inverted file. A large one stays on disk, except for segment headers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from sdk._util.arrays import ranges
from sdk._util.forks import cached_property
from sdk.store.asmk import Bag, selectivity
from sdk.store.base import Connection
from sdk.store.inverted import IMAGE, WORDS, Bags, decode_postings
from sdk.store.schema import Commit

# A search reads the query's rarest words, which are the most informative, up to this many postings,
# but always at least this fraction of its words.
MAX_POSTINGS = 4_000_000
_MIN_WORD_FRACTION = 0.2
# 40 MB, for the smallest segments, which cost most per posting to read
MAX_CACHED_POSTINGS = 4_000_000

# Scores are divided by the square root of the word counts. Without this floor, chance matches would
# score high for images with few words.
_MIN_WORDS = 200


class _Segment:
    """An immutable segment of the inverted file."""

    def __init__(self, number: int, images: bytes, counts: bytes) -> None:
        self.images, self.counts = np.frombuffer(images, IMAGE), np.frombuffer(counts, "<u2")
        self.size = int(self.counts.sum())
        self._first_key, self._was_searched = number * WORDS, False
        self._cached: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def postings(
        self, connection: Connection, words: np.ndarray, *, cache: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The image index and the signature of each posting of `words`, grouped by word."""
        # Cache from the second search on, so that a process that searches once does not pay for it.
        cached = (
            (self._cached or self._read_all(connection)) if cache and self._was_searched else None
        )
        self._cached, self._was_searched = cached, True
        if cached is not None:
            starts, images, signatures = cached
            rows = ranges(starts[words], self.counts[words].astype(int))
            return images[rows], signatures[rows]
        keys = (self._first_key + words[self.counts[words] > 0]).tolist()
        query = "SELECT * FROM postings WHERE key IN ? ORDER BY key"
        postings = decode_postings(connection.execute(query, keys))[2]
        return postings["image"], postings["signature"]

    def _read_all(self, connection: Connection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        query = "SELECT * FROM postings WHERE key BETWEEN ? AND ? ORDER BY key"
        postings = decode_postings(
            connection.execute(query, self._first_key, self._first_key + WORDS - 1)
        )[2]
        starts = np.cumsum(self.counts, dtype=np.int32) - self.counts
        return starts, postings["image"].copy(), postings["signature"].copy()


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
        numbers = [number for (number,) in connection.execute("SELECT segment FROM segments")]
        if rows == list(known.bags) and set(numbers) == set(known.segments):
            same = replace(known, commit=latest)  # as after a change of metadata
            vars(same)["_unsealed"] = known._unsealed
            return same
        query = "SELECT segment, images, counts FROM segments WHERE segment IN ?"
        found = connection.execute(query, [n for n in numbers if n not in known.segments])
        segments = {n: known.segments[n] for n in numbers if n in known.segments} | {
            number: _Segment(number, images, counts) for number, images, counts in found
        }
        counts = sum((segment.counts for segment in segments.values()), np.zeros(WORDS, int))
        return WordIndex(latest, {row: bags[row] for row in rows}, segments, counts)

    def scores(self, connection: Connection, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their ASMK scores. Deleted rows are included until compaction."""
        signature_of, is_query_word = np.zeros(WORDS, np.uint64), np.zeros(WORDS, bool)
        signature_of[bag.words] = bag.signatures
        query_words = self._rarest(bag.words)
        is_query_word[query_words] = True

        images, image_indices, words, signatures = self._unsealed
        shared = np.flatnonzero(is_query_word.take(words))
        similarity = selectivity(signatures[shared], signature_of.take(words[shared]))
        parts, sums = [images], [np.bincount(image_indices[shared], similarity, len(images))]
        query_signatures, total_size = signature_of[query_words], 0
        for segment in sorted(self.segments.values(), key=lambda segment: segment.size):
            total_size += segment.size
            image_indices, signatures = segment.postings(
                connection, query_words, cache=total_size <= MAX_CACHED_POSTINGS
            )
            similarity = selectivity(
                signatures, np.repeat(query_signatures, segment.counts[query_words])
            )
            parts.append(segment.images)
            sums.append(np.bincount(image_indices, similarity, len(segment.images)))

        images, total = np.concatenate(parts), np.concatenate(sums)
        sizes = images["words"].clip(_MIN_WORDS) * float(max(len(bag.words), 5 * _MIN_WORDS))
        return images["row"], total / np.sqrt(sizes) * (len(bag.words) / max(len(query_words), 1))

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

    def _rarest(self, words: np.ndarray) -> np.ndarray:
        if self.counts[words].sum() <= MAX_POSTINGS:
            return words.astype(np.int64)
        order = np.argsort(self.counts[words], kind="stable")
        within = np.searchsorted(np.cumsum(self.counts[words][order]), MAX_POSTINGS, "right")
        kept = max(int(within), int(_MIN_WORD_FRACTION * len(words)))
        return np.sort(words[order[:kept]]).astype(np.int64)
