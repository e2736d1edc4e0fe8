"""The control agent: an off-policy actor-critic, with a world model of the observations.

The critic learns n-step returns as in D4PG (Barth-Maron et al., 2018), and optionally from short rollouts of the world
model as in MBPO (Janner et al., 2019). The actor follows the critic's gradient, and holds its entropy at a target as in
SAC (Haarnoja et al., 2018).

Sizes: B windows, T rows, O the width of the observation vector, A the width of an action, M members.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_tools.models.base import IS_LOGGED, Average, BaseAgent, Batch, Forward, move_towards
from rl_tools.models.config import AgentConfig
from rl_tools.models.control.actor_critic import Actor, Critic
from rl_tools.models.control.dynamics import Dynamics, Step
from rl_tools.models.control.scales import Scales
from rl_tools.models.ensemble import exploration_bonus
from rl_tools.models.masking import likely_mask
from rl_tools.models.noise import Noise, TorchNoise
from rl_tools.models.rssm import Latent, Start
from rl_tools.spaces.masks import MASK
from trainkeel.errors import UserError

INITIAL_TEMPERATURE = 0.3
# Until a sparse task gives its first reward, the critic is flat and the entropy stays above its target. Without the
# floor, the temperature would fall to nothing meanwhile, and that reward would then drive the actor into saturation.
TEMPERATURE_RANGE = (0.05, 1e3)
TEMPERATURE_RATE = 3.0  # The logarithm of the temperature moves this many times faster than a weight.


class Windows(NamedTuple):
    """A batch as steps. Step t leads from row t to row t + 1."""

    x: Tensor  # [B, T, O]
    mask: Tensor | None  # [B, T, discrete values]
    action: Tensor  # [B, T − 1, A]
    reward: Tensor  # [B, T − 1]
    goes_on: Tensor  # [B, T − 1]: 0 if the step ends in a terminal state.
    is_step: Tensor  # [B, T − 1]: 0 if the two rows belong to different episodes.


class Returns(NamedTuple):
    """Sums of rewards from N states, which the value of the state at their end completes."""

    action: Tensor  # [N, A]: the first action.
    rewards: Tensor  # [N]: the discounted sum, in units of the largest reward.
    discount: Tensor  # [N]: the weight of the last state's value.
    last: Tensor  # [N, O]
    last_mask: Tensor  # [N, discrete values], or [N, 0] without masks.


class ControlAgent(BaseAgent):
    """The agent of `model.kind=control`. Its latent state is the observation vector as `deter`, with no `stoch`."""

    def __init__(
        self,
        config: AgentConfig,
        observation_space: Space[Any],
        action_space: Space[Any],
        image_size: tuple[int, int] | None = None,
        *,
        action_masks: bool | None = None,
    ) -> None:
        super().__init__(config, observation_space, action_space, image_size, action_masks)
        model, inputs = config.model, self.observations.encoded
        if images := [x.key for x in inputs if x.is_image]:
            advice = "leave it out with model.encoder.cnn_keys='$^', or use a preset for pixels"
            raise UserError(f"model.kind=control takes only vectors, but {images[0]} is an image; {advice}")
        self.predicts_masks, self.latent_classes = self.actions.masked, 0
        is_measurement = torch.cat([torch.full(x.shape, x.is_measurement) for x in inputs])
        width = len(is_measurement)
        self.scales = Scales(is_measurement)
        self.dynamics = Dynamics(model, width, self.actions.width, sum(self.actions.classes) * self.predicts_masks)
        self.future_groups = model.ensemble.members
        self.actor = Actor(model, width, self.actions)
        self.critic = Critic(model, width, self.actions)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(INITIAL_TEMPERATURE) / TEMPERATURE_RATE))

    def compile_parts(self) -> None:
        for module in (self.dynamics.ensemble, self.actor.mlp, self.critic.mlp, self.slow_critic.mlp):
            module.forward = torch.compile(module.forward, dynamic=False)  # type: ignore[method-assign]

    def observe(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> Latent:
        return _latent(torch.cat([batch[x.name].float() for x in self.observations.encoded], -1))

    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Return the `value` of the actor's mode, and the observations. A reward needs an action; see `imagine`."""
        x = self.scales.standardise(latent[1]).flatten(0, -2)
        value = self.critic(x, self.actor(x, None).sample(None)) * self.scales.reward
        return {"value": value.view(latent[1].shape[:-1]), **self._by_name(latent[1])}

    def policy(self, latent: Latent, noise: Noise | None, mask: Tensor | None = None) -> Tensor:
        return self.actor(self.scales.standardise(latent.deter), mask).sample(noise)  # type: ignore[no-any-return]

    def imagine_step(self, latent: Latent, action: Tensor, noise: Noise) -> tuple[Latent, dict[str, Tensor]]:
        step = self.dynamics.step(self.scales, latent.deter, action.clamp(-1, 1), noise)
        outcome = {"reward": step.reward, "continue": step.goes_on, **self._by_name(step.observation)}
        return _latent(step.observation), outcome | ({MASK: step.allowed.sigmoid()} if self.predicts_masks else {})

    def before_update(self, batch: Batch, count: int, average: Average) -> None:
        self.check_batch(batch)
        windows, config = self._windows(batch), self.config.loss
        self.scales.update(windows.x, windows.reward * windows.is_step, windows.is_step, average)
        self.log_temperature.clamp_(*(math.log(end) / TEMPERATURE_RATE for end in TEMPERATURE_RANGE))
        if count % config.slow_every == 0:
            move_towards(self.slow_critic, self.critic, config.slow_rate)

    def forward(self, batch: Batch, start: Start = None, noise: Noise | None = None) -> Forward:
        self.check_batch(batch)
        noise, config = noise or TorchNoise(device=self.device), self.config.loss
        windows = self._windows(batch)
        # The actor and the critic learn in the first state of each window. No step follows an episode's last state.
        x, weight = self.scales.standardise(windows.x[:, 0]), windows.is_step[:, 0]
        action, target = self._critic_targets(windows, noise)
        logged = batch[IS_LOGGED][:, 0] * weight if IS_LOGGED in batch else None
        actor_losses, entropy = self._actor_losses(x, windows, logged, noise)
        losses = {
            **self._model_losses(windows),
            "value": (weight * (self.critic(x, action) - target).square()).mean(),
            **actor_losses,
        }
        weights = vars(config.scales) | {"behaviour_cloning": config.cloning, "spread": 0.01}
        total = torch.stack([weights.get(name, 1) * loss for name, loss in losses.items()]).sum()
        returns = target * self.scales.reward
        statistics = {"return": returns.mean(), "entropy": entropy, "temperature": self._temperature()}
        return Forward({"total": total, **losses}, statistics, _latent(windows.x), torch.stack(returns.aminmax()))

    def _windows(self, batch: Batch) -> Windows:
        is_step = ~(batch["is_last"][:, :-1].bool() | batch["is_first"][:, 1:].bool())
        action, reward = batch["action"][:, 1:].float().clamp(-1, 1), batch["reward"][:, 1:].float()
        goes_on = 1 - batch["is_terminal"][:, 1:].float()
        return Windows(self.observe(batch).deter, self.mask_in(batch), action, reward, goes_on, is_step.float())

    def _model_losses(self, windows: Windows) -> dict[str, Tensor]:
        """Train each member on one step of every window. Members take different steps, which keeps them apart."""
        steps = torch.arange(self.dynamics.ensemble.members, device=self.device) % windows.action.shape[1]

        def own(rows: Tensor) -> Tensor:
            """Pick from [B, T − 1, ...] the step of each member, [M, B, ...]."""
            return rows.transpose(0, 1)[steps]

        masks = _masks(windows)[:, 1:]
        real = Step(own(windows.x[:, 1:]), own(windows.reward), own(windows.goes_on), own(masks))
        return self.dynamics.losses(
            self.scales, own(windows.x[:, :-1]), own(windows.action), real, own(windows.is_step)
        )

    @torch.no_grad()
    def _critic_targets(self, windows: Windows, noise: Noise) -> tuple[Tensor, Tensor]:
        """Return an action [B, A] in the first state of each window, and the value [B] that the critic should learn."""
        returns = self._real_returns(windows)
        if count := round(self.config.loss.imagined_share * len(windows.x)):
            # These rows are spread over the batch, so that logged and collected windows give up the same share.
            rows = torch.arange(count, device=self.device) * len(windows.x) // count
            imagined = self._imagined_returns(windows.x[rows, 0], _masks(windows)[rows, 0], noise)
            returns = Returns(*(real.index_copy(0, rows, new) for real, new in zip(returns, imagined, strict=True)))
        last = self.scales.standardise(returns.last)
        next_action, _ = self.actor(last, returns.last_mask if self.predicts_masks else None).relaxed(noise)
        return returns.action, returns.rewards + returns.discount * self.slow_critic(last, next_action)

    def _real_returns(self, windows: Windows) -> Returns:
        """Sum each window's rewards, up to its end or the end of its first episode."""
        gamma = 1 - 1 / self.config.loss.horizon
        counts = windows.is_step.cumprod(1)  # [B, T − 1]: 1 for the steps of the first episode.
        reward = self._with_bonus(windows.x[:, :-1], windows.action, windows.reward)
        discounts = gamma ** torch.arange(counts.shape[1], device=self.device)
        steps = counts.sum(1)
        discount = gamma**steps * (1 - counts * (1 - windows.goes_on)).prod(1)
        last = torch.arange(len(steps), device=self.device), steps.long()
        rewards = (reward * counts * discounts).sum(1)
        return Returns(windows.action[:, 0], rewards, discount, windows.x[last], _masks(windows)[last])

    def _imagined_returns(self, x: Tensor, mask: Tensor, noise: Noise) -> Returns:
        """Let the actor act in the world model for `loss.imag_horizon` steps, from the states x [N, O]."""
        gamma = 1 - 1 / self.config.loss.horizon
        states, actions, rewards, discounts = [], [], [], [torch.ones_like(x[:, 0])]
        for _ in range(self.config.loss.imag_horizon):
            states.append(x)
            actions.append(self.policy(_latent(x), noise, mask if self.predicts_masks else None))
            step = self.dynamics.step(self.scales, x, actions[-1], None)
            rewards.append(step.reward)
            discounts.append(discounts[-1] * gamma * step.goes_on)
            x = step.observation
            mask = likely_mask(step.allowed, self.actions.classes) if self.predicts_masks else mask
        reward = self._with_bonus(torch.stack(states), torch.stack(actions), torch.stack(rewards))
        return Returns(actions[0], (reward * torch.stack(discounts[:-1])).sum(0), discounts[-1], x, mask)

    def _with_bonus(self, x: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        """Return the rewards of steps [i, j] in units of the largest one, plus their exploration bonus."""
        reward = reward / self.scales.reward
        if weight := self.config.loss.exploration:
            changes = self.dynamics(self.scales, x.flatten(0, 1), action.flatten(0, 1)).mean[..., :-1]
            return reward + weight * exploration_bonus(changes).view_as(reward)
        return reward

    def _actor_losses(
        self, x: Tensor, windows: Windows, logged: Tensor | None, noise: Noise
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses of the actor and of its temperature, and its mean entropy."""
        mask = None if windows.mask is None else windows.mask[:, 0]
        policy = self.actor(x, mask)
        action, entropy = policy.relaxed(noise)
        excess = (entropy - self._target_entropy(mask)).mean().detach()
        gain = (self._value_slope(x, action) * action).sum(-1)
        losses = {
            "policy": -(gain + self._temperature() * entropy).mean(),
            "temperature": TEMPERATURE_RATE * self.log_temperature * excess,
        }
        if logged is not None:
            cloning = policy.cloning_loss(windows.action[:, 0])
            losses["behaviour_cloning"] = (logged * cloning).sum() / logged.sum().clamp(min=1)
        return losses, entropy.mean().detach()

    def _value_slope(self, x: Tensor, action: Tensor) -> Tensor:
        """Return ∂Q/∂a [N, A], scaled to a mean size of 1.

        With that scale, the temperature and `loss.cloning` mean the same in every task. Taking the slope apart from
        the actor's loss also keeps that loss from training the critic.
        """
        with torch.enable_grad():
            action = action.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(x, action).sum(), action)
        continuous, *choices = slope.split([self.actions.continuous, *self.actions.classes], -1)
        # Only the differences between the classes of a choice matter.
        slope = torch.cat([continuous, *(values - values.mean(-1, keepdim=True) for values in choices)], -1)
        return slope / slope.abs().mean().clamp(min=1e-12)

    def _temperature(self) -> Tensor:
        return (TEMPERATURE_RATE * self.log_temperature.detach()).exp()

    def _target_entropy(self, mask: Tensor | None) -> Tensor | float:
        config, classes = self.config.loss, self.actions.classes
        if mask is None:
            uniform: Tensor | float = sum(map(math.log, classes))
        else:
            uniform = sum(allowed.sum(-1).clamp(min=1).log() for allowed in mask.split(classes, -1))
        return config.target_entropy * self.actions.continuous + config.target_entropy_share * uniform

    def _by_name(self, x: Tensor) -> dict[str, Tensor]:
        inputs = self.observations.encoded
        return dict(zip((i.name for i in inputs), x.split([i.shape[0] for i in inputs], -1), strict=True))


def _latent(x: Tensor) -> Latent:
    return Latent(x.new_zeros(*x.shape[:-1], 0, 0), x)


def _masks(windows: Windows) -> Tensor:
    """Return the masks [B, T, discrete values], or an empty tensor [B, T, 0] if there are none."""
    return windows.x[..., :0].bool() if windows.mask is None else windows.mask
