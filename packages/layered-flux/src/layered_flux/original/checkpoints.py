"""The original project's training checkpoints, `step_<n>/`, for users who keep their own training loop."""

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
from trainkeel.checkpoints import MANIFEST, find_damage, write_atomic_folder
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file
from trainkeel.torch import read_pickle, read_torch

LAYER_PE = "layer_pe.pth"
NAMES = "parameter_names"  # The key under which we add the parameters' names to an optimizer's state.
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
    """Write a checkpoint in the original's layout, atomically. A part that is None is left out.

    Call it on rank 0, as the original does, or on every rank to keep each rank's random state. Rank 0 writes the
    folder, and the others write `random_states_step_<step>_<rank>.pkl` beside it.

    Args:
        transformer: The backbone. Its LoRA and its `layer_pe` are saved.
        multiLayer_adater: The adapter, under the original's spelling. Its LoRA is saved.
        optimizer: The backbone's optimizer.
        optimizer_adapter: The adapter's optimizer.
        scheduler: The backbone's learning rate scheduler.
        scheduler_adapter: The adapter's learning rate scheduler.
        step: The step, which names the folder.
        save_dir: The folder that holds all checkpoints.

    Returns:
        The folder `save_dir/step_<step>`.

    Raises:
        UserError: If a model has no LoRA.
    """
    target, rank = Path(save_dir, f"step_{step}"), _rank()
    parts = _parts([transformer, multiLayer_adater], [optimizer, optimizer_adapter], [scheduler, scheduler_adapter])
    backbone = _unwrapped(transformer)
    if rank:
        with atomic_file(_random_file(target, rank)) as file:
            pickle.dump(_random_state(step), file, 4)
        return target

    def fill(folder: Path) -> None:
        for name, (model, its_optimizer, its_scheduler) in parts.items():
            (folder / name).mkdir()
            if model is not None:
                lora = lora_of(model)
                if not lora:
                    raise UserError(f"the {name} has no LoRA; add one with set_lora_into_transformer")
                write_lora(lora, folder / name)
            if its_optimizer is not None:
                names = _parameter_names(its_optimizer, model, backbone)
                state = its_optimizer.state_dict() | ({NAMES: names} if names else {})
                torch.save(state, folder / name / "optimizer.bin")
            if its_scheduler is not None:
                torch.save(its_scheduler.state_dict(), folder / name / "scheduler.bin")
        layer_pe = getattr(backbone, "layer_pe", None)
        if layer_pe is not None:
            torch.save({"layer_pe": layer_pe.detach().to("cpu", copy=True)}, folder / LAYER_PE)
        _random_file(folder, 0).write_bytes(pickle.dumps(_random_state(step), 4))

    write_atomic_folder(target, "layered-flux-step", fill)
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
    """Restore every part that is not None, and the random generators, from a checkpoint in the original's layout.

    All files are read and checked before anything is changed.

    Args:
        transformer: The backbone, which must already have its LoRA.
        multiLayer_adater: The adapter, under the original's spelling. It must already have its LoRA.
        optimizer: The backbone's optimizer. Its state is matched to the parameters by name.
        optimizer_adapter: The adapter's optimizer.
        scheduler: The backbone's learning rate scheduler.
        scheduler_adapter: The adapter's learning rate scheduler.
        ckpt_dir: A `step_<n>` folder.
        device: Ignored, since each tensor goes to its parameter's device. It is kept for the original's signature.

    Returns:
        The checkpoint's step, or 0 if it holds only weights.

    Raises:
        FileNotFoundError: If the folder, or the file of a part that is not None, is missing.
        UserError: If a file is damaged or does not fit its model or optimizer.
    """
    folder = Path(ckpt_dir)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a checkpoint folder")
    is_ours = (folder / MANIFEST).exists()
    if is_ours and (error := find_damage(folder)):
        raise UserError(f"{folder} is damaged: {error}")
    parts = _parts([transformer, multiLayer_adater], [optimizer, optimizer_adapter], [scheduler, scheduler_adapter])
    backbone = _unwrapped(transformer)

    # First collect the changes: weights to copy, LoRA scales to set, and state dicts to load.
    copies, scales, states = [], [], []
    for name, (model, its_optimizer, its_scheduler) in parts.items():
        if model is not None:
            path = _existing(folder / name / FILE)
            own, stored = lora_of(model), read_lora(path)
            if differing := own.keys() ^ stored.keys():
                raise UserError(f"{path} and the model's LoRA differ at {min(differing)}")
            for key, layer in lora_layers(model):
                copies += [(own[key].a, stored[key].a, path), (own[key].b, stored[key].b, path)]
                if is_ours:  # The original's files hold no alpha, so the model then keeps its own.
                    scales.append((layer, stored[key].scale))
        if its_optimizer is not None:
            path = _existing(folder / name / "optimizer.bin")
            names = _parameter_names(its_optimizer, model, backbone)
            states.append((its_optimizer, _by_name(read_torch(path), names, its_optimizer, path)))
        if its_scheduler is not None:
            states.append((its_scheduler, read_torch(_existing(folder / name / "scheduler.bin"))))
    layer_pe = getattr(backbone, "layer_pe", None)
    if layer_pe is not None:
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
    # Restoring rank 0's state everywhere would give all ranks the same noise.
    if files[0] == _random_file(folder, _rank()):
        _restore_random(generators)
    return int(generators["step"])


