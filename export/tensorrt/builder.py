"""ONNX to a TensorRT plan. The network is strongly typed: all precision is in the graph."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sdk._util.files import write_atomically
from sdk.backends.tensorrt.library import failure, logger_for
from sdk.bundle.manifest import Graph
from sdk.errors import BackendError

# A Jetson's 8 GB also hold the system, this process and the builder's own kernels.
MAX_WORKSPACE = 2 << 30


def workspace_for(gpu_memory: int) -> int:
    return min(MAX_WORKSPACE, gpu_memory // 8)


def batch_profiles(graph: Graph) -> list[tuple[int, int, int]]:
    """Each optimisation profile's min, opt and max batch: for a query, then for indexing."""
    return list(dict.fromkeys([(1, 1, 1), (1, graph.max_batch, graph.max_batch)]))


def build_plan(
    trt: Any,
    model: bytes,
    graph: Graph,
    workspace: int,
    timing_cache: Path | None = None,
    *,
    for_this_gpu: bool = False,
) -> bytes:
    """Build a serialised engine. Unless a driver was found, `trt` must be tensorrt-rtx."""
    logger = logger_for(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError:  # how the bindings report a null pointer
        raise failure(trt, "start its builder") from None
    # The flag's bit differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model):
        errors = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise BackendError(f"TensorRT could not parse the graph: {errors}")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.clear_flag(trt.BuilderFlag.TF32)  # layers kept in FP32 need full precision
    for sizes in batch_profiles(graph):
        profile = builder.create_optimization_profile()
        for name, tensor in graph.inputs.items():
            profile.set_shape(name, *[(size, *tensor.shape) for size in sizes])
        if config.add_optimization_profile(profile) < 0:
            raise failure(trt, f"take the batch sizes {sizes}")
    if trt.__name__ == "tensorrt_rtx":  # it does no kernel timing
        timing_cache = None
        if for_this_gpu:  # its default targets leave out Turing
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(trt.ComputeCapability.CURRENT, 0):
                raise failure(trt, "build for this GPU")
    cache = _attach_timing_cache(config, timing_cache) if timing_cache else None

    with tqdm(desc="building", unit=" steps", leave=False, disable=None) as bar:
        config.progress_monitor = monitor = _monitor(trt, bar)
        with _deferring_interrupts(monitor):
            plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(trt, "build the engine")
    if timing_cache and cache is not None:
        write_atomically(timing_cache, bytes(cache.serialize()))
    return bytes(plan)


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Load the timing cache, or start an empty one if it is damaged or from another device."""
    for saved in [path.read_bytes(), b""] if path.exists() else [b""]:
        cache = config.create_timing_cache(saved)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
    return None


@contextlib.contextmanager
def _deferring_interrupts(monitor: Any) -> Iterator[None]:
    """TensorRT swallows what its callbacks raise, so Ctrl-C has to go through the monitor."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: setattr(monitor, "interrupted", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if monitor.interrupted:
        raise KeyboardInterrupt


def _monitor(trt: Any, bar: tqdm) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.interrupted = False

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._show(phase_name, 0)

        def step_complete(self, phase_name: str, step: int) -> bool:
            self._show(phase_name, 1)
            return not self.interrupted

        def phase_finish(self, phase_name: str) -> None:
            self._show(phase_name, 0)

        def _show(self, phase: str, steps: int) -> None:
            bar.set_postfix_str(phase, refresh=False)
            bar.update(steps)

    return Monitor()
