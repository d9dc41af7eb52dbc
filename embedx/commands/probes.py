"""The checks of `embedx doctor`. "absent" marks something optional; "fault" needs fixing."""

from __future__ import annotations

import contextlib
import json
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from embedx.commands.doctor import Finding
from sdk import BackendError, Error, __version__
from sdk._util.machine import home, thread_budget
from sdk.backends import onnx_runtime
from sdk.backends.driver import Gpu, find_gpu
from sdk.backends.select import Request, open_backend
from sdk.backends.tensorrt.device import BindingsDevice, open_device
from sdk.backends.tensorrt.engine_files import engine_files
from sdk.backends.tensorrt.library import (
    NotInstalledError,
    import_tensorrt,
    start_runtime,
    version_of,
)
from sdk.bundle.reader import Bundle
from sdk.features.graphs import served_graphs

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_JETPACK_6_1 = (36, 4)  # its Jetson Linux release


def _finding(topic: str, status: str, detail: object) -> Finding:
    return {"topic": topic, "status": status, "detail": str(detail)}


def _gpu() -> Gpu | None:
    try:
        return find_gpu()
    except BackendError:
        return None


def system() -> Iterator[Finding]:
    version = __version__
    yield _finding(
        "system",
        "ok",
        f"embedx {version}, Python {platform.python_version()}, {platform.machine()}, "
        f"{thread_budget()} cores",
    )
    text = TEGRA_RELEASE.read_text() if TEGRA_RELEASE.exists() else ""
    if not (found := re.search(r"R(\d+).*?REVISION: (\d+)", text)):
        yield _finding("jetpack", "absent", "this is not a Jetson")
    elif (release := (int(found[1]), int(found[2]))) < _JETPACK_6_1:
        detail = "Jetson Linux {}.{} is too old for TensorRT; flash JetPack 6.1 or later"
        yield _finding("jetpack", "fault", detail.format(*release))
    else:
        yield _finding(
            "jetpack", "ok", "Jetson Linux {}.{}, of JetPack 6.1 or later".format(*release)
        )


def driver() -> Iterator[Finding]:
    try:
        gpus = [find_gpu()]
    except BackendError as error:
        remedy = "to use a GPU, install NVIDIA's driver, or start the container with --gpus all"
        remedy += " (on a Jetson, --runtime nvidia)"
        yield _finding("driver", "absent", f"{error}; {remedy}")
        return
    yield _finding("driver", "ok", f"runs CUDA up to {gpus[0].cuda_version}")
    with contextlib.suppress(BackendError):
        while True:
            gpus.append(find_gpu(len(gpus)))
    for gpu in gpus:
        detail = f"cuda:{gpu.index} {gpu.name}, SM {gpu.capability}, {gpu.memory / 2**30:.1f} GiB"
        yield _finding("gpu", "ok", detail)


def tensorrt() -> Iterator[Finding]:
    try:
        trt = import_tensorrt(_gpu())
    except NotInstalledError as error:
        yield _finding("tensorrt", "absent", error)
        return
    if _gpu() is None:
        yield _finding("tensorrt", "absent", f"{version_of(trt)} is installed, but has no GPU")
        return
    start_runtime(trt)
    yield _finding("tensorrt", "ok", version_of(trt))


def cuda_layer() -> Iterator[Finding]:
    if _gpu() is None:
        return
    with contextlib.closing(open_device(0)) as device, device.current():
        device.allocate(1 << 20)
    name = "cuda-bindings" if isinstance(device, BindingsDevice) else "pycuda, so no CUDA graphs"
    yield _finding("cuda layer", "ok", name)


def onnxruntime() -> Iterator[Finding]:
    packages = onnx_runtime.installed_packages()
    if len(packages) > 1:
        raise BackendError(onnx_runtime.BOTH_INSTALLED)
    version = onnx_runtime.import_onnxruntime().__version__
    yield _finding("onnxruntime", "ok", f"{''.join(packages) or 'onnxruntime'} {version}")


def bundles(*paths: str) -> Iterator[Finding]:
    folders = paths or sorted((home() / "bundles").glob("[!.]*"))
    if not folders:
        yield _finding("bundle", "absent", f"none in {home()}; run `embedx export`")
    for folder in folders:
        try:
            bundle = Bundle(folder)
            bundle.check()
        except Error as error:
            yield _finding("bundle", "fault", error)
            continue
        variants = sorted({v for graph in bundle.manifest.graphs.values() for v in graph.variants})
        detail = f"{bundle.manifest.name} ({', '.join(variants)}) in {bundle.path}"
        yield _finding("bundle", "ok", detail) | {"path": str(bundle.path)}


def engines(path: str) -> Iterator[Finding]:
    bundle, gpu = Bundle(path), _gpu()
    files = {
        file: owner for owner, graph in served_graphs(bundle) for file in engine_files(owner, graph)
    }
    if not files or gpu is None:
        remedy = f"on a GPU, run `{bundle.export_command('fp16')}`"
        yield _finding(
            "engine", "absent", f"{bundle.manifest.name} has none for this machine; {remedy}"
        )
        return
    faults = [file.fault(owner, import_tensorrt(), gpu) for file, owner in files.items()]
    for file, fault in zip(files, faults, strict=True):
        remedy = f"run `{bundle.export_command(file.precision)}`"
        if fault:  # if another engine works, this one is just for another machine
            yield _finding("engine", "fault" if all(faults) else "absent", f"{fault}; {remedy}")
            continue
        try:
            file.read()
            yield _finding("engine", "ok", f"{file.path.name}, {file.milliseconds:.2f} ms an image")
        except BackendError as error:
            yield _finding("engine", "fault", f"{error}; {remedy}")


def backend(path: str) -> Iterator[Finding]:
    bundle = Bundle(path)
    for owner, graph in served_graphs(bundle):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", RuntimeWarning)
            runner, info = open_backend(owner, graph, Request())
            with contextlib.closing(runner):
                inputs = {name: rows[:1] for name, rows in owner.reference(graph)[0].items()}
                runner.run(inputs)  # a GPU loads and validates auxiliary outputs on first use
        status = "fault" if any(w.category is RuntimeWarning for w in warned) else "ok"
        yield _finding("backend", status, f"{bundle.manifest.name} ({graph}) would run {info}")


def main(name: str, *arguments: str) -> None:
    probe: Callable[..., Iterator[Finding]] = globals()[name]
    findings = []
    try:
        for finding in probe(*arguments):
            findings.append(finding)
    except Error as error:
        findings.append(_finding(name.replace("_", " "), "fault", error))
    print(f"\n{json.dumps(findings)}")  # on a line of its own, whatever a library has printed
