"""A query's features, kept so that several stores can be asked with them."""

from __future__ import annotations

from sdk.errors import InputError
from sdk.features.extractors import QueryFeatures
from sdk.preprocess.images import Photo
from sdk.store.base import ModelRecord


class Features:
    """What `Retriever.extract` computed from an image. `search` takes it in place of the image.

    It serves every store of the same model and kind of local features. It can be pickled, to reach
    other processes that run the same version of embedx.

    Args:
        model: The model that computed them.
        photo: The image as it was decoded, for the appearance check.
        extracted: Its global vector and local features.
    """

    def __init__(self, model: ModelRecord, photo: Photo, extracted: QueryFeatures) -> None:
        self._model, self._extracted = model, extracted
        self._photo = Photo(photo.pixels, photo.box)


def unpack(features: Features, model: ModelRecord) -> tuple[Photo, QueryFeatures]:
    own = features._model
    if (own.fingerprint, own.local_features) != (model.fingerprint, model.local_features):
        raise InputError(
            f"these features are of {own} with {own.local_features}, and the store is of "
            f"{model} with {model.local_features}; search it with the image itself"
        )
    return features._photo, features._extracted
