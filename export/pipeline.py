"""`embedx export`: from a model or a bundle to a bundle with graphs and, on a GPU, engines."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from engines import REVISIONS
from export.destination import existing_bundle
from export.draft import Draft, exclusive
from export.errors import ExportError
from export.foreign.source import ForeignSource
from export.sources import Source
from export.templates import Template, find_template
from export.tensorrt.engine import Built, Target, build_engine
from export.variants import Say, Variants, is_outdated
from sdk.backends import driver
from sdk.bundle.installed import installed_path
from sdk.bundle.layout import precision_of
from sdk.bundle.manifest import revision_name
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError, InputError
from sdk.features.graphs import feature_bundle, needs_feature_graphs

AnySource = Source | ForeignSource | Bundle
_NEXT_WIDER = {"int8": "fp16", "int8-cpu": "fp32", "fp16": "fp32"}


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None: every precision that may be the fastest on this machine
    calibration: Path | None = None
    gpu: int = 0
    replace: bool = False  # make the bundle afresh, even over another model's
    only: Literal["cpu", "gpu"] | None = None  # keep only the graphs that such a device runs

    def __post_init__(self) -> None:
        if self.only not in (None, "cpu", "gpu"):
            raise InputError(f"only={self.only!r}: pass 'cpu', 'gpu' or None")


@dataclass
class Exported:
    bundle: Bundle
    engines: list[Built] = field(default_factory=list)
    no_engine: str | None = None  # why none was built
    refused: list[str] = field(default_factory=list)  # why variants tried by default were refused


def default_folder(source: AnySource) -> Path:
    if isinstance(source, Bundle):
        return source.path
    return installed_path(source.name, source.revision)


def export(source: AnySource, out: Path, options: Options, say: Say) -> Exported:
    """Export `source` to the bundle `out`, and build its engines if there is a GPU.

    If the graph for an explicitly requested precision is refused, raises `ExportError` and leaves
    `out` unchanged. A user's own network falls back to a precision that passes instead.
    """
    out = out.expanduser().absolute()
    if options.only and isinstance(source, Bundle) and source.path == out:
        raise ExportError(f"--only would delete graphs of {out}; name a new folder with --out")
    target, no_engine = None, "--only cpu was given" if options.only == "cpu" else None
    try:
        target = None if no_engine else Target.find(options.gpu)
    except BackendError as error:
        no_engine = str(error)
    precisions = [options.precision] if options.precision else _gpu_precisions(target, options)

    with exclusive(out):
        draft, refused, precisions = _draft(source, out, precisions, options, say)
        result = Exported(draft.publish(out), no_engine=no_engine, refused=refused)
        if target is not None:
            _add_engines(result, precisions, target, options, say)
    return result


def _gpu_precisions(target: Target | None, options: Options) -> list[str]:
    if target is not None:
        return ["fp16", "int8"]
    if options.only:
        return ["fp16"] if options.only == "gpu" else []
    try:
        driver.find_gpu(options.gpu)
    except BackendError:
        return []
    return ["fp16"]  # onnxruntime's CUDA provider uses tensor cores only with this graph


def _draft(
    source: AnySource, out: Path, precisions: list[str], options: Options, say: Say
) -> tuple[Draft, list[str], list[str]]:
    """The finished draft, why variants were refused, and the precisions to build engines in."""
    existing = existing_bundle(source, out, options.replace)
    earlier = None if options.replace else existing
    is_new = False
    if earlier and not options.only and (isinstance(source, Bundle) or not is_outdated(earlier)):
        draft, template = Draft(earlier.manifest, earlier), _template_of(earlier)
    elif isinstance(source, Bundle):
        source.check()
        draft, template = Draft(source.manifest, source), _template_of(source)
    else:
        template = find_template(source) if isinstance(source, Source) else None
        draft, is_new = _new_draft(source, template, say), True

    wanted = list(precisions)
    if options.only == "cpu":
        wanted = ["int8-cpu" if options.precision in (None, "int8") else str(options.precision)]
    elif not options.only and (
        is_new or options.calibration or options.precision in (None, "int8")
    ):
        wanted.append("int8-cpu")  # whatever was requested, so that the fallback is always fast
    refused: list[str] = []
    for graph in draft.manifest.graphs:
        decided = template.contents[graph].int8 if template else None
        variants = Variants(draft, graph, options.calibration, say, decided)
        inherited = variants.inherit(earlier) if is_new and earlier and not options.only else []
        made = [_add(variants, v, options, refused) for v in dict.fromkeys(wanted + inherited)]
        if options.only:
            draft.keep_only(graph, [variant for variant in made if variant] or ["fp32"])
        if options.precision and made[0]:
            precisions = list(dict.fromkeys([*precisions, precision_of(made[0])]))
    return draft, refused, precisions


def _template_of(bundle: Bundle) -> Template | None:
    """A shipped model's template, whose INT8 decisions spare its bundle the slow search."""
    name = revision_name(bundle.manifest.name, bundle.manifest.revision)
    # The decisions name weights, which an older exporter may have named otherwise.
    if name not in REVISIONS or is_outdated(bundle):
        return None
    shipped = Source.shipped(name)
    return find_template(shipped) if shipped.fingerprint == bundle.manifest.fingerprint else None


