"""Gives each worker its threads and its GPU, through environment variables."""

import os
from collections.abc import Sequence

from trainkeel.errors import UserError

Environment = dict[str, str]
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")  # The last is XLA's.


def worker_environments(workers: int | None, threads: int, gpus: Sequence[int]) -> list[Environment]:
    """Return the environment of each worker. Workers take the GPUs in turn, and by default each GPU has one.

    The number of threads changes how sums are rounded, so it is never derived from the number of workers.
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a sweep starts its own processes, one for each trial; run it without torchrun or accelerate")
    names = _gpu_names(gpus)
    count = workers or len(names) or 1
    shared = {**os.environ, **dict.fromkeys(THREAD_LIMITS, str(threads))}
    if count > max(len(names), 1):  # JAX would reserve most of a GPU that other trials need too.
        shared.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not names:
        return [shared] * count
    return [shared | {"CUDA_VISIBLE_DEVICES": names[worker % len(names)]} for worker in range(count)]


def _gpu_names(gpus: Sequence[int]) -> list[str]:
    """Translate numbers that count the visible GPUs, as `cuda:1` does, into entries of CUDA_VISIBLE_DEVICES."""
    are_numbers = isinstance(gpus, Sequence) and all(isinstance(gpu, int) and gpu >= 0 for gpu in gpus)
    if not are_numbers or len(set(gpus)) < len(gpus):
        raise UserError(f"--gpus takes different numbers from 0, such as 0,1; got {gpus}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(map(str, gpus))
    names = [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    if gpus and max(gpus) >= len(names):
        raise UserError(f"--gpus names GPU {max(gpus)}, but CUDA_VISIBLE_DEVICES={visible} leaves only {len(names)}")
    return [names[gpu] for gpu in gpus]
