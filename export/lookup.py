"""From what a user calls a model to a source for its bundle."""

from __future__ import annotations

from pathlib import Path

from engines import RECIPES, SHIPPED
from engines.backbones import BACKBONES, is_hub_model
from export.foreign.onnx_files import OnnxOptions, onnx_source
from export.pipeline import AnySource
from export.sources import Source
from sdk.bundle.installed import installed_bundles
from sdk.bundle.reader import Bundle
from sdk.errors import InputError
from training.checkpoint import CHECKPOINT_FILE, RESUME_FILE


def find_source(model: str, onnx_options: OnnxOptions | None = None) -> AnySource:
    path = Path(model)
    if path.suffix.lower() == ".onnx" and path.is_file():
        return onnx_source(path, onnx_options or OnnxOptions())
    if onnx_options not in (None, OnnxOptions()):
        raise InputError(f"{model} is not an ONNX file; leave out the options of preprocessing")
    if model in SHIPPED:
        return Source.shipped(model)
    if path.is_file() or ((path / CHECKPOINT_FILE).exists() and not is_hub_model(model)):
        return Source.trained(path)
    if (path / RESUME_FILE).exists():
        return Source.trained(path / RESUME_FILE)  # which says how to finish it
    if path.is_dir() and not is_hub_model(model):
        return Bundle(path)
    for bundle in [] if path.is_dir() else installed_bundles():
        if model in bundle.manifest.names:
            return bundle
    if is_hub_model(name := BACKBONES[model].repository if model in BACKBONES else model):
        from export.foreign.hub import hub_source

        return hub_source(name)
    raise InputError(
        f"{model!r} is not a checkpoint, bundle or model; pass a path, a name on the hub such as "
        f"facebook/dinov2-base, or one of {', '.join(RECIPES)}"
    )
