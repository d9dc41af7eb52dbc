"""`embedx index` and `embedx search`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.options import EXISTING, NEW_FILE, Runtime, json_option, runtime_options
from embedx.terminal import say, show, show_json, show_table

if TYPE_CHECKING:
    from sdk import AddReport, Hit, Retriever


@click.command()
@click.argument("store")
@click.argument("paths", nargs=-1, required=True, type=EXISTING)
@runtime_options
@json_option
def index(store: str, paths: tuple[Path, ...], runtime: Runtime, as_json: bool) -> None:
    """Add image files and folders to STORE. Run it again to add what is new or changed."""
    with runtime.open(store) as retriever:
        report, total = add_with_progress(retriever, paths), len(retriever)
    for failure in report.failed:
        say(f"failed: {failure}")
    if as_json:
        show_json(dataclasses.asdict(report) | {"total": total})
    else:
        show(
            f"{report.added} added, {report.skipped} unchanged, {len(report.failed)} failed; "
            f"{total} in {store}"
        )
    if not report.added + report.skipped:
        raise click.ClickException(f"no readable image is in {', '.join(map(str, paths))}")


def add_with_progress(retriever: Retriever, paths: Sequence[Path]) -> AddReport:
    from tqdm import tqdm

    from sdk.files import image_files

    total = sum(sum(1 for _ in image_files(p, lambda _: None)) if p.is_dir() else 1 for p in paths)
    with tqdm(desc="indexing", total=total, unit=" images", disable=None) as bar:
        return retriever.add(paths, progress=lambda _: bar.update())


def _where(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    where: dict[str, list[Any]] = {}
    for pair in pairs:
        key, is_pair, text = pair.partition("=")
        if not is_pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        where.setdefault(key, []).append(text)
        with contextlib.suppress(ValueError):  # a shell cannot tell 7 from "7", so take both
            value = json.loads(text)
            if not isinstance(value, list | dict):
                json.dumps(value, allow_nan=False)
                where[key].append(value)
    return where


@click.command()
@click.argument("store", type=click.Path(exists=True, dir_okay=False))
@click.argument("image", type=click.Path(path_type=Path))
@click.option("-k", type=click.IntRange(1), default=10, show_default=True, help="How many hits.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", callback=_where, help="By metadata.")
@click.option("--box", type=float, nargs=4, metavar="X0 Y0 X1 Y1", help="Crop the query.")
@click.option("--verify/--no-verify", default=True, help="Check geometry (the default).")
@click.option("--html", type=NEW_FILE, help="Write a page with outlines and matches.")
@runtime_options
@json_option
def search(
    store: str,
    image: Path,
    k: int,
    where: dict[str, Any],
    box: tuple[float, ...] | None,
    verify: bool,
    html: Path | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Find the object of IMAGE in STORE."""
    check_page_name(html)
    with runtime.open(store) as retriever:
        hits = retriever.search(image, k, where=where, box=box, verify=verify)
        report_hits(retriever, image, hits, html, as_json)


def check_page_name(html: Path | None) -> None:
    if html and html.exists() and html.is_file() and html.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(
            f"it would overwrite {html}; name an .html file", param_hint="--html"
        )


def report_hits(
    retriever: Retriever, image: Path, hits: list[Hit], html: Path | None, as_json: bool
) -> None:
    if html:
        from embedx.page import results_page

        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(results_page(retriever, image, hits), encoding="utf-8")
        say(f"wrote {html}")
    if as_json:
        show_json([{k: v for k, v in vars(hit).items() if k != "matches"} for hit in hits])
    else:
        rows = [
            [f"{hit.score:.3f}", "yes" if hit.verified else "no", str(hit.inliers), hit.id]
            for hit in hits
        ]
        show_table(["score", "verified", "inliers", "id"], rows)
