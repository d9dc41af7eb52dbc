"""Decoding and embedding as Ray tasks. Only the caller writes, so no image is stored twice."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray
from more_itertools import chunked, flatten

from sdk._util.threads import Pool
from sdk.backends.select import Request
from sdk.embedder import Embedder
from sdk.errors import BackendError, Error
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.preparing import Job, Prepared, Workers, prepare
from sdk.retrieval.store_models import bundle_of
from sdk.store.base import ModelRecord

_IMAGES_PER_THREAD = 8  # in one task
_TASKS_PER_WORKER = 2  # in flight
_RETRIES = 5
_TIMEOUT_SECONDS = 600  # for one task, its worker's start included


@functools.lru_cache(1)
def _load(
    model: ModelRecord, text: ModelRecord | None, request: Request
) -> tuple[RetrievalModel, Embedder | None, Pool]:
    """Once for each of Ray's worker processes."""
    embedder = Embedder(bundle_of(text, "the store").path, **vars(request)) if text else None
    loaded = RetrievalModel.open(bundle_of(model, "the store"), model.local_features, request)
    return loaded, embedder, Pool(request.threads or 1)


def embed_task(
    model: ModelRecord, text: ModelRecord | None, request: Request, items: Sequence[Job]
) -> Prepared | Error:
    """Our errors are returned, since Ray would wrap them in a traceback."""
    try:
        loaded, embedder, pool = _load(model, text, request)
        work, batches = (
            functools.partial(prepare, loaded, embedder, pool),
            chunked(items, loaded.batch_size),
        )
        return list(flatten(pool.ordered_map(work, batches)))
    except Error as error:
        return error


@contextlib.contextmanager
def cluster_workers(
    address: str, model: ModelRecord, text: ModelRecord | None, request: Request
) -> Iterator[Workers]:
    """Ray runs each task where resources are free, and again if its worker dies."""
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise BackendError(
                    f"cannot reach Ray at {address!r} ({error}); pass the address that "
                    "`ray start --head` printed"
                ) from error
            cleanup.callback(ray.shutdown)
        threads, gpus, workers = _resources(request)
        if request.backend == "tensorrt" and not gpus:
            raise BackendError("backend='tensorrt' needs a GPU, and Ray counts none in the cluster")
        # Ray shows a task only its own GPU, so the caller's GPU number does not apply.
        device = "cuda" if request.device not in (None, "cpu") else None if gpus else "cpu"
        request = replace(request, threads=threads, device=device)
        # By default Ray ends a worker after each GPU task, which would load the model every time.
        options: Any = {"num_cpus": threads, "num_gpus": gpus, "max_calls": 0}
        task: Any = ray.remote(max_retries=_RETRIES, **options)(embed_task)
        in_flight: set[Any] = set()
        cleanup.callback(lambda: [ray.cancel(unfinished) for unfinished in in_flight])

        def wait_for(started: Any) -> Prepared:
            result = _result(started)
            in_flight.remove(started)
            return result

        def submit(batch: list[Job]) -> Callable[[], Prepared]:
            in_flight.add(started := task.remote(model, text, request, batch))
            return functools.partial(wait_for, started)

        yield Workers(submit, _IMAGES_PER_THREAD * threads, _TASKS_PER_WORKER * workers)


def _resources(request: Request) -> tuple[int, int, int]:
    """A task's CPUs and GPUs, and how many tasks the cluster can run at once."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    machines = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    per_gpu = [max(1, cores // gpus) for cores, gpus in machines for _ in range(gpus)]
    if per_gpu and request.device != "cpu":
        return min(per_gpu), 1, len(per_gpu)
    threads = request.threads or 1
    if not (workers := sum(cores // threads for cores, _ in machines)):
        raise BackendError(f"no node of the Ray cluster offers {threads} CPUs; lower the threads")
    return threads, 0, workers


def _result(task: Any) -> Prepared:
    try:
        result = ray.get(task, timeout=_TIMEOUT_SECONDS)
    except ray.exceptions.RayError as error:
        raise BackendError(
            f"a Ray worker failed ({str(error).strip().splitlines()[-1]}); check that each node "
            "has embedx and free CPUs, then repeat the command, which resumes from here"
        ) from error
    if isinstance(result, Error):
        raise BackendError(f"on a Ray worker: {result}")
    return result
