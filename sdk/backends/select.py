"""Backend selection. A backend is used only after it reproduces the bundle's reference outputs."""

from __future__ import annotations

import contextlib
import json
import math
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from sdk._util.files import sha256, write_atomically
from sdk._util.log import log
from sdk._util.machine import cpu_description, home, thread_budget
from sdk.backends import driver
from sdk.backends.base import Backend, BackendInfo
from sdk.backends.batching import DynamicBatcher
from sdk.backends.gate import compare
from sdk.backends.lean import Twins, has_lean_twin, lean_graph
from sdk.backends.onnx_cuda import OnnxRuntimeCuda
from sdk.backends.onnx_runtime import OnnxRuntime, import_onnxruntime
from sdk.backends.tensorrt.device import open_device
from sdk.backends.tensorrt.engine_files import EngineFile, engine_files
from sdk.backends.tensorrt.library import import_tensorrt
from sdk.backends.tensorrt.runner import TensorRT
from sdk.bundle.layout import PRECISIONS, graph_file, precision_of
from sdk.bundle.manifest import Graph
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError, InputError

BackendName = Literal["auto", "tensorrt", "onnxruntime"]
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
_CUDA_VARIANTS = ("fp16", "fp16-safe", "fp32")
_CPU_VARIANTS = ("int8-cpu", "fp32", "fp16")


@dataclass(frozen=True)
class Request:
    """The requested backend options. An explicit one is honoured or raises, with no fallback."""

    backend: str = "auto"
    precision: str | None = None
    device: str | int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise InputError(f"backend={self.backend!r}: choose from {', '.join(BACKENDS)}")
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"precision={self.precision!r}: choose from {', '.join(PRECISIONS)}")
        if self.device is not None and not re.fullmatch(r"cpu|cuda|(cuda:)?\d+", str(self.device)):
            raise InputError(f"device={self.device!r}: pass 'cpu', 'cuda', 'cuda:N' or a number")
        if self.backend == "tensorrt" and self.device == "cpu":
            raise InputError("backend='tensorrt' cannot run on device='cpu'; leave one of them out")
        thread_budget(self.threads)

    def check_gpu(self) -> None:
        """Raise if a GPU was asked for and there is none, without loading a model."""
        if self.backend == "tensorrt" or self.device not in (None, "cpu"):
            try:
                driver.find_gpu(self.gpu_index)
            except BackendError as error:
                raise self.refusal([str(error)]) from error

    def refusal(self, reasons: list[str]) -> BackendError:
        asked = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if v is not None)
        return BackendError(f"cannot run with {asked}: {'; '.join(reasons)}")

    @property
    def gpu_index(self) -> int:
        return int(re.sub(r"\D", "", str(self.device)) or 0)


def open_backend(
    bundle: Bundle, graph: str, request: Request, *, details: bool = False, paired: bool = False
) -> tuple[Backend, BackendInfo]:
    """Open the first backend that works: TensorRT, onnxruntime on CUDA, then on the CPU.

    Args:
        details: Whether most calls will ask for the auxiliary outputs. Either kind of call is
            served, but on a GPU the first call of the other kind may load the network again.
        paired: Whether a second thread works beside most calls, which leaves them fewer cores.
    """
    selector = _Selector(bundle, graph, request, details, paired)
    backend, info = selector.select()

    def open_twin() -> Backend:
        return _Selector(bundle, graph, request, not details).select(expected=info)[0]

    return Twins(backend, open_twin, details=details) if selector.needs_twin else backend, info


