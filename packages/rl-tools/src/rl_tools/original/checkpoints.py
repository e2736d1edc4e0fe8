"""An agent from the original's latest.pt."""

from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces

from rl_tools.models.agent import Agent
from rl_tools.models.config import AgentConfig
from rl_tools.original.hydra import HydraConfig
from rl_tools.original.keys import load_original_state
from trainkeel.config import load_config
from trainkeel.errors import UserError
from trainkeel.io import PathLike
from trainkeel.torch import read_torch


def load_original(
    checkpoint: PathLike, config: PathLike, observation_space: Space[Any], action_space: Space[Any]
) -> Agent:
    """The agent of a `latest.pt` and its run's `.hydra/config.yaml`, on the CPU. Neither file holds the spaces."""
    settings = HydraConfig(config).agent_settings(isinstance(action_space, spaces.MultiDiscrete))
    try:
        ours = load_config(AgentConfig, settings)
    except UserError as error:
        raise UserError(f"{config}, in our keys: {error}") from error
    with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
        agent = Agent(ours, observation_space, action_space)
    for x in agent.observations.inputs:
        if x.is_image and (x.name != "image" or not x.is_pixels):
            raise UserError(
                f"the original scales only a uint8 observation named image; {x.name} would be read differently"
            )
    load_original_state(agent, _read_weights(Path(checkpoint)), checkpoint)
    return agent


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    saved = read_torch(path)
    if not isinstance(saved, dict) or not isinstance(saved.get("agent_state_dict"), dict):
        raise UserError(f"{path} has no agent_state_dict; expected the original's latest.pt")
    return dict(saved["agent_state_dict"])
