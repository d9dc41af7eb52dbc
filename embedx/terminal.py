"""Results go to stdout; progress and warnings go to stderr."""

from __future__ import annotations

import json
from collections.abc import Sequence

import click


def printable(text: str) -> str:
    """File names may hold escape codes, line breaks, or bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def show(text: str) -> None:
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1))


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
