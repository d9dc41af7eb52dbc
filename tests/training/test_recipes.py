import json

import pytest
import torch

from sdk import InputError
from tests.helpers import sample
from training.data.captions import read_captions
from training.data.recipes import title_classes
from training.semantic.config import ModelConfig
from training.semantic.text import RecipeWords


def test_a_class_is_the_commonest_bigram_of_the_training_titles():
    titles = ["Hot Apple Pie with Cream"] * 4 + ["APPLE PIE", "Fish Soup"] + ["Fish Soup"] * 9
    classes = title_classes(titles, [True] * 6 + [False] * 9)
    assert classes == ["apple pie"] * 5 + [""] * 10


def test_recipes_are_read_from_json_lines_without_their_titles(tmp_path):
    sample("coffee.png", 32).save(tmp_path / "0.jpg")
    recipe = {"title": "Tea", "ingredients": ["a  leaf", "water"], "instructions": ["Boil.\nWait."]}
    file = tmp_path / "recipes.jsonl"
    file.write_text(json.dumps(recipe | {"image": "0.jpg"}) + "\r\n\r\n", "utf-8-sig")
    (item,) = read_captions(file, None, None, ["train"])
    assert item.captions == ["a leaf\nwater\n\nBoil. Wait."]
    file.write_text(json.dumps(recipe))
    with pytest.raises(InputError, match="image"):
        read_captions(file, None, None, ["train"])


def test_padding_adds_nothing_to_a_sum_of_words():
    encoder = RecipeWords(8, ModelConfig(width=8)).eval()
    tokens, mask = torch.randn(1, 3, 5, 8), torch.ones(1, 3, 5)
    mask[..., 3:] = 0
    assert torch.allclose(
        encoder(tokens, mask), encoder(tokens[:, :, :3], mask[..., :3]), atol=1e-6
    )
