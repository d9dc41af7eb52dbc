"""How much of the CPU's arithmetic the networks reach: `python -m benchmarks.speed.network`.

The peak is the rate of one large INT8 matrix product, in the same runtime and on the same threads.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import onnx

from export.passes.details import without_auxiliary_outputs
from export.passes.graphs import multiply_adds
from sdk import embedder, retriever
from sdk._util.machine import thread_budget
from sdk.backends.onnx_runtime import create_session
from sdk.backends.select import Request, open_backend
from sdk.bundle.installed import find_bundle
from sdk.bundle.layout import graph_file

_SIDE = 2048
_PEAK = "one large matrix product"


def median_milliseconds(
    contenders: dict[str, Callable[[], object]], rounds: int = 12, repeats: int = 5
) -> dict[str, float]:
    """Median latencies, interleaved so that noise affects all equally, with a warm-up per turn."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()
            for _ in range(repeats):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def _matrix_product() -> Callable[[], object]:
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        product (uint8[{_SIDE}, {_SIDE}] x) => (int32[{_SIDE}, {_SIDE}] y) {{
            y = MatMulInteger (x, weights)
        }}"""
    )
    values = np.random.default_rng(0).integers(64, size=(_SIDE, _SIDE), dtype=np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(values.view(np.int8), "weights"))
    session = create_session(model.SerializeToString(), thread_budget())
    return functools.partial(session.run, None, {"x": values})


def main() -> None:
    work, runs = {_PEAK: _SIDE**3}, {_PEAK: _matrix_product()}
    for bundle in map(find_bundle, (retriever.DEFAULT_MODEL, embedder.DEFAULT_MODEL)):
        for graph in bundle.manifest.graphs:
            name = f"{bundle.manifest.name} {graph}"
            model = onnx.load_from_string(bundle.read(graph_file(graph, "fp32")))
            work[name] = sum(multiply_adds(without_auxiliary_outputs(model)).values())
            backend, _ = open_backend(bundle, graph, Request(precision="int8", device="cpu"))
            inputs = {key: x[:1] for key, x in bundle.reference(graph)[0].items()}
            runs[name] = functools.partial(backend.run, inputs, details=False)
    times = median_milliseconds(runs)
    rates = {name: 2e-6 * work[name] / milliseconds for name, milliseconds in times.items()}
    for name, rate in rates.items():
        print(f"{name:28} {times[name]:6.1f} ms {rate:6.0f} GOP/s {rate / rates[_PEAK]:5.0%}")


if __name__ == "__main__":
    main()
