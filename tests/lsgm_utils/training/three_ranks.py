"""Run as a script: three gloo processes on this machine try the distributed helpers, and then train in a folder."""

import argparse
import logging
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # The first optimizer imports it: here that happens once, before the fork.
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import lsgm_utils as lsgm
import trainkeel.training.loop
from lsgm_utils import evaluate, train, train_prior
from lsgm_utils.models.normalisation import BatchNorm
from tests.lsgm_utils.own import QUIET, pair, pictures
from trainkeel.io.atomic import write_json


class Reentrant(nn.Conv2d):
    """A score network whose gradients come from a backward pass inside the backward pass."""

    def forward(self, z, t):
        return checkpoint(super().forward, z, use_reentrant=True) if self.training else super().forward(z)


def first_updates(folder):
    """With ε = 1, an update follows the gradient's size and not only its sign, which rounding could flip."""
    one = QUIET | {"run.steps": 1, "optimizer.eps": 1, "optimizer.warmup": 0, "eval.batch_size": 3}
    train(folder / "vae", preset="tiny", overrides=one)
    joint = {"vae_optimizer.eps": 1, "vae_optimizer.warmup": 0, "model.dropout": 0, "objective.drop_inactive_var": True}
    train_prior(folder / "vae", folder / "prior", overrides=one | joint)
    if dist.is_initialized():
        score = Reentrant(*[lsgm.load_model(folder / "prior").prior.shape[0]] * 2, 1)
        train_prior(folder / "vae", folder / "reentrant", overrides=one, networks={"prior": score})
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # Each rank draws other weights; rank 0's must win.
    own = {"data": pictures(), "networks": {"vae": pair()}}
    train(folder / "own", overrides=one | {"batch_size": 12, "model.decoder_dist": "dl"}, **own)
    return evaluate(folder / "prior", overrides=["eval.test_images=10", "eval.samples=7", "eval.fit_images=20"])


class Latents(nn.Module):
    def forward(self, x):
        return None, None, [x]


def helpers(args):
    batch_norm(rank := dist.get_rank())
    tensor = torch.full((2, 3), float(rank)).T
    assert (lsgm.reduce_tensor(tensor, 3) == 1).all() and (tensor == rank).all()
    assert lsgm.average_tensor(tensor, True) is None and (tensor == 1).all()
    for share, expected in ((lsgm.average_params, 1), (lsgm.broadcast_params, 0)):
        params = [nn.Parameter(torch.full((2,), float(rank)), requires_grad=trains) for trains in (True, False)]
        share(iter(params), True)
        assert all((param == expected).all() for param in params)
    for average in (lsgm.average_gradients, lsgm.average_gradients_naive):
        used, frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
        used.grad = torch.full((2,), 6.0) if rank == 2 else None
        average(iter([frozen, used]), True)
        assert used.grad.tolist() == [2, 2] and frozen.grad is None
    queue = [torch.full((1 + rank, 1, 1, 1), rank / 2)]  # The two that are furthest apart are on different ranks.
    assert lsgm.set_vesde_sigma_max(args, Latents(), queue, logging, True).sigma2_max == pytest.approx(4)


def batch_norm(rank):
    """Compare with torch's BatchNorm on the whole batch, whose loss is the sum of the ranks'."""
    x, grad = torch.randn(2, 6, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    x = 5 + x + torch.arange(6.0).view(6, 1, 1, 1)
    found = []
    for layer, rows in ((BatchNorm(3), slice(2 * rank, 2 * rank + 2)), (nn.BatchNorm2d(3, momentum=0.05), slice(6))):
        layer.weight.data += torch.arange(3)
        (y := layer(given := x[rows].clone().requires_grad_())).backward(grad[rows])
        found.append([y.detach(), given.grad, layer.weight.grad, layer.bias.grad, layer.running_var])
    for summed in found[0][2:4]:
        dist.all_reduce(summed)
    found[1][:2] = [whole[2 * rank : 2 * rank + 2] for whole in found[1][:2]]
    torch.testing.assert_close(*found)


def work(rank, ports, folder):
    args = argparse.Namespace(master_address="127.0.0.1", local_rank=rank, num_x_bits=8)
    os.environ["MASTER_PORT"] = ports[0]
    lsgm.init_processes(rank, 3, helpers, args)
    os.environ["MASTER_PORT"] = ports[1]
    with pytest.raises(ZeroDivisionError):
        lsgm.init_processes(rank, 3, lambda args: dist.barrier() or 1 / 0, args)
    assert not dist.is_initialized()
    os.environ.update(MASTER_PORT=ports[2], RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
    write_json(folder / f"scores{rank}.json", first_updates(folder))
    dist.barrier()


if __name__ == "__main__":
    trainkeel.training.loop.write_report = lambda folders: None
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    free = [str(server.getsockname()[1]) for server in sockets]
    for server in sockets:
        server.close()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=work, args=(rank, free, Path(sys.argv[1])), daemon=True) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    sys.exit(any(process.exitcode != 0 for process in processes))
