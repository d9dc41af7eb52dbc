"""The graphs of local features and of the appearance check, which come with the package.

They form a bundle of their own in `builtin/`, written by `python -m export.feature_graphs`, and
serve every model. Their TensorRT engines are kept in the model's bundle.
"""

from __future__ import annotations

import threading
import warnings
from pathlib import Path

from sdk._util.forks import ForkAware
from sdk.backends.base import Backend, BackendInfo
from sdk.backends.select import Request, open_backend
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import RetrievalSettings, VerificationSettings
from sdk.errors import BackendError

BUILTIN = Path(__file__).with_name("builtin")
WORDS_GRAPH, WORD_GRAPH = "words", "word"  # a query's several nearest, and a stored image's one
NEIGHBOURS_GRAPH, APPEARANCE_GRAPH = "neighbours", "appearance"
SIFT_PREFIX = "sift-"  # of a graph for each canvas
_CPU = BackendInfo("onnxruntime", "cpu", "fp32", "no model was given")


def feature_bundle(model: Bundle) -> Bundle:
    """The built-in graphs, with their engines in the bundle of `model`."""
    return Bundle(model.path, contents=BUILTIN)


def needs_feature_graphs(model: Bundle) -> bool:
    settings = model.manifest.settings
    has_geometry = isinstance(settings, VerificationSettings) and settings.geometry
    return has_geometry or isinstance(settings, RetrievalSettings)


def served_graphs(model: Bundle) -> list[tuple[Bundle, str]]:
    """Every graph that runs for this model, with the bundle that has it."""
    owners = [model, feature_bundle(model)] if needs_feature_graphs(model) else [model]
    return [(owner, graph) for owner in owners for graph in owner.manifest.graphs]


class FeatureGraphs(ForkAware):
    """Runs the built-in graphs where a model's network runs or, failing that, on the CPU.

    They are FP32 whatever the network's precision, since they compute pixel indices.
    """

    def __init__(self, model: Bundle | None = None, network: BackendInfo = _CPU) -> None:
        self.bundle = feature_bundle(model) if model else Bundle(BUILTIN)
        self.specs = self.bundle.manifest.graphs
        ways = [(network.name, network.device), ("onnxruntime", network.device)]
        # One thread each: they run beside the network, or for several images at once.
        self._requests = [
            Request(backend, None, device, threads=1)
            for backend, device in dict.fromkeys([*ways, ("onnxruntime", "cpu")])
        ]
        self._on_gpu = network.device != "cpu"
        self._opened: dict[str, Backend] = {}
        self._opening, self._closed = threading.Lock(), False
        self.watch_forks()

    def prepare(self, *names: str) -> None:
        """On a GPU, load these graphs now, since a CUDA graph must not be captured mid-traffic."""
        for name in names if self._on_gpu else ():
            self[name]

    def __getitem__(self, name: str) -> Backend:
        if name not in self._opened:
            with self._opening:
                if self._closed:
                    raise BackendError("the backend is closed")
                if name not in self._opened:
                    self._opened[name] = self._open(name)
        return self._opened[name]

    def close(self) -> None:
        with self._opening:
            self._closed = True
            for backend in self._opened.values():
                backend.close()

    def after_fork_in_child(self) -> None:
        self._opening = threading.Lock()

    def _open(self, name: str) -> Backend:
        """A way that has failed is not tried for the next graph, so there is one warning."""
        failures = []
        while True:
            try:
                backend, info = open_backend(self.bundle, name, self._requests[0])
                break
            except BackendError as error:
                if len(self._requests) == 1:
                    raise
                failures.append(error)
                del self._requests[0]
        if failures:
            message = f"local features run in {info.name} on {info.device}: {failures[0]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return backend
