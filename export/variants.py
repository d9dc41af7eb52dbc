"""A graph's variants: each is derived from the FP32 graph, linted, and passed through the gate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from export.draft import Draft, npz
from export.errors import ExportError
from export.passes.details import with_optional_auxiliary_outputs
from export.passes.fp16 import to_fp16, without_fp16
from export.passes.fusion import fuse
from export.passes.gelu import with_bounded_gelu
from export.passes.lint import lint
from export.quantisation.ranges import tensor_peaks
from export.quantisation.sensitivity import (
    MIN_INT8_FRACTION,
    Decisions,
    Quantised,
    to_int8,
)
from export.samples import calibration_inputs
from sdk._util.arrays import Arrays
from sdk._util.machine import thread_budget
from sdk.backends.gate import compare
from sdk.backends.onnx_runtime import OnnxRuntime
from sdk.bundle.layout import graph_file, precision_of, reference_file
from sdk.bundle.reader import Bundle
from sdk.errors import InputError

Say = Callable[[str], None]

EXPORTER = 2  # goes up whenever the graphs that export makes improve


def is_outdated(bundle: Bundle) -> bool:
    """Whether an older exporter made it, or it lacks a graph that the others are derived from."""
    graphs = bundle.manifest.graphs.values()
    return any(_is_older(graph.variants.get("fp32", {})) for graph in graphs)


def _is_older(figures: Mapping[str, Any]) -> bool:
    return figures.get("exporter", 1) < EXPORTER


def _is_users(figures: Mapping[str, Any]) -> bool:
    """Whether it was calibrated on a user's photos. Exporter 1 recorded only how many it took."""
    return figures.get("own_photos", figures.get("calibration_items") not in (None, 16, 22))


