"""One search call, from its query to its hits: by photos, by a stored image, or by words."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdk._util.threads import Pool
from sdk.features.extractors import QueryFeatures
from sdk.matching.word_matches import Candidate
from sdk.preprocess.images import Photo
from sdk.results import Hit
from sdk.retrieval.grouping import best_hits
from sdk.retrieval.hits import ToOriginal, make_hit
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.ranking import Query, Search, rank, score_words
from sdk.retrieval.text_search import TextQuery
from sdk.retrieval.verification import stored_picture
from sdk.store.base import Record
from sdk.store.filters import Filter
from sdk.store.store import Store


@dataclass(frozen=True)
class Searching:
    store: Store
    model: RetrievalModel
    pool: Pool
    k: int
    where: Filter
    group_by: str | None
    verify: bool

    def by_photos(self, photos: Sequence[Photo], words: TextQuery | None = None) -> list[list[Hit]]:
        by_words = functools.partial(score_words, self.store, self.where)
        extracted, hits = self.model.extractor.for_query(photos, by_words, self.pool), []
        for photo, features in zip(photos, extracted, strict=True):
            hits.append(self._ranked(Query.of_photo(photo, features, words), photo.to_original))
        return hits

    def by_features(
        self, photo: Photo, features: QueryFeatures, words: TextQuery | None
    ) -> list[Hit]:
        scored = replace(features, word_scores=score_words(self.store, self.where, features.views))
        return self._ranked(Query.of_photo(photo, scored, words), photo.to_original)

    def by_stored(self, row: int, record: Record) -> list[Hit] | None:
        """None if the row is gone."""
        model, rows = self.model, np.array([row])
        with self.store.reading([], vectors=None) as reader:
            if not len(vectors := reader.vectors(rows)[1]):
                return None
            stored = Candidate(*reader.locals([row], model.codec.record)[row])
            thumbnail = reader.thumbnails([row]).get(row)
        views = [model.codec.as_query(*stored, model.codebook)]
        features = QueryFeatures(vectors[0], views, score_words(self.store, self.where, views))
        query = Query(features, stored_picture(model, stored, thumbnail), itself=row)
        return self._ranked(query, lambda points: points / stored.size * record.origin.size)

    def by_text(self, words: TextQuery) -> list[Hit]:
        return self._hits(lambda more, k: words.search([*self.where, *more], k), np.asarray)

    def _ranked(self, query: Query, to_original: ToOriginal) -> list[Hit]:
        search = rank(
            self.store, self.model, query, self.where, verify=self.verify, map_=self.pool.each
        )
        return self._hits(search, to_original)

    def _hits(self, search: Search, to_original: ToOriginal) -> list[Hit]:
        return [
            make_hit(
                each.record,
                each.score,
                each.similarity,
                each.probability,
                each.checked.match if each.checked else None,
                to_original,
                verified=bool(each.checked and each.checked.verified),
            )
            for each in best_hits(search, self.k, self.group_by)
        ]
