"""The Dreamer agent: a recurrent world model with an actor and a critic."""

import dataclasses
import logging
from functools import cache, partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import Space
from torch import Tensor

from rl_tools.models.base import ASK_FOR_MASK, IS_LOGGED, Average, BaseAgent, Batch, Forward, move_towards
from rl_tools.models.behaviour import Behaviour, Rollout
from rl_tools.models.coders import Decoder, Encoder
from rl_tools.models.config import AgentConfig
from rl_tools.models.control.agent import ControlAgent
from rl_tools.models.ensemble import Ensemble, exploration_bonus
from rl_tools.models.fast import posterior
from rl_tools.models.heads import TwoHotHead
from rl_tools.models.layers import Head, linear
from rl_tools.models.masking import likely_mask, mask_loss
from rl_tools.models.noise import Noise, TorchNoise
from rl_tools.models.representation import Prototypes, barlow, infonce
from rl_tools.models.rssm import RSSM, Latent, Start, features, kl_losses
from rl_tools.spaces.masks import MASK
from trainkeel.errors import UserError

log = logging.getLogger(__name__)


@cache
def _warn_of_missing_mask() -> None:
    log.warning("%s; until then it obeys the masks that its world model predicts, which may be wrong", ASK_FOR_MASK)


class Agent(BaseAgent):
    """DreamerV3, or one of its decoder-free variants, for a pair of Gymnasium spaces.

    If the config has `model.kind=control`, this gives the control agent instead, which has the same methods.

    A batch maps names to tensors [B, T, ...]. Row t holds each observation in `observations.inputs`, the `reward`,
    `is_first`, `is_last` and `is_terminal` that came with it, and the `action` that led to it. An action is a vector of
    the continuous entries in ±1, followed by the one-hot choices. An agent that learns masks also needs each row's
    `action_mask`. If a batch has `is_logged`, the actor imitates the actions that follow the rows where it is true.

    Args:
        config: The sizes of the networks, and the settings of the losses and the optimizer.
        observation_space: The environment's observation space.
        action_space: The environment's action space.
        image_size: The height and width to which all images are resized. None keeps their own.
        action_masks: True to obey the environment's action masks and to learn them, so that they hold in imagination.
            False to ignore them. With None, `act` obeys a mask in the observation, but Dreamer does not learn it.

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
        *,
        action_masks: bool | None = None,
    ) -> None:
        super().__init__(config, observation_space, action_space, image_size, action_masks)
        model = config.model
        if model.kind != "dreamer":
            raise UserError(f"{type(self).__name__} is a subclass of the Dreamer agent, so model.kind must be dreamer")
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
        self.predicts_masks, self.latent_classes = bool(action_masks), model.K
        if self.predicts_masks:
            self.allowed = Head(
                model.features, model.units_of(model.cont), model.cont.layers, sum(self.actions.classes)
            )
        if config.loss.exploration:
            inputs, units = model.features + self.actions.width, model.units_of(model.ensemble)
            self.ensemble = Ensemble(model.ensemble, inputs, units, model.stoch * model.K)

    def __new__(cls, config: AgentConfig | None = None, *args: Any, **kwargs: Any) -> Any:
        if cls is Agent and config is not None and config.model.kind == "control":
            return ControlAgent(config, *args, **kwargs)
        return super().__new__(cls)

    update_wrapper(__new__, __init__, assigned=())  # So that help() shows the arguments of the constructor.

    def compile_parts(self) -> None:
        """Compile the encoder, decoder, actor, behaviour losses and RSSM steps. Whole loops would take too long."""
        self.rssm.allow_fast_loops = False
        parts = [(module, "forward") for module in (self.encoder, self.decoder, self.behaviour.actor)]
        steps = [(self.rssm, "observe_step"), (self.rssm, "imagine_step")]
        for module, name in [*parts, (self.behaviour, "score"), *steps]:
            setattr(module, name, torch.compile(getattr(module, name), dynamic=False))

    def policy(self, latent: Latent, noise: Noise | None, mask: Tensor | None = None) -> Tensor:
        actor = self.behaviour.actor
        action_noise = [] if noise is None else actor.draw_noise(noise, len(latent.deter))
        return actor.action_from(actor(features(latent)), action_noise, mask)

    def _mask_if_none_is_given(self, latent: Latent) -> Tensor:
        if not self.predicts_masks:
            return super()._mask_if_none_is_given(latent)
        _warn_of_missing_mask()
        return likely_mask(self.allowed(features(latent)), self.actions.classes)

    def imagine_step(self, latent: Latent, action: Tensor, noise: Noise) -> tuple[Latent, dict[str, Tensor]]:
        rssm = self.rssm
        gumbel = noise.gumbel((rssm.K, len(action) * rssm.S))
        z, h = rssm.imagine_step(
            latent.stoch.flatten(1), latent.deter.contiguous(), action, gumbel, rssm.block_weights()
        )
        latent = Latent(z.view(-1, rssm.S, rssm.K), h)
        predicted = self.predict((latent.stoch[:, None], h[:, None]))
        outcome = {name: x[:, 0] for name, x in predicted.items() if name != "value"}
        return latent, outcome | ({MASK: self.allowed(features(latent)).sigmoid()} if self.predicts_masks else {})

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

    def forward(self, batch: Batch, start: Start = None, noise: Noise | None = None) -> Forward:
        """Compute the losses, and everything else that an update needs.

        Args:
            batch: Tensors [B, T, ...] by name, as the class describes them.
            start: The state [B, ...] before the first row. None means zeros.
            noise: The source of randomness. The default is torch's global generator.

        Returns:
            The losses, statistics for the log, the posterior states, and the updated percentiles of the returns.
        """
        self.check_batch(batch)
        noise, config = noise or TorchNoise(device=self.device), self.config.loss
        embedding, latent, logits = self._observe(batch, start, noise)
        states = features(latent)
        dyn, rep = kl_losses(logits, self.rssm.prior(latent.deter).view_as(logits), config.kl_free)
        rollout = self._rollout(states.detach().flatten(0, 1), noise)
        losses, statistics, percentiles = self.behaviour.score(rollout, states, batch, self._outcomes, config)
        losses = {
            "dyn": dyn.mean(),
            "rep": rep.mean(),
            "rew": self.reward.loss(self.reward(states), batch["reward"].float()).mean(),
            "con": F.binary_cross_entropy_with_logits(self.cont(states)[..., 0], 1 - batch["is_terminal"].float()),
            **self._representation_losses(batch, start, embedding, latent, noise),
            **losses,
            **self._optional_losses(batch, states, logits),
        }
        scales = dataclasses.asdict(config.scales)
        scales |= {"behaviour_cloning": config.cloning, "mask_prediction": 1.0, "ensemble_prediction": 1.0}
        # A loss without a scale of its own is that of a decoded observation.
        total = torch.stack([scales.get(name, config.scales.recon) * loss for name, loss in losses.items()]).sum()
        return Forward({"total": total, **losses}, statistics, latent, percentiles)

    def before_update(self, batch: Batch, count: int, average: Average) -> None:
        config = self.config.loss
        if count % config.slow_every == 0:
            move_towards(self.behaviour.slow_critic, self.behaviour.critic, config.slow_rate)
        if self.config.model.rep_loss == "dreamerpro":
            self.pro.prototypes.copy_(F.normalize(self.pro.prototypes, dim=-1))
            if count % config.pro.slow_every == 0:
                rate = config.pro.slow_rate if count else 1.0
                move_towards(self.pro.slow_encoder, self.encoder, rate)
                move_towards(self.pro.slow_obs_proj, self.pro.obs_proj, rate)

    def after_backward(self, result: Forward, count: int, average: Average) -> None:
        if self.config.model.rep_loss == "dreamerpro" and count + 1 < self.config.loss.pro.freeze:
            self.pro.prototypes.grad = torch.zeros_like(self.pro.prototypes)
        # Each rank saw its own returns; the mean of their percentiles keeps the replicas equal.
        self.behaviour.return_range.copy_(average(result.return_range))

    @torch.no_grad()
    def _rollout(self, start: Tensor, noise: Noise) -> Rollout:
        """Let the actor act in the world model, from the states `start` [N, F]."""
        config = self.config.loss
        masks: list[Tensor] = []

        def predict_masks(states: Tensor) -> Tensor:
            masks.append(likely_mask(self.allowed(states), self.actions.classes))
            return masks[-1]

        predict = predict_masks if self.predicts_masks else None
        states, actions = self.behaviour.imagine(self.rssm, start, config.imag_horizon, noise, predict)
        bonus = None
        if config.exploration:
            predictions = self.ensemble(torch.cat([states[:-1], actions.clamp(-1, 1)], -1).flatten(0, 1))
            bonus = config.exploration * exploration_bonus(predictions).view(actions.shape[:2])
        return Rollout(states, actions, torch.stack(masks) if masks else None, bonus)

    def _optional_losses(self, batch: Batch, states: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Return the losses for masks, exploration and logged data, from the posterior's states and logits."""
        losses = {}
        if self.predicts_masks:
            masks = self.mask_in(batch)
            assert masks is not None
            losses["mask_prediction"] = mask_loss(self.allowed(states), masks).mean()
        if not (self.config.loss.exploration or IS_LOGGED in batch):
            return losses
        # The action that was taken in the state of row t is in row t + 1, unless an episode starts there.
        action, is_step = batch["action"][:, 1:].float(), 1 - batch["is_first"][:, 1:].float()
        if self.config.loss.exploration:
            predictions = self.ensemble(torch.cat([states[:, :-1].detach(), action.clamp(-1, 1)], -1).flatten(0, 1))
            errors = (predictions - logits[:, 1:].detach().softmax(-1).flatten(0, 1).flatten(1)).square().sum(-1)
            losses["ensemble_prediction"] = (errors * is_step.flatten()).mean()
        if IS_LOGGED in batch:
            weight = is_step * batch[IS_LOGGED][:, :-1]
            losses["behaviour_cloning"] = self.behaviour.cloning_loss(states[:, :-1], action, weight)
        return losses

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


Agent.register(ControlAgent)  # What `Agent(...)` returns passes `isinstance(agent, Agent)`.
