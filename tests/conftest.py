import dataclasses
import functools
import os
import shutil
import subprocess
from pathlib import Path

import hypothesis
import pytest

from engines import SHIPPED
from export.draft import Draft
from sdk import BackendError, Retriever
from sdk.backends.driver import find_gpu
from sdk.bundle.installed import installed_path
from sdk.bundle.reader import Bundle
from sdk.retriever import DEFAULT_MODEL
from tests.helpers import ROOT, embedx, sample, tiny_retrieval_bundle

# huggingface_hub's client raises OverflowError for a timeout of more than 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")

CATALOGUE = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png"]


def gpu_fault():
    try:
        find_gpu()
    except BackendError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=10, help="how often a store's writer is killed")


def pytest_collection_modifyitems(items):
    for item in items:
        if "export" in item.fixturenames or item.path.parent.name == "training":
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (fault := gpu_fault()):
        pytest.skip(f"needs a GPU ({fault})")


@pytest.fixture
def no_gpu():
    if not gpu_fault():
        pytest.skip("needs a machine with no GPU")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """No test touches the user's own bundles. EMBEDX_TEST_HOME keeps ours for the next run."""
    folder = Path(os.environ.get("EMBEDX_TEST_HOME") or tmp_path_factory.mktemp("home"))
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBEDX_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def export(home):
    """Gives a shipped model's bundle, exported as a user would when a test first needs it."""

    @functools.cache
    def exported(name):
        embedx("export", name, "--precision", "fp16")
        return Bundle(installed_path(SHIPPED[name].name, SHIPPED[name].revision))

    return exported


@pytest.fixture(scope="session")
def bundle(export):
    return export(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a retrieval model that needs no export."""
    return tiny_retrieval_bundle(tmp_path_factory.mktemp("tiny") / "bundle").path


@pytest.fixture
def tiny_default(tiny, tmp_path_factory, monkeypatch):
    """A home in which the tiny model stands for the default."""
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path_factory.mktemp("home")))
    renamed = dataclasses.replace(Bundle(tiny).manifest, name=DEFAULT_MODEL)
    Draft(renamed, Bundle(tiny)).publish(installed_path(DEFAULT_MODEL, 1))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name in CATALOGUE:
        sample(name, 320).save(folder / name)
    return folder


@pytest.fixture(scope="session")
def catalogue(tiny, photos, tmp_path_factory):
    """A store of `photos`, for reading only."""
    path = tmp_path_factory.mktemp("catalogue") / "catalogue.db"
    metadata = {photos / name: {"name": name, "shelf": i % 2} for i, name in enumerate(CATALOGUE)}
    with Retriever(path, tiny) as retriever:
        retriever.add(photos, metadata)
    return path


@pytest.fixture
def retriever(tiny, tmp_path):
    with Retriever(tmp_path / "store.db", tiny) as opened:
        yield opened


@pytest.fixture(scope="session")
def standin_driver(tmp_path_factory):
    """The environment in which a new process finds the stand-in driver, and two GPUs."""
    if not shutil.which("g++"):
        pytest.skip("needs g++ to compile the stand-in driver")
    folder = tmp_path_factory.mktemp("driver")
    source, library = ROOT / "tests/standins/libcuda.cpp", folder / "libcuda.so.1"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["g++", *flags, source, "-o", library, "-ldl"], check=True)
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths)}
