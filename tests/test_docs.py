"""The Python in the docs runs, and their links lead somewhere."""

import re
import shutil

import pytest

from tests.helpers import ROOT, sample

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = [
    pytest.param(code, id=f"{page.name} {number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(import sdk\n.*?)```", page.read_text(), re.S)
    )
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs(code, export, bundle, photos, tmp_path, monkeypatch):
    for kind, model in {"Embedder": "siglip2-base", "Verifier": "photos"}.items():
        if kind in code:
            export(model)
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "bundle").symlink_to(bundle.path)
    sample("motorcycle_right.png", 400).save(tmp_path / "query.jpg")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
