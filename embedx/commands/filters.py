"""`--where`."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import click


def _where(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    where: dict[str, list[Any]] = {}
    for pair in pairs:
        key, is_pair, text = pair.partition("=")
        if not is_pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        where.setdefault(key, []).append(text)
        with contextlib.suppress(ValueError):  # a shell cannot tell 7 from "7", so take both
            value = json.loads(text)
            if not isinstance(value, list | dict):
                json.dumps(value, allow_nan=False)
                where[key].append(value)
    return where


where_option = click.option(
    "--where", multiple=True, metavar="KEY=VALUE", callback=_where, help="By metadata."
)
