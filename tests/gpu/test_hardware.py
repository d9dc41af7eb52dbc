"""What only a real GPU can show, for every shipped model."""

import shutil

import pytest

from engines import RECIPES
from export.sources import Source
from sdk import Retriever
from sdk.backends.onnx_runtime import installed_packages
from sdk.backends.select import Request, open_backend
from sdk.backends.trt_library import NotInstalledError, import_tensorrt
from sdk.bundle import Bundle, Graph
from sdk.gate import compare
from tests.helpers import embedx, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.mark.parametrize("name", RECIPES)
def test_true_fp16_arithmetic_passes_the_gate(name):
    import torch

    from export.from_torch import run
    from export.networks import fill

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    for network in fill(Source.shipped(name))[1].values():
        expected = run(network)
        with torch.autocast("cuda", torch.float16):
            actual = run(network, "cuda")
        graph = Graph({}, dict.fromkeys(expected), network.located_by, 1)
        agreement = compare(graph, expected, actual)
        assert agreement.passes("fp16"), agreement


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_real_engine_builds_passes_the_gate_and_serves(name, precision, export, tmp_path):
    try:
        import_tensorrt()
    except NotInstalledError:
        pytest.skip("needs TensorRT")
    folder = shutil.copytree(export(name).path, tmp_path / "bundle")
    embedx("export", folder, "--precision", precision)
    for graph in Bundle(folder).manifest.graphs:
        backend, info = open_backend(Bundle(folder), graph, Request("tensorrt", precision))
        backend.close()
        assert (info.name, info.precision) == ("tensorrt", precision)


def test_a_store_filled_on_the_cpu_is_searched_on_the_gpu(request, photos, tmp_path):
    pytest.importorskip("tensorrt")
    request.getfixturevalue("bundle")
    with Retriever(tmp_path / "store.db", device="cpu") as on_cpu:
        on_cpu.add(photos)
    with Retriever(tmp_path / "store.db", backend="tensorrt") as on_gpu:
        hit = on_gpu.search(sample("coffee.png"))[0]
    assert hit.id.endswith("coffee.png") and hit.verified


@pytest.mark.parametrize("name", RECIPES)
def test_onnxruntime_on_cuda_passes_the_gate(name, export):
    if "onnxruntime-gpu" not in installed_packages():
        pytest.skip("needs onnxruntime-gpu")
    for graph in export(name).manifest.graphs:
        backend, info = open_backend(export(name), graph, Request("onnxruntime", "fp16", 0))
        backend.close()
        assert (info.device, info.precision) == ("cuda:0", "fp16")
