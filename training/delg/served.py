"""The search that users get, on held-out photos, with global vectors that training supplies."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sdk._util.arrays import Arrays
from sdk._util.threads import Pool
from sdk.backends.base import BackendInfo
from sdk.bundle.settings import RetrievalSettings
from sdk.features.codebook import Codebook
from sdk.features.graphs import FeatureGraphs
from sdk.features.inputs import load_image
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.preprocess.thumbnails import encode_thumbnail
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.ranking import Query, rank, score_words
from sdk.store.base import ModelRecord, Origin, Write
from sdk.store.store import Store


class _NoNetwork:
    """Local features are extracted once, and each search is then given its vectors."""

    batch_size = 1

    def run(self, inputs: Mapping[str, np.ndarray], *, details: bool = True) -> Arrays:
        return {"global": np.ones((len(inputs["image"]), 1), np.float32)}

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Vectors:
    stored: np.ndarray
    queries: np.ndarray


class ServedSearch:
    def __init__(
        self,
        settings: RetrievalSettings,
        codebook: Codebook,
        stored: Sequence[str],
        queries: Sequence[str],
    ) -> None:
        network = _NoNetwork(), BackendInfo("onnxruntime", "cpu", "fp32", "training")
        kind = FEATURE_TYPES["rootsift"]
        self._model = RetrievalModel(settings, kind, codebook, network, FeatureGraphs())
        self._pool = Pool(None)
        self._writes = list(self._pool.ordered_map(self._write, enumerate(stored)))
        self._queries = list(self._pool.ordered_map(self._query, queries))

    def first_hits(self, vectors: Vectors, evidence_weights: Sequence[float]) -> np.ndarray:
        """For each weight and each query, the number of the stored photo that comes first."""
        model, found = self._model, []
        with self._store(vectors.stored) as store:

            def first(number: int) -> int:
                query = self._queries[number]
                scores = score_words(store, [], query.features.views)
                features = replace(
                    query.features, vector=vectors.queries[number], word_scores=scores
                )
                search = rank(store, model, replace(query, features=features), [], verify=True)
                return int(next(search([], 1)).record.id)

            for weight in evidence_weights:
                model.settings = replace(model.settings, evidence_weight=weight)
                found.append(list(self._pool.ordered_map(first, range(len(self._queries)))))
        return np.array(found)

    def _write(self, numbered: tuple[int, str]) -> Write:
        photo, name = load_image(self._model.settings, numbered[1]), str(numbered[0])
        (features,) = self._model.for_store([photo], self._pool)
        origin = Origin(None, None, name, (1, 1))
        return Write(name, origin, features, None, None, thumbnail=encode_thumbnail(photo))

    def _query(self, path: str) -> Query:
        photo = load_image(self._model.settings, path)
        (features,) = self._model.extractor.for_query([photo], lambda _: {}, self._pool)
        return Query.of_photo(photo, features)

    @contextmanager
    def _store(self, vectors: np.ndarray) -> Iterator[Store]:
        with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "held-out.db")) as store:
            store.create(ModelRecord("training", 0, "", "", "rootsift"))
            store.write(
                [
                    replace(write, features=replace(write.features, vector=vector))
                    for write, vector in zip(self._writes, vectors, strict=True)
                    if write.features
                ]
            )
            yield store