def _new_draft(source: Source | ForeignSource, template: Template | None, say: Say) -> Draft:
    """With its FP32 graphs, which have passed the gate."""
    if template is not None:
        say(f"{source.name}: binding its weights")
        draft, graphs = template.new_bundle()
    elif isinstance(source, ForeignSource):
        draft, graphs = source.new_bundle(say)
    else:
        from export.from_torch import new_bundle

        say(f"{source.name}: converting from PyTorch")
        draft, graphs = new_bundle(source)
    for graph, model in graphs:
        Variants(draft, graph, None, say).validate_and_add("fp32", model)
    return draft


def _add(variants: Variants, variant: str, options: Options, refused: list[str]) -> str | None:
    """Returns the variant that serves for this one, if any does."""
    try:
        variants.ensure(variant)
    except ExportError as error:
        requested = options.precision is not None and (
            variant == options.precision or (options.only == "cpu")
        )
        if requested and not variants.is_foreign:
            raise
        if not requested or not (wider := _NEXT_WIDER.get(variant)):
            refused.append(str(error))
            return None
        refused.append(f"{error}. Falling back to {wider}")
        return _add(variants, wider, replace(options, precision=wider), refused)
    return variant


def _add_engines(
    result: Exported, precisions: list[str], target: Target, options: Options, say: Say
) -> None:
    for graph, spec in result.bundle.manifest.graphs.items():
        for precision in [p for p in precisions if p in spec.variants]:
            try:
                result.engines.append(_validated_engine(result, graph, precision, target, say))
            except ExportError as error:
                if options.precision and not result.bundle.manifest.settings.foreign:
                    raise
                result.refused.append(str(error))
    if not result.engines:
        result.no_engine = "each was refused; try --precision fp32"
    elif needs_feature_graphs(result.bundle):
        _add_feature_engines(result, target, say)


def _add_feature_engines(result: Exported, target: Target, say: Say) -> None:
    """Build the local feature graphs' engines (FP32 only). onnxruntime runs any refused one."""
    features = feature_bundle(result.bundle)
    for graph in features.manifest.graphs:
        say(f"{result.bundle.manifest.name}: building the engine of {graph} on {target.gpu.name}")
        try:
            result.engines.append(build_engine(features, graph, "fp32", target))
        except BackendError as error:
            result.refused.append(f"the engine of {graph} is refused: {error}")


def _validated_engine(
    result: Exported, graph: str, precision: str, target: Target, say: Say
) -> Built:
    """Build an engine. If it is refused, retry with the sensitive layers in FP32.

    The last try has a fixed batch of 1, since TensorRT 10.3 miscompiles some dynamic transformers.
    """
    spec, faults = result.bundle.manifest.graphs[graph], []
    variants = [precision] if precision == "fp32" else [precision, f"{precision}-safe"]
    tries = [(variant, spec.max_batch) for variant in variants]
    for variant, batch in dict.fromkeys([*tries, (precision, 1)]):
        try:
            if variant != precision:
                draft = Draft(result.bundle.manifest, result.bundle)
                Variants(draft, graph, None, say).add(variant)
                result.bundle = draft.publish(result.bundle.path)
            name = result.bundle.manifest.name
            say(f"{name}: building the {variant} engine on {target.gpu.name}")
            return build_engine(result.bundle, graph, variant, target, batch)
        except (BackendError, ExportError) as error:
            faults.append(f"{variant}{' at batch 1' * (batch < spec.max_batch)}: {error}")
            say(faults[-1])
    raise ExportError(
        f"the {precision} engine is refused ({'; '.join(faults)}); "
        f"the graphs in {result.bundle.path} still serve through onnxruntime"
    )
