"""Building, proving and choosing engines."""

import contextlib
import json
import re
import shutil
import signal
import sys

import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from export.tensorrt.builder import MAX_WORKSPACE
from sdk import BackendError
from sdk.backends import onnx_runtime
from tests.gpu.helpers import build, chosen
from tests.helpers import embedx, tiny_bundle, tiny_images

pytestmark = pytest.mark.gpu


@pytest.fixture
def folder(trt, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    return tiny_bundle(tmp_path / "bundle", "int8-cpu").path


def wrong(model):
    """What a bad FP16 kernel does: outputs that are finite, of unit length, and not right."""
    for tensor in model.graph.initializer:
        if tensor.name.startswith("second") and len(tensor.dims) == 2:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], tensor.name)
            )
    return model


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_is_built_from_a_bundle_and_then_chosen(folder, precision):
    assert "ms an image" in build(folder, precision=precision).stdout
    info, warned = chosen(folder)
    assert (info.name, info.device, info.precision, warned) == ("tensorrt", "cuda:0", precision, [])


def test_with_no_precision_the_fastest_engine_serves(folder):
    (result,) = json.loads(embedx("export", folder, "--json").stdout)
    assert [engine["variant"] for engine in result["engines"]] == ["fp16", "int8"]
    fastest = min(result["engines"], key=lambda engine: engine["milliseconds"])
    assert chosen(folder)[0].precision == fastest["variant"]
    assert chosen(folder, precision="int8")[0].precision == "int8"


def test_the_plan_is_stored_plain_and_timings_are_reused(folder, trt):
    build(folder)
    build(folder)
    (plan,) = folder.glob("engines/*.engine")
    assert plan.read_bytes().startswith(b"10.3.0 ")
    assert [config._timings for config in trt.builds] == [b"", b"timings"]
    assert 0 < trt.builds[0]._workspace <= MAX_WORKSPACE

    (cache,) = folder.parent.glob("home/timing/*")
    cache.write_bytes(b"from another device")
    build(folder)
    assert trt.builds[-1]._timings == b""


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("first_try", [wrong, lambda model: None])
def test_a_wrong_engine_is_retried_with_more_in_fp32(folder, trt, precision, first_try):
    """TensorRT#4373: an FP16 engine that builds, at cosine 0.65."""
    trt.spoil = lambda model: first_try(model) if len(trt.builds) == 1 else model
    (result,) = json.loads(build(folder, "--json", precision=precision).stdout)
    assert [engine["variant"] for engine in result["engines"]] == [f"{precision}-safe"]
    assert chosen(folder)[0].name == "tensorrt"


def test_the_last_try_has_a_fixed_batch_of_one(folder, trt):
    """TensorRT#4419: a transformer that is wrong only with dynamic shapes."""
    trt.spoil = lambda model: wrong(model) if len(trt.builds) < 3 else model
    build(folder)
    (record,) = folder.glob("engines/*.json")
    assert json.loads(record.read_text())["key"]["max_batch"] == 1
    info, warned = chosen(folder)
    assert (info.name, warned) == ("tensorrt", [])


def test_one_orin_is_told_from_another(folder, counter, monkeypatch):
    build(folder)
    monkeypatch.setenv("STANDIN_MULTIPROCESSORS", "4")
    info, (warning,) = chosen(folder)
    assert info.name == "onnxruntime" and "with 4 multiprocessors" in warning
    build(folder)
    assert chosen(folder)[0].name == "tensorrt" and len(list(folder.glob("engines/*.engine"))) == 2


def test_an_engine_of_the_first_release_still_serves(folder):
    build(folder)
    (record,) = folder.glob("engines/*.json")
    record.write_text(re.sub(r" with \d+ multiprocessors", "", record.read_text()))
    assert chosen(folder)[0].name == "tensorrt"


def test_a_driver_for_cuda_12_is_told_of_the_tensorrt_that_fits(folder, trt, counter, monkeypatch):
    monkeypatch.setenv("STANDIN_CUDA", "12040")
    monkeypatch.setattr(
        "sdk.backends.tensorrt.library.distributions", lambda name: ["cu13" in name]
    )
    assert "pip install tensorrt-cu12 'cuda-bindings<13'" in build(folder).stdout
    assert not trt.builds


def test_a_fall_from_a_gpu_to_the_cpu_is_never_silent(folder, monkeypatch):
    ort = onnx_runtime.import_onnxruntime()
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    info, (warning,) = chosen(folder)
    assert info.device == "cpu" and "is not used" in warning and "embedx export" in warning
    assert chosen(folder, device="cpu")[1] == []


def test_an_engine_that_is_always_wrong_is_refused_with_its_figures(folder, trt):
    trt.spoil = wrong
    assert "mean cosine vector" in build(folder, status=1).stderr
    assert not list(folder.glob("engines/*"))
    assert chosen(folder)[0].name == "onnxruntime"


def upgrade_tensorrt(folder, trt, patch):
    patch.setattr(trt, "__version__", "10.16.2")


