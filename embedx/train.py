"""`embedx train`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from embedx.options import EXISTING, FOLDER, json_option
from embedx.terminal import show, show_json, show_table


@click.group()
def train() -> None:
    """Train a model. Repeat the command to resume; start it with torchrun for several GPUs."""


@train.command()
@click.argument("data", nargs=-1, type=EXISTING)
@click.option("--unlabelled", type=FOLDER, multiple=True, help="Photos that are each a class.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--model", default="dinov2-small", show_default=True, help="Whose config to use.")
@click.option("--config", type=EXISTING, help="A TOML file with the settings to change.")
@click.option("--from-scratch", is_flag=True, help="Start with new heads, not the shipped ones.")
@json_option
def delg(
    data: tuple[Path, ...],
    unlabelled: tuple[Path, ...],
    out: Path,
    model: str,
    config: Path | None,
    from_scratch: bool,
    as_json: bool,
) -> None:
    """Train a retrieval model.

    DATA is a folder with a subfolder for each object, UKBench's folder, or a Google Landmarks
    CSV file.
    """
    from training.delg.run import train_delg

    trained = train_delg(
        data, unlabelled, out, base=model, overrides=config, from_scratch=from_scratch
    )
    if trained is None:  # not the first process
        return
    if as_json:
        show_json(vars(trained) | {"checkpoint": str(trained.checkpoint)})
        return
    rows = [
        [name, f"{trained.first[name]:.4g}", f"{best:.4g}"] for name, best in trained.best.items()
    ]
    show_table(["validation", "first", "kept"], rows)
    show(f"next: embedx export {shlex.quote(str(trained.checkpoint))} --out BUNDLE")
