"""Representation losses that need no decoder. Rows are all the steps of a rank's batch."""

import copy
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_tools.models.coders import Encoder
from rl_tools.models.config import ModelConfig, PrototypeConfig
from rl_tools.models.noise import Noise


def barlow(x: Tensor, y: Tensor, off_diagonal: float) -> Tensor:
    """R2-Dreamer's loss: how far the cross-correlation of x and y, both [N, E], is from the identity."""
    N, E = x.shape
    x, y = ((v - v.mean(0)) / (v.std(0) + 1e-8) for v in (x, y))
    diagonal = (x * y).mean(0)
    # ‖XᵀY‖² is also the inner product of the two Gram matrices, which are smaller when N < E.
    squares = ((x @ x.T) * (y @ y.T)).sum() if 2 * N < E else (x.T @ y).square().sum()
    return (diagonal - 1).square().sum() + off_diagonal * (squares / N**2 - diagonal.square().sum())


def infonce(x: Tensor, y: Tensor) -> Tensor:
    """The cross-entropy of finding each row's partner; both are [N, E]."""
    return F.cross_entropy(x @ y.T, torch.arange(len(x), device=x.device))


def sinkhorn(scores: Tensor, eps: float, iterations: int) -> Tensor:
    """Soft assignments [..., samples, prototypes] that use all prototypes equally and sum to 1 per sample."""
    log_q = scores / eps
    for _ in range(iterations):
        log_q = log_q.log_softmax(-2).log_softmax(-1)
    return log_q.exp()


def shift_images(images: Tensor, offsets: Tensor, pad: int) -> Tensor:
    """Crop [B, T, H, W, C], with its edges repeated `pad` times, at each sequence's offset (x, y), [B, 2]."""
    B, T, H, W, C = images.shape
    rows = (torch.arange(H, device=images.device) + offsets[:, 1:] - pad).clamp(0, H - 1)
    columns = (torch.arange(W, device=images.device) + offsets[:, :1] - pad).clamp(0, W - 1)
    source = (rows[:, :, None] * W + columns[:, None]).view(B, 1, H * W, 1).expand(B, T, -1, C)
    return images.flatten(2, 3).gather(2, source).view_as(images)


class Prototypes(nn.Module):
    """DreamerPro (Deng et al., 2022): two shifted views of a sequence must fall to the same prototypes."""

    def __init__(self, config: ModelConfig, encoder: Encoder) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(config.prototypes, config.prototype_dim))
        self.obs_proj = nn.Linear(encoder.width, config.prototype_dim)
        self.feat_proj = nn.Linear(config.features, config.prototype_dim)
        self.slow_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.slow_obs_proj = copy.deepcopy(self.obs_proj).requires_grad_(False)

    def losses(
        self,
        batch: Mapping[str, Tensor],
        observe: Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensor]],
        config: PrototypeConfig,
        noise: Noise,
    ) -> dict[str, Tensor]:
        """`observe` gives the embeddings and the features of the doubled batch."""
        views = {name: torch.cat([x, x]) for name, x in batch.items()}
        offsets = noise.integers(2 * config.shift + 1, (len(views["is_first"]), 2))
        views |= {x.name: shift_images(views[x.name], offsets, config.shift) for x in self.slow_encoder.images}
        e, f = observe(views)
        prototypes = F.normalize(self.prototypes, dim=-1)

        def scores(projection: Tensor) -> Tensor:
            """Cosines [view, samples, prototypes]."""
            rows = F.normalize(projection[:, config.skip :].float(), dim=-1).reshape(2, -1, projection.shape[-1])
            return (rows @ prototypes.T).float()

        def cross_entropy(projection: Tensor, targets: Tensor) -> Tensor:
            return -(targets * (scores(projection) / config.temperature).log_softmax(-1)).sum(-1).mean()

        with torch.no_grad():
            slow = scores(self.slow_obs_proj(self.slow_encoder(views)))
            q = sinkhorn(slow, config.sinkhorn_eps, config.sinkhorn_iters)
        of_e, of_f = self.obs_proj(e).float(), self.feat_proj(f).float()
        norm = (of_e.norm(dim=-1) - 1).square().mean() + (of_f.norm(dim=-1) - 1).square().mean()
        return {"swav": cross_entropy(of_e, q.flip(0)), "temp": cross_entropy(of_f, q), "norm": norm}