def read_layer_pe(path: Path) -> Tensor:
    """Read the slot embedding, [1, slots, 1, 1, width], from a layer_pe.pth."""
    stored = read_torch(path)
    layer_pe = stored.get("layer_pe") if isinstance(stored, dict) else None
    if not isinstance(layer_pe, Tensor) or layer_pe.ndim != 5:
        raise UserError(f"{path} holds no layer_pe [1, slots, 1, 1, width]")
    return layer_pe.detach()


def _parts(models: list[Any], optimizers: list[Any], schedulers: list[Any]) -> dict[str, tuple[Any, Any, Any]]:
    """Return the model, optimizer and scheduler that belong in each subfolder."""
    triples = zip(map(_unwrapped, models), optimizers, schedulers, strict=True)
    return dict(zip(("transformer", "adapter"), triples, strict=True))


def _unwrapped(model: Any) -> Any:
    """Remove the wrappers of data parallelism and of `torch.compile`."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return model


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; pass None for a part that you do not want to restore")
    return path


def _parameter_names(optimizer: Optimizer, *models: nn.Module | None) -> list[str]:
    """Return the names of the optimizer's parameters in its order, or an empty list if the models lack any."""
    known = {id(p): name for model in reversed(models) if model is not None for name, p in model.named_parameters()}
    found = [known.get(id(p), "").replace(".default", "") for group in optimizer.param_groups for p in group["params"]]
    return found if all(found) else []


def _by_name(state: dict[str, Any], names: Sequence[str], optimizer: Optimizer, path: Path) -> dict[str, Any]:
    """Renumber a stored optimizer state for an optimizer whose parameters have these names."""
    if not names:
        raise UserError(f"{path} is matched by name, so pass the model whose parameters its optimizer holds")
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    stored = state.get(NAMES)
    if stored is None:
        # The original lists layer_pe in both optimizers, while the user may have given it to only one.
        has_extra = len(numbers) == len(names) + 1 and "layer_pe" not in names
        stored = sorted([*names, "layer_pe"] if has_extra else names, key=_original_place)
    if len(stored) != len(numbers) or set(names) != set(stored) - ({"layer_pe"} - set(names)):
        raise UserError(f"{path} has the state of {len(numbers)} parameters, not of the optimizer's {len(names)}")
    if len(state["param_groups"]) != len(optimizer.param_groups):
        raise UserError(f"{path} has {len(state['param_groups'])} parameter groups, and the optimizer others")
    number_of, moments = dict(zip(stored, numbers, strict=True)), state["state"]
    renumbered = {new: moments[number_of[name]] for new, name in enumerate(names) if number_of[name] in moments}
    pairs = zip(state["param_groups"], optimizer.state_dict()["param_groups"], strict=True)
    return {"state": renumbered, "param_groups": [old | {"params": new["params"]} for old, new in pairs]}


def _original_place(name: str) -> tuple[int, int, int, str]:
    """Return a key that sorts parameter names into the order of the original's optimizer state."""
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
    saved = state.get("torch_cuda_manual_seed", [])
    on_gpus = [saved] if isinstance(saved, Tensor) else saved
    torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
