"""Query the NVIDIA driver for GPUs. Do this first: some TensorRT builds crash without a driver."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass

from sdk.errors import BackendError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: str
    memory: int  # bytes
    cuda_version: str  # the newest CUDA version that the driver supports
    multiprocessors: int  # every Orin has the same name and capability, but not this


def find_gpu(index: int = 0) -> Gpu:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise BackendError(f"no NVIDIA driver: {LIBRARY} cannot be loaded") from error

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise BackendError(f"no usable GPU: the driver's {function} gave CUDA error {status}")

    count, device, major, minor, version, multiprocessors = (ctypes.c_int() for _ in range(6))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    if index >= count.value:
        raise BackendError(f"no GPU cuda:{index}: the driver shows {count.value}, counted from 0")
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
    call("cuDeviceGetAttribute", ctypes.byref(multiprocessors), _MULTIPROCESSORS, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    call("cuDriverGetVersion", ctypes.byref(version))
    return Gpu(
        index=index,
        name=name.value.decode(),
        capability=f"{major.value}.{minor.value}",
        memory=memory.value,
        cuda_version=f"{version.value // 1000}.{version.value % 1000 // 10}",
        multiprocessors=multiprocessors.value,
    )
