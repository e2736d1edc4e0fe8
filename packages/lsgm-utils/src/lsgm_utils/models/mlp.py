"""A score network for small latents of any shape."""

import torch.nn.functional as F
from torch import Tensor, nn

from lsgm_utils.diffusion.sde import SDE
from lsgm_utils.models.config import PriorConfig
from lsgm_utils.models.embeddings import init_temb_fun
from trainkeel.torch.kernels import Linear


class Block(nn.Module):
    """A residual block whose hidden units are scaled and shifted by the time embedding (FiLM)."""

    def __init__(self, width: int, time: int, dropout: float) -> None:
        super().__init__()
        self.into, self.film, self.out = Linear(width, width), Linear(time, 2 * width), Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.film(time).chunk(2, 1)
        h = shift.addcmul(self.into(F.silu(x)), 1 + scale)
        return x.add(self.out(self.dropout(F.silu(h))))


class ScoreMLP(nn.Module):
    """Predicts the noise from z [B, ...], with `size` elements per example, and t [B].

    It is preconditioned as in Karras et al. (2022), so that its input and target have unit variance at every t. It
    therefore starts as the exact score of N(0, 1), and it can be narrower than the latents.
    """

    def __init__(self, config: PriorConfig, sde: SDE, size: int) -> None:
        super().__init__()
        self.sde = sde
        width, time = config.num_channels, 2 * config.embedding_dim
        embedding = init_temb_fun(config.embedding_type, config.embedding_scale, config.embedding_dim)
        self.time = nn.Sequential(embedding, Linear(config.embedding_dim, time), nn.SiLU())
        self.stem, self.head = Linear(size, width), Linear(width, size)
        self.blocks = nn.ModuleList(Block(width, time, config.dropout) for _ in range(config.num_blocks))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, z: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Predict the noise. An embedded `condition`, [B, 2·embedding_dim], is added to the time's embedding."""
        m, var = self.sde.mean_coeff(t)[:, None], self.sde.var(t)[:, None]
        scale = (var + (1 - self.sde.sigma2_0) * m.square()).rsqrt()
        x = scale * z.flatten(1)
        embed, project, activate = self.time
        h, time = self.stem(x), project(embed(t))
        time = activate(time if condition is None else time + condition)
        for block in self.blocks:
            h = block(h, time)
        output: Tensor = scale * (var.sqrt() * x + m * self.head(F.silu(h)))
        return output.view(z.shape)
