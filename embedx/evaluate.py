"""`embedx eval`."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

import click

from embedx.options import EXISTING, FOLDER, NEW_FILE, Runtime, json_option, runtime_options
from embedx.terminal import show_json, show_table


@click.command("eval")
@click.argument("data", type=EXISTING)
@click.option(
    "--queries", type=FOLDER, multiple=True, help="Your own queries; DATA has the answers."
)
@click.option("--distractors", type=FOLDER, multiple=True, help="More photos to search among.")
@click.option("--store", type=NEW_FILE, help="Keep the index in this file, for the next run.")
@click.option("--peer", is_flag=True, help="Score DINOv2 with SIFT re-ranking instead.")
@runtime_options
@json_option
def evaluate(
    data: Path,
    queries: tuple[Path, ...],
    distractors: tuple[Path, ...],
    store: Path | None,
    peer: bool,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Score the Retriever on a benchmark, or on your own photos.

    DATA is laid out as revisited Oxford or Paris, Holidays, UKBench or the Oxford affine
    sequences. With --queries, an answer is a photo in DATA with the query's file name, or in a
    subfolder named like the query's.
    """
    from benchmarks import datasets, retrieval

    pairs = [] if queries else datasets.affine_pairs(data)
    dataset = None if pairs else datasets.read_dataset(data, queries, distractors)
    with contextlib.ExitStack() as stack:
        searcher: retrieval.Searcher
        if peer:
            from benchmarks.peer import Peer

            searcher = Peer()
        else:
            store = store or Path(stack.enter_context(tempfile.TemporaryDirectory()), "eval.db")
            searcher = stack.enter_context(runtime.open(store))
        if dataset is None:
            table = retrieval.evaluate_outlines(searcher, pairs)
        else:
            table = retrieval.evaluate(searcher, dataset)
    if peer:  # it gives no verdict
        table = {
            n: {k: v for k, v in row.items() if "verified" not in k} for n, row in table.items()
        }
    if as_json:
        show_json(table)
        return
    columns = list(table["all"])
    rows = [[name, *(_cell(c, row.get(c)) for c in columns)] for name, row in table.items()]
    show_table(["", *columns], rows)


def _cell(column: str, value: float | None) -> str:
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    return f"{value:.3f}" if column == "N-S score" else f"{value:.1f}"
