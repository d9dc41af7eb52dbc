import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sdk.screening import ALWAYS_CHECKED, ENOUGH_VOTES, QueryWords, votes, worth_checking


@given(st.floats(0, 2 * np.pi), st.floats(-2, 2), st.integers(0, 99))
def test_matches_vote_only_if_they_look_alike_and_turn_and_grow_alike(angle, scale, seed):
    rng = np.random.default_rng(seed)
    words = rng.choice(1 << 16, 40, replace=False).astype(np.uint16)
    signatures, frames = rng.integers(0, 1 << 64, 40, np.uint64), rng.uniform(0, 6, (40, 2))
    moved = frames + np.array([angle, scale]) + rng.uniform(-0.2, 0.2, (40, 2))
    query = QueryWords(np.tile(words, 2), np.tile(signatures, 2), np.tile(moved, (2, 1)))
    true, unlike, empty, scattered = votes(
        query,
        np.tile(words, 3),
        np.concatenate([signatures, ~signatures, signatures]),
        np.vstack([frames, frames, rng.uniform(0, 6, (40, 2))]),
        [40, 40, 0, 40],
    )
    assert (true, unlike, empty) == (40, 0, 0) and scattered < 10


def test_every_strong_candidate_is_checked_and_always_some():
    assert len(worth_checking(np.full(120, ENOUGH_VOTES))) == 120
    assert worth_checking(np.arange(120) // 119).tolist() == [119, *range(ALWAYS_CHECKED - 1)]
