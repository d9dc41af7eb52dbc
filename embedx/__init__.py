"""The `embedx` command, and `export`. Imports wait until they are needed, so help is instant."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

__all__ = ["export"]


def export(
    model: str | os.PathLike[str] = "dinov2-small",
    *,
    precision: Literal["fp32", "fp16", "int8"] | None = None,
    out: str | os.PathLike[str] | None = None,
    device: str | int | None = None,
    only: Literal["cpu", "gpu"] | None = None,
) -> Path:
    """Do as `embedx export` does, which may download weights. Graphs already made are kept.

    Returns:
        The bundle's folder, which `sdk`'s classes take as their model.

    Raises:
        sdk.Error: The model is unknown, cannot be downloaded, or fails the accuracy gate.
    """
    from export import pipeline
    from export.lookup import find_source
    from sdk._util.log import log
    from sdk.backends.select import Request

    gpu = Request(precision=precision, device=device).gpu_index
    source, options = find_source(os.fspath(model)), pipeline.Options(precision, gpu=gpu, only=only)
    result = pipeline.export(
        source, Path(out or pipeline.default_folder(source)), options, log.info
    )
    for refusal in result.refused:
        log.warning(refusal)
    return result.bundle.path
