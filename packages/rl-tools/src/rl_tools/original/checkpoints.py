"""Loading an agent from the original's latest.pt."""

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
