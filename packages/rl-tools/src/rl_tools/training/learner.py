"""One update of an agent."""

import logging
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from rl_tools.models.agent import Agent
from rl_tools.models.base import BaseAgent, Batch
from rl_tools.models.noise import Noise
from rl_tools.models.rssm import Latent, Start
from rl_tools.training.laprop import LaProp, clip_adaptively
from trainkeel.config import RunConfig
from trainkeel.torch import Runtime, average_gradients
from trainkeel.torch.kernels import Graphs, use_fast_path

log = logging.getLogger(__name__)


class Learner:
    """Updates an agent with the optimizer that its config describes. Create it after moving the agent to its device.

    Args:
        agent: The agent to train.
        runtime: The device, precision and process group. The default is float32 on the agent's device.

    Attributes:
        latent: The posterior states of the last batch, for writing back to a replay.
        statistics: Values from the last update other than its losses, such as `gradient_norm`.

    Example:
        >>> import gymnasium, rl_tools
        >>> env = gymnasium.make("CartPole-v1")
        >>> agent = rl_tools.Agent(rl_tools.train_config("tiny"), env.observation_space, env.action_space)
        >>> batch = {"observation": torch.randn(2, 5, 4), "action": torch.zeros(2, 5, 2), "reward": torch.ones(2, 5)}
        >>> batch |= dict.fromkeys(["is_first", "is_last", "is_terminal"], torch.zeros(2, 5, dtype=torch.bool))
        >>> rl_tools.Learner(agent).update(batch)["total"].shape
        torch.Size([])
    """

    latent: Latent

    def __init__(self, agent: BaseAgent, runtime: Runtime | None = None) -> None:
        self.agent = agent
        self.runtime = runtime or Runtime(RunConfig(device=str(agent.device), precision="fp32"))
        self.optimizer = LaProp([p for p in agent.parameters() if p.requires_grad], agent.config.optimizer)
        self.statistics: dict[str, Tensor] = {}
        if agent.config.cuda_graph and agent.device.type == "cuda" and isinstance(agent, Agent) and agent.is_recurrent:
            agent.rssm.graphs = Graphs()
        if agent.actions.masked and not agent.predicts_masks:
            log.warning("action masks do not hold in imagination, since the agent was made without action_masks=True")
        if agent.device.type == "cpu" and use_fast_path():
            # Once it has freed a block this large, glibc keeps smaller ones for reuse, instead of mapping and zeroing
            # an update's tensors again each time. That saves about 3%, which the speed target against sheeprl needs.
            torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")

    def update(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> dict[str, Tensor]:
        """Take one optimizer step on a batch.

        Args:
            batch: Tensors [B, T, ...] by name, as `Agent` describes them.
            start: The state [B, ...] before the first row. None means zeros.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The losses from before the step, as `Agent.losses` names them, detached.
        """
        with self.runtime.activated():
            return self._update(batch, start, noise)

    def _update(self, batch: Batch, start: Start, noise: Noise | None) -> dict[str, Tensor]:
        agent, weights, config = self.agent, self.optimizer.weights, self.agent.config.optimizer
        with torch.no_grad():
            agent.before_update(batch, self.optimizer.count, self._average)
        # The rollout casts weights without gradients. If autocast cached those casts, the losses would reuse them.
        with self.runtime.autocast(cache=False):
            result = agent(batch, start, noise)
        for weight in weights:
            weight.grad = None
        result.losses["total"].backward()
        with torch.no_grad():
            agent.after_backward(result, self.optimizer.count, self._average)
            average_gradients(weights)
            grads = [cast(Tensor, weight.grad) for weight in weights]
            norm = clip_adaptively(weights, grads, config.agc, config.agc_floor)
            self.optimizer.step(grads)
        self.latent = Latent(result.latent.stoch.detach(), result.latent.deter.detach())
        self.statistics = {"gradient_norm": norm, **result.statistics}
        return {name: loss.detach() for name, loss in result.losses.items()}

    def _average(self, x: Tensor) -> Tensor:
        return x if self.runtime.size == 1 else self.runtime.sum(x.clone()) / self.runtime.size

    def state_dict(self) -> dict[str, Any]:
        """Get the optimizer's state. The weights are in the agent's own `state_dict`.

        Returns:
            The two moments, the number of updates, and the bias corrections.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the optimizer's state.

        Args:
            state: A result of `state_dict`.
        """
        self.optimizer.load_state_dict(state)
