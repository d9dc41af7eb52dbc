"""The FP16 and INT8 passes, and the lint that backs them up, on graphs with planted faults."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from export.errors import ExportError
from export.passes.fp16 import to_fp16, without_fp16
from export.passes.graphs import HALF, element_types, layers_by_weight
from export.passes.lint import lint
from export.quantisation.int8 import quantise
from export.quantisation.ranges import layer_channels, tensor_peaks
from export.quantisation.sensitivity import run_on_cpu, to_int8
from export.quantisation.smoothing import smooth
from export.variants import Variants
from sdk.backends.onnx_runtime import create_session
from sdk.bundle.manifest import Graph, Tensor
from tests.helpers import onnx_model, tiny_draft, tiny_images, tiny_network


def run(model, inputs):
    return create_session(model.SerializeToString(), 1).run(None, inputs)[0]


def cosine(first, second):
    return (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second)


def cubing_network():
    """GeM in small: values of 60 are cubed, which FP16 cannot hold, and then multiplied on."""
    return onnx_model(
        """gem (float[N, 4] x) => (float[N, 4] y) {
            features = MatMul (x, first)
            squares = Mul (features, features)
            cubes = Mul (squares, features)
            mixed = MatMul (cubes, second)
            y = Identity (mixed)
        }""",
        first=60 * np.eye(4, dtype=np.float32),
        second=np.eye(4, dtype=np.float32) / 100,
    )


ONES = {"x": np.ones((1, 4), np.float32)}


def test_what_would_overflow_fp16_stays_in_fp32():
    peaks = tensor_peaks(cubing_network(), ONES)
    mixed = to_fp16(cubing_network(), peaks)
    assert element_types(mixed)["features"] == HALF and lint(mixed, peaks) == []
    # The reference evaluator really computes in FP16.
    assert ReferenceEvaluator(mixed).run(None, ONES)[0] == pytest.approx(2160, rel=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_planted_overflow_that_onnxruntime_hides_is_caught():
    peaks = tensor_peaks(cubing_network(), ONES)
    planted = to_fp16(cubing_network(), dict.fromkeys(peaks, 1.0))
    assert not np.isfinite(ReferenceEvaluator(planted).run(None, ONES)[0]).any()
    assert "reaches 2.16e+05, which overflows FP16" in " ".join(lint(planted, peaks))


def test_norms_and_outputs_stay_in_fp32_and_fp16_can_be_undone():
    inputs = {"image": tiny_images(4)}
    mixed = to_fp16(tiny_network(), tensor_peaks(tiny_network(), inputs))
    types = element_types(mixed)
    assert types["hidden"] == HALF and HALF not in (types["normed"], types["length"])
    assert HALF not in element_types(without_fp16(mixed)).values()


@pytest.mark.parametrize("rank", [16, 32])
def test_a_weight_that_is_read_both_ways_stays_in_float(rank):
    rng = np.random.default_rng(0)
    model = onnx_model(
        """tied (float[N, 32] x) => (float[N, 32] y) {
            hidden = MatMul (x, own)
            along = Gemm <transB = 1> (hidden, axes)
            y = MatMul (along, axes)
        }""",
        own=rng.normal(size=(32, 32)).astype(np.float32),
        axes=rng.normal(size=(rank, 32)).astype(np.float32),
    )
    inputs = {"x": rng.normal(size=(8, 32)).astype(np.float32)}
    channels = layer_channels(model, inputs)
    assert list(channels) == ["own"]
    quantised = quantise(*smooth(model, channels, 0.5), list(channels), for_cpu=True)
    assert 0.999 < cosine(run(quantised, inputs), run(model, inputs)) < 1


def quantised_tiny():
    channels = layer_channels(tiny_network(), {"image": tiny_images(8)})
    return quantise(tiny_network(), channels, channels, for_cpu=False)


def set_constant(model, name, array):
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    tensor.CopyFrom(numpy_helper.from_array(array, name))


def test_a_planted_wrong_channel_axis_is_refused():
    model = quantised_tiny()
    assert lint(model, {}) == []
    (node,) = [node for node in model.graph.node if node.output[0] == "raw/weight"]
    node.attribute[0].i = 0
    set_constant(model, "second/scale", np.ones(64, np.float32))
    set_constant(model, "second/zero", np.zeros(64, np.int8))
    with pytest.raises(ExportError, match="axis 0, not the output axis 1"):
        Variants(tiny_draft(), "net", None, print).validate_and_add("int8", model)


@pytest.mark.parametrize(
    "name, array, fault",
    [
        ("int8/zero", np.array(5, np.int8), "zero point must be int8 and 0"),
        ("int8/zero", np.array(0, np.uint8), "zero point must be int8 and 0"),
        ("raw/scale", np.array(0, np.float32), "scales must be positive"),
        ("raw/scale", np.array(1, np.float16), "FP16 scales need opset 19"),
        ("raw/scale", np.array(1, np.float16), "must have its input's type"),
    ],
)
def test_quantisation_that_tensorrt_cannot_take_is_caught(name, array, fault):
    model = quantised_tiny()
    set_constant(model, name, array)
    assert fault in " ".join(lint(model, {}))


def test_an_int32_bias_behind_a_dequantise_is_caught():
    """onnxruntime#14229: its own quantiser writes one, and TensorRT cannot parse it."""
    model = onnx_model(
        "g (float[N, 2] x) => (float[N, 2] y) { b = DequantizeLinear (q, s, z)  y = Add (x, b) }",
        q=np.array([1, 2], np.int32),
        s=np.float32(1),
        z=np.int32(0),
    )
    assert "must be int8" in " ".join(lint(model, {}))


