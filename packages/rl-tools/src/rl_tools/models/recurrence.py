"""The posterior's loop over time, with its gradient written out.

Autograd would add up each weight's gradient step by step. Here only the state's gradient goes back through time; all
else is done for every step at once, which takes a third of the operations. `RSSM.observe_step` is the definition: it
serves other depths, bfloat16 and `torch.compile`, and a test holds this file to it.

T steps, B batch, D recurrent width, U hidden width, G blocks of width d, S×K latents.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_tools.models.layers import EPS, by_block, inverse_rms
from rl_tools.models.noise import draw
from trainkeel.torch.kernels import Graphs


class Weights(NamedTuple):
    """Matrices are [inputs, outputs]."""

    from_h: Tensor  # [D, U]
    from_z: Tensor  # [S·K, U]
    in_bias: Tensor  # [2, U], for h and for z
    in_gain: Tensor  # [2, U]
    shared: Tensor  # [2U, D]
    own: Tensor  # [G, d, d]
    gain: Tensor  # [D]
    gru: Tensor  # [G, d, 3d]
    gru_bias: Tensor  # [G, 1, 3d]
    post: Tensor  # [D, U]
    post_gain: Tensor  # [U]
    last: Tensor  # [U, S·K]
    last_bias: Tensor  # [S·K]


class _Norm:
    """Differentiates SiLU(RMSNorm(x)) for the inputs x [T, ...] of all steps."""

    def __init__(self, x: Tensor, gain: Tensor) -> None:
        r = inverse_rms(x, x.new_full((), EPS))
        self.unit = x * r
        self.output = F.silu(y := self.unit * gain)
        self._slope = torch.ops.aten.silu_backward(torch.ones_like(y), y)
        self._steps: list[tuple[Tensor, Tensor]] = list(zip(self._slope * gain * r, self.unit, strict=True))
        self._incoming: list[Tensor] = []

    def back(self, grad: Tensor) -> Tensor:
        """The gradient of x, for one step after another from the last."""
        self._incoming.append(grad)
        factor, unit = self._steps.pop()
        grad = grad * factor
        return grad.sub_((grad * unit).sum(-1, keepdim=True) * unit, alpha=1 / unit.shape[-1])

    def gain_gradient(self) -> Tensor:
        return (torch.stack(self._incoming[::-1]) * self._slope * self.unit).sum((0, 1))  # type: ignore[no-any-return]


def _forward(
    unimix: float, z: Tensor, h: Tensor, keep: Tensor, a: Tensor, e: Tensor, gumbel: Tensor, *weights: Tensor
) -> Sequence[Tensor]:
    w, (B, D), eps, steps = Weights(*weights), h.shape, h.new_full((), EPS), []
    G = len(w.own)

    def norm_act(x: Tensor, gain: Tensor) -> Tensor:
        return F.silu((x * inverse_rms(x, eps)).mul_(gain), inplace=True)

    with torch.inference_mode():
        for kept, a_t, e_t, noise in zip(keep, a, e, gumbel, strict=True):
            z_in, h_in = z * kept, h * kept
            inputs = torch.stack([h_in @ w.from_h, z_in @ w.from_z], 1).add_(w.in_bias)  # [B, 2, U]
            hidden, blocks = torch.addmm(a_t, norm_act(inputs, w.in_gain).view(B, -1), w.shared), by_block(h_in, G)
            by_block(hidden, G).add_(torch.bmm(blocks, w.own))
            gates = torch.bmm(by_block(norm_act(hidden, w.gain), G), w.gru).add_(w.gru_bias)  # [G, B, 3d]
            reset, candidate, update = gates.chunk(3, -1)
            h = blocks.lerp(reset.sigmoid().mul_(candidate).tanh_(), update.sigmoid()).transpose(0, 1).reshape(B, D)
            post = torch.addmm(e_t, h, w.post)
            logits = torch.addmm(w.last_bias, norm_act(post, w.post_gain), w.last)
            z = draw(logits, noise, unimix)
            steps.append((z, h, logits, z_in, h_in, inputs, hidden, gates.transpose(0, 1), post))
    return [torch.stack(x) for x in zip(*steps, strict=True)]


def _backward(unimix: float, dz_out: Tensor, dh_out: Tensor, dlogits_out: Tensor, *saved: Tensor) -> Sequence[Tensor]:
    keep, gumbel, h, logits, z_in, h_in, inputs, hidden, gates, post, *weights = saved
    w, (T, B, D), K, G = Weights(*weights), h.shape, gumbel.shape[1], gates.shape[2]
    first, second, third = _Norm(inputs, w.in_gain), _Norm(hidden, w.gain), _Norm(post, w.post_gain)

    # The draw has the gradient of softmax(log(mixture) + gumbel). Classes come first, as in `draw`.
    p = logits.view(T, -1, K).mT.softmax(1)
    mixture = ((1 - unimix) * p + unimix / K).clamp_(min=1e-30)
    draws = zip((mixture.log() + gumbel).softmax(1), (1 - unimix) / mixture, p, strict=True)

    reset, candidate, update = gates.chunk(3, -1)
    r, u = reset.sigmoid(), update.sigmoid()
    c = (r * candidate).tanh()
    of_candidate, of_update = u * (1 - c * c) * r, (c - h_in.view_as(c)) * u * (1 - u)
    slopes = torch.stack([of_candidate * candidate * (1 - r), of_candidate, of_update], -2)  # ∂h/∂gates [T, B, G, 3, d]

    last_t, post_t, gru_t, shared_t, own_t, from_h_t, from_z_t = (
        x.mT for x in (w.last, w.post, w.gru, w.shared, w.own, w.from_h, w.from_z)
    )
    softmax_back, steps = torch._softmax_backward_data, []
    dz, dh = torch.zeros_like(z_in[0]), torch.zeros_like(h_in[0])
    by_step = zip(dz_out, dh_out, dlogits_out, draws, slopes, (1 - u).flatten(2), keep, strict=True)
    for dz_t, dh_t, dlogits, (soft, of_log, p_t), slope, carried, kept in reversed(list(by_step)):
        grad = softmax_back((dz + dz_t).view(-1, K).T, soft, 0, soft.dtype).mul_(of_log)
        dlogits = softmax_back(grad, p_t, 0, p_t.dtype).T.reshape(B, -1).add_(dlogits)
        dpost = third.back(dlogits @ last_t)
        dh = torch.addmm(dh + dh_t, dpost, post_t)
        dgates = (dh.view(B, G, 1, -1) * slope).view(B, G, -1)
        dhidden = second.back(torch.bmm(dgates.transpose(0, 1), gru_t).transpose(0, 1).reshape(B, D))
        dinputs = first.back((dhidden @ shared_t).view(B, 2, -1))
        of_h, of_z = dinputs.unbind(1)
        dh = dh.mul_(carried).addmm_(of_h, from_h_t)
        by_block(dh, G).add_(torch.bmm(by_block(dhidden, G), own_t))
        dz, dh = (of_z @ from_z_t).mul_(kept), dh.mul_(kept)
        steps.append((dlogits, dpost, dgates, dhidden, dinputs))
    dlogits, dpost, dgates, dhidden, dinputs = (torch.cat(x[::-1]) for x in zip(*steps, strict=True))  # [T·B, ...]

    def rows(x: Tensor) -> Tensor:
        return x.reshape(T * B, -1)

    dweights = Weights(
        from_h=rows(h_in).T @ dinputs[:, 0],
        from_z=rows(z_in).T @ dinputs[:, 1],
        in_bias=dinputs.sum(0),
        in_gain=first.gain_gradient(),
        shared=rows(first.output).T @ dhidden,
        own=by_block(rows(h_in), G).mT @ by_block(dhidden, G),
        gain=second.gain_gradient(),
        gru=by_block(rows(second.output), G).mT @ dgates.transpose(0, 1),
        gru_bias=dgates.sum(0).unsqueeze(1),
        post=rows(h).T @ dpost,
        post_gain=third.gain_gradient(),
        last=rows(third.output).T @ dlogits,
        last_bias=dlogits.sum(0),
    )
    return dz, dh, dhidden.view(T, B, -1), dpost.view(T, B, -1), *dweights


def _run(
    graphs: Graphs | None, loop: Callable[..., Sequence[Tensor]], unimix: float, *args: Tensor
) -> Sequence[Tensor]:
    return graphs.run((loop, unimix), partial(loop, unimix), *args) if graphs else loop(unimix, *args)


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs | None, unimix: float, *args: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Flat z, h and the logits, each [T, B, ...]. The `args` are, in this order:

        z, h: The state before them.
        keep: 0 where an episode starts, [T, B, 1].
        a, e: What the action adds to the hidden layer [T, B, D], and the embedding to the posterior's [T, B, U].
        gumbel: [T, K, B·S].
        And the `Weights`.
        """
        _, _, keep, _, _, gumbel, *weights = args
        z, h, logits, *kept_values = _run(graphs, _forward, unimix, *args)
        ctx.save_for_backward(keep, gumbel, h, logits, *kept_values, *weights)
        ctx.graphs, ctx.unimix = graphs, unimix
        return z, h, logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dz, dh, da, de, *dweights = _run(ctx.graphs, _backward, ctx.unimix, *grads, *ctx.saved_tensors)
        return None, None, dz, dh, None, da, de, None, *dweights
