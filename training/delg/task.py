"""DELG as a `Task` of the training loop: batches, initialisation, validation and checkpoint."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import chunked
from torch import Tensor
from tqdm import tqdm

from engines.backbones import read_backbone
from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk.errors import InputError
from sdk.features.extractors import STORED_KEYPOINTS
from sdk.features.graphs import FeatureGraphs
from sdk.features.sift import Sift
from sdk.preprocess.images import load_photo
from training.checkpoint import Checkpoint, prefixed
from training.data.views import WORKING_SIDE, load_square, random_crop, view_pair
from training.delg.codebook import learn_codebook
from training.delg.config import DelgConfig
from training.delg.losses import DelgObjective, match_logits
from training.delg.model import Delg
from training.state import load_trained_state, trained_state

_CHUNK = 8
_PHOTOS_PER_CLASS = 4  # to initialise a class vector, and for validation
_CROPS, _PCA_PHOTOS = 3, 400

Groups = list[list[str]]  # each class's photos


class DelgTask:
    def __init__(
        self,
        config: DelgConfig,
        labelled: Groups,
        unlabelled: Sequence[str],
        start: Checkpoint | None = None,
    ) -> None:
        """Each unlabelled photo is its own class. `start` holds the heads to fine-tune."""
        self.config, self._start = config, start
        self._side = config.model.training_size
        self._data_digest = sha256(json.dumps([labelled, list(unlabelled)]).encode())
        self._classes: Groups = []
        self._held_out: Groups = []
        # The label ranges of labelled and unlabelled data, which are sampled equally.
        self._kinds: list[range] = []
        rng = np.random.default_rng(config.loop.seed)
        for groups in filter(None, (labelled, [[path] for path in unlabelled])):
            self._split([groups[i] for i in rng.permutation(len(groups))])

        backbone = read_backbone(config.model.backbone)
        self._backbone_sha256 = sha256(backbone)
        torch.manual_seed(config.loop.seed)
        self.model = Delg(config.model, backbone)
        self.objective = DelgObjective(self.model, len(self._classes), config.loss)

    def _split(self, groups: Groups) -> None:
        if len(groups) < 4:
            raise InputError(
                f"there are {len(groups)} classes or unlabelled photos; give at least 4, "
                "so that 2 can be held out for validation"
            )
        data = self.config.data
        held = int(np.clip(len(groups) * data.validation_share, 2, data.validation_classes))
        held = min(held, len(groups) - 2)
        self._held_out += groups[:held]
        self._kinds.append(range(len(self._classes), len(self._classes) + len(groups) - held))
        self._classes += groups[held:]

    def describe(self) -> dict[str, Any]:
        return {"config": msgspec.to_builtins(self.config), "set of photos": self._data_digest}

    def batch(self, rng: np.random.Generator) -> Arrays:
        labels = [self._draw_label(rng) for _ in range(self.config.loop.batch)]
        pairs = [self._pair(rng.choice(self._classes[label]), rng) for label in labels]
        views, homographies = map(np.stack, zip(*pairs, strict=True))
        return {"views": views, "homographies": homographies, "labels": np.array(labels)}

    def parameter_groups(self) -> list[dict[str, Any]]:
        loss, rate = self.config.loss, self.config.loop.learning_rate
        factors = {"model.backbone.": loss.backbone_rate, "model.whitening.": loss.global_rate}
        groups = []
        for name, weight in self.objective.named_parameters():
            factor = next((f for prefix, f in factors.items() if name.startswith(prefix)), 1.0)
            if weight.requires_grad:
                groups.append({"params": [weight], "lr": rate * factor})
        return groups

    def initialise(self) -> None:
        """Initialise the whitening from the data, and each class vector from its photos."""
        groups = [paths[:_PHOTOS_PER_CLASS] for paths in self._classes]
        paths = tqdm([path for group in groups for path in group], "reading classes", leave=False)
        pooled = self._pooled(self._plain(path) for path in paths)
        if self._start is None:
            self._start_from_data(list(pooled.split([len(group) for group in groups])))
        else:
            load_trained_state(self.model, trained_state(self.model) | self._start.part("model"))
        vectors = self.model.whitening(pooled).split([len(group) for group in groups])
        means = torch.stack([rows.mean(dim=0) for rows in vectors])
        self.objective.class_vectors.copy_(F.normalize(means, dim=-1) * means.shape[1] ** 0.5)

    def _start_from_data(self, by_class: list[Tensor]) -> None:
        config, rng = self.config.model, np.random.default_rng(self.config.loop.seed)
        for label, paths in enumerate(self._classes if config.whitening_start else []):
            if len(paths) == 1:  # too few for a wide covariance
                photo = self._plain(paths[0])
                crops = self._pooled(random_crop(photo, rng) for _ in range(_CROPS))
                by_class[label] = torch.cat([by_class[label], crops])
        with torch.autocast(self._device.type, enabled=False):
            self.model.whitening.start_from(by_class, config.whitening_start)
        if config.autoencoder_start:
            photos = (self._plain(self._draw_path(rng))[None] for _ in range(_PCA_PHOTOS))
            cells = torch.cat([self._backbone(photo)[0][0].float() for photo in photos])
            with torch.autocast(self._device.type, enabled=False):
                self.model.start_autoencoder(cells)

    def validate(self) -> dict[str, float]:
        """On held-out classes: leave-one-out mAP, and the fraction of cells matched correctly."""
        rng = np.random.default_rng(self.config.loop.seed)
        pairs = [self._pair(paths[0], rng) for paths in self._held_out]
        groups = [
            [self._plain(path) for path in paths[:_PHOTOS_PER_CLASS]] if paths[1:] else list(views)
            for paths, (views, _) in zip(self._held_out, pairs, strict=True)
        ]
        vectors = self.model.whitening(self._pooled(view for group in groups for view in group))
        labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        retrieval = _mean_average_precision(vectors.float().cpu().numpy(), labels)

        centres, hits = self.model.cell_centres(self._side).to(self._device), []
        for start in range(0, min(len(pairs), 4 * _CHUNK), _CHUNK):
            views, homographies = zip(*pairs[start : start + _CHUNK], strict=True)
            descriptors = self.model.encoder(self._backbone(np.concatenate(views))[0])
            truth = torch.tensor(np.stack(homographies), device=self._device)
            logits, targets, _ = match_logits(descriptors, centres, truth)
            hits.append(logits.argmax(dim=1) == targets)
        matched = torch.cat(hits).float().mean().item()
        return {
            "global mAP": retrieval,
            "cells matched": matched,
            "score": (retrieval + matched) / 2,
        }

    def finish(self) -> Checkpoint:
        """Learn the RootSIFT and DELG codebooks, and store the heads in FP16."""
        rng = np.random.default_rng(self.config.loop.seed)
        found: dict[str, list[np.ndarray]] = {"rootsift": [], "delg": []}
        paths = [path for group in self._classes for path in group]
        if len(paths) > (max_views := self.config.data.codebook_views):
            paths = [self._draw_path(rng) for _ in range(max_views)]
        sift = Sift(FeatureGraphs())
        for path in tqdm(paths, "learning words", leave=False):
            photo = load_photo(path, max_side=WORKING_SIDE)
            found["rootsift"].append(sift([photo])[0].descriptors[:STORED_KEYPOINTS])
            shallow = self._backbone(photo.resize_square(self._side)[None])[0]
            descriptors = F.normalize(self.model.encoder(shallow)[0].float(), dim=-1)
            found["delg"].append(descriptors.cpu().numpy())
        arrays = prefixed("model", trained_state(self.model))
        for source, parts in found.items():
            codebook = learn_codebook(np.vstack(parts), self.config.loop.seed)
            arrays |= prefixed(f"codebook.{source}", asdict(codebook))
        for name, array in arrays.items():
            if array.ndim > 1 and not name.startswith("model.backbone."):
                arrays[name] = array.astype(np.float16)
        notes = {
            "paper": "delg",
            "config": msgspec.to_builtins(self.config),
            "backbone_sha256": self._backbone_sha256,
            "working_side": WORKING_SIDE,
        }
        return Checkpoint(notes, arrays)

    @property
    def _device(self) -> torch.device:
        return self.objective.scale.device

    def _draw_label(self, rng: np.random.Generator) -> int:
        kind = self._kinds[rng.integers(len(self._kinds))]
        return int(rng.integers(kind.start, kind.stop))

    def _draw_path(self, rng: np.random.Generator) -> str:
        return rng.choice(self._classes[self._draw_label(rng)])

    def _plain(self, path: str) -> np.ndarray:
        return load_square(path, self._side)

    def _pair(self, path: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        clutter = self._plain(self._draw_path(rng))
        return view_pair(self._plain(path), clutter, self._side, rng)

    def _backbone(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.model.backbone(self.model.normalise(torch.tensor(images, device=self._device)))

    def _pooled(self, images: Iterator[np.ndarray]) -> Tensor:
        chunks = (np.stack(chunk) for chunk in chunked(images, _CHUNK))
        return torch.cat([self._backbone(chunk)[1].float() for chunk in chunks])


def _mean_average_precision(vectors: np.ndarray, labels: np.ndarray) -> float:
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    right = labels[np.argsort(-similarity, axis=1)[:, :-1]] == labels[:, None]
    precision = right.cumsum(axis=1) / np.arange(1, len(labels))
    return float(np.mean((precision * right).sum(axis=1) / right.sum(axis=1)))
