"""`embedx embed` and `embedx locate`."""

from __future__ import annotations

import io
import json
from pathlib import Path

import click

from embedx.commands.options import (
    EXISTING,
    NEW_FILE,
    Runtime,
    check_overwrite,
    json_option,
    runtime_options,
)
from embedx.output.terminal import say, show, show_json, show_table


@click.command()
@click.argument("paths", nargs=-1, type=EXISTING)
@click.option("--text", "texts", multiple=True, help="A text to embed. Repeat it for more.")
@click.option("--out", type=NEW_FILE, help="A .npy or .jsonl file. Default: JSON lines on stdout.")
@runtime_options
@json_option
def embed(
    paths: tuple[Path, ...],
    texts: tuple[str, ...],
    out: Path | None,
    runtime: Runtime,
    as_json: bool,
) -> None:
    """Embed image files, folders and texts.

    With a .npy file, what each of its rows stands for is printed: the images, then the texts.
    """
    import numpy as np
    from tqdm import tqdm

    from sdk._util.files import image_files, write_atomically

    check_overwrite(out, "--out", ".npy", ".jsonl")
    images = [
        file for path in paths for file in (image_files(path) if path.is_dir() else [str(path)])
    ]
    if not images and not texts:
        raise click.UsageError("there is nothing to embed; pass images, or --text")
    with runtime.embedder() as embedder:
        vectors = embedder.embed_texts(texts)
        if images:
            vectors = np.vstack(
                [embedder.embed_images(tqdm(images, "embedding", disable=None)), vectors]
            )
    rows = [{"image": image} for image in images] + [{"text": text} for text in texts]
    if out and out.suffix.lower() == ".npy":
        file = io.BytesIO()
        np.save(file, vectors)
        write_atomically(out, file.getvalue())
        for row in rows:
            show(json.dumps(row) if as_json else next(iter(row.values())))
        return
    lines = (
        json.dumps({**row, "vector": v.tolist()}) for row, v in zip(rows, vectors, strict=True)
    )
    if out:
        write_atomically(out, "".join(f"{line}\n" for line in lines).encode())
        return
    for line in lines:
        click.echo(line)


@click.command()
@click.argument("image", type=click.Path(path_type=Path))
@click.argument("phrases", nargs=-1, required=True)
@click.option("--out", type=NEW_FILE, help="The overlay's file. Default: IMAGE's name.located.png.")
@runtime_options
@json_option
def locate(
    image: Path, phrases: tuple[str, ...], out: Path | None, runtime: Runtime, as_json: bool
) -> None:
    """Show where each of PHRASES is in IMAGE, and write the heatmaps over it as a picture."""
    from embedx.output.overlay import overlay

    out = out or Path(f"{image.stem}.located.png")
    check_overwrite(out, "--out", ".png", ".jpg", ".jpeg", ".webp", source=image)
    with runtime.embedder() as embedder:
        spots = embedder.locate(image, phrases)
    overlay(image, spots).save(out)
    say(f"wrote {out}")
    if as_json:
        show_json([{k: v for k, v in vars(spot).items() if k != "grid"} for spot in spots])
        return
    rows = [
        [s.phrase, *(" ".join(f"{x:.0f}" for x in xs) for xs in (s.point, s.box))] for s in spots
    ]
    show_table(["phrase", "point", "box"], rows)
