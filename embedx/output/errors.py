"""How errors and warnings reach the terminal."""

from __future__ import annotations

import contextlib
import shlex
import warnings
from collections.abc import Iterator

import click

from embedx.output.terminal import printable, say

_EXTRA_OF = {
    "cv2": "opencv",
    "torch": "export",
    "onnxscript": "export",
    "matplotlib": "train",
    "optuna": "train",
    "transformers": "hub",
    "timm": "hub",
}


def _missing(package: str, extra: str | None) -> str:
    """The install hint. It lists the extra's packages: pip would look for embedx on PyPI."""
    if extra is None:
        return f"this needs {package}; run `pip install {package}`"
    import importlib.metadata

    listed = [line.partition(";") for line in importlib.metadata.requires("embedx") or []]
    wanted = [name for name, _, marker in listed if f"extra == '{extra}'" in marker]
    message = f"this needs {package}, of the {extra} extra; run `pip install {shlex.join(wanted)}`"
    elsewhere = ", or pass a bundle that was exported elsewhere as --model or --text-model"
    return message + elsewhere * (extra == "export")


@contextlib.contextmanager
def reported_plainly(extra: str | None = None) -> Iterator[None]:
    """Report errors that the user can fix as one line. `extra` is the pip extra to suggest."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            yield
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            if package not in _EXTRA_OF:
                raise
            raise click.ClickException(_missing(package, extra or _EXTRA_OF[package])) from error
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
            raise  # click ends quietly on a closed pipe
        except Exception as error:
            from sdk import Error

            if isinstance(error, Error | OSError):
                raise click.ClickException(printable(str(error))) from error
            raise
