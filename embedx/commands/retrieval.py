"""`embedx index` and `embedx search`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.commands.filters import where_option
from embedx.commands.options import (
    EXISTING,
    NEW_FILE,
    Runtime,
    check_overwrite,
    existing,
    json_option,
    local_features_option,
    runtime_options,
)
from embedx.output.hits import hit_json, short_id, with_metadata
from embedx.output.terminal import say, show, show_json, show_table

if TYPE_CHECKING:
    from sdk import AddReport, Hit, Retriever
    from sdk.bundle.settings import LocalFeatureName

Metadata = dict[str, dict[str, Any]]

_text_model_option = click.option("--text-model", help="The bundle's folder for search by text.")


@click.command()
@click.argument("store")
@click.argument("paths", nargs=-1, type=EXISTING)
@click.option("--text", is_flag=True, help="Enable text search, for stored images too.")
@_text_model_option
@click.option(
    "--metadata", type=EXISTING, help="A CSV or .xlsx file: a column image, and any others."
)
@click.option("--ray", metavar="ADDRESS", help="Decode and embed on this Ray cluster.")
@local_features_option
@runtime_options
@json_option
def index(
    store: str,
    paths: tuple[Path, ...],
    text: bool,
    text_model: str | None,
    metadata: Path | None,
    ray: str | None,
    local_features: LocalFeatureName | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Add image files and folders to STORE. Run it again to add what is new or changed."""
    from tqdm import tqdm

    from sdk.store.memory_index import EXACT_UP_TO

    if not (paths or metadata or text or text_model):
        raise click.UsageError("there is nothing to add; pass image files or folders")
    described = _read_metadata(metadata, paths) if metadata else {}
    paths = paths or tuple(map(Path, described))
    with runtime.retriever(store, local_features, create=bool(paths)) as retriever:
        if text or text_model:
            bar = tqdm(desc="adding text search", total=len(retriever), leave=False, disable=None)
            with bar:
                runtime.exported(lambda: retriever.enable_text(text_model, progress=bar.update))
        report = runtime.exported(lambda: add_with_progress(retriever, paths, described, ray))
        if (total := len(retriever)) > EXACT_UP_TO:
            say("bringing the index up to date")
            retriever.build_index()
    for failure in report.failed:
        say(f"failed: {failure}")
    if as_json:
        show_json(dataclasses.asdict(report) | {"total": total})
    else:
        counts = {"with new metadata": report.updated, "moved": report.moved}
        changes = "".join(f"{count} {what}, " for what, count in counts.items() if count)
        unchanged = max(report.skipped - sum(counts.values()), 0)
        show(
            f"{report.added} added, {changes}{unchanged} unchanged, {len(report.failed)} failed; "
            f"{total} in {retriever.name}"
        )
    if paths and not report.added + report.skipped:
        raise click.ClickException(f"no readable image is in {', '.join(map(str, paths))}")


def _read_metadata(table: Path, paths: Sequence[Path]) -> Metadata:
    from training.data.catalogue import read_catalogue

    folders = [path for path in paths if path.is_dir()]
    return read_catalogue(table, folders[0] if len(paths) == len(folders) == 1 else table.parent)


def add_with_progress(
    retriever: Retriever,
    paths: Sequence[Path],
    metadata: Metadata | None = None,
    ray: str | None = None,
) -> AddReport:
    from tqdm import tqdm

    from sdk._util.files import image_files

    total = sum(sum(1 for _ in image_files(p, lambda _: None)) if p.is_dir() else 1 for p in paths)
    bar = tqdm(desc="indexing", total=total, unit=" images", disable=None)
    with bar, contextlib.redirect_stdout(sys.stderr):  # where Ray prints its notices
        return retriever.add(paths, metadata, progress=lambda _: bar.update(), ray=ray)


@click.command()
@click.argument("store")
@click.argument("image", required=False, type=click.Path(path_type=Path))
@click.option("--text", help="Search by these words: alone, or with IMAGE.")
@click.option("--similar", metavar="ID", help="Search with this stored image.")
@_text_model_option
@click.option("-k", type=click.IntRange(1), default=10, show_default=True, help="How many hits.")
@where_option
@click.option("--group-by", metavar="KEY", help="Only the best hit for each value of this key.")
@click.option("--box", type=float, nargs=4, metavar="X0 Y0 X1 Y1", help="Crop the query.")
@click.option("--verify/--no-verify", default=True, help="Check geometry (the default).")
@click.option("--html", type=NEW_FILE, help="Write a page with outlines and matches.")
@runtime_options
@json_option
def search(
    store: str,
    image: Path | None,
    text: str | None,
    similar: str | None,
    text_model: str | None,
    k: int,
    where: dict[str, Any],
    group_by: str | None,
    box: tuple[float, ...] | None,
    verify: bool,
    html: Path | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Find the object of IMAGE in STORE, or the images that fit --text."""
    check_overwrite(html, "--html", ".html", ".htm")
    has_query = image is not None or text is not None
    if has_query == (similar is not None) or (box and image is None):
        raise click.UsageError("pass IMAGE (which --box crops), --text or both, or else --similar")
    with existing(store) as opened:  # a Retriever would create a mistyped one
        has_text = opened.text_model() is not None
    with runtime.retriever(store) as retriever:
        if text is not None and text_model and has_text:
            retriever.enable_text(text_model)
        options: dict[str, Any] = {"where": where, "group_by": group_by}

        def ask() -> list[Hit]:
            if similar is not None:
                return retriever.similar(similar, k, verify=verify, **options)
            if image is None:
                return retriever.search_text(str(text), k, **options)
            return retriever.search(image, k, box=box, verify=verify, text=text, **options)

        if not (hits := runtime.exported(ask)) and where:
            say(f"no image has this metadata; check the case of {', '.join(where)} and the values")
        report_hits(retriever, image or similar or str(text), hits, html, as_json)


def report_hits(
    retriever: Retriever, query: Path | str, hits: list[Hit], html: Path | None, as_json: bool
) -> None:
    if html:
        from embedx.output.page import results_page

        html.write_text(results_page(retriever, query, hits), encoding="utf-8")
        say(f"wrote {html}")
    if as_json:
        show_json(list(map(hit_json, hits)))
        return
    header = ["score", "verified", "inliers", "id"]
    rows = [
        [f"{h.score:.3f}", "yes" if h.verified else "no", str(h.inliers), short_id(h.id, h.path)]
        for h in hits
    ]
    if hits and hits[0].probability is None:  # by text, so nothing is verified
        header, *rows = ([line[0], line[-1]] for line in (header, *rows))
    show_table(*with_metadata(header, rows, [hit.metadata for hit in hits]))
