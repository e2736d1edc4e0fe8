"""A world model with an actor and a critic."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space
from torch import Tensor, nn

from rl_tools.models.behaviour import Behaviour
from rl_tools.models.coders import Decoder, Encoder
from rl_tools.models.config import AgentConfig
from rl_tools.models.heads import TwoHotHead
from rl_tools.models.layers import Head, linear
from rl_tools.models.noise import Noise, TorchNoise
from rl_tools.models.observations import Observations
from rl_tools.models.representation import Prototypes, barlow, infonce
from rl_tools.models.rssm import RSSM, Latent, features, kl_losses
from rl_tools.spaces.actions import Actions
from trainkeel.errors import UserError
from trainkeel.torch import to_device

Batch = Mapping[str, Tensor]
Start = tuple[Tensor, Tensor] | None


class ActState(NamedTuple):
    latent: Latent
    action: Tensor


class Forward(NamedTuple):
    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]
    latent: Latent
    return_range: Tensor


class Agent(nn.Module):
    """DreamerV3, or a decoder-free relative, for a pair of Gymnasium spaces.

    A batch maps names to tensors [B, T, ...]: each of `observations.inputs`, the `reward`, `is_first`, `is_last` and
    `is_terminal` that came with them, and the `action` that led to them, as `actions` lays it out.

    Args:
        image_size: (height, width) to which camera observations are resized.
    """

    def __init__(
        self,
        config: AgentConfig,
        observation_space: Space[Any],
        action_space: Space[Any],
        image_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.config, model = config, config.model
        self.observations, self.actions = Observations(observation_space, model, image_size), Actions(action_space)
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
                raise UserError("model.rep_loss=dreamerpro shifts images, and no observation in use is one")
            self.pro = Prototypes(model, self.encoder)

    @property
    def device(self) -> torch.device:
        return self.behaviour.return_range.device

    def compile_parts(self) -> None:
        """Compile the coders, the behaviour's losses and one step of each loop. Whole loops would take very long."""
        self.rssm.written_out = False
        parts = [(module, "forward") for module in (self.encoder, self.decoder, self.behaviour.actor)]
        for module, name in (
            *parts,
            (self.behaviour, "score"),
            (self.rssm, "observe_step"),
            (self.rssm, "imagine_step"),
        ):
            setattr(module, name, torch.compile(getattr(module, name), dynamic=False))

    @torch.no_grad()
    def act(
        self, obs: Any, state: ActState | None = None, *, greedy: bool = False, noise: Noise | None = None
    ) -> tuple[Any, ActState]:
        """The action for `env.step`, and the state to pass with the next observation.

        Args:
            obs: As the environment gave it, or those of several stacked. A mapping may hold `is_first`, which resets
                the state of some of them; a space that is no `Dict` then goes under `observation`.
            state: None at the start of an episode.
        """
        noise = noise or TorchNoise(device=self.device)
        rows, batched = self.observations.read(obs)
        count = len(next(iter(rows.values())))
        if state is not None and len(state.action) != count:
            raise UserError(f"the state is that of {len(state.action)} environments, the observation of {count}")
        first = obs.get("is_first", False) if isinstance(obs, Mapping) else False
        rows["is_first"] = np.zeros(count, bool) | np.array(torch.as_tensor(first).tolist(), bool).reshape(-1)
        rows["action"] = np.zeros((count, self.actions.width), np.float32) if state is None else state.action
        latent = self.follow(rows, state.latent if state else None, noise)
        action = self.policy(latent, None if greedy else noise)
        chosen = action.cpu().numpy()
        return self.actions.for_env(chosen if batched else chosen[0]), ActState(latent, action)

    def follow(self, rows: Mapping[str, Any], latent: Latent | None, noise: Noise) -> Latent:
        """The state after one more row of each of N environments, given as arrays [N, ...]."""
        names = ["is_first", "action", *(x.name for x in self.observations.encoded)]
        batch = {name: to_device(rows[name], self.device)[:, None] for name in names}
        stoch, deter = self.observe(batch, latent, noise=noise)
        return Latent(stoch[:, 0], deter[:, 0])

    def policy(self, latent: Latent, noise: Noise | None) -> Tensor:
        """A draw from the actor [N, A]; without noise, its mode."""
        return self.behaviour.actor.choose(self.behaviour.actor(features(latent)), noise)

    def observe(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> Latent:
        """The posterior states [B, T, ...], after the state `start` [B, ...]."""
        return self._observe(batch, start, noise or TorchNoise(device=self.device))[1]

    def predict(self, latent: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """`reward`, `continue`, `value` and each decoded observation (pixels in [0, 1]) of states [B, T, ...]."""
        f, critic = features(latent), self.behaviour.critic
        reward, cont = self._outcomes(f)
        return {"reward": reward, "continue": cont, "value": critic.predict(f), **self.decoder.predict(latent)}

    def losses(self, batch: Batch, start: Start = None, *, noise: Noise | None = None) -> dict[str, Tensor]:
        """Each loss, unscaled, and their scaled sum `total`. It changes nothing in the agent."""
        return self.forward(batch, start, noise).losses

    def forward(self, batch: Batch, start: Start = None, noise: Noise | None = None) -> Forward:
        noise, config = noise or TorchNoise(device=self.device), self.config.loss
        e, latent, logits = self._observe(batch, start, noise)
        f = features(latent)
        dyn, rep = kl_losses(logits, self.rssm.prior(latent.deter).view_as(logits), config.kl_free)
        behaviour = self.behaviour.losses(f, batch, self.rssm, self._outcomes, config, noise)
        losses = {
            "dyn": dyn.mean(),
            "rep": rep.mean(),
            "rew": self.reward.loss(self.reward(f), batch["reward"].float()).mean(),
            "con": F.binary_cross_entropy_with_logits(self.cont(f)[..., 0], 1 - batch["is_terminal"].float()),
            **self._representation_losses(batch, start, e, latent, noise),
            **behaviour.losses,
        }
        scales = dataclasses.asdict(config.scales)
        total = torch.stack([scales.get(name, config.scales.recon) * loss for name, loss in losses.items()]).sum()
        return Forward({"total": total, **losses}, behaviour.statistics, latent, behaviour.return_range)

    def _observe(self, batch: Batch, start: Start, noise: Noise) -> tuple[Tensor, Latent, Tensor]:
        e = self.encoder(batch)
        return e, *self.rssm.observe(e, batch["action"].float(), batch["is_first"], start, noise)

    def _outcomes(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return self.reward.predict(f), self.cont(f)[..., 0].sigmoid()

    def _representation_losses(
        self, batch: Batch, start: Start, e: Tensor, latent: Latent, noise: Noise
    ) -> dict[str, Tensor]:
        kind, config = self.config.model.rep_loss, self.config.loss
        if kind == "dreamer":
            return self.decoder.losses(latent, batch)
        if kind == "dreamerpro":
            twice = None if start is None else (start[0].repeat(2, 1, 1), start[1].repeat(2, 1))

            def observe(views: Batch) -> tuple[Tensor, Tensor]:
                e, latent, _ = self._observe(views, twice, noise)
                return e, features(latent)

            return self.pro.losses(batch, observe, config.pro, noise)
        x, y = self.projector(features(latent)).flatten(0, 1).float(), e.detach().flatten(0, 1).float()
        return {"barlow": barlow(x, y, config.barlow_lambda)} if kind == "r2dreamer" else {"infonce": infonce(x, y)}
