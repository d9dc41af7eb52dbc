"""`embedx demo`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click

from embedx.commands.options import NEW_FILE, Runtime, check_overwrite, json_option, runtime_options
from embedx.commands.retrieval import add_with_progress, report_hits
from embedx.output.terminal import say


@click.command()
@click.option("--html", type=NEW_FILE, help="Write a page with outlines and matches.")
@runtime_options
@json_option
def demo(html: Path | None, runtime: Runtime, as_json: bool) -> None:
    """Export the default model, index sample photos, and find one from a tilted part of it."""
    from PIL import Image

    from export.samples import CALIBRATION, GATE, sample_path

    check_overwrite(html, "--html", ".html", ".htm")
    with (
        tempfile.TemporaryDirectory() as folder,
        runtime.retriever(Path(folder, "demo.db")) as retriever,
    ):
        report = add_with_progress(retriever, [sample_path(name) for name in (*GATE, *CALIBRATION)])
        say(f"indexed {report.added} photos; searching with a part of one, tilted")
        query = Path(folder, "tilted-astronaut.jpg")
        with Image.open(sample_path("astronaut")) as photo:
            part = photo.crop((0, 0, photo.width * 4 // 5, photo.height * 4 // 5))
            part.rotate(25, Image.Resampling.BICUBIC, expand=True, fillcolor="grey").save(query)
        report_hits(retriever, query, retriever.search(query, k=3), html, as_json)