def check_accuracy(
    backend: Backend, bundle: Bundle, graph: str, precision: str, *, details: bool = True
) -> None:
    """Raise unless `backend` matches PyTorch on full batches, a partial batch and single items."""
    spec = bundle.manifest.graphs[graph]
    spec = spec if details else lean_graph(spec)
    inputs, expected = bundle.reference(graph)
    items = np.arange(len(next(iter(inputs.values()))))
    calls = [items]
    if backend.batch_size > 1:
        # Twice, with different data: a run that does nothing leaves the previous outputs in the
        # buffers.
        full = np.resize(items, math.lcm(len(items), backend.batch_size))
        calls = [full, np.roll(full, 1), items[:3], items[1:2], items[:1]]
    runs = [
        backend.run({name: x[rows] for name, x in inputs.items()}, details=details)
        for rows in calls
    ]
    agreement = compare(
        spec,
        {name: expected[name][np.concatenate(calls)] for name in spec.outputs},
        {name: np.concatenate([run[name] for run in runs]) for name in spec.outputs},
    )
    if not agreement.passes(precision):
        raise BackendError(f"wrong outputs on this machine: {agreement.shortfall(precision)}")


class _Selector:
    """Tries backends from fastest to slowest, recording why each one is rejected."""

    def __init__(
        self, bundle: Bundle, graph: str, request: Request, details: bool, paired: bool = False
    ) -> None:
        self.bundle, self.graph, self.request, self.paired = bundle, graph, request, paired
        self.spec = bundle.manifest.graphs[graph]
        # whether a GPU may run the lean graph, which has no auxiliary outputs
        self.lean = not details and has_lean_twin(self.spec)
        self.needs_twin = False  # whether the other value of `details` needs a second backend
        self.reasons: list[str] = []  # why each faster option was rejected
        self.user_warnings: list[str] = []  # the reasons that deserve a warning

    def select(self, expected: BackendInfo | None = None) -> tuple[Backend, BackendInfo]:
        """Open the best backend. Warns if it is not `expected`, the one already reported."""
        request = self.request
        chosen = self._on_gpu() if request.device != "cpu" else None
        if chosen is None and request.backend != "tensorrt" and request.device in (None, "cpu"):
            chosen = self._onnxruntime(_CPU_VARIANTS, None)
        if chosen is None:
            raise request.refusal(self.reasons)
        backend, info = chosen
        log.info("%s (%s) runs in %s", self.bundle.manifest.name, self.graph, info)
        differs = expected is not None and replace(info, reason=expected.reason) != expected
        if causes := self.user_warnings or (self.reasons if differs else []):
            serving = f"Using {info.name} on {info.device} in {info.precision}."
            warnings.warn(f"{'; '.join(causes)}. {serving}", RuntimeWarning, stacklevel=5)
        return DynamicBatcher(backend, self.spec) if backend.batch_size > 1 else backend, info

    def _on_gpu(self) -> tuple[Backend, BackendInfo] | None:
        try:
            gpu = driver.find_gpu(self.request.gpu_index)
        except BackendError as error:
            self.reasons.append(str(error))
            return None
        chosen = self._tensorrt(gpu) if self.request.backend != "onnxruntime" else None
        if chosen is None and self.request.backend != "tensorrt":
            chosen = self._onnxruntime(_CUDA_VARIANTS, gpu.index)
        if chosen is None:
            unused = f"{gpu.name} is not used (pass device='cpu' if that is meant)"
            self.user_warnings = [unused, *dict.fromkeys(self.reasons)]
        return chosen

    def _tensorrt(self, gpu: driver.Gpu) -> tuple[Backend, BackendInfo] | None:
        wanted = self.request.precision
        engines = [
            e for e in engine_files(self.bundle, self.graph) if wanted in (None, e.precision)
        ]
        try:
            trt = import_tensorrt(gpu)
        except BackendError as error:
            self._reject(str(error), warn=bool(engines))
            return None
        stale = [fault for engine in engines if (fault := engine.fault(self.bundle, trt, gpu))]
        broken = []
        usable = [engine for engine in engines if not engine.fault(self.bundle, trt, gpu)]
        # The full plan is the fallback for a lean one that is broken, or was never built.
        plans = [
            (engine, lean)
            for engine in usable
            for lean in ([True, False] if self.lean and engine.lean_sha256 else [False])
        ]
        for engine, lean in plans:
            try:
                backend = self._load_engine(trt, gpu, engine, lean)
            except BackendError as error:
                command = self.bundle.export_command(engine.precision)
                broken.append(f"{error}; rebuild the engine with `{command}`")
                self._reject(broken[-1], warn=True)
                continue
            self.needs_twin = lean if self.lean else bool(engine.lean_sha256)
            why = f"its engine gave the reference outputs on {gpu.name}"
            return backend, BackendInfo("tensorrt", f"cuda:{gpu.index}", engine.precision, why)
        if not broken:
            command = self.bundle.export_command(
                engines[0].precision if engines else wanted or "fp16"
            )
            cause = stale[0] if stale else "there is no TensorRT engine"
            self._reject(f"{cause}; build one with `{command}`", warn=bool(stale))
        return None

    def _load_engine(self, trt: Any, gpu: driver.Gpu, engine: EngineFile, lean: bool) -> Backend:
        plan, spec = engine.read(lean=lean), self._graph_spec(lean)
        with contextlib.ExitStack() as cleanup:
            backend = TensorRT(trt, plan, spec, open_device(gpu.index))
            cleanup.callback(backend.close)
            check_accuracy(backend, self.bundle, self.graph, engine.precision, details=not lean)
            cleanup.pop_all()
        return backend

    def _graph_spec(self, lean: bool) -> Graph:
        return lean_graph(self.spec) if lean else self.spec

    def _onnxruntime(
        self, order: tuple[str, ...], gpu: int | None
    ) -> tuple[Backend, BackendInfo] | None:
        device = "cpu" if gpu is None else f"cuda:{gpu}"
        wanted = self.request.precision
        suitable = [variant for variant in order if wanted in (None, precision_of(variant))]
        present = [variant for variant in suitable if variant in self.spec.variants]
        if not suitable:
            self.reasons.append(f"onnxruntime does not run {wanted} on {device}")
        elif not present:
            command = self.bundle.export_command(precision_of(suitable[0]))
            self.reasons.append(f"the bundle has no {suitable[0]} graph; add it with `{command}`")
        for variant in present:
            try:
                backend = self._load(variant, gpu)
            except BackendError as error:
                self.reasons.append(str(error))
                continue
            try:
                self._check_graph(backend, variant, gpu)
            except BackendError as error:
                backend.close()
                self._reject(f"the {variant} graph on {device} gave {error}", warn=True)
                continue
            self.needs_twin = gpu is not None and has_lean_twin(self.spec)
            why = "; ".join(dict.fromkeys(self.reasons)) or "as asked"
            return backend, BackendInfo("onnxruntime", device, precision_of(variant), why)
        return None

    def _load(self, variant: str, gpu: int | None) -> Backend:
        bundle, name = self.bundle, graph_file(self.graph, variant)
        threads = thread_budget(self.request.threads)
        if gpu is None:
            return OnnxRuntime(lambda: bundle.read(name), self.spec, threads, 1 + self.paired)
        return OnnxRuntimeCuda(bundle.read(name), self._graph_spec(self.lean), threads, gpu)

    def _check_graph(self, backend: Backend, variant: str, gpu: int | None) -> None:
        """Run the accuracy gate: at every load on a GPU; on the slower CPU, a pass is cached."""
        graph_sha256 = self.bundle.manifest.files[graph_file(self.graph, variant)]
        cache_key = [graph_sha256, import_onnxruntime().__version__, cpu_description()]
        marker = home() / "checked" / sha256(json.dumps(cache_key).encode())
        with contextlib.suppress(OSError):
            if gpu is None and marker.exists():
                return
        details = gpu is None or not self.lean
        check_accuracy(backend, self.bundle, self.graph, precision_of(variant), details=details)
        if gpu is None:
            with contextlib.suppress(OSError):  # a read-only home only means checking each time
                write_atomically(marker, b"")

    def _reject(self, reason: str, *, warn: bool) -> None:
        self.reasons.append(reason)
        if warn:
            self.user_warnings.append(reason)
