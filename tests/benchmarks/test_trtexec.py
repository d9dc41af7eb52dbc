"""The trtexec peer, against a script that takes the options of each version."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks.speed.contenders import Setting
from benchmarks.speed.trtexec import trtexec_latencies
from sdk.backends.select import Request
from sdk.backends.tensorrt.engine_files import EngineKey, save_engine
from tests.helpers import tiny_bundle

SCRIPT = """#!{python}
import json, sys
print("&&&& RUNNING TensorRT.trtexec [TensorRT v{version}]")
options = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])
if "help" in options:
    sys.exit()
is_new = {version} >= 110000
if "includeDataTransfers" in options and not is_new:
    sys.exit("[E] Unknown option: --includeDataTransfers")
if open(options["loadEngine"]).read() == "stale":
    sys.exit("[E] Engine deserialization failed\\n&&&& FAILED")
if options.get("useProfile", "0") == "0" and not options["shapes"].startswith("image:1x"):
    sys.exit("[E] The shape is outside the profile")
copies = 2 if "includeDataTransfers" in options or not is_new else 0
json.dump([dict(latencyMs=1 + copies)], open(options["exportTimes"], "w"))
"""


def timed(folder, monkeypatch, version, plan=b"plan"):
    bundle, said = tiny_bundle(folder / "bundle"), []
    key = EngineKey("net", "fp32", "", 4, "", "")
    save_engine(bundle, key, plan, 1, lean_plan=b"lean", batch_profile=1)
    script = folder / "trtexec"
    script.write_text(SCRIPT.format(python=sys.executable, version=version))
    script.chmod(0o755)
    monkeypatch.setattr("shutil.which", lambda _: str(script) if version else None)
    setting = Setting(bundle.path, Request(), SimpleNamespace(folder=folder), [1, 16])
    return trtexec_latencies(setting, 0, said.append), said


@pytest.mark.parametrize("version", [100300, 110100])
def test_the_copies_are_timed_in_every_version(tmp_path, monkeypatch, version):
    expected = {(plan, n): [0.003] for plan in ("net fp32", "net fp32 lean") for n in (1, 4)}
    assert timed(tmp_path, monkeypatch, version) == (expected, [])


def test_a_failure_is_reported_and_the_rest_is_timed(tmp_path, monkeypatch):
    found, (message,) = timed(tmp_path, monkeypatch, 110100, b"stale")
    assert "status 1: [E] Engine deserialization failed" in message and ".engine" in message
    assert list(found) == [("net fp32 lean", 1), ("net fp32 lean", 4)]


def test_a_missing_trtexec_is_reported(tmp_path, monkeypatch):
    found, said = timed(tmp_path, monkeypatch, 0)
    assert not found and "not on the PATH" in said[0]
