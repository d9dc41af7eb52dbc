import json
import math
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from sdk import Embedder
from sdk.backends.gate import LIMITS, Limits
from sdk.preprocess.text import Tokeniser
from tests.helpers import assert_builds, embedx
from tests.training.conftest import resnet_weights
from training.semantic import losses
from training.semantic.config import ModelConfig
from training.semantic.model import learn_tokenizer, weldon
from training.semantic.task import adamine_sample
from training.semantic.text import Lstm, Sru, SruLayer

# Images are rows and texts are columns.
SIMILARITY = torch.tensor([[0.9, 0.8, 0.1], [0.5, 0.4, 0.3], [0.0, 0.6, 0.7]])


def test_weldon_adds_the_mean_of_the_highest_and_of_the_lowest():
    features = torch.tensor([[[5.0, 0], [-3, 1], [1, 2], [2, 9], [-1, 3]]])
    assert weldon(features, 2, 2).tolist() == [[3.5 - 2, 6 + 0.5]]
    assert weldon(features, 1, 0).tolist() == [[5, 9]]


def test_the_hardest_negative_loss():
    to_texts, to_images = 0.1 + 0.3 + 0.1, 0 + 0.6 + 0
    loss = losses.hardest_negative_loss(SIMILARITY, torch.arange(3), margin=0.2)
    assert loss.item() == pytest.approx((to_texts + to_images) / 3)


def test_another_caption_of_the_same_image_is_no_negative():
    loss = losses.hardest_negative_loss(SIMILARITY, torch.tensor([7, 7, 8]), margin=0.2)
    assert loss.item() == pytest.approx((0.1 + 0.1 + 0.4) / 3)


def test_adaptive_mining_divides_by_the_triplets_that_still_cost():
    loss = losses.instance_loss(SIMILARITY, torch.arange(3), margin=0.2)
    assert loss.item() == pytest.approx((0.1 + 0.3 + 0.1 + 0.1) / 4 + (0.6 + 0.4) / 2)
    assert losses.instance_loss(torch.eye(3), torch.arange(3), margin=0.2) == 0


def test_the_semantic_positive_is_a_fellow_of_the_class_and_the_unlabelled_take_no_part():
    similarity = torch.full((4, 4), 0.99)
    similarity[:3, :3] = SIMILARITY
    loss = losses.semantic_loss(similarity, torch.arange(4), torch.tensor([1, 1, 2, 0]), 0.3)
    # Only image 1 (0.5 against 0.3) and text 1 (0.8 against 0.6) come within the margin.
    assert loss.item() == pytest.approx(0.1 + 0.1)
    assert losses.semantic_loss(similarity, torch.arange(4), torch.zeros(4), 0.3) == 0


