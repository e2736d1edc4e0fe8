"""The `export` command."""

from pathlib import Path

from rl_tools.deploy.onnx_step import FILE, to_onnx
from rl_tools.models.agent import Agent
from rl_tools.stored import open_model
from trainkeel.commands import Weights
from trainkeel.io import PathLike, check_output
from trainkeel.scopes import restores_settings


@restores_settings
def export(
    path: PathLike | Agent,
    out: PathLike,
    *,
    checkpoint: str | int = "best",
    weights: Weights = "auto",
    onnx: bool = False,
) -> Path:
    """Write an agent's weights, config and spaces to a folder, without its optimizer and replay.

    Args:
        path: A run folder, a checkpoint, an export, or an `Agent`, such as one from your own `Learner` loop.
        out: The folder to write.
        checkpoint: `best`, `last` or a step. If the run ranks no checkpoints, `best` is the last one.
        weights: `auto` or `raw`, which are the same here, because an agent has no EMA weights.
        onnx: Whether to add `policy.onnx`, one step of `act(deterministic=True)`. This needs the extra `onnx`.

    Returns:
        The path of the export.

    Raises:
        UserError: If `path` holds no intact agent, or `out` holds something that may not be replaced.
    """
    stored = open_model(path, checkpoint, weights)
    check_output(out, folder=True, inputs=stored.inputs)
    files = {FILE: to_onnx(stored.agent())} if onnx else {}
    return stored.export(out, ["agent"], files=files, env_steps=stored.env_steps)
