import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from engines.backbones import BACKBONES
from sdk import BackendError, BundleError, Embedder, ImageError, InputError, Retriever
from sdk.bundle.settings import HeatmapConfig
from sdk.features.heatmap import find_spot, patch_scores
from tests.helpers import embedx, python, sample

PINNED = BACKBONES["siglip2-base"]
PHOTOS = ["chelsea.png", "coffee.png", "rocket.jpg"]
TEXTS = ["A Cat, and  a café!", "eine Tasse Kaffee", "発射台のロケット 🚀", "word " * 100]


@pytest.fixture(scope="module")
def embedder(export):
    with Embedder(export("siglip2-base").path) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference_ids():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        PINNED.repository, revision=PINNED.revision
    )
    cleaned = [" ".join(text.lower().split()) for text in TEXTS]
    return tokenizer(cleaned, padding="max_length", max_length=64, truncation=True)["input_ids"]


def test_tokens_are_the_reference_tokenizers(embedder, reference_ids):
    with pytest.warns(UserWarning, match="'word word.* is cut to 64 tokens"):
        assert embedder._text_inputs.tokeniser.encode(TEXTS)[0].tolist() == reference_ids


@pytest.mark.filterwarnings("ignore:.*is cut to")
def test_vectors_are_those_of_transformers(embedder, reference_ids):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(PINNED.repository, revision=PINNED.revision)
    photos = [sample(name, 512) for name in PHOTOS]
    squares = np.stack([photo.resize((224, 224), Image.Resampling.BILINEAR) for photo in photos])
    with torch.inference_mode():
        pixels = torch.tensor(squares).permute(0, 3, 1, 2) / 127.5 - 1
        expected = model(input_ids=torch.tensor(reference_ids), pixel_values=pixels)
    images, texts = embedder.embed_images(photos), embedder.embed_texts(TEXTS)
    assert images.dtype == texts.dtype == np.float32
    assert (images * expected.image_embeds.numpy()).sum(axis=1).min() > 0.985
    assert (texts * expected.text_embeds.numpy()).sum(axis=1).min() > 0.985
    assert (texts[:3] @ images.T).argmax(axis=1).tolist() == [0, 1, 2]


def test_a_vector_does_not_depend_on_its_batch_mates(embedder):
    cat, long = sample("chelsea.png"), "a very long description of a busy street at night"
    assert embedder.embed_texts(["a cat", long])[0] @ embedder.embed_texts("a cat")[0] > 0.9999
    mixed = embedder.embed_images(iter([np.asarray(cat), sample("rocket.jpg", 600)]))
    assert mixed[0] @ embedder.embed_images(cat)[0] > 0.9999


def test_text_is_the_same_however_it_was_typed(embedder):
    typed = [" Café  au lait\r\n", unicodedata.normalize("NFD", "café au lait")]
    first, second = embedder.embed_texts(typed)
    assert first @ second > 0.9999
    assert (embedder._text_inputs.tokeniser.encode(["a <eos> b"])[0] == 1).sum() == 1


@pytest.mark.parametrize("text", ["", " \n", None, b"dog", "\udce9"])
def test_what_is_no_text_is_an_error(embedder, text):
    with pytest.raises(InputError):
        embedder.embed_texts(["a dog", text])


def test_nothing_gives_no_rows_and_a_bad_image_is_named(embedder, tmp_path):
    assert embedder.embed_texts([]).shape == embedder.embed_images([]).shape == (0, 768)
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        embedder.embed_images([tmp_path / "gone.jpg"])


def test_a_gpu_that_is_named_and_absent_is_an_error_at_once(no_gpu, embedder):
    with pytest.raises(BackendError, match="tensorrt"):
        Embedder(backend="tensorrt")


