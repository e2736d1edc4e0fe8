"""The training core: config, run folder, loop, logging, seeding and checkpoints, for any framework."""

import lazy_loader

# __init__.pyi lists the public names. Each loads on first use, so that `--help` waits for no heavy import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
