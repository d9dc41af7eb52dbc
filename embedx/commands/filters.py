"""`--where`, and other values that are typed as KEY=VALUE."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

import click

_CONDITION = re.compile(r"(.+?)(<=|>=|!=|=|<|>)(.*)", re.DOTALL)
_RANGES = {"<": "lt", "<=": "lte", ">": "gt", ">=": "gte"}


def typed(text: str) -> Any:
    """A number, true, false, null or a text in quotes, as in JSON. Anything else is text."""
    with contextlib.suppress(ValueError, RecursionError):
        if not isinstance(value := json.loads(text), list | dict):
            json.dumps(value, allow_nan=False)
            return value
    return text


def _where(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    where: dict[str, Any] = {}
    for text in texts:
        if not (match := _CONDITION.fullmatch(text)):
            raise click.BadParameter(f"{text!r} is not KEY=VALUE, or the same with != < <= > or >=")
        key, operator, value = match.groups()
        if key.endswith(" ") and value.startswith(" "):  # as in 'price <= 3'
            key, value = key.rstrip(), value.strip()
        if operator == "=" and value[:1] in ("<", ">", "="):
            raise click.BadParameter(f"{text!r} has no operator ={value[0]}; use = != < <= > or >=")
        entry = where.setdefault(key, [] if operator == "=" else {})
        if isinstance(entry, list) != (operator == "="):
            raise click.BadParameter(f"{key} has both = and another operator; keep one")
        if operator not in _RANGES:  # a shell cannot tell 7 from "7", so take both
            (entry if operator == "=" else entry.setdefault("ne", [])).extend([value, typed(value)])
        elif re.fullmatch(r"-?\d+,\d+", value):
            raise click.BadParameter(
                f"{text!r} has a comma; write the number with a point, or none"
            )
        else:
            entry[_RANGES[operator]] = (
                float(value) if re.fullmatch(r"-?\.\d+", value) else typed(value)
            )
    return where


where_option = click.option(
    "--where",
    multiple=True,
    metavar="CONDITION",
    callback=_where,
    help="By metadata, such as shop=north, shop!=north or 'price<=3'. Repeat it for more.",
)
