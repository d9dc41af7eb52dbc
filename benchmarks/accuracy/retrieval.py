"""Retrieval accuracy, through the same `add` and `search` that an application calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from benchmarks.accuracy.datasets import Dataset, Query
from sdk import AddReport, Hit, InputError
from sdk.matching.geometry import corners, project
from sdk.preprocess.images import load_photo

Figures = dict[str, float]
Table = dict[str, Figures]  # a row's name -> its figures

_PREFIX, _KEY = "eval:", "eval path"
SURE = 0.9  # a first hit with this probability should be right nine times in ten
OUTLINE_TOLERANCE = 0.03  # of the query's diagonal


class Searcher(Protocol):
    def add(self, images: Any, metadata: Any = None, *, progress: Any = None) -> AddReport: ...

    def search(
        self, image: Any, k: int = 10, *, where: Any = None, box: Any = None
    ) -> list[Hit]: ...


def average_precision(
    ranking: Sequence[str], answers: Collection[str], ignored: Collection[str] = ()
) -> float:
    """By trapezoids, as the Oxford and Holidays protocols have it."""
    kept = [name for name in ranking if name not in ignored]
    ranks = [rank for rank, name in enumerate(kept) if name in answers]
    heights = [(j / rank if rank else 1) + (j + 1) / (rank + 1) for j, rank in enumerate(ranks)]
    return sum(heights) / 2 / len(answers)


def evaluate(searcher: Searcher, dataset: Dataset, *, verdicts: bool = True) -> Table:
    """Rows for all queries, for each part of them, and for the global vectors alone."""
    gallery = dataset.gallery
    everything = index_gallery(searcher, gallery)
    rows: dict[str, list[Figures]] = {"all": []}
    plain = []
    for query in tqdm(dataset.queries, "searching", disable=None):
        hits = searcher.search(query.path, len(gallery), where=everything, box=query.box)
        figures = _score(dataset.protocol, query, _paths(hits))
        if verdicts and dataset.protocol == "folders":
            figures |= _trust(searcher, gallery, query, hits)
        if verdicts and dataset.protocol in ("folders", "revisited"):
            figures |= _sureness(query, hits)
        for row in dict.fromkeys(filter(None, ["all", query.part, query.half])):
            rows.setdefault(row, []).append(figures)
        by_cosine = sorted(hits, key=lambda hit: -hit.similarity)
        plain.append(_score(dataset.protocol, query, _paths(by_cosine)))
    return {name: _mean(scores) for name, scores in (rows | {"global only": plain}).items()}


def evaluate_outlines(searcher: Searcher, pairs: list[tuple[Path, Path, np.ndarray]]) -> Table:
    """How many outlines have a mean corner error within the tolerance."""
    gallery = sorted({str(first) for first, _, _ in pairs})
    everything = index_gallery(searcher, gallery)
    table: Table = {"all": {"pairs": 0, "within 3%": 0}}
    for first, other, homography in tqdm(pairs, "searching", disable=None):
        hits = searcher.search(other, len(gallery), where=everything)
        hit = next(hit for hit in hits if hit.path == str(first))
        error = np.inf
        if hit.outline is not None:
            truth = project(homography, corners(hit.size))
            error = np.linalg.norm(hit.outline - truth, axis=1).mean()
        diagonal = np.hypot(*load_photo(other).pixels.size)
        for name in ("all", first.parent.name):
            row = table.setdefault(name, {"pairs": 0, "within 3%": 0})
            row["pairs"] += 1
            row["within 3%"] += int(error <= OUTLINE_TOLERANCE * diagonal)
    return table


def index_gallery(searcher: Searcher, gallery: list[str]) -> dict[str, list[str]]:
    """Returns the filter that leaves only these, since a store that is reused may hold more."""
    # Under ids of their own, so that a user's store keeps its entries for these files as they are.
    images = {_PREFIX + path: path for path in gallery}
    metadata = {_PREFIX + path: {_KEY: path} for path in gallery}
    with tqdm(desc="indexing", total=len(gallery), disable=None) as bar:
        report = searcher.add(images, metadata, progress=lambda _: bar.update())
    if report.failed:
        raise InputError(
            f"{report.failed[0]}; a benchmark needs all its photos, so mend or remove it"
        )
    return {_KEY: gallery}


def _paths(hits: list[Hit]) -> list[str]:
    return [str(hit.path) for hit in hits]


def _score(protocol: str, query: Query, ranking: list[str]) -> Figures:
    """A query with no answer under a measure is left out of that measure."""
    if not query.answers:
        return {}
    precision = 100 * average_precision(ranking, query.answers, query.ignored)
    if protocol == "revisited":
        figures = {"mAP medium": precision}
        if query.hard:
            ignored = query.ignored | (query.answers - query.hard)
            figures["mAP hard"] = 100 * average_precision(ranking, query.hard, ignored)
        return figures
    if protocol == "ukbench":
        return {"N-S score": len(query.answers.intersection(ranking[:4]))}
    first = next(name for name in ranking if name not in query.ignored)
    return {"top-1": 100 * (first in query.answers), "mAP": precision}


def _trust(searcher: Searcher, gallery: list[str], query: Query, hits: list[Hit]) -> Figures:
    """Is the right image verified? Is any, once the right ones are taken away or there are none?"""
    if not query.answers:
        return {"absent verified": 100.0 * any(hit.verified for hit in hits)}
    others = [path for path in gallery if path not in query.answers]
    without = searcher.search(query.path, len(gallery), where={_KEY: others})
    first = hits[0]
    figures = {
        "right verified": any(hit.verified for hit in hits if hit.path in query.answers),
        "another verified": any(hit.verified for hit in without),
        "first right and verified": first.path in query.answers and first.verified,
        "other first verified": any(hit.verified for hit in without[:1]),
    }
    return {name: 100.0 * value for name, value in figures.items()}


def _sureness(query: Query, hits: list[Hit]) -> Figures:
    first = next(hit for hit in hits if hit.path not in query.ignored)
    if (first.probability or 0) < SURE:
        return {"sure": 0.0}
    return {"sure": 100.0, "sure and right": 100.0 * (first.path in query.answers)}


def _mean(scores: list[Figures]) -> Figures:
    names = dict.fromkeys(name for figures in scores for name in figures)
    means = {name: float(np.mean([f[name] for f in scores if name in f])) for name in names}
    return {"queries": len(scores), **means}
