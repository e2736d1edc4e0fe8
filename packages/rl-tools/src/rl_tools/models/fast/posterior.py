"""A copy of `RSSM.posterior_loop` with a hand-written gradient. It makes a small agent's update 14% shorter.

Autograd adds up each weight's gradient step by step. Here only the state's gradient goes back through time. Everything
else is computed for all steps at once, which takes a third of the operations.

Sizes are named as in `models/rssm.py`, and d = D/G is the width of a block. A prefix `d` on a tensor means the gradient
of the loss with respect to it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_tools.models.fast.guard import can_replace, is_autocast
from rl_tools.models.layers import EPS, by_block
from rl_tools.models.noise import sample_one_hot
from rl_tools.models.rssm import RSSM
from trainkeel.torch.kernels import Graphs, inverse_rms, use_fast_path


def can_run(rssm: RSSM, embedding: Tensor) -> bool:
    """Say whether `posterior_loop` should replace the RSSM's own loop."""
    # This loop computes in float32. Under autocast that pays only if a CUDA graph saves the kernel launches.
    pays = torch.is_grad_enabled() and (rssm.graphs is not None or not is_autocast(embedding))
    return pays and use_fast_path("aten.silu_backward", "aten._softmax_backward_data") and can_replace(rssm)


class Weights(NamedTuple):
    """The weights that the loop uses. Matrices are [inputs, outputs]."""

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


class _NormGradient:
    """The backward pass of SiLU(RMSNorm(x)), prepared at once for the inputs x [T, ...] of all steps."""

    def __init__(self, x: Tensor, gain: Tensor) -> None:
        r = inverse_rms(x, x.new_full((), EPS))
        self.unit = x * r
        y = self.unit * gain
        self.output = F.silu(y)
        self._slope = torch.ops.aten.silu_backward(torch.ones_like(y), y)
        self._steps: list[tuple[Tensor, Tensor]] = list(zip(self._slope * gain * r, self.unit, strict=True))
        self._incoming: list[Tensor] = []

    def backward_step(self, grad: Tensor) -> Tensor:
        """Return the gradient of one step's x. Call this once for each step, starting from the last."""
        self._incoming.append(grad)
        factor, unit = self._steps.pop()
        grad = grad * factor
        return grad.sub_((grad * unit).sum(-1, keepdim=True) * unit, alpha=1 / unit.shape[-1])

    def gain_gradient(self) -> Tensor:
        return (torch.stack(self._incoming[::-1]) * self._slope * self.unit).sum((0, 1))  # type: ignore[no-any-return]


def _forward(
    unimix: float, z: Tensor, h: Tensor, keep: Tensor, a: Tensor, e: Tensor, gumbel: Tensor, *weights: Tensor
) -> Sequence[Tensor]:
    """Return z, h and the logits, followed by the activations that `_backward` needs, each [T, B, ...]."""
    w = Weights(*weights)
    B, G = len(h), len(w.own)
    eps = h.new_full((), EPS)
    steps = []

    def norm_act(x: Tensor, gain: Tensor) -> Tensor:
        return F.silu((x * inverse_rms(x, eps)).mul_(gain), inplace=True)

    with torch.inference_mode():
        for kept, a_t, e_t, noise in zip(keep, a, e, gumbel, strict=True):
            z_in, h_in = z * kept, h * kept
            inputs = torch.stack([h_in @ w.from_h, z_in @ w.from_z], 1).add_(w.in_bias)  # [B, 2, U]
            hidden = torch.addmm(a_t, norm_act(inputs, w.in_gain).view(B, -1), w.shared)
            blocks = by_block(h_in, G)
            by_block(hidden, G).add_(torch.bmm(blocks, w.own))
            gates = torch.bmm(by_block(norm_act(hidden, w.gain), G), w.gru).add_(w.gru_bias)  # [G, B, 3d]
            reset, candidate, update = gates.chunk(3, -1)
            h = blocks.lerp(reset.sigmoid().mul_(candidate).tanh_(), update.sigmoid()).transpose(0, 1).reshape(B, -1)
            post = torch.addmm(e_t, h, w.post)
            logits = torch.addmm(w.last_bias, norm_act(post, w.post_gain), w.last)
            z = sample_one_hot(logits, noise, unimix)
            steps.append((z, h, logits, z_in, h_in, inputs, hidden, gates.transpose(0, 1), post))
    return [torch.stack(x) for x in zip(*steps, strict=True)]


