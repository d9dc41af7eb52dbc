"""A store at scale, on synthetic images: `python -m benchmarks.scale --help`.

Each command fills its stores once, and measures again whenever it is repeated.
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
from more_itertools import chunked
from tqdm import tqdm

from benchmarks.speed.measuring import peak_megabytes
from benchmarks.synthetic import Synthesiser
from sdk import Retriever
from sdk._util.arrays import unit_rows
from sdk._util.files import image_files
from sdk._util.machine import thread_budget
from sdk.features.codecs import SiftCodec
from sdk.preprocess.images import load_photo
from sdk.store.base import Record, Write
from sdk.store.copying import image_pages
from sdk.store.schema import as_record
from sdk.store.store import Store

_BAG_OF = SiftCodec().bag
_QUERIES = 200
_WINDOW = 8192  # images: one full cycle of sealing and merging segments
_PATH = click.Path(path_type=Path)


@click.group()
def main() -> None:
    """REAL are stores of real photos, with RootSIFT, from which images are synthesised."""


def _read(stores: Iterable[Path]) -> list[Write]:
    return [
        image for path in stores for _, page in image_pages(Store(path), _BAG_OF) for image in page
    ]


def _synthesiser(real: list[Write]) -> Synthesiser:
    features = [image.features for image in real if image.features]
    return Synthesiser(features, [image.thumbnail for image in real if image.thumbnail])


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _in_new_process(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


@main.command()
@click.argument("out", type=_PATH)
@click.argument("real", type=_PATH, nargs=-1, required=True)
@click.option("--count", default=1_000_000)
def vectors(out: Path, real: tuple[Path, ...], count: int) -> None:
    """Benchmark global vectors alone. The queries are real vectors held out from synthesis."""
    features = [image.features for image in _read(real) if image.features]
    order = np.random.default_rng(1).permutation(len(features))
    queries = unit_rows(np.stack([features[i].vector for i in order[:_QUERIES]]))
    maker = Synthesiser([features[i] for i in order[_QUERIES:]])
    if not (answers := out.with_suffix(".truth.npz")).exists():
        store = Store(out)
        store.create(Store(real[0]).existing_model())
        cosines, numbers = np.zeros((_QUERIES, 0)), np.zeros((_QUERIES, 0), int)
        made = tqdm(itertools.islice(maker.images(with_points=False), count), total=count)
        for page, writes in enumerate(chunked(made, _WINDOW)):
            store.write(writes)
            stored = np.stack([write.features.vector for write in writes if write.features])
            new = np.tile(page * _WINDOW + np.arange(len(writes)), (_QUERIES, 1))
            cosines, numbers = np.hstack([cosines, queries @ stored.T]), np.hstack([numbers, new])
            best = np.argpartition(-cosines, 10)[:, :10]
            cosines, numbers = (np.take_along_axis(x, best, axis=1) for x in (cosines, numbers))
        np.savez(answers, cosines=cosines, numbers=numbers)
        print("building the index: {:.0f} s, {:.0f} MB".format(*_in_new_process(_opened, out)))
    truth = np.load(answers)
    among_real = np.sort(queries @ maker.real_vectors.T)[:, -10:]
    for name, top in (("real", among_real), ("synthetic", np.sort(truth["cosines"]))):
        print(f"a query's 1st and 10th {name} neighbours: {top[:, [-1, 0]].mean(axis=0).round(3)}")
    print(
        "reopening, to the first result: {:.1f} s, {:.0f} MB".format(*_in_new_process(_opened, out))
    )
    _in_new_process(_shortlist, out, queries, truth["numbers"])


def _opened(path: Path) -> tuple[float, float]:
    def first() -> None:
        with Store(path) as store:
            _, (image, *_) = next(image_pages(store, _BAG_OF))
            with store.reading([]) as reader:
                assert image.features and reader.nearest(unit_rows(image.features.vector), 10)

    return _seconds(first), peak_megabytes()


def _shortlist(path: Path, queries: np.ndarray, truth: np.ndarray) -> None:
    import faiss

    store = Store(path)

    def ours(query: np.ndarray, count: int = 10) -> list[int]:
        with store.reading([]) as reader:
            return reader.shortlist(query, count).tolist()

    def bare(probes: int, query: np.ndarray, count: int = 10) -> list[int]:
        settings = faiss.SearchParametersIVF()
        settings.nprobe = probes
        return ivf.index.search(query[None], count, params=settings)[1][0].tolist()

    def recall(search: Callable[[np.ndarray], list[int]]) -> float:
        found = [search(query) for query in queries]
        with store.reading([]) as reader:
            ids = [{record.id for record in reader.records(rows).values()} for rows in found]
        pairs = zip(ids, truth, strict=True)
        return float(np.mean([f"made up {n}" in got for got, right in pairs for n in right]))

    ivf = store.index().vectors  # type: ignore[attr-defined]
    faiss.omp_set_num_threads(1)
    searches: dict[str, Callable[..., list[int]]] = {"the store": ours}
    reached, probes = recall(ours), 1
    max_probes = ivf.index.nlist // 16  # without rescoring, faiss may never reach the target recall
    for goal in sorted({min(0.95, reached), reached}):
        while probes < max_probes and recall(partial(bare, probes)) < goal:
            probes = int(probes * 1.05) + 1
        searches[f"bare faiss, {probes} of {ivf.index.nlist} lists"] = partial(bare, probes)
    for count in (10, 200):
        # Each search runs all queries in a row, so that none finds its inverted lists in the CPU
        # cache.
        rounds = [
            [[_seconds(partial(s, q, count)) for q in queries] for s in searches.values()]
            for _ in range(5)
        ]
        for (name, search), ms in zip(searches.items(), 1000 * np.median(rounds, 0), strict=True):
            measured = f", recall@10 {recall(search):.3f}" if count == 10 else ""
            print(
                f"{count} nearest, {name}: median {np.median(ms):.2f} ms, "
                f"mean {ms.mean():.2f} ms{measured}"
            )
    print(f"peak memory: {peak_megabytes():.0f} MB")


@main.command()
@click.argument("location")
@click.argument("count", type=int)
@click.argument("real", type=_PATH, nargs=-1, required=True)
@click.option("--wanted", type=_PATH, required=True, help="Real photos for the queries to find.")
def fill(location: str, count: int, real: tuple[Path, ...], wanted: Path) -> None:
    """Fill a file or a PostgreSQL schema with COUNT whole images. Repeat it to resume."""
    names = {Path(path).name for path in image_files(wanted)}
    kept = [image for image in _read(real) if Path(image.origin.path or "").name not in names]
    with Retriever(location) as retriever, Store(location) as store:
        retriever.add(wanted)
        start, stop = len(retriever) - len(names), count - len(names)
        made = itertools.islice(_synthesiser(kept).images(with_points=True), start, stop)
        for writes in chunked(tqdm(made, initial=start, total=stop), 1024):
            store.write(writes)
        retriever.build_index()


@main.command()
@click.argument("locations", nargs=-1, required=True)
@click.option("--queries", type=_PATH, multiple=True, help="Named like the photos that they show.")
@click.option("--readers", default=1, help="Processes that share the queries, and the cores.")
def search(locations: tuple[str, ...], queries: tuple[Path, ...], readers: int) -> None:
    """Time verified searches in filled stores: a file from disk, then twice warm."""
    asked = [path for folder in queries for path in image_files(folder)]
    threads = max(thread_budget() // readers, 1)
    context = multiprocessing.get_context("spawn")
    for location in locations:
        with context.Manager() as manager, ProcessPoolExecutor(readers, context) as pool:
            work = partial(_passes, location, threads, manager.Barrier(readers))
            results = list(pool.map(work, [asked[n::readers] for n in range(readers)]))
        with Store(location) as store:
            size = store.database.size() / len(store)
            print(f"{store.name}, {len(store)} images of {size / 1000:.1f} kB")
        for number, each_reader in enumerate(zip(*results, strict=True), 1):
            seconds, right, read, peaks = zip(*each_reader, strict=True)
            print(
                f"  pass {number}: median {1000 * np.median(np.concatenate(seconds)):.0f} ms, "
                f"{len(asked) / max(map(sum, seconds)):.1f} a second, "
                f"{sum(read) / len(asked) / 1e6:.1f} MB from disk each, "
                f"top-1 {sum(right) / len(asked):.1%}, peak {max(peaks):.0f} MB"
            )


class _Pass(NamedTuple):
    seconds: list[float]
    right: int
    bytes_read: int  # by this process, so not by a server
    peak_megabytes: float


def _passes(location: str, threads: int, ready: Barrier, queries: list[str]) -> list[_Pass]:
    with Retriever(location, threads=threads, read_only=True) as retriever:
        for _ in range(2):  # the second fills the cache of small segments
            retriever.search(queries[0])
        if os.path.isfile(location):
            with open(location, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ready.wait()
        return [_pass(retriever, queries) for _ in range(3)]


def _pass(retriever: Retriever, queries: list[str]) -> _Pass:
    seconds, right, counters = [], 0, psutil.Process().io_counters
    before = counters().read_bytes
    for query in queries:
        start = time.perf_counter()
        best = retriever.search(query)[0]
        seconds.append(time.perf_counter() - start)
        right += Path(best.id).name == Path(query).name
    return _Pass(seconds, right, counters().read_bytes - before, peak_megabytes())


@main.command()
@click.argument("stores", type=_PATH, nargs=2)
@click.argument("real", type=_PATH, nargs=-1, required=True)
def adding(stores: tuple[Path, Path], real: tuple[Path, ...]) -> None:
    """Time writes alone, alternating between two STORES. The added images stay in them."""
    maker = _synthesiser(_read(real))
    opened, spent = [Store(path) for path in stores], np.zeros(2)
    sizes = [len(store) for store in opened]
    for batch in chunked(itertools.islice(maker.images(with_points=True), _WINDOW), 64):
        writes = [replace(write, id=f"{sizes} {write.id}") for write in batch]
        spent += [_seconds(partial(store.write, writes)) for store in opened]
    for size, seconds in zip(sizes, spent, strict=True):
        print(f"from {size} images: {1000 * seconds / _WINDOW:.2f} ms an image")


@main.command()
@click.argument("stores", type=_PATH, nargs=-1, required=True)
@click.option("--queries", type=_PATH, required=True)
def catalogue(stores: tuple[Path, ...], queries: Path) -> None:
    """Time the catalogue's calls. The images of STORES are given metadata, and paths in /photos."""
    photos = [Path(path).read_bytes() for path in image_files(queries)]
    for path in stores:
        _describe(path)
        with Retriever(path) as retriever:
            print(f"{len(retriever)} images")
            _time_catalogue(retriever, photos)


