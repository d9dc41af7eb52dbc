"""Searching the inverted file by ASMK. Only its table of contents is held in memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from sdk.codebook import Bag, word_similarity
from sdk.store.base import Connection
from sdk.store.inverted import IMAGE, WORDS, Bags, joined
from sdk.store.schema import Commit

# A search reads its rarest words, which say the most, until it has read this much.
MOST_POSTINGS = 4_000_000
_LEAST_SHARE_OF_WORDS = 0.2

# Scores are divided by the root of the word counts; with few words, chance would score high.
_FEWEST_WORDS = 200


@dataclass(frozen=True)
class WordIndex:
    """As of one commit. It never changes, so threads can share it."""

    commit: Commit | None = None
    bags: dict[int, bytes] = field(default_factory=dict)  # by row, of those not yet sealed
    segments: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(WORDS, int))  # sealed, per word

    def updated(self, connection: Connection) -> WordIndex:
        if (latest := Commit.latest(connection)) == self.commit:
            return self
        known = self if self.commit and self.commit.is_in(connection) else WordIndex()
        rows = [row for (row,) in connection.execute("SELECT row FROM bags ORDER BY row")]
        new = [row for row in rows if row not in known.bags]
        bags = known.bags | dict(connection.execute("SELECT * FROM bags WHERE row IN ?", new))
        numbers = [number for (number,) in connection.execute("SELECT segment FROM segments")]
        query = "SELECT segment, images, counts FROM segments WHERE segment IN ?"
        found = connection.execute(query, [n for n in numbers if n not in known.segments])
        segments = {n: known.segments[n] for n in numbers if n in known.segments} | {
            number: (np.frombuffer(images, IMAGE), np.frombuffer(counts, "<u2"))
            for number, images, counts in found
        }
        counts = sum((counts for _, counts in segments.values()), np.zeros(WORDS, int))
        return WordIndex(latest, {row: bags[row] for row in rows}, segments, counts)

    def scores(self, connection: Connection, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their scores. Some of the rows may have been removed."""
        signature_of, is_read = np.zeros(WORDS, np.uint64), np.zeros(WORDS, bool)
        signature_of[bag.words] = bag.signatures
        read = self._rarest(bag.words)
        is_read[read] = True

        unsealed = Bags.of(list(self.bags.items()))
        shared = np.flatnonzero(is_read[unsealed.entries["word"]])
        entries = unsealed.entries[shared]
        similarity = word_similarity(entries["signature"], signature_of[entries["word"]])
        parts = [unsealed.images]
        sums = [np.bincount(unsealed.places[shared], similarity, len(unsealed.images))]
        for segment, (images, counts) in self.segments.items():
            keys = (segment * WORDS + read[counts[read] > 0]).tolist()
            found = connection.execute("SELECT * FROM postings WHERE key IN ?", keys)
            words, lengths, postings = joined(found)
            wanted = np.repeat(signature_of[words], lengths)
            similarity = word_similarity(postings["signature"], wanted)
            parts.append(images)
            sums.append(np.bincount(postings["image"], similarity, len(images)))

        images, total = np.concatenate(parts), np.concatenate(sums)
        sizes = images["words"].clip(_FEWEST_WORDS) * float(max(len(bag.words), 5 * _FEWEST_WORDS))
        return images["row"], total / np.sqrt(sizes) * (len(bag.words) / max(len(read), 1))

    def _rarest(self, words: np.ndarray) -> np.ndarray:
        order = np.argsort(self.counts[words], kind="stable")
        within = np.searchsorted(np.cumsum(self.counts[words][order]), MOST_POSTINGS, "right")
        kept = max(int(within), int(_LEAST_SHARE_OF_WORDS * len(words)))
        return np.sort(words[order[:kept]]).astype(np.int64)
