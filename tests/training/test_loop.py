import json
import pickle

import msgspec
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from sdk import Error, InputError
from tests.helpers import embedx, python
from tests.training.line import CONFIG, Line
from training.checkpoint import Checkpoint
from training.config import LoopConfig, read_config
from training.delg.config import DelgConfig
from training.loop import train
from training.muon import Muon, orthogonalised


def slope(path):
    return Checkpoint.load(path).arrays["slope"].item()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_loop_learns(tmp_path, optimizer, precision):
    config = msgspec.structs.replace(CONFIG, optimizer=optimizer, precision=precision)
    config = msgspec.structs.replace(config, learning_rate=0.3 if optimizer == "adamw" else 0.03)
    trained = train(Line(), config, tmp_path)
    assert trained.first["score"] == -2 and slope(trained.checkpoint) == pytest.approx(3, abs=0.1)


def test_a_killed_run_resumes_to_the_very_result_of_an_unbroken_one(tmp_path):
    python("-m", "tests.training.line", tmp_path / "killed", 30, status=-9)
    assert "unfinished run" in embedx("export", tmp_path / "killed", status=1).stderr
    resumed = Line()
    train(resumed, CONFIG, tmp_path / "killed")
    train(Line(), CONFIG, tmp_path / "whole")
    assert len(resumed.seen) == 60 - 24
    for name in ("history.json", "model.safetensors"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_two_processes_share_gradients_and_not_batches(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    python(*launch, *loopback, "-m", "tests.training.line", tmp_path / "both", env=env)
    first, second = (Checkpoint.load(tmp_path / f"both/rank{n}").notes["seen"] for n in (0, 1))
    assert len(first) == len(second) == 60 and not set(first) & set(second)
    train(Line(), CONFIG, tmp_path / "alone")
    both, alone = (
        json.loads((tmp_path / f"{n}/history.json").read_text()) for n in ("both", "alone")
    )
    assert both["losses"][0] == alone["losses"][0] and both["losses"][5] != alone["losses"][5]
    assert slope(tmp_path / "both/model.safetensors") == pytest.approx(3, abs=0.1)


def test_the_best_weights_are_kept_not_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(Line, "validate", lambda self: {"score": -self.slope.item()})
    assert slope(train(Line(), CONFIG, tmp_path).checkpoint) == 1


def test_a_run_stops_once_validation_has_stalled_and_stays_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(Line, "validate", lambda self: {"score": 0.0})
    for steps in (40, 0):
        train(task := Line(), msgspec.structs.replace(CONFIG, patience=2), tmp_path)
        assert len(task.seen) == steps


def test_rates_decay_by_epochs_momentum_ramps_and_a_group_waits_for_its_stage(
    tmp_path, monkeypatch
):
    seen = []

    def watch(optimizer, *_):
        (group,) = optimizer.param_groups
        seen.append((group["lr"], group["momentum"], group["params"][0].item()))

    monkeypatch.setattr(
        Line, "parameter_groups", lambda self: [{"params": [self.slope], "starts": 3}]
    )
    config = LoopConfig(6, 4, "sgd", 0.1, warmup_steps=0, decay_every=2, decay=0.5, momentum_ramp=4)
    with register_optimizer_step_post_hook(watch):
        train(Line(), config, tmp_path)
    rates, momenta, slopes = zip(*seen, strict=True)
    assert rates == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025, 0.025])
    assert momenta == pytest.approx([0.5, 0.6, 0.7, 0.8, 0.9, 0.9])
    assert slopes[2] == 1 < slopes[3]


def test_a_folder_of_another_run_is_not_overwritten(tmp_path):
    train(Line(), CONFIG, tmp_path)
    with pytest.raises(InputError, match="another data"):
        train(Line(data="others"), CONFIG, tmp_path)
    (tmp_path / "resume.safetensors").unlink()
    with pytest.raises(InputError, match="already holds a trained model"):
        train(Line(), CONFIG, tmp_path)


def test_a_diverging_run_stops_with_the_remedy(tmp_path):
    with pytest.raises(Error, match="lower the learning_rate"):
        train(Line(), msgspec.structs.replace(CONFIG, learning_rate=1e30), tmp_path)


def test_a_pickle_is_not_loaded_as_a_checkpoint(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(InputError, match="not an embedx checkpoint"):
        Checkpoint.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_config_from_notepad_changes_only_what_it_names(tmp_path):
    (tmp_path / "base.toml").write_text("[loop]\nsteps = 5\nbatch = 3\n")
    (tmp_path / "mine.toml").write_bytes(
        b"\xef\xbb\xbf[loop]\r\nsteps = 9\r\nlearning_rate = 1\r\n"
    )
    loop = read_config(DelgConfig, tmp_path / "base.toml", tmp_path / "mine.toml").loop
    assert (loop.steps, loop.batch, loop.learning_rate) == (9, 3, 1.0)


@pytest.mark.parametrize(
    "text, named",
    [("[loop]\nstep = 5", "step"), ("[loop]\nsteps = 0", "loop.steps"), ("[lop]\na = 1", "lop")],
)
def test_a_typo_in_a_config_is_named(tmp_path, text, named):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.toml.*{named}"):
        read_config(DelgConfig, tmp_path / "mine.toml")


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_keeps_a_matrixs_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalised(left * torch.logspace(0, -1.5, 6) @ right) @ right.T
    assert torch.allclose(evened, torch.eye(6) * 0.95, atol=0.3)
    assert torch.allclose(evened, evened.diag().diag(), atol=1e-4)


def test_muon_fits_a_layer_and_goes_on_from_its_saved_state():
    torch.manual_seed(0)
    layer, truth, x = torch.nn.Conv1d(3, 4, 2), torch.nn.Conv1d(3, 4, 2), torch.randn(64, 3, 2)
    state = None
    for rate in np.linspace(0.1, 0, 150):
        optimizer = Muon(layer.parameters(), weight_decay=0)
        optimizer.load_state_dict(state or optimizer.state_dict())
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.zero_grad()
        (loss := (layer(x) - truth(x)).square().mean()).backward()
        optimizer.step()
        state = optimizer.state_dict()
    assert loss < 1e-4 and "momentum" in state["state"][0] and "exp_avg" in state["state"][1]
