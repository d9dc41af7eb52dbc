"""Results go to stdout; progress and warnings go to stderr."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import click

# Controls, line breaks, surrogates, and overrides of direction, which can disguise a name.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """File names may hold escape codes, line breaks, or bytes that are not text."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    click.echo(printable(text), err=True)


@contextlib.contextmanager
def running_clock() -> Iterator[Callable[[str], None]]:
    """Show elapsed time for work with no step count. Yields a `say` that prints above the clock."""
    from tqdm import tqdm

    def tick() -> None:
        while not done.wait(1):
            clock.refresh()

    done, ticking = threading.Event(), threading.Thread(target=tick, daemon=True)
    with tqdm(bar_format="working: {elapsed}", leave=False, disable=None) as clock:
        ticking.start()
        try:
            yield lambda text: tqdm.write(printable(text), sys.stderr)
        finally:
            done.set()
            ticking.join()


def show(text: str) -> None:
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1))


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
