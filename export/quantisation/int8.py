"""INT8 graphs: static symmetric Q/DQ for TensorRT, dynamic scales for CPUs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, helper

from export.passes.graphs import (
    FLOAT,
    FP16_MAX,
    Layer,
    Rewrite,
    attribute,
    peak_along,
    shaped_along,
    weight_layers,
)
from export.quantisation.ranges import Channels

_END = 1 << 30  # past the end of any axis
# Unseen photos exceed the calibrated peaks, and clipping costs far more than a coarser step.
_HEADROOM = 2.0
# Less for a residual stream: it is requantised in every block, so rounding errors add up.
_STREAM_HEADROOM = 1.25


def quantise(
    model: ModelProto,
    channels: dict[str, Channels],
    chosen: Collection[str],
    *,
    for_cpu: bool,
    stream_readers: Collection[str] = (),
    by_token: Collection[str] = (),
) -> ModelProto:
    """Quantise the layers whose weights are in `chosen` to INT8.

    `stream_readers` names the weights of the layers whose input is an equalised residual stream.
    On the CPU, the matmuls in `by_token` scale each token of their input on its own.
    """
    graph = Rewrite(model)
    layers = weight_layers(model)
    consumers = collections.Counter(name for node in model.graph.node for name in node.input)
    rounded: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
    bias_corrections: dict[str, np.ndarray] = {}  # by MatMul output; added to the bias after it
    for node in model.graph.node:
        layer = layers.get(node.output[0])
        if layer is None or node.input[1] not in chosen:
            copy = graph.keep(node)
            is_bias = node.op_type == "Add" and node.input[1] in graph.constants
            if is_bias and node.input[0] in bias_corrections and consumers[node.input[0]] == 1:
                bias = graph.array(node.input[1]) + bias_corrections[node.input[0]]
                copy.input[1] = graph.constant(f"{node.output[0]}/bias", bias)
            continue
        name, weight = node.output[0], node.input[1]
        if weight not in rounded:
            rounded[weight] = _quantise_weights(layer, channels[weight], for_cpu)
        values, scales, correction = rounded[weight]
        bias_inputs = []
        if len(node.input) > 2:
            bias_inputs = [graph.constant(f"{name}/bias", graph.array(node.input[2]) + correction)]
        else:
            bias_corrections[name] = correction
        graph.constant(f"{weight}/scale", scales)
        if for_cpu:
            _add_dynamic(graph, layer, values, bias_inputs, weight in by_token)
        else:
            scale = activation_scale(
                channels[weight].peak.max(), of_stream=weight in stream_readers
            )
            _add_static(graph, layer, values, bias_inputs, graph.constant(f"{name}/scale", scale))
    return graph.finish()


def _quantise_weights(
    layer: Layer, inputs: Channels, for_cpu: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return int8 weights, per-output-channel scales, and the bias correction.

    The correction cancels the mean output error from rounding the weights (Nagel et al., "Data-free
    quantization through weight equalization and bias correction", 2019).
    """
    weight = layer.weight
    peaks = peak_along(weight, layer.out_axis)
    if for_cpu:
        # x86 without VNNI sums two adjacent uint8 x int8 products in 16 bits. To avoid saturation,
        # two adjacent weights may sum to at most 128, and rounding can add 0.5 to each.
        neighbours = weight + np.roll(weight, 1, layer.in_axis)
        peaks = np.maximum(peaks, peak_along(neighbours, layer.out_axis))
    scales = np.maximum(peaks, 1e-12) / 127
    if not for_cpu:
        scales = _exact_in_fp16(scales)
    values = np.rint(weight / scales)
    error = (weight - values * scales) * shaped_along(inputs.mean, layer.in_axis, weight.ndim)
    correction = np.moveaxis(error, layer.out_axis, 0).reshape(scales.size, -1).sum(axis=1)
    return values.astype(np.int8), scales.ravel(), correction


def _exact_in_fp16(scales: np.ndarray) -> np.ndarray:
    """Round scales up to FP16 values, so none clips or becomes 0. Any beyond FP16 are kept."""
    half = np.minimum(scales, FP16_MAX).astype(np.float16)
    above = np.nextafter(half, np.float16(FP16_MAX))
    return np.maximum(scales, np.where(half < scales, above, half)).astype(np.float32)


def activation_scale(peak: float, *, of_stream: bool) -> np.ndarray:
    limit = (_STREAM_HEADROOM if of_stream else _HEADROOM) * max(peak, 1e-6)
    return np.asarray(_exact_in_fp16(np.array(limit / 127, np.float32)))


