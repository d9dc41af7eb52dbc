"""The Siamese network as a task of the shared loop."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor

from engines.backbones import read_backbone
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from training.checkpoint import Checkpoint, prefixed
from training.data.views import WORKING_SIDE
from training.siamese.calibration import Run, calibrate, draw_run
from training.siamese.config import SiameseConfig
from training.siamese.examples import Drawings, Photos
from training.siamese.losses import SiameseObjective, for_layer
from training.siamese.model import Siamese
from training.siamese.omniglot import Alphabet, Example
from training.state import load_trained_state, trained_state

_CLASSES_PER_ALPHABET = 16  # in one episode
_CHUNK = 40


class SiameseTask:
    def __init__(
        self,
        config: SiameseConfig,
        training: list[Alphabet],
        held_out: list[Alphabet],
        start: Checkpoint | None = None,
    ) -> None:
        """Classes are compared within their alphabet. A user's folder is one alphabet."""
        self.config, self._start = config, start
        max_examples = config.data.most_examples
        self._alphabets = [
            [examples[-max_examples:] for examples in classes] for classes in training
        ]
        everything = [x for classes in training for examples in classes for x in examples]
        self._data_digest = hashlib.sha256(b"\0".join(map(os.fsencode, everything))).hexdigest()
        rng = np.random.default_rng(config.loop.seed)
        alphabets = itertools.islice(itertools.cycle(held_out), config.data.validation_runs)
        self._runs = [draw_run(alphabet, rng) for alphabet in alphabets]

        model = config.model
        backbone = b"" if model.takes_drawings else read_backbone(model.tower)
        self._backbone_sha256 = sha256(backbone)
        torch.manual_seed(config.loop.seed)
        self.model = Siamese(model, backbone)
        self.objective = SiameseObjective(self.model, config.loss)
        self._pictures = (
            Drawings(model.side, config.data)
            if model.takes_drawings
            else Photos(model.side, everything, frozen=not model.trainable_stages)
        )

    def describe(self) -> dict[str, Any]:
        return {"config": msgspec.to_builtins(self.config), "set of images": self._data_digest}

    def batch(self, rng: np.random.Generator) -> Arrays:
        drawn = self._pairs(rng) if self.config.data.sampler == "pairs" else self._episode(rng)
        labels, images = map(np.stack, zip(*drawn, strict=True))
        pairs = np.arange(len(labels)).reshape(-1, 2)
        if self.config.data.sampler == "episodes":
            pairs = np.column_stack(np.triu_indices(len(labels), 1))
        return {"images": images, "labels": labels, "pairs": pairs}

    def parameter_groups(self) -> list[dict[str, Any]]:
        loss, loop = self.config.loss, self.config.loop
        groups = []
        for number, weights in enumerate(self.model.layers()):
            group = {"params": weights, "lr": loop.learning_rate * for_layer(loss.rates, number)}
            if loop.optimizer == "sgd":
                group["momentum"] = for_layer(loss.momenta, number)
            groups.append(group)
        groups[-1]["weight_decay"] = 0.0  # decay would only make the head less confident
        return groups

    def initialise(self) -> None:
        """Load `start`, or start the head as a plain L1 distance (except in Koch's own start)."""
        if self._start is not None:
            load_trained_state(self.model, trained_state(self.model) | self._start.part("model"))
        elif self.config.model.tower != "koch":
            self.model.head.weight.fill_(-16 / self.model.tower.width**0.5)
            self.model.head.bias.fill_(10)
        elif self.config.model.initialisation == "he":
            self.model.head.weight.fill_(-64 / self.model.tower.width)
            self.model.head.bias.fill_(5)

    def validate(self) -> dict[str, float]:
        runs = [self._logits(run) for run in self._runs]
        right = [logits.argmax(dim=1).cpu() == torch.arange(len(logits)) for logits in runs]
        same = torch.cat([torch.eye(len(logits), dtype=torch.bool).ravel() for logits in runs])
        accepted = torch.cat([logits.ravel() for logits in runs]).cpu() > 0
        one_shot = torch.cat(right).float().mean().item()
        pairs = (accepted[same].float().mean() + (~accepted[~same]).float().mean()).item() / 2
        return {"one-shot": one_shot, "pairs": pairs, "score": one_shot}

    def finish(self) -> Checkpoint:
        """Calibrate the probability on the held-out pairs, and keep a small tower in FP16."""
        checked = self._pictures if self.config.model.geometry else None
        calibration = calibrate(
            [(run, self._logits(run).cpu().numpy()) for run in self._runs],
            checked if isinstance(checked, Photos) else None,
        )
        arrays = prefixed("model", trained_state(self.model))
        if self.config.model.tower == "compact":
            arrays = {n: a.astype(np.float16) if a.ndim > 1 else a for n, a in arrays.items()}
        arrays["calibration"] = calibration
        notes = {
            "paper": "siamese",
            "config": msgspec.to_builtins(self.config),
            "backbone_sha256": self._backbone_sha256,
            "working_side": WORKING_SIDE,
        }
        return Checkpoint(notes, arrays)

    def _pairs(self, rng: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
        """Alternate same-class and different-class pairs, each from one alphabet."""
        for number in range(max(2, self.config.loop.batch)):
            classes, turn = self._alphabets[rng.integers(len(self._alphabets))], self._turn(rng)
            chosen = rng.choice(len(classes), 1 + number % 2, replace=False)
            for offset, index in enumerate(chosen):
                for view in self._views(classes[index], 2 // len(chosen), turn, rng):
                    yield 2 * number + offset, view

    def _episode(self, rng: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
        size, label = max(2, self.config.loop.batch), 0
        per_alphabet = max(_CLASSES_PER_ALPHABET, -(-size // len(self._alphabets)))
        counts = np.array([len(classes) for classes in self._alphabets])
        for alphabet in rng.choice(
            len(counts), len(counts), replace=False, p=counts / counts.sum()
        ):
            classes, turn = self._alphabets[alphabet], self._turn(rng)
            for index in rng.permutation(len(classes))[: min(per_alphabet, size - label)]:
                label += 1
                for view in self._views(classes[index], self.config.data.views, turn, rng):
                    yield label, view

    def _turn(self, rng: np.random.Generator) -> int:
        return int(rng.integers(8)) if self.config.data.turns else 0

    def _views(
        self, examples: list[Example], count: int, turn: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        for number, index in enumerate(np.resize(rng.permutation(len(examples)), count)):
            yield self._pictures.distorted(examples[index], rng, turn, number >= len(examples))

    def _logits(self, run: Run) -> Tensor:
        """The run's logits, shaped (queries, supports)."""
        plain, snapshot = self._pictures.plain, self._pictures.snapshot
        images = [plain(support) for support in run.supports] + [
            snapshot(query, 1) if query == support else plain(query)
            for support, query in zip(run.supports, run.queries, strict=True)
        ]
        device = self.model.head.weight.device
        chunks = (torch.tensor(np.stack(chunk), device=device) for chunk in chunked(images, _CHUNK))
        supports, queries = torch.cat([self.objective.embed(chunk) for chunk in chunks]).chunk(2)
        return self.model.logits(queries[:, None], supports)
