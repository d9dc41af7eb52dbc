"""Text-to-image search: an Embedder's vector per image, stored beside the Retriever's features.

Where the global vector already holds that Embedder's vector, that part of it is searched instead.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from more_itertools import chunked, side_effect

from sdk._util.forks import cached_property
from sdk._util.threads import Pool
from sdk.backends.select import Request
from sdk.bundle.settings import RetrievalSettings
from sdk.embedder import Embedder
from sdk.retrieval.preparing import embed_photos
from sdk.retrieval.ranking import Ranked
from sdk.retrieval.store_models import bundle_of
from sdk.retrieval.stored_photos import load_if_unchanged
from sdk.store.base import ModelRecord, Record
from sdk.store.filters import Filter
from sdk.store.schema import TEXT_VECTORS, VECTORS
from sdk.store.store import Store

_COMMIT_IMAGES = 16


@dataclass(frozen=True)
class TextQuery:
    store: Store
    table: str
    vector: np.ndarray  # its product with a stored vector is the Embedder's cosine

    def search(self, where: Filter, k: int) -> Iterator[Ranked]:
        with self.store.reading(where, self.table) as reader:
            records = reader.records(found := reader.nearest(self.vector, k))
            return iter([Ranked(records[row], cosine, cosine) for row, cosine in found.items()])

    def nearest(self, where: Filter, count: int) -> list[int]:
        with self.store.reading(where, self.table) as reader:
            return reader.shortlist(self.vector, count).tolist()

    def cosines(self, rows: np.ndarray) -> np.ndarray:
        with self.store.reading([], self.table) as reader:
            found = reader.cosines(self.vector, rows)
        return np.array([found.get(row, 0.0) for row in rows.tolist()])


class TextSearch:
    def __init__(
        self, store: Store, model: ModelRecord, request: Request, settings: RetrievalSettings
    ) -> None:
        self._store, self.model, self._request = store, model, request
        self._settings = settings
        self._part = settings.part_from(model.fingerprint)
        self.has_own_vectors = self._part is None

    @cached_property
    def embedder(self) -> Embedder:
        """Loaded lazily, so that search by image works without this model's bundle."""
        return Embedder(bundle_of(self.model, self._store.name).path, **vars(self._request))

    def words(self, text: str) -> TextQuery:
        (vector,) = self.embedder.embed_texts([text])
        if self._part:
            vector = np.pad(vector, (self._part.start, 0)) / np.float32(
                math.sqrt(self._part.weight)
            )
            return TextQuery(self._store, VECTORS, vector)
        if missing := self._store.count_without_text():
            warnings.warn(
                f"{missing} images have no vector for text search, and cannot be found; with their "
                "files in place, open the store with text=True or run `embedx index STORE --text`",
                RuntimeWarning,
                stacklevel=4,
            )
        return TextQuery(self._store, TEXT_VECTORS, vector)

    def complete(self, pool: Pool, progress: Callable[[int], object] | None = None) -> None:
        """Embed the images that were added with text search off. It resumes where it stopped."""
        if not self.has_own_vectors:
            return
        embedded = pool.ordered_map(self._embed, self._without_vectors())
        with contextlib.closing(embedded):
            reported = side_effect(lambda _: progress and progress(1), embedded)
            for page in chunked(filter(None, reported), _COMMIT_IMAGES):
                self._store.write_text(dict(page))

    def close(self) -> None:
        if "embedder" in vars(self):
            self.embedder.close()

    def _without_vectors(self) -> Iterator[tuple[int, Record]]:
        for row, record in self._store.records(without_text=True):
            self.embedder  # noqa: B018  (loaded here, before the workers share it)
            yield row, record

    def _embed(self, entry: tuple[int, Record]) -> tuple[int, np.ndarray] | None:
        row, record = entry
        photo = load_if_unchanged(self._store, self._settings, record)
        return None if photo is None else (row, embed_photos(self.embedder, [photo])[0])
