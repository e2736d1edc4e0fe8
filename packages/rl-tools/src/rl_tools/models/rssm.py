"""The recurrent state-space model with a block GRU (Hafner et al., 2025).

B batch, T steps, N rows, D recurrent width, U hidden width, S×K categorical latents, G blocks, A action width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.layers import BlockLinear, Head, Layer, NormAct, by_block
from rl_tools.models.noise import Noise, draw
from rl_tools.models.recurrence import Recurrence, Weights
from trainkeel.torch.kernels import Graphs


class Latent(NamedTuple):
    stoch: Tensor  # z, one-hot [..., S, K]
    deter: Tensor  # h [..., D]


def features(latent: tuple[Tensor, Tensor]) -> Tensor:
    """f = [flat z, h]."""
    return torch.cat([latent[0].flatten(-2), latent[1]], -1)


class Views(NamedTuple):
    """Parts of weights, cut once outside a loop: each cut would cost a full-size gradient."""

    own: Tensor  # [G, D/G, D/G]
    shared: Tensor  # [3U, D]
    bias: Tensor  # [D]
    gru: Tensor  # [G, D/G, 3D/G]
    gru_bias: Tensor  # [G, 1, 3D/G]


class RSSM(nn.Module):
    def __init__(self, config: ModelConfig, embedding: int, action_width: int) -> None:
        super().__init__()
        D, U, G, self.S, self.K = config.D, config.U, config.blocks, config.stoch, config.K
        self.D, self.unimix = D, config.unimix
        # Whether training takes the loops of recurrence.py and rollout.py. Turn it off to try other steps.
        self.written_out = config.dyn_layers == config.obs_layers == 1
        self.graphs: Graphs | None = None  # With them, training replays its loops as CUDA graphs.
        self.from_deter, self.from_stoch = Layer(D, U), Layer(self.S * self.K, U)
        self.from_action = Layer(action_width, U)
        self.hidden = nn.ModuleList(BlockLinear(D, D, G, 0 if i else 3 * U) for i in range(config.dyn_layers))
        self.norms = nn.ModuleList(NormAct(D) for _ in range(config.dyn_layers))
        self.gru = BlockLinear(D, 3 * D, G)
        self.posterior = Head(D + embedding, U, config.obs_layers, self.S * self.K)
        self.prior = Head(D, U, config.img_layers, self.S * self.K)

    def views(self) -> Views:
        weight, own, G = self.get_parameter("hidden.0.weight"), self.gru.own, self.gru.weight.shape[1]
        blocks, shared = weight.split([own, len(weight) - own])
        # The update gate starts biased towards keeping h.
        bias = self.gru.bias.view(G, 3, -1) - (torch.arange(3, device=weight.device) == 2)[:, None].to(weight.dtype)
        return Views(
            blocks.transpose(0, 1),
            shared.flatten(1),
            self.get_parameter("hidden.0.bias"),
            self.gru.weight.transpose(0, 1),
            bias.view(G, 1, -1),
        )

    def advance(self, z: Tensor, h: Tensor, a: Tensor, views: Views) -> Tensor:
        """The next h [N, D], from flat z, h and the action as `from_action` embeds it."""
        G, (N, D) = views.own.shape[0], h.shape
        x, h = torch.cat([self.from_deter(h), self.from_stoch(z), a], -1), by_block(h, G)
        x = torch.addmm(views.bias, x, views.shared).view(N, G, -1) + torch.bmm(h, views.own).transpose(0, 1)
        for i, (layer, norm) in enumerate(zip(self.hidden, self.norms, strict=True)):
            x = norm(layer(x) if i else x.reshape(N, D))
        gates = torch.bmm(by_block(x, G), views.gru).to(h.dtype).add_(views.gru_bias)  # [G, N, 3D/G]
        reset, candidate, update = gates.chunk(3, -1)
        return torch.lerp(h, (reset.sigmoid() * candidate).tanh(), update.sigmoid()).transpose(0, 1).reshape(N, D)

    def imagine_step(self, z: Tensor, h: Tensor, action: Tensor, gumbel: Tensor, views: Views) -> tuple[Tensor, Tensor]:
        """The next flat z and h under the prior; `gumbel` is [K, N·S]."""
        h = self.advance(z, h, self.from_action(action.clamp(-1, 1)), views)
        return draw(self.prior(h), gumbel, self.unimix), h

    def observe_step(
        self, z: Tensor, h: Tensor, a: Tensor, e: Tensor, gumbel: Tensor, views: Views, from_h: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next flat z, h and the logits under the posterior, whose first layer has already been applied to e."""
        h = self.advance(z, h, a, views)
        first, *rest = self.posterior.mlp
        x = first.norm_act(torch.addmm(e, h, from_h))  # type: ignore[operator]
        for layer in rest:
            x = layer(x)
        logits = self.posterior.last(x).float()
        return draw(logits, gumbel, self.unimix), h, logits

    def observe(
        self, embedding: Tensor, action: Tensor, is_first: Tensor, start: tuple[Tensor, Tensor] | None, noise: Noise
    ) -> tuple[Latent, Tensor]:
        """The posterior states and their logits [B, T, S, K]. Row t's action is the one that led to it."""
        B, T = is_first.shape
        keep = is_first.logical_not().T.unsqueeze(-1).to(self.gru.bias.dtype)  # [T, B, 1]
        if start is None:
            z, h = keep.new_zeros(B, self.S * self.K), keep.new_zeros(B, self.D)
        else:
            z, h = start[0].flatten(1), start[1]
        # What does not depend on the state is computed for all steps at once.
        weight, bias = (self.posterior.get_parameter(f"mlp.0.{name}") for name in ("weight", "bias"))
        from_h, from_e = weight.split([self.D, embedding.shape[-1]], 1)
        es = F.linear(embedding.transpose(0, 1), from_e, bias)
        actions = self.from_action(action.transpose(0, 1).clamp(-1, 1) * keep)
        # Under autocast it would lose the faster products, which pays only where a graph saves the launches.
        quick = self.written_out and es.requires_grad and (es.dtype == weight.dtype or self.graphs is not None)
        loop = self._written_out_loop if quick else self._plain_loop
        results = loop(z, h, keep, actions, es, noise.gumbel((T, self.K, B * self.S)), from_h.T)
        stoch, deter, logits = (x.transpose(0, 1).contiguous() for x in results)
        return Latent(stoch.view(B, T, self.S, self.K), deter), logits.view(B, T, self.S, self.K)

    def _plain_loop(
        self, z: Tensor, h: Tensor, keep: Tensor, actions: Tensor, es: Tensor, gumbels: Tensor, from_h: Tensor
    ) -> Sequence[Tensor]:
        views, steps = self.views(), []
        for kept, a, e, gumbel in zip(keep, actions, es, gumbels, strict=True):
            z, h, logits = self.observe_step(z * kept, h * kept, a, e, gumbel, views, from_h)
            steps.append((z, h, logits))
        return [torch.stack(x) for x in zip(*steps, strict=True)]

    def _written_out_loop(
        self, z: Tensor, h: Tensor, keep: Tensor, actions: Tensor, es: Tensor, gumbels: Tensor, from_h: Tensor
    ) -> Sequence[Tensor]:
        views, of_h, of_z, U = self.views(), self.from_deter, self.from_stoch, es.shape[-1]
        from_state, from_action = views.shared.split([2 * U, U])
        weights = Weights(
            from_h=of_h.weight.T,
            from_z=of_z.weight.T,
            in_bias=torch.stack([of_h.bias, of_z.bias]),
            in_gain=torch.stack([of_h.gain, of_z.gain]),
            shared=from_state,
            own=views.own,
            gain=self.get_parameter("norms.0.gain"),
            gru=views.gru,
            gru_bias=views.gru_bias,
            post=from_h,
            post_gain=self.get_parameter("posterior.mlp.0.gain"),
            last=self.posterior.last.weight.T,
            last_bias=self.posterior.last.bias,
        )
        a, es = (x.to(views.bias.dtype) for x in (actions @ from_action + views.bias, es))
        with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
            found: Sequence[Tensor] = Recurrence.apply(self.graphs, self.unimix, z, h, keep, a, es, gumbels, *weights)
        return found


def kl_losses(posterior: Tensor, prior: Tensor, free: float) -> tuple[Tensor, Tensor]:
    """KL(posterior ‖ prior) of logits [..., S, K], at least `free`: to train the prior, and to train the posterior."""
    log_q, log_p = (logits.movedim(-1, 0).log_softmax(0) for logits in (posterior, prior))
    q = log_q.exp()
    dyn, rep = q.detach() * (log_q.detach() - log_p), q * (log_q - log_p.detach())
    return dyn.sum((0, -1)).clamp(min=free), rep.sum((0, -1)).clamp(min=free)
