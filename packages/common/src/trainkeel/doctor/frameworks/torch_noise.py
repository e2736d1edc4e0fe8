"""Makes torch draw the same noise on every device, whose own generators give different numbers for one seed."""

import importlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from trainkeel.seeding import derive_seed

torch: Any = importlib.import_module("torch")
# Each function's twin that draws on the CPU. Dropout draws inside its kernel, so plans turn it off.
DRAWS = {
    torch.rand: torch.rand,
    torch.rand_like: torch.rand,
    torch.randn: torch.randn,
    torch.randn_like: torch.randn,
    torch.randint: torch.randint,
}


class SharedNoise(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Overwrites each draw with one from the CPU that depends only on its shape and on how many such came before."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})  # The real call comes first, so that a misplaced generator fails.
        if (draw := DRAWS.get(function)) is None:
            return result
        name = f"{draw.__name__} {tuple(result.shape)}"
        self._counts[name] += 1
        options = {"generator": torch.Generator().manual_seed(derive_seed(name, self._counts[name])), "device": "cpu"}
        if draw is torch.randint:
            limits = {key: value for key, value in (kwargs or {}).items() if key in ("low", "high", "size")}
            noise = draw(*args, **limits, **options)
        else:
            noise = draw(result.shape, dtype=torch.float32, **options)
        result.detach().copy_(noise)
        return result
