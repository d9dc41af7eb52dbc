"""An ONNX image model, wrapped in its preprocessing and a normalisation of its output."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from engines.preprocessing import Preprocessing
from export.foreign.source import OUTPUT, Converted, ForeignSource
from export.passes.folding import folded
from export.passes.graphs import OPSET
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk._util.machine import thread_budget
from sdk.backends.onnx_runtime import create_session, run_session
from sdk.bundle.manifest import MAX_BATCH
from sdk.bundle.settings import Resample
from sdk.errors import InputError

_PREFIX = "own/"  # keeps the file's names apart from the wrapper's


@dataclass(frozen=True)
class OnnxOptions:
    """What an ONNX file does not say of itself."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: int | None = None  # by default, that of its input
    crop_from: int = 0
    resample: Resample = "bilinear"
    bgr: bool = False
    output: str | None = None  # by default, its only output


def onnx_source(path: Path, options: OnnxOptions) -> ForeignSource:
    if options.mean is None or options.std is None:
        raise InputError(
            f"{path} does not say how its pixels are normalised; pass --mean and --std, such as "
            "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 for ImageNet's"
        )
    try:
        model = onnx.load(path)
        data = model.SerializeToString()
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise InputError(f"{path} is not an ONNX model of under 2 GB ({error})") from error
    shape = _input(model, path)[1]
    sides = {size for size in (shape[2:] if shape[1] == 3 else shape[1:3]) if size}
    if len(sides := sides | ({options.size} if options.size else set())) != 1:
        raise InputError(
            f"{path} takes the shape {shape}, where 0 is any size; "
            + ("--size must match it, and it must be square" if sides else "pass --size")
        )
    names = [output.name for output in model.graph.output]
    if (output := options.output or ", ".join(names)) not in names:
        raise InputError(f"{path} has the outputs {', '.join(names)}; choose one with --output")
    mean, std = (tuple(v) * (3 if len(v) == 1 else 1) for v in (options.mean, options.std))
    steps = Preprocessing(sides.pop(), mean, std, options.resample, options.crop_from, options.bgr)
    convert = functools.partial(_convert, model, path, output, steps)
    return ForeignSource(path.stem, sha256(data + output.encode()), steps, convert)


def _input(model: ModelProto, path: Path) -> tuple[ValueInfoProto, list[int]]:
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    shapes = [[max(d.dim_value, 0) for d in each.type.tensor_type.shape.dim] for each in inputs]
    shape = shapes[0] if len(shapes) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]) or shape[0] > 1:
        raise InputError(
            f"{path} takes inputs of the shapes {shapes}; export it with one input of colour "
            "images, NCHW or NHWC, whose batch size is 1 or dynamic"
        )
    if inputs[0].type.tensor_type.elem_type != TensorProto.FLOAT:
        raise InputError(f"{path} does not take float32 pixels; export it in FP32")
    return inputs[0], shape


def _convert(
    model: ModelProto, path: Path, output: str, steps: Preprocessing, inputs: Arrays
) -> Converted:
    given, shape = _input(model, path)
    order = [0, 3, 1, 2] if shape[1] == 3 else [0, 1, 2, 3]
    session = create_session(model.SerializeToString(), thread_budget())
    pixels = np.ascontiguousarray(steps.normalised(inputs["image"]).transpose(order))
    raw = np.concatenate([run_session(session, [output], {given.name: x[None]})[0] for x in pixels])
    if len(raw) != len(pixels) or sum(size > 1 for size in raw.shape[1:]) != 1:
        raise InputError(
            f"the output {output} of {path} has the shape {raw.shape} for {len(pixels)} images; "
            "choose one that is a vector for each image, or export the model with its pooling"
        )
    vectors = raw.reshape(len(raw), -1).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    wrapped = _wrapped(
        _at_our_opset(model, path), given.name, output, steps, order, vectors[0].size
    )
    return Converted(wrapped, {OUTPUT: vectors}, shape[0] or MAX_BATCH)


def _at_our_opset(model: ModelProto, path: Path) -> ModelProto:
    version = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    try:
        return onnx.version_converter.convert_version(model, OPSET) if version < OPSET else model
    except Exception as error:
        raise InputError(
            f"{path} has opset {version}, and cannot be converted ({error}); "
            f"export it with opset {OPSET}"
        ) from error


def _wrapped(
    model: ModelProto, given: str, output: str, steps: Preprocessing, order: list[int], width: int
) -> ModelProto:
    model = onnx.compose.add_prefix(model, _PREFIX)
    model.ir_version = max(model.ir_version, 8)  # older ones list their weights as inputs
    constants: dict[str, np.ndarray] = {
        "channels": np.array([2, 1, 0]),
        "mean": 255 * np.array(steps.mean, np.float32),
        "deviation": 255 * np.array(steps.deviation, np.float32),
        "rows": np.array([-1, width]),
        "last_axis": np.array([1]),
    }
    node, graph = helper.make_node, model.graph
    before = [node("Cast", ["image"], ["rgb"], to=TensorProto.FLOAT)]
    if steps.bgr:
        before.append(node("Gather", ["rgb", "channels"], ["bgr"], axis=3))
    before += [
        node("Sub", [before[-1].output[0], "mean"], ["centred"]),
        node("Div", ["centred", "deviation"], ["scaled"]),
        node("Transpose", ["scaled"], [_PREFIX + given], perm=order),
    ]
    after = [
        node("Reshape", [_PREFIX + output, "rows"], ["flat"]),
        node("ReduceL2", ["flat", "last_axis"], ["length"]),
        node("Div", ["flat", "length"], [OUTPUT]),
    ]
    nodes = [*before, *graph.node, *after]
    for number, each in enumerate(nodes):
        each.name = f"node_{number}"  # INT8 decisions go by name, and a file may give none
    weights = [*graph.initializer, *map(numpy_helper.from_array, constants.values(), constants)]
    side = steps.side
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", side, side, 3])
    vector = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", width])
    graph.CopyFrom(helper.make_graph(nodes, graph.name, [image], [vector], weights))
    return folded(model)
