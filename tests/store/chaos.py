"""Threads, processes, forks, failing streams and two writers on one id, against a plain model.

python -m tests.store.chaos STORE MODEL SECONDS [SEED]

Each actor owns some ids, and knows exactly what they must hold. All actors also write to the shared
ids, which must always hold one picture whole: its size, its vector and its metadata.
"""

import contextlib
import functools
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sdk
from sdk.store import compaction

PICTURES, SHARED = 6, ["shared 0", "shared 1"]


@functools.cache
def picture(number):
    return np.random.default_rng(number).integers(0, 256, (12, 12 + number, 3), np.uint8)


class Unplugged(Exception):
    pass


class Actor:
    def __init__(self, retriever, vectors, name):
        self.retriever, self.vectors, self.name = retriever, vectors, name
        self.random, self.expected, self.steps = random.Random(name), {}, 0

    def run(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end or self.steps < 5:
            signal.alarm(100)  # a hang ends the process
            self.random.choice([self.add, self.add, self.stream, self.edit, self.read])()
            self.steps += 1
        return self.audit()

    def draw(self):
        ids = [*SHARED, *(f"{self.name} {n}" for n in range(5))]
        return {i: self.random.randrange(PICTURES) for i in self.random.sample(ids, 3)}

    def store(self, drawn, images):
        metadata = {i: {"picture": n, "owner": i.rpartition(" ")[0]} for i, n in drawn.items()}
        self.expected |= {i: metadata[i] for i in drawn if i not in SHARED}
        assert not self.retriever.add(images, metadata).failed

    def add(self):
        drawn = self.draw()
        self.store(drawn, {i: picture(n) for i, n in drawn.items()})

    def stream(self):
        def frames():
            yield from ((i, picture(n)) for i, n in drawn.items())
            raise Unplugged

        with contextlib.suppress(Unplugged):
            self.store(drawn := self.draw(), frames())

    def edit(self):
        image_id = next(iter(self.draw()))
        if image_id in self.expected and self.random.random() < 0.5:
            self.retriever.update(image_id, {"step": self.steps})
            self.expected[image_id]["step"] = self.steps
        else:
            removed = self.retriever.remove(image_id)
            assert image_id in SHARED or removed == bool(self.expected.pop(image_id, None))

    def read(self):
        hits = self.retriever.search(picture(0), 99, where={"owner": self.name}, verify=False)
        assert {hit.id: hit.metadata for hit in hits} == self.expected
        self.audit()

    def audit(self):
        items = list(self.retriever.items({"owner": [self.name, "shared"]}))
        assert {item.id: item.metadata for item in items if item.id not in SHARED} == self.expected
        for item in items:
            number = item.metadata["picture"]
            assert item.size == (12 + number, 12) and item.vector @ self.vectors[number] > 0.99
        return self.steps


def forked(actor):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        actor.run(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(location, model, seconds, seed="0", role="first"):
    compaction.SEALED_IMAGES, compaction.MERGED_IMAGES, compaction.LARGEST_IMAGES = 4, 8, 31
    other = [sys.executable, "-m", __spec__.name, location, model, seconds, seed, "second"]
    second = subprocess.Popen(other) if role == "first" else None
    with sdk.Embedder(model) as embedder:
        vectors = embedder.embed_images(map(picture, range(PICTURES)))
    with sdk.Retriever(location, model, threads=2) as retriever, ThreadPoolExecutor(3) as pool:
        actors = [Actor(retriever, vectors, f"{seed}-{role}-{n}") for n in range(3)]
        running, forks = [pool.submit(actor.run, float(seconds)) for actor in actors], 0
        while not all(future.done() for future in running):
            forked(Actor(retriever, vectors, f"{seed}-{role}-fork{forks}"))
            forks += 1
            time.sleep(0.2)
        steps = sum(future.result() for future in running)
        assert second is None or second.wait() == 0
        assert all(actor.audit() for actor in actors) and retriever.check() == []
    print(f"{role} process: {steps} steps and {forks} forks, with nothing lost")


if __name__ == "__main__":
    main(*sys.argv[1:])
