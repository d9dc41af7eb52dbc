"""`embedx bench`."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from embedx.commands.options import (
    EXISTING,
    FOLDER,
    NEW_FILE,
    Runtime,
    check_overwrite,
    json_option,
    runtime_options,
)
from embedx.output.terminal import running_clock, say, show, show_json, show_table

if TYPE_CHECKING:
    from sdk.bundle.reader import Bundle


@click.command()
@click.argument("models", nargs=-1)
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1, 4096),
    multiple=True,
    default=(1, 16),
    help="Repeat it for several. Default: 1 and 16.",
)
@click.option("--seconds", type=click.FloatRange(0), default=4.0, help="Time per row. Default: 4.")
@click.option("--peers", is_flag=True, help="Add the other runtimes that are installed.")
@click.option(
    "--photos", type=FOLDER, multiple=True, help="Use these (120 or more), not generated images."
)
@click.option("--queries", type=FOLDER, help="Search with these; --photos has the answers.")
@click.option("--out", type=NEW_FILE, help="Save the run, as .json.")
@click.option("--chart", type=NEW_FILE, help="Draw it, as .svg.")
@click.option("--compare", type=EXISTING, nargs=2, metavar="BEFORE AFTER", help="Two saved runs.")
@runtime_options
@json_option
def bench(
    models: tuple[str, ...],
    batches: tuple[int, ...],
    seconds: float,
    peers: bool,
    photos: tuple[Path, ...],
    queries: Path | None,
    out: Path | None,
    chart: Path | None,
    compare: tuple[Path, Path] | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Time MODELS, which are names or bundles, on this machine. Default: all that are exported."""
    from benchmarks.speed import contenders, hardware, measuring, results, workload
    from sdk._util.files import write_atomically
    from sdk.backends.select import Request

    if compare:
        before, after = map(results.Run.load, compare)
        for key in before.machine | after.machine:
            if before.machine.get(key) != after.machine.get(key):
                say(f"{key}: {before.machine.get(key)} before, {after.machine.get(key)} after")
        header, *lines = results.comparison_table(before, after)
        if as_json:
            show_json([dict(zip(header, line, strict=True)) for line in lines])
        else:
            show_table(header, lines)
        return

    if queries and not photos:
        raise click.UsageError("--queries needs --photos, the folder that holds their answers")
    check_overwrite(out, "--out", ".json")
    check_overwrite(chart, "--chart", ".svg")
    request = Request(runtime.backend, runtime.precision, runtime.device, runtime.threads)
    request.check_gpu()
    bundles = _bundles([*models, *filter(None, [runtime.model])], runtime)
    run = results.Run(hardware.describe(request.threads, request.gpu_index), [])
    with tempfile.TemporaryDirectory() as folder, running_clock() as tell:
        files = workload.make_workload(Path(folder), () if queries else photos, workload.STORED)
        if queries:
            files = workload.with_queries(files, photos, queries)
        for bundle in bundles:
            setting = contenders.Setting(bundle.path, request, files, sorted(set(batches)))
            run.rows.extend(measuring.measure(setting, seconds, peers, tell))
    if not run.rows:
        raise click.ClickException("nothing could run as asked; see `embedx doctor`")

    if out:
        write_atomically(out, json.dumps(dataclasses.asdict(run), indent=1).encode())
    if chart:
        write_atomically(chart, results.chart(run).encode())
    if as_json:
        show_json(dataclasses.asdict(run))
        return
    show("; ".join(f"{key} {value}" for key, value in run.machine.items()))
    for header, *lines in (results.latency_table(run), results.stage_table(run)):
        if lines:
            show("")
            show_table(header, lines)


def _bundles(models: list[str], runtime: Runtime) -> list[Bundle]:
    from functools import partial

    from sdk.bundle.installed import find_bundle, installed_bundles
    from sdk.retriever import DEFAULT_MODEL

    names = models or sorted({bundle.manifest.name for bundle in installed_bundles()})
    return [runtime.exported(partial(find_bundle, name)) for name in names or [DEFAULT_MODEL]]
