"""`embedx find`."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.commands.filters import where_option
from embedx.commands.options import NEW_FILE, Runtime, check_overwrite, json_option, runtime_options
from embedx.output.hits import hit_json, short_id, with_metadata
from embedx.output.terminal import say, show, show_json, show_table

if TYPE_CHECKING:
    from benchmarks.video import Video
    from sdk import Hit, Retriever


@click.command()
@click.argument("store")
@click.argument("source", metavar="IMAGE|VIDEO", type=click.Path(path_type=Path))
@where_option
@click.option("--out", type=NEW_FILE, help="Draw labelled outlines, as a picture or a video.")
@click.option("--label", metavar="KEY", help="Label outlines with this metadata, not the id.")
@runtime_options
@json_option
def find(
    store: str,
    source: Path,
    where: dict[str, Any],
    out: Path | None,
    label: str | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Find every object of STORE in a picture, or follow them through a video.

    For a video, a line tells when each track begins and ends. --json gives a line for each frame.
    """
    from benchmarks.video import VIDEO_SUFFIXES, Video

    is_video = source.suffix.lower() in VIDEO_SUFFIXES
    suffixes = (".mp4", ".avi") if is_video else (".jpg", ".jpeg", ".png", ".webp")
    check_overwrite(out, "--out", *suffixes, source=source)
    video = Video(source) if is_video else None
    with runtime.retriever(store, create=False) as retriever:
        if label:
            retriever.count({label: []})  # it warns of a key that no image has
        if video:
            _follow(retriever, video, where, out, label, as_json)
        else:
            _find(retriever, source, where, out, label, as_json)
    if out:
        say(f"wrote {out}")


def _find(
    retriever: Retriever,
    image: Path,
    where: dict[str, Any],
    out: Path | None,
    label: str | None,
    as_json: bool,
) -> None:
    from embedx.output.outlines import draw_outlines
    from sdk.preprocess.images import load_photo

    hits = retriever.find_all(image, where)
    if out:
        draw_outlines(load_photo(image).pixels, hits, _labels(hits, label)).save(out)
    if as_json:
        show_json(list(map(hit_json, hits)))
    elif hits:
        rows = [[f"{hit.probability:.3f}", _box(hit), short_id(hit.id, hit.path)] for hit in hits]
        show_table(*with_metadata(["probability", "box", "id"], rows, [h.metadata for h in hits]))
    else:
        say("no stored object was found")


def _follow(
    retriever: Retriever,
    video: Video,
    where: dict[str, Any],
    out: Path | None,
    label: str | None,
    as_json: bool,
) -> None:
    from PIL import Image
    from tqdm import tqdm

    from embedx.output.outlines import draw_outlines, video_writer

    tracker, before = retriever.tracker(where), dict[int | None, "Hit"]()
    with video_writer(out, video.fps) if out else contextlib.nullcontext() as write:
        for number, bgr in enumerate(tqdm(video, "tracking", video.count or None, disable=None)):
            hits = tracker.update(frame := bgr[..., ::-1])
            if write:
                write(draw_outlines(Image.fromarray(frame), hits, _labels(hits, label)))
            now = {hit.track: hit for hit in hits}
            if as_json:
                click.echo(json.dumps({"frame": number, "hits": list(map(hit_json, hits))}))
            else:
                _tell_changes(number, before, now)
            before = now


def _tell_changes(frame: int, before: dict[int | None, Hit], now: dict[int | None, Hit]) -> None:
    from tqdm import tqdm

    for verb, shown, other in (("ends", before, now), ("begins", now, before)):
        for hit in (hit for track, hit in shown.items() if track not in other):
            with tqdm.external_write_mode():
                name = short_id(hit.id, hit.path)
                show(f"frame {frame}: track {hit.track} {verb} at {_box(hit)}: {name}")


def _box(hit: Hit) -> str:
    return " ".join(str(round(value)) for value in hit.box or ())


def _labels(hits: list[Hit], key: str | None) -> list[str]:
    names = (short_id(hit.id, hit.path).removeprefix(".../") for hit in hits)
    return [str(hit.metadata.get(key or "", name)) for hit, name in zip(hits, names, strict=True)]
