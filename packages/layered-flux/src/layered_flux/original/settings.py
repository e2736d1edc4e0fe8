"""The original's YAML files."""

from pathlib import Path
from typing import Any

from trainkeel.config import guess, read_yaml
from trainkeel.io import PathLike


def load_config(path: PathLike) -> dict[str, Any]:
    """A YAML file as a dict, in which `1e-4` is a number."""
    if not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist")
    return dict(guess(read_yaml(path)))
