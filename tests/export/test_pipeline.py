import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from PIL import Image

from export import pipeline, samples
from export.draft import exclusive
from export.errors import ExportError
from sdk.bundle.reader import Bundle
from tests.helpers import embedx, python, tiny_bundle, tiny_draft, tiny_images


@pytest.fixture
def source(tmp_path):
    return tiny_bundle(tmp_path / "source", "int8-cpu")


@pytest.fixture
def calibration(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(tiny_images(20, seed=1)):
        Image.fromarray(pixels).save(tmp_path / f"photos/{number}.png")
    return tmp_path / "photos"


def test_the_gate_never_sees_a_calibration_photo(source, tmp_path):
    assert not set(samples.GATE) & set(samples.CALIBRATION)
    (tmp_path / "gate").mkdir()
    Image.fromarray(source.reference("net")[0]["image"][0]).save(tmp_path / "gate/0.png")
    with pytest.raises(ExportError, match="only the gate's photos"):
        pipeline.export(source, source.path, pipeline.Options("int8", tmp_path / "gate"), print)


def test_int8_is_calibrated_on_the_users_photos_and_reports_its_share(source, calibration):
    (calibration / "broken.jpg").touch()
    result = embedx("export", source.path, "--precision", "int8", "--calibration", calibration)
    assert "100% of the arithmetic is in INT8" in result.stdout and "broken.jpg" in result.stderr
    variants = Bundle(source.path).manifest.graphs["net"].variants
    assert [variants[name]["calibration_items"] for name in ("int8", "int8-cpu")] == [20, 20]


def test_a_refused_precision_leaves_the_bundle_as_it_was(source, monkeypatch):
    monkeypatch.setattr("export.quantisation.sensitivity._MIN_INPUT_CHANNELS", 1000)
    result = embedx("export", source.path, "--precision", "int8", status=1)
    assert "only 0% of its arithmetic" in result.stderr
    assert Bundle(source.path).manifest == source.manifest


def test_neither_a_users_folder_nor_another_model_is_overwritten(source, calibration, tmp_path):
    refused = embedx("export", source.path, "--out", calibration, "--replace", status=1)
    assert "is not a bundle" in refused.stderr and len(list(calibration.glob("*.png"))) == 20
    other = tiny_draft("0" * 64).publish(tmp_path / "other")
    assert "--replace" in embedx("export", source.path, "--out", other.path, status=1).stderr
    embedx("export", source.path, "--out", other.path, "--replace")
    assert Bundle(other.path).manifest == source.manifest


def test_a_damaged_bundle_is_mended_by_exporting_again(source, tmp_path):
    copy = shutil.copytree(source.path, tmp_path / "copy")
    (copy / "net.fp32.onnx").write_bytes(b"half")
    embedx("export", source.path, "--out", copy)
    assert Bundle(copy).read("net.fp32.onnx") == source.read("net.fp32.onnx")


def test_an_export_waits_for_the_one_that_has_just_made_its_folder(tmp_path):
    out, order = tmp_path / "out", []

    def second():
        with exclusive(out):
            order.append("second")

    with ThreadPoolExecutor(1) as pool, exclusive(out):
        out.mkdir()
        wait([pool.submit(second)], timeout=0.3)
        order.append("first")
    assert order == ["first", "second"] and os.listdir(tmp_path) == ["out"]


KILLED_AT_EACH_RENAME = """
import itertools, os, shutil, sys
from pathlib import Path
from export import pipeline
from sdk.bundle.reader import Bundle

source, photos, folder = map(Path, sys.argv[1:4])
for moment in itertools.count():
    out = folder / str(moment)
    if sys.argv[4] == "existing":
        shutil.copytree(source, out)
    if not os.fork():
        renames = itertools.count()
        sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == moment
                         and os.kill(os.getpid(), 9))
        pipeline.export(Bundle(source), out, pipeline.Options("int8", photos), lambda _: None)
        os._exit(0)
    if os.wait()[1] != 9:
        break
"""


@pytest.mark.parametrize("start", ["new", "existing"])
def test_a_killed_export_leaves_no_half_bundle(no_gpu, source, calibration, tmp_path, start):
    python("-c", KILLED_AT_EACH_RENAME, source.path, calibration, tmp_path / "out", start)
    moments = {int(name.strip(".").split(".")[0]) for name in os.listdir(tmp_path / "out")}
    assert len(moments) >= 5
    for out in (tmp_path / "out" / str(moment) for moment in moments):
        if out.exists():
            Bundle(out).check()
        embedx("export", source.path, "--out", out, "--precision", "int8")
        assert "int8" in Bundle(out).manifest.graphs["net"].variants
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"fingerprint": "0" * 64}], ids=["newer", "damaged"]
)
def test_a_bundle_that_cannot_be_read_is_not_overwritten(tmp_path, change):
    source, out = tiny_bundle(tmp_path / "source").path, tiny_bundle(tmp_path / "out").path
    changed = json.dumps(json.loads((out / "manifest.json").read_text()) | change)
    (out / "manifest.json").write_text(changed)
    assert "--replace" in embedx("export", source, "--out", out, status=1).stderr
    assert (out / "manifest.json").read_text() == changed
    embedx("export", source, "--out", out, "--replace")
