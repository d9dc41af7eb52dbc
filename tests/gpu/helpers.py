"""Tiny bundles, and what serves them."""

import contextlib
import warnings

import numpy as np

from export.draft import Draft, npz
from export.quantisation.sensitivity import run_on_cpu
from export.variants import Variants
from sdk.backends.select import Request, open_backend
from sdk.bundle.layout import reference_file
from sdk.bundle.manifest import Graph, Manifest, Tensor
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import ImageSettings
from tests.helpers import embedx, onnx_model

ROW = Tensor("float32", (4,))


def build(folder, *options, precision="fp16", status=0):
    return embedx("export", folder, "--precision", precision, *options, status=status)


def chosen(folder, **request):
    """What serves, and the warnings on the way."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        backend, info = open_backend(Bundle(folder), "net", Request(**request))
    backend.close()
    return info, [str(warning.message) for warning in warned]


def opened(folder, *request, **options):
    return contextlib.closing(open_backend(Bundle(folder), "net", Request(*request), **options)[0])


def two_heads(first="vector"):
    rng = np.random.default_rng(0)
    return onnx_model(
        f"""g (float[N, 4] x) => (float[N, 4] {first}, float[N, 4] patches) {{
            hidden = MatMul (x, trunk)
            {first} = Neg (hidden)
            patches = MatMul (hidden, head)
        }}""",
        trunk=rng.normal(size=(4, 4)).astype(np.float32),
        head=rng.normal(size=(4, 4)).astype(np.float32),
    )


def rows(count, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)}


def two_heads_bundle(folder, first="vector"):
    model, graph = two_heads(first), Graph({"x": ROW}, {first: ROW, "patches": ROW}, {}, 4)
    draft = Draft(
        Manifest("heads", 1, "test", "f" * 64, "none", ImageSettings(), {"net": graph}, {})
    )
    draft.put(reference_file("net"), npz(rows(6) | run_on_cpu(model, graph, rows(6))))
    Variants(draft, "net", None, print).validate_and_add("fp32", model)
    return draft.publish(folder).path


def assert_serves(backend, count, *, details):
    inputs, graph = rows(count, count), Graph({"x": ROW}, {"vector": ROW, "patches": ROW}, {}, 4)
    expected, actual = run_on_cpu(two_heads(), graph, inputs), backend.run(inputs, details=details)
    for name in list(expected)[: None if details else 1]:
        np.testing.assert_allclose(actual[name], expected[name], atol=0.02)
