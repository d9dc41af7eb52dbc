"""What only a real GPU can show, for every shipped model. Nothing here uses the network.

Add `-s` to see the latencies.
"""

import contextlib
import functools
import shutil
import statistics
import timeit

import pytest

from engines import RECIPES
from export.sources import Source
from export.tensorrt.engine import Target, build_engine
from sdk import Retriever
from sdk.backends.gate import compare
from sdk.backends.lean import has_lean_twin
from sdk.backends.onnx_runtime import installed_packages
from sdk.backends.select import Request, check_accuracy, open_backend
from sdk.backends.tensorrt.library import NotInstalledError, import_tensorrt
from sdk.bundle.installed import installed_path
from sdk.bundle.manifest import Graph
from sdk.bundle.reader import Bundle
from sdk.features.codebook import Codebook
from sdk.features.graphs import BUILTIN
from sdk.retriever import DEFAULT_MODEL
from tests.gpu.helpers import build
from tests.gpu.offline import patch_downloads
from tests.helpers import embedx, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.fixture(scope="module")
def needs_export(tmp_path_factory):
    """Call it before making a model from its weights."""

    def needs():
        for package in ("torch", "onnxscript"):
            pytest.importorskip(package)

    with pytest.MonkeyPatch.context() as patch:
        patch_downloads(patch, tmp_path_factory.mktemp("backbones"))
        yield needs


@pytest.fixture(scope="module")
def folder_of(needs_export, tmp_path_factory):
    """A copy of a model's bundle from EMBEDX_TEST_HOME, or else a new one."""

    @functools.cache
    def folder(name):
        if not installed_packages():
            pytest.skip("needs onnxruntime")
        out = tmp_path_factory.mktemp(name) / "bundle"
        kept = installed_path(name, RECIPES[name].revision)
        if kept.exists():
            return shutil.copytree(kept, out, ignore=shutil.ignore_patterns("engines"))
        needs_export()
        embedx("export", name, "--precision", "fp32", "--out", out)
        return out

    return folder


@pytest.fixture
def real_tensorrt():
    try:
        import_tensorrt()
    except NotInstalledError:
        pytest.skip("needs TensorRT")


def assert_serves(bundle, request):
    """Each graph passes the gate with and without its details. Prints how long a call takes."""
    for graph, spec in bundle.manifest.graphs.items():
        for details in (True, False) if has_lean_twin(spec) else (True,):
            backend, info = open_backend(bundle, graph, request, details=details)
            with contextlib.closing(backend):
                assert (info.name, info.device) == (request.backend, "cuda:0")
                assert info.precision == request.precision
                check_accuracy(backend, bundle, graph, info.precision, details=details)
                for count in (1, spec.max_batch):
                    inputs = {
                        n: x.take(range(count), 0, mode="wrap")
                        for n, x in bundle.reference(graph)[0].items()
                    }
                    call = functools.partial(backend.run, inputs, details=details)
                    median = 1000 * statistics.median(timeit.repeat(call, number=1, repeat=20))
                    print(f"{graph}, {details=}, batch {count}: {median:.2f} ms")


@pytest.mark.parametrize("name", RECIPES)
def test_true_fp16_arithmetic_passes_the_gate(name, needs_export):
    needs_export()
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
def test_a_real_engine_builds_passes_the_gate_and_serves(name, precision, real_tensorrt, folder_of):
    build(folder_of(name), precision=precision)
    assert_serves(Bundle(folder_of(name)), Request("tensorrt", precision))


def test_a_store_filled_on_the_cpu_is_searched_on_the_gpu(
    request, real_tensorrt, folder_of, tmp_path
):
    build(model := folder_of(DEFAULT_MODEL))
    with Retriever(tmp_path / "store.db", model, device="cpu") as on_cpu:
        on_cpu.add(request.getfixturevalue("photos"))
    with Retriever(tmp_path / "store.db", model, backend="tensorrt") as on_gpu:
        hit = on_gpu.search(sample("coffee.png"))[0]
    assert hit.id.endswith("coffee.png") and hit.verified


@pytest.mark.parametrize("name", RECIPES)
def test_onnxruntime_on_cuda_passes_the_gate(name, folder_of):
    if "onnxruntime-gpu" not in installed_packages():
        pytest.skip("needs onnxruntime-gpu")
    build(folder_of(name))
    assert_serves(Bundle(folder_of(name)), Request("onnxruntime", "fp16", 0))


def test_the_feature_graphs_pass_the_gate_in_torch_on_cuda(needs_export):
    needs_export()
    import torch

    from export.feature_graphs import networks
    from export.from_torch import run

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    bundle = Bundle(BUILTIN)
    for name, network in networks(Codebook.read(bundle, "rootsift")).items():
        agreement = compare(bundle.manifest.graphs[name], run(network), run(network, "cuda"))
        assert agreement.passes("fp32"), (name, agreement)


def test_the_feature_graphs_build_pass_the_gate_and_serve(real_tensorrt, tmp_path):
    bundle = Bundle(tmp_path, contents=BUILTIN)
    for graph in bundle.manifest.graphs:
        build_engine(bundle, graph, "fp32", Target.find(0))
    assert_serves(bundle, Request("tensorrt", "fp32"))


def test_the_feature_graphs_pass_the_gate_in_onnxruntime_on_cuda():
    if "onnxruntime-gpu" not in installed_packages():
        pytest.skip("needs onnxruntime-gpu")
    assert_serves(Bundle(BUILTIN), Request("onnxruntime", "fp32", 0))
