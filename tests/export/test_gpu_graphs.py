"""The forms that TensorRT fuses: FP16 around INT8, a GELU that fits FP16, and INT8 skips."""

import numpy as np
import pytest
from onnx import checker, numpy_helper
from onnx.reference import ReferenceEvaluator

from export.draft import Draft, npz
from export.passes.fp16 import to_fp16
from export.passes.fusion import fuse
from export.passes.gelu import with_bounded_gelu
from export.passes.graphs import FLOAT, HALF, element_types
from export.passes.lint import lint
from export.quantisation.int8 import quantise
from export.quantisation.ranges import channel_peaks, layer_channels, tensor_peaks
from export.quantisation.sensitivity import run_on_cpu, to_int8
from export.quantisation.skips import find_skips
from export.quantisation.streams import equalise_streams
from export.variants import Variants
from sdk.backends.onnx_runtime import create_session
from sdk.bundle.layout import graph_file, reference_file
from sdk.bundle.manifest import Graph, Manifest, Tensor
from sdk.bundle.settings import ImageSettings
from tests.helpers import onnx_model


def normal(*shape, scale=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def run(model, inputs):
    return create_session(model.SerializeToString(), 1).run(None, inputs)[0]


def graph_of(model, inputs):
    tensors = (Tensor("float32", x.shape[1:]) for x in (inputs["x"], run(model, inputs)))
    return Graph({"x": next(tensors)}, {"y": next(tensors)}, {}, 4)


def derived(model, inputs, variant):
    """Through export's own steps, the lint and the gate."""
    graph = graph_of(model, inputs)
    draft = Draft(Manifest("m", 1, "test", "f" * 64, "none", ImageSettings(), {"net": graph}, {}))
    draft.put(reference_file("net"), npz(inputs | run_on_cpu(model, graph, inputs)))
    variants = Variants(draft, "net", None, print)
    variants._calibration_inputs = inputs
    variants.validate_and_add("fp32", model)
    variants.add(variant)
    return type(model).FromString(draft.read(graph_file("net", variant)))


def mlp(cubic=0.044715):
    """A residual MLP with the tanh GELU as PyTorch exports it. Two biases reach SigLIP's range."""
    return onnx_model(
        """g (float[N, 32] x) => (float[N, 32] y) {
            raw = MatMul (x, up)
            wide = Add (raw, bias)
            cube = Pow (wide, three)
            scaled = Mul (cubic, cube)
            inner = Add (wide, scaled)
            angle = Mul (root, inner)
            curve = Tanh (angle)
            raised = Add (curve, one)
            gate = Mul (half, raised)
            gelu = Mul (wide, gate)
            narrow = MatMul (gelu, down)
            residual = Add (x, narrow)
            last = MatMul (residual, head)
            y = Identity (last)
        }""",
        up=normal(32, 64, scale=0.3),
        bias=np.float32([1500, -1500, *[0] * 62]),
        down=normal(64, 32, scale=0.1) * np.float32([0.01, *[1] * 63])[:, None],
        head=normal(32, 32, scale=0.2),
        three=np.float32(3),
        cubic=np.float32(cubic),
        root=np.float32((2 / np.pi) ** 0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )


ROWS = {"x": normal(16, 32)}


def test_the_bounded_gelu_is_the_same_function():
    np.testing.assert_allclose(run(with_bounded_gelu(mlp()), ROWS), run(mlp(), ROWS), atol=1e-4)


def test_a_curve_that_only_looks_like_gelu_is_left_alone():
    for rewrite in (with_bounded_gelu, fuse):
        assert "Tanh" in [node.op_type for node in rewrite(mlp(cubic=0.1)).graph.node]
        assert "Tanh" not in [node.op_type for node in rewrite(mlp()).graph.node]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the unused half of its sigmoid
@pytest.mark.parametrize("variant", ["fp16", "int8"])
def test_bias_gelu_and_residual_are_in_fp16_and_do_not_overflow(variant):
    model = derived(mlp(), ROWS, variant)
    checker.check_model(model, full_check=True)
    types = element_types(model)
    in_fp32 = [node.op_type for node in model.graph.node if types.get(node.output[0]) == FLOAT]
    assert in_fp32 == ["Cast", "Identity"] and types["gelu"] == types["residual"] == HALF
    assert ("QuantizeLinear" in [node.op_type for node in model.graph.node]) == (variant == "int8")
    # The reference evaluator really computes in FP16.
    actual, expected = ReferenceEvaluator(model).run(None, ROWS)[0], run(mlp(), ROWS)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def one_layer(weight, inputs):
    model = onnx_model(
        "g (float[N, 32] x) => (float[N, 3] y) { z = MatMul (x, w)  y = Identity (z) }", w=weight
    )
    model = quantise(model, layer_channels(model, inputs), ["w"], for_cpu=False)
    peaks = tensor_peaks(model, inputs)
    mixed = to_fp16(model, peaks)
    assert lint(mixed, peaks) == []
    return model, mixed


def test_scales_lose_nothing_in_fp16_even_for_dead_channels():
    model, mixed = one_layer(normal(32, 3) * np.float32([1, 1e-5, 0]), ROWS)
    before, after = ({t.name: t for t in m.graph.initializer} for m in (model, mixed))
    scales = numpy_helper.to_array(after["w/scale/fp16"])
    assert scales.dtype == np.float16 and scales.min() > 0
    assert np.array_equal(scales, numpy_helper.to_array(before["w/scale"]))


def test_an_int8_product_that_would_overflow_fp16_keeps_fp32_scales():
    _, mixed = one_layer(normal(32, 3, scale=100), {"x": ROWS["x"] * 300})
    assert HALF not in element_types(mixed).values()


def resnet():
    """Two blocks, the first with a projection. One channel of the stream is an outlier."""
    weights = {name: normal(32, 32, 1, 1, scale=0.15, seed=n) for n, name in enumerate("pabcd")}
    weights["p"][0] *= 40
    weights["c"][:, 0] /= 40
    return onnx_model(
        """g (float[N, 32, 4, 4] x) => (float[N, 8] y) {
            a1 = Conv (x, a)
            a2 = Relu (a1)
            a3 = Conv (a2, b, bias)
            projected = Conv (x, p)
            first = Add (a3, projected)
            stream = Relu (first)
            b1 = Conv (stream, c)
            b2 = Relu (b1)
            b3 = Conv (b2, d)
            second = Add (stream, b3)
            last = Relu (second)
            flat = Flatten (last)
            y = MatMul (flat, head)
        }""",
        bias=normal(32),
        head=normal(512, 8) / np.float32([40] * 16 + [1] * 496)[:, None],
        **weights,
    )


MAPS = {"x": normal(16, 32, 4, 4)}


def test_equalising_evens_out_the_stream_and_changes_no_result():
    model, readers = equalise_streams(resnet(), MAPS)
    np.testing.assert_allclose(run(model, MAPS), run(resnet(), MAPS), rtol=1e-3, atol=1e-4)
    before, after = (channel_peaks(m, MAPS, ["stream"])["stream"] for m in (resnet(), model))
    assert readers == {"c"} and after.max() / np.median(after) < 2
    assert before.max() / np.median(before) > 10


def test_a_stream_whose_weight_is_also_used_elsewhere_is_left_alone():
    model = resnet()
    model.graph.node[0].input[1] = "c"
    assert equalise_streams(model, MAPS) == (model, set())


def test_skip_connections_are_quantised_at_the_scale_of_the_layer_beside_them():
    model = derived(resnet(), MAPS, "int8")
    made_by = {node.output[0]: node for node in model.graph.node}
    for total, skip in (("first", "projected"), ("second", "stream")):
        (dequantise,) = [x for x in map(made_by.get, made_by[total].input) if x.op_type != "Conv"]
        assert dequantise.op_type == "DequantizeLinear"
        assert made_by[dequantise.input[0]].input[0] == skip
    readers = [node for node in model.graph.node if "stream" in node.input]
    assert [node.op_type for node in readers] == ["QuantizeLinear"] * 2
    assert readers[0].input == readers[1].input


def test_skips_that_cost_too_much_accuracy_stay_in_float(monkeypatch):
    monkeypatch.setattr("export.quantisation.sensitivity._FINAL_ERROR_BUDGET", 0)
    model = to_int8(resnet(), graph_of(resnet(), MAPS), MAPS, for_cpu=False).model
    assert [skip.tensor for skip in find_skips(model)] == ["projected", "stream"]


def test_the_gate_runs_fp16_scales_as_they_are_written():
    """onnxruntime's optimiser would quantise the bias, with scales whose product underflows."""
    model = onnx_model(
        """g (float[N, 32, 4, 4] x) => (float[N, 32, 4, 4] y) {
            first = Conv (x, a, bias)
            second = Conv (first, b)
            y = Identity (second)
        }""",
        a=normal(32, 32, 1, 1, scale=0.002),
        b=normal(32, 32, 1, 1),
        bias=normal(32, scale=0.5),
    )
    inputs = {"x": MAPS["x"] / 20}
    actual, expected = run(derived(model, inputs, "int8"), inputs), run(model, inputs)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
