"""Load the networks that turn images into features for scores such as FID. A new kind is added in `_build`."""

import hashlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from trainkeel.commands.user_code import call_factory, is_factory
from trainkeel.errors import UserError, import_extra
from trainkeel.io.archives import reading
from trainkeel.io.atomic import PathLike, refuse_url
from trainkeel.io.hub import hub_id
from trainkeel.torch.evaluation import exact_float32
from trainkeel.torch.pickles import read_torch

INCEPTION = "inception"  # With the resizing of TensorFlow 1, as in ADM's evaluator and torch-fidelity.
PYTORCH_FID = "inception-pytorch-fid"  # The same network with torch's bilinear resizing, as in pytorch-fid and LSGM.
INCEPTIONS = (INCEPTION, PYTORCH_FID)
INCEPTION_FEATURES = 2048
MAX_FEATURES = 2**14  # Their covariance takes 2 GiB.

Forward = Callable[[Tensor], Any]  # Maps uint8 [B, 3, H, W] to features, or to (features, logits).
_import_library = partial(import_extra, package="common", extra="fid")


class FeatureNetwork:
    """A network in eval mode on `device`, with the resizing and scaling that it was trained for.

    Args:
        features: The network, as for `Scorer`.
        device: Where the network runs.
        weights: A file with a state dict, in place of the download or of the module's own weights.

    Attributes:
        name: What to call the network beside a score.
        fingerprint: A hash that is equal for networks with equal weights.
    """

    def __init__(self, features: str | nn.Module, device: torch.device, weights: PathLike | None = None) -> None:
        self.name, self.device = network_name(features), device
        with torch.random.fork_rng(devices=[]):  # Building a network must not move a training run's generator.
            module, self._forward = _build(features, weights)
        self.fingerprint = _fingerprint(module)
        module.to(device).eval()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map uint8 images [B, 1 or 3, H, W] to features [B, D] and logits [B, K] or None, float32 on the CPU."""
        with exact_float32(self.device):
            output = self._forward(pixels.to(self.device).expand(-1, 3, -1, -1))
        features, logits = output if isinstance(output, tuple | list) and len(output) == 2 else (output, None)
        features = self._checked_rows(features, len(pixels), "features")
        return features, None if logits is None else self._checked_rows(logits, len(pixels), "logits")

    def _checked_rows(self, value: object, count: int, what: str) -> Tensor:
        if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != count or not value.numel():
            found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(f"features={self.name} must give {what} [{count}, D] for {count} images, not {found}")
        if what == "features" and value[0].numel() > MAX_FEATURES:
            raise UserError(f"features={self.name} gives {value[0].numel():,} features; the limit is {MAX_FEATURES:,}")
        return value.flatten(1).to("cpu", torch.float32)


def network_name(features: str | nn.Module) -> str:
    """Return the name under which a network's scores and statistics are recorded."""
    return features if isinstance(features, str) else type(features).__name__


def _build(features: str | nn.Module, weights: PathLike | None) -> tuple[nn.Module, Forward]:
    """Load the network that `features` names, and return it with the function that applies it to pixels."""
    if isinstance(features, nn.Module):
        return _user_network(features, weights)
    if features in INCEPTIONS:
        module = _inception(_import_library("torch_fidelity.feature_extractor_inceptionv3"), weights)
        return module, module if features == INCEPTION else partial(_as_pytorch_fid, module)
    if features.startswith("timm/"):
        return _timm(_import_library("timm"), features, weights)
    if is_factory(features):
        made = call_factory(features, {}, "features")
        if not isinstance(made, nn.Module):
            raise UserError(f"features={features} must return a torch.nn.Module, not a {type(made).__name__}")
        return _user_network(made, weights)
    folder = Path(features).expanduser()
    named = hub_id(features)
    if not named and not (features and folder.is_dir()):
        known = f"{INCEPTION}, timm/NAME, {PYTORCH_FID}, a hub id, a folder or module:factory"
        raise UserError(f"features={features}: expected {known}")
    if weights is not None:
        raise UserError(f"features={features} takes no weights file; name a folder that holds the model instead")
    place = features.removeprefix(named[1] or "") if named else str(folder)
    return _transformers(_import_library("transformers"), features, place)


def _user_network(module: nn.Module, weights: PathLike | None) -> tuple[nn.Module, Forward]:
    if weights is not None:
        with _explain_mismatch(weights, network_name(module)):
            module.load_state_dict(_read_weights(weights))
    return module, lambda pixels: module(pixels.float() / 127.5 - 1)


def _inception(library: Any, weights: PathLike | None) -> Any:
    """Load torch-fidelity's Inception from `weights`, from torch's cache, or else from a download."""
    url = library.URL_INCEPTION_V3
    advice = f"; get {url} and pass it as `fid --feature-weights FILE` or eval.feature_weights=FILE"
    cached = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])  # Where torch's own download would be.
    if weights is None and not cached.exists():
        with _explain_load_error(INCEPTION, advice):
            cached.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(cached), hash_prefix=cached.stem.rpartition("-")[2])
    state = _read_weights(cached if weights is None else weights)
    # The library unpickles any file or download without restriction, so it only gets tensors that were read safely.
    checked = io.BytesIO()
    torch.save(state, checked)
    checked.seek(0)
    with _explain_mismatch(weights or url, "the 2015 TensorFlow Inception (torchvision's is another network)"):
        return library.FeatureExtractorInceptionV3(INCEPTION, [str(INCEPTION_FEATURES), "logits_unbiased"], checked)


