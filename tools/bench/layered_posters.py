"""The built-in poster splitter: its time beside SAM 2.1's, and its memory on a print-size poster."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import layered_flux as lf
from tools.bench.harness import Row
from trainkeel.io.atomic import write_json

EXAMPLE = Path(__file__).parents[2] / "examples" / "poster.jpg"
SAM = "facebook/sam2.1-hiera-tiny"


def _cpu_seconds(work: Callable[[int], object], repeats: int = 3) -> float:
    """Return the median CPU time of some calls after a warm-up. Each call is given its number."""
    seconds = []
    for number in range(repeats + 1):
        began = time.process_time()
        work(number)
        seconds.append(time.process_time() - began)
    return statistics.median(seconds[1:])


def _sam(boxes: list[list[int]]) -> Callable[[int], object]:
    """Return a function that computes SAM's masks for the boxes, at the picture's size.

    The picture is prepared here, because SAM's own processor needs torchvision.
    """
    from transformers import Sam2Model

    model, picture = Sam2Model.from_pretrained(SAM).eval(), Image.open(EXAMPLE)
    pixels = torch.from_numpy(np.array(picture.resize((1024, 1024)))).permute(2, 0, 1)[None] / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / 0.226
    prompts = torch.tensor([boxes]) * 1024 / torch.tensor(picture.size).repeat(2)

    @torch.inference_mode()
    def segment(number: int) -> object:
        masks = model(pixel_values=pixels, input_boxes=prompts, multimask_output=False).pred_masks[0]
        return torch.nn.functional.interpolate(masks, picture.size[::-1], mode="bilinear") > 0

    return segment


def poster_time() -> list[Row]:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    boxes = [list(box) for box, _ in lf.load_splitter().find_boxes(EXAMPLE)]
    with tempfile.TemporaryDirectory() as folder:
        given = _cpu_seconds(lambda number: lf.decompose(EXAMPLE, out=f"{folder}/given{number}", boxes=boxes))
        found = _cpu_seconds(lambda number: lf.decompose(EXAMPLE, out=f"{folder}/found{number}"))
    sam = _cpu_seconds(_sam(boxes))
    cases = [
        (f"with {len(boxes)} boxes", "a budget of 3 s", given, 3.0),
        ("without boxes", "a budget of 5 s", found, 5.0),
        (f"with {len(boxes)} boxes", "SAM 2.1 tiny", given, sam),
    ]
    return [
        {"case": case, "peer": peer, "ours, CPU s": ours, "peer, CPU s": theirs, "ratio": theirs / ours, "target": 1}
        for case, peer, ours, theirs in cases
    ]


def _print_poster(folder: Path) -> None:
    """Write a 3000 × 4000 poster with 40 boxes: one large panel, and 13 discs with a label and a line of text each."""
    noise = np.random.default_rng(0).integers(256, size=(80, 60, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((3000, 4000), Image.Resampling.BICUBIC)
    draw, boxes = ImageDraw.Draw(picture), [[100.0, 100.0, 2900.0, 3900.0]]
    draw.rounded_rectangle(boxes[0], 120, "#fdf3dd")
    for index in range(13):
        x, y = 250 + index % 3 * 880, 200 + index // 3 * 730
        disc, label, font = [x, y, x + 600, y + 600], [x, y + 450, x + 760, y + 640], ImageFont.load_default(110)
        draw.ellipse(disc, (20 * index, 110, 160))
        draw.rounded_rectangle(label, 40, "#b23a20")
        draw.text((x + 90, y + 480), f"Number {index + 1}", "white", font)
        boxes += [[*disc], [*label], list(draw.textbbox((x + 90, y + 480), f"Number {index + 1}", font))]
    picture.save(folder / "poster.jpg", quality=90)
    write_json(folder / "boxes.json", boxes)


def poster_memory() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        _print_poster(Path(folder))
        code = (
            "import layered_flux as lf, time;"
            "lf.decompose('poster.jpg', out='results', boxes='boxes.json', formats='png,psd,ora,svg');"
            "print(time.process_time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        output = subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    seconds, kibibytes = map(float, output.split())
    megabytes = kibibytes * 1024 / 1e6
    row = {"case": "3000 × 4000, 40 boxes, all formats", "peer": "a budget of 2,000 MB", "CPU s": seconds}
    return [row | {"peak, MB": megabytes, "ratio": 2000 / megabytes, "target": 1}]
