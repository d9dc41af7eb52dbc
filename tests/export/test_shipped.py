"""Every shipped model, through the real export and NVIDIA's builder."""

import sys

import pytest

from engines import RECIPES
from export.tensorrt.builder import build_plan
from sdk import BackendError
from sdk.bundle.layout import graph_file
from tests.helpers import ROOT, assert_builds, embedx, onnx_model, python, tiny_bundle, tiny_graph


def test_one_command_exports_every_model_and_says_why_it_built_no_engine(no_gpu, export):
    bundles = [export(name) for name in RECIPES]
    output = embedx("export", "--precision", "fp16").stdout
    assert output.count("no TensorRT engine was built: no ") == len(RECIPES)
    for graph in (graph for bundle in bundles for graph in bundle.manifest.graphs.values()):
        assert {"fp32", "fp16", "int8-cpu"} <= set(graph.variants)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", RECIPES)
def test_nvidias_builder_takes_every_graph(export, name, precision):
    assert_builds(export(name).path, precision)


@pytest.mark.parametrize("variant", ["fp32", "fp16-safe", "int8-safe"])
def test_nvidias_builder_takes_the_fallback_variants(tmp_path, variant):
    trt = pytest.importorskip("tensorrt_rtx")
    bundle = tiny_bundle(tmp_path / "bundle", "fp16-safe", "int8", "int8-safe")
    assert build_plan(trt, bundle.read(graph_file("net", variant)), tiny_graph(), 1 << 30)


def test_the_parsers_complaint_reaches_the_user():
    trt = pytest.importorskip("tensorrt_rtx")
    model = onnx_model("g (float[N, 2, 2] image) => (float[N] y) { y = Det (image) }")
    with pytest.raises(BackendError, match=r"could not parse.*Det"):
        build_plan(trt, model.SerializeToString(), tiny_graph(), 1 << 30)


def test_a_bundle_holds_no_path_of_the_machine_that_made_it(bundle):
    for name in bundle.manifest.files:
        data = bundle.read(name)
        assert str(ROOT).encode() not in data and sys.prefix.encode() not in data


def test_cached_weights_are_read_with_no_request(bundle):
    script = (
        "import huggingface_hub, socket; huggingface_hub.hf_hub_download = None;"
        "socket.socket.connect = None;"
        "from engines.backbones import read_backbone; print(len(read_backbone('dinov2-small')))"
    )
    assert int(python("-c", script).stdout) > 80e6


def test_weights_graphs_and_fixtures_stay_within_20_mb():
    folders = "engines", "export/photos", "sdk/features/builtin", "tests/fixtures"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert sum(x.stat().st_size for x in files if x.suffix not in (".py", ".pyc")) <= 20e6
