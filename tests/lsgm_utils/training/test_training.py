"""The updates of both trainers, and that an interrupted run loses nothing."""

import json
import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from torch import nn
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.config import OptimizerConfig
from lsgm_utils.training.updater import learning_rate
from tests.lsgm_utils.own import QUIET, SMALL, SMALL_PRIOR, pair, pictures
from tests.lsgm_utils.training import three_ranks
from tests.processes import kill_during_saves, outcome, python, run
from trainkeel import RunError, UserError, open_checkpoint, read_metrics

pytestmark = pytest.mark.usefixtures("no_report")
LINEAR = {"run.steps": 1, "optimizer.eps": 1, "optimizer.warmup": 0}  # The update follows the gradient's size.


def weights(run, part):
    return open_checkpoint(run, "last").read(part)


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """A VAE with one group and no BatchNorm."""
    folder = tmp_path_factory.mktemp("light")
    np.save(folder / "images.npy", pictures(channels=1))
    keys = {"data.source": str(folder / "images.npy"), "model.light": {"hidden": [16], "latents": 4}}
    lsgm.train(folder / "vae", overrides=SMALL | keys)
    return folder / "vae"


def test_both_stages_learn_and_the_report_shows_it(runs):
    vae, prior = read_metrics(runs / "vae"), read_metrics(runs / "prior")
    assert vae[-1]["eval/nelbo"] < 385  # This is the score of a model of independent pixels.
    assert prior[-1]["eval/nelbo"] < vae[-1]["eval/nelbo"]
    for name in ("vae", "prior"):
        page = (runs / name / "report.html").read_text()
        assert all(f'alt="{picture}"' in page for picture in ("samples", "reconstructions", "kl/per group"))


@pytest.mark.slow
def test_a_prior_learns_a_mixture_to_within_a_twentieth_of_a_nat(tmp_path):
    rng, shares, means = np.random.default_rng(0), np.array([0.5, 0.3, 0.2]), np.array([[-3, 16], [12, -32], [-23, -2]])
    points = means[rng.choice(3, 22_000, p=shares)] + 4 * rng.standard_normal((22_000, 2))
    energies = np.square(points[20_000:, None] - means).sum(2) / 32 + math.log(32 * math.pi)
    keys = {
        "run.steps": 500,
        "run.eval_every": 0,
        "model.num_channels": 48,
        "model.num_blocks": 2,
        "optimizer.lr": 0.02,
    }
    lsgm.train_prior(points[:20_000], tmp_path, preset="cpu", overrides=QUIET | keys)
    scores = lsgm.evaluate(tmp_path, data=points[20_000:], overrides=["likelihood.trace=exact", "eval.samples=2000"])
    assert scores["latent_nll"] == pytest.approx(-logsumexp(-energies, 1, shares).mean(), abs=0.05)
    assert scores["frechet_distance"] < 0.01 * points.var(0).sum() and "nelbo" not in scores


