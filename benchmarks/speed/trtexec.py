"""NVIDIA's `trtexec` on our engines: the floor for the runner."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.contenders import (
    Setting,
)
from sdk.backends.tensorrt.engine_files import engine_files
from sdk.bundle.manifest import Graph
from sdk.bundle.reader import Bundle
from sdk.errors import BackendError


def trtexec_latencies(
    setting: Setting, seconds: float, say: Callable[[str], None] = warnings.warn
) -> dict[tuple[str, int], list[float]]:
    """Latencies in seconds by engine and batch: inference and transfers, with no decoding.

    `say` is told of each engine that could not be timed, and why.
    """
    bundle, found = Bundle(setting.bundle), {}
    for name, graph in bundle.manifest.graphs.items():
        for engine in engine_files(bundle, name):
            plans = {f"{name} {engine.precision}": engine.path}
            if engine.lean_sha256:
                plans[f"{name} {engine.precision} lean"] = engine.lean_path
            for label, plan in plans.items():
                try:
                    for batch in sorted({min(batch, graph.max_batch) for batch in setting.batches}):
                        profile = 0 if batch == 1 else engine.batch_profile
                        found[label, batch] = _trtexec(
                            setting, graph, plan, batch, profile, seconds
                        )
                except BackendError as error:
                    say(f"left out trtexec on {plan.name}: {error}")
    return found


def _trtexec(
    setting: Setting, graph: Graph, plan: Path, batch: int, profile: int, seconds: float
) -> list[float]:
    program = shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")
    if program is None:
        raise BackendError("it is not on the PATH; it comes with NVIDIA's packages, not with pip's")
    times = setting.workload.folder / "times.json"
    times.unlink(missing_ok=True)
    shapes = [f"{n}:" + "x".join(map(str, (batch, *t.shape))) for n, t in graph.inputs.items()]
    options = {
        "loadEngine": plan,
        "useProfile": profile,
        "shapes": ",".join(shapes),
        "device": setting.request.gpu_index,
        "duration": max(1, round(seconds)),
        "exportTimes": times,
    }
    # TensorRT 11 has CUDA graphs on and copies off by default. 10 has the reverse.
    flag = "--includeDataTransfers" if _trtexec_major(program) >= 11 else "--useCudaGraph"
    status, output = _call(program, flag, *(f"--{k}={v}" for k, v in options.items()))
    if status:
        lines = output.splitlines()
        why = " ".join([line for line in lines if "[E]" in line][:3] or lines[-1:])
        raise BackendError(f"it exited with status {status}: {why}")
    return _read_latencies(times)


def _trtexec_major(program: str) -> int:
    """Its banner gives 10.3.0 as v100300."""
    version = re.search(r"\[TensorRT v(\d\d)", _call(program, "--help")[1])
    if version is None:
        raise BackendError(f"`{program} --help` names no TensorRT version; check that it runs")
    return int(version[1])


def _call(*command: str) -> tuple[int, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"{command[0]} cannot be run: {error}") from error
    return done.returncode, done.stdout + done.stderr


def _read_latencies(times: Path) -> list[float]:
    try:
        return [run["latencyMs"] / 1000 for run in json.loads(times.read_text())]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BackendError(f"its timings cannot be read: {error!r}") from error