def move_to_another_gpu(folder, trt, patch):
    """TensorRT#2176."""
    (record,) = folder.glob("engines/*.json")
    record.write_text(record.read_text().replace("(SM", "Orin (SM"))


def damage_the_plan(folder, trt, patch):
    (plan,) = folder.glob("engines/*.engine")
    plan.write_bytes(plan.read_bytes()[:-100])


def damage_the_record(folder, trt, patch):
    next(folder.glob("engines/*.json")).write_text("{")


@pytest.mark.parametrize(
    "change", [upgrade_tensorrt, move_to_another_gpu, damage_the_plan, damage_the_record]
)
def test_a_stale_or_damaged_engine_is_never_loaded(folder, trt, monkeypatch, change):
    build(folder)
    change(folder, trt, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(trt.Runtime, "deserialize_cuda_engine", lambda *_: pytest.fail("loaded"))
        info, (warning,) = chosen(folder)
        with pytest.raises(BackendError, match="embedx export"):
            chosen(folder, backend="tensorrt")
    assert info.name == "onnxruntime"
    assert f"embedx export {folder} --precision fp16" in warning
    build(folder)
    info, warned = chosen(folder)
    assert (info.name, warned) == ("tensorrt", [])


def test_an_engine_of_a_graph_that_has_changed_is_stale(folder):
    photos = folder.parent / "photos"
    photos.mkdir()
    for number, pixels in enumerate(tiny_images(20, seed=1)):
        Image.fromarray(pixels).save(photos / f"{number}.png")
    build(folder, precision="int8")
    old = shutil.copytree(folder / "engines", folder.parent / "old")
    build(folder, "--calibration", photos, precision="int8")
    shutil.rmtree(folder / "engines")
    old.rename(folder / "engines")
    info, (warning,) = chosen(folder)
    assert info.name == "onnxruntime" and "its graph has changed" in warning


def test_an_engine_that_goes_wrong_after_its_build_is_not_used(folder, trt, monkeypatch):
    build(folder)
    monkeypatch.setattr(
        trt,
        "create_session",
        lambda model, threads: onnx_runtime.create_session(
            wrong(onnx.load_from_string(model)).SerializeToString(), threads
        ),
    )
    info, (warning,) = chosen(folder)
    assert info.name == "onnxruntime" and "wrong outputs" in warning


def test_an_engine_whose_replay_does_nothing_is_refused(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("sdk.backends.tensorrt.device._Graph.launch", lambda self: None)
    assert "wrong outputs" in build(folder, status=1).stderr


def test_ctrl_c_during_a_build_is_not_lost(folder, trt):
    def swallowing(model):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return model

    trt.spoil = swallowing
    assert "Aborted" in build(folder, status=1).stderr
    assert len(trt.builds) == 1 and not list(folder.glob("engines/*"))


def test_an_old_tensorrt_gets_a_message_and_onnxruntime(folder, trt, monkeypatch):
    monkeypatch.setattr(trt, "__version__", "8.6.2")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert "8.6.2 is too old" in build(folder).stdout
    info, _ = chosen(folder)
    assert info.name == "onnxruntime" and "JetPack 6.1" in info.reason


def test_what_is_asked_for_by_name_is_delivered(folder):
    build(folder)
    assert chosen(folder, backend="onnxruntime")[0].name == "onnxruntime"
    assert chosen(folder, device="cpu")[0].device == "cpu"
    with pytest.raises(BackendError, match="--precision int8"):
        chosen(folder, backend="tensorrt", precision="int8")
    with pytest.raises(BackendError, match="cuda:99"):
        chosen(folder, device="cuda:99")


def test_each_gpu_gets_its_own_engine(folder, counter):
    build(folder, "--device", "cuda:1")
    assert chosen(folder, device=1)[0].device == "cuda:1"
    assert chosen(folder)[0].name == "onnxruntime"
    assert counter("refusals") == 0


def test_a_session_that_silently_fell_to_the_cpu_is_not_called_cuda(folder, monkeypatch):
    """fastembed#238: CUDA is listed as available, and the session runs on the CPU."""
    ort = onnx_runtime.import_onnxruntime()
    real = ort.InferenceSession
    monkeypatch.setattr(ort, "get_available_providers", lambda: [onnx_runtime.CUDA_PROVIDER])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(
        ort, "InferenceSession", lambda *a, **_: real(*a, providers=["CPUExecutionProvider"])
    )
    info, _ = chosen(folder)
    assert info.device == "cpu" and "could not start its CUDA provider" in info.reason
    with pytest.raises(BackendError, match="CUDA provider"):
        chosen(folder, device="cuda")


def test_both_onnxruntime_packages_at_once_are_named(folder, monkeypatch):
    """fastembed#608: the CPU wheel overwrote the GPU one."""
    ort = onnx_runtime.import_onnxruntime()
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(
        onnx_runtime, "installed_packages", lambda: ["onnxruntime", "onnxruntime-gpu"]
    )
    assert "pip uninstall onnxruntime onnxruntime-gpu" in chosen(folder)[0].reason
