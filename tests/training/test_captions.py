import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy.captions import read_entities, recalls
from sdk import InputError
from tests.helpers import shared, touch
from training.data.captions import Captioned, ImageFinder, cross_modal_ranks, read_captions

EXPECTED = {"a.jpg": ['a café, "new"', "a shop"], "b.jpg": ["a dog"]}
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
    "annotations": [
        {"image_id": 1, "caption": 'a café, "new"\n'},
        {"image_id": 2, "caption": "a dog"},
        {"image_id": 1, "caption": "a shop"},
    ],
}
KARPATHY = {
    "images": [
        {"filename": name, "split": split, "sentences": [{"raw": text} for text in texts]}
        for (name, texts), split in zip(
            (EXPECTED | {"c.jpg": ["held out"]}).items(), ("train", "restval", "test"), strict=True
        )
    ]
}


def read(folder, name, content, split=None):
    touch(folder, "photos/a.jpg", "photos/more/b.jpg", "photos/c.jpg")
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    items = read_captions(folder / name, None, split, ("train", "restval"))
    return {Path(item.image).name: item.captions for item in items}


@pytest.mark.parametrize(
    "name, content",
    [
        ("coco.json", json.dumps(COCO)),
        ("karpathy.json", json.dumps(KARPATHY)),
        ("token.txt", 'a.jpg#0\ta café, "new"\r\na.jpg#1\ta shop\r\n\r\nb.jpg#0\ta dog'),
        ("plain.csv", 'image,caption\na.jpg,"a café, ""new"""\nb.jpg,a dog\na.jpg,a shop\n'),
        (
            "excel.csv",
            '\ufeffMy photos;;\r\n;;\r\nClass; File Name ;Caption\r\nx;A.JPG;"a café, ""new"""\r\n'
            ";;\r\n;photos\\more\\b.jpg;a dog\r\n;photos/a.jpg; a shop \r\n",
        ),
    ],
)
def test_every_layout_gives_the_same_captions(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


def test_a_split_is_a_name_or_a_list_of_images(tmp_path):
    assert list(read(tmp_path, "k.json", json.dumps(KARPATHY), "test")) == ["c.jpg"]
    (tmp_path / "dev.txt").write_text("b.jpg\r\n")
    assert list(read(tmp_path, "c.json", json.dumps(COCO), str(tmp_path / "dev.txt"))) == ["b.jpg"]
    with pytest.raises(InputError, match="no split dev"):
        read(tmp_path, "c.json", json.dumps(COCO), "dev")


def test_a_path_may_start_at_the_table_if_it_leads_into_the_images(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("photos/a.jpg", "outside.jpg"):
        (tmp_path / name).touch()
    finder = ImageFinder(tmp_path / "photos", tmp_path / "table.csv")
    assert finder.find("photos/a.jpg") == finder.find("a.jpg") == str(tmp_path / "photos/a.jpg")
    with pytest.raises(InputError, match="no file"):
        finder.find("outside.jpg")


@pytest.mark.parametrize(
    "content, cause",
    [
        ("image,caption\na.jpg,red, and round", "line 2: more cells than columns"),
        ('image,caption\na.jpg,"never closed\nb.jpg,a dog', "line 3"),
        ("image,caption\nz.jpg,a dog", "'z.jpg', which matches no file"),
        ("image,caption,class\na.jpg,one,x\na.jpg,two,y", "in 'x' and 'y'"),
        ("a.jpg,a dog", "no header"),
        (bytes(range(256)), "not text"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "captions.csv", content)


def test_an_image_takes_the_rank_of_its_best_caption_and_ties_count_against():
    items = [Captioned("a", ["", ""]), Captioned("b", [""])]
    texts = np.array([[0.1, 0.9], [0.8, 0.2], [0.5, 0.5]])
    to_text, to_image = cross_modal_ranks(items, np.eye(2), texts)
    assert (to_text.tolist(), to_image.tolist()) == ([1, 2], [2, 1, 2])
    assert recalls(np.array([1, 3, 7, 50])) == {
        "queries": 4,
        "R@1": 25,
        "R@5": 50,
        "R@10": 75,
        "median rank": 5,
    }


def test_the_pointing_game_has_the_baselines_phrases():
    folder = shared("flickr8k")
    images = read_entities(folder, folder / "Flickr_8k.devImages.txt", 200)
    assert sum(map(len, images.values())) == 2006
