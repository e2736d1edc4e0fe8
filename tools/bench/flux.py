"""A FLUX of any size with random weights, in the files that the original reads."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

import layered_flux as lf
from layered_flux.models import tiny_flux as miniature
from layered_flux.models.adapter import Adapter
from layered_flux.models.lora import Factors, write_lora
from layered_flux.models.text_encoders import PromptEncoder
from layered_flux.models.transparent_decoder import TransparentDecoder
from layered_flux.models.trunk import FluxShape
from layered_flux.models.weight_files import STEM

stock: Any = diffusers
text: Any = transformers


def write_flux(folder: Path, heads: int, double: int, single: int) -> dict[str, str]:
    """Write a float32 FLUX whose VAE has a quarter of the published width, and return its `infer.yaml` as a dict."""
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


def with_text(model: lf.LayeredFlux) -> lf.LayeredFlux:
    """Give the model random text encoders that fit `write_flux`, which writes none."""
    tiny = miniature.encoders()
    clip = text.CLIPTextModel(text.CLIPTextConfig(**tiny.clip.config.to_dict() | {"hidden_size": 64}))
    t5 = text.T5EncoderModel(text.T5Config(vocab_size=259, d_model=256, d_ff=1024, num_layers=4, num_heads=4))
    model.prompts = PromptEncoder(lambda: tiny._replace(clip=clip.eval(), t5=t5.eval()), model.device)
    return model
