"""The original's training checkpoints, `step_<n>/`, for those who keep their own loop."""

import os
import pickle
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layered_flux.models.lora import FILE, lora_layers, lora_of, read_lora, write_lora
from trainkeel.checkpoints import MANIFEST, find_damage, write_sealed
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file
from trainkeel.torch import read_pickle, read_torch

LAYER_PE, NAMES = "layer_pe.pth", "parameter_names"
# The order of a block's LoRA layers in the original's optimizer state. diffusers has since changed it.
ORDER = ("proj_out", "to_q", "to_k", "to_v", "add_k_proj", "add_v_proj", "add_q_proj", "to_out.0", "to_add_out")


def save_checkpoint(
    transformer: nn.Module | None,
    multiLayer_adater: nn.Module | None,
    optimizer: Optimizer | None,
    optimizer_adapter: Optimizer | None,
    scheduler: Any,
    scheduler_adapter: Any,
    step: int,
    save_dir: PathLike,
) -> Path:
    """Write `save_dir/step_<step>`, whole or not at all, and return it. A part that is None is left out.

    Call it on rank 0, as the original does, or on every rank to keep each one's random state: rank 0 writes the
    folder, and the others leave `random_states_step_<step>_<rank>.pkl` beside it.
    """
    target, rank = Path(save_dir, f"step_{step}"), _rank()
    parts = _parts(transformer, multiLayer_adater, optimizer, optimizer_adapter, scheduler, scheduler_adapter)
    if rank:
        with atomic_file(_random_file(target, rank)) as file:
            pickle.dump(_random_state(step), file, 4)
        return target

    def fill(folder: Path) -> None:
        for name, (model, its_optimizer, its_scheduler) in parts.items():
            (folder / name).mkdir()
            if model is not None:
                if not (lora := lora_of(model)):
                    raise UserError(f"the {name} has no LoRA; add one with set_lora_into_transformer")
                write_lora(lora, folder / name)
            if its_optimizer is not None:
                names = _parameter_names(its_optimizer, model, parts["transformer"][0])
                torch.save(
                    its_optimizer.state_dict() | ({NAMES: names} if names else {}), folder / name / "optimizer.bin"
                )
            if its_scheduler is not None:
                torch.save(its_scheduler.state_dict(), folder / name / "scheduler.bin")
        if (layer_pe := getattr(parts["transformer"][0], "layer_pe", None)) is not None:
            torch.save({"layer_pe": layer_pe.detach().to("cpu", copy=True)}, folder / LAYER_PE)
        (folder / "random_states_0.pkl").write_bytes(pickle.dumps(_random_state(step), 4))

    write_sealed(target, "layered-flux-step", fill)
    return target


def load_checkpoint(
    transformer: nn.Module | None,
    multiLayer_adater: nn.Module | None,
    optimizer: Optimizer | None,
    optimizer_adapter: Optimizer | None,
    scheduler: Any,
    scheduler_adapter: Any,
    ckpt_dir: PathLike,
    device: str | torch.device = "cuda",
) -> int:
    """Restore every part that is not None, and the random generators. Returns the step, or 0 for bare weights.

    Tensors go where their parameters are, whatever `device` says. Every file is read before anything changes.
    """
    folder = Path(ckpt_dir)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a checkpoint folder")
    if (folder / MANIFEST).exists() and (damage := find_damage(folder)):
        raise UserError(f"{folder} is damaged: {damage}")
    parts = _parts(transformer, multiLayer_adater, optimizer, optimizer_adapter, scheduler, scheduler_adapter)
    backbone, copies, scales, states = parts["transformer"][0], [], [], []
    for name, (model, its_optimizer, its_scheduler) in parts.items():
        if model is not None:
            path = _existing(folder / name / FILE)
            own, stored = lora_of(model), read_lora(path)
            if differing := own.keys() ^ stored.keys():
                raise UserError(f"{path} and the model's LoRA differ at {min(differing)}")
            for key, layer in lora_layers(model):
                copies += [(own[key].a, stored[key].a, path), (own[key].b, stored[key].b, path)]
                if (folder / MANIFEST).exists():  # The original's files hold no alpha, so the model keeps its own.
                    scales.append((layer, stored[key].scale))
        if its_optimizer is not None:
            path = _existing(folder / name / "optimizer.bin")
            names = _parameter_names(its_optimizer, model, backbone)
            states.append((its_optimizer, _by_name(read_torch(path), names, its_optimizer, path)))
        if its_scheduler is not None:
            states.append((its_scheduler, read_torch(_existing(folder / name / "scheduler.bin"))))
    if (layer_pe := getattr(backbone, "layer_pe", None)) is not None:
        copies.append((layer_pe, read_layer_pe(_existing(folder / LAYER_PE)), folder / LAYER_PE))
    for parameter, value, path in copies:
        if parameter.shape != value.shape:
            raise UserError(f"{path} holds a weight {list(value.shape)} where the model has {list(parameter.shape)}")
    files = [path for path in (_random_file(folder, _rank()), _random_file(folder, 0)) if path.exists()]
    generators = read_pickle(files[0]) if files else None

    for parameter, value, _ in copies:
        parameter.detach().copy_(value)
    for layer, scale in scales:
        layer.scaling["default"], layer.lora_alpha["default"] = scale, scale * layer.r["default"]
    for part, state in states:
        part.load_state_dict(state)
    if generators is None:
        return 0
    if files[0] == _random_file(folder, _rank()):  # With rank 0's state, all ranks would draw the same noise.
        _restore_random(generators)
    return int(generators["step"])


