import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk.store.derived import metadata_rows
from sdk.store.filters import to_filter
from sdk.store.metadata import ordered_value, to_json


@pytest.mark.parametrize(
    ("stored", "asked", "found"),
    [
        ("Cafe\u0301", "Caf\xe9", True),
        ("red\xa0cup", "red cup", True),
        ("Cafe", "Caf\xe9", False),
        ("m\xb2", "m2", False),
    ],
)
def test_a_filter_matches_text_that_looks_the_same(stored, asked, found):
    (token,) = to_filter({asked: asked})[0].tokens
    assert (token in metadata_rows(to_json("id", {stored: stored}))["attributes"]) == found


NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**80), 2**80)


@given(NUMBERS, NUMBERS, st.integers(-2, 2))
def test_numbers_are_indexed_in_their_order(first, second, step):
    for other in (second, first + step):
        assert (ordered_value(first) < ordered_value(other)) == (first < other)
        assert (ordered_value(first) == ordered_value(other)) == (first == other)
