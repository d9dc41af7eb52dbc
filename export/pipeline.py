"""`embedx export`: from a model or a bundle to a bundle with graphs and, on a GPU, engines."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from export.draft import Draft, exclusive
from export.errors import ExportError
from export.sources import Source
from export.tensorrt.engine import Built, Target, build_engine
from export.variants import Say, Variants
from sdk.backends import driver
from sdk.bundle.layout import MANIFEST, are_bundle_files
from sdk.bundle.manifest import NewerBundleError
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError, BundleError
from sdk.features.graphs import feature_bundle, needs_feature_graphs


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None: every precision that may be the fastest on this machine
    calibration: Path | None = None
    gpu: int = 0
    replace: bool = False  # may another model's bundle be overwritten?


@dataclass
class Exported:
    bundle: Bundle
    engines: list[Built] = field(default_factory=list)
    no_engine: str | None = None  # why none was built
    refused: list[str] = field(default_factory=list)  # why variants tried by default were refused


def export(source: Source | Bundle, out: Path, options: Options, say: Say) -> Exported:
    """Export `source` to the bundle `out`, and build its engines if there is a GPU.

    If the graph for an explicitly requested precision is refused, raises `ExportError` and leaves
    `out` unchanged.
    """
    out = out.expanduser().absolute()
    target, no_engine = None, None
    try:
        target = Target.find(options.gpu)
    except BackendError as error:
        no_engine = str(error)
    precisions = [options.precision] if options.precision else _gpu_precisions(target, options.gpu)

    with exclusive(out):
        draft, is_new = _draft(source, out, options, say)
        refused = []
        for graph, spec in draft.manifest.graphs.items():
            variants = Variants(draft, graph, options.calibration, say)
            # Add the CPU graph whatever was requested, so that the fallback is always fast.
            wants_cpu = is_new or options.calibration or options.precision in (None, "int8")
            for variant in [*precisions, "int8-cpu"] if wants_cpu else precisions:
                recalibrate = options.calibration and variant.startswith("int8")
                if variant in spec.variants and not recalibrate:
                    continue
                try:
                    variants.add(variant)
                except ExportError as error:
                    if variant == options.precision:
                        raise
                    refused.append(str(error))
        result = Exported(draft.publish(out), no_engine=no_engine, refused=refused)
        if target is not None:
            _add_engines(result, precisions, target, options, say)
    return result


def _gpu_precisions(target: Target | None, gpu: int) -> list[str]:
    if target is not None:
        return ["fp16", "int8"]
    try:
        driver.find_gpu(gpu)
    except BackendError:
        return []
    return ["fp16"]  # onnxruntime's CUDA provider uses tensor cores only with this graph


def _draft(source: Source | Bundle, out: Path, options: Options, say: Say) -> tuple[Draft, bool]:
    """The bundle to extend, and whether it has just been made."""
    identity = source.manifest if isinstance(source, Bundle) else source
    existing = None
    try:
        existing = Bundle(out)
    except BundleError as error:
        manifest = (out / MANIFEST).read_bytes() if (out / MANIFEST).is_file() else b""
        is_this_model = identity.fingerprint.encode() in manifest
        if (
            manifest
            and not options.replace
            and (isinstance(error, NewerBundleError) or not is_this_model)
        ):
            raise ExportError(f"{error}. To overwrite it, pass --replace") from error
    if existing is not None and existing.manifest.fingerprint != identity.fingerprint:
        if not options.replace:
            raise ExportError(
                f"{out} holds another model, {existing.manifest.name}, which stores may need; "
                "choose another --out, or pass --replace"
            )
    elif existing is not None and _is_intact(existing):
        return Draft(existing.manifest, existing), False
    if existing is None and out.exists() and not _is_overwritable(out):
        raise ExportError(f"{out} exists and is not a bundle; choose a new or empty folder")

    if isinstance(source, Bundle):
        source.check()
        return Draft(source.manifest, source), False
    from export.from_torch import new_bundle

    say(f"{source.name}: converting from PyTorch")
    draft, graphs = new_bundle(source)
    for graph, model in graphs:
        Variants(draft, graph, None, say).validate_and_add("fp32", model)
    return draft, True


def _is_intact(bundle: Bundle) -> bool:
    try:
        bundle.check()
    except BundleError:
        return False
    return True


def _is_overwritable(folder: Path) -> bool:
    """Whether `folder` is empty or holds only leftover bundle files."""
    if not folder.is_dir():
        return False
    names = {path.name for path in folder.glob("[!.]*")}
    return not names or are_bundle_files(names)


def _add_engines(
    result: Exported, precisions: list[str], target: Target, options: Options, say: Say
) -> None:
    for graph, spec in result.bundle.manifest.graphs.items():
        for precision in [p for p in precisions if p in spec.variants]:
            try:
                result.engines.append(_validated_engine(result, graph, precision, target, say))
            except ExportError as error:
                if options.precision:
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
    """Build an engine. If it is refused, retry once with the sensitive layers in FP32."""
    faults = []
    for variant in [precision] if precision == "fp32" else [precision, f"{precision}-safe"]:
        if variant != precision:
            draft = Draft(result.bundle.manifest, result.bundle)
            Variants(draft, graph, None, say).add(variant)
            result.bundle = draft.publish(result.bundle.path)
        say(f"{result.bundle.manifest.name}: building the {variant} engine on {target.gpu.name}")
        try:
            return build_engine(result.bundle, graph, variant, target)
        except BackendError as error:
            faults.append(f"{variant}: {error}")
            say(faults[-1])
    raise ExportError(
        f"the {precision} engine is refused ({'; '.join(faults)}); "
        f"the graphs in {result.bundle.path} still serve through onnxruntime"
    )
