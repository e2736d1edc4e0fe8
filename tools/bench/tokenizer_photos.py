"""What tokenizer-train's preset cpu-photos reaches on whole photos, and how the quantizers compare."""

import io
import multiprocessing
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import skimage.data
import torch

import tokenizer_train as tt
from tokenizer_train.models.config import TokenizerConfig
from tokenizer_train.models.other_quantizers import make_quantizer
from tokenizer_train.models.quantizer import nearest_codes
from tools.bench.harness import PEERS, RUNS, Row, Setup, race, train_afresh, use_peer

PACKAGES = ("mate-backgrounds", "lomiri-wallpapers-16.04")  # Debian's wallpapers, of which 24 are used.
TEST_PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")
TILE = 64  # The preset's data.image_size.


def training_photos() -> Path:
    """Return a folder of the wallpapers, shrunk to about the size and sharpness of the test photos."""
    folder, unpacked = RUNS / "photos", PEERS / "wallpapers"
    if not unpacked.exists():
        unpacked.mkdir(parents=True)
        subprocess.run(["apt-get", "download", *PACKAGES], cwd=unpacked, check=True)
        for package in unpacked.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, unpacked], check=True)
    folder.mkdir(parents=True, exist_ok=True)
    for file in unpacked.rglob("*.jpg"):
        is_photo = file.parent.name == "nature" or ("_by_" in file.name and "Nerlich" not in file.name)
        if is_photo and not (target := folder / f"{file.stem}.png").exists():
            picture = PIL.Image.open(file).convert("RGB")
            picture.thumbnail((640, 640), PIL.Image.Resampling.LANCZOS)
            picture.save(target)
    return folder


def _psnr(a: np.ndarray, b: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((a.astype(float) - b) ** 2)))


def _patches(picture: np.ndarray, side: int) -> torch.Tensor:
    padded = np.pad(picture, [(0, -picture.shape[0] % side), (0, -picture.shape[1] % side), (0, 0)], mode="edge")
    return torch.tensor(padded).float().unfold(0, side, side).unfold(1, side, side).flatten(2)  # [rows, columns, width]


def _nearest(x: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    extended = torch.cat([centres, -0.5 * centres.square().sum(1, keepdim=True)], 1)
    return nearest_codes(torch.nn.functional.pad(x, (0, 1), value=1), extended)


def _k_means(photos: list[np.ndarray], side: int, iterations: int) -> torch.Tensor:
    """Return 2^(side²) centres, which is 1 bit a pixel, by Lloyd's algorithm on the patches of the photos."""
    x = torch.cat([_patches(photo, side).flatten(0, 1) for photo in photos]) - 128
    centres = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: 2 ** (side * side)]]
    for _ in range(iterations):
        ids = _nearest(x, centres)
        counts = torch.bincount(ids, minlength=len(centres))[:, None]
        centres = torch.where(counts > 0, torch.zeros_like(centres).index_add_(0, ids, x) / counts, centres)
    return centres


def _k_means_psnr(picture: np.ndarray, centres: torch.Tensor, side: int) -> float:
    x = _patches(picture, side).flatten(0, 1) - 128
    return _psnr(x.numpy(), centres[_nearest(x, centres)].numpy())


def _jpeg_psnr(picture: np.ndarray, bits_per_pixel: float) -> float:
    """Return the PSNR of the best JPEG that is no larger, with optimised Huffman tables."""
    for quality in range(95, 0, -1):
        PIL.Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if 8 * file.tell() <= bits_per_pixel * picture[..., 0].size:
            break
    return _psnr(picture, np.asarray(PIL.Image.open(file)))


