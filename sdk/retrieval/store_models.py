"""Finding the models that a store was built with. It opens only with those."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from sdk._util.machine import home
from sdk.bundle.installed import NotExportedError, find_bundle, installed_bundles
from sdk.bundle.manifest import revision_name
from sdk.bundle.reader import Bundle
from sdk.errors import BundleError, StoreError
from sdk.features.codecs import Codec
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.store.base import ModelRecord
from sdk.store.store import Store


def record_of(bundle: Bundle, local_features: str = "") -> ModelRecord:
    manifest = bundle.manifest
    return ModelRecord(
        manifest.name, manifest.revision, manifest.fingerprint, str(bundle.path), local_features
    )


def bundle_of(stored: ModelRecord, store: str) -> Bundle:
    """Find the bundle whose fingerprint matches a store's model record."""
    candidates = installed_bundles()
    for folder in (stored.name, stored.location):  # a user's folder often has its model's name
        with contextlib.suppress(BundleError):
            candidates.insert(0, Bundle(folder))
    for bundle in candidates:
        if bundle.manifest.fingerprint == stored.fingerprint:
            return bundle
    name = revision_name(stored.name, stored.revision)
    if Path(stored.location).name == name and not any(name in b.manifest.names for b in candidates):
        raise NotExportedError(name)
    argument = "model= (--model)" if stored.local_features else "text= (--text-model)"
    raise NotExportedError(
        name,
        f"{store} was filled by {stored}, whose bundle was at {stored.location} and cannot be "
        f"read there; pass that bundle's folder as {argument}, copy it into {home() / 'bundles'} "
        f"or, if it is a shipped model, run `embedx export {shlex.quote(name)}`",
    )


def choose_bundle(
    model: str | os.PathLike[str], task: str, stored: ModelRecord | None, store: str
) -> Bundle:
    """Resolve `model`. The name of the store's model means the store's revision, not the newest."""
    if stored is not None and model == stored.name:
        return bundle_of(stored, store)
    return find_bundle(model, task)


def codec_of(store: Store) -> Codec:
    """The codec of this store's local features."""
    return FEATURE_TYPES[store.existing_model().local_features].codec


def other_model(stored: ModelRecord, wanted: object, store: str) -> StoreError:
    return StoreError(
        f"{store} was filled by {stored}, not by {wanted}; "
        "leave the model out to use the store's own, or index into a new store"
    )


def check_same(stored: ModelRecord, wanted: ModelRecord, store: str) -> None:
    if stored.fingerprint != wanted.fingerprint:
        raise other_model(stored, wanted, store)
    if stored.local_features != wanted.local_features:
        raise StoreError(
            f"{store} holds {stored.local_features} features, not {wanted.local_features}; "
            "leave local_features out, or index into a new store"
        )
