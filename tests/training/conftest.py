import pytest
import safetensors.torch
import torch

from tests.helpers import sample

NAMES = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "coins.png", "camera.png"]


def resnet_weights(depths=(1, 1, 1, 1), width=8):
    """A narrow bottleneck ResNet, named as in timm."""
    weights, generator = {}, torch.Generator().manual_seed(0)

    def layer(conv, norm, inputs, outputs, side):
        kernel = torch.randn(outputs, inputs, side, side, generator=generator)
        weights[f"{conv}.weight"] = kernel / (inputs * side * side) ** 0.5
        for name, base in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = base + torch.rand(outputs, generator=generator) / 10

    layer("conv1", "bn1", 3, width, 7)
    inputs = width
    for stage, depth in enumerate(depths, 1):
        inner = width << (stage - 1)
        for block in (f"layer{stage}.{number}" for number in range(depth)):
            layer(f"{block}.conv1", f"{block}.bn1", inputs, inner, 1)
            layer(f"{block}.conv2", f"{block}.bn2", inner, inner, 3)
            layer(f"{block}.conv3", f"{block}.bn3", inner, 4 * inner, 1)
            if inputs != 4 * inner:
                layer(f"{block}.downsample.0", f"{block}.downsample.1", inputs, 4 * inner, 1)
            inputs = 4 * inner
    return weights


@pytest.fixture(scope="session")
def delg_files(tmp_path_factory):
    """A folder per class, and a config that trains a narrow ResNet on it in seconds."""
    folder = tmp_path_factory.mktemp("delg")
    for name in NAMES:
        (folder / "classes" / name).mkdir(parents=True)
        for degrees in (0, 10):
            sample(name, 160).rotate(degrees).save(folder / "classes" / name / f"{degrees}.jpg")
    safetensors.torch.save_file(resnet_weights(), folder / "backbone.safetensors")
    (folder / "config.toml").write_text(
        f"""
        [model]
        backbone = '{folder / "backbone.safetensors"}'
        sizes = [64, 96]
        training_size = 64
        trainable_stages = 1
        whitening_rank = 0
        whitening_symmetric = false
        attention_width = 16
        local_count = 40
        local_features = "rootsift"
        [data]
        codebook_views = 20
        [loop]
        steps = 12
        batch = 4
        warmup_steps = 2
        validate_every = 6
        checkpoint_every = 4
        """
    )
    return folder
