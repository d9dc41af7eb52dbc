"""Other ways to run the same models, each at its own best settings. All are optional."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
from sdk.bundle.layout import (
    EMBEDDING,
    IMAGE_GRAPH,
    graph_file,
)
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError
from sdk.features.inputs import image_batch, load_image

_PLAIN_GRAPH = "plain.onnx"
_CALIBRATION_PHOTOS = 64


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


def _import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # NNCF's too
    import openvino

    return openvino


def write_openvino_int8(setting: Setting) -> None:
    """By NNCF, both ways: static with SmoothQuant, and with the activations' scales dynamic."""
    openvino, folder = _import_openvino(), setting.workload.folder
    import nncf

    nncf.disable_logging()
    settings = Bundle(setting.bundle).manifest.settings
    photos = [load_image(settings, path) for path in setting.workload.small[:_CALIBRATION_PHOTOS]]
    images = nncf.Dataset([{"image": image_batch(settings, [photo])} for photo in photos])
    alphas = nncf.AdvancedSmoothQuantParameters(matmul=0.5)
    ways = {
        "static": functools.partial(
            nncf.quantize,
            calibration_dataset=images,
            subset_size=len(photos),
            model_type=nncf.ModelType.TRANSFORMER,
            advanced_parameters=nncf.AdvancedQuantizationParameters(smooth_quant_alphas=alphas),
        ),
        "dynamic": functools.partial(nncf.compress_weights, mode=nncf.CompressWeightsMode.INT8_SYM),
    }
    with contextlib.redirect_stdout(sys.stderr):  # its progress bars
        for name, quantise in ways.items():
            model = quantise(openvino.Core().read_model(folder / _PLAIN_GRAPH))
            openvino.save_model(model, folder / f"{name}.xml", compress_to_fp16=False)


class _OpenVino(_ImagePeer):
    """One image takes all threads. Of several, each thread takes its own."""

    def __init__(self, setting: Setting, *, int8: str | None = None) -> None:
        self._int8 = int8
        super().__init__(setting)

    def _load(self) -> Callable[[np.ndarray], np.ndarray]:
        openvino, int8 = _import_openvino(), self._int8
        model = openvino.Core().read_model(
            self._setting.workload.folder / f"{int8}.xml" if int8 else self._graph
        )
        model.reshape([1, *list(model.input().partial_shape)[1:]])
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": self._threads}
        if int8 == "dynamic":  # in bfloat16, it would only unpack the weights
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        single, several = (
            openvino.Core().compile_model(model, "CPU", settings | {"NUM_STREAMS": streams})
            for streams in (1, self._threads)
        )
        precision = single.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.label = f"OpenVINO, cpu {f'{int8} int8' if int8 else precision}"
        queue, vectors = openvino.AsyncInferQueue(several), dict[int, np.ndarray]()
        queue.set_callback(lambda job, n: vectors.update({n: job.get_output_tensor().data.copy()}))

        def run(images: np.ndarray) -> np.ndarray:
            if len(images) == 1:
                return single(images)[0]
            for number, image in enumerate(images):
                queue.start_async(image[None], number)
            queue.wait_all()
            return np.vstack([vectors[number] for number in range(len(images))])

        return run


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


def has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def prepare_peers(setting: Setting) -> dict[str, Callable[[Setting], Contender]]:
    """Those that are installed. The graphs that they need are written."""
    bundle = Bundle(setting.bundle)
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
        write_plain_graph(bundle, setting.workload)
        peers["plain onnxruntime"] = _PlainOnnxRuntime
    if task == EMBEDDING and has("openvino"):
        peers["OpenVINO"] = _OpenVino
    if task == EMBEDDING and has("openvino", "nncf"):
        write_openvino_int8(setting)
        for way in ("static", "dynamic"):
            peers[f"OpenVINO in {way} INT8"] = functools.partial(_OpenVino, int8=way)
    return peers
