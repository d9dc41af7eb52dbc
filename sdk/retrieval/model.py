"""A loaded retrieval model: its network, its kind of local features, and their graphs."""

from __future__ import annotations

from collections.abc import Sequence

from sdk._util.threads import Pool
from sdk.backends.base import Backend, BackendInfo
from sdk.backends.select import Request, open_backend
from sdk.bundle.layout import RETRIEVAL_GRAPH
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import RetrievalSettings
from sdk.errors import InputError
from sdk.features.codebook import Codebook, Quantiser
from sdk.features.extractors import ExtractorParts
from sdk.features.graphs import WORD_GRAPH, FeatureGraphs
from sdk.matching.feature_types import FEATURE_TYPES, FeatureType
from sdk.matching.matchers import MatcherParts
from sdk.matching.verdict import AppearanceCheck
from sdk.preprocess.images import Photo
from sdk.store.base import StoredFeatures


class RetrievalModel:
    def __init__(
        self,
        settings: RetrievalSettings,
        kind: FeatureType,
        codebook: Codebook,
        network: tuple[Backend, BackendInfo],
        graphs: FeatureGraphs,
    ) -> None:
        self.settings, self.codec, self.codebook = settings, kind.codec, codebook
        (self._network, self.backend), self._graphs = network, graphs
        self.batch_size = self._network.batch_size
        quantisers = Quantiser(codebook, graphs), Quantiser(codebook, graphs, WORD_GRAPH)
        self.extractor = kind.extractor(
            ExtractorParts(self._network, settings, graphs, *quantisers)
        )
        self.matcher = kind.matcher(MatcherParts(kind.codec, codebook, graphs, settings.image_side))
        self.appearance = AppearanceCheck(graphs)

    @classmethod
    def open(cls, bundle: Bundle, local_features: str, request: Request) -> RetrievalModel:
        manifest, kind = bundle.manifest, FEATURE_TYPES[local_features]
        if kind.from_network and "descriptors" not in manifest.graphs[RETRIEVAL_GRAPH].outputs:
            raise InputError(f"{manifest.name} has no {local_features} features; use rootsift")
        settings = manifest.settings_as(RetrievalSettings)
        codebook = Codebook.read(bundle, kind.codebook)
        network = open_backend(
            bundle,
            RETRIEVAL_GRAPH,
            request,
            details=kind.from_network,
            paired=not kind.from_network,
        )
        return cls(settings, kind, codebook, network, FeatureGraphs(bundle, network[1]))

    def for_store(self, photos: Sequence[Photo], pool: Pool) -> list[StoredFeatures]:
        if not photos:
            return []
        stored = []
        for vector, local in zip(*self.extractor.for_store(photos, pool), strict=True):
            data = self.codec.encode(local).tobytes()
            stored.append(StoredFeatures(vector, local.features.size, data, self.codec.bag(data)))
        return stored

    def close(self) -> None:
        self._graphs.close()
        self._network.close()