def _describe(path: Path) -> None:
    with Store(path) as store, store.writing() as writer:
        rows = writer.connection.execute("SELECT row, id, origin, metadata FROM images")
        for page in chunked(rows, _WINDOW):
            changes: dict[int, tuple[Record, Record]] = {}
            for row, *columns in page:
                old = as_record(*columns)
                metadata = json.dumps({"price": row % 1000 / 10, "sku": row // 4})
                origin = replace(old.origin, path=f"/photos/{row}.jpg")
                new = replace(old, id=f"/photos/{row}.jpg", origin=origin, metadata=metadata)
                changes |= {row: (old, new)} if new != old else {}
            writer.rewrite(changes)


def _time_catalogue(retriever: Retriever, photos: list[bytes]) -> None:
    ids, resident = [], []
    for number, item in enumerate(retriever.items()):
        if number % 97 == 0:
            ids.append(item.id)
            resident.append(psutil.Process().memory_info().rss / 1e6)
    print(f"  items: memory goes from {resident[0]:.0f} to {resident[-1]:.0f} MB")
    retriever.build_index()
    calls: dict[str, Callable[[str, bytes], object]] = {
        "get": lambda id_, _: retriever.get(id_),
        "update": lambda id_, _: retriever.update(id_, {"seen": time.time()}),
        "search": lambda _, photo: retriever.search(photo),
        "with a range": lambda _, photo: retriever.search(photo, where={"price": {"lte": 50}}),
        "with group_by": lambda _, photo: retriever.search(photo, group_by="sku"),
    }
    for name, call in calls.items():
        pairs = zip(itertools.cycle(ids), photos)
        print(f"  {name}: {1000 * np.median([_seconds(partial(call, *x)) for x in pairs]):.2f} ms")
    print(f"  move of all: {_seconds(lambda: retriever.move('/photos', '/moved')):.1f} s")


@main.command()
@click.argument("store", type=_PATH)
@click.argument("photos", type=_PATH)
@click.option("--count", type=click.IntRange(10), default=10_000)
@click.option("--side", default=640, help="Downscale the photos to this side, for speed.")
def memory(store: Path, photos: Path, count: int, side: int) -> None:
    """Resident memory over many searches of STORE with PHOTOS."""
    files = [load_photo(path, max_side=side).jpeg() for path in image_files(photos)]
    with Retriever(store) as retriever:
        for tenth in chunked(itertools.islice(itertools.cycle(files), count), count // 10):
            resident = []
            for file in tenth:
                retriever.search(file)
                resident.append(psutil.Process().memory_info().rss / 1e6)
            print(f"{len(tenth)} more searches: {statistics.median(resident):.0f} MB", flush=True)


if __name__ == "__main__":
    main()