class Variants:
    def __init__(
        self,
        draft: Draft,
        graph: str,
        calibration: Path | None,
        say: Say,
        decided: Mapping[str, Decisions] | None = None,
    ) -> None:
        """`decided` has INT8 decisions by variant. A user's calibration photos get new ones."""
        self._decided = {} if calibration else decided or {}
        self._draft, self._graph, self._calibration, self._say = draft, graph, calibration, say
        self._spec, self.is_foreign = draft.manifest.graphs[graph], draft.manifest.settings.foreign
        self._inputs, self._expected = draft.reference(graph)

    def ensure(self, variant: str) -> None:
        """Derive `variant`, unless the draft has one that is as good."""
        figures = self._spec.variants.get(variant)
        if (
            figures is None
            or (self._calibration and variant.startswith("int8"))
            or (_is_older(figures) and not _is_users(figures) and variant != "fp32")
        ):
            self.add(variant)

    def inherit(self, earlier: Bundle) -> list[str]:
        """Take the graphs calibrated on a user's photos, and name `earlier`'s variants."""
        variants = earlier.manifest.graphs[self._graph].variants
        for variant, figures in variants.items():
            if _is_users(figures):
                model = onnx.load_from_string(earlier.read(graph_file(self._graph, variant)))
                with contextlib.suppress(ExportError):  # then it is made from the samples
                    self.validate_and_add(variant, model, figures | {"own_photos": True})
        return list(variants)

    def add(self, variant: str) -> None:
        """Derive `variant`, or raise `ExportError` with the measurements that failed."""
        name = graph_file(self._graph, variant)
        self._say(f"{self._draft.manifest.name}: making {name}")
        try:
            self._derive(variant)
        except Exception as error:  # onnx's and onnxruntime's errors share no base class
            if not self.is_foreign or isinstance(error, ExportError | InputError):
                raise
            raise ExportError(f"{name} cannot be made of this network ({error!r})") from error

    def _derive(self, variant: str) -> None:
        if variant == "int8-safe":
            figures = self._spec.variants["int8"]
            self.validate_and_add(variant, without_fp16(self._read("int8")), figures)
        elif variant in ("int8", "int8-cpu"):
            self._add_int8(variant)
        else:
            model = with_bounded_gelu(self._read("fp32"))
            self.validate_and_add(
                variant, to_fp16(model, self._fp32_peaks, safe=variant == "fp16-safe")
            )

    def validate_and_add(
        self,
        variant: str,
        model: ModelProto,
        figures: dict[str, Any] | None = None,
        peaks: dict[str, float] | None = None,
    ) -> None:
        """Lint `model`, run the accuracy gate, and add it to the draft if it passes."""
        name, precision = graph_file(self._graph, variant), precision_of(variant)
        if precision == "fp16":
            peaks = self._fp32_peaks
        faults = [] if variant == "int8-cpu" else lint(model, peaks or {})
        if self.is_foreign:
            # The list of operators is only what we know to work, so the builder gets to try.
            if faults and variant == "fp32":
                self._say(f"TensorRT may refuse it, and onnxruntime would then run it: {faults[0]}")
            faults = [fault for fault in faults if "FP16" in fault]
        if faults:
            raise ExportError(f"{name} is refused: {'; '.join(faults[:5])}")
        data = model.SerializeToString()
        actual = OnnxRuntime(lambda: data, self._spec, thread_budget()).run(self._inputs)
        if variant == "fp32":
            self._complete_reference(actual)
        agreement = compare(self._spec, self._expected, actual)
        if not agreement.passes(precision):
            remedy = "; calibrate on more, and more varied, photos" if precision == "int8" else ""
            raise ExportError(f"{name} is refused: {agreement.shortfall(precision)}{remedy}")
        self._spec.variants[variant] = (figures or {}) | {
            "gate": asdict(agreement),
            "exporter": EXPORTER,
        }
        self._draft.put(name, data)

    def _complete_reference(self, actual: Arrays) -> None:
        """Where a template has one item's outputs, take the FP32 graph's, if it matches those."""
        partial = {n: x for n, x in actual.items() if len(self._expected[n]) < len(x)}
        if not partial:
            return
        first = [{name: x[:1] for name, x in each.items()} for each in (self._expected, actual)]
        if not (agreement := compare(self._spec, *first)).passes("fp32"):
            name = graph_file(self._graph, "fp32")
            raise ExportError(f"{name} is refused: {agreement.shortfall('fp32')}")
        self._expected |= partial
        self._draft.put(reference_file(self._graph), npz(self._inputs | self._expected))

    def decide_int8(self, variant: str) -> Decisions:
        self._say(f"{self._draft.manifest.name}: choosing the layers of {variant}")
        return self._quantised(variant).decisions

    def _quantised(self, variant: str) -> Quantised:
        model, inputs = self._read("fp32"), self._calibration_inputs
        decided = self._decided.get(variant)
        return to_int8(model, self._spec, inputs, for_cpu=variant == "int8-cpu", decided=decided)

    def _add_int8(self, variant: str) -> None:
        inputs = self._calibration_inputs
        result = self._quantised(variant)
        if result.fraction <= MIN_INT8_FRACTION:
            raise ExportError(
                f"{graph_file(self._graph, variant)} is refused: only {result.fraction:.0%} of its "
                f"arithmetic can be in INT8, and over {MIN_INT8_FRACTION:.0%} must be; use fp16"
            )
        model, peaks = result.model, None
        if variant == "int8":
            model = with_bounded_gelu(model)
            peaks = tensor_peaks(model, inputs)
            model = to_fp16(model, peaks)
        else:
            model = with_optional_auxiliary_outputs(fuse(model))
        figures = {
            "int8_share": result.fraction,
            "float_layers": result.float_layers,
            "calibration_items": len(next(iter(inputs.values()))),
            "own_photos": self._calibration is not None,
        }
        self.validate_and_add(variant, model, figures, peaks)

    def _read(self, variant: str) -> ModelProto:
        if variant not in self._spec.variants:
            raise ExportError(
                f"the bundle was written with --only, and has no {variant} graph to derive others "
                "from; export the model again"
            )
        return onnx.load_from_string(self._draft.read(graph_file(self._graph, variant)))

    @functools.cached_property
    def _fp32_peaks(self) -> dict[str, float]:
        # Measured on the bundle's reference inputs, so that the target device needs no photos.
        return tensor_peaks(with_bounded_gelu(self._read("fp32")), self._inputs)

    @functools.cached_property
    def _calibration_inputs(self) -> Arrays:
        inputs = calibration_inputs(self._draft, self._spec, self._calibration, self._say)
        name = next(iter(inputs))
        unseen = [not any(np.array_equal(x, y) for y in self._inputs[name]) for x in inputs[name]]
        if name == "image" and not any(unseen):
            raise ExportError(f"{self._calibration} holds only the gate's photos; pass your own")
        return {name: array[unseen] for name, array in inputs.items()} if any(unseen) else inputs
