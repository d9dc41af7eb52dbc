"""`embedx export`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import click

from embedx.commands.options import FOLDER, PRECISION, json_option
from embedx.output.exports import summary, to_json
from embedx.output.terminal import running_clock, show, show_json


def _numbers(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r}: give one number or three, as 0.5,0.5,0.5") from None


@click.command()
@click.argument("model", required=False)
@click.option("--precision", type=PRECISION, help="Default: the fastest here that passes the gate.")
@click.option("--out", type=click.Path(path_type=Path), help="The bundle's folder.")
@click.option("--calibration", type=FOLDER, help="Photos to calibrate INT8 on.")
@click.option("--device", default="cuda:0", help="The GPU to build engines for.")
@click.option("--replace", is_flag=True, help="Make it afresh, even over another model's.")
@click.option("--only", type=click.Choice(["cpu", "gpu"]), help="Keep only this device's graphs.")
@click.option("--mean", callback=_numbers, help="ONNX file: R,G,B, for pixels from 0 to 1.")
@click.option("--std", callback=_numbers, help="ONNX file: R,G,B.")
@click.option("--size", type=int, help="ONNX file: the input's side, if that is dynamic.")
@click.option(
    "--crop-from", default=0, help="ONNX file: resize the shorter side to this, and crop."
)
@click.option(
    "--resample",
    type=click.Choice(["bilinear", "bicubic", "lanczos", "nearest"]),
    default="bilinear",
    help="ONNX file: how images are resized.",
)
@click.option("--bgr", is_flag=True, help="ONNX file: it takes BGR, and so do --mean and --std.")
@click.option("--output", help="ONNX file: the output that is the vector.")
@json_option
def export(
    model: str | None,
    precision: str | None,
    out: Path | None,
    calibration: Path | None,
    device: str,
    replace: bool,
    only: Literal["cpu", "gpu"] | None,
    as_json: bool,
    **onnx_options: Any,
) -> None:
    """Write a bundle and, on a GPU, build its TensorRT engine.

    MODEL is a shipped model's name (NAME-r1 for its first revision), a checkpoint, a bundle, a
    Hugging Face or timm model's name or folder, or an ONNX file. With none, every shipped model is
    exported, and --out gets a folder for each.
    """
    from engines import RECIPES
    from export import pipeline
    from export.foreign.onnx_files import OnnxOptions
    from export.lookup import find_source
    from sdk.backends.select import Request

    if device == "cpu":
        raise click.BadParameter(
            "it names a GPU; the CPU's graph is always written", param_hint="--device"
        )
    gpu, results = Request(device=device).gpu_index, []
    options = pipeline.Options(precision, calibration, gpu, replace, only)
    for name in [model] if model else RECIPES:
        source = find_source(name, OnnxOptions(**onnx_options))
        folder = (out if model else out / name) if out else pipeline.default_folder(source)
        with running_clock() as tell:
            results.append(pipeline.export(source, folder, options, tell))
        if not as_json:
            for line in summary(results[-1]):
                show(line)
    if as_json:
        show_json([to_json(result) for result in results])
