"""Queries on a filtered snapshot of a store. Images are identified by row numbers, never reused."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from sdk.store import schema, thumbnails
from sdk.store.asmk import Bag
from sdk.store.base import Connection, Record, VectorIndex

MAX_EXACT_ROWS = 1000  # a filter that leaves at most this many rows is scored without the index
_RANK_MARGIN = 5  # how many ranks the approximate index's order may be off by


class Reader:
    def __init__(
        self,
        connection: Connection,
        table: str,
        index: VectorIndex,
        word_scores: Callable[[Connection, Bag], tuple[np.ndarray, np.ndarray]],
        allowed: np.ndarray | None,
    ) -> None:
        """`allowed` are the sorted rows that pass the filter, or None if there is none."""
        self.connection, self._table, self._index = connection, table, index
        self._word_scores, self.allowed = word_scores, allowed
        self._is_narrow = allowed is not None and len(allowed) <= MAX_EXACT_ROWS

    def nearest(self, vector: np.ndarray, count: int) -> dict[int, float]:
        """The top rows by cosine, rescored with the stored vectors. Ties go to the oldest."""
        return self._rescored(self._candidates(vector, count), vector, count)

    def shortlist(self, vector: np.ndarray, count: int) -> np.ndarray:
        """The rows of `nearest`, unordered. Only candidates near the cutoff are rescored."""
        rows = self._candidates(vector, count)
        accepted = 0 if self._is_narrow else max(count - _RANK_MARGIN, 0)
        rest = np.fromiter(self._rescored(rows[accepted:], vector, count - accepted), np.int64)
        return np.concatenate([rows[:accepted], rest])

    def cosines(self, vector: np.ndarray, rows: np.ndarray) -> dict[int, float]:
        """Of those `rows` that have a vector."""
        return self._rescored(rows, vector, len(rows))

    def by_words(self, bag: Bag, count: int) -> dict[int, float]:
        """The rows with the highest ASMK score, best first, with their scores."""
        rows, scores = self._word_scores(self.connection, bag)
        if self.allowed is not None:
            kept = np.isin(rows, self.allowed)
            rows, scores = rows[kept], scores[kept]
        top_k = count + count // 8  # some may have been removed
        while True:
            min_score = np.partition(scores, -top_k)[-top_k] if top_k < len(rows) else 0
            best = np.flatnonzero(scores >= min_score)
            best = best[np.isin(rows[best], self.present(rows[best]))]
            if len(best) >= count or top_k >= len(rows):
                best = best[np.lexsort((rows[best], -scores[best]))[:count]]
                return dict(zip(rows[best].tolist(), scores[best].tolist(), strict=True))
            top_k *= 4

    def present(self, rows: np.ndarray) -> np.ndarray:
        """The `rows` that are still stored and pass the filter, sorted and without duplicates."""
        if self.allowed is None:
            return np.sort(
                self.connection.rows("SELECT row FROM images WHERE row IN ?", rows.tolist())
            )
        return self.passing(rows)

    def passing(self, rows: np.ndarray) -> np.ndarray:
        """Like `present`, but with no filter it reads nothing, and so keeps removed rows."""
        rows = np.unique(rows)
        if (allowed := self.allowed) is None:
            return rows
        return rows[np.searchsorted(allowed, rows, "right") > np.searchsorted(allowed, rows)]

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `present`, and their vectors."""
        found = self._stored_vectors(rows := self.passing(rows))
        if len(found) < len(rows) and len(found) < len(self.present(rows)):
            raise ValueError("an image has no vector")
        return schema.as_rows(found), schema.as_vectors(found) if found else np.zeros((0, 0))

    def locals(self, rows: Iterable[int], record: np.dtype) -> dict[int, schema.Locals]:
        """Local features as such records, and the size that their positions refer to."""
        query = "SELECT row, data, width, height FROM locals WHERE row IN ?"
        found = self.connection.execute(query, list(rows))
        if not all(0 < side < 1 << 16 for _, _, *size in found for side in size):
            raise ValueError("an image's size is out of range")
        return {row: (np.frombuffer(data, record), (w, h)) for row, data, w, h in found}

    def thumbnails(self, rows: Iterable[int]) -> dict[int, bytes]:
        """The JPEG of each row that has an intact one."""
        return thumbnails.read(self.connection, rows)

    def records(self, rows: Iterable[int]) -> dict[int, Record]:
        return schema.records(self.connection, list(rows))

    def page_by_id(self, after: bytes, count: int) -> tuple[list[int], bytes | None]:
        """Rows whose ids follow `after`, in order, and where the next page begins, if any does."""
        query, values = "SELECT row, id FROM images WHERE id > ?", list[object]([after])
        if self.allowed is not None and self._is_narrow:
            query, values = f"{query} AND row IN ?", [after, self.allowed.tolist()]
        found = self.connection.execute(f"{query} ORDER BY id LIMIT ?", *values, count)
        rows = schema.as_rows(found)
        kept = rows if self.allowed is None else rows[np.isin(rows, self.present(rows))]
        return kept.tolist(), found[-1][1] if len(found) == count else None

    def _candidates(self, vector: np.ndarray, count: int) -> np.ndarray:
        if self.allowed is not None and self._is_narrow:
            return self.allowed
        return self._index.candidates(self.connection, vector, count + _RANK_MARGIN, self.allowed)

    def _rescored(self, rows: np.ndarray, vector: np.ndarray, count: int) -> dict[int, float]:
        if not (found := self._stored_vectors(rows)):
            return {}
        rows, cosines = schema.as_rows(found), schema.as_vectors(found) @ vector
        best = np.argsort(-cosines, kind="stable")[:count]
        return dict(zip(rows[best].tolist(), cosines[best].tolist(), strict=True))

    def _stored_vectors(self, rows: np.ndarray) -> list[tuple[int, bytes]]:
        query = f"SELECT row, vector FROM {self._table} WHERE row IN ? ORDER BY row"
        return self.connection.execute(query, rows.tolist())
