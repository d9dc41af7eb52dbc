"""The machine that a run was made on and, on a Jetson, the power that it draws."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import shutil
import subprocess
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil

from sdk._util.machine import cpu_description, thread_budget
from sdk.backends.driver import find_gpu
from sdk.errors import BackendError

MONITORS = Path("/sys/bus/i2c/drivers/ina3221")
_PACKAGES = (
    "embedx numpy pillow opencv-python-headless onnxruntime onnxruntime-gpu tensorrt tensorrt-rtx"
    " torch transformers openvino nncf pycolmap"
).split()
_INT8_AND_BF16 = "avx2 avx_vnni avx512_vnni avx512_bf16 amx_int8 asimddp i8mm".split()
_SAMPLE_SECONDS = 0.1


def describe(threads: int | None, gpu: int) -> dict[str, str]:
    cpu = cpu_description()
    flags = (cpu.get("flags") or cpu.get("Features", "")).split()
    facts = {
        "cpu": cpu.get("model name", cpu["architecture"]),
        "instructions": " ".join(flag for flag in _INT8_AND_BF16 if flag in flags),
        "threads": str(thread_budget(threads)),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "python": platform.python_version(),
    }
    with contextlib.suppress(BackendError):
        facts["gpu"] = find_gpu(gpu).name
    if program := shutil.which("nvpmodel"):
        answer = subprocess.run([program, "-q"], capture_output=True, text=True).stdout
        facts["power mode"] = " ".join(answer.rpartition("Power Mode:")[2].split())
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return facts


def watts() -> float | None:
    """Power draw: the input rail if there is one (Nano and NX), else the sum of all rails."""
    rails = {}
    for label in MONITORS.glob("*/hwmon/hwmon*/in[123]_label"):
        try:
            millivolts, milliamps = (
                int(label.with_name(f"{kind}{label.name[2]}_input").read_text())
                for kind in ("in", "curr")
            )
            rails[label.read_text().strip()] = millivolts * milliamps / 1e6
        except PermissionError:
            warnings.warn(f"no watts: only root may read {label.parent}", stacklevel=1)
        except (OSError, ValueError):
            continue
    rails.pop("VDDQ_VDD2_1V8AO", None)  # an AGX Orin counts it in VIN_SYS_5V0 too
    return rails.get("VDD_IN", sum(rails.values())) if rails else None


@contextlib.contextmanager
def power_samples(samples: list[float]) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS) and (now := watts()) is not None:
            samples.append(now)

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
