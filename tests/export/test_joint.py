"""dinov2-siglip2: two shipped models' vectors in one."""

from dataclasses import replace

import numpy as np
import pytest

import engines
from engines.backbones import BACKBONES
from export.sources import Source
from sdk import Embedder, Retriever
from sdk.backends.gate import compare
from sdk.bundle.settings import SemanticPart
from sdk.preprocess import images
from sdk.retrieval.ranking import _semantic_evidence
from tests.helpers import embedx, sample

NAME = "dinov2-siglip2"


def test_the_fingerprint_covers_both_halves_the_weight_and_the_preprocessing(monkeypatch):
    recipe, siglip = engines.SHIPPED[NAME], BACKBONES["siglip2-base"]
    fingerprints = {Source.shipped(name).fingerprint for name in (NAME, "dinov2-small")}
    for table, key, value in [
        (engines.SHIPPED, NAME, replace(recipe, joint=replace(recipe.joint, weight=0.123))),
        (engines.SHIPPED, "dinov2-small-r2", engines.SHIPPED["dinov2-small-r1"]),
        (BACKBONES, "siglip2-base", replace(siglip, sha256="0" * 64)),
        (images.PREPROCESSING, "resample", "nearest"),
    ]:
        with monkeypatch.context() as patch:
            patch.setitem(table, key, value)
            fingerprints.add(Source.shipped(NAME).fingerprint)
    assert len(fingerprints) == 6


def test_training_is_refused(tmp_path):
    refused = embedx("train", "delg", tmp_path, "--model", NAME, "--out", tmp_path / "o", status=1)
    assert "cannot be trained" in refused.stderr and "dinov2-small" in refused.stderr


def test_the_halves_are_the_two_models_own(export):
    joint, dino = export(NAME), export("dinov2-small-r2")
    part, (_, ours), (_, theirs) = (
        joint.manifest.settings.semantic,
        joint.reference("delg"),
        dino.reference("delg"),
    )
    first, second = np.split(ours["global"], [part.start], axis=1)
    assert first / (1 - part.weight) ** 0.5 == pytest.approx(theirs["global"], abs=1e-4)
    siglip = export("siglip2-base")
    cosines = (second / part.weight**0.5 * siglip.reference("image")[1]["vector"]).sum(axis=1)
    assert 0.9 < cosines.min() < 1.001  # not equal, since the two are resized differently
    assert part.fingerprint == siglip.manifest.fingerprint
    for name in ("codebook.delg.npz", "codebook.rootsift.npz"):
        np.testing.assert_equal(joint.arrays(name), dino.arrays(name))


@pytest.mark.parametrize("half", ["global_instance", "global_semantic"])
def test_the_gate_refuses_an_error_in_one_half_that_the_whole_would_hide(export, half):
    bundle = export(NAME)
    graph, (_, expected) = bundle.manifest.graphs["delg"], bundle.reference("delg")
    noise = np.random.default_rng(0).normal(size=expected[half].shape)
    noise *= 0.16 * np.linalg.norm(expected[half]) / np.linalg.norm(noise)
    actual = expected | {half: expected[half] + noise}
    actual["global"] = np.hstack([actual["global_instance"], actual["global_semantic"]])
    agreement = compare(graph, expected, actual)
    assert agreement.mean["global"] > agreement.mean[half] and not agreement.passes("int8")


def test_text_search_loads_only_the_text_tower_and_gives_siglips_cosines(export, tmp_path):
    export(NAME), export("siglip2-base")
    photos = {name: sample(f"{name}.png", 400) for name in ("chelsea", "coffee", "astronaut")}
    with Retriever(tmp_path / "s.db", NAME, text=True) as retriever:
        retriever.add(photos)
        hits = retriever.search_text("a cat")
        assert list(retriever._text.embedder._towers) == ["text"]
        assert retriever.search(photos["coffee"].rotate(10))[0].id == "coffee"
    with Embedder() as embedder:
        cosines = embedder.embed_images(photos.values()) @ embedder.embed_texts("a cat")[0]
    expected = dict(zip(photos, cosines, strict=True))
    assert hits[0].id == "chelsea"
    assert {hit.id: hit.score for hit in hits} == pytest.approx(expected, abs=0.015)


def test_what_all_pictures_share_gives_no_evidence():
    part = SemanticPart("a" * 64, start=1, weight=0.25, centre=(0.8, 0, 0))
    query, empty, alike = np.array([[0, 0.8, 0.6, 0], [0, 1, 0, 0], [0, 0.45, 0.7, 0.55]]) / 2
    assert query @ empty > query @ alike
    for_empty, for_alike = _semantic_evidence(part, query, np.stack([empty, alike]))
    assert for_empty == 0 and for_alike > 1
