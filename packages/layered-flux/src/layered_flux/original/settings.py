"""Read the original project's YAML files."""

from pathlib import Path
from typing import Any

from trainkeel.config import infer_types, read_yaml
from trainkeel.io import PathLike


def load_config(path: PathLike) -> dict[str, Any]:
    """Read a YAML file, such as the original's `infer.yaml`.

    Args:
        path: The file, in any usual encoding.

    Returns:
        Its mapping, in which `1e-4` is a number. An empty file gives an empty dict.

    Raises:
        FileNotFoundError: If the file does not exist.
        UserError: If it is not valid YAML.
    """
    if not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist")
    return dict(infer_types(read_yaml(path)))
