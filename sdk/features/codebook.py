"""Visual words with Hamming embedding (Jégou, Douze and Schmid, 2008): a descriptor in 10 bytes.

A descriptor is projected to 64 dimensions. Each half picks one of 256 centroids, a product
quantiser that makes 65,536 words from a small table. The signs of the residual are its signature.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdk._util.arrays import padded, unpack_bits
from sdk._util.timing import stage
from sdk.bundle.layout import codebook_file
from sdk.bundle.reader import Bundle
from sdk.features.graphs import WORDS_GRAPH, FeatureGraphs
from sdk.features.local import LocalFeatures, QuantisedFeatures

BITS = 64
CENTROIDS = 256


@dataclass(frozen=True)
class Codebook:
    mean: np.ndarray  # (128,)
    projection: np.ndarray  # (128, 64)
    centroids: np.ndarray  # (2, 256, 32)
    steps: np.ndarray  # (64,) the mean size of a residual

    @classmethod
    def read(cls, bundle: Bundle, name: str) -> Codebook:
        return cls.from_arrays(bundle.arrays(codebook_file(name)))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Codebook:
        return cls(**{part: array.astype(np.float32) for part, array in arrays.items()})

    def centres(self, words: np.ndarray) -> np.ndarray:
        return np.hstack([self.centroids[0][words >> 8], self.centroids[1][words & 255]])

    def decode(self, words: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """About the projected descriptors that got these words and signatures."""
        return self.centres(words) + (unpack_bits(signatures).view(np.int8) * 2 - 1) * self.steps

    def graph_inputs(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        """For the words graph, which takes the codebook as an input and so serves every model."""
        parts = {"mean": self.mean, "projection": self.projection, "centroids": self.centroids}
        repeated = {n: np.broadcast_to(x, (len(blocks), *x.shape)) for n, x in parts.items()}
        return {"descriptors": blocks, **repeated}


class Quantiser:
    """Assigns descriptors to a codebook's words, in one of the built-in graphs."""

    def __init__(self, codebook: Codebook, graphs: FeatureGraphs, graph: str = WORDS_GRAPH) -> None:
        self._codebook, self._graphs, self._graph = codebook, graphs, graph
        self._block = graphs.specs[graph].inputs["descriptors"].shape
        graphs.prepare(graph)

    @stage("local features")
    def __call__(self, images: Sequence[LocalFeatures]) -> list[QuantisedFeatures]:
        if not images:
            return []
        descriptors, rows = np.vstack([image.descriptors for image in images]), self._block[0]
        blocks = padded(descriptors, rows * math.ceil(len(descriptors) / rows))
        inputs = self._codebook.graph_inputs(blocks.reshape(-1, *self._block))
        outputs = self._graphs[self._graph].run(inputs)
        projected, words, signatures = (
            outputs[name].reshape(-1, *outputs[name].shape[2:])
            for name in ("projected", "words", "signatures")
        )
        # A signature comes as four 16-bit parts, since an engine's outputs cannot be uint64.
        columns = projected, words.astype(np.uint16), signatures.astype("<u2").view("<u8")[..., 0]
        ends = np.cumsum([len(image) for image in images])
        return [
            QuantisedFeatures(image, *(column[end - len(image) : end] for column in columns))
            for image, end in zip(images, ends, strict=True)
        ]
