"""What both kinds of agent offer: acting in an environment, and answering what would happen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_tools.models.config import AgentConfig
from rl_tools.models.noise import Noise, NoNoise, SharedNoise, TorchNoise
from rl_tools.models.observations import FLAGS, Observations
from rl_tools.models.rssm import Latent, Start
from rl_tools.spaces.actions import Actions
from rl_tools.spaces.masks import FLAT_MASK, MASK, find_mask, observes_mask, read_mask
from trainkeel.errors import RunError, UserError
from trainkeel.torch import to_device

Batch = Mapping[str, Tensor]
Average = Callable[[Tensor], Tensor]  # Returns a tensor's mean over the training processes.
IS_LOGGED = "is_logged"  # The optional entry of a batch that marks the rows whose actions the actor should imitate.
ASK_FOR_MASK = f'this agent was trained with action masks; pass {MASK}=info["{MASK}"] to act'


class ActState(NamedTuple):
    """What `Agent.act` carries from one step to the next: the latent state and the action that was chosen."""

    latent: Latent
    action: Tensor


class Forward(NamedTuple):
    """The result of `Agent.forward`."""

    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]
    latent: Latent
    return_range: Tensor


class Prediction(NamedTuple):
    """What the world model expects after each action, as arrays [steps, ...] by name.

    The names are `reward`, `continue` (the probability that the episode goes on after that step), each observation
    that the model predicts, and `action_mask` (the probability that each action is allowed) if it learns masks.

    Args:
        mean: The mean over the sampled futures.
        std: The standard deviation over the sampled futures.
    """

    mean: dict[str, NDArray[np.float32]]
    std: dict[str, NDArray[np.float32]]


class BaseAgent(nn.Module, ABC):
    """An agent for a pair of Gymnasium spaces. `Agent` describes the arguments and the layout of a batch.

    Attributes:
        action_masks: The argument of that name.
        predicts_masks: Whether the world model learns the action masks, which a batch must then hold.
        latent_classes: The number K of classes of each stochastic latent, or 0 if the agent is not recurrent.
        future_groups: The number of models among which `imagine_step` divides its rows.
        is_loaded: Whether the config comes from a stored model, and so may name anyone's code.
    """

    predicts_masks: bool
    latent_classes: int
    future_groups = 1
    is_loaded = False

    def __init__(
        self,
        config: AgentConfig,
        observation_space: Space[Any],
        action_space: Space[Any],
        image_size: tuple[int, int] | None,
        action_masks: bool | None,
    ) -> None:
        super().__init__()
        self.config, self.action_masks = config, action_masks
        self.observations = Observations(observation_space, config.model, image_size)
        self.actions = Actions(action_space)
        if action_masks and not self.actions.classes:
            raise UserError(f"action_masks needs discrete actions, but the action space is {action_space}")
        self.actions.masked = observes_mask(observation_space, self.actions) if action_masks is None else action_masks

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.parameters()).device

    @property
    def is_recurrent(self) -> bool:
        """Whether a latent state depends on earlier rows, so that a replay has to store it."""
        return self.latent_classes > 0

    @torch.no_grad()
    def act(
        self,
        obs: Any,
        state: ActState | None = None,
        *,
        greedy: bool = False,
        noise: Noise | None = None,
        deterministic: bool = False,
        action_mask: Any = None,
    ) -> tuple[Any, ActState]:
        """Choose the next action.

        Args:
            obs: An observation as the environment returned it, or the stacked observations of several. A mapping may
                also hold `is_first`, to reset some of them. If the space is not a `Dict`, the observation then goes
                under the key `observation`.
            state: The state that the previous call returned, or None at the start of an episode.
            greedy: Whether to take the actor's mode instead of a sample. The latent state is still sampled.
            noise: The source of randomness. The default is torch's global generator.
            deterministic: Whether to take the modes of the actor and the latent state, so that nothing is sampled.
            action_mask: The allowed actions, such as `info["action_mask"]`. A mask in `obs` need not be repeated here.

        Returns:
            The action for `env.step`, and the state to pass with the next observation.

        Raises:
            UserError: If the observation does not fit its space, the state has another number of environments, or a
                control agent that was trained with action masks gets none.
            RunError: If the action is not finite.
        """
        noise = NoNoise(self.device) if deterministic else noise or TorchNoise(device=self.device)
        rows, batched = self.observations.read(obs)
        count = len(next(iter(rows.values())))
        if state is not None and len(state.action) != count:
            raise UserError(f"the state is for {len(state.action)} environments, but the observation is for {count}")
        first = obs.get("is_first", False) if isinstance(obs, Mapping) else False
        rows["is_first"] = np.zeros(count, bool) | np.array(torch.as_tensor(first).tolist(), bool).reshape(-1)
        rows["action"] = np.zeros((count, self.actions.width), np.float32) if state is None else state.action
        latent = self.follow(rows, state.latent if state else None, noise)
        mask = self._mask_to_obey(obs, action_mask, latent)
        action = self.policy(latent, None if greedy or deterministic else noise, mask)
        chosen = action.cpu().numpy()
        if not np.isfinite(chosen).all():
            raise RunError("the agent's action is not finite; its training has diverged")
        return self.actions.for_env(chosen if batched else chosen[0]), ActState(latent, action)

    def _mask_to_obey(self, obs: Any, given: Any, latent: Latent) -> Tensor | None:
        if given is None and self.actions.masked:
            given = find_mask(obs)
            if given is None:
                return self._mask_if_none_is_given(latent)
        return None if given is None else to_device(read_mask(given, self.actions, len(latent.deter)), self.device)

    def _mask_if_none_is_given(self, latent: Latent) -> Tensor:
        raise UserError(ASK_FOR_MASK)

    def check_batch(self, batch: Batch) -> None:
        """Refuse a batch whose names or shapes an update cannot use. This reads no value, so it waits for no device."""
        names = [*FLAGS, "reward", "action", *(x.name for x in self.observations.inputs)]
        if missing := [name for name in names if not isinstance(batch.get(name), Tensor)]:
            raise UserError(f"a batch needs {missing[0]} as a torch tensor [B, T, ...]")
        shape = (*batch["reward"].shape, self.actions.width)
        if len(shape) != 3 or shape[1] < 2:
            raise UserError(f"a batch needs reward as [B, T] with T of at least 2, got {shape[:-1]}")
        if batch["action"].shape != shape:
            layout = "its continuous entries in ±1, followed by its one-hot choices"
            raise UserError(f"a batch needs action as {shape}, with {layout}; got {tuple(batch['action'].shape)}")

    def mask_in(self, rows: Mapping[str, Any]) -> Tensor | None:
        """Return the boolean action masks of replay rows or of a batch, or None if this agent obeys none."""
        if not self.actions.masked:
            return None
        mask = rows.get(FLAT_MASK, rows.get(MASK))
        if mask is None:
            raise UserError(f"this agent learns action masks, so a batch needs {MASK}, [B, T, discrete values]")
        return (mask if isinstance(mask, Tensor) else to_device(mask, self.device)) != 0

    @torch.no_grad()
    def imagine(
        self,
        state: ActState | Latent,
        actions: Sequence[Any] | NDArray[Any],
        *,
        samples: int = 32,
        noise: Noise | None = None,
    ) -> Prediction:
        """Predict what a sequence of actions would lead to, by sampling futures from the world model.

        Args:
            state: The state that `act` returned with the present observation, or a `Latent` of N states. The action
                that `act` chose is not taken, unless it is the first of `actions`.
            actions: One action for each step, as `env.step` takes it. Each may also be a stack of N actions: one for
                each of N states, or N alternatives for a single state.
            samples: The number of futures from which the mean and the spread are computed. It is rounded up to a
                multiple of an ensemble's members. Stacked actions share their noise, which makes them comparable.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The means and standard deviations, [steps, ...], or [steps, N, ...] for stacked actions. Row t is what
            follows action t. Vectors are flat and in their own units, and pixels are in [0, 1].

        Raises:
            UserError: If there is no action, an action is outside the action space, or the stacks differ in size.

        Example:
            >>> import gymnasium, rl_tools
            >>> env = gymnasium.make("CartPole-v1")
            >>> agent = rl_tools.Agent(rl_tools.train_config("tiny"), env.observation_space, env.action_space)
            >>> _, state = agent.act(env.reset(seed=0)[0])
            >>> agent.imagine(state, [0, 0, 1]).mean["observation"].shape
            (3, 4)
        """
        if not isinstance(state, ActState | Latent):
            raise UserError(f"state is a {type(state).__name__}; pass the state that act returned for the observation")
        if samples < 2:
            raise UserError(f"samples must be at least 2 to give a spread, got {samples}")
        start = state.latent if isinstance(state, ActState) else state
        plan, stacked = self.actions.read_plan(actions)  # [steps, N, A]
        count = plan.shape[1]
        samples += -samples % self.future_groups
        if len(start.deter) not in (1, count):
            raise UserError(f"the state is for {len(start.deter)} environments, but each action is for {count}")

        def for_each_sample(x: Tensor) -> Tensor:
            """Repeat [N or 1, ...] to [samples·N, ...]."""
            return x.expand(samples, count, *x.shape[1:]).flatten(0, 1)

        noise = SharedNoise(noise or TorchNoise(device=self.device), samples, count)
        latent = Latent(for_each_sample(start.stoch), for_each_sample(start.deter))
        means, stds = [], []
        for action in to_device(plan, self.device):
            latent, outcome = self.imagine_step(latent, for_each_sample(action), noise)
            futures = {name: x.unflatten(0, (samples, count)) for name, x in outcome.items()}
            means.append({name: x.mean(0) for name, x in futures.items()})
            stds.append({name: x.std(0) for name, x in futures.items()})

        def over_steps(steps: list[dict[str, Tensor]]) -> dict[str, NDArray[np.float32]]:
            joined = {name: torch.stack([step[name] for step in steps]).cpu().numpy() for name in steps[0]}
            return joined if stacked else {name: x[:, 0] for name, x in joined.items()}

        return Prediction(over_steps(means), over_steps(stds))

    def follow(self, rows: Mapping[str, Any], latent: Latent | None, noise: Noise) -> Latent:
        """Return the state after one more row of each of N environments, given as arrays [N, ...]."""
        names = ["is_first", "action", *(x.name for x in self.observations.encoded)]
        batch = {name: to_device(rows[name], self.device)[:, None] for name in names}
        stoch, deter = self.observe(batch, latent, noise=noise)
        return Latent(stoch[:, 0], deter[:, 0])

    def losses(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> dict[str, Tensor]:
        """Compute the training losses, without changing the agent.

        Args:
            batch: Tensors [B, T, ...] by name, as the class describes them.
            start: The state [B, ...] before the first row. None means zeros.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            Each loss as an unscaled scalar, and their scaled sum under `total`.
        """
        return self.forward(batch, start, noise).losses

    @abstractmethod
    def observe(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> Latent:
        """Infer the latent states [B, T, ...] of a batch."""

    @abstractmethod
    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Predict what goes with latent states [B, T, ...]."""

    @abstractmethod
    def policy(self, latent: Latent, noise: Noise | None, mask: Tensor | None = None) -> Tensor:
        """Sample actions [N, A] from the actor, among those that `mask` allows. Without noise, return its mode."""

    @abstractmethod
    def imagine_step(self, latent: Latent, action: Tensor, noise: Noise) -> tuple[Latent, dict[str, Tensor]]:
        """Sample the states that follow actions [N, A], and what goes with them, named as in a `Prediction`."""

    @abstractmethod
    def forward(self, batch: Batch, start: Start = None, noise: Noise | None = None) -> Forward:
        """Compute the losses, and everything else that an update needs."""

    @abstractmethod
    def before_update(self, batch: Batch, count: int, average: Average) -> None:
        """Move the moving averages, before the update on `batch` that follows `count` earlier ones."""

    def after_backward(self, result: Forward, count: int, average: Average) -> None:
        """Finish what the losses of an update leave to do, before the optimizer's step."""

    @abstractmethod
    def compile_parts(self) -> None:
        """Compile the networks with torch.compile."""


def move_towards(slow: nn.Module, model: nn.Module, rate: float) -> None:
    """Move the weights of a slow copy a share `rate` of the way to its model's."""
    torch._foreach_lerp_(list(slow.parameters()), list(model.parameters()), rate)
