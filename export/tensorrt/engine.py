"""Build an engine for this GPU, and keep it only if it gives the reference outputs here."""

from __future__ import annotations

import contextlib
import statistics
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from export.tensorrt.builder import batch_profiles, build_plan, workspace_for
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk._util.machine import home
from sdk.backends import driver
from sdk.backends.base import Backend
from sdk.backends.lean import has_lean_twin, lean_graph
from sdk.backends.onnx_edits import specialise
from sdk.backends.select import check_accuracy
from sdk.backends.tensorrt.device import open_device
from sdk.backends.tensorrt.engine_files import EngineKey, save_engine
from sdk.backends.tensorrt.library import import_tensorrt
from sdk.backends.tensorrt.runner import TensorRT
from sdk.bundle.layout import graph_file, precision_of
from sdk.bundle.reader import Bundle


@dataclass(frozen=True)
class Target:
    """The GPU and the TensorRT of this machine."""

    gpu: driver.Gpu
    trt: Any

    @classmethod
    def find(cls, index: int) -> Target:
        """Raises `BackendError`, saying why, where no engine can be built and validated."""
        gpu = driver.find_gpu(index)
        trt = import_tensorrt(gpu)
        open_device(index).close()
        return cls(gpu, trt)


@dataclass(frozen=True)
class Built:
    path: Path
    variant: str
    milliseconds: float


def build_engine(
    bundle: Bundle, graph: str, variant: str, target: Target, max_batch: int | None = None
) -> Built:
    """Build, validate and save an engine.

    A graph with auxiliary outputs gets a second, lean plan without them. Both plans must pass.
    """
    key = EngineKey.here(bundle, graph, variant, target.trt, target.gpu)
    key = replace(key, max_batch=max_batch or key.max_batch)
    spec = replace(bundle.manifest.graphs[graph], max_batch=key.max_batch)
    plan, milliseconds = _validated_plan(bundle, key, target, lean=False)
    lean_plan = _validated_plan(bundle, key, target, lean=True)[0] if has_lean_twin(spec) else None
    last = len(batch_profiles(spec)) - 1
    path = save_engine(bundle, key, plan, milliseconds, lean_plan=lean_plan, batch_profile=last)
    return Built(path, variant, milliseconds)


def _validated_plan(
    bundle: Bundle, key: EngineKey, target: Target, *, lean: bool
) -> tuple[bytes, float]:
    """Return a plan that passed the accuracy gate, and its latency in ms at batch size 1."""
    spec, model = bundle.manifest.graphs[key.graph], bundle.read(graph_file(key.graph, key.variant))
    spec = replace(spec, max_batch=key.max_batch)
    if lean:
        spec = lean_graph(spec)
        model = specialise(model, spec.outputs)
    cache = home() / "timing" / f"{sha256(f'{key.tensorrt} {key.gpu}'.encode())[:16]}.cache"
    with contextlib.closing(open_device(target.gpu.index)) as device, device.current():
        try:
            workspace = workspace_for(target.gpu.memory)
            plan = build_plan(target.trt, model, spec, workspace, cache, for_this_gpu=True)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # frees the builder while its context lives
            raise
    runner = TensorRT(target.trt, plan, spec, open_device(target.gpu.index))
    with contextlib.closing(runner):
        check_accuracy(runner, bundle, key.graph, precision_of(key.variant), details=not lean)
        return plan, _latency(runner, bundle.reference(key.graph)[0])


def _latency(backend: Backend, inputs: Arrays) -> float:
    one = {name: array[:1] for name, array in inputs.items()}
    times = []
    for _ in range(15):
        start = time.perf_counter()
        backend.run(one)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
