"""Named configs that ship with a package."""

from pathlib import Path
from typing import Any

from trainkeel.config.yaml_text import read_yaml
from trainkeel.errors import UserError, suggestion


class Presets:
    """A folder of NAME.yaml files, each with `about`, one section per command and perhaps `extends: OTHER`.

    Files whose names start with an underscore can only be extended.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> dict[str, str]:
        paths = sorted(self.folder.glob("[!_]*.yaml"), key=lambda path: path.stem)
        return {path.stem: read_yaml(path)["about"] for path in paths}

    def layers(self, name: str | None, section: str) -> list[dict[str, Any]]:
        """What a preset sets for one command, the base first, for `load_config`."""
        known = [path.stem for path in sorted(self.folder.glob("[!_]*.yaml"))]
        if name is not None and name not in known:
            raise UserError(f"unknown preset {name}; {suggestion(name, known)}")
        layers = []
        while name:
            preset = read_yaml(self.folder / f"{name}.yaml")
            layers.append(preset.get(section, {}))
            name = preset.get("extends")
        return layers[::-1]
