"""World-model agents: DreamerV3 and R2-Dreamer."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
