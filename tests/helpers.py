"""Pictures, tiny models and subprocesses for the tests."""

import collections
import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from click.testing import CliRunner
from onnx import numpy_helper
from PIL import Image

from embedx.cli import main
from export.draft import Draft, npz
from export.passes.graphs import weight_layers
from export.quantisation.sensitivity import run_on_cpu
from export.tensorrt.builder import build_plan
from export.variants import Variants
from sdk.bundle.layout import codebook_file, graph_file, reference_file
from sdk.bundle.manifest import Graph, Manifest, Tensor
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import ImageSettings, RetrievalSettings
from sdk.features.graphs import BUILTIN

ROOT = Path(__file__).parent.parent


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the {name} data set in ../shared/data")
    return path


def sample_path(name):
    """One of scikit-image's photos."""
    return Path(pytest.importorskip("skimage").__path__[0], "data", name)


@functools.cache
def _sample(name, side):
    image = Image.open(sample_path(name)).convert("RGB")
    image.thumbnail((side, side))
    return image


def sample(name, side=256):
    return _sample(name, side).copy()


def embedx(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def python(*arguments, env=None, cwd=ROOT, status=0):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def onnx_model(text, opset=18, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def tiny_network():
    """uint8 in, unit vectors out, with two products and a norm between them."""
    rng = np.random.default_rng(0)
    return onnx_model(
        """tiny (uint8[N, 8, 8, 3] image) => (float[N, 32] vector) {
            pixels = Cast <to = 1> (image)
            flat = Flatten (pixels)
            centred = Sub (flat, middle)
            hidden = MatMul (centred, first)
            normed = LayerNormalization (hidden, gain)
            raw = MatMul (normed, second)
            length = ReduceL2 (raw, last)
            vector = Div (raw, length)
        }""",
        middle=np.float32(128),
        first=rng.normal(0, 0.02, (192, 64)).astype(np.float32),
        gain=np.ones(64, np.float32),
        second=rng.normal(0, 0.1, (64, 32)).astype(np.float32),
        last=np.array([1]),
    )


def tiny_graph():
    return Graph({"image": Tensor("uint8", (8, 8, 3))}, {"vector": Tensor("float32", (32,))}, {}, 4)


def tiny_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), np.uint8)


def tiny_draft(fingerprint="f" * 64):
    """A bundle of `tiny_network` in FP32, for what does not depend on the model."""
    model, graph, inputs = tiny_network(), tiny_graph(), {"image": tiny_images(6)}
    settings = ImageSettings(working_side=64, image_side=8)
    draft = Draft(Manifest("tiny", 1, "test", fingerprint, "none", settings, {"net": graph}, {}))
    draft.put(reference_file("net"), npz(inputs | run_on_cpu(model, graph, inputs)))
    Variants(draft, "net", None, print).validate_and_add("fp32", model)
    return draft


def tiny_retrieval_bundle(folder):
    """A Retriever's model that needs no export: real local features, and a random projection."""
    rng, side = np.random.default_rng(0), 16
    model = onnx_model(
        f"""tiny (uint8[N, {side}, {side}, 3] image) => (float[N, 64] global) {{
            pixels = Cast <to = 1> (image)
            flat = Flatten (pixels)
            centred = Sub (flat, middle)
            raw = MatMul (centred, projection)
            length = ReduceL2 (raw, last)
            global = Div (raw, length)
        }}""",
        middle=np.float32(127.5),
        projection=rng.normal(0, 0.002, (side * side * 3, 64)).astype(np.float32),
        last=np.array([1]),
    )
    tensors = {"image": Tensor("uint8", (side, side, 3))}, {"global": Tensor("float32", (64,))}
    graph, inputs = (
        Graph(*tensors, {}, 4),
        {"image": rng.integers(0, 256, (4, side, side, 3), "u1")},
    )
    settings = RetrievalSettings(image_side=side, attention_threshold=0, local_features="rootsift")
    draft = Draft(Manifest("tiny", 1, "retrieval", "e" * 64, "none", settings, {"delg": graph}, {}))
    draft.put(codebook_file("rootsift"), Bundle(BUILTIN).read(codebook_file("rootsift")))
    draft.put(reference_file("delg"), npz(inputs | run_on_cpu(model, graph, inputs)))
    variants = Variants(draft, "delg", None, print)
    variants.validate_and_add("fp32", model)
    variants.add("int8-cpu")
    return draft.publish(folder)


def tiny_bundle(folder, *variants):
    draft = tiny_draft()
    for variant in variants:
        Variants(draft, "net", None, print).add(variant)
    return draft.publish(folder)


def assert_builds(folder, precision):
    """The bundle's graphs can be had in `precision`, and NVIDIA's builder takes them."""
    trt = pytest.importorskip("tensorrt_rtx")
    embedx("export", folder, "--precision", precision)
    bundle = Bundle(folder)
    for graph, spec in bundle.manifest.graphs.items():
        model = bundle.read(graph_file(graph, precision))
        weights = collections.Counter()
        for tensor in onnx.load_from_string(model).graph.initializer:
            weights[tensor.data_type] += math.prod(tensor.dims)
        stored_as = {"fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}[precision]
        has_layers = weight_layers(onnx.load_from_string(bundle.read(graph_file(graph, "fp32"))))
        assert weights[stored_as] > weights.total() / 2 or not has_layers  # a sum of words has none
        assert len(build_plan(trt, model, spec, 1 << 30)) > len(model) / 4


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
