"""A store and its models: it opens with the ones that filled it, and with no others."""

from __future__ import annotations

import contextlib
from pathlib import Path

from sdk.bundle import Bundle, NotExportedError, installed_bundles
from sdk.errors import BundleError, StoreError
from sdk.machine import home
from sdk.store.base import ModelRecord


def record_of(bundle: Bundle, local_features: str = "") -> ModelRecord:
    manifest = bundle.manifest
    return ModelRecord(
        manifest.name, manifest.revision, manifest.fingerprint, str(bundle.path), local_features
    )


def bundle_of(stored: ModelRecord, store: str) -> Bundle:
    candidates = installed_bundles()
    with contextlib.suppress(BundleError):
        candidates.insert(0, Bundle(stored.location))
    for bundle in candidates:
        if bundle.manifest.fingerprint == stored.fingerprint:
            return bundle
    if Path(stored.location).name == f"{stored.name}-r{stored.revision}" and not any(
        bundle.manifest.name == stored.name for bundle in candidates
    ):
        raise NotExportedError(stored.name)
    argument = "model= (--model)" if stored.local_features else "text= (--text-model)"
    raise BundleError(
        f"{store} was filled by {stored}, whose bundle was at {stored.location} and cannot be "
        f"read there; pass that bundle's folder as {argument}, or copy it into {home() / 'bundles'}"
    )


def check_same(stored: ModelRecord, wanted: ModelRecord, store: str) -> None:
    if stored.fingerprint != wanted.fingerprint:
        raise StoreError(
            f"{store} was filled by {stored}, not by {wanted}; "
            "leave the model out to use the store's own, or index into a new store"
        )
    if stored.local_features != wanted.local_features:
        raise StoreError(
            f"{store} holds {stored.local_features} features, not {wanted.local_features}; "
            "leave local_features out, or index into a new store"
        )
