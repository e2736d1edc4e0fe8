"""The torch part of the core: devices and ranks, batches, weight updates, sharding and shared fast paths."""

# ruff: noqa: E402 (the check that torch is installed must come before the imports that need it)

from trainkeel.errors import import_extra

import_extra("torch", "common", "torch")

from trainkeel.torch.batches import Batches
from trainkeel.torch.distributed.fsdp import load_whole, shard, unsharded
from trainkeel.torch.distributed.gradients import average_gradients, gradient_norms
from trainkeel.torch.evaluation import evaluating, in_turns, mean_of
from trainkeel.torch.evaluation import exact_float32 as exact_float32
from trainkeel.torch.optim.ema import EMA, ema_update
from trainkeel.torch.optim.muon import Muon
from trainkeel.torch.optim.updater import Updater
from trainkeel.torch.pickles import read_pickle as read_pickle
from trainkeel.torch.pickles import read_torch as read_torch
from trainkeel.torch.runtime import Runtime
from trainkeel.torch.runtime import command_runtime as command_runtime
from trainkeel.torch.runtime import to_device as to_device
from trainkeel.torch.trainer import BatchTrainer as BatchTrainer
from trainkeel.torch.weights import fingerprint, load_matching
from trainkeel.torch.weights import start_from as start_from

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
