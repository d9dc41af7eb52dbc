"""The command group, and how errors reach the terminal."""

from __future__ import annotations

import errno
import warnings
from typing import Any

import click

from embedx import demo, doctor, evaluate, exporting, retrieval, train
from embedx.terminal import printable, say

_EXTRA_OF = {
    "torch": "export",
    "onnxscript": "export",
    "huggingface_hub": "export",
    "matplotlib": "train",
    "transformers": "dev",
}


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            try:
                return super().invoke(ctx)
            except ModuleNotFoundError as error:
                if error.name not in _EXTRA_OF:
                    raise
                raise click.ClickException(
                    f"this needs {error.name}; in embedx's folder, run "
                    f"`pip install '.[{_EXTRA_OF[error.name]}]'`. A bundle that was exported "
                    "elsewhere needs none of it: pass its folder as the model."
                ) from error
            except OSError as error:
                if error.errno == errno.EPIPE:  # click ends quietly on a closed pipe
                    raise
                raise click.ClickException(printable(str(error))) from error
            except (click.ClickException, click.exceptions.Exit):
                raise
            except Exception as error:
                from sdk import Error

                if isinstance(error, Error):
                    raise click.ClickException(printable(str(error))) from error
                raise


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="embedx")
def main() -> None:
    """Visual matching on TensorRT or onnxruntime."""


for command in (
    exporting.export,
    retrieval.index,
    retrieval.search,
    train.train,
    evaluate.evaluate,
    doctor.doctor,
    demo.demo,
):
    main.add_command(command)
