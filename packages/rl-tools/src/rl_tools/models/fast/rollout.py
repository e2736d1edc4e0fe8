"""A copy of `behaviour.plain_rollout` on transposed tensors. It makes a small agent's update 14% shorter.

Features are on the first axis and the N states on the last. Blocks, gates and classes are then contiguous slices, which
kernels write in place without transposing or concatenating. Sizes are named as in `models/rssm.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_tools.models.heads import Actor
from rl_tools.models.layers import EPS, Head
from rl_tools.models.noise import log_unimix
from rl_tools.models.rssm import RSSM


def _norm_act_(x: Tensor, gain: Tensor, eps: Tensor) -> Tensor:
    """Compute SiLU(RMSNorm(x)) in place, for x [..., width, N]."""
    inverse = torch.add(eps, (x * x).sum(-2, keepdim=True), alpha=1 / x.shape[-2]).rsqrt_()
    x.mul_(inverse).mul_(gain)
    return x.mul_(x.sigmoid()) if x.is_cpu else F.silu(x, inplace=True)


def _transposed(head: Head, eps: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the head as a function from [inputs, N] to [outputs, N]."""
    modules: Any = head.mlp
    layers = [(x.bias[:, None], x.weight, x.gain[:, None]) for x in modules]
    last = head.last.bias[:, None], head.last.weight

    def apply(x: Tensor) -> Tensor:
        for bias, weight, gain in layers:
            x = _norm_act_(torch.addmm(bias, weight, x), gain, eps)
        return torch.addmm(*last, x)

    return apply


def fast_rollout(rssm: RSSM, actor: Actor, start: Tensor, gumbels: Tensor, *action_noises: Tensor) -> Sequence[Tensor]:
    """Return what `plain_rollout` returns for the same arguments. Call it without gradients."""
    S, K, steps, N = rssm.S, rssm.K, len(gumbels), len(start)
    eps = start.new_full((), EPS)
    policy, prior = _transposed(actor, eps), _transposed(rssm.prior, eps)
    in_layers = rssm.from_deter, rssm.from_stoch, rssm.from_action
    in_bias = torch.stack([layer.bias for layer in in_layers])[..., None]  # [3, U, 1]
    in_gain = torch.stack([layer.gain for layer in in_layers])[..., None]
    weights = rssm.block_weights()
    own, shared, gru, gru_bias = weights.own.mT, weights.shared.T, weights.gru.mT, weights.gru_bias.mT
    bias, gain = weights.bias[:, None], rssm.get_parameter("norms.0.gain")[:, None]

    # The loop overwrites `state` and `inputs` through these views.
    state = start.T.clone(memory_format=torch.contiguous_format)  # [S·K + D, N]
    z, h = state.split([S * K, rssm.D])
    classes, blocks = z.view(S, K, N), h.view(len(own), -1, N)
    inputs = start.new_empty(*in_bias.shape[:2], N)  # [3, U, N]
    parts, joined = inputs.unbind(), inputs.view(-1, N)

    gumbels = gumbels.view(steps, K, N, S).permute(0, 3, 1, 2)  # [steps, S, K, N]
    states = start.new_empty(steps + 1, *start.shape)
    states[0] = start
    actions = []
    # Calls are cheaper in inference mode. The results are allocated outside it, so that autograd can save them.
    with torch.inference_mode():
        for row, gumbel, *action_noise in zip(states[1:], gumbels, *action_noises, strict=True):
            actions.append(actor.action_from(policy(state).T, action_noise))
            for layer, x, part in zip(in_layers, (h, z, actions[-1].clamp(-1, 1).T), parts, strict=True):
                torch.mm(layer.weight, x, out=part)
            _norm_act_(inputs.add_(in_bias), in_gain, eps)
            hidden = torch.addmm(bias, shared, joined)
            by_blocks = hidden.view_as(blocks).add_(torch.bmm(own, blocks))
            _norm_act_(hidden, gain, eps)
            reset, candidate, update = torch.bmm(gru, by_blocks).add_(gru_bias).chunk(3, 1)
            blocks.lerp_(reset.sigmoid_().mul_(candidate).tanh_(), update.sigmoid_())
            scores = log_unimix(prior(h).view_as(classes), rssm.unimix, 1).add_(gumbel)
            classes.zero_().scatter_(1, scores.max(1, keepdim=True).indices, 1.0)
            row.copy_(state.T)
    return states, torch.stack(actions)
