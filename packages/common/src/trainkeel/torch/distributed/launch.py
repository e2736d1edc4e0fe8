"""Joining the process group of a launcher, also after the launcher has restarted its ranks."""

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

_control: list[Any] = []  # This is the group's only reference, so clearing the list ends the group.


def control_group() -> Any:
    """Return a process group on the CPU, in which ranks can agree on something without waiting for a GPU.

    It is None if the process group was set up by the user's code and not by `join`.
    """
    return _control[0] if _control else None


@cache
def join(cpu: bool) -> torch.device:
    """Join the other ranks for the rest of this process, and return this rank's device."""
    from accelerate import PartialState
    from accelerate.utils import check_cuda_p2p_ib_support

    if not cpu and not check_cuda_p2p_ib_support():
        # RTX 4000 cards with old drivers hang in these transports. `accelerate launch` turns them off too.
        for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"):
            os.environ.setdefault(name, "1")
    try:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://"))
            fresh = dist.PrefixStore(_attempt_name(store, rank, size), store)
            dist.init_process_group("gloo" if cpu else "nccl", store=fresh, rank=rank, world_size=size)
        state = PartialState(cpu=cpu)  # Without `cpu`, every rank of a CPU job believes that it is alone.
    except (NotImplementedError, ValueError, dist.DistError) as error:
        cause = str(error).partition("\n")[0]  # A C++ stack trace may follow.
        raise RunError(f"this process cannot join the other ranks: {cause}") from error
    if state.num_processes != int(os.environ["WORLD_SIZE"]):
        raise RunError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {state.num_processes} processes have joined")
    atexit.register(_leave, state, cpu)
    # Ranks wait here while one of them lists or writes a large data set. A rank that dies is noticed at once.
    _control.append(dist.new_group(backend="gloo", timeout=timedelta(days=1)))
    return torch.device("cpu") if cpu else state.device


def _leave(state: Any, cpu: bool) -> None:
    """Shut the process groups down as Python exits."""
    # After an error, the other ranks may be inside a collective, and NCCL's orderly shutdown would wait for them.
    if cpu or not hasattr(sys, "last_value"):
        state.destroy_process_group()
    # This joins the group's threads. A thread that freed a tensor during Python's exit would abort the process.
    _control.clear()


def _attempt_name(store: dist.Store, rank: int, size: int) -> str:
    """Agree with the other live ranks on a name that no earlier start has used.

    torchrun keeps its store across a restart, so an early rank would find a dead rank's address there and hang.
    torchrun's restart count cannot tell the starts apart, since it differs between nodes. So each rank posts a random
    name, and rank 0 answers each of them with its own until all have joined.
    """
    name = uuid.uuid4().hex
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    if rank > 0:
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
