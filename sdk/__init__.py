"""embedx's runtime: visual matching on TensorRT or onnxruntime, with no PyTorch.

`Retriever` finds an object in a collection, `Verifier` compares two images, and `Embedder` puts
images and text in one vector space. Only the names exported here are public.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdk.backends.base import BackendInfo
    from sdk.embedder import Embedder
    from sdk.errors import BackendError, BundleError, Error, ImageError, InputError, StoreError
    from sdk.gallery import Gallery
    from sdk.preprocess.sources import ImageSource
    from sdk.results import (
        AddReport,
        Classification,
        Failure,
        Hit,
        Item,
        PruneReport,
        Spot,
        Verdict,
    )
    from sdk.retrieval.query_features import Features
    from sdk.retrieval.tracker import Tracker
    from sdk.retriever import Retriever
    from sdk.verifier import Verifier

__version__ = "0.2.0"

__all__ = [
    "AddReport",
    "BackendError",
    "BackendInfo",
    "BundleError",
    "Classification",
    "Embedder",
    "Error",
    "Failure",
    "Features",
    "Gallery",
    "Hit",
    "ImageError",
    "ImageSource",
    "InputError",
    "Item",
    "PruneReport",
    "Retriever",
    "Spot",
    "StoreError",
    "Tracker",
    "Verdict",
    "Verifier",
    "__version__",
]

# Each loads at its first use, so that a short command imports only the class that it needs.
_MODULES = {
    "backends.base": "BackendInfo",
    "embedder": "Embedder",
    "errors": "BackendError BundleError Error ImageError InputError StoreError",
    "gallery": "Gallery",
    "preprocess.sources": "ImageSource",
    "results": "AddReport Classification Failure Hit Item PruneReport Spot Verdict",
    "retrieval.query_features": "Features",
    "retrieval.tracker": "Tracker",
    "retriever": "Retriever",
    "verifier": "Verifier",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                found = getattr(importlib.import_module(f"sdk.{module}"), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'sdk' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
