"""Options that several commands share, and opening a model with them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from embedx.output.exports import summary
from embedx.output.terminal import running_clock, say

if TYPE_CHECKING:
    from sdk import Embedder, Retriever, Verifier
    from sdk.bundle.settings import LocalFeatureName
    from sdk.store.store import Store

PRECISION = click.Choice(["fp32", "fp16", "int8"], case_sensitive=False)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
local_features_option = click.option(
    "--local-features",
    type=click.Choice(["rootsift", "delg", "delg-binary"]),
    help="For a new store. Each model has a default.",
)

Result = TypeVar("Result")


def caption_options(command: Callable[..., None]) -> Callable[..., None]:
    images = click.option("--images", type=FOLDER, help="Default: the folder of the captions.")
    split = click.option("--split", help="A split's name, or a text file that lists images.")
    return images(split(command))


@contextlib.contextmanager
def existing(location: Path | str) -> Iterator[Store]:
    from sdk.store.store import Store

    with Store(location) as opened:
        opened.existing_model()
        yield opened


@dataclasses.dataclass(frozen=True)
class Runtime:
    model: str | None = None
    backend: str = "auto"
    precision: str | None = None
    device: str | None = None
    threads: int | None = None

    def retriever(
        self,
        store: Path | str,
        local_features: LocalFeatureName | None = None,
        *,
        create: bool = True,
    ) -> Retriever:
        from embedx.output.upgrades import showing_upgrade
        from engines import SHIPPED
        from sdk import Retriever
        from sdk.retrieval.store_models import other_model
        from sdk.store.store import Store

        if not create:
            with existing(store):
                pass
        if recipe := SHIPPED.get(self.model or ""):  # now, and not after a long export
            with Store(store) as peeked:
                stored = peeked.model()
            if stored and stored.name != recipe.name:
                raise other_model(stored, recipe.name, peeked.name)
        with showing_upgrade():
            opened = self.exported(
                lambda: Retriever(store, local_features=local_features, **vars(self))
            )
        say(f"running {opened.backend}")
        return opened

    def embedder(self) -> Embedder:
        from sdk import Embedder

        return self.exported(lambda: Embedder(**vars(self)))

    def verifier(self, default: str | None = None) -> Verifier:
        from sdk import Verifier

        runtime = dataclasses.replace(self, model=self.model or default)
        return self.exported(lambda: Verifier(**vars(runtime)))

    def exported(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, exporting a missing shipped model first. The SDK itself never does."""
        from engines import SHIPPED
        from sdk.bundle.installed import NotExportedError

        try:
            return attempt()
        except NotExportedError as error:
            if error.name not in SHIPPED:
                raise
            say(f"{error.name} is not exported yet; this is done once")
            _export_shipped(error.name, self.precision, self.device)
        return attempt()


def _export_shipped(name: str, precision: str | None, device: str | None) -> None:
    from export import pipeline
    from export.sources import Source
    from sdk.backends.select import Request

    source = Source.shipped(name)
    options = pipeline.Options(precision, gpu=Request(device=device).gpu_index)
    with running_clock() as tell:
        result = pipeline.export(source, pipeline.default_folder(source), options, tell)
    for line in summary(result):
        say(line)


def check_overwrite(
    path: Path | None, option: str, *suffixes: str, source: Path | None = None
) -> None:
    """Check an output path's suffix and folder, so a typo cannot overwrite another kind of file."""
    if path and path.suffix.lower() not in suffixes:
        raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}", param_hint=option)
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}", param_hint=option)
    if path and source and path.exists() and source.exists() and path.samefile(source):
        raise click.BadParameter(
            f"it would overwrite {source}; name another file", param_hint=option
        )


def runtime_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Adds the options of `Runtime`, and passes them on as `runtime`."""

    @click.option("--model", help="A shipped model's name or a bundle's folder.")
    @click.option(
        "--backend", type=click.Choice(["auto", "tensorrt", "onnxruntime"]), default="auto"
    )
    @click.option("--precision", type=PRECISION)
    @click.option("--device", help="cpu, cuda or cuda:N.")
    @click.option("--threads", type=click.IntRange(1))
    @functools.wraps(command)
    def with_runtime(**options: Any) -> Result:
        values = {field.name: options.pop(field.name) for field in dataclasses.fields(Runtime)}
        return command(runtime=Runtime(**values), **options)

    return with_runtime
