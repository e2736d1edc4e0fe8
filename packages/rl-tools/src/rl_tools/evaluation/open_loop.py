"""Open-loop prediction: what the world model expects under the true actions, beside what really happened."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rl_tools.models.agent import Agent
from rl_tools.models.base import BaseAgent
from rl_tools.models.layers import symlog
from rl_tools.models.noise import Noise, NoNoise
from rl_tools.models.observations import Input
from rl_tools.models.rssm import Latent
from trainkeel.logs import Image, Video

OBSERVED = 5  # The number of rows that the model sees before it predicts on its own.
MAX_PANELS = 8


@torch.no_grad()
def predict_open_loop(
    agent: Agent, batch: Mapping[str, Tensor], noise: Noise, start: Latent | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """Predict a batch from the first few observations of each window and episode, and from all its actions.

    Returns:
        The results of `Agent.predict`, [B, T, ...], and a mask [B, T] of the rows that were observed.
    """
    rssm, weights = agent.rssm, agent.rssm.block_weights()
    age = torch.zeros_like(batch["is_first"][:, 0], dtype=torch.long)  # Rows since the window or the episode began.
    latent, latents, seen = start, [], []
    for t, is_first in enumerate(batch["is_first"].T):
        age = torch.where(is_first, 0, age) + 1
        seen.append(age <= OBSERVED)
        stoch, deter = agent.follow({name: x[:, t] for name, x in batch.items()}, latent, noise)
        if latent is not None:  # h does not depend on the present observation, so only z comes from the prior.
            gumbel = noise.gumbel((rssm.K, len(age) * rssm.S))
            z, _ = rssm.imagine_step(latent.stoch.flatten(1), latent.deter, batch["action"][:, t], gumbel, weights)
            stoch = torch.where(seen[-1][:, None, None], stoch, z.view_as(stoch))
        latent = Latent(stoch, deter)
        latents.append(latent)
    stoch, deter = (torch.stack(x, 1) for x in zip(*latents, strict=True))
    return agent.predict((stoch, deter)), torch.stack(seen, 1)


@torch.no_grad()
def _predict_from_observations(
    agent: BaseAgent, batch: Mapping[str, Tensor], noise: Noise
) -> tuple[dict[str, Tensor], Tensor]:
    """Do as `predict_open_loop` for an agent without memory, which needs to see only the first row of an episode."""
    observed = agent.observe(batch)
    seen = batch["is_first"].clone()
    seen[:, 0] = True
    latent, steps = Latent(observed.stoch[:, 0], observed.deter[:, 0]), []
    for t, is_seen in enumerate(seen.T):
        latent, outcome = agent.imagine_step(latent, batch["action"][:, t], noise)
        latent = Latent(latent.stoch, torch.where(is_seen[:, None], observed.deter[:, t], latent.deter))
        reward = torch.where(is_seen, batch["reward"][:, t], outcome["reward"])
        steps.append(agent.predict(latent) | {"reward": reward})
    return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}, seen


def open_loop_media(
    agent: Agent, batch: Mapping[str, Tensor], start: Latent | None, noise: Noise
) -> dict[str, Image | Video]:
    """Return a plot of the first window's reward and decoded vectors, and a video of each decoded image."""
    if agent.is_recurrent:
        (predicted, seen), decoded = predict_open_loop(agent, batch, noise, start), agent.observations.decoded
    else:
        (predicted, seen), decoded = (
            _predict_from_observations(agent, batch, NoNoise(agent.device)),
            agent.observations.encoded,
        )
    curves = {"reward": (batch["reward"][0], predicted["reward"][0])}
    for x in (x for x in decoded if not x.is_image):
        shown = range(min(x.shape[0], MAX_PANELS))
        curves |= {f"{x.name}[{i}]": (batch[x.name][0, :, i], predicted[x.name][0, :, i]) for i in shown}
    videos = {f"open_loop/{x.name}": _video(x, batch[x.name], predicted[x.name]) for x in decoded if x.is_image}
    return {"open_loop": _plot(dict(list(curves.items())[:MAX_PANELS]), seen[0]), **videos}


def _video(kind: Input, truth: Tensor, predicted: Tensor) -> Video:
    """Lay out the windows side by side, with the truth on top, then the prediction, then their difference."""
    if kind.is_pixels:
        truth = truth / 255
    else:
        low, high = symlog(truth).aminmax()
        truth, predicted = ((symlog(x) - low) / (high - low + 1e-8) for x in (truth, predicted))
    frames = torch.cat([truth, predicted, (predicted - truth + 1) / 2], 2).permute(1, 2, 0, 3, 4).flatten(2, 3)
    frames = frames[..., :3] if kind.shape[2] in (3, 4) else frames[..., -1:]
    zoom = max(1, 96 // kind.shape[0])
    return Video(frames.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2), fps=5)


def _plot(curves: Mapping[str, tuple[Tensor, Tensor]], seen: Tensor) -> Image:
    """Plot each pair of true and predicted curves in a panel, and shade the steps that were observed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 + 0.9 * len(curves)), dpi=90)
    margin = 0.45 / figure.get_figheight()
    spacing = {"left": 0.09, "right": 0.98, "top": 1 - margin, "bottom": margin, "hspace": 0.35}
    panels = figure.subplots(len(curves), sharex=True, squeeze=False, gridspec_kw=spacing)[:, 0]
    for axes, (name, (truth, predicted)) in zip(panels, curves.items(), strict=True):
        axes.plot(truth.float().cpu(), color="#334155", label="truth")
        axes.plot(predicted.cpu(), color="#ea580c", linestyle="--", label="prediction")
        whole = axes.get_xaxis_transform()
        axes.fill_between(range(len(seen)), 0, seen.cpu(), step="mid", alpha=0.12, transform=whole, label="observed")
        axes.set_title(name, loc="left", fontsize=8, pad=2, parse_math=False)
        axes.tick_params(labelsize=7)
    panels[0].legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize=8)
    panels[-1].set_xlabel("step", fontsize=8)
    return Image(figure)
