"""Named configs that ship with a package."""

from pathlib import Path
from typing import Any

from trainkeel.config.yaml_text import read_yaml
from trainkeel.errors import UserError, suggestion


class Presets:
    """The named configs that ship with a package.

    Args:
        folder: Holds a NAME.yaml for each preset, with a line `about`, a section for each command, and optionally
            `extends: OTHER`. A file whose name starts with an underscore can only be extended.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> dict[str, str]:
        """List the presets.

        Returns:
            Each preset's one-line description, by name.
        """
        paths = sorted(self.folder.glob("[!_]*.yaml"), key=lambda path: path.stem)
        return {path.stem: read_yaml(path)["about"] for path in paths}

    def layers(self, name: str | None, section: str) -> list[dict[str, Any]]:
        """Read what a preset sets for one command.

        Args:
            name: The preset, or None for no preset.
            section: The command's section, such as "train".

        Returns:
            Sources for `load_config`: first the presets that it extends, then the preset itself.

        Raises:
            UserError: If there is no such preset.
        """
        known = [path.stem for path in sorted(self.folder.glob("[!_]*.yaml"))]
        if name is not None and name not in known:
            raise UserError(f"unknown preset {name}; {suggestion(name, known)}")
        layers = []
        while name:
            preset = read_yaml(self.folder / f"{name}.yaml")
            layers.append(preset.get(section, {}))
            name = preset.get("extends")
        return layers[::-1]
