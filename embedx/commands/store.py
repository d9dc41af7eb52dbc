"""`embedx store`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embedx.commands.filters import typed, where_option
from embedx.commands.options import (
    Runtime,
    existing,
    json_option,
    local_features_option,
    runtime_options,
)
from embedx.output.hits import with_metadata
from embedx.output.terminal import say, show, show_json, show_table

if TYPE_CHECKING:
    from sdk.retrieval.catalogue import Catalogue
    from sdk.store.store import Store

_TABLE_ROWS = 1000


@click.group()
def store() -> None:
    """Manage a store: a file, or a postgresql:// URL."""


@contextlib.contextmanager
def _catalogue(location: str) -> Iterator[Catalogue]:
    from sdk.retrieval.catalogue import Catalogue

    with existing(location) as opened:
        yield Catalogue(opened)


@contextlib.contextmanager
def _progress(doing: str, opened: Sized) -> Iterator[Callable[[int], object]]:
    from tqdm import tqdm

    with tqdm(desc=doing, total=len(opened), unit=" images", disable=None) as bar:
        yield bar.update


def _describe(opened: Store, as_json: bool) -> None:
    model, text = opened.existing_model(), opened.text_model()
    facts = {
        "store": opened.name,
        "images": len(opened),
        "bytes": opened.database.size(),
        "model": str(model),
        "local_features": model.local_features,
        "text_model": text and str(text),
        "without_thumbnail": opened.count_without_thumbnail(),
    }
    if as_json:
        show_json(facts)
        return
    for name, value in facts.items():
        show(f"{name.replace('_', ' '):17} {'none' if value is None else value}")


@store.command()
@click.argument("store")
@json_option
def info(store: str, as_json: bool) -> None:
    """Show STORE's size and models, and how many of its images have no thumbnail."""
    with existing(store) as opened:
        _describe(opened, as_json)


@store.command("list")
@click.argument("store")
@where_option
@click.option("--count", is_flag=True, help="Print only how many there are.")
@json_option
def list_items(store: str, where: dict[str, Any], count: bool, as_json: bool) -> None:
    """List STORE's images and their metadata, in the order of their ids."""
    from more_itertools import chunked

    with _catalogue(store) as opened:
        if count:
            show(str(opened.count(where)))
        elif as_json:  # item by item, so that memory stays flat
            click.echo("[", nl=False)
            for number, item in enumerate(opened.items(where)):
                fields = {name: value for name, value in vars(item).items() if name != "vector"}
                click.echo(f"{',' * bool(number)}\n {json.dumps(fields)}", nl=False)
            click.echo("\n]")
        else:
            for page in chunked(opened.items(where), _TABLE_ROWS):
                show_table(
                    *with_metadata(["id"], [[x.id] for x in page], [x.metadata for x in page])
                )


@store.command()
@click.argument("store")
@click.argument("image_id", metavar="ID")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--remove", "keys", metavar="KEY", multiple=True, help="Delete this key.")
@json_option
def update(
    store: str, image_id: str, pairs: tuple[str, ...], keys: tuple[str, ...], as_json: bool
) -> None:
    """Merge values into an image's metadata. 3.99 is a number, and 007 or '"7"' is text."""
    if not (pairs or keys) or not all("=" in pair[1:] for pair in pairs):
        raise click.UsageError("pass each change as KEY=VALUE, or as --remove KEY")
    values = {key: typed(text) for key, text in (pair.split("=", 1) for pair in pairs)}
    with _catalogue(store) as opened:
        opened.update(image_id, values, remove=keys)
        metadata = item.metadata if (item := opened.get(image_id)) else {}
    show_json(metadata) if as_json else show(json.dumps(metadata, ensure_ascii=False))


@store.command()
@click.argument("store")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@where_option
@json_option
def remove(store: str, ids: tuple[str, ...], where: dict[str, Any], as_json: bool) -> None:
    """Remove images from STORE, by id or by --where. Their files are left alone."""
    if bool(ids) == bool(where):
        raise click.UsageError("pass either ids or --where, to say what to remove")
    with _catalogue(store) as opened:
        count = opened.remove(ids) if ids else opened.remove(where=where)
    show_json({"removed": count}) if as_json else show(f"{count} removed")


@store.command()
@click.argument("store")
@click.argument("old")
@click.argument("new")
@json_option
def move(store: str, old: str, new: str, as_json: bool) -> None:
    """Tell STORE that the folder OLD is now NEW. No file is read or moved."""
    with _catalogue(store) as opened:
        count = opened.move(old, new)
    show_json({"moved": count}) if as_json else show(f"{count} moved")
    if not count:
        say(f"no stored file is below {old}; `embedx store list` shows their paths")


@store.command()
@click.argument("store")
@json_option
def check(store: str, as_json: bool) -> None:
    """Read all of STORE, and list what is damaged. The exit status is 1 if anything is."""
    with _catalogue(store) as opened, _progress("checking", opened) as progress:
        found = opened.check(progress=progress)
    if as_json:
        show_json({"faults": found})
    else:
        for line in found or ["no faults"]:
            show(line)
    if found:
        raise click.ClickException(
            f"{opened.name} is damaged; restore a backup, or try `embedx store reembed`"
        )


@store.command()
@click.argument("store")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="List them, and change nothing.")
@click.option("--force", is_flag=True, help="Also drop those whose drive may be unmounted.")
@json_option
def prune(store: str, folder: Path, dry_run: bool, force: bool, as_json: bool) -> None:
    """Drop the images whose files have vanished from FOLDER."""
    with _catalogue(store) as opened:
        report = opened.prune(folder, dry_run=dry_run, force=force)
    dropped, kept = report.dropped, report.kept
    if as_json:
        show_json({"dropped": dropped, "kept": kept, "dry_run": dry_run})
    else:
        for image_id in dropped:
            show(image_id)
    say(f"{'would drop' if dry_run else 'dropped'} {len(dropped)}")
    if kept:
        say(
            f"kept {len(kept)} whose files are missing, such as {kept[0]}: their drive may be "
            "unmounted, or the store a copy from elsewhere; if they are really gone, pass --force"
        )


@store.command()
@click.argument("store")
@click.argument("target")
@json_option
def copy(store: str, target: str, as_json: bool) -> None:
    """Copy STORE, which may be in use, to a new file or URL. Repeat it to resume."""
    with _catalogue(store) as source, _progress("copying", source) as progress:
        source.backup(target, progress=progress)
    with existing(target) as made:
        _describe(made, as_json)


store.add_command(
    click.Command(
        "backup", callback=copy.callback, params=copy.params, help="Another name for copy."
    )
)


@store.command()
@click.argument("store")
@click.argument("target")
@local_features_option
@runtime_options
@json_option
def reembed(
    store: str, target: str, local_features: str | None, runtime: Runtime, as_json: bool
) -> None:
    """Make TARGET from STORE's images, ids and metadata, for --model. Repeat it to resume."""
    from sdk.backends.select import Request
    from sdk.bundle.installed import find_bundle
    from sdk.bundle.layout import RETRIEVAL
    from sdk.retrieval import reembedding
    from sdk.retriever import DEFAULT_MODEL
    from sdk.store.store import Store

    request = Request(runtime.backend, runtime.precision, runtime.device, runtime.threads)
    with existing(store) as source, Store(target) as made:
        bundle = runtime.exported(lambda: find_bundle(runtime.model or DEFAULT_MODEL, RETRIEVAL))
        with _progress("embedding", source) as progress:
            reembedding.reembed(source, made, bundle, local_features, request, progress)
        _describe(made, as_json)
