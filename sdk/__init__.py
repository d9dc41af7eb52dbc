"""embedx's runtime: visual matching on TensorRT or onnxruntime, with no PyTorch."""

from sdk.backends.base import BackendInfo
from sdk.errors import BackendError, BundleError, Error, ImageError, InputError, StoreError
from sdk.results import AddReport, Failure, Hit
from sdk.retriever import Retriever

__all__ = [
    "AddReport",
    "BackendError",
    "BackendInfo",
    "BundleError",
    "Error",
    "Failure",
    "Hit",
    "ImageError",
    "InputError",
    "Retriever",
    "StoreError",
]
