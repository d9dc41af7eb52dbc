"""Choose the INT8 layers by sensitivity, on the calibration photos only, never the gate's."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, helper
from tqdm import tqdm

from export.passes.graphs import FLOAT, Rewrite, layers_by_weight, multiply_adds, weight_layers
from export.quantisation.int8 import quantise
from export.quantisation.ranges import Channels, layer_channels, tensor_peaks
from export.quantisation.skips import find_skips, quantise_skips
from export.quantisation.smoothing import smooth
from export.quantisation.streams import equalise_streams
from sdk._util.arrays import Arrays
from sdk._util.machine import thread_budget
from sdk.backends.gate import LIMITS, compare
from sdk.backends.onnx_runtime import OnnxRuntime, create_session
from sdk.bundle.manifest import Graph

MIN_INT8_FRACTION = 0.5
# Error budgets (1 - cosine), well inside the gate's limit, since unseen photos do worse.
_ERROR_BUDGET = (1 - LIMITS["int8"].mean) * 0.55
_FINAL_ERROR_BUDGET = (1 - LIMITS["int8"].mean) * 0.75  # with skips, or with scales by token
_SMOOTHQUANT_ALPHAS = (0.5, 0.65, 0.8)
_MAX_KEPT_BYTES = 300_000
_TRIAL_ITEMS = 6
_LAYER_TRIAL_ITEMS = 1
_MIN_INPUT_CHANNELS = 32  # fewer gain nothing from INT8
_MIN_LAYER_FRACTION = 2e-4  # of all multiply-adds


@dataclass(frozen=True)
class Decisions:
    """The outcome of the search, which is slow. Applying it again is quick."""

    alpha: float
    layers: tuple[str, ...]  # the weights that are in INT8
    skips: int  # the number of last blocks whose skip connections are too
    measured: dict[str, bytes] | None = None  # each layer's `Channels`, if small enough to keep
    by_token: tuple[str, ...] = ()  # those of `layers` that scale each token on its own


@dataclass(frozen=True)
class Quantised:
    model: ModelProto
    decisions: Decisions
    fraction: float  # of all multiply-adds, attention's included, that are in INT8
    float_layers: int


def run_on_cpu(model: ModelProto, graph: Graph, inputs: Arrays) -> Arrays:
    return OnnxRuntime(model.SerializeToString, graph, thread_budget()).run(inputs)


def to_int8(
    model: ModelProto,
    graph: Graph,
    calibration: Arrays,
    *,
    for_cpu: bool,
    decided: Decisions | None = None,
) -> Quantised:
    """Apply SmoothQuant, then keep in float the layers most sensitive per multiply-add.

    On the CPU, such a matmul is first tried with a scale for each token.
    """
    # The CPU's scales are dynamic, and its skip connections stay in float.
    model, readers = (model, set()) if for_cpu else equalise_streams(model, calibration)
    counts, groups = multiply_adds(model), layers_by_weight(model)
    fractions = {
        weight: sum(counts[layer.node.output[0]] for layer in layers) / sum(counts.values())
        for weight, layers in groups.items()
    }
    candidates = [
        weight
        for weight, (layer, *_) in groups.items()
        if layer.weight.shape[layer.in_axis] >= _MIN_INPUT_CHANNELS
        and fractions[weight] >= _MIN_LAYER_FRACTION
    ]
    if decided and decided.measured:
        kept = decided.measured.items()
        measured = {n: Channels(*np.frombuffer(x, np.float32).reshape(2, -1)) for n, x in kept}
    else:
        measured = layer_channels(model, calibration)

    apply = functools.partial(quantise, for_cpu=for_cpu, stream_readers=readers)

    def result(quantised: ModelProto, decisions: Decisions) -> Quantised:
        fraction = sum(fractions[weight] for weight in decisions.layers)
        return Quantised(quantised, decisions, fraction, len(groups) - len(decisions.layers))

    if decided:
        balanced = smooth(model, measured, decided.alpha, leave=readers)
        model = apply(*balanced, decided.layers, by_token=decided.by_token)
        return result(_skip_quantiser(model, calibration)[1](decided.skips), decided)
    trial = {name: x[:: -(-len(x) // _TRIAL_ITEMS)] for name, x in calibration.items()}
    expected = run_on_cpu(model, graph, trial)

    def error(candidate: ModelProto, items: int = _TRIAL_ITEMS) -> float:
        actual = run_on_cpu(candidate, graph, {name: x[:items] for name, x in trial.items()})
        wanted = {name: x[:items] for name, x in expected.items()}
        return 1 - min(compare(graph, wanted, actual).mean.values())

    def error_with(alpha: float) -> float:
        return error(apply(*smooth(model, measured, alpha, leave=readers), candidates))

    errors = {alpha: error_with(alpha) for alpha in _SMOOTHQUANT_ALPHAS}
    alpha = min(errors, key=errors.__getitem__)
    smoothed, channels = smooth(model, measured, alpha, leave=readers)

    def with_int8(weights: Sequence[str], by_token: Sequence[str] = ()) -> ModelProto:
        return apply(smoothed, channels, [*weights, *by_token], by_token=by_token)

    by_token: list[str] = []
    if min(errors.values()) > _ERROR_BUDGET:
        few = {name: x[:_LAYER_TRIAL_ITEMS] for name, x in trial.items()}
        sensitivity = _layer_sensitivity(smoothed, channels, graph, few, for_cpu)
        progress = tqdm(candidates, "measuring each layer", leave=False, disable=None)
        costs = {weight: sensitivity(weight) / fractions[weight] for weight in progress}
        candidates.sort(key=costs.__getitem__)
        cumulative = list(itertools.accumulate(fractions[weight] for weight in candidates))
        min_count = bisect.bisect_right(cumulative, MIN_INT8_FRACTION) + 1
        extra = bisect.bisect_left(
            range(min_count + 1, len(candidates)),
            True,
            key=lambda count: error(with_int8(candidates[:count])) > _ERROR_BUDGET,
        )
        candidates, rest = candidates[: min_count + extra], candidates[min_count + extra :]
        rest = [weight for weight in rest if for_cpu and not groups[weight][0].is_conv]
        count = bisect.bisect_left(
            range(1, len(rest) + 1),
            True,
            key=lambda n: error(with_int8(candidates, rest[:n])) > _FINAL_ERROR_BUDGET,
        )
        by_token = rest[:count]
    blocks, with_skips = _skip_quantiser(with_int8(candidates, by_token), calibration)
    skips = bisect.bisect_left(
        range(1, blocks + 1), True, key=lambda n: error(with_skips(n)) > _FINAL_ERROR_BUDGET
    )
    packed = {n: np.array([c.peak, c.mean], np.float32).tobytes() for n, c in measured.items()}
    is_kept = for_cpu and sum(map(len, packed.values())) <= _MAX_KEPT_BYTES
    layers = (*candidates, *by_token)
    decisions = Decisions(alpha, layers, skips, packed if is_kept else None, tuple(by_token))
    return result(with_skips(skips), decisions)


def _skip_quantiser(
    model: ModelProto, calibration: Arrays
) -> tuple[int, Callable[[int], ModelProto]]:
    """The number of residual blocks, and a function that quantises the skips of the last so many.

    The blocks must be consecutive, since INT8 is passed on only between neighbours.
    """
    if not (skips := find_skips(model)):
        return 0, lambda _: model
    peaks = tensor_peaks(model, calibration, only=[skip.tensor for skip in skips])
    blocks = list(dict.fromkeys(skip.block for skip in skips))[::-1]

    def with_last(count: int) -> ModelProto:
        return quantise_skips(model, [s for s in skips if s.block in blocks[:count]], peaks)

    return len(blocks), with_last


def _layer_sensitivity(
    model: ModelProto, channels: dict[str, Channels], graph: Graph, inputs: Arrays, for_cpu: bool
) -> Callable[[str], float]:
    """Return a function from a layer's weight name to the error of quantising only its input.

    One session serves all layers: each layer's rounding step is a graph input.
    """
    probe, weights = Rewrite(model), list(channels)
    layers = weight_layers(model)
    for node in model.graph.node:
        if node.output[0] not in layers:
            probe.keep(node)
            continue
        name, source = node.output[0], node.input[0]
        index = probe.constant(f"{name}/place", np.array(weights.index(node.input[1])))
        step = probe.add("Gather", ["steps", index], f"{name}/step")
        counted = probe.add("Div", [source, step], f"{name}/counted")
        rounded = probe.add("Round", [counted], f"{name}/rounded")
        probe.keep(node, {0: probe.add("Mul", [rounded, step], f"{name}/coarse")})
    switched = probe.finish()
    switched.graph.input.append(helper.make_tensor_value_info("steps", FLOAT, [len(weights)]))
    session = create_session(switched.SerializeToString(), thread_budget())
    peaks = np.array([max(channels[w].peak.max(), 1e-6) for w in weights], np.float32)

    def run(rounded_layer: str | None) -> Arrays:
        # A dynamic scale spans the input's actual range; a static one spans -peak to +peak.
        levels = np.where(np.array(weights) == rounded_layer, 255 if for_cpu else 127, 2**23)
        results = session.run(list(graph.outputs), inputs | {"steps": (peaks / levels).astype("f")})
        return dict(zip(graph.outputs, results, strict=True))

    expected = run(None)
    return lambda weight: 1 - min(compare(graph, expected, run(weight)).mean.values())
