import copy
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tokenizer_train import (
    _unwrap,
    calc_grad_norm,
    ema_update,
    get_linear_schedule_with_warmup_peak,
    sync_gradients,
    toggle_require_grad,
    toggle_train_eval,
    zero_nan_gradients,
)


def network():
    return nn.Sequential(OrderedDict(first=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))


def compiled(model):
    return torch.compile(model, backend="eager")


def wrapper(model):
    return nn.Sequential(OrderedDict(module=model))


def rates(optimizer, scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("lengths", "options", "factors"),
    [
        ((2, 2, 8), {"base_lr": 0.5, "end_lr": 0.1}, [0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ((0, 0, 2), {}, [1, 0.5, 0, 0]),
        ((0, 1, 3), {"base_lr": 0.0, "end_lr": 0.1}, [1, 1, 0.5, 0, 0]),
        ((1, 1, 2), {"base_lr": 0.5, "end_lr": 0.1}, [0, 1, 0.2, 0.2]),
    ],
)
def test_the_schedule(lengths, options, factors):
    optimizer = torch.optim.SGD(network().parameters(), lr=2.0)
    scheduler = get_linear_schedule_with_warmup_peak(optimizer, *lengths, **options)
    assert rates(optimizer, scheduler, len(factors)) == pytest.approx([2 * factor for factor in factors])


def test_the_schedule_continues_from_a_file_or_a_step():
    def build():
        optimizer = torch.optim.SGD(network().parameters(), lr=1.0)
        return optimizer, get_linear_schedule_with_warmup_peak(optimizer, 2, 1, 7)

    first, second = build(), build()
    rates(*first, 4)
    torch.save([part.state_dict() for part in first], "state.pt")
    for part, state in zip(second, torch.load("state.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    assert rates(*second, 3) == [0.75, 0.5, 0.25]
    assert rates(first[0], get_linear_schedule_with_warmup_peak(first[0], 2, 1, 7, last_epoch=4), 2) == [0.5, 0.25]


def test_wrappers_come_off_in_any_order():
    model = network()
    for wrapped in model, compiled(wrapper(model)), wrapper(compiled(model)), wrapper(wrapper(model)):
        assert _unwrap(wrapped) is model


def test_a_part_called_module_is_not_a_wrapper():
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
    assert _unwrap(model) is model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_follows_a_wrapped_model_of_any_dtype(dtype):
    model, average = network().to(dtype), network()
    model(torch.randn(4, 2, dtype=dtype))
    before = copy.deepcopy(average)
    ema_update(compiled(wrapper(model)), average, 0.75)
    torch.testing.assert_close(average.first.weight, 0.75 * before.first.weight + 0.25 * model.first.weight.float())
    assert torch.equal(average.norm.running_mean, model.norm.running_mean.float())
    assert average.norm.num_batches_tracked == 1


@pytest.mark.parametrize("other", [{"first": nn.Linear(2, 3)}, {"first": nn.Linear(1, 3), "norm": nn.BatchNorm1d(3)}])
def test_an_average_of_another_model_is_refused_untouched(other):
    average = network()
    before = average.first.bias.clone()
    with pytest.raises(ValueError, match="differ"):
        ema_update(nn.ModuleDict(other), average, 0.5)
    assert torch.equal(average.first.bias, before)


def test_toggles_reach_named_children_or_everything(accelerator):
    model = network()
    wrapped = compiled(wrapper(model))

    def state():
        return [(part.weight.requires_grad, part.training) for part in model]

    toggle_require_grad(wrapped, False, accelerator, ["first"])
    toggle_train_eval(wrapped, False, sub_modules=["norm"])
    toggle_require_grad(wrapped, False, sub_modules=[])
    assert state() == [(False, True), (True, False)]
    toggle_require_grad(wrapped)
    toggle_train_eval(wrapped, False, accelerator)
    assert state() == [(True, False), (True, False)]
    with pytest.raises(AttributeError, match="absent"):
        toggle_train_eval(wrapped, sub_modules=["first", "absent"])
    assert state() == [(True, False), (True, False)]


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, 1e5), (torch.float16, 65504)])
def test_gradients_become_finite(dtype, largest):
    model = nn.Linear(5, 1, dtype=dtype)
    model.weight.grad = torch.tensor([[math.nan, math.inf, -math.inf, 2, -3]], dtype=dtype)
    zero_nan_gradients(compiled(model))
    assert model.weight.grad.tolist() == [[0, largest, -largest, 2, -3]]
    assert model.bias.grad is None


def test_gradient_norms_by_name():
    model, still = nn.Linear(2, 1), nn.Linear(2, 1)
    model.weight.grad, model.bias.grad, still.bias.grad = torch.tensor([[3.0, 4]]), torch.tensor([12.0]), torch.zeros(1)
    models = {"AR": compiled(wrapper(model)), "still": still, "unused": network(), "absent": None}
    norms = {"AR/weight": 5, "AR/bias": 12, "AR/_total": 13, "still/bias": 0}
    assert calc_grad_norm(models, 9, 5) == {f"Gradient_Norm/{name}": norm for name, norm in norms.items()}
    assert calc_grad_norm(models, 10, 5) == calc_grad_norm(models, 9, 0) == {}


def test_one_process_has_nothing_to_synchronise():
    model = nn.Linear(1, 1)
    model.bias.grad = torch.tensor([3.0])
    sync_gradients(model)
    assert model.weight.grad is None and model.bias.grad == 3
