"""Fitting a shipped model to a user's objects, as a `Task` judged by the search that is served.

The network is frozen and runs once for each view. Only a last linear layer is trained. The weight
of local evidence and the calibration of `probability` are then chosen on held-out photos,
which the layer learns from last.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import chunked, flatten
from torch import Tensor, nn
from tqdm import tqdm

from engines.backbones import read_backbone
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk.bundle.settings import CosineCalibration, RetrievalSettings
from sdk.errors import InputError
from sdk.features.codebook import Codebook
from training.checkpoint import Checkpoint, prefixed
from training.data.views import load_square, transplanted, view_pair
from training.delg.adapter import Adapter
from training.delg.config import DelgConfig
from training.delg.model import Delg, Extraction
from training.delg.served import ServedSearch, Vectors
from training.state import load_trained_state, trained_state

MIN_PHOTOS, MIN_HELD_OUT = 3, 8  # of an object that lends photos to validation; in all
# Held-out photos are few, and flatter the vector, since they share the training photos' shops and
# light. So the first is left only for a clear gain.
_EVIDENCE_WEIGHTS, _CLEAR_GAIN = (1.0, 0.5, 2.0), 0.05
# The stored photo's share of an object's views: the others may all show another side of it.
_STORED_SHARE = 1 / 3
_NOISE = 0.01  # added to each entry, so that the layer cannot lean on what INT8 rounds away
_MAX_CLASSES = 512  # in a batch
_VIEWS_FOR_PARTS, _VIEWS_PER_PHOTO = 240, 4  # at most; at least
_CHUNK = 16


class AdapterObjective(nn.Module):
    def __init__(self, adapter: Adapter, temperature: float) -> None:
        super().__init__()
        self.adapter, self.temperature = adapter, temperature
        self.register_buffer("evidence_weight", torch.ones(()))

    def forward(self, views: Tensor, keys: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each view must be nearest to the key of its own class."""
        with torch.autocast(views.device.type, enabled=False):
            noise = torch.randn_like(views) * _NOISE
            cosines = self.adapter(views + noise) @ self.adapter(keys).T
        return {"contrastive": F.cross_entropy(cosines / self.temperature, labels)}


def _last_share(paths: list[str], share: float) -> list[str]:
    """A run, not a random choice: photos with neighbouring names are often near duplicates."""
    count = min(max(1, round(share * len(paths))), len(paths) - MIN_PHOTOS + 1)
    return paths[len(paths) - max(count, 0) :]


