"""Users' own models, from transformers, timm and ONNX files."""

import json
import os

import numpy as np
import onnx
import onnx.reference
import pytest
from PIL import Image

from sdk import Embedder, InputError, Retriever
from sdk.bundle.reader import Bundle
from sdk.features.inputs import image_batch, load_image
from tests.helpers import assert_builds, embedx, onnx_model, sample

NORMALISATION = ("--mean", "0.4,0.5,0.6", "--std", "0.25")


def onnx_file(folder, batch="N", last="Identity (pooled)", opset=13):
    rng = np.random.default_rng(0)
    model = onnx_model(
        f"""g (float[{batch}, 3, 64, 64] image) => (float[{batch}, 32, 1, 1] global) {{
            a = Conv <strides = [4, 4]> (image, first)
            b = Relu (a)
            c = Conv (b, second)
            pooled = GlobalAveragePool (c)
            global = {last}
        }}""",
        first=rng.normal(0, 0.1, (32, 3, 4, 4)).astype(np.float32),
        second=rng.normal(0, 0.1, (32, 32, 3, 3)).astype(np.float32),
    )
    model.opset_import[0].version = opset
    onnx.save(model, folder / "mine.onnx")
    return folder / "mine.onnx"


def assert_agrees(bundle, theirs, precision="fp32", least=0.999):
    photo = sample("chelsea.png")
    with Embedder(bundle, precision=precision) as embedder:
        (ours,) = embedder.embed_images(photo)
    expected = np.asarray(theirs(photo)).ravel()
    assert ours @ expected / np.linalg.norm(expected) > least


def assert_finds(bundle, photos, tmp_path):
    with Retriever(tmp_path / "store.db", bundle) as retriever:
        retriever.add(photos)
    with Retriever(tmp_path / "store.db") as retriever:
        hit = retriever.search(sample("motorcycle_right.png"))[0]
    assert hit.verified and "motorcycle" in hit.id


@pytest.mark.parametrize(("batch", "bgr"), [("N", False), (1, True)])
def test_an_onnx_file_serves_with_the_given_preprocessing(tmp_path, photos, batch, bgr):
    path, out = onnx_file(tmp_path, batch), tmp_path / "bundle"
    embedx("export", path, *NORMALISATION, *["--bgr"] * bgr, "--precision", "fp16", "--out", out)

    def theirs(photo):
        pixels = np.asarray(photo.resize((64, 64), Image.Resampling.BILINEAR)) / 255
        pixels = ((pixels[..., ::-1] if bgr else pixels) - (0.4, 0.5, 0.6)) / 0.25
        feed = {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)}
        return onnx.reference.ReferenceEvaluator(str(path)).run(None, feed)[0]

    assert_agrees(out, theirs)
    assert_finds(out, photos, tmp_path)
    with pytest.raises(InputError, match="has no delg features"):
        Retriever(tmp_path / "delg.db", out, local_features="delg")
    other = embedx("export", path, "--mean", "0.5", "--std", "0.5", "--out", out, status=1)
    assert "holds another model" in other.stderr
    assert_builds(out, "fp16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "pass --mean and --std"),
        (("--mean", "124,116,104", "--std", "58"), "divide"),
        (("--mean", "0.5,0.5", "--std", "1"), "three numbers"),
        ((*NORMALISATION, "--size", "96"), "--size must match"),
        ((*NORMALISATION, "--crop-from", "32"), "cannot crop"),
        ((*NORMALISATION, "--output", "logits"), "has the outputs global"),
    ],
)
def test_wrong_options_are_explained(tmp_path, options, message):
    result = embedx("export", onnx_file(tmp_path), *options, "--out", tmp_path / "out", status=1)
    assert message in result.stderr and not (tmp_path / "out").exists()


def test_a_precision_that_would_ruin_it_falls_back_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr("export.quantisation.sensitivity._MIN_INPUT_CHANNELS", 1000)
    path, out = onnx_file(tmp_path), tmp_path / "bundle"
    result = embedx("export", path, *NORMALISATION, "--precision", "int8", "--out", out)
    assert "only 0% of its arithmetic" in result.stdout and "Falling back to fp16" in result.stdout
    assert set(Bundle(out).manifest.graphs["delg"].variants) == {"fp32", "fp16"}
    embedx("export", out, "--precision", "int8", "--only", "cpu", "--out", tmp_path / "cpu")
    assert set(Bundle(tmp_path / "cpu").manifest.graphs["delg"].variants) == {"fp32"}


