"""The command group."""

from __future__ import annotations

import atexit
import gc
from typing import Any

import click

from embedx.commands import (
    bench,
    demo,
    doctor,
    embedding,
    evaluate,
    exporting,
    finding,
    retrieval,
    store,
    train,
    verification,
)
from embedx.output.errors import reported_plainly


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with reported_plainly():
            return super().invoke(ctx)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="embedx")
def main() -> None:
    """Visual matching on TensorRT or onnxruntime."""
    atexit.register(gc.freeze)  # or Python's last collection takes a fifth of a short command


for command in (
    exporting.export,
    retrieval.index,
    retrieval.search,
    finding.find,
    store.store,
    embedding.embed,
    embedding.locate,
    verification.verify,
    verification.classify,
    train.train,
    evaluate.evaluate,
    bench.bench,
    doctor.doctor,
    demo.demo,
):
    main.add_command(command)
