"""The shipped graphs without weights: that they are PyTorch's, and export with no PyTorch."""

import dataclasses
import filecmp
import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from onnx import numpy_helper

import embedx as package
from engines import GRAPHS, RECIPES, REVISIONS, backbones
from export.draft import Draft
from export.quantisation import sensitivity
from export.sources import Source
from export.templates import find_template
from sdk import InputError, Verifier
from sdk.backends.gate import compare
from sdk.bundle.reader import Bundle
from tests.helpers import embedx, python, sample

STALE = "run `python -m export.write_templates`"


def structure(graph):
    """With inner tensors numbered by first use, since each PyTorch names them its own way."""
    numbers = {value.name: value.name for value in [*graph.input, *graph.output]}

    def numbered(names):
        return [numbers.setdefault(name, len(numbers)) for name in names]

    nodes = [
        (node.domain, node.op_type, list(node.attribute), *map(numbered, (node.input, node.output)))
        for node in graph.node
    ]
    return nodes, numbered(tensor.name for tensor in graph.initializer)


def test_every_revision_has_a_template():
    assert all(find_template(Source.shipped(name)) for name in REVISIONS), STALE


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_template_is_what_pytorch_gives(name):
    from_torch = pytest.importorskip("export.from_torch")
    source = Source.shipped(name)
    expected, traced = from_torch.new_bundle(source)
    draft, bound = find_template(source).new_bundle()
    for (graph, want), (_, got) in zip(traced, bound, strict=True):
        assert structure(got.graph) == structure(want.graph), STALE
        for a, b in zip(got.graph.initializer, want.graph.initializer, strict=True):
            assert np.allclose(*map(numpy_helper.to_array, (a, b)), 1e-4, 1e-5), (a.name, STALE)
        shipped, made = draft.reference(graph)[1], expected.reference(graph)[1]
        outputs = {name: made[name][: len(x)] for name, x in shipped.items()}, shipped
        assert compare(draft.manifest.graphs[graph], *outputs).passes("fp32"), STALE
    assert set(draft.manifest.files) == set(expected.manifest.files)
    for part in ("settings", "graphs", "licence"):
        assert getattr(draft.manifest, part) == getattr(expected.manifest, part), STALE


@pytest.mark.slow
def test_writing_a_template_again_gives_the_same_bindings_and_decisions(tmp_path):
    source = Source.shipped("omniglot")
    pytest.importorskip("export.write_templates").write_template(source, tmp_path)
    (new,), (old,) = (find_template(source, f).contents.values() for f in (tmp_path, GRAPHS))
    assert set(new.bindings) == set(old.bindings)
    for ours, shipped in zip(new.int8.values(), old.int8.values(), strict=True):
        assert set(ours.layers) == set(shipped.layers)


def test_an_application_exports_its_model_with_no_pytorch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; import embedx;"
    python("-c", f"{script} embedx.export('omniglot', precision='fp16', out={str(tmp_path)!r})")
    with Verifier(tmp_path) as verifier:
        assert verifier.verify(sample("text.png"), sample("text.png")).same


def from_exporter_one(folder, **own):
    draft = Draft(Bundle(folder).manifest, Bundle(folder))
    for variant, figures in draft.manifest.graphs["tower"].variants.items():
        del figures["exporter"]
        figures.pop("own_photos", None)
        figures |= own if variant == "int8-cpu" else {}
    settings = dataclasses.replace(draft.manifest.settings, working_side=123)
    manifest = dataclasses.replace(draft.manifest, settings=settings)
    (folder / "manifest.json").write_bytes(manifest.to_json())


@pytest.mark.parametrize("photos", [22, 40])
def test_an_older_exporters_bundle_is_refreshed_and_keeps_a_users_calibration(tmp_path, photos):
    fresh = Bundle(package.export("omniglot", precision="fp16", out=tmp_path)).manifest
    from_exporter_one(tmp_path, calibration_items=photos)
    refreshed = Bundle(package.export("omniglot", out=tmp_path)).manifest
    variants = refreshed.graphs["tower"].variants
    assert refreshed.settings == fresh.settings and "fp16" in variants
    assert variants["int8-cpu"]["calibration_items"] == photos
    assert variants["int8-cpu"]["own_photos"] == (photos == 40)


@pytest.mark.parametrize("bundle", ["shipped", "older", "older in --out", "another model's"])
def test_only_a_shipped_models_bundle_skips_the_int8_search(no_gpu, tmp_path, monkeypatch, bundle):
    source = folder = package.export("omniglot", precision="fp16", out=tmp_path / "bundle")
    if bundle == "older in --out":
        source = shutil.copytree(folder, tmp_path / "current")
    if bundle.startswith("older"):
        from_exporter_one(folder)
    elif bundle == "another model's":
        manifest = dataclasses.replace(Bundle(folder).manifest, fingerprint="f" * 64)
        (folder / "manifest.json").write_bytes(manifest.to_json())
    trials = mock.Mock(wraps=sensitivity.run_on_cpu)
    monkeypatch.setattr(sensitivity, "run_on_cpu", trials)
    embedx("export", source, "--precision", "int8", "--out", folder)
    assert trials.called == (bundle != "shipped")
    if bundle == "shipped":
        by_name = package.export("omniglot", precision="int8", out=tmp_path / "by-name")
        assert filecmp.cmp(folder / "tower.int8.onnx", by_name / "tower.int8.onnx", shallow=False)


def test_replace_makes_a_bundle_afresh_and_a_plain_export_keeps_it(tmp_path):
    graph = package.export("omniglot", out=tmp_path) / "tower.fp32.onnx"
    before = graph.stat().st_mtime_ns
    embedx("export", "omniglot", "--out", tmp_path)
    assert graph.stat().st_mtime_ns == before
    embedx("export", "omniglot", "--out", tmp_path, "--replace")
    assert graph.stat().st_mtime_ns != before


@pytest.mark.parametrize(("device", "variant"), [("cpu", "int8-cpu"), ("gpu", "fp16")])
def test_a_bundle_for_one_device_has_only_its_graph(no_gpu, tmp_path, device, variant):
    whole = package.export("omniglot", precision="fp16", out=tmp_path / "whole")
    assert "--out" in embedx("export", whole, "--only", device, status=1).stderr
    for source in ("omniglot", whole):
        slim = tmp_path / str(source == whole)
        embedx("export", source, "--only", device, "--out", slim)
        assert [path.name for path in slim.glob("*.onnx")] == [f"tower.{variant}.onnx"]
        with Verifier(slim) as verifier:
            assert verifier.verify(sample("text.png"), sample("text.png")).same
    assert "--only" in embedx("export", slim, "--precision", "int8", status=1).stderr
    assert json.loads((whole / "manifest.json").read_text())["graphs"]["tower"]["variants"]["fp32"]


@pytest.mark.parametrize("fault", ["offline", "cut"])
def test_a_failed_download_is_explained_and_leaves_nothing(tmp_path, monkeypatch, fault):
    def download(*_, **__):
        if fault == "offline":
            raise ConnectionError("no route")
        (tmp_path / "model.safetensors").write_bytes(b"half of it")
        return tmp_path / "model.safetensors"

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    cause = "no route" if fault == "offline" else backbones.BACKBONES["dinov2-small"].sha256
    with pytest.raises(InputError, match=f"{cause}.*repeat the command"):
        package.export(out=tmp_path / "bundle")
    assert not list(tmp_path.iterdir())
