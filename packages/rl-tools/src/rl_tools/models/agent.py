"""The agent: a world model with an actor and a critic."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space
from torch import Tensor, nn

from rl_tools.models.behaviour import Behaviour
from rl_tools.models.coders import Decoder, Encoder
from rl_tools.models.config import AgentConfig
from rl_tools.models.fast import posterior
from rl_tools.models.heads import TwoHotHead
from rl_tools.models.layers import Head, linear
from rl_tools.models.noise import Noise, TorchNoise
from rl_tools.models.observations import Observations
from rl_tools.models.representation import Prototypes, barlow, infonce
from rl_tools.models.rssm import RSSM, Latent, Start, features, kl_losses
from rl_tools.spaces.actions import Actions
from trainkeel.errors import UserError
from trainkeel.torch import to_device

Batch = Mapping[str, Tensor]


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


class Agent(nn.Module):
    """DreamerV3, or one of its decoder-free variants, for a pair of Gymnasium spaces.

    A batch maps names to tensors [B, T, ...]. Row t holds each observation in `observations.inputs`, the `reward`,
    `is_first`, `is_last` and `is_terminal` that came with it, and the `action` that led to it. An action is a vector of
    the continuous entries in ±1, followed by the one-hot choices.

    Args:
        config: The sizes of the networks, and the settings of the losses and the optimizer.
        observation_space: The environment's observation space.
        action_space: The environment's action space.
        image_size: The height and width to which all images are resized. None keeps their own.

    Raises:
        UserError: If the networks cannot take the spaces.

    Example:
        >>> import gymnasium, rl_tools
        >>> env = gymnasium.make("CartPole-v1")
        >>> agent = rl_tools.Agent(rl_tools.train_config("tiny"), env.observation_space, env.action_space)
        >>> action, state = agent.act(env.reset(seed=0)[0])
        >>> action in env.action_space
        True
    """

    def __init__(
        self,
        config: AgentConfig,
        observation_space: Space[Any],
        action_space: Space[Any],
        image_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        model = config.model
        self.observations = Observations(observation_space, model, image_size)
        self.actions = Actions(action_space)
        self.encoder = Encoder(model, self.observations.encoded)
        self.rssm = RSSM(model, self.encoder.width, self.actions.width)
        self.reward = TwoHotHead(model, model.reward)
        self.cont = Head(model.features, model.units_of(model.cont), model.cont.layers, 1, model.cont.outscale)
        self.behaviour = Behaviour(model, self.actions)
        self.decoder = Decoder(model, self.observations.decoded)
        if model.rep_loss in ("r2dreamer", "infonce"):
            self.projector = linear(model.features, self.encoder.width, bias=False)
        if model.rep_loss == "dreamerpro":
            if not self.encoder.images:
                raise UserError("model.rep_loss=dreamerpro shifts images, but no observation in use is an image")
            self.pro = Prototypes(model, self.encoder)

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.behaviour.return_range.device

    def compile_parts(self) -> None:
        """Compile the encoder, decoder, actor, behaviour losses and RSSM steps. Whole loops would take too long."""
        self.rssm.allow_fast_loops = False
        parts = [(module, "forward") for module in (self.encoder, self.decoder, self.behaviour.actor)]
        steps = [(self.rssm, "observe_step"), (self.rssm, "imagine_step")]
        for module, name in [*parts, (self.behaviour, "score"), *steps]:
            setattr(module, name, torch.compile(getattr(module, name), dynamic=False))

    @torch.no_grad()
    def act(
        self, obs: Any, state: ActState | None = None, *, greedy: bool = False, noise: Noise | None = None
    ) -> tuple[Any, ActState]:
        """Choose the next action.

        Args:
            obs: An observation as the environment returned it, or the stacked observations of several. A mapping may
                also hold `is_first`, to reset some of them. If the space is not a `Dict`, the observation then goes
                under the key `observation`.
            state: The state that the previous call returned, or None at the start of an episode.
            greedy: Whether to take the actor's mode instead of a sample. The latent state is always sampled.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The action for `env.step`, and the state to pass with the next observation.

        Raises:
            UserError: If the observation does not fit its space, or the state has another number of environments.
        """
        noise = noise or TorchNoise(device=self.device)
        rows, batched = self.observations.read(obs)
        count = len(next(iter(rows.values())))
        if state is not None and len(state.action) != count:
            raise UserError(f"the state is for {len(state.action)} environments, but the observation is for {count}")
        first = obs.get("is_first", False) if isinstance(obs, Mapping) else False
        rows["is_first"] = np.zeros(count, bool) | np.array(torch.as_tensor(first).tolist(), bool).reshape(-1)
        rows["action"] = np.zeros((count, self.actions.width), np.float32) if state is None else state.action
        latent = self.follow(rows, state.latent if state else None, noise)
        action = self.policy(latent, None if greedy else noise)
        chosen = action.cpu().numpy()
        return self.actions.for_env(chosen if batched else chosen[0]), ActState(latent, action)

    def follow(self, rows: Mapping[str, Any], latent: Latent | None, noise: Noise) -> Latent:
        """Return the state after one more row of each of N environments, given as arrays [N, ...]."""
        names = ["is_first", "action", *(x.name for x in self.observations.encoded)]
        batch = {name: to_device(rows[name], self.device)[:, None] for name in names}
        stoch, deter = self.observe(batch, latent, noise=noise)
        return Latent(stoch[:, 0], deter[:, 0])

    def policy(self, latent: Latent, noise: Noise | None) -> Tensor:
        """Sample actions [N, A] from the actor. Without noise, return its mode."""
        actor = self.behaviour.actor
        action_noise = [] if noise is None else actor.draw_noise(noise, len(latent.deter))
        return actor.action_from(actor(features(latent)), action_noise)

    def observe(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> Latent:
        """Infer the latent states of a batch of sequences.

        Args:
            batch: Tensors [B, T, ...] by name, as the class describes them.
            start: The state [B, ...] before the first row. None means zeros.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The posterior states, [B, T, ...].
        """
        return self._observe(batch, start, noise or TorchNoise(device=self.device))[1]

    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Predict what goes with latent states.

        Args:
            latent: States [B, T, ...], such as those from `observe`.

        Returns:
            `reward`, the probability `continue` and `value`, each [B, T], and each decoded observation under its
            name. Pixels are in [0, 1].
        """
        states = features(latent)
        reward, cont = self._outcomes(states)
        value = self.behaviour.critic.predict(states)
        return {"reward": reward, "continue": cont, "value": value, **self.decoder.predict(latent)}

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

    def forward(self, batch: Batch, start: Start = None, noise: Noise | None = None) -> Forward:
        """Compute the losses, and everything else that an update needs.

        Args:
            batch: Tensors [B, T, ...] by name, as the class describes them.
            start: The state [B, ...] before the first row. None means zeros.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The losses, statistics for the log, the posterior states, and the updated percentiles of the returns.
        """
        noise, config = noise or TorchNoise(device=self.device), self.config.loss
        embedding, latent, logits = self._observe(batch, start, noise)
        states = features(latent)
        dyn, rep = kl_losses(logits, self.rssm.prior(latent.deter).view_as(logits), config.kl_free)
        imagined, actions = self.behaviour.imagine(self.rssm, states.detach().flatten(0, 1), config.imag_horizon, noise)
        losses, statistics, percentiles = self.behaviour.score(imagined, actions, states, batch, self._outcomes, config)
        losses = {
            "dyn": dyn.mean(),
            "rep": rep.mean(),
            "rew": self.reward.loss(self.reward(states), batch["reward"].float()).mean(),
            "con": F.binary_cross_entropy_with_logits(self.cont(states)[..., 0], 1 - batch["is_terminal"].float()),
            **self._representation_losses(batch, start, embedding, latent, noise),
            **losses,
        }
        scales = dataclasses.asdict(config.scales)
        # A loss without a scale of its own is that of a decoded observation.
        total = torch.stack([scales.get(name, config.scales.recon) * loss for name, loss in losses.items()]).sum()
        return Forward({"total": total, **losses}, statistics, latent, percentiles)

    def _observe(self, batch: Batch, start: Start, noise: Noise) -> tuple[Tensor, Latent, Tensor]:
        """Return the embeddings [B, T, E], the posterior states and their logits [B, T, S, K]."""
        embedding = self.encoder(batch)
        observe = self.rssm.observe
        if posterior.can_run(self.rssm, embedding):
            observe = partial(observe, loop=partial(posterior.posterior_loop, self.rssm))
        return embedding, *observe(embedding, batch["action"].float(), batch["is_first"], start, noise)

    def _outcomes(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the reward and the probability that the episode continues, from features [..., F]."""
        return self.reward.predict(states), self.cont(states)[..., 0].sigmoid()

    def _representation_losses(
        self, batch: Batch, start: Start, embedding: Tensor, latent: Latent, noise: Noise
    ) -> dict[str, Tensor]:
        kind, config = self.config.model.rep_loss, self.config.loss
        if kind == "dreamer":
            return self.decoder.losses(latent, batch)
        if kind == "dreamerpro":
            twice = None if start is None else (start[0].repeat(2, 1, 1), start[1].repeat(2, 1))

            def observe(views: Batch) -> tuple[Tensor, Tensor]:
                embedding, latent, _ = self._observe(views, twice, noise)
                return embedding, features(latent)

            return self.pro.losses(batch, observe, config.pro, noise)
        x = self.projector(features(latent)).flatten(0, 1).float()
        y = embedding.detach().flatten(0, 1).float()
        return {"barlow": barlow(x, y, config.barlow_lambda)} if kind == "r2dreamer" else {"infonce": infonce(x, y)}
