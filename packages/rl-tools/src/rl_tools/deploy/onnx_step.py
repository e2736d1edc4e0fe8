"""One deterministic step of an agent as an ONNX model, from the environment's observation to its action."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rl_tools.deploy.preprocessing import ObservationIn, action_out
from rl_tools.models.agent import Agent
from rl_tools.models.noise import NoNoise
from rl_tools.models.rssm import Latent, features
from rl_tools.spaces.masks import MASK
from rl_tools.spaces.trees import leaves
from trainkeel.errors import UserError, import_extra

FILE = "policy.onnx"
STATE, NEXT_STATE = "agent_state", "next_agent_state"
OPSET = 18
MAX_BYTES = 2**31 - 2**20  # An ONNX file is one protobuf message, which must stay below 2 GiB.


class _Step(nn.Module):
    """`act(deterministic=True)` for one environment. The state is the last action, followed by the latent state."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent, model = agent, agent.config.model
        self.readers = nn.ModuleList(map(ObservationIn, agent.observations.encoded))
        # A zero tensor in the shape and type of each input, by name.
        self.inputs = {
            x.name if x.route else "observation": torch.from_numpy(np.zeros(x.space.shape or (), x.space.dtype))
            for x in agent.observations.encoded
        }
        if agent.actions.masked:
            self.inputs.setdefault(MASK, torch.ones(sum(agent.actions.classes), dtype=torch.int8))
        self.inputs[STATE] = torch.zeros(agent.actions.width + model.features * agent.is_recurrent)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        agent, model = self.agent, self.agent.config.model
        given = dict(zip(self.inputs, inputs, strict=True))
        observed = zip(agent.observations.encoded, self.readers, inputs, strict=False)
        rows = {x.name: reader(value)[None] for x, reader, value in observed}
        # A state of zeros is the start of an episode, so no flag has to mark one.
        rows |= {"action": given[STATE][None, : agent.actions.width], "is_first": torch.zeros(1, dtype=torch.bool)}
        latent = None
        if agent.is_recurrent:
            z, h = given[STATE][None, agent.actions.width :].split([model.stoch * model.K, model.D], -1)
            latent = Latent(z.view(1, model.stoch, model.K), h)
        latent = agent.follow(rows, latent, NoNoise("cpu"))
        action = agent.policy(latent, None, given[MASK].reshape(1, -1).float() > 0 if agent.actions.masked else None)
        state = torch.cat([action, features(latent)], -1) if agent.is_recurrent else action
        return *action_out(action[0], agent.actions), state[0]


def to_onnx(agent: Agent) -> bytes:
    """Return the contents of the ONNX file for an agent. `docs/formats.md` describes its inputs and outputs."""
    import_extra("onnxscript", "rl-tools", "onnx")
    agent = copy.deepcopy(agent).cpu().eval().requires_grad_(False)
    if agent.is_recurrent:
        agent.rssm.allow_fast_loops = False
    step = _Step(agent).eval()
    outputs = ["/".join(["action", *map(str, route)]) for route, _ in leaves(agent.actions.space)]
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            step,
            tuple(step.inputs.values()),
            input_names=list(step.inputs),
            output_names=[*outputs, NEXT_STATE],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(weight.nbytes for weight in weights if weight is not None) > MAX_BYTES:
        raise UserError("the agent's policy is larger than the 2 GiB that one ONNX file can hold")
    return program.model_proto.SerializeToString()  # type: ignore[no-any-return]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what the exporter says of its own optional parts and internals."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
