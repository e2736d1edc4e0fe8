"""The core's torch parts: devices and ranks through accelerate, batches by step, updates and averages."""

from trainkeel.errors import import_extra

import_extra("torch", "common", "torch")

from trainkeel.torch.batches import Batches  # noqa: E402
from trainkeel.torch.ema import EMA, ema_update  # noqa: E402
from trainkeel.torch.gradients import average_gradients, gradient_norms  # noqa: E402
from trainkeel.torch.muon import Muon  # noqa: E402
from trainkeel.torch.passes import evaluating, in_turns, mean_of  # noqa: E402
from trainkeel.torch.runtime import Runtime  # noqa: E402
from trainkeel.torch.sharding import load_whole, shard, unsharded  # noqa: E402
from trainkeel.torch.updater import Updater  # noqa: E402
from trainkeel.torch.weights import fingerprint, load_matching  # noqa: E402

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
