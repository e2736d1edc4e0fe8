"""The core's torch parts: devices and ranks through accelerate, batches by step, updates and averages."""

from trainkeel.errors import import_extra

import_extra("torch", "common", "torch")

from trainkeel.torch.batches import Batches  # noqa: E402
from trainkeel.torch.distributed.fsdp import load_whole, shard, unsharded  # noqa: E402
from trainkeel.torch.distributed.gradients import average_gradients, gradient_norms  # noqa: E402
from trainkeel.torch.evaluation import evaluating, in_turns, mean_of  # noqa: E402
from trainkeel.torch.evaluation import exact_float32 as exact_float32  # noqa: E402
from trainkeel.torch.optim.ema import EMA, ema_update  # noqa: E402
from trainkeel.torch.optim.muon import Muon  # noqa: E402
from trainkeel.torch.optim.updater import Updater  # noqa: E402
from trainkeel.torch.pickles import read_pickle as read_pickle  # noqa: E402
from trainkeel.torch.pickles import read_torch as read_torch  # noqa: E402
from trainkeel.torch.runtime import Runtime  # noqa: E402
from trainkeel.torch.weights import fingerprint, load_matching  # noqa: E402

# The public names. The others above are for the packages of this repository.
__all__ = [
    "EMA",
    "Batches",
    "Muon",
    "Runtime",
    "Updater",
    "average_gradients",
    "ema_update",
    "evaluating",
    "fingerprint",
    "gradient_norms",
    "in_turns",
    "load_matching",
    "load_whole",
    "mean_of",
    "shard",
    "unsharded",
]
