"""A faiss IVF index with 8-bit scalar quantisation, sqrt(n) lists and adaptive nprobe.

Each query probes the lists whose probe distance (see `Ivf._probe_distance`) is within a threshold.
The threshold is tuned at build time to reach a target recall.
"""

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

from sdk._util.files import replacing

Pages = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]  # all rows, with their vectors

_SAMPLES_PER_LIST = 50
_TUNING_QUERIES = 500
_TUNING_NEIGHBOURS = 10
_TARGET_RECALL = 0.96  # on the tuning queries, which are stored vectors
_MIN_NPROBE = 8


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Run faiss on one thread: a query is too small to split, and OpenMP hangs a forked child."""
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
        self.probe_threshold = math.inf
        self._sqrt_rank = np.sqrt(np.arange(lists, dtype=np.float32))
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
        """Build in two passes: sample and train, then add all vectors and find the ground truth."""
        lists, rng = round(math.sqrt(count)), np.random.default_rng(0)
        fraction = _SAMPLES_PER_LIST * lists / count
        sample = np.vstack([vectors[rng.random(len(vectors)) < fraction] for _, vectors in pages()])
        kmeans = faiss.Kmeans(
            sample.shape[1],
            min(lists, len(sample)),
            niter=10,
            spherical=True,
            min_points_per_centroid=1,
        )
        kmeans.train(sample)
        ranges = np.stack([sample.min(axis=0), np.ptp(sample, axis=0) + np.float32(1e-6)])
        built = cls(np.asarray(kmeans.centroids), ranges, count)
        queries = sample[rng.permutation(len(sample))[:_TUNING_QUERIES]]
        ground_truth = faiss.ResultHeap(len(queries), _TUNING_NEIGHBOURS + 1, keep_max=True)
        for rows, vectors in pages():
            built.add(rows, vectors)
            cosines, indices = faiss.knn(
                queries, vectors, ground_truth.k, faiss.METRIC_INNER_PRODUCT
            )
            ground_truth.add_result(cosines, rows[indices])
        ground_truth.finalize()
        built._tune_probe_threshold(queries, ground_truth.I[:, 1:])  # the first is the query itself
        return built

    @_one_thread()
    def add(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        self.index.add_with_ids(vectors, rows)

    @_one_thread()
    def remove(self, rows: np.ndarray) -> None:
        self.index.remove_ids(faiss.IDSelectorBatch(rows))

    @_one_thread()
    def search(self, vector: np.ndarray, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """The approximate `count` nearest rows, among `allowed` if that is given.

        nprobe grows as the filter gets more selective, and then until `count` rows are found or
        every list has been probed.
        """
        count = min(count, max(self.index.ntotal, 1))
        vector = np.ascontiguousarray(vector, np.float32)
        lists = np.argsort(-(cosines := self._centroids @ vector))
        cosines = cosines[lists]
        within = np.count_nonzero(self._probe_distance(cosines) <= self.probe_threshold)
        nprobe = max(float(within), _MIN_NPROBE)
        settings = faiss.SearchParametersIVF()
        if allowed is not None:
            marked = np.zeros(allowed.max(initial=0) + 1, bool)
            marked[allowed] = True
            bitmap = np.packbits(marked, bitorder="little")
            # Keep both in variables: faiss holds only raw pointers to them.
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            settings.sel = selector
            nprobe *= max(1, self.index.ntotal / max(len(allowed), 1))
        scores, rows = np.empty(count, np.float32), np.empty(count, np.int64)
        query, *arrays = map(faiss.swig_ptr, (vector, lists, cosines, scores, rows))
        while True:
            settings.nprobe = min(math.ceil(nprobe), self.index.nlist)
            # The C entry point, because the Python wrapper takes no search parameters.
            self.index.search_preassigned_c(1, query, count, *arrays, False, settings)
            if rows[-1] >= 0 or settings.nprobe == self.index.nlist:
                return rows[rows >= 0]
            nprobe *= 4

    def save(self, path: Path, notes: Any, mode: int) -> None:
        """Save as plain arrays in a zip file, which has checksums.

        Not `faiss.write_index`: its reader trusts the sizes in a file, so a bad one can crash
        the process, and this file may have come with a store from elsewhere.
        """
        lists = self.index.invlists
        with replacing(path, mode) as file, zipfile.ZipFile(file, "w") as archive:
            shape = self._centroids.shape
            archive.writestr(
                "notes", json.dumps([notes, shape, self.trained_at, self.probe_threshold])
            )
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
            notes, (lists, dimensions), trained_at, probe_threshold = json.loads(
                archive.read("notes")
            )
            centroids, ranges = (
                np.frombuffer(archive.read(name), np.float32).reshape(length, dimensions)
                for name, length in (("centroids", lists), ("ranges", 2))
            )
            loaded = cls(centroids, ranges, trained_at)
            loaded.probe_threshold = probe_threshold
            for number in range(lists):
                data = archive.read(str(number))
                if size := len(data) // (8 + dimensions):
                    rows = np.frombuffer(data, np.int64, size)
                    codes = np.frombuffer(data, np.uint8, offset=8 * size)
                    pointers = faiss.swig_ptr(rows), faiss.swig_ptr(codes)
                    loaded.index.invlists.add_entries(number, size, *pointers)
                    loaded.index.ntotal += size
        return loaded, notes

    def _probe_distance(self, descending: np.ndarray) -> np.ndarray:
        """For each list: the gap from the best centroid's cosine to its own, times sqrt(its rank).

        `descending` holds the query's cosines to the centroids, sorted. A query that is close to
        only one centroid has large gaps, so it probes few lists.
        """
        return (descending[..., :1] - descending) * self._sqrt_rank

    def _tune_probe_threshold(self, queries: np.ndarray, ground_truth: np.ndarray) -> None:
        """Set the smallest threshold that reaches the target recall on `queries`."""
        lists, needed = self.index.invlists, np.zeros(ground_truth.shape)
        cosines, order = self.index.quantizer.search(queries, lists.nlist)
        distances = np.take_along_axis(self._probe_distance(cosines), np.argsort(order), axis=1)
        for number in range(lists.nlist):
            if size := lists.list_size(number):
                is_in_list = np.isin(ground_truth, faiss.rev_swig_ptr(lists.get_ids(number), size))
                needed += is_in_list * distances[:, number, None]
        self.probe_threshold = float(np.quantile(needed, _TARGET_RECALL))
