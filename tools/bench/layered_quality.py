"""What layered-flux's presets reach, beside the baselines. The runs stay in runs/bench."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

import layered_flux as lf
from layered_flux.formats.digests import file_digest
from layered_flux.models.codecs import slot_pixels
from layered_flux.stored import new_model
from tools.bench.harness import RUNS, Row, train_afresh
from trainkeel.errors import UserError
from trainkeel.vision.formats.pictures import open_picture

CLIP_ART = Path("/usr/share/openclipart/png")  # Debian's openclipart-png.
UNSEEN = ("animals", "buildings", "food", "plants", "tools", "transportation")
MAX_PIXELS = 2**21  # Larger pieces only take long to decode.
SHOWN = ("Mask IoU", "Layer PSNR", "Layer SSIM", "Composite PSNR")


def _train(preset: str, *overrides: str) -> tuple[Path, Row]:
    """Train a preset. Return the run folder, and the time that the command took."""
    out = RUNS / f"layered-{preset}"
    return out, train_afresh("layered_flux", out, "train", "--preset", preset, *overrides)


def _beside_baselines(scores: dict[str, Any], minutes: Row) -> list[Row]:
    methods = {"model": scores, **scores["baselines"]}
    rows: list[Row] = [{"method": name, **{key: found[key] for key in SHOWN}} for name, found in methods.items()]
    return [rows[0] | minutes, *rows[1:]]


def layered_cpu() -> list[Row]:
    out, minutes = _train("cpu")
    return _beside_baselines(lf.evaluate_model(out, overrides=["eval.test_designs=500"]), minutes)


def split_clip_art(folder: Path) -> tuple[Path, Path]:
    """Link the clip art into one folder for training and one of unseen categories, and return both.

    A file that is in both is kept among the unseen ones only.
    """
    if not CLIP_ART.is_dir():
        raise SystemExit(f"{CLIP_ART} is missing; install Debian's openclipart-png")
    shutil.rmtree(folder, ignore_errors=True)
    pieces = sorted(CLIP_ART.rglob("*.png"), key=lambda path: (path.relative_to(CLIP_ART).parts[0] not in UNSEEN, path))
    seen = set()
    for path in pieces:
        try:
            with path.open("rb") as file:
                width, height = open_picture(file, str(path)).size
        except UserError:  # Past the limit of pixels.
            continue
        if width * height <= MAX_PIXELS and (digest := file_digest(path)) not in seen:
            seen.add(digest)
            name = path.relative_to(CLIP_ART)
            link = folder / ("unseen" if name.parts[0] in UNSEEN else "train") / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    return folder / "train", folder / "unseen"


def layered_clip_art() -> list[Row]:
    train, unseen = split_clip_art(RUNS / "clip-art")
    out, minutes = _train("cpu-art", f"synth.art={train}")
    designs = RUNS / "clip-art" / "designs"
    lf.synth(designs, n=500, preset="cpu-art", overrides=[f"synth.art={unseen}", "synth.seed=1"])
    pieces = {f"pieces, {folder.name}": sum(1 for _ in folder.rglob("*.png")) for folder in (train, unseen)}
    return _beside_baselines(lf.evaluate_model(out, overrides=[f"data.source={designs}"]), minutes | pieces)


def latent_error(model: lf.LayeredFlux, designs: list[lf.Design]) -> float:
    """Return the mean squared distance of sampled latents from the true ones, inside the boxes."""
    errors = []
    for design in designs:
        condition = model.condition(design.image, [(0, 0, *design.size)] * 2 + design.boxes, design.caption)
        true = model.encode(slot_pixels(design))
        sampled = model.sample(torch.randn(true.shape, generator=torch.Generator().manual_seed(0)), condition)
        errors.append(condition.layout.pack(sampled - true).square().mean().item())
    return sum(errors) / len(errors)


def layered_lora() -> list[Row]:
    out, minutes = _train("tiny-lora", "run.steps=400", "optimizer.cooldown=0.5", "run.save_every=0")
    config = lf.train_config("tiny-lora")
    designs = list(lf.DesignGenerator(config.synth, config.model.size))
    before = new_model(config, torch.device("cpu"), torch.float32)
    latents = [before.example(design)["tokens"] for design in designs]
    with tempfile.TemporaryDirectory() as folder:
        after = lf.load_model(lf.export(out, Path(folder, "export")))
    assert isinstance(after, lf.LayeredFlux)
    errors = {"latent error before": latent_error(before, designs), "after": latent_error(after, designs)}
    return [errors | {"of the best constant token": torch.cat(latents).var(0, correction=0).mean().item()} | minutes]
