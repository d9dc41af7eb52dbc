"""Importing TensorRT, in whichever of its two packages is installed."""

from __future__ import annotations

import collections
import functools
import importlib
from importlib.metadata import distributions
from typing import Any

from sdk._util.log import log
from sdk.backends.driver import Gpu
from sdk.errors import BackendError

MIN_VERSION = (10, 3)


class NotInstalledError(BackendError):
    pass


def import_tensorrt(gpu: Gpu | None = None) -> Any:
    """Import TensorRT, else tensorrt-rtx. Create no object from it unless a `gpu` was passed."""
    faults = []
    for package in ("tensorrt", "tensorrt_rtx"):
        try:
            trt = importlib.import_module(package)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == package):
                lacks_dla = "libnvdla" in str(error)
                remedy = (
                    "run `apt install nvidia-l4t-dla-compiler`" if lacks_dla else "install it again"
                )
                faults.append(f"{package} cannot be imported ({error}); {remedy}")
            continue
        if package == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < MIN_VERSION:
            faults.append(
                f"TensorRT {trt.__version__} is too old; "
                f"install {MIN_VERSION[0]}.{MIN_VERSION[1]} or later "
                "(on a Jetson, JetPack 6.1 or later)"
            )
            continue
        if gpu and (fault := _driver_fault(package, gpu)):
            faults.append(fault)
            continue
        return trt
    if faults:
        raise BackendError("; ".join(faults))
    raise NotInstalledError(
        "TensorRT is not installed; run `pip install tensorrt` (`tensorrt-cu12` for a driver "
        "older than 580), or on a Jetson make the virtual environment with --system-site-packages"
    )


def _driver_fault(package: str, gpu: Gpu) -> str | None:
    """A wheel for a newer CUDA than the driver's may crash when it makes its first object."""
    driver = int(gpu.cuda_version.partition(".")[0])
    wheels = [n for n in (12, 13, 14) if any(distributions(name=f"{package}_cu{n}_libs"))]
    if not wheels or wheels[-1] <= driver:
        return None
    name = package.replace("_", "-")
    wheel = f"{name}-cu{wheels[-1]}"
    other = (
        f", or run `pip uninstall {name} {wheel} {wheel}-libs {wheel}-bindings` and "
        f"`pip install {name}-cu{driver} 'cuda-bindings<{driver + 1}'`"
    )
    return (
        f"{name} is built for CUDA {wheels[-1]}, and the driver runs up to {gpu.cuda_version}; "
        f"upgrade the driver{other if driver >= 12 else ''}"
    )


def version_of(trt: Any) -> str:
    return f"{trt.__name__} {trt.__version__}"


@functools.cache
def logger_for(trt: Any) -> Any:
    """One logger for the process, which must outlive every TensorRT object."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: collections.deque[str] = collections.deque(maxlen=3)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(msg)
                log.error("TensorRT: %s", msg)
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                log.warning("TensorRT: %s", msg)

    return Logger()


def start_runtime(trt: Any) -> Any:
    try:
        return trt.Runtime(logger_for(trt))
    except TypeError:  # how the bindings report a null pointer
        raise failure(trt, "start its runtime") from None


def failure(trt: Any, what: str) -> BackendError:
    """Build an error from TensorRT's log: a failed call only returns None or False."""
    errors = logger_for(trt).errors
    why = " ".join(errors)
    errors.clear()
    return BackendError(f"TensorRT could not {what}" + (f": {why}" if why else ""))