def test_each_tower_loads_on_first_use_and_both_fit_in_a_gigabyte(no_gpu, embedder, photos):
    script = """
import re, sys, sdk
embedder = sdk.Embedder()
embedder.embed_images(sys.argv[1])
assert list(embedder._towers) == ["image"]
embedder.embed_texts(["a dog", "ein Hund", "犬"])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(python("-c", script, photos / "coffee.png").stdout) * 1024 < 1e9


def test_phrases_are_located_in_the_upright_original_from_one_pass(embedder, tmp_path, monkeypatch):
    scene, exif = Image.new("RGB", (1200, 500), "white"), Image.Exif()
    scene.paste(sample("chelsea.png", 450), (50, 100))
    scene.paste(sample("coffee.png", 450), (700, 100))
    exif[0x0112] = 6
    scene.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "scene.jpg", exif=exif)
    passes, see = [], embedder._run_image_tower
    monkeypatch.setattr(
        embedder, "_run_image_tower", lambda *a, **k: passes.append(1) or see(*a, **k)
    )
    cat, cup = embedder.locate(tmp_path / "scene.jpg", ["a cat", "a cup of coffee"])
    assert len(passes) == 1 and cat.heatmap.shape == (500, 1200)
    assert 50 < cat.point[0] < 500 and 700 < cup.point[0] < 1150
    (x, y), (x0, y0, x1, y1) = cup.point, cup.box
    assert 500 < x0 <= x <= x1 and y0 <= y <= y1 and cup.heatmap[int(y), int(x)] > 0.99


def test_a_picture_has_one_vector_with_its_patches_or_without(embedder):
    cat = sample("chelsea.png")
    similarity = embedder.embed_images(cat)[0] @ embedder.embed_texts("a cat")[0]
    assert embedder.locate(cat, "a cat").similarity == pytest.approx(similarity, abs=1e-6)


def test_the_papers_heatmap_weighs_the_largest_signed_entries():
    phrase = np.array([0.5, -0.8, 0.3, 0.1], np.float32)
    scores = patch_scores(np.eye(4, dtype=np.float32), phrase, HeatmapConfig(top_share=0.5))
    expected = np.array([0.5, 0, 0.3, 0])
    assert scores.ravel() == pytest.approx((expected - 0.2) / expected.std())


def test_a_flat_heatmap_gives_a_spot_and_no_nan():
    spot = find_spot("dog", np.zeros((4, 4), np.float32), 0.0, (30, 20))
    assert np.isfinite(spot.heatmap).all() and spot.box == (0, 0, 30, 20)


def test_text_search_is_turned_on_for_a_store_that_exists(embedder, bundle, tmp_path):
    for name in PHOTOS[:2]:
        sample(name).save(tmp_path / name)
    with Retriever(tmp_path / "s.db") as before:
        before.add([tmp_path, ("launch", sample("rocket.jpg"))], {"launch": {"outdoors": True}})
        with pytest.raises(InputError, match="text=True"):
            before.search_text("a cat")
        (tmp_path / "coffee.png").rename(tmp_path / "away")
        with Retriever(tmp_path / "s.db", text=True) as retriever, pytest.warns(match="1 images"):
            hits = retriever.search_text("a cat")
        assert [hit.id for hit in hits] == [str(tmp_path / "chelsea.png"), "launch"]

        (tmp_path / "away").rename(tmp_path / "coffee.png")
        embedx("index", tmp_path / "s.db", "--text")
        before.add({"launch": sample("astronaut.png")})  # opened earlier, it follows all the same
        before.remove(tmp_path / "chelsea.png")
        assert [hit.id for hit in before.search_text("an astronaut", k=1)] == ["launch"]
        assert [hit.id for hit in before.search_text("tea", where={"outdoors": True})] == ["launch"]

    page = tmp_path / "hits.html"
    found = embedx("search", tmp_path / "s.db", "--text", "<b>coffee", "--json", "--html", page)
    assert [hit["path"] for hit in json.loads(found.stdout)] == [str(tmp_path / "coffee.png"), None]
    assert "&lt;b&gt;coffee" in page.read_text()


def test_a_store_is_carried_with_its_two_bundles(embedder, bundle, photos, tmp_path, monkeypatch):
    there, here = tmp_path / "there", tmp_path / "here"
    for name, source in {"model": bundle, "words": embedder.bundle}.items():
        shutil.copytree(source.path, there / name, copy_function=os.link)
    with Retriever(there / "s.db", there / "model", text=there / "words") as retriever:
        retriever.add(photos / "chelsea.png")
    there.rename(here)
    (tmp_path / "home/bundles").mkdir(parents=True)
    (tmp_path / "home/checked").symlink_to(bundle.path.parent.parent / "checked")
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    search = "search", here / "s.db", "--text", "a cat"
    with pytest.raises(BundleError, match="--model"):
        Retriever(here / "s.db")
    (here / "model").rename(tmp_path / "home/bundles/any name")
    with Retriever(here / "s.db") as retriever, pytest.raises(BundleError, match="--text-model"):
        retriever.search_text("a cat")
    found = embedx(*search, "--text-model", here / "words").stdout.split()
    assert found[:2] + found[3:] == ["score", "id", f".../{photos.name}/chelsea.png"]


def test_the_commands_write_vectors_and_an_overlay(embedder, photos, tmp_path):
    cat = photos / "chelsea.png"
    rows = embedx("embed", cat, "--text", "a cat", "--out", tmp_path / "v.npy").stdout
    assert rows.splitlines() == [str(cat), "a cat"]
    line = json.loads(embedx("embed", cat).stdout)
    assert np.load(tmp_path / "v.npy") @ line["vector"] == pytest.approx([1, 0.1], abs=0.06)

    spots = embedx("locate", cat, "an eye", "a nose", "--out", tmp_path / "o.png", "--json").stdout
    assert [spot["phrase"] for spot in json.loads(spots)] == ["an eye", "a nose"]
    assert Image.open(tmp_path / "o.png").width == 2 * Image.open(cat).width
    embedx("locate", cat, "an eye", "--out", cat, status=2)
