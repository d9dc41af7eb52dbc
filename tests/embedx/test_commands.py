import json
import shutil

import pytest

from sdk import Retriever
from tests.helpers import embedx, python, sample


def test_the_demo_finds_the_astronaut(bundle, tmp_path):
    hits = json.loads(embedx("demo", "--json", "--html", tmp_path / "demo.html").stdout)
    assert hits[0]["id"].endswith("astronaut.jpg")
    assert [hit["verified"] for hit in hits] == [True, False, False]
    assert (tmp_path / "demo.html").read_text().count("<polygon") == 1


def test_index_sums_up_and_names_what_failed(tiny_default, tmp_path):
    sample("coffee.png").save(tmp_path / "good.jpg")
    (tmp_path / "empty\x1b[2J.jpg").touch()
    result = embedx("index", tmp_path / "s.db", tmp_path)
    assert result.stdout.startswith("1 added, 0 unchanged, 1 failed; 1 in ")
    assert r"empty\x1b[2J.jpg: the file is empty" in result.stderr
    again = json.loads(embedx("index", tmp_path / "s.db", tmp_path, "--json").stdout)
    assert (again["added"], again["skipped"], again["total"]) == (0, 1, 1)


def test_a_command_exports_a_missing_default_by_itself(bundle, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path))
    result = embedx("index", tmp_path / "s.db", photos / "coffee.png")
    assert "not exported yet" in result.stderr and result.stdout.startswith("1 added")


def test_search_gives_a_table_or_json(catalogue, photos):
    query = photos / "coffee.png"
    header, first, _ = embedx("search", catalogue, query, "-k", 2).stdout.splitlines()
    assert header.split() == ["score", "verified", "inliers", "id", "name", "shelf"]
    assert first.split()[1::2] == ["yes", f".../{photos.name}/coffee.png", "0"]
    hits = json.loads(embedx("search", catalogue, query, "--where", "shelf=1", "--json").stdout)
    assert [hit["metadata"]["shelf"] for hit in hits] == [1, 1]
    assert "no image has this" in embedx("search", catalogue, query, "--where", "Shelf=1").stderr
    assert {"id", "score", "metadata", "verified", "inliers", "outline"} <= set(hits[0])


def test_users_text_stays_text_in_the_page(tiny_default, photos, tmp_path):
    nasty = '"><script>alert(1)</script>'
    moved = shutil.copy(photos / "chelsea.png", tmp_path)
    with Retriever(tmp_path / "s.db") as retriever:
        retriever.add([(nasty, sample("coffee.png")), moved], {nasty: {nasty: nasty}})
    query = (tmp_path / "chelsea.png").rename(tmp_path / "<script>.png")
    embedx("search", tmp_path / "s.db", query, "--html", tmp_path / "hits.html")
    page = (tmp_path / "hits.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page


def test_a_mistyped_command_loses_nothing(catalogue, photos, tmp_path):
    photo = shutil.copy(photos / "coffee.png", tmp_path)
    embedx("search", catalogue, photo, "--html", photo, status=2)
    embedx("search", tmp_path / "typo.db", photo, status=1)
    assert "not an embedx store" in embedx("index", photo, photos, status=1).stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [
        (photos / "coffee.png").read_bytes()
    ]


@pytest.mark.parametrize("module, heavy", [("embedx.cli", "numpy"), ("sdk", "torch")])
def test_imports_stay_light(module, heavy):
    loaded = python("-c", f"import sys, {module}; print(*sys.modules)").stdout.split()
    assert heavy not in loaded and "export" not in loaded and "training" not in loaded


@pytest.mark.parametrize(
    "text",
    [
        'image,SKU,Name\ncoffee.png,007,"Cup, red"\n',
        "\ufeffStock\r\n\r\nSKU;Name ;Image;\r\n007;Cup, red;COFFEE.PNG;\r\n;;;\r\n",
    ],
)
def test_index_takes_metadata_from_a_spreadsheet(tiny_default, photos, tmp_path, text):
    shutil.copy(photos / "coffee.png", tmp_path)
    (table := tmp_path / "stock.csv").write_text(text, encoding="utf-8", newline="")
    embedx("index", tmp_path / "s.db", "--metadata", table)
    found = embedx(
        "search", tmp_path / "s.db", photos / "coffee.png", "--where", "SKU=007", "--json"
    )
    assert json.loads(found.stdout)[0]["metadata"] == {"SKU": "007", "Name": "Cup, red"}
    table.write_text("image,SKU\ncoffee.png,1\ncoffee.png,2\n")
    assert (
        "two different rows"
        in embedx("index", tmp_path / "s.db", "--metadata", table, status=1).stderr
    )
