import runpy

import pytest
from fastapi.testclient import TestClient

from sdk import Retriever
from tests.helpers import ROOT, python, sample


@pytest.fixture
def query(tmp_path):
    sample("motorcycle_right.png", 400).save(tmp_path / "query.jpg")
    return tmp_path / "query.jpg"


def test_find_products(export, bundle, photos, query):
    export("siglip2-base")
    done = python(ROOT / "examples/find_products.py", photos, query, "a cat", cwd=query.parent)
    assert "in the photo: motorcycle_left," in done.stdout and "'a cat': chelsea" in done.stdout
    assert done.stderr == ""


def test_check_return(export, photos, query):
    export("photos")
    done = python(ROOT / "examples/check_return.py", photos / "motorcycle_left.png", query)
    assert done.stdout.startswith("the same")


def test_the_web_app_searches_and_refuses(catalogue, query):
    example = runpy.run_path(str(ROOT / "examples/web_app.py"))
    with Retriever(catalogue) as retriever:
        client = TestClient(example["make_app"](retriever), "http://127.0.0.1")
        assert "Drop a photo" in client.get("/").text
        (best,) = client.post("/search", content=query.read_bytes()).json()
        assert best["name"] == "motorcycle_left.png" and best["outline"]
        sample("rocket.jpg").save(query)
        alike = client.post("/search", content=query.read_bytes()).json()
        assert [hit["outline"] for hit in alike] == [None] * 4
        assert "not an image" in client.post("/search", content=b"words").json()["detail"]
        assert client.post("/search", content=bytes(example["MAX_BYTES"] + 1)).status_code == 413
        assert client.get("/", headers={"host": "elsewhere.test"}).status_code == 400
