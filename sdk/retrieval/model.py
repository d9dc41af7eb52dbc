"""A loaded retrieval model: its network, its kind of local features, and their graphs."""

from __future__ import annotations

from collections.abc import Sequence

from sdk.backends.select import Request, open_backend
from sdk.bundle.layout import RETRIEVAL_GRAPH
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import RetrievalSettings
from sdk.errors import InputError
from sdk.features.codebook import Codebook, Quantiser
from sdk.features.extractors import ExtractorParts
from sdk.features.graphs import FeatureGraphs
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.matching.matchers import MatcherParts
from sdk.matching.verdict import AppearanceCheck
from sdk.preprocess.images import Photo
from sdk.store.base import StoredFeatures


class RetrievalModel:
    def __init__(self, bundle: Bundle, local_features: str, request: Request) -> None:
        self.settings, kind = (
            bundle.manifest.settings_as(RetrievalSettings),
            FEATURE_TYPES[local_features],
        )
        if (
            kind.from_network
            and "descriptors" not in bundle.manifest.graphs[RETRIEVAL_GRAPH].outputs
        ):
            raise InputError(
                f"{bundle.manifest.name} has no {local_features} features; use rootsift"
            )
        self.codec = kind.codec
        self.codebook = codebook = Codebook.read(bundle, kind.codebook)
        self._network, self.backend = open_backend(
            bundle, RETRIEVAL_GRAPH, request, details=kind.from_network
        )
        self.batch_size = self._network.batch_size
        self._graphs = graphs = FeatureGraphs(bundle, self.backend)
        parts = ExtractorParts(self._network, self.settings, graphs, Quantiser(codebook, graphs))
        self.extractor = kind.extractor(parts)
        self.matcher = kind.matcher(MatcherParts(kind.codec, codebook, graphs))
        self.appearance = AppearanceCheck(graphs)

    def for_store(self, photos: Sequence[Photo]) -> list[StoredFeatures]:
        if not photos:
            return []
        stored = []
        for vector, local in zip(*self.extractor.for_store(photos), strict=True):
            data = self.codec.encode(local).tobytes()
            stored.append(StoredFeatures(vector, local.features.size, data, self.codec.bag(data)))
        return stored

    def close(self) -> None:
        self._graphs.close()
        self._network.close()