class TuningTask:
    def __init__(self, config: DelgConfig, groups: list[list[str]], start: Checkpoint) -> None:
        """The first photo of each group stands for the one that a user stores."""
        self.config, self._start = config, start
        self._data_digest = sha256(json.dumps(groups).encode())
        rng = np.random.default_rng(config.loop.seed)
        spare = [
            (label, path)
            for label, paths in enumerate(groups)
            for path in _last_share(paths, config.data.validation_share)
        ]
        if len(groups) < 2 or len(spare) < MIN_HELD_OUT:
            raise InputError(
                f"{sum(map(len, groups))} photos of {len(groups)} objects leave {len(spare)} to "
                f"validate on, and {MIN_HELD_OUT} are needed; give at least {MIN_PHOTOS} photos "
                f"each of {MIN_HELD_OUT} objects, or more photos of fewer"
            )
        held = [spare[i] for i in rng.permutation(len(spare))[: config.data.validation_photos]]
        self._answers, self._queries = np.array([n for n, _ in held]), [path for _, path in held]
        self._groups = [[path for path in paths if path not in self._queries] for paths in groups]
        frozen = msgspec.structs.replace(config.model, adapter=False)
        model = Delg(frozen, read_backbone(frozen.backbone, start.notes["backbone_sha256"]))
        load_trained_state(model, start.part("model"))
        self._network, self._side = Extraction(model).eval(), max(frozen.sizes)
        adapter = Adapter(model.backbone.deep_width, model.backbone.shallow_width)
        self.objective = AdapterObjective(adapter, config.loss.temperature)

    def describe(self) -> dict[str, Any]:
        return {"config": msgspec.to_builtins(self.config), "set of photos": self._data_digest}

    def batch(self, rng: np.random.Generator) -> Arrays:
        return self._batch_of(self._views, rng)

    def _batch_of(self, by_class: list[np.ndarray], rng: np.random.Generator) -> Arrays:
        classes = [by_class[n] for n in rng.permutation(len(by_class))[:_MAX_CLASSES]]
        labels = rng.integers(len(classes), size=self.config.loop.batch)
        views = [rng.choice(classes[label]) for label in labels]
        as_stored = rng.random() < 0.5  # any other photo may be stored too
        keys = [vectors[0] if as_stored else rng.choice(vectors) for vectors in classes]
        return {"views": np.stack(views), "keys": np.stack(keys), "labels": labels}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.objective.parameters())}]

    def initialise(self) -> None:
        """The adapter starts as the identity, so the first validation is the shipped model's."""
        adapter, rng = self.objective.adapter, np.random.default_rng(self.config.loop.seed + 2)
        firsts = rng.permutation([paths[0] for paths in self._groups])
        firsts = firsts[: _VIEWS_FOR_PARTS // _VIEWS_PER_PHOTO]
        count = min(_VIEWS_FOR_PARTS // len(firsts), 2 * self.config.data.views)
        views = [view for path in firsts for view in self._views_of(path, count, rng)]
        maps = torch.cat([shallow for _, shallow in self._pyramids(views)])
        with torch.autocast(maps.device.type, enabled=False):
            adapter.choose_parts(maps, self._network.get_buffer("centres"))
        adapter.mean.copy_(torch.tensor(np.vstack(self._views).mean(axis=0)))

    def validate(self) -> dict[str, float]:
        vectors = self._adapted()
        is_trained = bool(self.objective.adapter.linear.weight.any())
        weights = _EVIDENCE_WEIGHTS if is_trained else (1.0,)
        top_1 = (self._search.first_hits(vectors, weights) == self._answers).mean(axis=1)
        best = top_1.argmax() if top_1.max() > top_1[0] + _CLEAR_GAIN else 0
        self.objective.get_buffer("evidence_weight").fill_(weights[best])
        nearest = (vectors.queries @ vectors.stored.T).argmax(axis=1)
        alone = float(np.mean(nearest == self._answers))
        # The vector alone only breaks ties.
        score = top_1[best] + alone / (2 * len(self._answers))
        return {"search top-1": float(top_1[best]), "vector top-1": alone, "score": float(score)}

    def finish(self) -> Checkpoint:
        notes = self._start.notes | {"config": msgspec.to_builtins(self.config)}
        if self.objective.adapter.linear.weight.any():  # else the shipped model was the better
            weight = self.objective.get_buffer("evidence_weight").item()
            notes["tuned"] = {"weight": weight, "calibration": asdict(self._calibration())}
            self._learn_from_all()
        adapter = prefixed("model.adapter", trained_state(self.objective.adapter))
        return Checkpoint(notes, self._start.arrays | adapter)

    def _learn_from_all(self) -> None:
        """Once they have judged it, the held-out photos are too scarce to waste."""
        loop, rng = self.config.loop, np.random.default_rng(self.config.loop.seed + 1)
        by_class = list(self._views)
        for label, path in zip(self._answers, self._queries, strict=True):
            views = self._embedded(self._views_of(path, self.config.data.views, rng))
            by_class[label] = np.vstack([by_class[label], views])
        optimiser = torch.optim.AdamW(self.objective.parameters(), weight_decay=loop.weight_decay)
        device = self.objective.adapter.mean.device
        torch.manual_seed(loop.seed)
        with torch.enable_grad():
            for step in range(loop.steps):
                optimiser.param_groups[0]["lr"] = loop.learning_rate * (1 - step / loop.steps)
                batch = self._batch_of(by_class, rng).values()
                losses = self.objective(*(torch.tensor(x, device=device) for x in batch))
                optimiser.zero_grad()
                losses["contrastive"].backward()
                optimiser.step()

    def _calibration(self) -> CosineCalibration:
        """A logistic fit on the nearest stored photo, with the answer in the store and without."""
        vectors, usual = self._adapted(), CosineCalibration()
        cosines = vectors.queries @ vectors.stored.T
        is_answer = np.arange(cosines.shape[1]) == self._answers[:, None]
        both = np.vstack([cosines, np.where(is_answer, -1, cosines)])
        right = np.concatenate([cosines.argmax(axis=1) == self._answers, np.zeros(len(cosines))])
        second, best = torch.tensor(np.sort(both)[:, -2:]).T
        margins = (best - second).clamp(max=usual.max_margin)
        # From the usual values, and held near them, since there may be few photos.
        first = torch.tensor([usual.slope, usual.midpoint, usual.margin_slope])
        values = first.clone().requires_grad_()
        optimiser = torch.optim.LBFGS([values], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            logits = values[0] * (best - values[1]) + values[2] * margins
            fit = F.binary_cross_entropy_with_logits(logits, torch.tensor(right), reduction="sum")
            (total := fit + ((values - first) / first).square().sum()).backward()
            return total

        optimiser.step(loss)
        return CosineCalibration(*values.tolist())

    def _adapted(self) -> Vectors:
        adapter, stored = self.objective.adapter, np.stack([views[0] for views in self._views])
        with torch.autocast(adapter.mean.device.type, enabled=False):
            inputs = (torch.tensor(x).to(adapter.mean) for x in (stored, self._query_vectors))
            return Vectors(*(adapter(x).cpu().numpy() for x in inputs))

    @functools.cached_property
    def _search(self) -> ServedSearch:
        settings = RetrievalSettings(attention_threshold=0, local_features="rootsift")
        codebook = Codebook.from_arrays(self._start.part("codebook.rootsift"))
        return ServedSearch(settings, codebook, [paths[0] for paths in self._groups], self._queries)

    @functools.cached_property
    def _query_vectors(self) -> np.ndarray:
        return self._embedded([self._square(path) for path in self._queries])

    @functools.cached_property
    def _views(self) -> list[np.ndarray]:
        """Each class's vectors, starting with that of its first photo as it is."""
        rng, vectors = np.random.default_rng(self.config.loop.seed), []
        for paths in tqdm(self._groups, "reading objects", leave=False):
            counts = [self.config.data.views] * len(paths)
            counts[0] = max(counts[0], round(sum(counts[1:]) * _STORED_SHARE / (1 - _STORED_SHARE)))
            views = (self._views_of(path, n, rng) for path, n in zip(paths, counts, strict=True))
            vectors.append(self._embedded(flatten(views)))
        return vectors

    def _views_of(self, path: str, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """A photo as it is, and then among other photos' surroundings."""
        views = [photo := self._square(path)]
        for number in range(1, count):
            other = self._square(rng.choice(self._groups[rng.integers(len(self._groups))]))
            views.append(
                transplanted(photo, other, rng)
                if number % 4
                else view_pair(photo, other, self._side, rng)[0][1]
            )
        return views

    def _square(self, path: str) -> np.ndarray:
        return load_square(path, self._side)

    @torch.no_grad()
    def _embedded(self, images: Iterable[np.ndarray]) -> np.ndarray:
        adapter = self.objective.adapter
        with torch.autocast(adapter.mean.device.type, enabled=False):
            centres = self._network.get_buffer("centres").to(adapter.mean.device)
            features = [adapter.features(*each, centres) for each in self._pyramids(images)]
        return torch.cat(features).cpu().numpy()

    def _pyramids(self, images: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.objective.adapter.mean.device
        network = self._network.to(device)
        for batch in chunked(images, _CHUNK):
            # In FP32, so that a resumed run has the same vectors wherever it first asks for them.
            with torch.autocast(device.type, enabled=False):
                pyramid = network.pyramid(torch.tensor(np.stack(batch), device=device))
            yield pyramid
