"""The `synth` command: write generated designs as sample folders."""

import shutil
from typing import Any

from layered_flux.config import input_paths, train_config
from layered_flux.designs.pictures import write_png
from layered_flux.designs.sheets import design_rows
from layered_flux.formats.samples import LISTING, METADATA, write_sample
from layered_flux.synthesis.generator import DesignGenerator
from trainkeel.config import Overrides, Sources, named_keys
from trainkeel.errors import UserError
from trainkeel.io import PathLike, atomic_file, check_output, read_json, temporary_beside, write_json
from trainkeel.logs import Progress
from trainkeel.scopes import restores_settings
from trainkeel.vision.sources import is_ignored

MARK = "synth.json"  # This file records which generator settings filled the folder.
VERSION = 1


@restores_settings
def synth(
    out: PathLike,
    *,
    n: int | None = None,
    start: int = 0,
    preset: str | None = None,
    config: Sources = (),
    overrides: Overrides = (),
    sheet: PathLike | None = None,
) -> dict[str, Any]:
    """Write generated designs as sample folders. Designs that `out` already holds are skipped.

    Args:
        out: The folder to write into.
        n: The number of designs. The default is `synth.count`.
        start: The index of the first design.
        preset: Generate the kind of design that this preset trains on.
        config: One or more YAML files, mappings or `TrainConfig`s. Later ones win.
        overrides: Changes to `synth.` keys, such as `["synth.size=512"]`.
        sheet: A .png file in which to show the first few designs.

    Returns:
        The output `path`, and the numbers of designs `written` and `skipped`.

    Raises:
        UserError: If a setting is invalid, or `out` holds other files or designs made with other settings.

    Example:
        >>> synth("designs", n=2)["written"]
        2
        >>> synth("designs", n=3)["skipped"]
        2
    """
    settings = train_config(preset, config, overrides)
    if idle := sorted(key for key in named_keys(overrides) if not key.startswith("synth.")):
        raise UserError(f"{idle[0]} has no effect on synth; only synth. keys have")
    n = settings.synth.count if n is None else n
    if n < 1 or start < 0:
        raise UserError(f"--count must be at least 1 and --first at least 0, got {n} and {start}")
    inputs = input_paths(settings)
    out = check_output(out, folder=True, inputs=inputs)
    sheet = sheet and check_output(sheet, ".png", inputs=inputs)
    generator = DesignGenerator(settings.synth, settings.model.size)
    mark = {"format": "layered-flux-synth", "version": VERSION, "generator": generator.recipe}
    if (out / MARK).exists() and read_json(out / MARK) != mark:
        raise UserError(f"{out} holds designs of other settings or files; choose another --out")
    if out.exists() and not (out / MARK).exists() and any(not is_ignored(path.name) for path in out.iterdir()):
        raise UserError(f"{out} is not empty; choose another --out")
    write_json(out / MARK, mark)

    written = 0
    with Progress(out.name, n, unit="designs") as progress:
        for done, index in enumerate(range(start, start + n), 1):
            target = out / f"sample_{index:06d}"
            if not target.exists():
                # The folder is renamed once it is complete, so a killed command leaves no partial sample.
                folder = temporary_beside(target)
                folder.mkdir()
                try:
                    write_sample(generator[index], folder)
                    folder.rename(target)
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                written += 1
            progress.update(done)
    with atomic_file(out / LISTING) as file:
        for path in sorted(out.glob(f"sample_*/{METADATA}")):
            file.write(path.read_bytes().replace(b"\n", b"").replace(b"\r", b"") + b"\n")
    if sheet:
        with atomic_file(sheet) as file:
            write_png(file, design_rows([generator[index] for index in range(start, start + min(n, 8))]))
    return {"path": out, "written": written, "skipped": n - written}