@pytest.mark.parametrize(
    "text, opset, fault",
    [
        ("(float[N, 4] x) => (float[N, 4] y) { y = Gelu (x) }", 20, "not known to work"),
        ("(float[N, 4] x) => (float[N, 4] y) { y = Relu (x) }", 21, "opset 21"),
        ("(int64[N, 4] x) => (float[N, 4] y) { y = Cast <to = 1> (x) }", 18, "x is INT64"),
        ("(float[N, M] x) => (float[N, M] y) { y = Relu (x) }", 18, "dynamic axis"),
        ("(uint8[N, 4] x) => (uint8[N, 4] y) { y = Identity (x) }", 18, "only into a Cast"),
        ("(uint8[N, 4] x) => (int64[2] y) { y = Shape (x) }", 18, "only into a Cast"),
        ("(float[N, 4000] x) => (float[N, 3841] y) { y, i = TopK (x, k) }", 18, "at most 3840"),
    ],
)
def test_what_tensorrt_10_3_lacks_is_caught(text, opset, fault):
    assert fault in " ".join(lint(onnx_model(f"g {text}", opset, k=np.array([3841])), {}))


def test_a_variant_below_the_gate_is_refused_with_its_figures():
    model, draft = tiny_network(), tiny_draft()
    weight = numpy_helper.to_array(model.graph.initializer[3])
    set_constant(model, "second", weight + 0.1 * weight[::-1])
    with pytest.raises(ExportError, match=r"mean cosine vector 0\.99\d+.*needs a mean of 0\.999"):
        Variants(draft, "net", None, print).validate_and_add("fp16", model)
    assert list(draft.manifest.graphs["net"].variants) == ["fp32"]


@given(st.sampled_from([1, 3]), st.sampled_from([1, 2]), st.integers(5, 8), st.booleans())
def test_an_int8_convolution_gives_what_the_float_one_does(kernel, stride, side, for_cpu):
    rng = np.random.default_rng(side)
    model = onnx_model(
        f"g (float[N, 6, {side}, {side}] x) => (float[N, 5, H, W] y) {{ y = Conv (x, w, b) }}",
        w=rng.normal(size=(5, 6, kernel, kernel)).astype(np.float32),
        b=rng.normal(size=5).astype(np.float32),
    )
    shape = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in shape.items())
    inputs = {"x": rng.normal(size=(1, 6, side, side)).astype(np.float32)}
    quantised = quantise(model, layer_channels(model, inputs), ["w"], for_cpu=for_cpu)
    assert 0.999 < cosine(run(quantised, inputs), run(model, inputs)) < 1 - 1e-6


