"""Options that several commands share, and opening a Retriever with them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.terminal import say

if TYPE_CHECKING:
    from sdk import Retriever

PRECISION = click.Choice(["fp32", "fp16", "int8"], case_sensitive=False)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@dataclasses.dataclass(frozen=True)
class Runtime:
    model: str | None = None
    backend: str = "auto"
    precision: str | None = None
    device: str | None = None
    threads: int | None = None
    local_features: str | None = None

    def open(self, store: Path | str) -> Retriever:
        """Exports a shipped model first if it is missing, which the library would never do."""
        from embedx.exporting import export_shipped
        from engines import RECIPES
        from sdk import Retriever
        from sdk.bundle import NotExportedError

        try:
            retriever = Retriever(store, **vars(self))
        except NotExportedError as error:
            if error.name not in RECIPES:
                raise
            say(f"{error.name} is not exported yet; this is done once, and takes a few minutes")
            export_shipped(error.name, self.precision, self.device)
            retriever = Retriever(store, **vars(self))
        say(f"running {retriever.backend}")
        return retriever


def runtime_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of `Runtime`, and passes them on as `runtime`."""

    @click.option("--model", help="A shipped model's name or a bundle's folder.")
    @click.option(
        "--backend", type=click.Choice(["auto", "tensorrt", "onnxruntime"]), default="auto"
    )
    @click.option("--precision", type=PRECISION)
    @click.option("--device", help="cpu, cuda or cuda:N.")
    @click.option("--threads", type=click.IntRange(1))
    @click.option(
        "--local-features",
        type=click.Choice(["rootsift", "delg", "delg-binary"]),
        help="For a new store. Each model has a default.",
    )
    @functools.wraps(command)
    def with_runtime(**options: Any) -> None:
        values = {field.name: options.pop(field.name) for field in dataclasses.fields(Runtime)}
        command(runtime=Runtime(**values), **options)

    return with_runtime
