"""faiss's inverted lists of 8-bit vectors, which choose their own size and reach."""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from sdk.files import replacing

Pages = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]  # all rows, with their vectors

_SAMPLES_PER_LIST = 50
_TRIAL_QUERIES = 300
_TRIAL_NEIGHBOURS = 10
_RECALL = 0.975  # for stored vectors as queries; others lie further from their neighbours
_FEWEST_PROBES = 8


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A query is too small to share out, and OpenMP's threads would hang a forked child."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


class Ivf:
    def __init__(self, centroids: np.ndarray, ranges: np.ndarray, trained_at: int) -> None:
        self._centroids, self._ranges, self.trained_at = centroids, ranges, trained_at
        lists, dimensions = centroids.shape
        if ranges.shape != (2, dimensions):
            raise ValueError("the ranges do not fit the centroids")
        self.probes = lists
        quantiser = faiss.IndexFlatIP(dimensions)
        quantiser.add(centroids)
        kind, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        self.index: Any = faiss.IndexIVFScalarQuantizer(
            quantiser, dimensions, lists, kind, metric, False
        )
        faiss.copy_array_to_vector(ranges.ravel(), self.index.sq.trained)
        self.index.is_trained = True

    @classmethod
    @_one_thread()
    def build(cls, pages: Pages, count: int) -> Ivf:
        """Two passes: one for a sample, one to fill the lists and find the trial's true answers."""
        lists, rng = round(math.sqrt(count)), np.random.default_rng(0)
        share = _SAMPLES_PER_LIST * lists / count
        sample = np.vstack([vectors[rng.random(len(vectors)) < share] for _, vectors in pages()])
        means = faiss.Kmeans(
            sample.shape[1],
            min(lists, len(sample)),
            niter=10,
            spherical=True,
            min_points_per_centroid=1,
        )
        means.train(sample)
        ranges = np.stack([sample.min(axis=0), np.ptp(sample, axis=0) + np.float32(1e-6)])
        built = cls(np.asarray(means.centroids), ranges, count)
        queries = sample[rng.permutation(len(sample))[:_TRIAL_QUERIES]]
        truth = faiss.ResultHeap(len(queries), _TRIAL_NEIGHBOURS + 1, keep_max=True)
        for rows, vectors in pages():
            built.add(rows, vectors)
            cosines, places = faiss.knn(queries, vectors, truth.k, faiss.METRIC_INNER_PRODUCT)
            truth.add_result(cosines, rows[places])
        truth.finalize()
        built._choose_probes(queries, truth.I[:, 1:])  # the first is the query itself
        return built

    @_one_thread()
    def add(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        self.index.add_with_ids(vectors, rows)

    @_one_thread()
    def remove(self, rows: np.ndarray) -> None:
        self.index.remove_ids(faiss.IDSelectorBatch(rows))

    @_one_thread()
    def search(self, vector: np.ndarray, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """Reaches further as a filter narrows, and until it has `count` rows or has seen all."""
        count, probes = min(count, max(self.index.ntotal, 1)), float(self.probes)
        settings = faiss.SearchParametersIVF()
        if allowed is not None:
            marked = np.zeros(allowed.max(initial=0) + 1, bool)
            marked[allowed] = True
            bitmap = np.packbits(marked, bitorder="little")
            # Named, since faiss holds only pointers to them.
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            settings.sel = selector
            probes *= max(1, self.index.ntotal / max(len(allowed), 1))
        while True:
            settings.nprobe = min(math.ceil(probes), self.index.nlist)
            rows = self.index.search(vector[None], count, params=settings)[1][0]
            if rows[-1] >= 0 or settings.nprobe == self.index.nlist:
                return rows[rows >= 0]
            probes *= 4

    def save(self, path: Path, notes: Any) -> None:
        """As plain arrays in a zip file, which has checksums and does not depend on faiss."""
        lists = self.index.invlists
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            shape = self._centroids.shape
            archive.writestr("notes", json.dumps([notes, shape, self.trained_at, self.probes]))
            archive.writestr("centroids", self._centroids.tobytes())
            archive.writestr("ranges", self._ranges.tobytes())
            for number in range(lists.nlist):
                if size := lists.list_size(number):
                    rows = faiss.rev_swig_ptr(lists.get_ids(number), size)
                    codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size)
                    archive.writestr(str(number), rows.tobytes() + codes.tobytes())
                else:
                    archive.writestr(str(number), b"")

    @classmethod
    def load(cls, path: Path) -> tuple[Ivf, Any]:
        with zipfile.ZipFile(path) as archive:
            notes, (lists, dimensions), trained_at, probes = json.loads(archive.read("notes"))
            centroids, ranges = (
                np.frombuffer(archive.read(name), np.float32).reshape(length, dimensions)
                for name, length in (("centroids", lists), ("ranges", 2))
            )
            loaded = cls(centroids, ranges, trained_at)
            loaded.probes = max(1, probes)
            for number in range(lists):
                data = archive.read(str(number))
                if size := len(data) // (8 + dimensions):
                    rows = np.frombuffer(data, np.int64, size)
                    codes = np.frombuffer(data, np.uint8, offset=8 * size)
                    pointers = faiss.swig_ptr(rows), faiss.swig_ptr(codes)
                    loaded.index.invlists.add_entries(number, size, *pointers)
                    loaded.index.ntotal += size
        return loaded, notes

    def _choose_probes(self, queries: np.ndarray, truth: np.ndarray) -> None:
        """The fewest lists, nearest first, that hold nearly all of a query's true neighbours."""
        lists = self.index.invlists
        order = self.index.quantizer.search(queries, lists.nlist)[1]
        place_of_list = np.argsort(order, axis=1)
        needed = np.zeros(truth.shape)
        for number in range(lists.nlist):
            if size := lists.list_size(number):
                is_here = np.isin(truth, faiss.rev_swig_ptr(lists.get_ids(number), size))
                needed += is_here * (place_of_list[:, number, None] + 1)
        self.probes = max(_FEWEST_PROBES, math.ceil(np.quantile(needed, _RECALL)))
