"""Times each contender in its own process, interleaved so that noise affects all equally."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tqdm import tqdm

from benchmarks.speed import peers
from benchmarks.speed.contenders import OURS, Contender, Jobs, Retrieving, Setting, fill_store
from benchmarks.speed.hardware import power_samples
from benchmarks.speed.results import Row
from benchmarks.speed.trtexec import trtexec_latencies
from sdk._util import timing
from sdk.backends.driver import find_gpu
from sdk.backends.select import Request
from sdk.bundle.layout import (
    PRECISIONS,
    RETRIEVAL,
)
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError

_ROUNDS = 4
_WORKER_STATE: dict[str, Any] = {}  # in a contender's process

Job = tuple[str, int]
Make = Callable[[Setting], Contender]


def _load(make: Make, setting: Setting) -> str:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _WORKER_STATE["contender"] = make(setting)
    return _WORKER_STATE["contender"].label


def _list_jobs() -> list[Job]:
    jobs: Jobs = _WORKER_STATE["contender"].jobs()
    _WORKER_STATE["jobs"] = jobs
    return list(jobs)


def _take_turn(job: Job, seconds: float) -> tuple[list[float], dict[str, float], float]:
    """Run `job` for `seconds`. Return each call's time, stage totals, and peak memory so far."""
    times: list[float] = []
    with timing.recording() as stages:
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            with timing.stage("other"):
                _WORKER_STATE["jobs"][job]()
            times.append(time.perf_counter() - start)
    return times, dict(stages), peak_megabytes()


def _accuracy() -> float | None:
    return _WORKER_STATE["contender"].accuracy()


def _top_1(answers: list[frozenset[str]]) -> float | None:
    if not isinstance(contender := _WORKER_STATE["contender"], Retrieving):
        return None
    pairs = zip(contender.first_hits(), answers, strict=True)
    return 100 * float(np.mean([first in right for first, right in pairs]))


def peak_megabytes() -> float:
    """Peak resident memory. Not `ru_maxrss`, which starts at the parent process's peak."""
    with contextlib.suppress(OSError):
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return psutil.Process().memory_info().rss / 1e6


@dataclass
class _Samples:
    times: list[float] = field(default_factory=list)
    stages: dict[str, float] = field(default_factory=dict)
    watts: list[float] = field(default_factory=list)
    megabytes: float = 0.0


class _Process:
    def __init__(self, make: Make, setting: Setting, cleanup: contextlib.ExitStack) -> None:
        start = time.perf_counter()
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        cleanup.callback(self._pool.shutdown)
        try:
            self.label: str = self.call(_load, make, setting)
        except BaseException:
            self._pool.shutdown()
            raise
        self.load_seconds = time.perf_counter() - start
        self.samples = {job: _Samples() for job in self.call(_list_jobs)}
        self.top_1 = self.call(_top_1, setting.workload.answers)  # before indexing adds duplicates

    def call(self, work: Callable[..., Any], *arguments: object) -> Any:
        return self._pool.submit(work, *arguments).result()

    def take_turn(self, job: Job, seconds: float) -> None:
        samples = self.samples[job]
        with power_samples(samples.watts):
            times, stages, samples.megabytes = self.call(_take_turn, job, seconds)
        samples.times += times
        samples.stages = {name: samples.stages.get(name, 0) + s for name, s in stages.items()}


def requests_for(asked: Request) -> list[Request]:
    """Every backend and precision that is worth running here, within what was asked for."""
    try:
        find_gpu(asked.gpu_index)
        ways = [("tensorrt", f"cuda:{asked.gpu_index}"), ("onnxruntime", f"cuda:{asked.gpu_index}")]
    except BackendError:
        ways = []
    ways = [way for way in ways if asked.device != "cpu"]
    ways += [("onnxruntime", "cpu")] if asked.device in (None, "cpu") else []
    return [
        replace(asked, backend=backend, device=device, precision=precision)
        for backend, device in ways
        for precision in reversed(PRECISIONS)
        if asked.backend in ("auto", backend)
        # A CPU only emulates FP16.
        and (
            precision == asked.precision
            or (not asked.precision and (device, precision) != ("cpu", "fp16"))
        )
    ] or [asked]


def measure(
    setting: Setting, seconds: float, with_peers: bool, say: Callable[[str], None]
) -> list[Row]:
    bundle = Bundle(setting.bundle)
    name = bundle.manifest.name
    if bundle.manifest.task == RETRIEVAL:
        fill_store(bundle, setting.workload, setting.request.threads)
    entrants: list[tuple[str, Make, Setting]] = [
        ("embedx", OURS[bundle.manifest.task], replace(setting, request=request))
        for request in requests_for(setting.request)
    ]
    others = peers.prepare_peers(setting) if with_peers else {}
    entrants += [(peer, make, setting) for peer, make in others.items()]

    with contextlib.ExitStack() as cleanup:
        processes = []
        for entrant, make, own in tqdm(entrants, f"{name}: loading", leave=False, disable=None):
            try:
                processes.append(_Process(make, own, cleanup))
            except BackendError as error:
                say(f"{name}: left out {entrant}: {error}")
        jobs = list(dict.fromkeys(job for process in processes for job in process.samples))
        for job in tqdm(jobs, f"{name}: timing", leave=False, disable=None):
            taking_part = [process for process in processes if job in process.samples]
            for process in taking_part:
                process.call(_take_turn, job, 0)  # to warm up
            for process in taking_part * _ROUNDS:
                process.take_turn(job, seconds / _ROUNDS)
        rows = [row for process in processes for row in _rows(name, process)]
    rows.sort(key=lambda row: jobs.index((row.job, row.batch)))
    engines = trtexec_latencies(setting, seconds, say) if with_peers else {}
    return rows + [
        _row(name, "network alone", batch, f"trtexec, {engine}", times)
        for (engine, batch), times in engines.items()
    ]


def _rows(model: str, process: _Process) -> Iterator[Row]:
    accuracy = process.call(_accuracy)
    for (job, batch), samples in process.samples.items():
        items = batch * len(samples.times)
        yield replace(
            _row(model, job, batch, process.label, samples.times),
            peak_mb=samples.megabytes,
            load_s=process.load_seconds,
            cosine=accuracy,
            top_1=process.top_1 if job == "search" else None,
            watts=float(np.mean(samples.watts)) if samples.watts else None,
            stages_ms={name: 1000 * total / items for name, total in samples.stages.items()},
        )


def _row(model: str, job: str, batch: int, label: str, times: Sequence[float]) -> Row:
    p50, p95, p99 = (1000 * np.percentile(times, [50, 95, 99])).tolist()
    return Row(model, job, batch, label, len(times), p50, p95, p99, batch / float(np.mean(times)))
