"""What is timed: each class of the SDK, from JPEG files to results."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from tqdm import tqdm

from benchmarks.accuracy.retrieval import Searcher
from benchmarks.speed.workload import Workload, frames
from export.samples import GATE_TEXTS
from sdk import Embedder, Retriever, Verifier
from sdk.backends.gate import compare
from sdk.backends.select import Request, open_backend
from sdk.bundle.layout import (
    EMBEDDING,
    IMAGE_GRAPH,
    RETRIEVAL,
    VERIFICATION,
)
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError, InputError

FILLED_STORE = "filled.db"
TRACKED_FRAMES = 14  # in one call, so that each includes a search for new objects

# Keyed by job name and batch size. Each call returns only once its results are on the host.
Jobs = dict[tuple[str, int], Callable[[], object]]


@dataclass(frozen=True)
class Setting:
    bundle: Path
    request: Request
    workload: Workload
    batches: Sequence[int]


class Contender(Protocol):
    """An implementation to time. Its constructor loads the model and computes a first result."""

    label: str

    def jobs(self) -> Jobs: ...

    def accuracy(self) -> float | None:
        """The lowest mean cosine of an output to PyTorch's, on the bundle's reference inputs."""


@runtime_checkable
class Retrieving(Protocol):
    def first_hits(self) -> list[str | None]:
        """For each of the workload's queries, the file that comes first."""


def first_hits(setting: Setting, searcher: Searcher) -> list[str | None]:
    return [searcher.search(query)[0].path for query in setting.workload.queries]


def cycling_job(
    files: Sequence[str], count: int, work: Callable[[list[str]], object]
) -> Callable[[], object]:
    supply = itertools.cycle(files)
    return lambda: work(list(itertools.islice(supply, count)))


def image_jobs(setting: Setting, embed: Callable[[list[str]], object]) -> Jobs:
    workload, max_batch = setting.workload, max(setting.batches)
    jobs = {
        ("embed", batch): cycling_job(workload.small, batch, embed) for batch in setting.batches
    }
    return jobs | {("embed 12 MP", max_batch): cycling_job(workload.large, max_batch, embed)}


def retrieval_jobs(setting: Setting, searcher: Searcher) -> Jobs:
    ids = map(str, itertools.count())

    def add(files: list[str]) -> None:
        searcher.add({next(ids): file for file in files})

    search = cycling_job(setting.workload.queries, 1, lambda files: searcher.search(files[0]))
    adding = {
        ("index", batch): cycling_job(setting.workload.small, batch, add)
        for batch in setting.batches
    }
    return {
        ("search", 1): search,
        **adding,
    }  # search first, since indexing fills the store with duplicates


class _Ours:
    label: str

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def accuracy(self) -> float:
        bundle, cosines = Bundle(self._setting.bundle), list[float]()
        for name, graph in bundle.manifest.graphs.items():
            inputs, expected = bundle.reference(name)
            with contextlib.closing(
                open_backend(bundle, name, self._setting.request)[0]
            ) as backend:
                cosines += compare(graph, expected, backend.run(inputs)).mean.values()
        return min(cosines)

    def _name(self, model: Retriever | Embedder | Verifier) -> None:
        self.label = (
            f"embedx, {model.backend.name} {model.backend.device} {model.backend.precision}"
        )


class _Retrieving(_Ours):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        own = tempfile.mkdtemp(dir=setting.workload.folder)
        store = shutil.copy(setting.workload.folder / FILLED_STORE, own)
        self._retriever = Retriever(store, setting.bundle, **vars(setting.request))
        self._retriever.search(setting.workload.queries[0])
        self._name(self._retriever)

    def jobs(self) -> Jobs:
        jobs = retrieval_jobs(self._setting, self._retriever)
        try:
            tracker = self._retriever.tracker()
        except InputError:  # its local features do not allow it
            return jobs
        scenes, clip = frames(self._setting.workload)
        scene, frame = itertools.cycle(scenes), itertools.cycle(clip)
        return {
            ("find all", 1): lambda: self._retriever.find_all(next(scene)),
            ("track", TRACKED_FRAMES): lambda: [
                tracker.update(x) for x in itertools.islice(frame, TRACKED_FRAMES)
            ],
        } | jobs

    def first_hits(self) -> list[str | None]:
        return first_hits(self._setting, self._retriever)


class _Embedding(_Ours):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._embedder = Embedder(setting.bundle, **vars(setting.request))
        self._embedder.embed_images(setting.workload.small[0])
        self._name(self._embedder)

    def jobs(self) -> Jobs:
        array = self._embedder.bundle.reference(IMAGE_GRAPH)[0]["image"][0]
        return image_jobs(self._setting, self._embedder.embed_images) | {
            ("embed array", 1): lambda: self._embedder.embed_images([array]),
            **{
                ("embed text", batch): cycling_job(GATE_TEXTS, batch, self._embedder.embed_texts)
                for batch in self._setting.batches
            },
        }


class _Verifying(_Ours):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._verifier = Verifier(setting.bundle, **vars(setting.request))
        self._verifier.verify(setting.workload.small[0], setting.workload.queries[0])
        self._name(self._verifier)

    def jobs(self) -> Jobs:
        small, model = self._setting.workload.small, self._verifier
        return {("verify", 1): cycling_job(small, 2, lambda pair: model.verify(*pair))} | {
            ("enroll", batch): cycling_job(small, batch, lambda files: model.enroll({"all": files}))
            for batch in self._setting.batches
        }


OURS: dict[str, Callable[[Setting], Contender]] = {
    RETRIEVAL: _Retrieving,
    EMBEDDING: _Embedding,
    VERIFICATION: _Verifying,
}


def fill_store(bundle: Bundle, workload: Workload, threads: int | None) -> None:
    (store := workload.folder / FILLED_STORE).unlink(missing_ok=True)
    bar = tqdm(desc="filling a store", total=len(workload.small), leave=False, disable=None)
    with bar, Retriever(store, bundle.path, threads=threads) as filling:
        if failed := filling.add(workload.small, progress=lambda _: bar.update()).failed:
            raise BackendError(f"the benchmark cannot read its own file {failed[0]}")
