import pytest
import torch

import tokenizer_train as tt
from tests.tokenizer_train.recordings import NAMES, Recording
from trainkeel import UserError


@pytest.mark.parametrize("name", NAMES)
def test_latents_are_continuous_and_decode_to_the_reconstruction(name):
    r = Recording(name)
    model, tokens = tt.Autoencoder(r.tokenizer), r.tokenizer.encode(r.images)
    latents = model.encode(r.images)
    assert latents.shape[1:] == model.latent_shape and not latents.requires_grad
    torch.testing.assert_close(latents.norm(dim=1), torch.ones_like(latents[:, 0]))
    codes = r.tokenizer.quantizer.lookup(tokens[:, r.tokenizer.layout.prologue_length :])
    assert not torch.allclose(latents.flatten(2).mT, codes, atol=1e-3)
    for same in (latents, 3 * latents, codes.mT.reshape(latents.shape)):
        torch.testing.assert_close(model.decode(same), r.tokenizer.decode(tokens))


def test_mistakes_are_named():
    r = Recording(NAMES[0])
    with pytest.raises(UserError, match=r"expected latents \[B, "):
        tt.Autoencoder(r.tokenizer).decode(r.tokenizer.encode(r.images))
    with pytest.raises(UserError, match="got a str"):
        tt.Autoencoder("runs/tokenizer")
