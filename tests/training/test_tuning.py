"""Fitting the default model to a user's objects."""

import json

import numpy as np
import pytest

from sdk import Retriever
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import CosineCalibration
from tests.helpers import embedx, sample
from training.data.photos import read_photos

NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "camera.png")


@pytest.fixture
def data(tmp_path):
    for name in NAMES:
        for folder, angles in (("stored", [0]), ("seen", range(5, 45, 5))):
            (tmp_path / folder / name).mkdir(parents=True)
            for angle in angles:
                sample(name, 200).rotate(angle).save(tmp_path / folder / name / f"{angle}.jpg")
    return tmp_path / "stored", tmp_path / "seen"


def test_folders_of_one_name_are_one_object(data):
    groups, _ = read_photos(data, [])
    assert [len(paths) for paths in groups] == [9] * 4
    assert all("stored" in paths[0] for paths in groups)


def test_too_few_photos_get_a_clear_message(data, tmp_path):
    result = embedx("train", "delg", data[0], "--out", tmp_path / "run", status=1)
    assert "4 photos of 4 objects" in result.stderr and "at least 3 photos" in result.stderr


def test_it_validates_by_search_in_the_default_precision_and_serves(data, bundle, tmp_path):
    (tmp_path / "short.toml").write_text("[data]\nviews = 1\n[loop]\nsteps = 30")
    run = ["--out", tmp_path / "run", "--config", tmp_path / "short.toml"]
    said = embedx("train", "delg", *data, *run).stdout
    assert "100.0% before, 100.0% after; training did not help" in said
    losses = json.loads((tmp_path / "run/history.json").read_text())["losses"]
    assert losses[-1]["contrastive"] < losses[0]["contrastive"]

    embedx("export", tmp_path / "run", "--out", tmp_path / "tuned")
    assert Bundle(tmp_path / "tuned").manifest.settings.calibration != CosineCalibration()
    cosines = []
    for model in (bundle.path, tmp_path / "tuned"):
        with Retriever(tmp_path / f"{model.name}.db", model) as retriever:
            retriever.add(data[0])
            hits = [retriever.search(data[1] / name / "40.jpg")[0] for name in NAMES]
        assert all(name in hit.id for name, hit in zip(NAMES, hits, strict=True))
        cosines.append(np.mean([hit.similarity for hit in hits]))
    assert cosines[1] > cosines[0]
