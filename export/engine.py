"""Build an engine for this GPU, and keep it only if it gives the reference outputs here."""

from __future__ import annotations

import contextlib
import statistics
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export.builder import build_plan, workspace_for
from sdk.backends import driver
from sdk.backends.base import Backend
from sdk.backends.device import open_device
from sdk.backends.engine_files import EngineKey, save_engine
from sdk.backends.select import verify
from sdk.backends.trt_library import import_tensorrt
from sdk.backends.trt_runner import TensorRT
from sdk.bundle import Arrays, Bundle, graph_file, precision_of, sha256
from sdk.machine import home


@dataclass(frozen=True)
class Target:
    """The GPU and the TensorRT of this machine."""

    gpu: driver.Gpu
    trt: Any

    @classmethod
    def find(cls, index: int) -> Target:
        """Raises `BackendError`, saying why, where no engine can be built and proven."""
        gpu = driver.find_gpu(index)
        trt = import_tensorrt()
        open_device(index).close()
        return cls(gpu, trt)


@dataclass(frozen=True)
class Built:
    path: Path
    variant: str
    milliseconds: float


def build_engine(bundle: Bundle, graph: str, variant: str, target: Target) -> Built:
    spec = bundle.manifest.graphs[graph]
    key = EngineKey.here(bundle, graph, variant, target.trt, target.gpu)
    cache = home() / "timing" / f"{sha256(f'{key.tensorrt} {key.gpu}'.encode())[:16]}.cache"
    model = bundle.read(graph_file(graph, variant))
    with contextlib.closing(open_device(target.gpu.index)) as device, device.current():
        try:
            plan = build_plan(target.trt, model, spec, workspace_for(target.gpu.memory), cache)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # frees the builder while its context lives
            raise
    runner = TensorRT(target.trt, plan, spec, open_device(target.gpu.index))
    with contextlib.closing(runner):
        verify(runner, bundle, graph, precision_of(variant))
        milliseconds = _latency(runner, bundle.reference(graph)[0])
    return Built(save_engine(bundle, key, plan, milliseconds), variant, milliseconds)


def _latency(backend: Backend, inputs: Arrays) -> float:
    one = {name: array[:1] for name, array in inputs.items()}
    times = []
    for _ in range(15):
        start = time.perf_counter()
        backend.run(one)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
