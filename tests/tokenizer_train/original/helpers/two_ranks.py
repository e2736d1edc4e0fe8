"""Run by torchrun on two processes: each check asserts on both ranks, and a rank lists those it passed in a file."""

import contextlib
import io
import random
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import nn

import tokenizer_train as helpers


def gradients(accelerator, rank):
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("both", "one", "none", "frozen", "other")})
    for name in ("both", "frozen", "other", "one")[: 3 + rank]:
        model[name].weight.grad = torch.tensor([[2.0 + 4 * rank]])
    model.frozen.requires_grad_(False)
    helpers.sync_gradients(model, ["both", "one", "none", "frozen"])
    assert [None if p.grad is None else p.grad.item() for p in model.parameters()] == [4, 3, None, 4, 2 + 4 * rank]
    helpers.sync_gradients(model)
    assert model.other.weight.grad == 4


def wrapped_models(accelerator, rank):
    model, average = nn.Sequential(nn.Linear(1, 1)), nn.Sequential(nn.Linear(1, 1))
    wrapped = accelerator.prepare(model)
    assert wrapped is not model and helpers._unwrap(wrapped) is model
    wrapped(torch.tensor([[2.0 + 4 * rank]])).sum().backward()
    assert helpers.calc_grad_norm({"AR": wrapped}, 0, 1, accelerator)["Gradient_Norm/AR/0.weight"] == 4
    helpers.toggle_train_eval(wrapped, False, accelerator, ["0"])
    helpers.ema_update(wrapped, average, 0.0)
    assert not model[0].training and torch.equal(average[0].weight, model[0].weight)


def labels_printing_and_seeds(accelerator, rank):
    labels = helpers.generate_uniform_labels(num_samples=5, num_classes=4, accelerator=accelerator)
    assert labels.tolist() == [[0, 1], [2, 0, 1]][rank]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        helpers.print0("once")
    assert printed.getvalue() == ["once\n", ""][rank]
    helpers.seed_everything(0)
    helpers.make_worker_init_fn(0)(0)
    assert len(set(gather_object([random.random()]))) == 2


def entropies(accelerator, rank):
    logged = {}
    accelerator.log = lambda values, step: logged.update(values)
    out = {"accelerator": accelerator, "save_dir": f"charts-{rank}", "global_step": 0}
    # Shapes of uniform logits on the two ranks: the main one has no batch, the other has none, lengths differ.
    for shapes, mean in ([None, (1, 2, 4)], 2), ([(1, 2, 2), None], 1), ([(1, 1, 2), (2, 2, 16)], 3.5):
        acc = {}
        if shapes[rank]:
            helpers.draw_conditional_entropy(acc, logits=torch.zeros(shapes[rank]), **out)
        helpers.draw_conditional_entropy(acc, **out, finalize=True)
        assert logged.get("analysis/ar_entropy_mean_per_pos") == [pytest.approx(mean), None][rank]
    trie = None
    for rows in [None, [[0, 0]]], [[[0, 1], [1, 0]], [[1, 1]]]:
        trie = helpers.draw_data_conditional_entropy(trie, idx=rows[rank] and torch.tensor(rows[rank]), **out)
    helpers.draw_data_conditional_entropy(trie, **out, finalize=True)
    assert logged.get("analysis/ae_data_cond_entropy_mean") == [pytest.approx(1), None][rank]
    helpers.plot_codebook_usage(torch.eye(2), **out)
    helpers.plot_posterior_entropy([1], None, **out)
    assert len(list(Path(out["save_dir"]).rglob("*.png"))) == [4, 0][rank]


def checkpoints(accelerator, rank):
    accelerator.free_memory()
    model = accelerator.prepare(nn.Linear(1, 1))
    for step in 1, 2:
        helpers.save_training_state(accelerator, "run/last", {}, step=step)
        assert torch.load("run/last/extra_state.pt", weights_only=True) == {"step": step}
    expected = {"model.safetensors", "random_states_0.pkl", "random_states_1.pkl", "extra_state.pt"}
    assert {path.name for path in Path("run/last").iterdir()} == expected
    weight = model.module.weight.clone()
    nn.init.zeros_(model.module.weight)

    def full_disk(*_):
        if rank == 1:
            raise OSError("no space left")

    with accelerator.register_save_state_pre_hook(full_disk), pytest.raises((OSError, RuntimeError), match="no space"):
        helpers.save_training_state(accelerator, "run/last", {}, step=3)
    accelerator.wait_for_everyone()
    assert [path.name for path in Path("run").iterdir()] == ["last"]
    helpers.load_accelerate_weights_only(accelerator=accelerator, input_dir="run/last")
    assert torch.equal(model.module.weight, weight)


CHECKS = gradients, wrapped_models, labels_printing_and_seeds, entropies, checkpoints


def main():
    accelerator = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(seconds=60))])
    assert accelerator.num_processes == 2
    for check in CHECKS:
        check(accelerator, accelerator.process_index)
        with Path(f"passed-{accelerator.process_index}").open("a") as file:
            print(check.__name__, file=file)
    accelerator.wait_for_everyone()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
