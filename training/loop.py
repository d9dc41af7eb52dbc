"""The training loop that every model shares.

A step's batch depends only on the seed, the step and the rank, so a resumed run equals an
uninterrupted one. Under `torchrun` it is data-parallel over all the processes.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from sdk._util.arrays import Arrays
from sdk._util.files import write_atomically
from sdk.errors import Error, InputError
from training.checkpoint import CHECKPOINT_FILE, RESUME_FILE, Checkpoint, prefixed
from training.config import LoopConfig
from training.curves import plot_curves
from training.muon import Muon
from training.state import load_trained_state, trained_state

Record = dict[str, float]


class Task(Protocol):
    """What a model gives the loop."""

    @property
    def objective(self) -> nn.Module:
        """Takes a batch's arrays by name, and returns named losses, which the loop adds up."""

    def describe(self) -> dict[str, Any]:
        """The config and the data, as JSON. A run resumes only while this stays the same."""

    def batch(self, rng: np.random.Generator) -> Arrays: ...

    def initialise(self) -> None:
        """Run any data-dependent initialisation. A resumed run skips it."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """torch optimiser parameter groups. A group is frozen until step `starts`, if given."""

    def validate(self) -> Record:
        """Metrics on held-out data. The best `score` picks the weights that are kept."""

    def finish(self) -> Checkpoint:
        """The model as it stands, in the form that `embedx export` takes."""


@dataclass(frozen=True)
class Trained:
    checkpoint: Path
    first: Record  # validation before any step
    best: Record


def train(task: Task, config: LoopConfig, out: Path) -> Trained | None:
    """Train, or resume the run in `out`. Only rank 0 writes files and returns a result."""
    with _process_group() as (rank, device):
        run = _Run(task, config, out, device, rank)
        if run.resume_file.exists():
            run.resume()
        else:
            run.start()
        run.take_steps()
    return run.finish() if rank == 0 else None


@contextlib.contextmanager
def _process_group() -> Iterator[tuple[int, torch.device]]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), device
    finally:
        dist.destroy_process_group()


def _compute_type(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto":
        precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


class _Batches(Dataset):
    def __init__(self, task: Task, seed: int, rank: int) -> None:
        self.task, self.seed, self.rank = task, seed, rank

    def __getitem__(self, step: int) -> Arrays:
        return self.task.batch(np.random.default_rng([self.seed, self.rank, step]))


class _Run:
    def __init__(
        self, task: Task, config: LoopConfig, out: Path, device: torch.device, rank: int
    ) -> None:
        self.task, self.config, self.out, self.device, self.rank = task, config, out, device, rank
        self.resume_file = out / RESUME_FILE
        self.objective = task.objective.to(device)
        self.dtype = _compute_type(config.precision, device)
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        groups, rate, decay = task.parameter_groups(), config.learning_rate, config.weight_decay
        adaptive = Muon if config.optimizer == "muon" else torch.optim.AdamW
        self.optimizer = (
            torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=decay)
            if config.optimizer == "sgd"
            else adaptive(groups, rate, weight_decay=decay)
        )
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]
        self.step = 0
        self.losses: list[Record] = []
        self.validations: list[Record] = []
        self.best_state: Arrays = {}

    def start(self) -> None:
        if (self.out / CHECKPOINT_FILE).exists():
            raise InputError(f"{self.out} already holds a trained model; choose another --out")
        self.out.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(self.config.seed)
        with self._evaluating():
            self.task.initialise()
        self._validate()
        if dist.is_initialized():
            dist.barrier()  # every rank checks for a checkpoint before rank 0 writes one
        self._save()

    def resume(self) -> None:
        saved = Checkpoint.load(self.resume_file)
        now = json.loads(json.dumps(self.task.describe()))
        if changed := [key for key in now if saved.notes["task"].get(key) != now[key]]:
            raise InputError(
                f"{self.out} holds a run with another {' and '.join(changed)}; "
                "repeat its command to resume it, or choose another --out"
            )
        self.step, self.losses, self.validations = (
            saved.notes[key] for key in ("step", "losses", "validations")
        )
        self.best_state = saved.part("best")
        load_trained_state(self.objective, saved.part("objective"))
        state = self.optimizer.state_dict()
        for name, array in saved.part("optimizer").items():
            index, _, key = name.partition(".")
            state["state"].setdefault(int(index), {})[key] = torch.tensor(array)
        self.optimizer.load_state_dict(state)
        if saved.notes["scaler"]:
            self.scaler.load_state_dict(saved.notes["scaler"])

    def take_steps(self) -> None:
        config = self.config
        objective = self.objective
        if dist.is_initialized():
            objective = nn.parallel.DistributedDataParallel(objective)
        batches = DataLoader(
            _Batches(self.task, config.seed, self.rank),
            batch_size=None,
            sampler=range(self.step, config.steps),
            num_workers=config.workers,
            # A task holds its model and caches, which any other way would have to pickle.
            multiprocessing_context="fork" if config.workers else None,
        )
        progress = tqdm(batches, "training", config.steps, initial=self.step, disable=self.rank > 0)
        for batch in progress:
            if self._has_stalled():
                break
            losses = self._learn(objective, batch)
            self.step += 1
            self.losses.append({"step": self.step, **losses})
            progress.set_postfix(losses, refresh=False)
            last = self.step == config.steps
            if last or self.step % config.validate_every == 0:
                self._validate()
            if last or self.step % config.checkpoint_every == 0 or self._has_stalled():
                self._save()

    def finish(self) -> Trained:
        load_trained_state(self.objective, self.best_state)
        path = self.out / CHECKPOINT_FILE
        with self._evaluating():
            self.task.finish().save(path)
        return Trained(path, self.validations[0], self._best_validation())

    def _learn(self, objective: nn.Module, batch: dict[str, Tensor]) -> Record:
        config = self.config
        self._schedule()
        torch.manual_seed(hash((config.seed, self.rank, self.step)))
        objective.train()
        with self._autocast():
            losses = objective(**{name: array.to(self.device) for name, array in batch.items()})
        total = torch.stack([loss.float() for loss in losses.values()]).sum()
        record = {name: round(loss.item(), 5) for name, loss in losses.items()}
        if not total.isfinite():
            raise Error(f"at step {self.step} the losses are {record}; lower the learning_rate")
        self.optimizer.zero_grad()
        self.scaler.scale(total).backward()
        self.scaler.unscale_(self.optimizer)
        for group in self.optimizer.param_groups:
            if self.step < group.get("starts", 0):
                for weight in group["params"]:
                    weight.grad = None
        nn.utils.clip_grad_norm_(self.objective.parameters(), config.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return record

    def _schedule(self) -> None:
        config, step = self.config, self.step
        factor = 1 - step / config.steps
        if config.decay_every:
            factor = config.decay ** (step // config.decay_every)
        factor *= min(1.0, (step + 1) / (config.warmup_steps + 1))
        for group, peak in zip(self.optimizer.param_groups, self.initial_groups, strict=True):
            group["lr"] = peak["lr"] * factor
            if config.momentum_ramp and config.optimizer == "sgd":
                ramp = min(1.0, step / config.momentum_ramp)
                group["momentum"] = 0.5 + (peak["momentum"] - 0.5) * ramp

    def _has_stalled(self) -> bool:
        patience = self.config.patience
        best = max(self.validations, key=lambda record: record["score"])
        return 0 < patience <= sum(record["step"] > best["step"] for record in self.validations)

    def _validate(self) -> None:
        figures: Record = {}
        if self.rank == 0:
            with self._evaluating():
                figures = self.task.validate()
        if dist.is_initialized():  # so that all processes stop together
            shared = [figures]
            dist.broadcast_object_list(shared)
            figures = shared[0]
        self.validations.append({"step": self.step, **figures})
        if self.rank > 0:
            return
        if self._best_validation()["step"] == self.step:
            self.best_state = trained_state(self.objective)
        text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
        tqdm.write(f"step {self.step}: {text}", file=sys.stderr)

    def _best_validation(self) -> Record:
        return max(reversed(self.validations), key=lambda record: record["score"])

    def _save(self) -> None:
        if self.rank > 0:
            return
        history = {"losses": self.losses, "validations": self.validations}
        notes = {
            "task": self.task.describe(),
            "step": self.step,
            "scaler": self.scaler.state_dict(),
        }
        arrays = prefixed("objective", trained_state(self.objective))
        arrays |= prefixed("best", self.best_state)
        for index, state in self.optimizer.state_dict()["state"].items():
            arrays |= prefixed(f"optimizer.{index}", {k: v.cpu().numpy() for k, v in state.items()})
        Checkpoint(notes | history, arrays).save(self.resume_file)
        summary = {"task": notes["task"], **history}
        write_atomically(self.out / "history.json", json.dumps(summary).encode())
        write_atomically(self.out / "curves.png", plot_curves(self.losses, self.validations))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.objective.eval()
        with torch.no_grad(), self._autocast():
            yield
