import numpy as np
import pytest
import torch

from export.from_torch import to_onnx
from export.passes.fusion import fuse
from export.passes.graphs import layers_by_weight
from export.quantisation.int8 import quantise
from export.quantisation.ranges import layer_channels
from sdk.backends.onnx_runtime import create_session
from training.backbones.vit import Block

TOKENS = {"x": np.random.default_rng(0).normal(size=(2, 9, 128)).astype(np.float32)}


def run(model):
    return create_session(model.SerializeToString(), 1).run(None, TOKENS)[0]


@pytest.fixture(scope="module")
def block():
    torch.manual_seed(0)
    return to_onnx(Block(128, gelu="tanh").eval(), TOKENS, ["y"])


@pytest.mark.parametrize("form", ["float", "int8", "int8 by token"])
def test_attention_is_fused_with_no_copy_of_its_inputs_and_gives_the_same(block, form):
    if form != "float":
        qkv = list(layers_by_weight(block))[:1]
        by_token = qkv if "token" in form else []
        block = quantise(block, layer_channels(block, TOKENS), qkv, for_cpu=True, by_token=by_token)
    fused = fuse(block)
    operators = {node.op_type for node in fused.graph.node}
    assert "MultiHeadAttention" in operators and not operators & {"Split", "Softmax"}
    np.testing.assert_allclose(run(fused), run(block), atol=1e-5)
