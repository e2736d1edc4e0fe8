"""Deciding whether the fast loops still compute the model that the plain code defines.

The fast loops read the weights and call none of the layers, so they would ignore a change to the model. Training
therefore takes the plain loops, with a warning, after any of these:

- an edit to the source of the RSSM or of its layers (comments and docstrings do not count);
- a subclass, or a layer of another class;
- a method that was replaced on a class or on an instance, or a hook.

To make a changed model fast again, mirror the change in `posterior.py` and `rollout.py`. Then run
`tests/rl_tools/models/test_fast_paths.py`, which compares the two forms and reports the new `SOURCE_CHECKSUM`.
"""

import inspect
import logging
import re
import zlib
from functools import cache
from types import CodeType

import torch
from torch import Tensor, nn

from rl_tools.models import layers, noise, rssm
from rl_tools.models.heads import Actor
from trainkeel.torch.kernels import Linear, use_fast_path

log = logging.getLogger(__name__)
SOURCE_CHECKSUM = 5551448
COPIED_CLASSES = (rssm.RSSM, layers.Layer, layers.NormAct, layers.Head, layers.BlockLinear)
KNOWN_CLASSES = {*COPIED_CLASSES, Actor, Linear, nn.Sequential, nn.ModuleList}
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def can_replace(model: rssm.RSSM, *others: nn.Module) -> bool:
    """Say whether a fast loop may stand in for the plain code of the RSSM and of the other networks that it runs."""
    if not (model.allow_fast_loops and use_fast_path()) or len(model.hidden) > 1 or len(model.posterior.mlp) > 1:
        return False
    modules = [module for network in (model, *others) for module in network.modules()]
    if any(map(_is_customised, modules)) or source_checksum() != SOURCE_CHECKSUM:
        _warn_once()
        return False
    return True


def is_autocast(x: Tensor) -> bool:
    """Say whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def source_checksum() -> int | None:
    """Return a checksum of the code that the fast loops copy, or None if its source is not available."""
    methods = [method for cls in COPIED_CLASSES for method in vars(cls).values() if callable(method)]
    # `sample_one_hot` and `by_block` are looked up in `rssm`, so that rebinding either name there is noticed.
    functions = [vars(rssm).get("sample_one_hot"), vars(rssm).get("by_block"), noise.log_unimix, noise.one_hot_max]
    return _checksum(*(getattr(function, "__code__", None) for function in [*methods, *functions, Actor.forward]))


@cache
def _checksum(*functions: CodeType) -> int | None:
    try:
        source = "".join(inspect.getsource(code) for code in functions if code.co_name != "__annotate__")
    except (AttributeError, OSError):
        return None
    return zlib.crc32(re.sub(r'\s*""".*?"""|\s*#[^\n]*', "", source, flags=re.DOTALL).encode())


def _is_customised(module: nn.Module) -> bool:
    has_hook = any(getattr(module, name, None) for name in HOOKS)
    return type(module) not in KNOWN_CLASSES or has_hook or any(map(callable, vars(module).values()))


@cache
def _warn_once() -> None:
    log.warning("the RSSM or the actor has been changed, so training uses their plain loops, which are slower")
