"""Loading an agent from the original's latest.pt, and mapping our weights to its names and shapes."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_tools.models.agent import Agent
from rl_tools.models.config import AgentConfig
from rl_tools.models.layers import BlockLinear, Layer
from rl_tools.original.hydra import HydraConfig
from trainkeel.config import load_config
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import read_torch

HEADS = {"reward": "reward", "cont": "cont", "behaviour.actor": "actor", "behaviour.critic": "value"}


def load_original(
    checkpoint: PathLike, config: PathLike, observation_space: Space[Any], action_space: Space[Any]
) -> Agent:
    """Load an agent that the original R2-Dreamer code saved.

    Args:
        checkpoint: The run's `latest.pt`.
        config: The run's `.hydra/config.yaml`.
        observation_space: The environment's observation space, which neither file holds.
        action_space: The environment's action space.

    Returns:
        The agent, on the CPU.

    Raises:
        UserError: If the checkpoint is unsafe, the config is not supported, or the weights do not fit the spaces.
    """
    settings = HydraConfig(config).agent_settings(isinstance(action_space, spaces.MultiDiscrete))
    try:
        ours = load_config(AgentConfig, settings)
    except UserError as error:
        raise UserError(f"{config}, in our keys: {error}") from error
    with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's generator.
        agent = Agent(ours, observation_space, action_space)
    for x in agent.observations.inputs:
        if x.is_image and (x.name != "image" or not x.is_pixels):
            raise UserError(f"the original scales only a uint8 observation named image, so {x.name} would differ")
    saved = read_torch(checkpoint)
    if not isinstance(saved, dict) or not isinstance(saved.get("agent_state_dict"), dict):
        raise UserError(f"{checkpoint} has no agent_state_dict; expected the original's latest.pt")
    load_original_state(agent, saved["agent_state_dict"], checkpoint)
    return agent


def _names(agent: Agent) -> dict[str, str]:
    """Return the original's name for each of our modules."""
    names = {
        "rssm.gru": "rssm._deter_net._dyn_gru",
        "decoder.cnn.from_deter": "decoder._cnn.sp0",
        "decoder.cnn.from_stoch.linear": "decoder._cnn.sp1.0",
        "decoder.cnn.from_stoch.norm": "decoder._cnn.sp1.1",
        "decoder.cnn.to_grid": "decoder._cnn.sp2",
        "projector": "prj.w",
        "pro.obs_proj": "obs_proj",
        "pro.feat_proj": "feat_proj",
        "pro.slow_obs_proj": "_ema_obs_proj",
    }
    for i, source in enumerate(("deter", "stoch", "action")):
        names[f"rssm.from_{source}.linear"] = f"rssm._deter_net._dyn_in{i}.0"
        names[f"rssm.from_{source}.norm"] = f"rssm._deter_net._dyn_in{i}.1"
    heads = {ours: (theirs, theirs) for ours, theirs in HEADS.items()}
    heads |= {"behaviour.slow_critic": ("_slow_value", "value"), "decoder.mlp": ("decoder._mlp", "mlp_decoder")}
    encoders = {"encoder": "encoder", "pro.slow_encoder": "_ema_encoder"}
    deepest = max(int(i) for name in agent.state_dict() for i in re.findall(r"\d+", name))
    for i in range(deepest + 1):
        names[f"rssm.hidden.{i}"] = f"rssm._deter_net._dyn_hid.dyn_hid_{i}"
        names[f"rssm.norms.{i}"] = f"rssm._deter_net._dyn_hid.norm_{i}"
        names[f"decoder.cnn.convs.{i}"] = f"decoder._cnn.layers.{4 * i + 1}"
        names[f"decoder.cnn.norms.{i}"] = f"decoder._cnn.layers.{4 * i - 2}" if i else "decoder._cnn.sp_norm.0"
        for ours, net in (("posterior", "obs_net"), ("prior", "img_net")):
            names[f"rssm.{ours}.mlp.{i}.linear"] = f"rssm._{net}.{net}_{i}"
            names[f"rssm.{ours}.mlp.{i}.norm"] = f"rssm._{net}.{net}_n_{i}"
            names[f"rssm.{ours}.last"] = f"rssm._{net}.{net}_logit"
        for part in ("linear", "norm"):
            for ours, (theirs, label) in heads.items():
                names[f"{ours}.mlp.{i}.{part}"] = f"{theirs}.mlp.layers.{label}_{part}{i}"
                names[f"{ours}.last"] = f"{theirs}.last"
            for ours, theirs in encoders.items():
                place = 1 if agent.encoder.images else 0
                names[f"{ours}.mlp.{i}.{part}"] = f"{theirs}.encoders.{place}.layers.mlp_encoder_{part}{i}"
                names[f"{ours}.cnn.convs.{i}"] = f"{theirs}.encoders.0.layers.{4 * i}"
                names[f"{ours}.cnn.norms.{i}"] = f"{theirs}.encoders.0.layers.{4 * i + 2}"
    return names


def original_state_dict(agent: Agent) -> dict[str, Tensor]:
    """Get an agent's tensors with the names and shapes of the original R2-Dreamer code.

    The networks for action masks and for the exploration bonus are left out.

    Args:
        agent: A Dreamer agent.

    Returns:
        Views of the agent's tensors, so writing to one changes the agent.

    Raises:
        UserError: If it is the control agent.
    """
    if not agent.is_recurrent:
        raise UserError("the original has no agent like model.kind=control")
    names, tensors = _names(agent), {}
    single = {"behaviour.return_range": "return_ema.ema_vals", "pro.prototypes": "_prototypes"}
    for name, x in agent.state_dict().items():
        if name.startswith(("allowed.", "ensemble.")):  # They only aid training, and the original has neither.
            continue
        module, _, leaf = name.rpartition(".")
        is_blocks = leaf == "weight" and isinstance(agent.get_submodule(module), BlockLinear)
        if isinstance(agent.get_submodule(module), Layer):  # The original has a module for each of its parts.
            module += ".norm" if leaf == "gain" else ".linear"
        leaf = "weight" if leaf == "gain" else leaf
        tensors[single.get(name) or f"{names[module]}.{leaf}"] = x.permute(2, 0, 1) if is_blocks else x
    return tensors


def load_original_state(agent: Agent, weights: Mapping[str, Tensor], origin: object) -> None:
    """Copy the original's weights into the agent. `origin` names their file in error messages."""
    ours = original_state_dict(agent)
    weights = {name: x for name, x in weights.items() if not name.startswith("_frozen_")}
    advice = "are the config and the spaces those of its run?"
    if odd := sorted(ours.keys() ^ weights.keys()):
        raise UserError(f"{origin} {'lacks' if odd[0] in ours else 'has the unexpected'} {odd[0]}; {advice}")
    for name, x in ours.items():
        if not isinstance(weights[name], torch.Tensor) or x.shape != weights[name].shape:
            shape = list(getattr(weights[name], "shape", ()))
            raise UserError(f"{origin}: {name} has the shape {shape}, not {list(x.shape)}; {advice}")
        x.copy_(weights[name])
