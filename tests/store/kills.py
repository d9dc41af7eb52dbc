"""Kill a writer at random moments: `python -m tests.store.kills STORE COUNT`."""

import itertools
import os
import sys
import time

import numpy as np

from sdk.store import compaction
from sdk.store.checking import faults
from tests.store.made_up import KIND, by_words, contents, features, open_store, write


def changes(number):
    """Each id's new seed, or None for its removal. The same in the writer and in its judge."""
    rng = np.random.default_rng(number)
    ids = map(str, rng.choice(60, rng.integers(1, 12), replace=False))
    return {i: None if number % 3 == 2 else 100 * number + n for n, i in enumerate(ids)}


def applied(state, number):
    return {i: seed for i, seed in (state | changes(number)).items() if seed is not None}


def keep_writing(location, first, pipe):
    store = open_store(location)
    for number in itertools.count(first):
        os.write(pipe, b".")  # all before this one have returned
        if None in (changed := changes(number)).values():
            store.remove(changed)
        else:
            store.write(write(i, seed) for i, seed in changed.items())


def main(location, kills):
    compaction.SEALED_IMAGES, compaction.MERGED_IMAGES, compaction.LARGEST_IMAGES = 4, 8, 31
    state, number, rng = {}, 0, np.random.default_rng(0)
    for _ in range(kills):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            keep_writing(location, number, writing)
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            pipe.read(1)
            time.sleep(rng.uniform(0, 0.15))
            os.kill(child, 9)
            assert os.waitpid(child, 0)[1] == 9
            for _ in pipe.read():
                state, number = applied(state, number), number + 1
        with open_store(location) as store:
            store.write([])  # waits for a commit that a server may still be making
            found = contents(store)
            assert found in (state, applied(state, number)) and not faults(
                store, KIND.bag, lambda _: None
            )
            assert all(
                i in by_words(store, features(seed).bag) for i, seed in [*found.items()][::9]
            )
        state, number = found, number + 1
    assert number > kills
    print(f"{kills} kills, {number - kills} confirmed calls")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
