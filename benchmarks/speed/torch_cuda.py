"""The graphs' PyTorch sources on a GPU, with no TensorRT: `python -m benchmarks.speed.torch_cuda`.

A call is an upload from pinned memory, a replay of a CUDA graph, and a download of every output.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.speed.network import median_milliseconds
from engines import RECIPES
from export import feature_graphs
from export.networks import Network, fill
from export.sources import Source
from sdk.bundle.reader import Bundle
from sdk.features.codebook import Codebook
from sdk.features.graphs import BUILTIN

_CALLS = 200


def _networks() -> Iterator[tuple[str, Network, bool]]:
    """Each with its name, and whether it serves in FP16."""
    for model in RECIPES:
        for graph, network in fill(Source.shipped(model))[1].items():
            yield f"{model} {graph}", network, True
    codebook = Codebook.read(Bundle(BUILTIN), "rootsift")
    for graph, network in feature_graphs.networks(codebook).items():
        yield graph, network, False


@torch.no_grad()
def _milliseconds(network: Network, count: int, *, fp16: bool) -> float:
    arrays = (x.take(range(count), 0, mode="wrap") for x in network.inputs.values())
    pinned = [torch.from_numpy(x).pin_memory() for x in arrays]
    inputs = [x.cuda() for x in pinned]

    def forward() -> tuple[Tensor, ...]:
        with torch.device("cuda"), torch.autocast("cuda", torch.float16, fp16, cache_enabled=False):
            results = network.module(*inputs)
        return results if isinstance(results, tuple) else (results,)

    for _ in range(3):  # the first runs choose kernels, which cannot be captured
        expected = forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = forward()
    downloads = [torch.zeros(x.shape, dtype=x.dtype).pin_memory() for x in outputs]

    def call() -> None:
        for target, source in zip(inputs, pinned, strict=True):
            target.copy_(source, non_blocking=True)
        graph.replay()
        for target, source in zip(downloads, outputs, strict=True):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    times = median_milliseconds({"call": call}, rounds=1, repeats=_CALLS)
    torch.testing.assert_close(downloads[0], expected[0].cpu(), atol=1e-3, rtol=1e-3)
    return times["call"]


def main() -> None:
    torch.backends.cudnn.allow_tf32 = False  # as in our engines
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, network, fp16 in _networks():
        for layer in network.module.cuda().modules():
            if fp16 and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.half()  # or autocast would convert its weights in every call
        one, full = (_milliseconds(network, n, fp16=fp16) for n in (1, network.max_batch))
        print(
            f"{name:24} {'FP16' if fp16 else 'FP32'} one item {one:5.2f} ms, "
            f"{network.max_batch:2} items {full:5.2f} ms"
        )


if __name__ == "__main__":
    main()
