"""onnxruntime: its sessions, and the backend for the CPU."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sdk._util.arrays import Arrays
from sdk._util.forks import ForkAware, never_free
from sdk._util.threads import busy_thread
from sdk._util.timing import stage
from sdk.backends.base import count_items, empty_outputs
from sdk.bundle.manifest import Graph
from sdk.errors import BackendError, BundleError

CPUS = Path("/sys/devices/system/cpu")
_TAKES_OFFLINE_CORES = (1, 32)
_SPIN_MICROSECONDS = 50
CUDA_PROVIDER = "CUDAExecutionProvider"
DETAILS_SWITCH = "with_details"  # optional input of CPU graphs: False skips the auxiliary outputs
BOTH_INSTALLED = (
    "onnxruntime and onnxruntime-gpu are both installed and overwrite each other; "
    "run `pip uninstall onnxruntime onnxruntime-gpu`, then install one"
)


def import_onnxruntime() -> Any:
    # Its wheels report usage to Microsoft, from threads that also crash a forked child at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if "onnxruntime" not in sys.modules:
        refuse_offline_cores()
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(
            f"onnxruntime cannot be imported ({error}); "
            "run `pip install onnxruntime`, or `pip install onnxruntime-gpu` for CUDA"
        ) from error
    return onnxruntime


def refuse_offline_cores() -> None:
    """On ARM, an older onnxruntime aborts the process if a power mode has turned cores off."""
    if platform.machine() != "aarch64" or not (CPUS / "online").exists():
        return
    online, present = ((CPUS / name).read_text().strip() for name in ("online", "present"))
    for package in installed_packages() if online != present else []:
        version = importlib.metadata.version(package)
        if tuple(map(int, version.split(".")[:2])) < _TAKES_OFFLINE_CORES:
            raise BackendError(
                f"{package} {version} aborts while cores are offline (only {online} of {present} "
                "are on); choose a power mode with all cores, as `sudo nvpmodel -m 0` does, or "
                "serve from TensorRT engines"
            )


def installed_packages() -> list[str]:
    names = ("onnxruntime", "onnxruntime-gpu")
    return [name for name in names if any(importlib.metadata.distributions(name=name))]


def require_cuda_provider() -> None:
    if CUDA_PROVIDER not in import_onnxruntime().get_available_providers():
        both = len(installed_packages()) > 1
        raise BackendError(BOTH_INSTALLED if both else "onnxruntime-gpu is not installed")


def create_session(model: bytes, threads: int, gpu: int | None = None) -> Any:
    """Create a session on the requested device. Raises rather than fall back to the CPU."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    # Left at 0, onnxruntime pins threads to cores that the process may not be allowed to use.
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Threads that keep spinning after a run would take cores from decoding and matching.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Within a run they spin only long enough to bridge two operators. On a core that the
    # application needs too, a longer spin gets them preempted in the middle of their next task.
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    # Q/DQ graphs are meant for TensorRT and run here only for the accuracy gate, so they must run
    # as written. onnxruntime would quantise their biases too, which goes wrong with FP16 scales.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        require_cuda_provider()
        if hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        # No TF32: tensor cores are for the FP16 graph, and FP32 layers need full precision.
        providers.insert(0, (CUDA_PROVIDER, {"device_id": gpu, "use_tf32": 0}))
    try:
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no base class
        raise BackendError(f"onnxruntime cannot load the graph: {error}") from error
    session.disable_fallback()  # onnxruntime 1.20 ignores the argument
    session._model_bytes = None  # a second copy of the weights, kept only for falling back
    if gpu is not None and CUDA_PROVIDER not in session.get_providers():
        raise BackendError(
            "onnxruntime could not start its CUDA provider; "
            "install its libraries with `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    return session


def run_session(session: Any, outputs: list[str], feed: Arrays) -> list[np.ndarray]:
    try:
        with stage("network"):
            return session.run(outputs, feed)
    except Exception as error:
        raise BackendError(f"onnxruntime failed: {error}") from error


class OnnxRuntime(ForkAware):
    def __init__(
        self, read_model: Callable[[], bytes], graph: Graph, threads: int, busy_count: int = 1
    ) -> None:
        """`busy_count` threads work during a usual call. Its session is the one loaded now."""
        self._read_model, self._graph, self._threads = read_model, graph, threads
        self._closed = False
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}  # by thread count
        self._session(busy_count)
        # The CPU runs one item at a time. It is no slower, memory stays at its first peak, and
        # dynamic INT8 scales cannot make a vector depend on the other items in its batch.
        self.batch_size = 1
        self.watch_forks()

    def run(self, inputs: Mapping[str, np.ndarray], *, details: bool = True) -> Arrays:
        count = count_items(self._graph, inputs)
        outputs = empty_outputs(self._graph, count, details=details)
        for start in range(0, count, self.batch_size):
            part = slice(start, start + self.batch_size)
            feed = {name: np.ascontiguousarray(array[part]) for name, array in inputs.items()}
            with busy_thread() as busy_count:
                session = self._session(busy_count)
                if any(x.name == DETAILS_SWITCH for x in session.get_overridable_initializers()):
                    feed[DETAILS_SWITCH] = np.array(details)
                results = run_session(session, list(outputs), feed)
            with stage("copy"):
                for output, result in zip(outputs.values(), results, strict=True):
                    output[part] = result
        return outputs

    def close(self) -> None:
        with self._lock:
            self._closed, self._sessions = True, {}

    def _session(self, busy_count: int) -> Any:
        """The session to use: when most cores are busy, single-threaded beats a shared pool."""
        threads = 1 if 2 * busy_count > self._threads else self._threads
        with self._lock:
            if self._closed:
                raise BackendError("the backend is closed")
            if threads not in self._sessions:
                try:
                    self._sessions[threads] = create_session(self._read_model(), threads)
                except BundleError:  # the bundle changed on disk, so reuse the loaded session
                    if not self._sessions:
                        raise
                    (self._sessions[threads],) = self._sessions.values()
            return self._sessions[threads]

    def after_fork_in_child(self) -> None:
        """A session's threads do not exist in the child, and its destructor would wait on them."""
        never_free(self._sessions)
        self._sessions, self._lock = {}, threading.Lock()