def add_qdq_pair(graph: Rewrite, source: str, scale: str, name: str) -> str:
    """Add a symmetric Q/DQ pair after `source`, and return its output's name."""
    zero = graph.constant("int8/zero", np.array(0, np.int8))
    quantised = graph.add("QuantizeLinear", [source, scale, zero], f"{name}/q")
    return graph.add("DequantizeLinear", [quantised, scale, zero], f"{name}/dq")


def _add_static(
    graph: Rewrite, layer: Layer, values: np.ndarray, bias: list[str], scale: str
) -> None:
    """Add Q/DQ as TensorRT expects it: on the inputs only, zero points of 0, a float bias."""
    name, weight = layer.node.output[0], layer.node.input[1]
    source = add_qdq_pair(graph, layer.node.input[0], scale, name)
    zeros = graph.constant(f"{weight}/zero", np.zeros(values.shape[layer.out_axis], np.int8))
    parts = [graph.constant(f"{weight}/int8", values), f"{weight}/scale", zeros]
    restored = graph.add("DequantizeLinear", parts, f"{name}/weight", axis=layer.out_axis)
    graph.keep(layer.node, dict(enumerate([source, restored, *bias])))


def _add_dynamic(
    graph: Rewrite, layer: Layer, values: np.ndarray, bias: list[str], by_token: bool
) -> None:
    """Add dynamic quantisation in the form onnxruntime fuses into one uint8 x int8 kernel."""
    name, (source, weight) = layer.node.output[0], layer.node.input[:2]
    if layer.is_conv:  # as im2col and a matmul, for which there is a fast kernel
        source = graph.add("Transpose", [source], f"{name}/nhwc", perm=[0, 2, 3, 1])
        values = values.transpose(2, 3, 1, 0).reshape(-1, len(values))
    elif layer.out_axis == 0:
        values = values.T
    if by_token:
        peaks = _token_peaks(graph, source, name)
        source = graph.add("Div", [source, peaks], f"{name}/levelled")
    quantised, scale, zero = (f"{name}/{part}" for part in ("q", "scale", "zero"))
    graph.nodes.append(
        helper.make_node("DynamicQuantizeLinear", [source], [quantised, scale, zero])
    )
    if layer.is_conv:
        quantised = _im2col(graph, layer, quantised, zero)
    matrix = graph.constant(f"{weight}/int8", values)
    zeros = graph.constant("int8/zero", np.array(0, np.int8))
    result = graph.add("MatMulInteger", [quantised, matrix, zero, zeros], f"{name}/sums")
    result = graph.add("Cast", [result], f"{name}/float", to=FLOAT)
    scale = graph.add("Mul", [scale, f"{weight}/scale"], f"{name}/scales")
    result = graph.add("Mul", [result, scale], f"{name}/scaled")
    if by_token:
        result = graph.add("Mul", [result, peaks], f"{name}/restored")
    if bias:
        result = graph.add("Add", [result, *bias], f"{name}/biased")
    if layer.is_conv:
        graph.add("Transpose", [result], f"{name}/nchw", perm=[0, 3, 1, 2])
    graph.nodes[-1].output[0] = name


def _token_peaks(graph: Rewrite, source: str, name: str) -> str:
    """A few of a transformer's tokens can be a thousand times as large as the rest."""
    axes = graph.constant("int8/last axis", np.array([-1]))
    peaks = graph.add("ReduceMax", [graph.add("Abs", [source], f"{name}/abs"), axes], f"{name}/max")
    floor = graph.constant("int8/least peak", np.array(1e-6, np.float32))
    return graph.add("Max", [peaks, floor], f"{name}/peaks")


def _im2col(graph: Rewrite, layer: Layer, values: str, zero: str) -> str:
    """(B, H, W, C) -> (B, H', W', window * C): the input window at each output position."""
    name, (height, width) = layer.node.output[0], layer.weight.shape[2:]
    top, left, bottom, right = attribute(layer.node, "pads", [0] * 4)
    strides = attribute(layer.node, "strides", [1, 1])

    def numbers(*listed: int) -> str:
        return graph.constant(f"numbers{listed}", np.array(listed))

    if top or left or bottom or right:
        pads = numbers(0, top, left, 0, 0, bottom, right, 0)
        values = graph.add("Pad", [values, pads, zero], f"{name}/padded")
    if [height, width, *strides] == [1, 1, 1, 1]:
        return values
    parts = []
    for y, x in itertools.product(range(height), range(width)):
        ends = numbers(y - height + 1 or _END, x - width + 1 or _END)
        where = [numbers(y, x), ends, numbers(1, 2), numbers(*strides)]
        parts.append(graph.add("Slice", [values, *where], f"{name}/at{y}_{x}"))
    return graph.add("Concat", parts, f"{name}/windows", axis=3)
