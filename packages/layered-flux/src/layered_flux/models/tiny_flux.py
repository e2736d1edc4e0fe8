"""A whole FLUX with tiny random weights, to try a fine-tune without a download."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from torch import nn

from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone
from layered_flux.models.codecs import VaeCodec
from layered_flux.models.text_encoders import Encoders
from layered_flux.models.transparent_decoder import TransparentDecoder
from layered_flux.models.trunk import FluxShape
from trainkeel.seeding import derive_seed

M = TypeVar("M", bound=nn.Module)
SHAPE = FluxShape(64, 1, 2, 4, 32, 32, 16, guidance_embeds=True, axes_dims_rope=(8, 12, 12))


@torch.no_grad()
def _random(model: M, name: str) -> M:
    """Give the model random weights that follow from their names, so that no library version changes them."""
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(0 if key.endswith("bias") else 1)
        elif key != "layer_pe":
            values = np.random.default_rng(derive_seed(name, key)).standard_normal(parameter.shape, np.float32)
            parameter.copy_(torch.from_numpy(values) / parameter[0].numel() ** 0.5)
    return model.requires_grad_(False).eval()


@torch.no_grad()
def networks(slots: int) -> tuple[Backbone, Adapter]:
    """Return a backbone and an adapter with random weights, scaled like trained ones.

    The scaling matters because a LoRA can neither repair a frozen output layer nor open a frozen gate.
    """
    backbone = _random(Backbone(SHAPE, slots), "backbone")
    adapter = _random(Adapter(replace(SHAPE, num_single_layers=0), SHAPE), "adapter")
    for name, module in [*backbone.named_modules(), *adapter.named_modules()]:
        if isinstance(module, nn.Linear) and name.endswith((".linear", ".proj_out", ".net.2", ".to_out.0")):
            module.weight.mul_(0.2)
            if name.endswith((".norm.linear", ".norm1.linear")):
                module.bias.view(-1, 3, SHAPE.dim)[:, 2] = 1  # Open the gates.
    # Tokens enter and leave through the same features, so that the noise can pass through.
    backbone.x_embedder.weight.copy_(torch.eye(SHAPE.dim, SHAPE.in_channels))
    backbone.proj_out.weight.copy_(torch.eye(SHAPE.in_channels, SHAPE.dim) * 1.5)
    adapter.x_embedder.weight.mul_(0.2)
    return backbone, adapter


def codec() -> VaeCodec:
    """Return a tiny VAE with a tiny transparent decoder."""
    down, up = ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4
    sizes: dict[str, Any] = {"block_out_channels": (8, 8, 16, 16), "latent_channels": 16, "norm_num_groups": 4}
    sizes |= {"down_block_types": down, "up_block_types": up}
    vae = AutoencoderKL(**sizes, scaling_factor=1.5, shift_factor=0.1, use_quant_conv=False)
    return _random(VaeCodec(vae, TransparentDecoder(64, 1, 64)), "codec")


def encoders() -> Encoders:
    """Return a tiny CLIP and a tiny T5, which share a byte-level tokenizer."""
    import transformers

    library: Any = transformers
    tokenizer = library.ByT5Tokenizer(extra_ids=0)  # Bytes need no vocabulary.
    ids = {"vocab_size": 259, "pad_token_id": 0, "eos_token_id": 1}
    clip = library.CLIPTextConfig(
        **ids, bos_token_id=0, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    t5 = library.T5Config(**ids, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    clip, t5 = _random(library.CLIPTextModel(clip), "clip"), _random(library.T5EncoderModel(t5), "t5")
    return Encoders(tokenizer, clip, tokenizer, t5)
