"""Opening an array of latents changes none of its values."""

import numpy as np
import pytest
import torch

from lsgm_utils.data.latents import open_latents
from trainkeel import UserError


@pytest.mark.parametrize(
    ("latents", "message"),
    [
        (np.ma.masked_equal([[1.0], [-999.0]], -999), "masked"),
        (torch.ones(2, 1) * 1j, "real numbers"),
        (np.array([[0, 1e9], [1, 1e9 + 1]]), "channel 1 varies too little"),
        (torch.tensor([2**40, 2**40 + 1]), "channel 0 varies too little"),
        (np.array([[1e-60], [2e-60]]), "channel 0 varies too little"),
        (np.array([[1], [1e60]]), "row 1.*too large for float32"),
    ],
)
def test_latents_that_a_cast_would_change(latents, message):
    with pytest.raises(UserError, match=message):
        open_latents(latents, "latents.source")
