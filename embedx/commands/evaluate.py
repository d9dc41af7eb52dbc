"""`embedx eval`."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from embedx.commands.options import (
    EXISTING,
    FOLDER,
    NEW_FILE,
    Runtime,
    caption_options,
    check_overwrite,
    json_option,
    local_features_option,
    runtime_options,
)
from embedx.output.terminal import say, show_json, show_table

if TYPE_CHECKING:
    from sdk.bundle.settings import LocalFeatureName

_queries_option = click.option(
    "--queries", type=FOLDER, multiple=True, help="Your own queries; DATA has the answers."
)


class _DefaultToRetrieval(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = not args or args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["retrieval", *args])


@click.group("eval", cls=_DefaultToRetrieval)
def evaluate() -> None:
    """Score a model on a benchmark, or on your own data. The default command is retrieval."""


@evaluate.command()
@click.argument("data", type=EXISTING)
@_queries_option
@click.option("--distractors", type=FOLDER, multiple=True, help="More photos to search among.")
@click.option(
    "--within", type=click.IntRange(0), help="For frames of a route: how many a hit may be off."
)
@click.option("--store", type=NEW_FILE, help="Keep the index in this file, for the next run.")
@click.option("--peer", is_flag=True, help="Score DINOv2 with SIFT re-ranking instead.")
@local_features_option
@runtime_options
@json_option
def retrieval(
    data: Path,
    queries: tuple[Path, ...],
    distractors: tuple[Path, ...],
    within: int | None,
    store: Path | None,
    peer: bool,
    local_features: LocalFeatureName | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """The Retriever: mAP, top-1, outlines and boxes.

    DATA is laid out as revisited Oxford or Paris, Holidays, UKBench or the Oxford affine
    sequences. With --queries, an answer is a photo in DATA with the query's file name, or in a
    subfolder named like the query's. With a folder database and a ground_truth.json in DATA,
    find_all is scored on its boxes.
    """
    from benchmarks.accuracy import boxes, datasets, retrieval
    from sdk import Retriever
    from training.data.photos import list_photos

    pairs, has_boxes = [] if queries else datasets.affine_pairs(data), boxes.has_boxes(data)
    if has_boxes and (peer or queries):
        raise click.UsageError(f"{data} holds labelled boxes; leave out --peer and --queries")
    dataset = (
        None if pairs or has_boxes else datasets.read_dataset(data, queries, distractors, within)
    )
    with contextlib.ExitStack() as stack:
        searcher: retrieval.Searcher
        if peer:
            from benchmarks.accuracy.peer import Peer

            searcher = Peer()
        else:
            store = store or Path(stack.enter_context(tempfile.TemporaryDirectory()), "eval.db")
            searcher = stack.enter_context(runtime.retriever(store, local_features))
        if has_boxes and isinstance(searcher, Retriever):
            others = [photo for folder in distractors for photo in list_photos(folder.absolute())]
            table = boxes.evaluate_boxes(searcher, data, others)
        elif dataset is None:
            table = retrieval.evaluate_outlines(searcher, pairs)
        else:
            table = retrieval.evaluate(searcher, dataset, verdicts=not peer)
    _report(table, as_json)


@evaluate.command()
@click.argument("captions", type=EXISTING)
@caption_options
@runtime_options
@json_option
def captions(
    captions: Path, images: Path | None, split: str | None, runtime: Runtime, as_json: bool
) -> None:
    """The Embedder: recall and median rank, both ways.

    CAPTIONS is in any layout that `embedx train semantic` reads. If it has splits, test is used.
    """
    from benchmarks.accuracy.captions import evaluate_captions
    from training.data.captions import read_captions

    items = read_captions(captions, images, split, default_splits=["test"])
    with runtime.embedder() as embedder:
        _report(evaluate_captions(embedder, items), as_json)


@evaluate.command()
@click.argument("data", type=FOLDER)
@click.option("--split", type=EXISTING, help="A text file that lists the images to use.")
@click.option("--first", type=click.IntRange(1), help="Use only the first N images.")
@runtime_options
@json_option
def pointing(
    data: Path, split: Path | None, first: int | None, runtime: Runtime, as_json: bool
) -> None:
    """The Embedder: the pointing game. DATA is laid out as Flickr30k Entities."""
    from benchmarks.accuracy.captions import evaluate_pointing, read_entities

    images = read_entities(data, split, first)
    with runtime.embedder() as embedder:
        _report(evaluate_pointing(embedder, images), as_json)


@evaluate.command()
@click.argument("data", type=EXISTING)
@_queries_option
@click.option("--brands", is_flag=True, help="With --queries: different pairs are of one brand.")
@click.option("--plot", type=NEW_FILE, help="Draw the ROC curves, as .png or .svg.")
@click.option("--false-accept-rate", type=float, help="Use and print this rate's threshold.")
@runtime_options
@json_option
def pairs(
    data: Path,
    queries: tuple[Path, ...],
    brands: bool,
    plot: Path | None,
    false_accept_rate: float | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """The Verifier: same or different.

    DATA is a CSV file with the columns first, second and same; a folder with a subfolder for each
    class; or UKBench's or Omniglot's folder.
    """
    from benchmarks.accuracy.pairs import (
        brand_pairs,
        evaluate_pairs,
        plot_roc,
        read_pairs,
        score_pairs,
    )
    from sdk.verifier import threshold_for

    check_overwrite(plot, "--plot", ".png", ".svg", ".pdf")
    listed = (brand_pairs if brands else read_pairs)(data, queries)
    with runtime.verifier() as verifier:
        scores, threshold = score_pairs(verifier, listed), verifier.threshold
    if false_accept_rate is not None:
        different = scores["whole"][[not pair.same for pair in listed]]
        threshold = threshold_for(different.tolist(), false_accept_rate)
    table = evaluate_pairs(listed, scores, threshold)
    table["whole"]["threshold"] = threshold
    _report(table, as_json)
    if plot:
        plot_roc(listed, scores, plot)
        say(f"wrote {plot}")


@evaluate.command("one-shot")
@click.argument("data", type=FOLDER)
@runtime_options
@json_option
def one_shot(data: Path, runtime: Runtime, as_json: bool) -> None:
    """The Verifier: Lake's 400 trials, or MNIST. DATA is Omniglot's folder or MNIST's."""
    from benchmarks.accuracy.one_shot import evaluate_runs, read_runs

    runs = read_runs(data)
    with runtime.verifier(default="omniglot") as verifier:
        _report(evaluate_runs(verifier, runs), as_json)


def _report(table: dict[str, dict[str, float]], as_json: bool) -> None:
    if as_json:
        show_json(table)
        return
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [[name, *(_cell(c, row.get(c)) for c in columns)] for name, row in table.items()]
    show_table(["", *columns], rows)


def _cell(column: str, value: float | None) -> str:
    if value is None or isinstance(value, int) or column == "threshold":
        return "" if value is None else str(value)
    return f"{value:.3f}" if column == "N-S score" else f"{value:.1f}"
