"""What onnxruntime's CUDA provider is given. The CPU's provider computes in its place."""

import json
import os
import sys
from dataclasses import dataclass, field

import onnx
import pytest

from sdk import BackendError
from sdk.backends.onnx_runtime import CUDA_PROVIDER, import_onnxruntime
from tests.gpu.helpers import assert_serves, build, chosen, opened, rows, two_heads_bundle
from tests.helpers import embedx, tiny_bundle

pytestmark = pytest.mark.gpu


@dataclass
class Session:
    graph: onnx.GraphProto
    options: dict
    sizes: list = field(default_factory=list)  # of each batch that it ran


@pytest.fixture
def sessions(monkeypatch, tmp_path):
    """Those made for CUDA, on a machine with no TensorRT."""
    ort, made = import_onnxruntime(), []

    class Recording(ort.InferenceSession):
        record = None

        def __init__(self, model, options, providers, **more):
            super().__init__(model, options, providers=providers[-1:], **more)
            if len(providers) > 1:
                self.record = Session(onnx.load_from_string(model).graph, providers[0][1])
                made.append(self.record)

        def get_providers(self):
            return [CUDA_PROVIDER] if self.record else super().get_providers()

        def run(self, outputs, feed):
            if self.record:
                self.record.sizes.append(len(next(iter(feed.values()))))
            return super().run(outputs, feed)

    monkeypatch.setattr(ort, "InferenceSession", Recording)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    for package in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, package, None)
    return made


@pytest.fixture
def folder(sessions, tmp_path):
    return two_heads_bundle(tmp_path / "bundle")


def test_a_session_only_ever_sees_one_batch_size(folder, sessions):
    with opened(folder) as backend:
        for count in (1, 2, 0, 3, 4, 5, 7, 9):
            assert_serves(backend, count, details=False)
    assert sorted(sorted(set(session.sizes)) for session in sessions) == [[1], [4]]


def test_details_are_not_in_the_graph_until_a_call_wants_them(folder, sessions):
    with opened(folder) as backend:
        assert_serves(backend, 3, details=False)
        for session in sessions:
            assert [node.op_type for node in session.graph.node] == ["MatMul", "Neg"]
            assert [tensor.name for tensor in session.graph.initializer] == ["trunk"]
        assert_serves(backend, 3, details=True)
    assert [len(session.graph.output) for session in sessions] == [1, 1, 2, 2]


def test_a_graph_that_does_not_start_with_an_embedding_is_loaded_whole(sessions, tmp_path):
    with opened(two_heads_bundle(tmp_path / "bundle", first="keypoints")) as backend:
        backend.run(rows(2))
    assert [len(session.graph.output) for session in sessions] == [2, 2]


def test_a_twin_that_falls_to_the_cpu_says_so(folder, monkeypatch):
    with opened(folder) as backend, pytest.warns(RuntimeWarning, match="onnxruntime on cpu"):
        monkeypatch.setattr(import_onnxruntime(), "get_available_providers", list)
        assert_serves(backend, 3, details=True)


def test_a_plain_export_gives_a_gpu_with_no_tensorrt_fp16(sessions, tmp_path):
    folder = tiny_bundle(tmp_path / "bundle").path
    (result,) = json.loads(embedx("export", folder, "--json").stdout)
    assert set(result["graphs"]["net"]) == {"fp32", "fp16", "int8-cpu"}
    info, _ = chosen(folder)
    assert (info.name, info.device, info.precision) == ("onnxruntime", "cuda:0", "fp16")


def test_fp32_is_not_computed_in_tf32(folder, sessions):
    build(folder)
    assert chosen(folder, precision="fp32")[0].device == "cuda:0"
    assert {session.options["use_tf32"] for session in sessions} == {0}


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_use_in_a_forked_child_or_after_close_is_an_error(folder):
    with opened(folder) as backend:
        if (child := os.fork()) == 0:
            try:
                backend.run(rows(1), details=False)
            except BackendError as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(BackendError, match="closed"):
        backend.run(rows(1), details=False)
