"""A FLUX-based model from its files: each weight is read once, in the asked dtype."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from torch import nn

from layered_flux.config import BaseConfig, TrainConfig
from layered_flux.formats.digests import digest_of, file_digest
from layered_flux.models import tiny_flux as miniature
from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone
from layered_flux.models.codecs import VaeCodec
from layered_flux.models.lora import Lora, read_lora
from layered_flux.models.model import LayeredFlux
from layered_flux.models.network import Network
from layered_flux.models.noise_schedule import FLUX, Schedule
from layered_flux.models.text_encoders import Encoders, Prompts
from layered_flux.models.transparent_decoder import TransparentDecoder
from layered_flux.models.trunk import FluxShape, Trunk
from layered_flux.models.tuning import Tuning
from layered_flux.models.weight_files import WeightFiles, check_loras, fill, merged
from trainkeel.errors import UserError
from trainkeel.io import read_json, reading
from trainkeel.torch import read_torch

Loras = Sequence[tuple[object, Lora]]
TRAINED = ("the backbone's trained LoRA", "the adapter's trained LoRA")
FOLDERS = ("vae", "scheduler", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")


def check_base(base: BaseConfig) -> None:
    """Refuse missing files now, and not after minutes of loading."""
    if base.random:
        return
    for key in ("flux", "adapter", "decoder"):
        if getattr(base, key) is None:
            raise UserError(
                f"base.{key} is not set: model.codec=vae needs the weights of FLUX, its adapter and decoder"
            )
    for key, path in base.files.items():
        if not Path(path).exists():
            raise UserError(f"{key}={path} does not exist; it must be a local copy")
    for name in FOLDERS + (() if base.transformer else ("transformer",)):
        if not Path(str(base.flux), name).is_dir():
            raise UserError(f"base.flux={base.flux} has no folder {name}; expected FLUX in diffusers' layout")


def base_identity(base: BaseConfig) -> dict[str, str]:
    """A fingerprint of the weights at each key, wherever they lie."""

    def of(path: Path) -> str:
        return digest_of(sorted(map(file_digest, [path] if path.is_file() else path.rglob("*.safetensors"))))

    found = {key: of(Path(path)) for key, path in base.files.items()}
    return found | {"base": digest_of(base.random, sorted(found))}


def flux_model(
    config: TrainConfig,
    tuning: Tuning | None,
    device: torch.device,
    dtype: torch.dtype,
    offload: bool = False,
    on_host: bool = False,
) -> LayeredFlux:
    """The frozen model, with `tuning` merged into it.

    Args:
        offload: Keep the blocks and the text encoders in the host's memory, and bring each to the device as it runs.
        on_host: Leave the network's weights there, for FSDP to take its shards from.
    """
    base = config.base
    check_base(base)
    home = torch.device("cpu") if offload or on_host else device
    for_backbone: Loras = [(path, read_lora(Path(path))) for path in base.loras]
    for_adapter: Loras = []
    if tuning is not None:
        for_backbone = [*for_backbone, (TRAINED[0], tuning.backbone)]
        for_adapter = [(TRAINED[1], tuning.adapter)]
    if base.random:
        backbone, adapter = miniature.networks(config.model.slots)
        for trunk, loras in ((backbone, for_backbone), (adapter, for_adapter)):
            _merge_into(trunk, loras)
            trunk.to(home, dtype)
        codec, schedule = miniature.codec().to(dtype=dtype), Schedule(FLUX)
    else:
        flux = Path(str(base.flux))
        codec = VaeCodec(_from_folder(AutoencoderKL, flux / "vae", torch_dtype=dtype), _decoder(base, dtype))
        schedule = Schedule(read_json(flux / "scheduler" / "scheduler_config.json"))
        adapter = _empty_adapter(base)[0]
        fill(adapter, WeightFiles(Path(str(base.adapter))), for_adapter, home, dtype, adapter.is_dead)
        backbone = load_backbone(_backbone_folder(base), config.model.slots, for_backbone, home, dtype)
    layer_pe = backbone.layer_pe if tuning is None else tuning.layer_pe
    _check_layer_pe(backbone, layer_pe)
    backbone.layer_pe = nn.Parameter(layer_pe.detach().to(device, torch.float32))
    if offload:
        for part in (backbone, adapter):
            _offload_blocks(part, device)
    prompts = Prompts(partial(_encoders, base, device, dtype, offload), device)
    model = LayeredFlux(config.model, config.sampling, Network(backbone, adapter), codec.to(device), schedule, prompts)
    return model.requires_grad_(False).eval()


def load_backbone(folder: Path, slots: int, loras: Loras, device: torch.device, dtype: torch.dtype) -> Backbone:
    """From the folder of a `FluxTransformer2DModel`, with a new `layer_pe`."""
    source = WeightFiles(folder)
    with reading(folder / "config.json", "a FLUX config"), torch.device("meta"):
        backbone = Backbone(FluxShape.of(source.config), slots)
    backbone.layer_pe = nn.Parameter(0.02 * torch.randn(backbone.layer_pe.shape))
    fill(backbone, source, loras, device, dtype, lambda key: key == "layer_pe")
    return backbone


def check_tuning(config: TrainConfig, tuning: Tuning) -> None:
    """Whether trained weights fit the base, and its small files load. The large ones are not read."""
    adapter, shape = _empty_adapter(config.base)
    with torch.device("meta"):
        backbone = Backbone(shape, config.model.slots)
    _check_layer_pe(backbone, tuning.layer_pe)
    frozen = [(path, read_lora(Path(path))) for path in config.base.loras]
    check_loras(backbone, [*frozen, (TRAINED[0], tuning.backbone)], lambda key: False)
    _decoder(config.base, torch.float32)
    check_loras(adapter, [(TRAINED[1], tuning.adapter)], adapter.is_dead)


def _check_layer_pe(backbone: Backbone, layer_pe: torch.Tensor) -> None:
    if layer_pe.shape != backbone.layer_pe.shape:
        raise UserError(f"layer_pe is {list(layer_pe.shape)}, but this FLUX needs {list(backbone.layer_pe.shape)}")


def _backbone_folder(base: BaseConfig) -> Path:
    return Path(base.transformer or f"{base.flux}/transformer")


def _empty_adapter(base: BaseConfig) -> tuple[Adapter, FluxShape]:
    """On the meta device, with the backbone's shape."""
    own, other = (read_json(folder / "config.json") for folder in (Path(str(base.adapter)), _backbone_folder(base)))
    with reading(f"{base.adapter}/config.json", "a ControlNet config"), torch.device("meta"):
        shape = FluxShape.of(other)
        adapter = Adapter(FluxShape.of(own), shape, own.get("extra_condition_channels", 4))
    if adapter.shape.dim != shape.dim:
        raise UserError(f"base.adapter={base.adapter} is {adapter.shape.dim} wide, but the backbone {shape.dim}")
    return adapter, shape