@given(st.integers(0, 999))
def test_adamines_batch_is_half_unlabelled_and_half_two_to_a_class(seed):
    by_class = [list(range(start, start + 5)) for start in range(0, 50, 5)]
    rows = np.array(adamine_sample(by_class, list(range(50, 99)), 20, np.random.default_rng(seed)))
    assert len(set(rows)) == 20 and (rows >= 50).sum() == 10
    assert set(np.bincount(rows[rows < 50] // 5)) <= {0, 2}


@given(st.integers(1, 20))
def test_the_sru_is_its_recurrence_step_by_step(length):
    torch.manual_seed(length)
    layer, x, state, expected = SruLayer(3, 3), torch.randn(2, length, 3), 0, []
    for word in x.unbind(1):
        forget, reset = layer.gates(word).sigmoid().chunk(2, dim=1)
        state = forget * state + (1 - forget) * layer.candidate(word)
        expected.append(reset * state.tanh() + (1 - reset) * word)
    assert torch.allclose(layer(x), torch.stack(expected, dim=1), atol=1e-5)


def test_padding_does_not_change_a_texts_vector():
    sru, words = Sru(4, ModelConfig(width=6, layers=2)).eval(), torch.randn(1, 9, 4)
    padded = sru(words, (torch.arange(9) < 5)[None].float())
    assert torch.allclose(padded, sru(words[:, :5], torch.ones(1, 5)), atol=1e-6)


@pytest.mark.parametrize("backwards", [False, True])
def test_the_lstm_is_torchs_on_the_real_steps(backwards):
    ours, theirs, x = Lstm(3, 4, backwards), torch.nn.LSTM(3, 4), torch.randn(7, 3)
    theirs.weight_ih_l0, theirs.bias_ih_l0 = ours.reading.weight, ours.reading.bias
    theirs.weight_hh_l0 = ours.recurrence.weight
    torch.nn.init.zeros_(theirs.bias_hh_l0)
    expected = theirs(x[:5].flip(0) if backwards else x[:5])[0][-1]
    assert torch.allclose(ours(x, (torch.arange(7) < 5).float()), expected, atol=1e-6)


def test_a_recipe_is_its_ingredients_an_empty_line_and_its_steps():
    tokenizer = learn_tokenizer(["egg oil fry"] * 2, ModelConfig(length=3))
    tokeniser = Tokeniser(tokenizer, 3, (2, 2))
    _, mask = tokeniser.encode(["Egg\r\nolive oil\r\n \r\nfry", "egg"])
    assert mask.sum(axis=2).tolist() == [[1, 2, 1, 0], [1, 0, 1, 0]]
    with pytest.warns(UserWarning, match="is cut"):
        tokeniser.encode(["egg\negg\negg\n\nfry"])


FOODS = {"tomato": "red", "pea": "green", "corn": "yellow", "plum": "blue", "rice": "white"}


def dish(first, second, rng):
    """Two foods on a dark table, the first on the left."""
    picture = Image.new("RGB", (96, 96), (40, 40, 40))
    for left, food in ((4, first), (52, second)):
        x, y = left + rng.integers(6), rng.integers(55)
        ImageDraw.Draw(picture).ellipse((x, y, x + 36, y + 36), FOODS[food])
    return picture


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    """A small generated set in Recipe1M's layout, with the same pairs as a CSV file of captions."""
    folder, rng = tmp_path_factory.mktemp("kitchen"), np.random.default_rng(0)
    menu = [(a, b) for a in FOODS for b in FOODS if a < b]
    recipes, photos, classes, table = [], [], {}, ["image,caption"]
    (folder / "images").mkdir()
    for number, (a, b) in enumerate(menu * 9):
        name, is_test = f"{number:010x}", number < len(menu)
        dish(a, b, rng).save(folder / "images" / f"{name}.jpg")
        lines = {"ingredients": [f"1 {a}", f"2 {b}"], "instructions": [f"boil the {a}", f"add {b}"]}
        recipe = {part: [{"text": text} for text in texts] for part, texts in lines.items()}
        recipes.append({"id": name, "partition": "test" if is_test else "train", **recipe})
        photos.append({"id": name, "images": [{"id": f"{name}.jpg"}]})
        classes[name] = (1 + list(FOODS).index(a)) * (number % 4 > 1)
        table.append(f"{name}.jpg,{a} with {b}")
    (folder / "layer1.json").write_text(json.dumps(recipes))
    (folder / "layer2.json").write_text(json.dumps(photos))
    (folder / "classes1M.pkl").write_bytes(pickle.dumps(classes) + pickle.dumps({0: "background"}))
    (folder / "test.csv").write_text("\n".join(table[: 1 + len(menu)]))
    (folder / "train.csv").write_text("\n".join(table[:1] + table[1 + len(menu) :]))
    safetensors.torch.save_file(resnet_weights(width=32), folder / "backbone.safetensors")
    return folder


def trained_bundle(kitchen, out, base, data, **model):
    settings = {"backbone": str(kitchen / "backbone.safetensors"), "side": 96, "width": 48} | model
    (out / "config.toml").write_text(
        "[model]\ntrainable_stages = 0\nword_vectors = 'learned'\nword_width = 32\nlength = 4\n"
        + "".join(f"{key} = {value!r}\n" for key, value in settings.items())
        + "[loss]\neasy_steps = 100\nvisual_from = 5\n[data]\naugment = false\n"
        "[loop]\nsteps = 150\nbatch = 16\nlearning_rate = 0.01\nworkers = 1\n"
        "validate_every = 150\ncheckpoint_every = 150\n"
    )
    options = ["--model", base, "--config", out / "config.toml", "--out", out / "run"]
    embedx("train", "semantic", data, *options)
    embedx("export", out / "run", "--out", out / "bundle")
    return out / "bundle"


def recall_at_1(bundle, data):
    table = json.loads(embedx("eval", "captions", data, "--model", bundle, "--json").stdout)
    assert [row["queries"] for row in table.values()] == [10, 10]
    return min(row["R@1"] for row in table.values())


def test_the_papers_model_learns_exports_builds_and_locates(kitchen, tmp_path, monkeypatch):
    # Over a random backbone, some cells are near zero, where a cosine measures only rounding.
    monkeypatch.setitem(LIMITS, "int8", Limits(mean=0.95, worst=0.7, shared=0.8))
    shape = {"map_width": 64, "highest": 2, "lowest": 2, "dropout": 0.0, "heatmap_share": 0.3}
    bundle = trained_bundle(kitchen, tmp_path, "beans-small", kitchen / "train.csv", **shape)
    assert recall_at_1(bundle, kitchen / "test.csv") >= 60  # chance is 10
    with Embedder(bundle) as embedder:
        spot = embedder.locate(dish("pea", "tomato", np.random.default_rng(1)), "tomato")
    assert spot.heatmap.shape == (96, 96) and math.isclose(spot.grid.max(), 1, rel_tol=1e-5)
    for precision in ("fp16", "int8"):
        assert_builds(bundle, precision)


@pytest.mark.parametrize("base", ["adamine", "adamine-small"])
def test_adamine_learns_exports_builds_and_serves_on_recipes(kitchen, tmp_path, base):
    shape = {"ingredients": 3, "instructions": 2, "recipe_width": 32}
    shape |= {"width": 32, "text_dropout": 0.0} if base == "adamine-small" else {}
    bundle = trained_bundle(kitchen, tmp_path, base, kitchen, **shape)
    history = json.loads((tmp_path / "run/history.json").read_text())["losses"]
    assert history[0]["semantic"] > 2 * np.mean([step["semantic"] for step in history[-10:]])
    assert recall_at_1(bundle, kitchen) >= 60
    for precision in ("fp16", "int8") if base == "adamine" else ("fp16",):  # it has no text layers
        assert_builds(bundle, precision)
