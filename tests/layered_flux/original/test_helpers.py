"""The helpers that recorded calls cannot cover: LoRA, checkpoint folders and files."""

import json
import pickle
import random
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from diffusers import FluxTransformer2DModel
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import layered_flux as lf
from layered_flux.models.lora import read_lora
from tests.layered_flux.conftest import MODEL, infer_yaml
from trainkeel import UserError

RECORD = json.loads((MODEL / "step_3.json").read_text())


def stock(rank=4, alpha=4.0):
    model = FluxTransformer2DModel.from_pretrained(MODEL / "base/transformer")
    model = lf.set_lora_into_transformer(model, rank, alpha, 0.0)
    model.layer_pe = torch.nn.Parameter(torch.zeros(1, 8, 1, 1, 32))
    return model, {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}


def output(model):
    generator = torch.Generator().manual_seed(0)
    x, text, pooled = (torch.randn(shape, generator=generator) for shape in ((1, 5, 64), (1, 3, 32), (1, 16)))
    return model(x, text, pooled, torch.ones(1), torch.ones(5, 3), torch.zeros(3, 3), torch.ones(1)).sample


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@given(st.lists(st.floats(-50, 300), min_size=4, max_size=4), st.integers(1, 16))
def test_a_snapped_box_is_the_cells_that_it_touches(values, cells):
    (x0, x1), (y0, y1) = sorted(values[:2]), sorted(values[2:])
    snapped = lf.quantize_box_16((x0, y0, x1, y1), 16 * cells)
    assert lf.quantize_box_16(snapped, 16 * cells) == snapped
    for near, far, low, high in ((x0, x1, *snapped[::2]), (y0, y1, *snapped[1::2])):
        touched = [cell for cell in range(0, 16 * cells, 16) if cell < far and near < cell + 16]
        assert (low, high) == ((touched[0], touched[-1] + 16) if touched else (low, low + 16))


@given(st.integers(0, 5000), st.integers(1, 5000), st.integers(1, 5000))
def test_scaling_is_exact(value, source, target):
    assert lf.scale_box_xyxy([value] * 4, source, target)[0] == min(int(Fraction(value * target, source)), target)


def test_load_config(tmp_path):
    (path := tmp_path / "a.yaml").write_text("lr: 1e-4\nname: café\nsizes: [1, 2]\n", "utf-16")
    assert lf.load_config(path) == {"lr": 1e-4, "name": "café", "sizes": [1, 2]}
    path.write_text("")
    assert lf.load_config(path) == {}


def test_the_original_checkpoint_restores_by_name():
    model, named = stock()
    order = RECORD["optimizer_parameter_order"]["transformer"]
    assert set(named) == set(order) and list(named) != order
    optimizer = torch.optim.Optimizer(named.values(), {})
    assert lf.load_checkpoint(model, None, optimizer, None, None, None, MODEL / "step_3") == 3
    draws = [random.random(), np.random.random(), torch.rand(1).item()]
    assert draws == pytest.approx([RECORD[f"next_{key}"] for key in ("python_random", "numpy_random", "torch_rand")])
    weights = load_file(MODEL / "step_3/transformer/pytorch_lora_weights.safetensors")
    weights["transformer.layer_pe"] = torch.load(MODEL / "step_3/layer_pe.pth")["layer_pe"]
    moments = torch.load(MODEL / "step_3/transformer/optimizer.bin")["state"]
    for index, name in enumerate(order):
        assert torch.equal(named[name], weights[f"transformer.{name}"])
        assert torch.equal(optimizer.state[named[name]]["exp_avg"], moments[index]["exp_avg"])


def test_a_checkpoint_with_alpha_unlike_rank_acts_the_same_wherever_it_is_loaded(tmp_path):
    def parts(alpha, order):
        model, named = stock(alpha=alpha)
        optimizer = torch.optim.AdamW(list(named.values())[::order], 1e-2)
        return model, None, optimizer, None, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), None

    def update(model, _, optimizer, __, scheduler, ___):
        optimizer.zero_grad()
        (output(model) - torch.rand(64)).square().mean().backward()
        optimizer.step()
        scheduler.step()

    first, second = parts(12.0, 1), parts(4.0, -1)
    update(*first)
    folder, saved = lf.save_checkpoint(*first, 7, tmp_path), output(first[0])
    update(*first)
    assert {x.scale for x in read_lora(folder / "transformer").values()} == {3.0}
    plain = FluxTransformer2DModel.from_pretrained(MODEL / "base/transformer")
    plain.load_lora_adapter(folder / "transformer", weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(output(plain), saved)
    assert lf.load_checkpoint(*second, folder) == 7
    update(*second)
    torch.testing.assert_close(output(second[0]), output(first[0]))


def test_missing_and_unmatched_parts_are_errors_that_change_nothing(tmp_path):
    folder = shutil.copytree(MODEL / "step_3", tmp_path / "step_3")
    model, named = stock()
    with pytest.raises(ValueError, match="where the model has"):
        lf.load_checkpoint(stock(rank=2)[0], None, None, None, None, None, folder)
    with pytest.raises(ValueError, match="differ at"):
        lf.load_checkpoint(None, model, None, None, None, None, folder)
    (folder / "random_states_0.pkl").unlink()
    assert lf.load_checkpoint(None, None, None, None, None, None, folder) == 0
    (folder / "layer_pe.pth").unlink()
    with pytest.raises(FileNotFoundError, match=r"layer_pe\.pth"):
        lf.load_checkpoint(model, None, None, None, None, None, folder)
    assert not any(p.any() for name, p in named.items() if "lora_B" in name)


class Nested:
    """What torch's own loader of storages would unpickle without a check."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickles_that_would_run_code_are_refused(tmp_path):
    folder, sign = shutil.copytree(MODEL / "step_3", tmp_path / "step_3"), tmp_path / "ran"
    for payload in (Runs(sign), Nested(pickle.dumps(Runs(sign)))):
        (folder / "random_states_0.pkl").write_bytes(pickle.dumps({"step": payload}))
        with pytest.raises(UserError, match=r"random_states_0\.pkl"):
            lf.load_checkpoint(None, None, None, None, None, None, folder)
    torch.save({"model": Runs(sign)}, tmp_path / "decoder.pt")
    with pytest.raises(UserError, match=r"decoder\.pt is refused"):
        lf.load_original(infer_yaml() | {"transp_vae_path": str(tmp_path / "decoder.pt")})
    assert not sign.exists()
