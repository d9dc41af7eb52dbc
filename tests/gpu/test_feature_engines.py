"""A whole search on the engines, with the built-in graphs beside the model's own."""

import pytest

from sdk import Retriever
from sdk.features.graphs import SIFT_PREFIX
from tests.gpu.helpers import build
from tests.helpers import sample, tiny_retrieval_bundle

pytestmark = pytest.mark.gpu

NAMES = ["astronaut.png", "coffee.png", "motorcycle_left.png"]


@pytest.fixture
def folder(trt, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    build(folder := tiny_retrieval_bundle(tmp_path / "bundle").path, precision="fp32")
    return folder


def assert_finds(retriever):
    retriever.add({name: sample(name, 600) for name in NAMES})
    found = retriever.search_many(sample(name, 600).rotate(20) for name in NAMES)
    assert [hits[0].id for hits in found if hits[0].verified] == NAMES


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_graph_of_a_search_runs_in_tensorrt_and_many_queries_in_batches(
    folder, trt, tmp_path
):
    with Retriever(tmp_path / "s.db", folder, backend="tensorrt", threads=1) as retriever:
        trt.runs.clear(), trt.loads.clear()
        assert_finds(retriever)
    assert not trt.loads, "an engine was loaded in mid-traffic"
    largest = {}
    for run in trt.runs:
        largest[run.outputs[0]] = max(run.count, largest.get(run.outputs[0], 0))
    assert largest.keys() == {"global", "keypoints", "projected", "nearest", "probabilities"}
    assert min(count for name, count in largest.items() if name != "probabilities") >= 2


def test_a_bundle_with_only_the_networks_engine_serves_and_says_how_to_build_the_rest(
    folder, tmp_path
):
    for path in (folder / "engines").iterdir():
        if path.name.startswith((SIFT_PREFIX, "word", "neighbours", "appearance")):
            path.unlink()
    with pytest.warns(
        RuntimeWarning, match="local features run in onnxruntime.*embedx export"
    ) as warned:
        retriever = Retriever(tmp_path / "s.db", folder, backend="tensorrt")
    with retriever:
        assert retriever.backend.name == "tensorrt" and len(warned) == 1
        assert_finds(retriever)
