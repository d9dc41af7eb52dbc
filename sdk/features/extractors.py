"""From photos to a global vector and local features each: RootSIFT's, or the network's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
from more_itertools import chunked

from sdk._util.arrays import Arrays
from sdk._util.threads import Pool
from sdk._util.timing import stage
from sdk.backends.base import Backend, finite
from sdk.bundle.settings import RetrievalSettings
from sdk.features.codebook import Quantiser
from sdk.features.graphs import FeatureGraphs
from sdk.features.inputs import image_batch
from sdk.features.local import MIN_IMAGE_SIDE, LocalFeatures, QuantisedFeatures
from sdk.features.sift import Sift
from sdk.preprocess.images import Photo

STORED_KEYPOINTS = 1100  # of SIFT; keeps an image's features, inverted file included, under 32 kB
_MIN_CELL_CONTRAST = 3.0  # grey levels around a cell of the network's feature map


# A query's local features for each rotation tried. All have their positions in the upright image.
Views = list[QuantisedFeatures]
WordScores = dict[int, float]  # by row of the store, best first
ScoreWords = Callable[[Views], WordScores]
Stored = tuple[np.ndarray, list[QuantisedFeatures]]


@dataclass(frozen=True)
class QueryFeatures:
    vector: np.ndarray
    views: Views
    word_scores: WordScores


@dataclass(frozen=True)
class ExtractorParts:
    """What an extractor is made from."""

    network: Backend
    settings: RetrievalSettings
    graphs: FeatureGraphs
    quantise: Quantiser
    quantise_for_store: Quantiser

    def run_network(self, images: np.ndarray, *, details: bool) -> Arrays:
        outputs = self.network.run({"image": images}, details=details)
        finite(outputs["global"])
        return outputs


class Extractor(Protocol):
    """Each call takes at least one photo."""

    def for_store(self, photos: Sequence[Photo], pool: Pool) -> Stored:
        """Each photo's global vector and local features."""

    def for_query(
        self, photos: Sequence[Photo], score_words: ScoreWords, pool: Pool
    ) -> list[QueryFeatures]:
        """`score_words` is called as early as possible, which may be while the network runs."""


ExtractorFactory = Callable[[ExtractorParts], Extractor]


class SiftExtractor:
    """The network gives only the global vector."""

    def __init__(self, parts: ExtractorParts) -> None:
        self._parts, self.sift, self.quantise = parts, Sift(parts.graphs), parts.quantise

    def for_store(self, photos: Sequence[Photo], pool: Pool) -> Stored:
        def local() -> list[QuantisedFeatures]:
            strongest = [features.strongest(STORED_KEYPOINTS) for features in self.sift(photos)]
            return self._parts.quantise_for_store(strongest)

        return pool.both(lambda: self._vectors(photos), local)

    def for_query(
        self, photos: Sequence[Photo], score_words: ScoreWords, pool: Pool
    ) -> list[QueryFeatures]:
        def local() -> list[tuple[Views, WordScores]]:
            return [([view], score_words([view])) for view in self.quantise(self.sift(photos))]

        vectors, found = pool.both(lambda: self._vectors(photos), local)
        return [QueryFeatures(vector, *rest) for vector, rest in zip(vectors, found, strict=True)]

    def _vectors(self, photos: Sequence[Photo]) -> np.ndarray:
        images = image_batch(self._parts.settings, photos)
        return self._parts.run_network(images, details=False)["global"]


class DelgExtractor:
    """The network's attentive local features (Cao, Araujo and Sim, 2020)."""

    def __init__(self, parts: ExtractorParts) -> None:
        self._parts = parts

    def for_store(self, photos: Sequence[Photo], pool: Pool) -> Stored:
        vectors, views = self._extract(photos, self._parts.quantise_for_store, rotations=1)
        return vectors, [view for (view,) in views]

    def for_query(
        self, photos: Sequence[Photo], score_words: ScoreWords, pool: Pool
    ) -> list[QueryFeatures]:
        # DELG descriptors tolerate 45 degrees of rotation, so the query is tried in four.
        vectors, views = self._extract(photos, self._parts.quantise, rotations=4)
        return list(map(QueryFeatures, vectors, views, map(score_words, views)))

    def _extract(
        self, photos: Sequence[Photo], quantise: Quantiser, rotations: int
    ) -> tuple[np.ndarray, list[Views]]:
        upright = image_batch(self._parts.settings, photos)
        images = np.stack(
            [np.rot90(image, turns) for image in upright for turns in range(rotations)]
        )
        outputs = self._parts.run_network(images, details=True)
        views = [
            self._select_keypoints(
                photos[row // rotations].pixels.size,
                image,
                {name: array[row] for name, array in outputs.items()},
                row % rotations,
            )
            for row, image in enumerate(images)
        ]
        return outputs["global"][::rotations], list(chunked(quantise(views), rotations))

    @stage("local features")
    def _select_keypoints(
        self, size: tuple[int, int], image: np.ndarray, outputs: Arrays, turns: int
    ) -> LocalFeatures:
        """`image` is the network's input: a photo of this `size` after `np.rot90(..., turns)`."""
        positions, side = outputs["positions"], len(image)
        # A blank cell's descriptor tells only where it is, so any two blank images would match.
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
        grey -= cv2.GaussianBlur(grey, (0, 0), side / 64)
        variance = cv2.blur(grey * grey, (side // 12, side // 12))
        x, y = np.minimum(positions * side, side - 1).astype(int).T
        keep = outputs["attention"] >= self._parts.settings.attention_threshold
        keep &= (variance[y, x] >= _MIN_CELL_CONTRAST**2) & (min(size) >= MIN_IMAGE_SIDE)
        for _ in range(turns):
            positions = np.column_stack([1 - positions[:, 1], positions[:, 0]])
        return LocalFeatures(size, positions[keep] * size, outputs["descriptors"][keep])
