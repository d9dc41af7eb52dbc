"""Other ways to run the same models, each at its own best settings. All are optional."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.speed.colmap import Colmap
from benchmarks.speed.contenders import (
    Contender,
    Jobs,
    Setting,
    first_hits,
    image_jobs,
    retrieval_jobs,
)
from benchmarks.speed.workload import Workload
from engines.backbones import BACKBONES
from sdk import embedder, retriever
from sdk._util.machine import thread_budget
from sdk.backends.onnx_runtime import CUDA_PROVIDER, import_onnxruntime
from sdk.backends.tensorrt.engine_files import engine_files
from sdk.bundle.layout import (
    EMBEDDING,
    IMAGE_GRAPH,
    graph_file,
)
from sdk.bundle.manifest import Graph
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError

_PLAIN_GRAPH = "plain.onnx"


def write_plain_graph(bundle: Bundle, workload: Workload) -> None:
    """Write the FP32 image graph without the outputs for `locate`, as `embed_images` runs it."""
    import onnx  # here, since each contender's process imports this module

    from export.passes.details import without_auxiliary_outputs

    model = onnx.load_from_string(bundle.read(graph_file(IMAGE_GRAPH, "fp32")))
    onnx.save(without_auxiliary_outputs(model), workload.folder / _PLAIN_GRAPH)


class _ImagePeer:
    """Pillow decodes on all threads, and the network takes the whole batch."""

    label: str

    def __init__(self, setting: Setting) -> None:
        self._setting, self._bundle = setting, Bundle(setting.bundle)
        self._threads = thread_budget(setting.request.threads)
        self._pool = ThreadPoolExecutor(self._threads)
        self._graph = str(setting.workload.folder / _PLAIN_GRAPH)
        self._network = self._load()
        self._embed(setting.workload.small[:1])

    def jobs(self) -> Jobs:
        return image_jobs(self._setting, self._embed)

    def accuracy(self) -> float:
        inputs, expected = self._bundle.reference(IMAGE_GRAPH)
        return float((self._network(inputs["image"]) * expected["vector"]).sum(axis=1).mean())

    def _load(self) -> Callable[[np.ndarray], np.ndarray]:
        raise NotImplementedError

    def _embed(self, files: list[str]) -> np.ndarray:
        settings = self._bundle.manifest.settings
        size, resample = (
            (settings.image_side,) * 2,
            Image.Resampling[settings.resample.upper()],
        )
        read = self._pool.map(lambda f: Image.open(f).convert("RGB").resize(size, resample), files)
        return self._network(np.stack([np.asarray(image) for image in read]))


class _Transformers(_ImagePeer):
    def __init__(self, setting: Setting, *, half: bool) -> None:
        self._half = half
        super().__init__(setting)

    def _load(self) -> Callable[[np.ndarray], np.ndarray]:
        import torch
        import transformers

        torch.set_num_threads(self._threads)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        request = self._setting.request
        on_gpu = torch.cuda.is_available() and request.device != "cpu"
        device = f"cuda:{request.gpu_index}" if on_gpu else "cpu"
        name = "float32" if not self._half else "float16" if on_gpu else "bfloat16"
        if name == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            raise BackendError("this CPU has no bfloat16")
        self.label, dtype = f"transformers, {device} {name}", getattr(torch, name)
        pinned = BACKBONES[self._bundle.manifest.name]
        tower: Any = transformers.SiglipVisionModel.from_pretrained(
            pinned.repository, revision=pinned.revision
        )
        tower.to(device, dtype).eval()

        @torch.inference_mode()
        def run(images: np.ndarray) -> np.ndarray:
            pixels = torch.tensor(images, device=device).permute(0, 3, 1, 2) / 127.5 - 1
            vectors = tower(pixels.to(dtype)).pooler_output.float()
            return torch.nn.functional.normalize(vectors).cpu().numpy()

        return run


class _PlainOnnxRuntime(_ImagePeer):
    """As fastembed runs it: the FP32 graph, every optimisation, and CUDA if it is there."""

    def _load(self) -> Callable[[np.ndarray], np.ndarray]:
        ort, request = import_onnxruntime(), self._setting.request
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 3
        providers: list[Any] = ["CPUExecutionProvider"]
        if CUDA_PROVIDER in ort.get_available_providers() and request.device != "cpu":
            providers.insert(0, (CUDA_PROVIDER, {"device_id": request.gpu_index}))
        session = ort.InferenceSession(self._graph, options, providers=providers)
        device = "cuda" if CUDA_PROVIDER in session.get_providers() else "cpu"
        self.label = f"plain onnxruntime, {device} fp32"
        return lambda images: session.run(["vector"], {"image": images})[0]


class _OpenVino(_ImagePeer):
    def _load(self) -> Callable[[np.ndarray], np.ndarray]:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables telemetry
        import openvino

        settings = {"INFERENCE_NUM_THREADS": self._threads}
        compiled = openvino.Core().compile_model(self._graph, "CPU", settings)
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.label = f"OpenVINO, cpu {precision}"
        return lambda images: compiled({"image": images})["vector"]


class _RetrievalBaseline:
    label = "transformers fp32 with OpenCV SIFT"

    def __init__(self, setting: Setting) -> None:
        import torch

        from benchmarks.accuracy.peer import Peer

        torch.set_num_threads(thread_budget(setting.request.threads))
        self._setting, self._peer = setting, Peer()
        self._peer.add({"": setting.workload.small[0]})

    def jobs(self) -> Jobs:
        self._peer.add({path: path for path in self._setting.workload.small})
        return retrieval_jobs(self._setting, self._peer)

    def first_hits(self) -> list[str | None]:
        return first_hits(self._setting, self._peer)

    def accuracy(self) -> None:
        """Not comparable: it runs a different network."""


def installed_peers(bundle: Bundle) -> dict[str, Callable[[Setting], Contender]]:
    def has(*packages: str) -> bool:
        return all(map(importlib.util.find_spec, packages))

    peers: dict[str, Callable[[Setting], Contender]] = {}
    name, task = bundle.manifest.name, bundle.manifest.task
    if name == retriever.DEFAULT_MODEL and has("torch", "transformers"):
        peers["the retrieval peer"] = _RetrievalBaseline
    if name == retriever.DEFAULT_MODEL and has("pycolmap"):
        peers["COLMAP"] = Colmap
    if name == embedder.DEFAULT_MODEL and has("torch", "transformers"):
        peers["transformers in FP32"] = functools.partial(_Transformers, half=False)
        peers["transformers in 16 bits"] = functools.partial(_Transformers, half=True)
    if task == EMBEDDING:
        peers["plain onnxruntime"] = _PlainOnnxRuntime
    if task == EMBEDDING and has("openvino"):
        peers["OpenVINO"] = _OpenVino
    return peers


def trtexec_latencies(
    setting: Setting, seconds: float, say: Callable[[str], None] = warnings.warn
) -> dict[tuple[str, int], list[float]]:
    """Latencies in seconds by engine and batch: inference and transfers, with no decoding.

    `say` is told of each engine that could not be timed, and why.
    """
    bundle, found = Bundle(setting.bundle), {}
    for name, graph in bundle.manifest.graphs.items():
        for engine in engine_files(bundle, name):
            plans = {f"{name} {engine.precision}": engine.path}
            if engine.lean_sha256:
                plans[f"{name} {engine.precision} lean"] = engine.lean_path
            for label, plan in plans.items():
                try:
                    for batch in sorted({min(batch, graph.max_batch) for batch in setting.batches}):
                        profile = 0 if batch == 1 else engine.batch_profile
                        found[label, batch] = _trtexec(
                            setting, graph, plan, batch, profile, seconds
                        )
                except BackendError as error:
                    say(f"left out trtexec on {plan.name}: {error}")
    return found


def _trtexec(
    setting: Setting, graph: Graph, plan: Path, batch: int, profile: int, seconds: float
) -> list[float]:
    program = shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")
    if program is None:
        raise BackendError("it is not on the PATH; it comes with NVIDIA's packages, not with pip's")
    times = setting.workload.folder / "times.json"
    times.unlink(missing_ok=True)
    shapes = [f"{n}:" + "x".join(map(str, (batch, *t.shape))) for n, t in graph.inputs.items()]
    options = {
        "loadEngine": plan,
        "useProfile": profile,
        "shapes": ",".join(shapes),
        "device": setting.request.gpu_index,
        "duration": max(1, round(seconds)),
        "exportTimes": times,
    }
    # TensorRT 11 has CUDA graphs on and copies off by default. 10 has the reverse.
    flag = "--includeDataTransfers" if _trtexec_major(program) >= 11 else "--useCudaGraph"
    status, output = _call(program, flag, *(f"--{k}={v}" for k, v in options.items()))
    if status:
        lines = output.splitlines()
        why = " ".join([line for line in lines if "[E]" in line][:3] or lines[-1:])
        raise BackendError(f"it exited with status {status}: {why}")
    return _read_latencies(times)


def _trtexec_major(program: str) -> int:
    """Its banner gives 10.3.0 as v100300."""
    version = re.search(r"\[TensorRT v(\d\d)", _call(program, "--help")[1])
    if version is None:
        raise BackendError(f"`{program} --help` names no TensorRT version; check that it runs")
    return int(version[1])


def _call(*command: str) -> tuple[int, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"{command[0]} cannot be run: {error}") from error
    return done.returncode, done.stdout + done.stderr


def _read_latencies(times: Path) -> list[float]:
    try:
        return [run["latencyMs"] / 1000 for run in json.loads(times.read_text())]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BackendError(f"its timings cannot be read: {error!r}") from error
