"""Conditions and guidance in the prior, compared with closed forms for Gaussian classes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lsgm_utils as lsgm
from lsgm_utils.models.building import build_prior
from lsgm_utils.models.config import PriorConfig
from tests.devices.stand_ins import meta_for_gpu
from trainkeel import UserError

VP = lsgm.make_sde("vpsde", beta_end=60)  # So much noise leaves no trace of the mean at t = 1.
LABELS = torch.tensor([0, 1, 2])


class Shifted(nn.Module):
    """The exact noise predictor for N(condition, 1)."""

    def forward(self, z, t, condition):
        return VP.var(t).sqrt()[:, None] * (z - VP.mean_coeff(t)[:, None] * condition)


def gaussian_prior(means):
    """Return a prior whose classes are N(mean, 1), and whose null class is N(0, 1)."""
    config = PriorConfig(conditioning="class", embedding_dim=2, mixed_prediction=False)
    prior = build_prior(config, VP, (2,), Shifted(), ["a", "b"])
    prior.embedding.table.weight.data[:2] = means
    return prior


@pytest.mark.parametrize("solver", [{"tol": 1e-6}, {"solver": "unipc", "steps": 60}, {"solver": "ancestral"}])
def test_guidance_extrapolates_from_the_null_class_or_from_the_guide(solver):
    means, weak_means = torch.tensor([[1.0, 0], [-2, 1]]), torch.tensor([[0.5, 1], [-1, 1]])
    prior = gaussian_prior(means)

    def draw(guidance=1.0, **more):
        config = lsgm.SamplingConfig(guidance=guidance, **solver)
        return prior.sample(3, config, torch.Generator().manual_seed(0), **more).z

    def shift(guidance, **more):
        return (draw(guidance, conditions=LABELS, **more) - draw())[:2]

    assert_close(draw(3, conditions=LABELS)[2], draw()[2], atol=1e-2, rtol=0)
    assert_close(shift(1), means, atol=0.03, rtol=0.01)
    assert_close(shift(3), 3 * means, atol=0.03, rtol=0.01)
    assert_close(shift(3, guide=gaussian_prior(weak_means)), 3 * means - 2 * weak_means, atol=0.03, rtol=0.01)


def test_the_density_is_that_of_the_class():
    means, z = torch.tensor([[1.0, 0], [-2, 1], [0, 0]]), torch.tensor([[0.5, 0.2]] * 3)
    found = gaussian_prior(means[:2]).nll(z, lsgm.LikelihoodConfig(trace="exact"), conditions=LABELS).nll
    assert_close(found, -torch.distributions.Normal(means, 1).log_prob(z).sum(1), atol=1e-2, rtol=0)


@pytest.mark.parametrize("backbone", ["mlp", "ncsnpp"])
@pytest.mark.parametrize("kind", ["class", "vector"])
def test_a_dropped_condition_is_the_null_condition_on_any_device(backbone, kind):
    torch.manual_seed(0)
    config = PriorConfig(backbone=backbone, conditioning=kind, num_channels=8, num_blocks=1, channel_mult=(1,))
    prior = build_prior(config, VP, (2, 2, 2), classes=["a", "b"], vector_size=3)
    for parameter in prior.parameters():
        nn.init.normal_(parameter, std=0.3)
    z, t = torch.randn(2, 2, 2, 2), torch.full((2,), 0.1)
    conditions = LABELS[:2] if kind == "class" else torch.randn(2, 3)
    found, null = prior(z, t, conditions, torch.tensor([True, False])), prior(z, t)
    assert_close(found, torch.stack([null[0], prior(z, t, conditions)[1]]))
    assert (found[1] - null[1]).abs().max() > 1e-4
    guided = lsgm.SamplingConfig(solver="unipc", steps=2, guidance=2)
    with meta_for_gpu() as watch:
        assert prior.to("meta").sample(2, guided, conditions=conditions).z.is_meta
    assert not watch.waits


@pytest.mark.parametrize(
    ("labels", "cause"), [(LABELS + 1, "from 0 to 2"), (LABELS[:2], r"labels \[3\]"), (LABELS / 2, "integer")]
)
def test_bad_labels_are_refused(labels, cause):
    with pytest.raises(UserError, match=cause):
        gaussian_prior(torch.zeros(2, 2)).sample(3, lsgm.SamplingConfig(), conditions=labels)
