import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.accuracy.peer import transformers_dinov2
from engines.backbones import read_backbone
from sdk import InputError, Retriever
from tests.helpers import embedx, sample
from tests.training.conftest import resnet_weights
from training.backbones.loading import build_backbone
from training.backbones.resnet import generalised_mean
from training.backbones.vit import Block, VisionTransformer
from training.data.views import transplanted, view_pair
from training.delg.config import LossConfig, ModelConfig
from training.delg.losses import DelgObjective, arcface, corresponding_cells
from training.delg.model import Delg, Extraction, Whitening


def narrow_delg(depths=(1, 1, 1, 1), **settings):
    config = ModelConfig(attention_width=16, **{"sizes": (64,), "training_size": 64} | settings)
    return Delg(config, safetensors.torch.save(resnet_weights(depths)))


def batch():
    rng, photo = np.random.default_rng(0), np.asarray(sample("coffee.png"))
    views, homographies = zip(*(view_pair(photo, photo, 64, rng) for _ in range(2)), strict=True)
    return torch.tensor(np.stack(views)), torch.tensor(np.stack(homographies)), torch.arange(2)


@pytest.mark.parametrize("loss", ["global", "reconstruction", "attention", "matching"])
def test_only_the_global_loss_reaches_the_backbone(loss):
    model = narrow_delg(trainable_stages=5)
    DelgObjective(model, 2, LossConfig(matching=1.0))(*batch())[loss].backward()
    reached = {name.split(".")[0] for name, w in model.named_parameters() if w.grad is not None}
    assert (
        reached
        == {
            "global": {"backbone", "whitening"},
            "reconstruction": {"encoder", "decoder"},
            "attention": {"attention", "encoder", "decoder"},
            "matching": {"attention", "encoder"},
        }[loss]
    )


@pytest.mark.parametrize("angle, widened", [(1.0, 1.1), (3.1, 3.1)])
def test_arcface_widens_the_true_angle_unless_it_would_pass_pi(angle, widened):
    cosines = torch.tensor([[0.3, math.cos(angle)]])
    expected = math.log(1 + math.exp(4 * (0.3 - math.cos(widened))))
    loss = arcface(cosines, torch.tensor([1]), margin=0.1, scale=torch.tensor(4.0))
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rank, symmetric", [(0, False), (4, False), (4, True)])
def test_whitening_starts_by_flattening_what_varies_most(rank, symmetric):
    torch.manual_seed(0)
    vectors = 100 + torch.randn(400, 8) * torch.tensor([9, 4, 1, 1, 1, 1, 1, 1])
    whitening = Whitening(8, rank, symmetric).requires_grad_(False)
    whitening.start_from(vectors.split(4), directions=2)
    variances = torch.linalg.eigvalsh(whitening(vectors).T.cov())
    assert variances[-1] < 1.6 * variances[-4]


@torch.no_grad()
def test_the_autoencoder_starts_by_keeping_the_principal_components():
    torch.manual_seed(0)
    model = Delg(ModelConfig(), safetensors.torch.save(resnet_weights(width=16)))
    cells = 3 + torch.randn(2000, 128) @ torch.randn(128, 256)
    model.start_autoencoder(cells)
    assert torch.allclose(model.decoder(model.encoder(cells)), cells, atol=0.05)
    assert model.encoder(cells).mean(dim=0).abs().max() < 1e-3


def test_an_object_is_transplanted_without_its_plain_background():
    packshot, shelf = np.full((96, 96, 3), 255, np.uint8), np.zeros((96, 96, 3), np.uint8)
    packshot[20:76, 32:64] = 255, 0, 0
    red, green, _ = transplanted(packshot, shelf, np.random.default_rng(0)).T.astype(int)
    assert (red - green > 100).mean() > 0.03 and (green > 200).mean() < 0.01


def test_gem_is_the_cube_root_of_the_mean_cube_even_from_fp16():
    features = torch.tensor([[[[30.0, 40.0], [50.0, 0.0]]]], dtype=torch.float16)
    assert generalised_mean(features).item() == pytest.approx(54_000 ** (1 / 3))


def test_the_attention_threshold_is_the_last_steps_median():
    model, (views, *rest) = narrow_delg(), batch()
    DelgObjective(model, 2, LossConfig())(views, *rest)
    scores = model.attention(model.backbone(model.normalise(views.flatten(0, 1)))[0])
    assert (scores > model.attention_threshold).float().mean() == 0.5


def test_attention_is_the_same_in_its_export_form():
    attention, features = narrow_delg().attention, torch.randn(3, 200, 128) + 1
    attention.norm.momentum = 1.0
    assert torch.allclose(attention(features), attention.eval()(features), atol=2e-3)


def test_cells_correspond_through_the_two_homographies():
    centres = torch.tensor([[0.25, 0.25], [0.75, 0.25], [0.25, 0.75], [0.75, 0.75]])
    shifted = torch.tensor([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]])
    cells, visible = corresponding_cells(centres, torch.stack([torch.eye(3), shifted])[None])
    assert visible.tolist() == [[False, True, False, True]] and cells[visible].tolist() == [0, 2]


def test_a_resnet_101_gives_the_most_attentive_features_of_its_whole_pyramid():
    model = narrow_delg((3, 4, 23, 3), sizes=(32, 64), local_count=18).eval()
    assert len(model.backbone.stages[2]) == 23
    vector, descriptors, positions, attention = Extraction(model)(batch()[0][0])
    assert torch.allclose(vector.norm(dim=1), torch.ones(2))
    assert descriptors.shape == (2, 18, 128)  # the large scale alone has 16 cells
    assert (attention.diff() <= 0).all() and ((positions >= 0) & (positions < 1)).all()


def test_the_vit_is_transformers_dinov2():
    weights = safetensors.torch.load(read_backbone("dinov2-small"))
    pixels = torch.randn(1, 3, 112, 112, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        ours = VisionTransformer(weights, [112], (6,))(pixels)[1]
        assert torch.allclose(ours, transformers_dinov2()(pixels).pooler_output, atol=1e-3)


def test_a_backbone_with_unknown_weights_is_refused():
    weights = resnet_weights() | {"layer1.0.se.fc1.weight": torch.ones(4, 4, 1, 1)}
    with pytest.raises(InputError, match=r"1 unknown weights, such as layer1\.0\.se"):
        build_backbone("se-resnet", safetensors.torch.save(weights), [64])


def test_a_backbone_that_is_none_is_refused():
    with pytest.raises(InputError, match="cannot be used"):
        Delg(ModelConfig(), safetensors.torch.save({"weight": torch.ones(1)}))


def test_a_trained_checkpoint_exports_and_serves(delg_files, photos, tmp_path):
    data = [delg_files / "classes", "--unlabelled", photos, "--config", delg_files / "config.toml"]
    trained = json.loads(embedx("train", "delg", *data, "--out", tmp_path / "run", "--json").stdout)
    embedx("export", trained["checkpoint"], "--out", tmp_path / "bundle")
    with Retriever(tmp_path / "s.db", tmp_path / "bundle") as retriever:
        retriever.add(photos)
        hit = retriever.search(sample("motorcycle_right.png"))[0]
    assert hit.id.endswith("motorcycle_left.png") and hit.verified
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")
    unfinished = embedx("export", tmp_path / "run/resume.safetensors", status=1)
    assert "unfinished run" in unfinished.stderr


def test_the_class_token_alone_is_the_first_row_of_the_whole_block():
    torch.manual_seed(0)
    block, tokens = Block(192), torch.randn(2, 7, 192)
    assert torch.allclose(block(tokens, class_token_only=True), block(tokens)[:, :1], atol=1e-5)
