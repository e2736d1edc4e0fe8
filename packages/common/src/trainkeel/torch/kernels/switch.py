"""The one switch for all hand-tuned fast paths."""

from functools import cache

import torch

from trainkeel.config.fast_paths import fast_paths_enabled


def use_fast_path(*private_operators: str) -> bool:
    """Say whether a fast path may run instead of its plain form.

    Setting the environment variable `TRAINKEEL_FAST_PATHS` to 0 turns all fast paths off.

    Args:
        private_operators: The operators that the fast path calls and that another version of torch may lack,
            named as under `torch.ops`, such as "mkldnn._linear_pointwise".

    Returns:
        False if fast paths are turned off, or if one of the operators is missing.
    """
    return fast_paths_enabled() and all(_has_operator(name) for name in private_operators)


@cache
def is_amd_with_avx512() -> bool:
    """Say whether this is an AMD CPU with AVX-512, on which oneDNN outruns torch's default libraries.

    Older releases of torch cannot name the CPU, and so take the plain forms.
    """
    if not (hasattr(torch.cpu, "get_capabilities") and torch.backends.mkldnn.is_available()):
        return False
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _has_operator(name: str) -> bool:
    namespace, operator = name.split(".")
    return hasattr(getattr(torch.ops, namespace), operator)
