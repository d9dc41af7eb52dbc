"""What only a real GPU can show, for every shipped model."""

import contextlib
import json
import shutil

import pytest

from engines import RECIPES
from sdk import Retriever
from sdk.backends.onnx_runtime import installed_packages
from sdk.backends.select import Request, open_backend
from sdk.backends.trt_library import NotInstalledError, import_tensorrt
from sdk.bundle import find_bundle
from sdk.extractor import GRAPH
from sdk.gate import compare
from sdk.retriever import TASK
from tests.helpers import embedx, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.mark.parametrize("name", RECIPES)
def test_true_fp16_arithmetic_passes_the_gate(name):
    import numpy as np
    import torch

    from export.from_torch import load_network
    from export.samples import gate_photos
    from export.sources import Source
    from sdk.bundle import Graph

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    network = load_network(Source.shipped(name).checkpoint)
    images = torch.tensor(np.stack([p.squashed(max(network.sizes)) for p in gate_photos(640)]))

    def named(results):
        pairs = zip(network.output_names, results, strict=True)
        return {output: result.float().cpu().numpy() for output, result in pairs}

    expected = named(network(images))
    with torch.autocast("cuda", torch.float16):
        actual = named(network.cuda()(images.cuda()))
    located = {"descriptors": "positions", "attention": "positions"}
    agreement = compare(Graph({}, dict.fromkeys(expected), located, 1), expected, actual)
    assert agreement.passes("fp16"), agreement


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_real_engine_builds_passes_the_gate_and_searches(
    name, precision, request, photos, tmp_path
):
    try:
        import_tensorrt()
    except NotInstalledError:
        pytest.skip("needs TensorRT")
    request.getfixturevalue("exported")
    folder = shutil.copytree(find_bundle(name, TASK).path, tmp_path / "bundle")
    (result,) = json.loads(embedx("export", folder, "--precision", precision, "--json").stdout)
    assert result["engines"], result
    with Retriever(tmp_path / "store.db", folder, device="cpu") as on_cpu:
        on_cpu.add(photos)
    with Retriever(tmp_path / "store.db", backend="tensorrt", precision=precision) as on_gpu:
        hit = on_gpu.search(sample("coffee.png"))[0]
    assert hit.id.endswith("coffee.png") and hit.verified


@pytest.mark.parametrize("name", RECIPES)
def test_onnxruntime_on_cuda_passes_the_gate(name, request):
    if "onnxruntime-gpu" not in installed_packages():
        pytest.skip("needs onnxruntime-gpu")
    request.getfixturevalue("exported")
    backend, info = open_backend(find_bundle(name, TASK), GRAPH, Request("onnxruntime", "fp16", 0))
    with contextlib.closing(backend):
        assert (info.device, info.precision) == ("cuda:0", "fp16")
