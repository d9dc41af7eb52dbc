"""onnxruntime#24092: on ARM, it aborts the process while a power mode has cores offline."""

import pytest

from sdk import BackendError
from sdk.backends import onnx_runtime


@pytest.mark.parametrize(
    ("machine", "online", "version", "refused"),
    [
        ("aarch64", "0-7", "1.23.2", True),
        ("aarch64", "0-11", "1.23.2", False),
        ("aarch64", "0-7", "1.32.0", False),
        ("x86_64", "0-7", "1.23.2", False),
    ],
)
def test_it_is_not_imported_where_it_would_abort(
    tmp_path, monkeypatch, machine, online, version, refused
):
    real = onnx_runtime.import_onnxruntime()
    (tmp_path / "online").write_text(f"{online}\n")
    (tmp_path / "present").write_text("0-11\n")
    monkeypatch.setattr(onnx_runtime, "CPUS", tmp_path)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    monkeypatch.setattr(onnx_runtime, "sys", type("sys", (), {"modules": {}}))
    if refused:
        with pytest.raises(BackendError, match=r"only 0-7 of 0-11.*nvpmodel"):
            onnx_runtime.import_onnxruntime()
    else:
        assert onnx_runtime.import_onnxruntime() is real
