"""Checking and tokenising texts."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np

from sdk.errors import InputError

MAX_TEXT = 1_000_000
_MAX_CHARS_PER_TOKEN = 32  # longer texts are truncated before tokenising


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"a {type(text).__name__} is not a text; pass a str")
    if len(text) > MAX_TEXT:
        raise InputError(
            f"a text of {len(text):,} characters is past the limit of {MAX_TEXT:,}; cut it"
        )
    if not text.strip():
        raise InputError(f"the text {text[:20]!r} is empty; pass some words")
    if found := re.search("[\ud800-\udfff]", text):
        raise InputError(f"the text holds {found[0]!r}, which is not Unicode; decode it as UTF-8")
    return text


class Tokeniser:
    """Tokenises texts or recipes.

    `tokenizer` must pad and truncate to `length`. For a recipe model, `lines` is the maximum number
    of ingredient lines and of step lines.
    """

    def __init__(self, tokenizer: str | bytes, length: int, lines: Sequence[int] = ()) -> None:
        import tokenizers  # late, since images alone do not need it

        buffer = tokenizer.encode() if isinstance(tokenizer, str) else tokenizer
        self._tokenizer = tokenizers.Tokenizer.from_buffer(buffer)
        self._tokenizer.encode_special_tokens = True  # a typed "<eos>" stays text
        self._length, self._lines = length, tuple(lines)

    def encode(self, texts: Sequence[str], *, warn: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Token ids and a mask (0 for padding), each (n, length) or (n, lines, length)."""
        ids = np.zeros((len(texts), sum(self._lines) or 1, self._length), np.int64)
        mask = np.zeros(ids.shape, np.float32)
        max_chars = self._length * _MAX_CHARS_PER_TOKEN
        for row, text in enumerate(texts):
            lines, is_truncated = self._split(text)
            for index, line in lines.items():
                # NFKC, since macOS decomposes accents, and Japanese keyboards type wide letters.
                # After the cut, since it is quadratic in a run of accents.
                encoding = self._tokenizer.encode(unicodedata.normalize("NFKC", line[:max_chars]))
                ids[row, index], mask[row, index] = encoding.ids, encoding.attention_mask
                is_truncated |= bool(encoding.overflowing) or len(line) > max_chars
            if is_truncated and warn:
                limit = f"{self._lines} lines of " * bool(self._lines) + f"{self._length} tokens"
                warnings.warn(f"{text[:40]!r}... is cut to {limit}", UserWarning, stacklevel=4)
        return (ids, mask) if self._lines else (ids[:, 0], mask[:, 0])

    def _split(self, text: str) -> tuple[dict[int, str], bool]:
        """The lines by their index in the input tensor, and whether any were dropped."""
        if not self._lines:
            return {0: " ".join(text.split())}, False
        paragraphs = re.split(r"\n\s*\n", text.strip(), maxsplit=1)
        ingredients, steps = (
            [line for line in paragraphs[i].splitlines() if line.strip()] for i in (0, -1)
        )
        first, second = self._lines
        lines = dict(enumerate(ingredients[:first])) | dict(enumerate(steps[:second], first))
        return lines, len(lines) < len(ingredients) + len(steps)
