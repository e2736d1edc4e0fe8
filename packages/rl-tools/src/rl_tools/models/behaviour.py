"""The actor's and the critic's losses, on imagined rollouts. Time comes first here: [steps, N, ...]."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_tools.models.config import LossConfig, ModelConfig
from rl_tools.models.heads import Actor, TwoHotHead
from rl_tools.models.noise import Noise
from rl_tools.models.rollout import rollout
from rl_tools.models.rssm import RSSM
from rl_tools.spaces.actions import Actions

RANGE_RATE = 0.01


def lambda_return(reward: Tensor, discount: Tensor, lamb: Tensor | float, bootstrap: Tensor) -> Tensor:
    """R_t for each step but the last, at which the return is the bootstrap.

    Args:
        reward, discount, lamb, bootstrap: Those of step t + 1, [steps − 1, ...].
    """
    known, carried = reward + discount * (1 - lamb) * bootstrap, discount * lamb
    returns = [bootstrap[-1]]
    for t in reversed(range(len(known))):
        returns.append(torch.addcmul(known[t], carried[t], returns[-1]))
    return torch.stack(returns[:0:-1])


def follow_range(running: Tensor, returns: Tensor) -> Tensor:
    """The running 5th and 95th percentiles, moved towards those of `returns`."""
    ordered = returns.flatten().sort().values
    places = [share * (len(ordered) - 1) for share in (0.05, 0.95)]
    found = [ordered[int(i)].lerp(ordered[min(int(i) + 1, len(ordered) - 1)], i % 1) for i in places]
    return running.lerp(torch.stack(found), RANGE_RATE)


class BehaviourResult(NamedTuple):
    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]
    return_range: Tensor  # What the running percentiles become with this batch.


class Behaviour(nn.Module):
    return_range: Tensor

    def __init__(self, config: ModelConfig, actions: Actions) -> None:
        super().__init__()
        self.actor = Actor(config, actions.continuous, actions.classes)
        self.critic = TwoHotHead(config, config.critic)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))

    def imagine(self, rssm: RSSM, start: Tensor, steps: int, noise: Noise) -> tuple[Tensor, Tensor]:
        """From features [N, F]: the features [steps + 1, N, F] and the actions [steps, N, A] between them."""
        gumbels = noise.gumbel((steps, rssm.K, len(start) * rssm.S))
        by_step = [self.actor.draw(noise, (len(start),)) for _ in range(steps)]
        args = start, gumbels, *(torch.stack(x) for x in zip(*by_step, strict=True))
        plain = not rssm.written_out or (not start.is_meta and torch.is_autocast_enabled(start.device.type))
        loop = partial(self._plain_loop, rssm) if plain else partial(rollout, rssm, self.actor)
        if rssm.graphs:
            f, actions = rssm.graphs.run(
                ("imagine", plain), loop, *args, reads=[*rssm.parameters(), *self.parameters()]
            )
            return f, actions
        with torch.no_grad():
            f, actions = loop(*args)
        return f, actions

    def _plain_loop(self, rssm: RSSM, start: Tensor, gumbels: Tensor, *draws: Tensor) -> Sequence[Tensor]:
        f, actions, views = start.new_empty(len(gumbels) + 1, *start.shape), [], rssm.views()
        f[0] = start
        z, h = (x.contiguous() for x in start.split([rssm.S * rssm.K, rssm.D], -1))
        for i, (gumbel, *drawn) in enumerate(zip(gumbels, *draws, strict=True)):
            actions.append(self.actor.pick(self.actor(f[i]), drawn))
            z, h = rssm.imagine_step(z, h, actions[-1], gumbel, views)
            torch.cat([z, h], -1, out=f[i + 1])
        return f, torch.stack(actions)

    def losses(
        self,
        replayed: Tensor,
        batch: Mapping[str, Tensor],
        rssm: RSSM,
        outcomes: Callable[[Tensor], tuple[Tensor, Tensor]],
        config: LossConfig,
        noise: Noise,
    ) -> BehaviourResult:
        """Imagine from each of the `replayed` features [B, T, F]; `outcomes` predicts reward and continuation."""
        f, actions = self.imagine(rssm, replayed.detach().flatten(0, 1), config.imag_horizon, noise)
        return self.score(f, actions, replayed, batch, outcomes, config)

    def score(
        self,
        f: Tensor,
        actions: Tensor,
        replayed: Tensor,
        batch: Mapping[str, Tensor],
        outcomes: Callable[[Tensor], tuple[Tensor, Tensor]],
        config: LossConfig,
    ) -> BehaviourResult:
        """`losses` of what `imagine` gave."""
        gamma, critic = 1 - 1 / config.horizon, self.critic
        logits = critic(f[:-1])
        with torch.no_grad():
            reward, cont = outcomes(f)
            p = logits.softmax(-1)
            value, slow = torch.cat([critic.mean(p), critic.predict(f[-1:])]), self.slow_critic.predict(f[:-1])
            returns = lambda_return(reward[1:], gamma * cont[1:], config.lamb, value[1:])
            weight = (gamma * cont[:-1]).cumprod(0)
            low, high = return_range = follow_range(self.return_range, returns)
            advantage = (returns - value[:-1]) / (high - low).clamp(min=1)
        log_prob, entropy = self.actor.log_prob_and_entropy(self.actor(f[:-1]), actions)
        losses = {
            "policy": -(weight * (log_prob * advantage + config.entropy * entropy)).mean(),
            "value": (weight * critic.loss(logits, returns, slow, p=p)).mean(),
            "repval": self._replay_loss(replayed, batch, returns[0], slow[0], config),
        }
        statistics = {"return": returns.mean(), "return_range": high - low, "entropy": entropy.detach().mean()}
        return BehaviourResult(losses, statistics, return_range)

    def _replay_loss(
        self, f: Tensor, batch: Mapping[str, Tensor], imagined: Tensor, slow: Tensor, config: LossConfig
    ) -> Tensor:
        """The critic's loss on real rewards, which also shapes the world model."""
        imagined, slow = imagined.view(f.shape[:2]).T, slow.view(f.shape[:2]).T
        reward, last, terminal = (batch[name].T.float() for name in ("reward", "is_last", "is_terminal"))
        discount = (1 - 1 / config.horizon) * (1 - terminal[1:])
        returns = lambda_return(reward[1:], discount, config.lamb * (1 - last[1:]), imagined[1:])
        return ((1 - last[:-1]) * self.critic.loss(self.critic(f.transpose(0, 1)[:-1]), returns, slow[:-1])).mean()
