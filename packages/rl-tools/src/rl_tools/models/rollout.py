"""The imagined rollout, written out with the features on the first axis and the N states on the last.

Blocks, gates and classes are then contiguous slices, which kernels write in place and need not transpose or join.
`RSSM.imagine_step` is the definition: it serves deeper dynamics, bfloat16 and `torch.compile`, and a test holds this
file to it. Sizes are named as in `rssm`.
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
    """SiLU(RMSNorm(x)) in place, for x [..., width, N]."""
    inverse = torch.add(eps, (x * x).sum(-2, keepdim=True), alpha=1 / x.shape[-2]).rsqrt_()
    x.mul_(inverse).mul_(gain)
    return x.mul_(x.sigmoid()) if x.is_cpu else F.silu(x, inplace=True)


def _by_columns(head: Head, eps: Tensor) -> Callable[[Tensor], Tensor]:
    modules: Any = head.mlp
    layers = [(x.bias[:, None], x.weight, x.gain[:, None]) for x in modules]
    last = head.last.bias[:, None], head.last.weight

    def apply(x: Tensor) -> Tensor:
        for bias, weight, gain in layers:
            x = _norm_act_(torch.addmm(bias, weight, x), gain, eps)
        return torch.addmm(*last, x)

    return apply


def rollout(rssm: RSSM, actor: Actor, start: Tensor, gumbels: Tensor, *draws: Tensor) -> Sequence[Tensor]:
    """The features [steps + 1, N, F] from `start` [N, F], and the actions [steps, N, A]. Call it without gradients.

    Args:
        gumbels: Of the latents, [steps, K, N·S].
        draws: `Actor.draw` of each step, stacked.
    """
    S, K, D, steps, N = rssm.S, rssm.K, rssm.D, len(gumbels), len(start)
    views, eps, ins = rssm.views(), start.new_full((), EPS), (rssm.from_deter, rssm.from_stoch, rssm.from_action)
    policy, prior, G = _by_columns(actor, eps), _by_columns(rssm.prior, eps), len(views.own)
    in_bias, in_gain = (torch.stack([getattr(x, name) for x in ins])[..., None] for name in ("bias", "gain"))
    bias, shared, own, gru, gru_bias = (
        views.bias[:, None],
        views.shared.T,
        views.own.mT,
        views.gru.mT,
        views.gru_bias.mT,
    )
    gain, in_weights = rssm.get_parameter("norms.0.gain")[:, None], [x.weight for x in ins]

    f, actions = start.new_empty(steps + 1, *start.shape), []
    f[0], state, inputs = (
        start,
        start.T.clone(memory_format=torch.contiguous_format),
        start.new_empty(*in_bias.shape[:2], N),
    )
    z, h = state.split([S * K, D])
    classes, blocks, parts, joined = z.view(S, K, N), h.view(G, -1, N), inputs.unbind(), inputs.view(-1, N)
    gumbels = gumbels.view(steps, K, N, S).permute(0, 3, 1, 2)  # [steps, S, K, N]
    with torch.inference_mode():  # Its calls are cheaper. The results are made outside, so autograd can keep them.
        for row, gumbel, *drawn in zip(f[1:], gumbels, *draws, strict=True):
            actions.append(action := actor.pick(policy(state).T, drawn))
            for weight, x, part in zip(in_weights, (h, z, action.clamp(-1, 1).T), parts, strict=True):
                torch.mm(weight, x, out=part)
            _norm_act_(inputs.add_(in_bias), in_gain, eps)
            hidden = torch.addmm(bias, shared, joined)
            by_blocks = hidden.view_as(blocks).add_(torch.bmm(own, blocks))
            _norm_act_(hidden, gain, eps)
            reset, candidate, update = torch.bmm(gru, by_blocks).add_(gru_bias).chunk(3, 1)
            blocks.lerp_(reset.sigmoid_().mul_(candidate).tanh_(), update.sigmoid_())
            scores = log_unimix(prior(h).view_as(classes), rssm.unimix, 1).add_(gumbel)
            classes.zero_().scatter_(1, scores.max(1, keepdim=True).indices, 1.0)
            row.copy_(state.T)
    return f, torch.stack(actions)