def test_cpu_weights_cannot_saturate_a_cpu_without_vnni():
    channels = layer_channels(tiny_network(), {"image": tiny_images(8)})
    constants = quantise(tiny_network(), channels, channels, for_cpu=True).graph.initializer
    (weights,) = [numpy_helper.to_array(t).astype(int) for t in constants if t.name == "first/int8"]
    assert 255 * np.abs(weights[1:] + weights[:-1]).max() < 2**15 and np.abs(weights).max() > 100


@given(st.floats(0, 1))
def test_smoothing_changes_no_result(strength):
    inputs = {"image": tiny_images(4)}
    smoothed, _ = smooth(tiny_network(), layer_channels(tiny_network(), inputs), strength)
    assert run(smoothed, inputs) == pytest.approx(run(tiny_network(), inputs), abs=1e-5)


def test_the_layer_that_int8_ruins_is_left_in_float():
    """`fragile` reads small differences on top of a large offset, which 8 bits round away."""
    rng = np.random.default_rng(0)
    fragile = rng.normal(size=(32, 32))
    model = onnx_model(
        """g (float[N, 256] x) => (float[N, 32] y) {
            hidden = MatMul (x, sturdy)
            raised = Add (hidden, offset)
            y = MatMul (raised, fragile)
        }""",
        sturdy=rng.normal(0, 1 / 16, (256, 32)).astype(np.float32),
        offset=np.full(32, 500, np.float32),
        fragile=(fragile - fragile.mean(axis=0)).astype(np.float32),
    )
    graph = Graph({"x": Tensor("float32", (256,))}, {"y": Tensor("float32", (32,))}, {}, 1)
    calibration, unseen = ({"x": rng.normal(size=(16, 256)).astype(np.float32)} for _ in range(2))
    result = to_int8(model, graph, calibration, for_cpu=False)
    assert list(layers_by_weight(result.model)) == ["fragile"]
    assert result.fraction == pytest.approx(256 / (256 + 32))
    expected, actual = (run_on_cpu(m, graph, unseen)["y"] for m in (model, result.model))
    assert cosine(expected, actual) > 0.99


def test_smoothing_leaves_a_weight_that_something_else_reads_too():
    rng = np.random.default_rng(0)
    model = onnx_model(
        """g (float[N, 4] x) => (float[N, 3] y) {
            first = Gemm <transB = 1> (x, weight)
            turned = Transpose (weight)
            second = MatMul (x, turned)
            y = Add (first, second)
        }""",
        weight=rng.normal(size=(3, 4)).astype("f"),
    )
    inputs = {"x": (rng.normal(size=(5, 4)) * [1, 1, 1, 100]).astype("f")}
    smoothed, _ = smooth(model, layer_channels(model, inputs), 0.5)
    before, after = (
        create_session(m.SerializeToString(), 1).run(None, inputs) for m in (model, smoothed)
    )
    assert np.allclose(before, after, rtol=1e-4)


def test_on_the_cpu_a_layer_with_one_huge_token_is_scaled_by_token():
    rng = np.random.default_rng(0)
    model = onnx_model(
        """g (float[N, 16, 256] x) => (float[N, 16, 32] y) {
            hidden = MatMul (x, sturdy)
            uneven = Mul (hidden, sizes)
            y = MatMul (uneven, fragile)
        }""",
        sturdy=rng.normal(0, 1 / 16, (256, 32)).astype(np.float32),
        sizes=np.float32([[1000], *[[1]] * 14, [0]]),
        fragile=rng.normal(size=(32, 32)).astype(np.float32),
    )
    graph = Graph({"x": Tensor("float32", (16, 256))}, {"y": Tensor("float32", (16, 32))}, {}, 1)
    calibration, unseen = ({"x": rng.normal(size=(6, 16, 256)).astype("f")} for _ in range(2))
    result = to_int8(model, graph, calibration, for_cpu=True)
    assert result.decisions.by_token == ("fragile",) and result.fraction == pytest.approx(1)
    again = to_int8(model, graph, calibration, for_cpu=True, decided=result.decisions)
    expected, actual = (run_on_cpu(m, graph, unseen)["y"] for m in (model, again.model))
    assert cosine(expected[:, 1], actual[:, 1]) > 0.999 and not actual[:, -1].any()
