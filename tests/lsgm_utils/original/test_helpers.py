"""The helpers that the recordings do not cover."""

import argparse
import logging
import pickle
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.original.checkpoints import read_checkpoint
from tests.lsgm_utils.own import RECORDED
from trainkeel import UserError


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (2, 32, 32)])
def test_the_crop_keeps_the_central_28(shape):
    log_p = torch.randn(shape)
    decoder, inner = SimpleNamespace(log_p=lambda x: log_p), log_p[..., 2:30, 2:30].flatten(1).sum(1)
    assert_close(lsgm.reconstruction_loss(decoder, None), -log_p.flatten(1).sum(1))
    assert_close(lsgm.log_iw(decoder, None, torch.ones(2), torch.full((2,), 3.0), crop=True), inner + 2)


@pytest.mark.parametrize("no_autograd", [False, True])
def test_the_trace_neither_reads_nor_leaves_gradients(no_autograd):
    layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    x.grad, noise = torch.full_like(x, 100), lsgm.sample_rademacher_like(x)
    found = lsgm.trace_df_dx_hutchinson(layer(x), x, noise, no_autograd)
    assert_close(found, ((noise @ layer.weight) * noise).sum(1))
    assert layer.weight.grad is None and (x.grad == 100).all()


def test_noise_has_the_inputs_type():
    torch.manual_seed(0)
    like = torch.empty(4000, dtype=torch.float64)
    signs, normal = lsgm.sample_rademacher_like(like), lsgm.sample_gaussian_like(like)
    assert signs.dtype == normal.dtype == torch.float64 and signs.unique().tolist() == [-1, 1]
    assert [signs.mean(), normal.std()] == pytest.approx([0, 1], abs=0.05)


def test_inputs_are_left_as_they_were():
    t, images = torch.ones(2), torch.full((2, 1, 2, 2), 4.0)
    lsgm.view4D(t, (2, 1, 3, 3))
    lsgm.normalize_symmetric(images)
    assert t.shape == (2,) and (images == 4).all()


@pytest.mark.parametrize("bits", range(1, 8))
def test_fewer_bits_are_the_leading_ones(bits):
    levels = torch.arange(256)
    assert torch.equal((lsgm.change_bit_length(levels / 255, bits) * (2**bits - 1)).round().long(), levels >> 8 - bits)


def test_balancing_weights_have_no_gradient():
    kl = [torch.tensor([1.0, 3.0], requires_grad=True), torch.tensor([6.0, 6.0], requires_grad=True)]
    term, weights, _ = lsgm.kl_balancer(kl, 0.5, True, torch.ones(2))
    assert_close(torch.autograd.grad(term.sum(), kl[0])[0], 0.5 * weights[0].expand(2))


def test_the_prior_of_the_arguments_takes_the_originals_weights():
    saved, model = read_checkpoint(RECORDED / "multiscale.pt"), lsgm.load_original(RECORDED / "multiscale.pt")
    network, z, t = lsgm.get_dae_model(saved["args"], 4).eval(), torch.randn(1, 4, 32, 32), torch.tensor([0.3])
    assert list(network.state_dict()) == list(saved["dae_state_dict"])  # The EMA is stored by position.
    network.load_state_dict(saved["dae_state_dict"])
    mixed = lsgm.get_mixed_prediction(True, network(z, t), network.mixing_logit, model.sde.var(t).sqrt() * z)
    assert_close(mixed, model.prior(z, t))
    with pytest.raises(NotImplementedError):
        lsgm.get_dae_model(argparse.Namespace(dae_arch="unet"), 4)


def test_architecture_fields_come_from_the_checkpoint():
    args, lines = argparse.Namespace(use_se=None, num_x_bits=5, epochs=7), []
    stored = read_checkpoint(RECORDED / "stage1_dl.pt")["args"]
    lsgm.override_architecture_fields(args, stored, SimpleNamespace(info=lambda text, *x: lines.append(text % x)))
    assert (args.use_se, args.num_x_bits, args.channel_mult, args.epochs) == (stored.use_se, 8, [1, 2], 7)
    assert args.decoder_dist == "dl" and any("num_x_bits" in line for line in lines)


class Identity(nn.Module):
    def forward(self, x):
        assert not self.training
        return None, None, [x, 2 * x[..., :1]]


def test_the_ve_end_is_the_largest_squared_distance(monkeypatch):
    monkeypatch.setattr("lsgm_utils.diffusion.max_distance.BLOCK", 7)
    images, vae = torch.rand(30, 1, 2, 2), Identity()
    queue = [(batch, None) for batch in images.split(8)]
    args = lsgm.set_vesde_sigma_max(argparse.Namespace(num_x_bits=2), vae, queue, logging.getLogger("user"), False)
    x = (images * 255 // 64 / 3 * 2 - 1).numpy()
    rows = np.concatenate([x.reshape(30, -1), 2 * x[..., 0].reshape(30, -1)], 1)
    assert args.sigma2_max == pytest.approx(pdist(rows, "sqeuclidean").max(), rel=1e-4) and vae.training


def test_files_are_whole_and_only_tensors_are_loaded(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    lsgm.save(first, tmp_path / "w.pt")
    lsgm.load(second, tmp_path / "w.pt")
    assert torch.equal(first.weight, second.weight)
    torch.save({"weight": argparse.Namespace(folder=tmp_path)}, tmp_path / "w.pt")
    with pytest.raises(UserError, match="never loaded"):
        lsgm.load(second, tmp_path / "w.pt")
    lsgm.create_exp_dir(folder := tmp_path / "a" / "b", [__file__])
    lsgm.save_checkpoint({"epoch": 1}, True, folder)
    lsgm.save_checkpoint({"epoch": 2}, False, folder)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        lsgm.save_checkpoint({"epoch": lambda: 3}, True, folder)
    assert {path.name: torch.load(path)["epoch"] for path in folder.glob("*.*")} == {
        "checkpoint.pth.tar": 2,
        "model_best.pth.tar": 1,
    }
    assert (folder / "scripts" / Path(__file__).name).exists()


def test_only_rank_0_logs_and_the_root_logger_is_left_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    handlers, drawn = list(logging.root.handlers), []
    for rank in (0, 1):
        logger, writer = lsgm.common_init(rank, 5 - rank, tmp_path / str(rank))
        drawn.append((torch.rand(1).item(), np.random.rand()))
        logger.start_time = time.time() - 25 * 3600
        logger.info("loss %.1f", 0.25)
        logger.info("100% done")
        writer.add_scalar("s", 1.0, 1)
        writer.add_image("i", torch.rand(3, 4, 4), 1)
        writer.add_figure("f", Figure((1, 1)), 1, close=False)
        writer.add_histogram("h", torch.rand(9), 1)
        writer.add_histogram_if(False, "no", torch.rand(9), 1)
        writer.close()
    text, tags = (tmp_path / "0" / "log.txt").read_text(), EventAccumulator(str(tmp_path / "0")).Reload().Tags()
    assert (
        text == capsys.readouterr().out and "(Elapsed: 25:00:0" in text and "loss 0.2" in text and "100% done" in text
    )
    assert (tags["scalars"], sorted(tags["images"]), tags["histograms"]) == (["s"], ["f", "i"], ["h"])
    assert drawn[0] == drawn[1] and not (tmp_path / "1").exists() and logging.root.handlers == handlers
