"""Recipes as text, and their classes."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Sequence

_MIN_CLASS = 4  # recipes
_JOINING_WORDS = frozenset("a and de for in la of on the with".split())


def recipe_text(ingredients: Iterable[str], steps: Iterable[str]) -> str:
    """A line for each ingredient, an empty line, and a line for each step."""
    return "\n\n".join(
        "\n".join(" ".join(line.split()) for line in part if line.strip())
        for part in (ingredients, steps)
    )


def title_classes(titles: Sequence[str], counted: Sequence[bool]) -> list[str]:
    """Each title's commonest bigram, as in Recipe1M, or "" if it is rare.

    Only the `counted` titles say what is common.
    """
    words = (re.findall(r"\w+", title.casefold()) for title in titles)
    bigrams = [
        sorted(
            {" ".join(two) for two in itertools.pairwise(each) if _JOINING_WORDS.isdisjoint(two)}
        )
        for each in words
    ]
    counts = collections.Counter(itertools.chain(*itertools.compress(bigrams, counted)))
    commonest = (max(each, key=counts.__getitem__, default="") for each in bigrams)
    return [bigram if counts[bigram] >= _MIN_CLASS else "" for bigram in commonest]