def _as_pytorch_fid(inception: Any, pixels: Tensor) -> Any:
    """Apply the Inception with pytorch-fid's resizing."""
    images = 2 * F.interpolate(pixels.float() / 255, (299, 299), mode="bilinear", align_corners=False) - 1
    # The library takes only 8-bit images and resizes them itself, so its first layer is given ours in their place.
    with inception.Conv2d_1a_3x3.register_forward_pre_hook(lambda *_: (images,)):
        return inception(pixels)


def _timm(timm: Any, name: str, weights: PathLike | None) -> tuple[nn.Module, Forward]:
    with _explain_load_error(name):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=weights is None)
    if weights is not None:
        with _explain_mismatch(weights, name):
            model.load_state_dict(_read_weights(weights))
    settings = timm.data.resolve_model_data_config(model)

    def forward(pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = model.forward_features(_prepare(pixels, settings["input_size"][1:], settings["mean"], settings["std"]))
        return model.forward_head(maps, pre_logits=True), model.forward_head(maps) if model.num_classes else None

    return model, forward


def _transformers(library: Any, name: str, place: str) -> tuple[nn.Module, Forward]:
    """Load a model of the transformers library from `place`, which is a hub id or a folder."""
    options = {"trust_remote_code": False}
    with _explain_load_error(name):
        config = library.AutoConfig.from_pretrained(place, **options)
        classifies = any(kind.endswith("ForImageClassification") for kind in config.architectures or ())
        loader = library.AutoModelForImageClassification if classifies else library.AutoModel
        processor = library.AutoImageProcessor.from_pretrained(place, **options)
        model, report = loader.from_pretrained(place, weights_only=True, output_loading_info=True, **options)
        size = _input_size(processor)
    # Missing weights are filled at random, which would give another score on every run.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"features={name}: its files lack {len(missing)} of the model's weights, such as {missing[0]}")
    if report["missing_keys"]:
        model.pooler = None
    scaling = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    pooled: list[Tensor] = []  # A classifier's features are the input of its head, which a hook puts here.
    if isinstance(head := getattr(model, "classifier", None), nn.Module):
        head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))
    embed = getattr(model.float(), "get_image_features", model)  # A model such as CLIP also has a half for text.

    def forward(pixels: Tensor) -> Any:
        output = embed(pixel_values=_prepare(pixels, size, *scaling))
        if pooled:
            return pooled.pop(), output.logits
        if isinstance(output, Tensor):
            return output
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        if (hidden := getattr(output, "last_hidden_state", None)) is None:
            raise UserError(f"features={name} gives no pooled features; wrap it in a module:factory")
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))

    return model, forward


def _input_size(processor: Any) -> tuple[int, int]:
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    return (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2


def _prepare(pixels: Tensor, size: Sequence[int], mean: Any, std: Any) -> Tensor:
    """Resize and normalise the whole image. The usual centre crop would hide faults at the border."""
    images = F.interpolate(pixels.float() / 255, tuple(size), mode="bicubic", antialias=True).clamp(0, 1)
    return (images - images.new_tensor(mean).view(-1, 1, 1)) / images.new_tensor(std).view(-1, 1, 1)


def _read_weights(weights: PathLike) -> dict[str, Tensor]:
    path = Path(refuse_url(weights)).expanduser()
    if not path.is_file():
        raise UserError(f"weights={path}: no such file")
    try:
        with reading(path, "safetensors"):
            state = load_file(path) if path.suffix.lower() == ".safetensors" else read_torch(path)
    except UserError as error:
        raise UserError(f"weights={error}") from error
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(f"weights={path} is not a state dict: expected names and tensors only")
    return dict(state)


def _fingerprint(module: nn.Module) -> str:
    """Hash the weights' values alone, since libraries rename and reorder weights between versions."""
    tensors = [x for x in module.state_dict().values() if isinstance(x, Tensor) and x.is_floating_point()]
    digests = sorted(hashlib.sha256(x.to("cpu", torch.float32).numpy().tobytes()).digest() for x in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@contextmanager
def _explain_load_error(name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Hubs and their clients fail with many types.
        raise UserError(f"features={name} could not be loaded ({_cause(error)}){advice}") from error


@contextmanager
def _explain_mismatch(weights: PathLike, network: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(f"weights={weights} do not fit {network}: names or shapes differ") from error


def _cause(error: Exception) -> str:
    """Return the first line of an error's message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def to_uint8(x: Tensor) -> Tensor:
    """Round [-1, 1] to 0..255. This computes in float32, since bfloat16 cannot tell all 256 levels apart."""
    return (127.5 * x.float() + 128).clamp(0, 255).to(torch.uint8)
