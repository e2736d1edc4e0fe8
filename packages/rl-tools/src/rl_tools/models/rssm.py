"""The recurrent state-space model with a block GRU (Hafner et al., 2025).

This file defines the model. The faster loops in `fast/` step aside when it is edited or subclassed, so a change here
takes effect in training, acting and prediction alike.

Sizes: B batch, T steps, N rows, D recurrent width, U hidden width, G blocks, A action width, E embedding width, and
S categorical latents of K classes. As in the paper, z is the stochastic state and h the recurrent one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_tools.models.config import ModelConfig
from rl_tools.models.layers import BlockLinear, Head, Layer, NormAct, by_block
from rl_tools.models.noise import Noise, sample_one_hot
from trainkeel.torch.kernels import Graphs

Start = tuple[Tensor, Tensor] | None  # The state (z, h) before a batch's first row; None means zeros.


class Latent(NamedTuple):
    """A state of the world model.

    Args:
        stoch: The stochastic state z, one-hot, [..., latents, classes].
        deter: The recurrent state h, [..., width].
    """

    stoch: Tensor
    deter: Tensor


def features(latent: tuple[Tensor, Tensor]) -> Tensor:
    """Return the input of the heads: z, flattened, followed by h, [..., S·K + D]."""
    stoch, deter = latent
    return torch.cat([stoch.flatten(-2), deter], -1)


class BlockWeights(NamedTuple):
    """Views of the GRU's weights. A loop slices them once, because each slicing costs a full-size gradient."""

    own: Tensor  # [G, D/G, D/G]: from each block of h to the same block of the hidden layer.
    shared: Tensor  # [3U, D]: from the embedded h, z and action to all blocks.
    bias: Tensor  # [D]
    gru: Tensor  # [G, D/G, 3D/G]: from the hidden layer to the three gates.
    gru_bias: Tensor  # [G, 1, 3D/G]