def _merge_into(trunk: Trunk, loras: Loras) -> None:
    check_loras(trunk, loras, lambda key: False)
    for key, parameter in trunk.named_parameters():
        parameter.data = merged(parameter.data, key, loras)


def _decoder(base: BaseConfig, dtype: torch.dtype) -> TransparentDecoder:
    with reading(base.decoder, "the transparent decoder"):
        # The released file is a training checkpoint, which may keep its command line beside the weights.
        stored = read_torch(Path(str(base.decoder)), [Namespace])["model"]
        weights = {key.removeprefix("decoder."): x.to(dtype) for key, x in stored.items() if key.startswith("decoder.")}
        with torch.device("meta"):
            decoder = TransparentDecoder.sized_for(weights)
        # The ViT that it was made from may have left weights that it never uses, such as a position table.
        decoder.load_state_dict({key: weights[key] for key in decoder.state_dict()}, assign=True)
    return decoder


def _from_folder(kind: Any, folder: Path, **options: Any) -> Any:
    with reading(folder, f"a {kind.__name__}"):
        model, report = kind.from_pretrained(
            folder, local_files_only=True, use_safetensors=True, output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks the weight {min(report['missing_keys'])}")
    return model


def _encoders(base: BaseConfig, device: torch.device, dtype: torch.dtype, offload: bool) -> Encoders:
    def placed(model: Any) -> Any:
        model = model.to(dtype).requires_grad_(False).eval()
        return cpu_offload(model, device) if offload else model.to(device)

    if base.random:
        found = miniature.encoders()
        return found._replace(clip=placed(found.clip), t5=placed(found.t5))
    import transformers

    library: Any = transformers
    flux, bars = Path(str(base.flux)), library.logging.is_progress_bar_enabled()
    with reading(flux, "FLUX's tokenizers"):
        kinds = (library.CLIPTokenizer, "tokenizer"), (library.T5TokenizerFast, "tokenizer_2")
        first, second = (kind.from_pretrained(flux / name, local_files_only=True) for kind, name in kinds)
    library.logging.disable_progress_bar()  # They would cut through ours.
    try:
        clip = _from_folder(library.CLIPTextModel, flux / "text_encoder", dtype=dtype)
        t5 = _from_folder(library.T5EncoderModel, flux / "text_encoder_2", dtype=dtype)
    finally:
        if bars:
            library.logging.enable_progress_bar()
    return Encoders(first, placed(clip), second, placed(t5))


def _offload_blocks(trunk: Trunk, device: torch.device) -> None:
    for child in trunk.children():
        if child not in (trunk.transformer_blocks, trunk.single_transformer_blocks):
            child.to(device)
    for block in trunk.blocks:
        cpu_offload(block, device)
