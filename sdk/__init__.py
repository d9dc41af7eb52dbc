"""embedx's runtime: visual matching on TensorRT or onnxruntime, with no PyTorch.

`Retriever` finds an object in a collection, `Verifier` compares two images, and `Embedder` puts
images and text in one vector space. Only the names exported here are public.
"""

from sdk.backends.base import BackendInfo
from sdk.embedder import Embedder
from sdk.errors import BackendError, BundleError, Error, ImageError, InputError, StoreError
from sdk.gallery import Gallery
from sdk.preprocess.sources import ImageSource
from sdk.results import AddReport, Classification, Failure, Hit, Item, PruneReport, Spot, Verdict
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
