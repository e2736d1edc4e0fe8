import pytest
import torch
from torch import nn

from lsgm_utils import ScorePrior, make_sde
from lsgm_utils.models.building import build_autoencoder
from lsgm_utils.models.completion import complete_images
from lsgm_utils.models.config import PriorConfig
from tests.lsgm_utils.own import gaussian_eps


class Bands(nn.Module):
    """Of a 4 × 4 image, the first latent is the brightness of the upper three rows, and the second that of the last."""

    def encode(self, x):
        return 5 * x[:, 0, 2:, 0]

    def decode(self, z):
        return z[:, [0, 0, 0, 1]].view(-1, 1, 4, 1).expand(-1, 1, 4, 4) / 5


@pytest.mark.parametrize("sde_type", ["vpsde", "sub_vpsde", "geometric_sde", "vesde"])
def test_a_seen_latent_is_found_and_an_unseen_one_follows_the_prior(sde_type):
    sde = make_sde(sde_type, **({"sigma2_max": 400.0} if sde_type == "vesde" else {}))
    prior = ScorePrior(PriorConfig(mixed_prediction=False), gaussian_eps(sde, 1.0), sde, (2,))
    hidden = (torch.arange(4) >= 2).view(1, 1, 4, 1).expand(1000, 1, 4, 4)
    images, generator = torch.full((1000, 1, 4, 4), 0.3), torch.Generator().manual_seed(0)
    z = Bands().encode(complete_images(build_autoencoder(Bands(), (1, 4, 4)), prior, images, hidden, generator))
    assert (z[:, 0] - 1.5).abs().max() < 0.1
    assert z[:, 1].mean() == pytest.approx(0, abs=0.1) and z[:, 1].std() == pytest.approx(1, abs=0.12)
