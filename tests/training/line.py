"""The smallest task for the loop: fit a line. Run as `python -m tests.training.line OUT`."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from training.checkpoint import Checkpoint
from training.config import LoopConfig
from training.loop import train
from training.state import trained_state

CONFIG = LoopConfig(60, 4, learning_rate=0.3, warmup_steps=2, validate_every=20, checkpoint_every=8)


class Line(nn.Module):
    def __init__(self, killed_at=None, data="points"):
        super().__init__()
        self.slope = nn.Parameter(torch.zeros(1))
        self.killed_at, self.data, self.seen = killed_at, data, []

    @property
    def objective(self):
        return self

    def forward(self, x):
        self.seen.append(x.sum().item())
        if len(self.seen) == self.killed_at:
            os.kill(os.getpid(), 9)
        noise = 0.01 * torch.randn(x.shape, device=x.device)
        return {"error": (self.slope * x - 3 * x + noise).square().mean()}

    def describe(self):
        return {"data": self.data}

    def batch(self, rng):
        return {"x": rng.normal(size=4).astype("float32")}

    def initialise(self):
        self.slope.fill_(1)

    def parameter_groups(self):
        return [{"params": [self.slope]}]

    def validate(self):
        return {"score": -abs(self.slope.item() - 3)}

    def finish(self):
        return Checkpoint({}, trained_state(self))


if __name__ == "__main__":
    out, task = Path(sys.argv[1]), Line(*map(int, sys.argv[2:]))
    train(task, CONFIG, out)
    Checkpoint({"seen": task.seen}, trained_state(task)).save(out / f"rank{os.getenv('RANK')}")
