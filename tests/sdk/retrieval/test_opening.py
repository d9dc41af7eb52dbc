"""Opening a Retriever: its model, its store, its backend, and the process around it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import shutil
import sqlite3
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from export.draft import Draft
from sdk import BackendError, BundleError, InputError, Retriever, StoreError
from sdk.bundle.reader import Bundle
from tests.helpers import ROOT, python, sample, tiny_bundle


def test_with_no_gpu_int8_runs_and_says_why(no_gpu, retriever):
    backend = retriever.backend
    assert (backend.name, backend.device, backend.precision) == ("onnxruntime", "cpu", "int8")
    assert "no NVIDIA driver" in backend.reason or "no usable GPU" in backend.reason


@pytest.mark.parametrize("asked", [{"backend": "tensorrt"}, {"device": "cuda"}])
def test_what_is_named_never_falls_back(no_gpu, tiny, tmp_path, asked):
    with pytest.raises(BackendError, match=r"driver|GPU"):
        Retriever(tmp_path / "s.db", tiny, **asked)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "asked", [{"backend": "trt"}, {"precision": "fp8"}, {"device": "gpu"}, {"threads": 0}]
)
def test_a_wrong_option_is_named(tmp_path, asked):
    with pytest.raises(InputError, match=f"{next(iter(asked))}="):
        Retriever(tmp_path / "s.db", **asked)


def test_the_library_exports_nothing_and_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    with pytest.raises(BundleError, match="embedx export dinov2-small"):
        Retriever(tmp_path / "s.db")
    assert not list(tmp_path.iterdir())


def test_another_model_of_the_same_width_is_refused_naming_both(tiny, catalogue, tmp_path):
    bundle = Bundle(tiny)
    manifest = dataclasses.replace(bundle.manifest, name="tuned", fingerprint="0" * 64)
    other = Draft(manifest, bundle).publish(tmp_path / "tuned")
    before = catalogue.read_bytes()
    with pytest.raises(StoreError, match=r"tiny.*tuned"):
        Retriever(catalogue, other.path)
    with pytest.raises(StoreError, match="holds rootsift"):
        Retriever(catalogue, local_features="delg")
    assert catalogue.read_bytes() == before

    Retriever(tmp_path / "s.db", other.path).close()
    Retriever(tmp_path / "s.db").close()  # with its own model, not the default
    shutil.rmtree(other.path)
    with pytest.raises(BundleError, match="filled by tuned"):
        Retriever(tmp_path / "s.db")


@pytest.mark.parametrize("kind", ["photo", "one byte", "another database"])
def test_a_file_that_is_no_store_is_left_untouched(tiny, tmp_path, kind):
    path = tmp_path / "precious"
    if kind == "another database":
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE images (name)")
    else:
        path.write_bytes(sample("coffee.png").tobytes() if kind == "photo" else b"x")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="not an embedx store"):
        Retriever(path, tiny)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_use_after_closing_is_an_error(retriever):
    retriever.close()
    with pytest.raises(StoreError, match="closed"):
        len(retriever)


def test_a_forked_worker_searches_and_its_parent_goes_on(no_gpu, catalogue, photos):
    script = """
import os, sys, sdk
retriever = sdk.Retriever(sys.argv[1], threads=2)
found = lambda: retriever.search(sys.argv[2])[0].verified
assert found()
if not os.fork():
    sys.exit(not found())
assert os.wait()[1] == 0 and found()
"""
    python("-c", script, catalogue, photos / "coffee.png")


def test_a_search_leaves_no_telemetry_behind(catalogue, photos, tmp_path, monkeypatch):
    for name in ("ORT_DISABLE_TELEMETRY", "CI"):  # onnxruntime also keeps quiet in CI
        monkeypatch.delenv(name, raising=False)
    env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    script = "import sys, sdk; sdk.Retriever(sys.argv[1]).search(sys.argv[2])"
    python("-c", script, catalogue, photos / "coffee.png", env=env)
    assert not list(tmp_path.iterdir())


def test_one_allowed_core_gives_one_thread_and_no_pinning(catalogue, photos):
    script = """
import os, sys
core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, core)
import sdk, sdk._util.machine
retriever = sdk.Retriever(sys.argv[1])
retriever.search(sys.argv[2])
assert sdk._util.machine.thread_budget() == 1
assert all(os.sched_getaffinity(int(t)) == core for t in os.listdir("/proc/self/task"))
"""
    assert python("-c", script, catalogue, photos / "coffee.png").stderr == ""


def runtime_distributions(name, extra=""):
    found = {name}
    for requirement in map(Requirement, importlib.metadata.requires(name) or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            found |= runtime_distributions(requirement.name, next(iter(requirement.extras), ""))
    return found


@pytest.fixture(scope="module")
def device_python(tmp_path_factory):
    """A Python that has embedx[cpu] and what that requires, and nothing else."""
    if not any(importlib.metadata.distributions(name="opencv-python-headless")):
        pytest.skip("needs the cpu extra, and OpenCV is the system's here")
    folder = tmp_path_factory.mktemp("device")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "embedx.pth").write_text(str(ROOT))
    for name in runtime_distributions("embedx", "cpu"):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(Path(distribution.locate_file(top)))
    return folder / "bin/python"


APPLICATION = """
import importlib.util, socket
assert importlib.util.find_spec("torch") is None
socket.socket = None  # any use of the network fails
import sdk
with sdk.Retriever("catalog.db", "bundle") as retriever:
    retriever.add("photos")
    hit = retriever.search("photos/coffee.png")[0]
print(hit.id, hit.verified)
"""


def test_a_copied_bundle_serves_with_no_torch_beside_clashing_names(
    tiny, photos, device_python, tmp_path, monkeypatch
):
    shutil.copytree(tiny, tmp_path / "bundle", copy_function=os.link)
    shutil.copytree(photos, tmp_path / "photos")
    for name in ("export", "training", "engines", "benchmarks"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the application was imported')")
    (tmp_path / "app.py").write_text(APPLICATION)
    monkeypatch.setattr(sys, "executable", str(device_python))
    done = python("app.py", cwd=tmp_path, env={"EMBEDX_HOME": str(tmp_path / "home")})
    assert done.stdout == f"{tmp_path / 'photos/coffee.png'} True\n" and done.stderr == ""


def test_a_bundle_is_extended_with_no_torch(device_python, tmp_path, monkeypatch):
    folder = tiny_bundle(tmp_path / "bundle").path
    monkeypatch.setattr(sys, "executable", str(device_python))
    done = python("-m", "embedx", "export", folder, "--precision", "fp16", "--json", cwd=tmp_path)
    assert "fp16" in json.loads(done.stdout)[0]["graphs"]["net"]
    python("-m", "embedx", "export", "omniglot", "--out", "new", cwd=tmp_path)
    missing = python("-m", "embedx", "train", "delg", ".", "--out", "run", cwd=tmp_path, status=1)
    assert "'torch>=" in missing.stderr and "'matplotlib>=" in missing.stderr