def read_layer_pe(path: Path) -> Tensor:
    stored = read_torch(path)
    layer_pe = stored.get("layer_pe") if isinstance(stored, dict) else None
    if not isinstance(layer_pe, Tensor) or layer_pe.ndim != 5:
        raise UserError(f"{path} holds no layer_pe [1, slots, 1, 1, width]")
    return layer_pe.detach()


def _parts(*six: Any) -> dict[str, tuple[Any, Any, Any]]:
    models = [_unwrapped(model) for model in six[:2]]
    return {name: (models[i], six[2 + i], six[4 + i]) for i, name in enumerate(("transformer", "adapter"))}


def _unwrapped(model: Any) -> Any:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return model


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; pass None for a part that you do not want to restore")
    return path


def _parameter_names(optimizer: Optimizer, *models: nn.Module | None) -> list[str]:
    """In the optimizer's order; empty if the models do not have all its parameters."""
    known = {id(p): name for model in reversed(models) if model is not None for name, p in model.named_parameters()}
    found = [known.get(id(p), "").replace(".default", "") for group in optimizer.param_groups for p in group["params"]]
    return found if all(found) else []


def _by_name(state: dict[str, Any], names: Sequence[str], optimizer: Optimizer, path: Path) -> dict[str, Any]:
    """The stored state, renumbered for an optimizer whose parameters have these names."""
    if not names:
        raise UserError(f"{path} is matched by name, so pass the model whose parameters its optimizer holds")
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    stored = state.get(NAMES)
    if stored is None:
        # The original lists layer_pe in both optimizers. It may have one owner here.
        shared = ["layer_pe"] * (len(numbers) == len(names) + 1 and "layer_pe" not in names)
        stored = sorted([*names, *shared], key=_original_place)
    if len(stored) != len(numbers) or set(names) != set(stored) - ({"layer_pe"} - set(names)):
        raise UserError(
            f"{path} has the state of {len(numbers)} parameters, which are not the optimizer's {len(names)}"
        )
    if len(state["param_groups"]) != len(optimizer.param_groups):
        raise UserError(f"{path} has {len(state['param_groups'])} parameter groups, and the optimizer others")
    number_of, position = dict(zip(stored, numbers, strict=True)), iter(range(len(names)))
    moments = {
        new: state["state"][number_of[name]] for new, name in enumerate(names) if number_of[name] in state["state"]
    }
    pairs = zip(state["param_groups"], optimizer.param_groups, strict=True)
    return {
        "state": moments,
        "param_groups": [old | {"params": [next(position) for _ in new["params"]]} for old, new in pairs],
    }


def _original_place(name: str) -> tuple[int, int, int, str]:
    found = re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(?:attn\.)?(.+)\.lora_([AB])\.weight", name)
    if found is None or found[3] not in ORDER:
        return 0, 0, 0, name
    return 2 if found[1] else 1, int(found[2]), ORDER.index(found[3]), found[4]


def _rank() -> int:
    return int(os.environ.get("RANK", "0"))


def _random_file(folder: Path, rank: int) -> Path:
    return folder.with_name(f"random_states_{folder.name}_{rank}.pkl") if rank else folder / "random_states_0.pkl"


def _random_state(step: int) -> dict[str, Any]:
    state = {"step": int(step), "random_state": random.getstate(), "numpy_random_seed": np.random.get_state()}
    on_gpus = {"torch_cuda_manual_seed": torch.cuda.get_rng_state_all()} if torch.cuda.is_initialized() else {}
    return state | {"torch_manual_seed": torch.get_rng_state()} | on_gpus


def _restore_random(state: dict[str, Any]) -> None:
    random.setstate(state["random_state"])
    np.random.set_state(state["numpy_random_seed"])
    torch.set_rng_state(state["torch_manual_seed"])
    on_gpus = state.get("torch_cuda_manual_seed", [])
    for index, one in enumerate(([on_gpus] if isinstance(on_gpus, Tensor) else on_gpus)[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(one, index)
