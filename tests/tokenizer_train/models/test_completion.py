from itertools import product

import pytest
import torch

from tokenizer_train import Prior, PriorConfig, TokenLayout
from tokenizer_train.models.completion import complete_tokens


@pytest.mark.parametrize("prologue", [0, 1])
@pytest.mark.parametrize("known", [(1, 1, 1, 1, 0, 0), (1, 0, 1, 1, 1, 1), (0, 1, 1, 0, 1, 1)])
def test_completions_follow_the_exact_conditional_distribution(prologue, known):
    torch.manual_seed(0)
    prior = Prior(PriorConfig(layers=1, dim=16, heads=2), TokenLayout(6, 2, prologue, 2 * prologue)).eval()
    for weight in prior.parameters():
        weight.detach().normal_(std=0.3)
    known = torch.tensor([0] * prologue + list(known)).bool()
    given = torch.arange(len(known)) % 2
    rows = torch.tensor(list(product(range(2), repeat=len(known))))
    rows = rows[(rows == given)[:, known].all(1)]
    # Sampling leaves out the ids that cannot stand at a place, so each step is normalised over its own two.
    logits = prior(rows, None)
    steps = torch.cat(
        [logits[:, :prologue, 2:4].reshape(len(rows), prologue, 2) if prologue else logits[:, :0], logits[:, -6:, :2]],
        1,
    )
    exact = steps.log_softmax(-1).gather(2, rows[..., None]).sum((1, 2)).softmax(0)

    count = 1000
    drawn = complete_tokens(prior, given.repeat(count, 1), known.repeat(count, 1), torch.Generator().manual_seed(0), 64)
    shares = (drawn[:, None] == rows).all(2).float().mean(0)
    assert shares.sum() == pytest.approx(1)
    torch.testing.assert_close(shares, exact.detach(), atol=0.04, rtol=0)
