"""`embedx train`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.commands.options import EXISTING, FOLDER, caption_options, json_option
from embedx.output.errors import reported_plainly
from embedx.output.terminal import show, show_json, show_table

if TYPE_CHECKING:
    from training.loop import Trained

Command = Callable[..., None]


class _Training(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with reported_plainly("train"):
            return super().invoke(ctx)


@click.group(cls=_Training)
def train() -> None:
    """Train a model. Repeat the command to resume; start it with torchrun for several GPUs."""


def _run_options(command: Command) -> Command:
    overrides = "A TOML file with the settings to change."
    command = click.option("--config", "overrides", type=EXISTING, help=overrides)(command)
    out = click.Path(file_okay=False, path_type=Path)
    return click.option("--out", type=out, required=True)(json_option(command))


def _photo_options(default: str) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in (
            click.option("--from-scratch", is_flag=True, help="Ignore the shipped weights."),
            click.option(
                "--model", "base", default=default, show_default=True, help="The base config."
            ),
            click.option("--unlabelled", type=FOLDER, multiple=True, help="Each photo is a class."),
            click.argument("labelled", metavar="[DATA]...", nargs=-1, type=EXISTING),
        ):
            command = option(command)
        return command

    return decorate


@train.command()
@_photo_options("dinov2-small")
@_run_options
def delg(as_json: bool, **options: Any) -> None:
    """Train a model for sdk.Retriever.

    DATA is a folder with a subfolder for each object, UKBench's folder, or a Google Landmarks
    CSV file.
    """
    from training.delg.run import train_delg

    _report(train_delg(**options), as_json)


@train.command()
@_photo_options("photos")
@click.option("--trials", type=click.IntRange(0), default=0, help="Search settings with Optuna.")
@_run_options
def siamese(as_json: bool, **options: Any) -> None:
    """Train a model for sdk.Verifier.

    DATA is a folder with a subfolder for each class, or Omniglot's folder. --model is photos,
    omniglot for drawings, koch for the paper's settings, or koch-quick for its network on a CPU.
    """
    from training.siamese.run import train_siamese

    _report(train_siamese(**options), as_json)


@train.command()
@click.argument("captions", type=EXISTING)
@caption_options
@click.option(
    "--model",
    "base",
    type=click.Choice(["beans-small", "beans", "adamine-small", "adamine"]),
    default="beans-small",
    show_default=True,
    help="The base config.",
)
@_run_options
def semantic(as_json: bool, **options: Any) -> None:
    """Train a model for sdk.Embedder.

    CAPTIONS is a CSV file with the columns image, caption and perhaps class; COCO or Karpathy
    JSON; a Flickr token file; Recipe1M's folder; or recipes as JSON lines.
    """
    from training.semantic.run import train_semantic

    _report(train_semantic(**options), as_json)


def _report(trained: Trained | None, as_json: bool) -> None:
    if trained is None:  # not rank 0
        return
    if as_json:
        show_json(vars(trained) | {"checkpoint": str(trained.checkpoint)})
        return
    rows = [
        [name, f"{trained.first[name]:.4g}", f"{best:.4g}"] for name, best in trained.best.items()
    ]
    show_table(["validation", "first", "kept"], rows)
    if (name := "search top-1") in trained.best:
        before, after = trained.first[name], trained.best[name]
        verdict = "" if after > before else "; training did not help, so keep the starting model"
        show(f"held-out photos found first: {before:.1%} before, {after:.1%} after{verdict}")
    show(f"next: embedx export {shlex.quote(str(trained.checkpoint))} --out BUNDLE")