def _border_errors(picture: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """Return the mean squared errors on the two lines of pixels beside tile borders, and beside other patch borders.

    Tiles start every half tile and hand their codes over midway, so every quarter tile is a border.
    """
    errors = ((picture.astype(float) - decoded) ** 2).mean(2)
    found = []
    for line in (errors.mean(0), errors.mean(1)):
        at = np.arange(1, len(line) + 1)
        on_tile, on_patch = at % (TILE // 4) < 2, at % 4 < 2
        found.append([line[on_tile].mean(), line[on_patch & ~on_tile].mean()])
    return np.asarray(np.mean(found, 0))


def tokenizer_photos() -> list[Row]:
    run, photos = RUNS / "cpu-photos", training_photos()
    minutes = train_afresh("tokenizer_train", run, "train", "--preset", "cpu-photos", f"data.source={photos}")
    return [{"photo": "training", **minutes}, *score_photos(run, photos)]


def score_photos(run: Path, photos: Path) -> list[Row]:
    """Score a trained tokenizer beside k-means on 3 × 3 and 4 × 4 patches, whichever is better, and beside JPEG."""
    test, decoded = RUNS / "test-photos", RUNS / "test-photos-decoded"
    shutil.rmtree(decoded, ignore_errors=True)
    test.mkdir(exist_ok=True)
    pictures = {name: getattr(skimage.data, name)() for name in TEST_PHOTOS}
    for name, picture in pictures.items():
        PIL.Image.fromarray(picture).save(test / f"{name}.png")
    rate = tt.reconstruct(run, decoded, source=test, full_size=True, checkpoint="last")["bits_per_pixel"]
    training = [np.asarray(PIL.Image.open(file)) for file in sorted(photos.iterdir())]
    centres = {3: _k_means(training, 3, 20), 4: _k_means(training, 4, 2)}
    rows: list[Row] = []
    for name, picture in pictures.items():
        ours = np.asarray(PIL.Image.open(decoded / f"{name}.png"))
        baseline = max(_k_means_psnr(picture, found, side) for side, found in centres.items())
        on_borders, elsewhere = _border_errors(picture, ours)
        scores = {"ours, dB": _psnr(picture, ours), "k-means, dB": baseline, "JPEG, dB": _jpeg_psnr(picture, 1)}
        rows.append({"photo": name, **scores, "border error": float(on_borders / elsewhere)})
    mean = {key: float(np.mean([row[key] for row in rows])) for key in list(rows[0])[1:]}
    return [*rows, {"photo": "mean", **mean, "bits a pixel": rate}, _large_photo(run, pictures["coffee"])]


def _large_photo(run: Path, picture: np.ndarray) -> Row:
    large, out = RUNS / "large.jpg", RUNS / "large-decoded"
    shutil.rmtree(out, ignore_errors=True)
    PIL.Image.fromarray(picture).resize((4000, 3000)).save(large)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"photo": "12 megapixels", **pool.submit(_reconstruct_alone, run, large, out).result()}


def _reconstruct_alone(run: Path, source: Path, out: Path) -> Row:
    """Return the peak memory of this new process. getrusage would include that of its parent."""
    tt.reconstruct(run, out, source=source, full_size=True)
    kibibytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"GB": kibibytes * 1024 / 1e9, "CPU minutes": time.process_time() / 60}


QUANTIZERS = {
    "vq, with restarts": [],
    "fsq": ["model.quantizer=fsq"],
    "bsq": ["model.quantizer=bsq"],
    "residual, 2 × 16 codes, with restarts": [
        "model.quantizer=residual",
        "model.codebook_size=16",
        "model.codes_per_patch=2",
    ],
}


def _steps_within(seconds: float, run: Path, keys: list[str]) -> int:
    """Return how many steps take that much CPU time. The difference of two short runs leaves their start-up out."""
    times = []
    for steps in (5, 5, 105):  # The first run also pays for imports.
        shutil.rmtree(run, ignore_errors=True)
        began = time.process_time()
        tt.train(run, preset="cpu", overrides=[f"run.steps={steps}", "data.eval_fraction=0.001", *keys])
        times.append(time.process_time() - began)
    return round(seconds * 100 / (times[2] - times[1]))


def quantizer_table() -> list[Row]:
    """Train the preset cpu with 8 bits for each patch, for as many steps as fit into 80 CPU seconds."""
    rows = []
    for number, (name, keys) in enumerate(QUANTIZERS.items()):
        run = RUNS / f"quantizer-{number}"
        steps = _steps_within(80, run, keys)
        minutes = train_afresh("tokenizer_train", run, "train", "--preset", "cpu", f"run.steps={steps}", *keys)
        scores = tt.evaluate(run, checkpoint="last")
        found = {"PSNR": f"{scores['psnr']:.2f}", "codes in use": scores["codebook_usage"]}
        rows.append({"quantizer": name, "steps": steps, "CPU minutes": minutes["CPU minutes"], **found})
    return rows


def _quantizing(kind: str, ours: bool) -> Setup:
    """Project and quantize 2,048 vectors of width 256 to 4,096 codes, with the backward pass."""

    def setup() -> object:
        x = torch.randn(8, 256, 256, requires_grad=True)
        if ours:
            module = make_quantizer(TokenizerConfig(quantizer=kind, codebook_size=4096), 256)
            return lambda: ((result := module(x)).codes.sum() + result.loss).backward()
        use_peer(
            "vector-quantize", "vector-quantize-pytorch==1.34.*", "einx", "loguru", "frozendict", "torch-einops-utils"
        )
        from vector_quantize_pytorch import FSQ, LFQ

        # The peer's own projection also projects back, so it gets the same single layer as ours.
        project = torch.nn.Linear(256, 6 if kind == "fsq" else 12)
        peer = FSQ([4] * 6) if kind == "fsq" else LFQ(codebook_size=4096, spherical=True)
        return lambda: ((result := peer(project(x)))[0].sum() + sum(result[2:])).backward()

    return setup  # type: ignore[return-value]


def scalar_quantizers() -> list[Row]:
    peer = "vector-quantize-pytorch 1.34"
    return [
        {"case": kind, "peer": peer, **race(_quantizing(kind, True), _quantizing(kind, False), repeats=9), "target": 1}
        for kind in ("fsq", "bsq")
    ]
