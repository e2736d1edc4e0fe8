"""Joining the other ranks of a launcher, also after it has restarted them."""

import atexit
import os
import sys
import time
import uuid
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from trainkeel.errors import RunError

_control: list[Any] = []  # The only reference, so that the group can end before the interpreter does.


def control_group() -> Any:
    """A group on the CPU, for agreeing on things without waiting for a GPU. None if the caller joined the ranks."""
    return _control[0] if _control else None


@cache
def join(cpu: bool) -> torch.device:
    """This rank's device."""
    from accelerate import PartialState

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://"))
        fresh = dist.PrefixStore(_attempt(store, rank, size), store)
        dist.init_process_group("gloo" if cpu else "nccl", store=fresh, rank=rank, world_size=size)
    state = PartialState(cpu=cpu)  # Without `cpu`, every rank of a CPU job believes that it is alone.
    if state.num_processes != int(os.environ["WORLD_SIZE"]):
        raise RunError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {state.num_processes} processes have joined")
    atexit.register(_leave, state, cpu)
    # Ranks wait here while one of them lists or writes a large data set. A rank that dies is noticed at once.
    _control.append(dist.new_group(backend="gloo", timeout=timedelta(days=1)))
    return torch.device("cpu") if cpu else state.device


def _leave(state: Any, cpu: bool) -> None:
    # After an error the others may be inside a collective, and NCCL's orderly shutdown would wait for them.
    if cpu or not hasattr(sys, "last_value"):
        state.destroy_process_group()
    _control.clear()  # This joins its threads. One that freed a tensor during Python's exit would abort the process.


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that the live ranks share, and that no earlier start has used.

    torchrun keeps its store over a restart, so a rank that is early would find a dead rank's address there and hang.
    Its count of restarts cannot tell starts apart, since it differs between nodes.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    if rank:
        store.set(f"trainkeel/asks/{rank}", name)
        attempt = store.get(f"trainkeel/answer/{name}").decode()
        store.add(f"trainkeel/joined/{attempt}", 1)
        return attempt
    while store.add(f"trainkeel/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"not all of the {size} processes have joined")
        for asker in store.multi_get([f"trainkeel/asks/{other}" for other in range(1, size)]):
            store.set(f"trainkeel/answer/{asker.decode()}", name)
        time.sleep(0.02)
    return name