def _backward(unimix: float, dz_out: Tensor, dh_out: Tensor, dlogits_out: Tensor, *saved: Tensor) -> Sequence[Tensor]:
    """Return the gradients of the first z and h, of the two inputs of each step, and of the `Weights`."""
    keep, gumbel, h, logits, z_in, h_in, inputs, hidden, gates, post, *weights = saved
    w = Weights(*weights)
    T, B, D = h.shape
    K, G = gumbel.shape[1], len(w.own)
    in_norm, hidden_norm, post_norm = map(_NormGradient, (inputs, hidden, post), (w.in_gain, w.gain, w.post_gain))

    # A sample has the gradient of softmax(log(mixture) + gumbel). Classes come first, as in `sample_one_hot`.
    p = logits.view(T, -1, K).mT.softmax(1)
    mixture = ((1 - unimix) * p + unimix / K).clamp_(min=1e-30)
    draws = zip((mixture.log() + gumbel).softmax(1), (1 - unimix) / mixture, p, strict=True)

    reset, candidate, update = gates.chunk(3, -1)
    r, u = reset.sigmoid(), update.sigmoid()
    c = (r * candidate).tanh()
    of_candidate = u * (1 - c * c) * r
    of_update = (c - h_in.view_as(c)) * u * (1 - u)
    slopes = torch.stack([of_candidate * candidate * (1 - r), of_candidate, of_update], -2)  # ∂h/∂gates [T, B, G, 3, d]

    transposed = Weights(*(x.mT if x.ndim > 1 else x for x in w))
    steps = []
    dz, dh = torch.zeros_like(z_in[0]), torch.zeros_like(h_in[0])
    by_step = zip(dz_out, dh_out, dlogits_out, draws, slopes, (1 - u).flatten(2), keep, strict=True)
    for dz_t, dh_t, dlogits, (soft, of_log, p_t), slope, carried, kept in reversed(list(by_step)):
        grad = torch._softmax_backward_data((dz + dz_t).view(-1, K).T, soft, 0, soft.dtype).mul_(of_log)
        dlogits = torch._softmax_backward_data(grad, p_t, 0, p_t.dtype).T.reshape(B, -1).add_(dlogits)
        dpost = post_norm.backward_step(dlogits @ transposed.last)
        dh = torch.addmm(dh + dh_t, dpost, transposed.post)
        dgates = (dh.view(B, G, 1, -1) * slope).view(B, G, -1)
        dhidden = hidden_norm.backward_step((dgates.transpose(0, 1) @ transposed.gru).transpose(0, 1).reshape(B, D))
        dinputs = in_norm.backward_step((dhidden @ transposed.shared).view(B, 2, -1))
        of_h, of_z = dinputs.unbind(1)
        dh = dh.mul_(carried).addmm_(of_h, transposed.from_h)
        by_block(dh, G).add_(torch.bmm(by_block(dhidden, G), transposed.own))
        dz, dh = (of_z @ transposed.from_z).mul_(kept), dh.mul_(kept)
        steps.append((dlogits, dpost, dgates, dhidden, dinputs))
    dlogits, dpost, dgates, dhidden, dinputs = (torch.cat(x[::-1]) for x in zip(*steps, strict=True))  # [T·B, ...]
    dweights = Weights(
        from_h=h_in.flatten(0, 1).T @ dinputs[:, 0],
        from_z=z_in.flatten(0, 1).T @ dinputs[:, 1],
        in_bias=dinputs.sum(0),
        in_gain=in_norm.gain_gradient(),
        shared=in_norm.output.reshape(T * B, -1).T @ dhidden,
        own=by_block(h_in.flatten(0, 1), G).mT @ by_block(dhidden, G),
        gain=hidden_norm.gain_gradient(),
        gru=by_block(hidden_norm.output.flatten(0, 1), G).mT @ dgates.transpose(0, 1),
        gru_bias=dgates.sum(0).unsqueeze(1),
        post=h.flatten(0, 1).T @ dpost,
        post_gain=post_norm.gain_gradient(),
        last=post_norm.output.flatten(0, 1).T @ dlogits,
        last_bias=dlogits.sum(0),
    )
    return dz, dh, dhidden.view(T, B, -1), dpost.view(T, B, -1), *dweights


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs | None, unimix: float, *args: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return z, h and the logits. `args` are those of `_forward`, after `unimix`."""

        def run(loop: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
            return graphs.run((loop, unimix), partial(loop, unimix), *tensors) if graphs else loop(unimix, *tensors)

        _, _, keep, _, _, gumbel, *weights = args
        z, h, logits, *activations = run(_forward, *args)
        ctx.save_for_backward(keep, gumbel, h, logits, *activations, *weights)
        ctx.run = run
        return z, h, logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dz, dh, da, de, *dweights = ctx.run(_backward, *grads, *ctx.saved_tensors)
        return None, None, dz, dh, None, da, de, None, *dweights


def posterior_loop(
    rssm: RSSM, z: Tensor, h: Tensor, keep: Tensor, actions: Tensor, embeddings: Tensor, gumbels: Tensor
) -> Sequence[Tensor]:
    """Return what `RSSM.posterior_loop` returns for the same arguments."""
    blocks, U = rssm.block_weights(), actions.shape[-1]
    layer: Any = rssm.posterior.mlp[0]
    from_state, from_action = blocks.shared.split([2 * U, U])
    post_from_h, post_from_embedding = layer.weight.split([rssm.D, embeddings.shape[-1]], 1)
    weights = Weights(
        from_h=rssm.from_deter.weight.T,
        from_z=rssm.from_stoch.weight.T,
        in_bias=torch.stack([rssm.from_deter.bias, rssm.from_stoch.bias]),
        in_gain=torch.stack([rssm.from_deter.gain, rssm.from_stoch.gain]),
        shared=from_state,
        own=blocks.own,
        gain=rssm.get_parameter("norms.0.gain"),
        gru=blocks.gru,
        gru_bias=blocks.gru_bias,
        post=post_from_h.T,
        post_gain=layer.gain,
        last=rssm.posterior.last.weight.T,
        last_bias=rssm.posterior.last.bias,
    )
    # These two do not depend on the state: `a` is what the action adds to the hidden layer, [T, B, D], and `e` is
    # what the embedding adds to the posterior's layer, [T, B, U].
    a = (actions @ from_action + blocks.bias).to(keep.dtype)
    e = F.linear(embeddings, post_from_embedding, layer.bias).to(keep.dtype)
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return _Loop.apply(rssm.graphs, rssm.unimix, z, h, keep, a, e, gumbels, *weights)  # type: ignore[no-any-return]