def test_an_operator_that_tensorrt_lacks_is_named_and_runs_on_onnxruntime(tmp_path):
    path = onnx_file(tmp_path, last="Shrink (pooled)", opset=18)
    result = embedx("export", path, *NORMALISATION, "--out", tmp_path / "bundle")
    assert "TensorRT may refuse it" in result.stderr and "Shrink" in result.stderr
    with Embedder(tmp_path / "bundle") as embedder:
        assert embedder.embed_images(sample("chelsea.png")).shape == (1, 32)


@pytest.fixture
def vit(tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 64, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder := tmp_path / "vit")
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}
    )
    processor.save_pretrained(folder)
    return (
        folder,
        lambda photo: (
            model.vit(**processor(photo, return_tensors="pt")).last_hidden_state[:, 0].detach()
        ),
    )


@pytest.mark.slow
def test_a_transformers_model_agrees_with_its_library(vit, photos, tmp_path):
    embedx("export", vit[0], "--precision", "fp16", "--out", out := tmp_path / "bundle")
    assert_agrees(out, vit[1])
    assert_finds(out, photos, tmp_path)
    assert_builds(out, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["extra weight", "missing weight", "own code"])
def test_a_model_is_loaded_whole_and_runs_none_of_its_code(vit, tmp_path, fault):
    import safetensors.numpy

    folder, weights = vit[0], safetensors.numpy.load_file(vit[0] / "model.safetensors")
    if fault == "own code":
        (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
        (folder / "config.json").write_text(json.dumps(config))
    elif fault == "extra weight":
        weights["vit.gate.weight"] = np.ones(4, np.float32)
    else:
        del weights["vit.layernorm.weight"]
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    result = embedx("export", folder, "--out", tmp_path / "bundle", status=1)
    assert ("own code is not run" if fault == "own code" else "do not fit") in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_it_is_a_backbone_for_training(vit, photos, tmp_path):
    for path in photos.iterdir():
        (tmp_path / "data" / path.stem).mkdir(parents=True)
        for angle in (0, 8, 16):
            Image.open(path).rotate(angle).save(tmp_path / "data" / path.stem / f"{angle}.png")
    model = f"[model]\nbackbone = '{vit[0]}'\nsizes = [64]\ntraining_size = 64\n"
    (tmp_path / "mine.toml").write_text(
        f"{model}[data]\ncodebook_views = 20\n[loop]\nsteps = 2\nbatch = 4"
    )
    settings = ["--config", tmp_path / "mine.toml"]
    embedx("train", "delg", tmp_path / "data", "--out", tmp_path / "run", *settings)
    embedx("export", tmp_path / "run", "--out", tmp_path / "bundle")
    assert_finds(tmp_path / "bundle", photos, tmp_path)


@pytest.fixture
def timm(monkeypatch):
    """CI keeps it apart: transformers would take up the torchvision that it brings."""
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    if folder := os.environ.get("EMBEDX_TEST_TIMM"):
        monkeypatch.syspath_prepend(folder)
    return pytest.importorskip("timm")


@pytest.mark.slow
def test_a_timm_model_agrees_with_its_library(timm, tmp_path):
    model = timm.create_model("resnet10t", zero_init_last=False).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "resnet", safe_serialization=True)
    embedx("export", tmp_path / "resnet", "--precision", "fp16", "--out", out := tmp_path / "out")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photo, settings = sample("chelsea.png"), Bundle(out).manifest.settings
    ours = image_batch(settings, [load_image(settings, photo)])[0]
    cropped = transform.transforms[1](transform.transforms[0](photo))
    assert np.abs(ours - np.asarray(cropped, float)).mean() < 0.1  # not shifted by a pixel
    model.reset_classifier(0)
    assert_agrees(out, lambda photo: model(transform(photo)[None]).detach())
    assert_builds(out, "fp16")