def test_the_learning_rate_warms_up_and_follows_torchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8, 0.01), [0.05, 0.1]
    for _ in range(8):
        expected.append(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    config = OptimizerConfig(lr=0.1, end_lr=0.01, warmup=0.2)
    assert [learning_rate(config, count, 10) for count in range(1, 11)] == pytest.approx(expected)


def test_accumulation_and_a_second_pass_change_no_update(light, tmp_path):
    keys = (
        SMALL_PRIOR | LINEAR | {"run.steps": 3, "vae_optimizer.eps": 1, "vae_optimizer.lr": 0.01, "optimizer.lr": 0.1}
    )
    keys |= {"objective.iw_sample_p": "drop_all_iw", "kl.min_coeff": 0.5, "kl.ramp": 1}
    ways = {"joint": {}, "chunks": {"accumulation": 3}, "disjoint": {"objective.vae": "disjoint"}}
    ways |= {"own times": {"objective.iw_sample_q": "ll_iw"}, "frozen": {"objective.vae": "frozen"}}
    ways["average"] = ways["disjoint"] | {"objective.ema_prior": True, "optimizer.ema_half_life": 5}
    found = {}
    for name, more in ways.items():
        lsgm.train_prior(light, tmp_path / name, config=keys, overrides=more)
        found[name] = {part: weights(tmp_path / name, part) for part in ("vae", "prior")}
    for name in ("chunks", "disjoint"):
        assert_close(found[name], found["joint"], atol=1e-5, rtol=0)
    assert_close(found["frozen"]["vae"], weights(light, "vae"), atol=0, rtol=0)
    for name in ("own times", "average", "frozen"):
        assert not torch.equal(*(found[way]["vae"]["encoder.1.weight"] for way in (name, "disjoint")))


def test_cached_posteriors_train_like_an_encoder_that_runs_every_step(tmp_path):
    data = {"data": pictures()}
    lsgm.train(tmp_path / "vae", overrides=SMALL | {"model.light": {"hidden": [8], "latents": 3}}, **data)
    for cache in (True, False):
        keys = SMALL_PRIOR | {"objective.vae": "frozen", "objective.cache": cache, "optimizer.eps": 1}
        lsgm.train_prior(tmp_path / "vae", tmp_path / str(cache), overrides=keys, **data)
        assert (tmp_path / str(cache) / "cache").exists() == cache
    assert_close(weights(tmp_path / "True", "prior"), weights(tmp_path / "False", "prior"), atol=1e-6, rtol=0)


def test_channels_that_carry_nothing_are_dropped(tmp_path):
    encoder, decoder = pair()
    nn.init.zeros_(encoder.layers[3].weight)
    encoder.layers[3].bias.data = torch.tensor([0.0, 2, 0, 0, 0, -2])
    own, keys = (
        {"data": pictures(), "networks": {"vae": (encoder, decoder)}},
        {"model.decoder_dist": "dl", "optimizer.lr": 0},
    )
    lsgm.train(tmp_path / "vae", overrides=SMALL | keys, **own)
    lsgm.train_prior(
        tmp_path / "vae", tmp_path / "prior", overrides=SMALL_PRIOR | {"objective.drop_inactive_var": True}, **own
    )
    assert weights(tmp_path / "prior", "prior")["active"].tolist() == [[False, True, True]]


@pytest.mark.parametrize("sde_type", ["sub_vpsde", "geometric_sde", "vesde"])
def test_the_other_sdes_train_and_continue(light, tmp_path, sde_type):
    keys = SMALL_PRIOR | {"sde.sde_type": sde_type, "run.precision": "bf16"}
    lsgm.train_prior(light, tmp_path, overrides=keys)
    results = lsgm.train_prior(None, tmp_path, overrides=keys | {"run.steps": 5})
    # An untrained prior is N(0, 1), but for the VE SDE's approximate end.
    assert results["metrics"]["eval/nelbo"] == pytest.approx(read_metrics(light)[-1]["eval/nelbo"], abs=1.5)


class Faulty(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls, self.count = calls, 0

    def forward(self, x):
        self.count += self.training
        return x * math.nan if self.training and self.count in self.calls else x


@pytest.mark.parametrize("calls", [{3, 4, 7}, range(5, 99)], ids=["now and then", "for good"])
def test_steps_that_are_not_finite_are_skipped_and_never_saved(tmp_path, calls):
    encoder, decoder = pair()
    keys = SMALL | {"run.steps": 12, "run.save_every": 2, "run.log_every": 12, "run.keep": 9, "batch_size": 2}
    keys |= {"model.decoder_dist": "dl", "optimizer.clip": 10, "optimizer.ema_half_life": 2}
    arguments = {
        "overrides": keys,
        "data": pictures(),
        "networks": {"vae": (nn.Sequential(Faulty(calls), encoder), decoder)},
    }
    if len(calls) == 3:
        assert lsgm.train(tmp_path, **arguments)["metrics"]["skipped_updates"] == 3 / 12
    else:
        with pytest.raises(RunError, match="loss/kl is nan at step 9"):
            lsgm.train(tmp_path, **arguments)
    assert open_checkpoint(tmp_path, "last").step == (12 if len(calls) == 3 else 8)
    assert all(x.isfinite().all() for part in ("vae", "vae_ema") for x in weights(tmp_path, part).values())


def test_a_solver_that_fails_does_not_end_the_run(light, tmp_path, caplog):
    results = lsgm.train_prior(light, tmp_path, overrides=SMALL_PRIOR | {"likelihood.max_evaluations": 3})
    assert results["status"] == "finished" and "cap of 3 evaluations" in caplog.text
    with pytest.raises(lsgm.SolverError, match="at t = "):
        lsgm.evaluate(tmp_path)


def test_a_vae_run_that_is_extended_equals_a_straight_one(runs, tmp_path):
    lsgm.train(tmp_path, preset="tiny", overrides=QUIET | {"run.steps": 20})
    lsgm.train(tmp_path, preset="tiny", overrides=QUIET)
    assert outcome(tmp_path)[1] == outcome(runs / "vae")[1]
    with pytest.raises(UserError, match=r"model\.nvae\.num_nf was 0"):
        lsgm.train(tmp_path, preset="tiny", overrides=["model.nvae.num_nf=1"])


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["vae", "prior"])
def test_a_killed_run_ends_like_a_straight_one(runs, tmp_path, stage):
    verb = ("train", "--preset", "tiny") if stage == "vae" else ("train-prior", "--from", runs / "vae")
    kill_during_saves(python("-m", "lsgm_utils", *verb, "--out", tmp_path, "run.save_every=10"), tmp_path, kills=1)
    assert outcome(tmp_path) == outcome(runs / stage)


@pytest.mark.slow
def test_three_ranks_make_the_update_of_one_and_the_distributed_helpers_work(tmp_path):
    run(python(three_ranks.__file__, tmp_path / "three"))
    alone = three_ranks.first_updates(tmp_path / "one")
    for name, part in (("vae", "vae"), ("prior", "vae"), ("prior", "prior"), ("own", "vae")):
        assert_close(*(weights(tmp_path / ranks / name, part) for ranks in ("three", "one")), atol=1e-5, rtol=1e-4)
    scores = [json.loads((tmp_path / "three" / f"scores{rank}.json").read_text()) for rank in range(3)]
    assert scores[0] == scores[1] == scores[2]
    for name in ("nelbo", "nll_estimate", "frechet_distance"):
        assert scores[0][name] == pytest.approx(alone[name], rel=1e-3)


def test_a_run_starts_from_anothers_weights(runs, tmp_path):
    keys = QUIET | {"run.steps": 1, "optimizer.lr": 0, "run.init_from": str(runs / "prior")}
    results = lsgm.train_prior(runs / "vae", tmp_path / "prior", overrides=keys)
    assert results["initialised_anew"] == {"prior": []}
    assert_close(weights(tmp_path / "prior", "prior"), weights(runs / "prior", "prior_ema"))
    with pytest.raises(UserError, match="its vae has other sizes"):
        lsgm.train(tmp_path / "vae", overrides=keys)
    assert not (tmp_path / "vae").exists()
