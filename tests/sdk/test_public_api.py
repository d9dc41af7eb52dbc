"""What an editor shows of the public names, and what the log says."""

import dataclasses
import inspect
import logging
import re

import pytest

import sdk
from tests.helpers import python, sample

CLASSES = [kind for name in sdk.__all__ if inspect.isclass(kind := getattr(sdk, name))]
CALLS = [
    call
    for kind in (sdk.Retriever, sdk.Verifier, sdk.Embedder, sdk.Gallery)
    for name, call in inspect.getmembers(kind, inspect.isroutine)
    if not name.startswith("_")
]


def undocumented(names, text):
    return [name for name in names if name != "self" and not re.search(rf"^ +{name}: ", text, re.M)]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__qualname__)
def test_a_call_documents_its_arguments_and_its_result(call):
    signature, text = inspect.signature(call), inspect.getdoc(call)
    assert text.splitlines()[0].endswith(".") and not undocumented(signature.parameters, text)
    assert ("Returns:" in text) == (signature.return_annotation != "None")


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_a_class_documents_its_options_or_its_fields(kind):
    assert kind.__doc__
    if dataclasses.is_dataclass(kind) or not issubclass(kind, Exception):
        assert not undocumented(inspect.signature(kind).parameters, kind.__doc__)


def test_one_logger_tells_the_backend_and_each_calls_stages(tiny, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "embedx")
    with sdk.Retriever(tmp_path / "s.db", tiny, device="cpu", threads=2) as retriever:
        retriever.add({"cat": sample("chelsea.png")})
        retriever.search(sample("chelsea.png"))
    assert {record.name for record in caplog.records} == {"embedx"}
    assert "tiny (delg) runs in onnxruntime on cpu in int8" in caplog.messages[0]
    (added,) = [message for message in caplog.messages if message.startswith("Retriever.add took")]
    assert "network" in added  # which ran on another thread
    assert re.match(r"Retriever.search took [\d.]+ ms .*geometry [\d.]+", caplog.messages[-1])


def test_names_load_at_their_first_use():
    loaded = python("-c", "import sys; from sdk import Error; print(*sys.modules)").stdout.split()
    assert "sdk.errors" in loaded and "cv2" not in loaded
    assert set(sdk.__all__) <= set(dir(sdk)) and not hasattr(sdk, "Retreiver")
