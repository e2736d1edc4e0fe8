"""The losses of the actor and the critic, which are trained on imagined rollouts.

Time is the first axis here: tensors are [steps, N, ...]. A state is its features, of width F = S·K + D.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_tools.models.config import LossConfig, ModelConfig
from rl_tools.models.fast.guard import can_replace, is_autocast
from rl_tools.models.fast.rollout import fast_rollout
from rl_tools.models.heads import Actor, TwoHotHead
from rl_tools.models.noise import Noise
from rl_tools.models.rssm import RSSM
from rl_tools.spaces.actions import Actions

RANGE_RATE = 0.01  # How far the running percentiles move in one update.
Masks = Callable[[Tensor], Tensor] | None  # Predicts the action masks of states, if the task has masks.


class Rollout(NamedTuple):
    """Imagined steps from each of the B·T replayed states."""

    states: Tensor  # [steps + 1, B·T, F]
    actions: Tensor  # [steps, B·T, A]
    masks: Tensor | None  # [steps, B·T, discrete values]: the predicted masks under which the actions were chosen.
    bonus: Tensor | None  # [steps, B·T]: the exploration bonus, which adds to each step's reward.


def lambda_return(reward: Tensor, discount: Tensor, lamb: Tensor | float, bootstrap: Tensor) -> Tensor:
    """Return the λ-return of every step but the last, [steps − 1, ...].

    Row t of each argument belongs to step t + 1, so each is also [steps − 1, ...]. The last step's return is its
    `bootstrap` value.
    """
    known = reward + discount * (1 - lamb) * bootstrap
    carried = discount * lamb
    returns = [bootstrap[-1]]
    for t in reversed(range(len(known))):
        returns.append(torch.addcmul(known[t], carried[t], returns[-1]))
    return torch.stack(returns[:0:-1])


def update_return_range(running: Tensor, returns: Tensor) -> Tensor:
    """Return the running 5th and 95th percentiles, moved towards those of `returns`."""
    ordered = returns.flatten().sort().values
    places = [share * (len(ordered) - 1) for share in (0.05, 0.95)]
    found = [ordered[int(i)].lerp(ordered[min(int(i) + 1, len(ordered) - 1)], i % 1) for i in places]
    return running.lerp(torch.stack(found), RANGE_RATE)


def plain_rollout(
    rssm: RSSM, actor: Actor, start: Tensor, gumbels: Tensor, *action_noises: Tensor, masks: Masks = None
) -> Sequence[Tensor]:
    """Let the actor act in the prior, and return the states [steps + 1, N, F] and the actions [steps, N, A].

    Args:
        rssm: The world model.
        actor: The policy.
        start: The first states, [N, F].
        gumbels: The noise of the latents, [steps, K, N·S].
        *action_noises: The results of `Actor.draw_noise`, stacked over the steps.
        masks: Predicts which actions the actor may choose in a state.
    """
    weights = rssm.block_weights()
    z, h = (x.contiguous() for x in start.split([rssm.S * rssm.K, rssm.D], -1))
    states, actions = [start], []
    for gumbel, *action_noise in zip(gumbels, *action_noises, strict=True):
        actions.append(actor.action_from(actor(states[-1]), action_noise, masks(states[-1]) if masks else None))
        z, h = rssm.imagine_step(z, h, actions[-1], gumbel, weights)
        states.append(torch.cat([z, h], -1))
    return torch.stack(states), torch.stack(actions)


class Behaviour(nn.Module):
    """The actor, the critic, the critic's moving average, and the percentiles that normalise the advantages."""

    return_range: Tensor

    def __init__(self, config: ModelConfig, actions: Actions) -> None:
        super().__init__()
        self.actor = Actor(config, actions.continuous, actions.classes)
        self.critic = TwoHotHead(config, config.critic)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))

    @torch.no_grad()
    def imagine(self, rssm: RSSM, start: Tensor, steps: int, noise: Noise, masks: Masks = None) -> Sequence[Tensor]:
        """Roll out from the states `start` [N, F]. Return the states [steps + 1, N, F] and actions [steps, N, A]."""
        # All noise is drawn first, because a CUDA graph cannot draw any.
        gumbels = noise.gumbel((steps, rssm.K, len(start) * rssm.S))
        by_step = [self.actor.draw_noise(noise, len(start)) for _ in range(steps)]
        args = start, gumbels, *(torch.stack(x) for x in zip(*by_step, strict=True))
        if masks:
            return plain_rollout(rssm, self.actor, *args, masks=masks)
        is_fast = not is_autocast(start) and can_replace(rssm, self.actor)
        rollout = partial(fast_rollout if is_fast else plain_rollout, rssm, self.actor)
        if rssm.graphs:
            return rssm.graphs.run(("imagine", is_fast), rollout, *args, reads=[*rssm.parameters(), *self.parameters()])
        return rollout(*args)

    def score(
        self,
        rollout: Rollout,
        replayed: Tensor,
        batch: Mapping[str, Tensor],
        outcomes: Callable[[Tensor], tuple[Tensor, Tensor]],
        config: LossConfig,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
        """Compute the losses from a rollout.

        Args:
            rollout: The imagined steps.
            replayed: The posterior states from which the rollout started, [B, T, F].
            batch: The batch of those states.
            outcomes: A function from states to their predicted rewards and continuation probabilities.
            config: The settings of the losses.

        Returns:
            The losses, statistics for the log, and the running percentiles as updated with this batch.
        """
        gamma, states = 1 - 1 / config.horizon, rollout.states
        logits = self.critic(states[:-1])
        with torch.no_grad():
            reward, cont = outcomes(states)
            p = logits.softmax(-1)
            value = torch.cat([self.critic.mean(p), self.critic.predict(states[-1:])])
            slow = self.slow_critic.predict(states[:-1])
            reward = reward[1:] if rollout.bonus is None else reward[1:] + rollout.bonus
            returns = lambda_return(reward, gamma * cont[1:], config.lamb, value[1:])
            weight = (gamma * cont[:-1]).cumprod(0)
            return_range = update_return_range(self.return_range, returns)
            low, high = return_range
            advantage = (returns - value[:-1]) / (high - low).clamp(min=1)
        log_prob, entropy = self.actor.log_prob_and_entropy(self.actor(states[:-1]), rollout.actions, rollout.masks)
        losses = {
            "policy": -(weight * (log_prob * advantage + config.entropy * entropy)).mean(),
            "value": (weight * self.critic.loss(logits, returns, slow, p=p)).mean(),
            "repval": self._replay_loss(replayed, batch, returns[0], slow[0], config),
        }
        statistics = {"return": returns.mean(), "return_range": high - low, "entropy": entropy.detach().mean()}
        return losses, statistics, return_range

    def cloning_loss(self, states: Tensor, action: Tensor, weight: Tensor) -> Tensor:
        """Return the actor's negative log-likelihood of the actions [B, T, A] that were taken in states [B, T, F].

        It is the mean over the rows whose `weight` [B, T] is 1.
        """
        log_prob, _ = self.actor.log_prob_and_entropy(self.actor(states.detach()), action.clamp(-1, 1))
        return -(weight * log_prob).sum() / weight.sum().clamp(min=1)

    def _replay_loss(
        self, states: Tensor, batch: Mapping[str, Tensor], imagined: Tensor, slow: Tensor, config: LossConfig
    ) -> Tensor:
        """Return the critic's loss on replayed rewards. Its gradient also reaches the world model."""
        imagined, slow = imagined.view(states.shape[:2]).T, slow.view(states.shape[:2]).T
        reward, last, terminal = (batch[name].T.float() for name in ("reward", "is_last", "is_terminal"))
        discount = (1 - 1 / config.horizon) * (1 - terminal[1:])
        returns = lambda_return(reward[1:], discount, config.lamb * (1 - last[1:]), imagined[1:])
        logits = self.critic(states.transpose(0, 1)[:-1])
        return ((1 - last[:-1]) * self.critic.loss(logits, returns, slow[:-1])).mean()
