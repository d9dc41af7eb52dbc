"""How errors and warnings reach the terminal."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import click

from embedx.terminal import printable, say

_EXTRA_OF = {
    "torch": "export",
    "onnxscript": "export",
    "huggingface_hub": "export",
    "matplotlib": "train",
    "optuna": "train",
    "transformers": "dev",
}


@contextlib.contextmanager
def reported_plainly() -> Iterator[None]:
    """Turns what the user can mend into one line, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            yield
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            if package not in _EXTRA_OF:
                raise
            raise click.ClickException(
                f"this needs {package}; in embedx's folder, run "
                f"`pip install '.[{_EXTRA_OF[package]}]'`. A bundle that was exported "
                "elsewhere needs none of it: pass its folder as the model."
            ) from error
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
            raise  # click ends quietly on a closed pipe
        except Exception as error:
            from sdk import Error

            if isinstance(error, Error | OSError):
                raise click.ClickException(printable(str(error))) from error
            raise