class RSSM(nn.Module):
    """The recurrent core, with a prior over z given h, and a posterior that also sees the observation."""

    def __init__(self, config: ModelConfig, embedding_width: int, action_width: int) -> None:
        super().__init__()
        D, U, G = config.D, config.U, config.blocks
        self.D, self.S, self.K = D, config.stoch, config.K
        self.unimix = config.unimix
        self.allow_fast_loops = True
        self.graphs: Graphs | None = None  # If this is set, training replays its loops as CUDA graphs.
        self.from_deter = Layer(D, U)
        self.from_stoch = Layer(self.S * self.K, U)
        self.from_action = Layer(action_width, U)
        self.hidden = nn.ModuleList(BlockLinear(D, D, G, 0 if i else 3 * U) for i in range(config.dyn_layers))
        self.norms = nn.ModuleList(NormAct(D) for _ in range(config.dyn_layers))
        self.gru = BlockLinear(D, 3 * D, G)
        self.posterior = Head(D + embedding_width, U, config.obs_layers, self.S * self.K)
        self.prior = Head(D, U, config.img_layers, self.S * self.K)

    def block_weights(self) -> BlockWeights:
        weight, bias = self.get_parameter("hidden.0.weight"), self.get_parameter("hidden.0.bias")
        own, shared = weight.split([self.gru.own, len(weight) - self.gru.own])
        gru = self.gru.weight.transpose(0, 1)
        # Subtracting 1 from the update gate makes the GRU start out by keeping h.
        is_update_gate = torch.arange(3, device=weight.device)[:, None] == 2
        gru_bias = self.gru.bias.view(len(gru), 3, -1) - is_update_gate.to(weight.dtype)
        return BlockWeights(own.transpose(0, 1), shared.flatten(1), bias, gru, gru_bias.view(len(gru), 1, -1))

    def advance(self, z: Tensor, h: Tensor, embedded_action: Tensor, weights: BlockWeights) -> Tensor:
        """Return the next h [N, D], from z [N, S·K], h [N, D] and the output of `from_action` [N, U]."""
        N, G = len(h), len(weights.own)
        blocks = by_block(h, G)  # [G, N, D/G]
        x = torch.cat([self.from_deter(h), self.from_stoch(z), embedded_action], -1)
        x = torch.addmm(weights.bias, x, weights.shared).view(N, G, -1) + torch.bmm(blocks, weights.own).transpose(0, 1)
        x = self.norms[0](x.reshape(N, -1))
        for i in range(1, len(self.hidden)):
            x = self.norms[i](self.hidden[i](x))
        gates = torch.bmm(by_block(x, G), weights.gru).to(h.dtype).add_(weights.gru_bias)  # [G, N, 3D/G]
        reset, candidate, update = gates.chunk(3, -1)
        return blocks.lerp((reset.sigmoid() * candidate).tanh(), update.sigmoid()).transpose(0, 1).reshape(N, -1)

    def imagine_step(
        self, z: Tensor, h: Tensor, action: Tensor, gumbel: Tensor, weights: BlockWeights
    ) -> tuple[Tensor, Tensor]:
        """Return the next z [N, S·K] and h [N, D] under the prior, given an action [N, A] and noise [K, N·S]."""
        h = self.advance(z, h, self.from_action(action.clamp(-1, 1)), weights)
        return sample_one_hot(self.prior(h), gumbel, self.unimix), h

    def observe_step(
        self, z: Tensor, h: Tensor, embedded_action: Tensor, embedding: Tensor, gumbel: Tensor, weights: BlockWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next z [N, S·K], h [N, D] and the logits of z under the posterior, given an embedding [N, E]."""
        h = self.advance(z, h, embedded_action, weights)
        logits = self.posterior(torch.cat([h, embedding], -1))
        return sample_one_hot(logits, gumbel, self.unimix), h, logits

    def observe(
        self,
        embedding: Tensor,
        action: Tensor,
        is_first: Tensor,
        start: Start,
        noise: Noise,
        loop: Callable[..., Sequence[Tensor]] | None = None,
    ) -> tuple[Latent, Tensor]:
        """Run the posterior over a batch of sequences.

        Args:
            embedding: The encoded observations, [B, T, E].
            action: The action that led to each observation, [B, T, A].
            is_first: True where an episode starts, which resets the state, [B, T].
            start: The state before the first step.
            noise: The source of the samples of z.
            loop: A replacement for `posterior_loop`.

        Returns:
            The states [B, T, ...] and the logits of z, [B, T, S, K].
        """
        B, T = is_first.shape
        keep = is_first.logical_not().T.unsqueeze(-1).to(self.gru.bias.dtype)  # [T, B, 1]
        z, h = start or (keep.new_zeros(B, self.S, self.K), keep.new_zeros(B, self.D))
        actions = self.from_action(action.transpose(0, 1).clamp(-1, 1) * keep)  # [T, B, U]
        gumbels = noise.gumbel((T, self.K, B * self.S))
        results = (loop or self.posterior_loop)(z.flatten(1), h, keep, actions, embedding.transpose(0, 1), gumbels)
        stoch, deter, logits = (x.transpose(0, 1).contiguous() for x in results)
        return Latent(stoch.view(B, T, self.S, self.K), deter), logits.view(B, T, self.S, self.K)

    def posterior_loop(
        self, z: Tensor, h: Tensor, keep: Tensor, actions: Tensor, embeddings: Tensor, gumbels: Tensor
    ) -> Sequence[Tensor]:
        """Apply `observe_step` along inputs [T, ...], and return z, h and the logits, each [T, B, ...]."""
        weights = self.block_weights()
        steps = []
        for kept, action, embedding, gumbel in zip(keep, actions, embeddings, gumbels, strict=True):
            z, h, logits = self.observe_step(z * kept, h * kept, action, embedding, gumbel, weights)
            steps.append((z, h, logits))
        return [torch.stack(x) for x in zip(*steps, strict=True)]


def kl_losses(posterior: Tensor, prior: Tensor, free_nats: float) -> tuple[Tensor, Tensor]:
    """Return KL(posterior ‖ prior) of logits [..., S, K] twice, each clipped from below at `free_nats`.

    The first, the dynamics loss, trains only the prior. The second, the representation loss, trains only the posterior.
    """
    log_q, log_p = (logits.movedim(-1, 0).log_softmax(0) for logits in (posterior, prior))
    q = log_q.exp()
    dynamics = q.detach() * (log_q.detach() - log_p)
    representation = q * (log_q - log_p.detach())
    return dynamics.sum((0, -1)).clamp(min=free_nats), representation.sum((0, -1)).clamp(min=free_nats)
