"""What `find_all` and a tracker share: loading a frame, and turning sightings into hits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sdk.errors import InputError
from sdk.features.extractors import SiftExtractor
from sdk.matching import verdict
from sdk.matching.matchers import Map
from sdk.matching.scene import Scene
from sdk.preprocess.images import load_photo
from sdk.preprocess.sources import Channels, ImageSource, in_rgb
from sdk.results import Hit
from sdk.retrieval.finding import Finder, Sighting
from sdk.retrieval.hits import make_hit
from sdk.retrieval.model import RetrievalModel
from sdk.store.base import Record
from sdk.store.filters import Filter
from sdk.store.store import Store

MAX_FRAME_PIXELS = 25_000_000  # a larger frame is reduced to this


@dataclass(frozen=True)
class FrameSearch:
    store: Store
    model: RetrievalModel
    where: Filter
    channels: Channels

    def __post_init__(self) -> None:
        if not isinstance(self.model.extractor, SiftExtractor):
            raise InputError(
                f"{self.store.name} holds DELG's local features, which have no scale or "
                "orientation to place objects by; make a store for this with "
                "`embedx store reembed STORE NEW --local-features rootsift`"
            )

    def load(self, image: ImageSource) -> Scene:
        image = in_rgb(image, self.channels)
        is_rgb = isinstance(image, np.ndarray) and image.shape[2:] == (3,)
        if is_rgb and 0 < math.prod(image.shape[:2]) <= MAX_FRAME_PIXELS:
            return Scene(image)
        photo = load_photo(image, max_pixels=MAX_FRAME_PIXELS)
        return Scene(np.asarray(photo.pixels), photo.original_size)

    def find_all(self, image: ImageSource, map_: Map) -> list[Hit]:
        found = self.finder(scene := self.load(image), map_).find()
        return self.hits(scene, sorted(found, key=lambda each: -each.score))

    def finder(self, scene: Scene, map_: Map) -> Finder:
        return Finder(self.store, self.model, self.where, scene, map_)

    def records(self, rows: Iterable[int]) -> dict[int, Record]:
        """Of those that are still stored, and still pass the filter."""
        with self.store.reading(self.where, vectors=None) as reader:
            return reader.records(reader.present(np.fromiter(rows, np.int64)).tolist())

    def hits(
        self, scene: Scene, sightings: Sequence[Sighting], tracks: Sequence[int] = ()
    ) -> list[Hit]:
        records = self.records(each.row for each in sightings)
        return [
            make_hit(
                records[each.row],
                score=(probability := verdict.probability(each.score)),
                similarity=0.0,
                probability=probability,
                match=each.match,
                to_original=scene.to_original,
                verified=True,
                track=tracks[number] if tracks else None,
            )
            for number, each in enumerate(sightings)
            if each.row in records
        ]
