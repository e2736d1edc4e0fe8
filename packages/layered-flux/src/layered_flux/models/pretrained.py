"""Load a FLUX-based model from its files. Each weight is read once, directly into the requested dtype."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from torch import nn

from layered_flux.config import BaseConfig, TrainConfig
from layered_flux.formats.digests import digest_of, file_digest
from layered_flux.models import tiny_flux
from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone
from layered_flux.models.codecs import VaeCodec
from layered_flux.models.lora import NamedLoras, read_lora
from layered_flux.models.model import LayeredFlux
from layered_flux.models.network import Network
from layered_flux.models.noise_schedule import FLUX, Schedule
from layered_flux.models.text_encoders import Encoders, PromptEncoder
from layered_flux.models.transparent_decoder import TransparentDecoder
from layered_flux.models.trunk import FluxShape, Trunk
from layered_flux.models.tuning import FineTuneWeights
from layered_flux.models.weight_files import WeightFiles, check_loras, load_weights, merge_loras
from trainkeel.errors import UserError
from trainkeel.io import read_json, reading
from trainkeel.torch import read_torch

# What messages call the two trained LoRAs.
BACKBONE_LORA, ADAPTER_LORA = "the backbone's trained LoRA", "the adapter's trained LoRA"
FOLDERS = ("vae", "scheduler", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")


def check_base(base: BaseConfig) -> None:
    """Refuse missing base files at once, rather than after minutes of loading."""
    if base.random:
        return
    for key in ("flux", "adapter", "decoder"):
        if getattr(base, key) is None:
            raise UserError(f"base.{key} is not set: model.codec=vae needs FLUX, its adapter and its decoder")
    for key, path in base.files.items():
        if not Path(path).exists():
            raise UserError(f"{key}={path} does not exist; it must be a local copy")
    for name in FOLDERS + (() if base.transformer else ("transformer",)):
        if not Path(str(base.flux), name).is_dir():
            raise UserError(f"base.flux={base.flux} has no folder {name}; expected FLUX in diffusers' layout")


def base_identity(base: BaseConfig) -> dict[str, str]:
    """Return a fingerprint of the weights at each `base` key. It does not depend on where the files lie."""

    def fingerprint(path: Path) -> str:
        return digest_of(sorted(map(file_digest, [path] if path.is_file() else path.rglob("*.safetensors"))))

    found = {key: fingerprint(Path(path)) for key, path in base.files.items()}
    return found | {"base": digest_of(base.random, sorted(found))}


def flux_model(
    config: TrainConfig,
    tuning: FineTuneWeights | None,
    device: torch.device,
    dtype: torch.dtype,
    offload: bool = False,
    on_host: bool = False,
) -> LayeredFlux:
    """Load the frozen model that `config.base` names, with `tuning` merged into its weights.

    `offload` keeps the blocks and the text encoders in CPU memory, and moves each to the device as it runs. `on_host`
    leaves the network's weights in CPU memory, for FSDP to take its shards from.
    """
    base = config.base
    check_base(base)
    home = torch.device("cpu") if offload or on_host else device
    for_backbone, for_adapter = _loras(base, tuning)
    if base.random:
        backbone, adapter = tiny_flux.networks(config.model.slots)
        for trunk, loras in ((backbone, for_backbone), (adapter, for_adapter)):
            check_loras(trunk, loras)
            for key, parameter in trunk.named_parameters():
                parameter.data = merge_loras(parameter.data, key, loras)
            trunk.to(home, dtype)
        codec, schedule = tiny_flux.codec().to(dtype=dtype), Schedule(FLUX)
    else:
        flux = Path(str(base.flux))
        codec = VaeCodec(_from_folder(AutoencoderKL, flux / "vae", torch_dtype=dtype), _decoder(base, dtype))
        schedule = Schedule(read_json(flux / "scheduler" / "scheduler_config.json"))
        adapter = _empty_adapter(base)[0]
        load_weights(adapter, WeightFiles(Path(str(base.adapter))), for_adapter, home, dtype, adapter.is_unbuilt)
        backbone = load_backbone(_backbone_folder(base), config.model.slots, for_backbone, home, dtype)
    layer_pe = backbone.layer_pe if tuning is None else tuning.layer_pe
    _check_layer_pe(backbone, layer_pe)
    backbone.layer_pe = nn.Parameter(layer_pe.detach().to(device, torch.float32))
    if offload:
        for part in (backbone, adapter):
            _offload_blocks(part, device)
    prompts = PromptEncoder(partial(_encoders, base, device, dtype, offload), device)
    model = LayeredFlux(config.model, config.sampling, Network(backbone, adapter), codec.to(device), schedule, prompts)
    return model.requires_grad_(False).eval()


def load_backbone(folder: Path, slots: int, loras: NamedLoras, device: torch.device, dtype: torch.dtype) -> Backbone:
    """Load the folder of a `FluxTransformer2DModel`, and give it a random `layer_pe`."""
    source = WeightFiles(folder)
    with reading(folder / "config.json", "a FLUX config"), torch.device("meta"):
        backbone = Backbone(FluxShape.of(source.config), slots)
    backbone.layer_pe = nn.Parameter(0.02 * torch.randn(backbone.layer_pe.shape))
    load_weights(backbone, source, loras, device, dtype, lambda key: key == "layer_pe")
    return backbone


def check_tuning(config: TrainConfig, tuning: FineTuneWeights) -> None:
    """Check that trained weights fit the base, and that its small files load. The large files are not read."""
    adapter, shape = _empty_adapter(config.base)
    with torch.device("meta"):
        backbone = Backbone(shape, config.model.slots)
    _check_layer_pe(backbone, tuning.layer_pe)
    for_backbone, for_adapter = _loras(config.base, tuning)
    check_loras(backbone, for_backbone)
    _decoder(config.base, torch.float32)
    check_loras(adapter, for_adapter, adapter.is_unbuilt)


def _loras(base: BaseConfig, tuning: FineTuneWeights | None) -> tuple[NamedLoras, NamedLoras]:
    """Return the LoRAs to merge into the backbone, and those to merge into the adapter."""
    frozen = [(path, read_lora(Path(path))) for path in base.loras]
    if tuning is None:
        return frozen, []
    return [*frozen, (BACKBONE_LORA, tuning.backbone)], [(ADAPTER_LORA, tuning.adapter)]


def _check_layer_pe(backbone: Backbone, layer_pe: torch.Tensor) -> None:
    if layer_pe.shape != backbone.layer_pe.shape:
        raise UserError(f"layer_pe is {list(layer_pe.shape)}, but this FLUX needs {list(backbone.layer_pe.shape)}")


def _backbone_folder(base: BaseConfig) -> Path:
    return Path(base.transformer or f"{base.flux}/transformer")


def _empty_adapter(base: BaseConfig) -> tuple[Adapter, FluxShape]:
    """Return the adapter on the meta device, and the shape of the backbone."""
    own, other = (read_json(folder / "config.json") for folder in (Path(str(base.adapter)), _backbone_folder(base)))
    with reading(f"{base.adapter}/config.json", "a ControlNet config"), torch.device("meta"):
        shape = FluxShape.of(other)
        adapter = Adapter(FluxShape.of(own), shape, own.get("extra_condition_channels", 4))
    if adapter.shape.dim != shape.dim:
        raise UserError(f"base.adapter={base.adapter} is {adapter.shape.dim} wide, but the backbone {shape.dim}")
    return adapter, shape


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
    """Load a diffusers or transformers model. A missing weight is an error, where they would only warn."""
    with reading(folder, f"a {kind.__name__}"):
        model, report = kind.from_pretrained(
            folder, local_files_only=True, use_safetensors=True, output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks the weight {min(report['missing_keys'])}")
    return model


def _encoders(base: BaseConfig, device: torch.device, dtype: torch.dtype, offload: bool) -> Encoders:
    """Load CLIP and T5 with their tokenizers."""

    def placed(model: Any) -> Any:
        model = model.to(dtype).requires_grad_(False).eval()
        return cpu_offload(model, device) if offload else model.to(device)

    if base.random:
        found = tiny_flux.encoders()
        return found._replace(clip=placed(found.clip), t5=placed(found.t5))
    import transformers

    library: Any = transformers
    flux, bars = Path(str(base.flux)), library.logging.is_progress_bar_enabled()
    with reading(flux, "FLUX's tokenizers"):
        clip_tokenizer = library.CLIPTokenizer.from_pretrained(flux / "tokenizer", local_files_only=True)
        t5_tokenizer = library.T5TokenizerFast.from_pretrained(flux / "tokenizer_2", local_files_only=True)
    library.logging.disable_progress_bar()  # Its progress bars would interrupt ours.
    try:
        clip = _from_folder(library.CLIPTextModel, flux / "text_encoder", dtype=dtype)
        t5 = _from_folder(library.T5EncoderModel, flux / "text_encoder_2", dtype=dtype)
    finally:
        if bars:
            library.logging.enable_progress_bar()
    return Encoders(clip_tokenizer, placed(clip), t5_tokenizer, placed(t5))


def _offload_blocks(trunk: Trunk, device: torch.device) -> None:
    """Move all but the blocks to `device`. Each block goes there only while it runs."""
    for child in trunk.children():
        if child not in (trunk.transformer_blocks, trunk.single_transformer_blocks):
            child.to(device)
    for block in trunk.blocks:
        cpu_offload(block, device)
