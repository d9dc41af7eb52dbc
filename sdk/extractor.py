"""From photos to the features that are stored and searched with."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from sdk.backends.base import Backend, finite
from sdk.bundle import Arrays, Bundle
from sdk.codebook import Bag, Codebook
from sdk.geometry import LocalFeatures
from sdk.images import Photo
from sdk.local import (
    KINDS,
    QUERY_POINTS,
    STORED_POINTS,
    STORED_SAMPLING,
    LocalCoder,
    attentive,
    root_sift,
)
from sdk.screening import QueryWords

GRAPH = "delg"


def codebook_file(source: str) -> str:
    return f"codebook.{source}.npz"


@dataclass(frozen=True)
class StoredFeatures:
    vector: np.ndarray
    size: tuple[int, int]  # of the working copy
    local: bytes
    bag: Bag


@dataclass(frozen=True)
class QueryFeatures:
    vector: np.ndarray
    views: list[LocalFeatures]  # one per turn tried, all with positions in the upright query
    bag: Bag
    words: QueryWords | None


class Extractor:
    def __init__(self, bundle: Bundle, backend: Backend, local_features: str) -> None:
        settings, kind = bundle.manifest.settings, KINDS[local_features]
        self.backend = backend
        self.working_side: int = settings["working_side"]
        codebook = Codebook.from_arrays(bundle.arrays(codebook_file(kind.source)))
        self.coder = LocalCoder(kind, codebook)
        self._side: int = settings["image_side"]
        self._threshold: float = settings["attention_threshold"]
        self._uses_sift = kind.source == "rootsift"

    def for_store(self, photos: Sequence[Photo]) -> list[StoredFeatures]:
        inputs = [photo.squashed(self._side) for photo in photos]
        features = []
        for photo, pixels, outputs in zip(photos, inputs, self._run(inputs), strict=True):
            if self._uses_sift:
                local = root_sift(photo, STORED_POINTS, STORED_SAMPLING)
            else:
                local = attentive(photo, pixels, outputs, self._threshold)
            features.append(StoredFeatures(outputs["global"], local.size, *self.coder.pack(local)))
        return features

    def for_query(self, photo: Photo, pool: Executor) -> QueryFeatures:
        if self._uses_sift:
            local = pool.submit(lambda: self.coder.for_query([root_sift(photo, QUERY_POINTS)]))
            (seen,) = pool.submit(lambda: self._run([photo.squashed(self._side)])).result()
            return QueryFeatures(seen["global"], *local.result())
        # The network's features bear 45 degrees, so four turns cover the circle.
        upright = photo.squashed(self._side)
        inputs = [np.ascontiguousarray(np.rot90(upright, turns)) for turns in range(4)]
        outputs = self._run(inputs)
        views = [attentive(photo, inputs[t], outputs[t], self._threshold, t) for t in range(4)]
        return QueryFeatures(outputs[0]["global"], *self.coder.for_query(views))

    def _run(self, inputs: list[np.ndarray]) -> list[Arrays]:
        if not inputs:
            return []
        outputs = self.backend.run({"image": np.stack(inputs)}, details=not self._uses_sift)
        finite(outputs["global"])
        return [{name: rows[i] for name, rows in outputs.items()} for i in range(len(inputs))]
