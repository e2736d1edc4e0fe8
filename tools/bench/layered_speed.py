"""layered-flux's cache, sampling step and loader, on a FLUX with random weights."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import layered_flux as lf
from layered_flux.data.sources import open_data
from layered_flux.training.trainer import LayerTrainer
from tools.bench.flux import stock, with_text, write_flux
from tools.bench.harness import Row, device, peak_megabytes, race
from trainkeel.torch import Runtime


def layered_cache() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        paths, steps = list(write_flux(Path(name), 3, 2, 4).values()), []
        for cache in (True, False):
            keys: dict[str, Any] = {
                "base": dict(zip(("flux", "adapter", "decoder"), paths, strict=False)),
                "data.cache": cache,
            }
            keys |= {"model.size": 256, "model.text_length": 128, "synth.count": 7, "batch_size": 1, "accumulation": 1}
            config = lf.train_config("cld", keys, {"lora": {"rank": 16, "alpha": 16}, "eval.designs": 0})
            trainer = LayerTrainer(config, *open_data(config), Runtime(config.run))
            with_text(trainer.model)
            trainer.prepare(Path(name, "run"))
            numbers = iter(range(1, 8))  # Each design is used once, so that no prompt is encoded already.
            steps.append(partial(lambda trainer, numbers: trainer.step(next(numbers)), trainer, numbers))
        return [{"case": "a training step with the cache", "peer": "without", **race(steps[0], steps[1]), "target": 1}]


def layered_sampling() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        model = with_text(lf.load_original(write_flux(Path(name), 3, 2, 4), device=device()))
        peer = stock.FluxTransformer2DModel.from_pretrained(Path(name, "transformer")).to(device())
        design = lf.DesignGenerator(lf.SynthConfig(), 256)[0]
        boxes = [(0, 0, 256, 256)] * 2 + design.boxes
        condition = model.condition(design.image, boxes, design.caption, max_sequence_length=128)
        model.network.adapter, noise = None, torch.randn(len(boxes), 16, 32, 32, device=device())
        tokens, inputs = condition.layout.pack(noise)[None], condition.inputs
        assert inputs.text is not None
        given = tokens, *inputs.text, torch.ones(1), inputs.ids[0].float(), torch.zeros(128, 3), torch.tensor([4.0])
        arguments = tuple(x.to(device()) for x in given)

        def ours() -> torch.Tensor:
            return model.sample(noise, condition, steps=1, true_cfg=1)

        @torch.no_grad()
        def theirs() -> Any:
            return tokens - peer(*arguments).sample

        torch.testing.assert_close(condition.layout.pack(ours()), theirs()[0], atol=1e-3, rtol=1e-3)
        row = {"case": f"a sampling step on {tokens.shape[1]} + 128 tokens", "peer": f"diffusers {stock.__version__}"}
        return [row | race(ours, theirs, repeats=15) | {"target": 1 / 1.05}]


def _loading(config: dict[str, str], dtype: torch.dtype) -> Callable[[], object]:
    return partial(lf.load_original, config, dtype=dtype)


def layered_loading() -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as name:
        config = write_flux(Path(name), 6, 8, 16)
        for dtype in (torch.float32, torch.bfloat16):
            weights = sum(x.nbytes for x in lf.load_original(config, dtype=dtype).parameters()) / 1e6
            peak = peak_megabytes(partial(_loading, config, dtype))
            row = {"case": f"loading as {str(dtype).removeprefix('torch.')}", "peer": "the weights"}
            memory = {"ours, MB": peak, "peer, MB": weights, "ratio": peak and weights / peak}
            rows.append(row | memory | {"target": 1 / 1.2})
    return rows
