"""The original project's helper for the FID."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tokenizer_train import adm_fid_evaluator, fid
from trainkeel import UserError


def test_the_originals_helper_runs_on_one_rank_alone(network, a, b, tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", a)
    np.savez(tmp_path / "b.npz", b)
    expected = fid(a, b, features=network)
    monkeypatch.setenv("WORLD_SIZE", "4")
    config = SimpleNamespace(eval_batch_size=7, fid_features=network)
    arguments = str(tmp_path / "a.npz"), str(tmp_path / "b.npz"), config, SimpleNamespace(device=torch.device("cpu"))
    assert adm_fid_evaluator(*arguments) == pytest.approx(expected["fid"])
    assert adm_fid_evaluator(*arguments, True) == pytest.approx((expected["fid"], expected["inception_score"]))


def test_the_originals_helper_raises_and_never_returns_zero(a, tmp_path):
    good, bad, config = tmp_path / "good.npz", tmp_path / "bad.npz", OmegaConf.create({"eval_batch_size": 8})
    np.savez(good, a)
    for paths in ((good, bad), (bad, good)):
        with pytest.raises(FileNotFoundError, match=r"bad\.npz"):
            adm_fid_evaluator(*paths, config, None)
    bad.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"bad\.npz"):
        adm_fid_evaluator(bad, good, config, None)
