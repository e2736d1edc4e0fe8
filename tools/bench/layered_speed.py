"""layered-flux's cache, sampling step and loader, on a FLUX with random weights."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

import layered_flux as lf
from layered_flux.models import miniature
from layered_flux.models.adapter import Adapter
from layered_flux.models.lora import Factors, write_lora
from layered_flux.models.text import Prompts
from layered_flux.models.transparent import TransparentDecoder
from layered_flux.models.trunk import FluxShape
from layered_flux.models.weights import STEM
from layered_flux.sources import open_data
from layered_flux.training.trainer import LayerTrainer
from tools.bench.harness import Row, peak_megabytes, race
from trainkeel.torch import Runtime

stock: Any = diffusers
text: Any = transformers


def _write_flux(folder: Path, heads: int, double: int, single: int) -> dict[str, str]:
    """A FLUX in float32 whose VAE has a quarter of the published width. Returns its `infer.yaml` as a mapping."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": heads, "joint_attention_dim": 256, "pooled_projection_dim": 64}
    sizes |= {"guidance_embeds": True}
    flux = stock.FluxTransformer2DModel(num_layers=double, num_single_layers=single, **sizes)
    flux.save_pretrained(folder / "transformer")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = stock.AutoencoderKL(**blocks, block_out_channels=(32, 64, 128, 128), layers_per_block=2, latent_channels=16)
    vae.save_pretrained(folder / "vae")
    stock.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True).save_pretrained(folder / "scheduler")
    for name in ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "adapter", "lora"):
        (folder / name).mkdir()
    own = sizes | {"num_layers": 1, "num_single_layers": 0}
    (folder / "adapter" / "config.json").write_text(json.dumps(own))
    save_file(Adapter(FluxShape.of(own), FluxShape.of(flux.config)).state_dict(), folder / "adapter" / STEM)
    weights = TransparentDecoder(128, 2, 512).state_dict()
    torch.save({"model": {f"decoder.{key}": x for key, x in weights.items()}}, folder / "decoder.pt")
    torch.save({"layer_pe": torch.zeros(1, 52, 1, 1, 128 * heads)}, folder / "layer_pe.pth")
    linears = {name: x for name, x in flux.named_modules() if name.endswith(("to_q", "to_k", "to_v"))}
    lora = {
        name: Factors(torch.zeros(16, x.in_features), torch.zeros(x.out_features, 16), 1) for name, x in linears.items()
    }
    write_lora(lora, folder / "lora")
    paths = {"pretrained_model_name_or_path": "", "pretrained_adapter_path": "adapter", "transp_vae_path": "decoder.pt"}
    return {key: str(folder / name) for key, name in (paths | {"layer_ckpt": "", "lora_ckpt": "lora"}).items()}


def _with_text(model: lf.LayeredFlux) -> lf.LayeredFlux:
    """Text encoders that fit `_write_flux`, in place of files."""
    tiny = miniature.encoders()
    clip = text.CLIPTextModel(text.CLIPTextConfig(**tiny.clip.config.to_dict() | {"hidden_size": 64}))
    t5 = text.T5EncoderModel(text.T5Config(vocab_size=259, d_model=256, d_ff=1024, num_layers=4, num_heads=4))
    model.prompts = Prompts(lambda: tiny._replace(clip=clip.eval(), t5=t5.eval()), model.device)
    return model


def layered_cache() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        paths, steps = list(_write_flux(Path(name), 3, 2, 4).values()), []
        for cache in (True, False):
            keys: dict[str, Any] = {
                "base": dict(zip(("flux", "adapter", "decoder"), paths, strict=False)),
                "data.cache": cache,
            }
            keys |= {"model.size": 256, "model.text_length": 128, "synth.count": 6, "batch_size": 1, "accumulation": 1}
            config = lf.train_config("cld", keys, {"lora": {"rank": 16, "alpha": 16}, "eval.training_designs": 0})
            trainer = LayerTrainer(config, *open_data(config), Runtime(config.run))
            _with_text(trainer.model)
            trainer.prepare(Path(name, "run"))
            numbers = iter(range(1, 7))  # Each design once, so no prompt is known from before.
            steps.append(partial(lambda trainer, numbers: trainer.step(next(numbers)), trainer, numbers))
        return [{"work": "a training step with the cache; peer: without", **race(steps[0], steps[1])}]


def layered_sampling() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        model = _with_text(lf.load_original(_write_flux(Path(name), 3, 2, 4)))
        peer = stock.FluxTransformer2DModel.from_pretrained(Path(name, "transformer"))
        design = lf.DesignGenerator(lf.SynthConfig(), 256)[0]
        boxes = [(0, 0, 256, 256)] * 2 + design.boxes
        condition = model.condition(design.image, boxes, design.caption, max_sequence_length=128)
        model.network.adapter, noise = None, torch.randn(len(boxes), 16, 32, 32)
        tokens, inputs = condition.layout.pack(noise)[None], condition.inputs
        assert inputs.text is not None
        arguments = tokens, *inputs.text, torch.ones(1), inputs.ids[0].float(), torch.zeros(128, 3), torch.tensor([4.0])

        def ours() -> torch.Tensor:
            return model.sample(noise, condition, steps=1, true_cfg=1)

        @torch.no_grad()
        def theirs() -> Any:
            return tokens - peer(*arguments).sample

        torch.testing.assert_close(condition.layout.pack(ours()), theirs()[0], atol=1e-3, rtol=1e-3)
        return [{"work": f"a sampling step on {tokens.shape[1]} + 128 tokens", **race(ours, theirs, repeats=11)}]


def _loading(config: dict[str, str], dtype: torch.dtype) -> Callable[[], object]:
    return partial(lf.load_original, config, dtype=dtype)


def layered_loading() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        config = _write_flux(Path(name), 6, 8, 16)
        for dtype in (torch.float32, torch.bfloat16):
            weights = sum(x.nbytes for x in lf.load_original(config, dtype=dtype).parameters()) / 1e6
            peak = peak_megabytes(partial(_loading, config, dtype))
            rows.append(
                {
                    "float32 files as": str(dtype),
                    "weights, MB": weights,
                    "peak, MB": peak,
                    "peak / weights": peak and peak / weights,
                }
            )
    return rows
