"""The one translator from the original's config to ours. It sets only what the given keys say."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokenizer_train.config import PriorTrainConfig, TrainConfig
from tokenizer_train.original.translation import keys
from tokenizer_train.original.translation.yaml_files import merge, split_override
from tokenizer_train.phases.parsing import parse_phases
from trainkeel.config import flatten, read_yaml
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
SHARED = {"batch_size", "phases"}  # Both configs have these.
OURS = {field.name for schema in (TrainConfig, PriorTrainConfig) for field in dataclasses.fields(schema)} - SHARED
Values = dict[str, Any]


def translate_layers(
    layers: Sequence[Any], overrides: Sequence[str] | Mapping[str, Any], translate: "Callable[[Translator], Values]"
) -> tuple[list[Any], Sequence[str] | Mapping[str, Any]]:
    """Replace the layers in the original's style, and the overrides of their keys, by one layer in ours."""
    found = {index: values for index, layer in enumerate(layers) if (values := _as_original(layer)) is not None}
    if not found:
        return list(layers), overrides
    known = keys.TOP_LEVEL.union(*found.values())
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else map(split_override, overrides))
    theirs = {key: value for key, value in pairs if key.partition(".")[0] in known}
    config = merge(list(found.values()), theirs)
    written: Any = OmegaConf.to_container(config)
    for key in flatten(written):
        if not keys.is_known(key) and f"${{{key}}}" not in str(written):
            if key in theirs:
                raise UserError(f"unknown key {key} of the original's config")
            log.warning("%s is not a key of the original that is known here; it has no effect", key)
    translated = translate(Translator(config))
    kept = [layer for index, layer in enumerate(layers) if index not in found]
    kept.insert(min(found), translated)
    if theirs and kept[-1] is not translated:  # An override must also win over the later layers in our style.
        plain, named = _attempt(translate, merge(list(found.values()), {})), _attempt(translate, merge([], theirs))
        kept.append({key: x for key, x in translated.items() if key in named or plain.get(key, x) != x})
    if isinstance(overrides, Mapping):
        return kept, {key: value for key, value in pairs if key not in theirs}
    return kept, [item for item, (key, _) in zip(overrides, pairs, strict=True) if key not in theirs]


def _attempt(translate: "Callable[[Translator], Values]", config: DictConfig) -> Values:
    try:
        return translate(Translator(config))
    except UserError:
        return {}


def _as_original(layer: Any) -> Mapping[str, Any] | None:
    if dataclasses.is_dataclass(layer):
        return None
    values: Any = OmegaConf.to_container(layer) if isinstance(layer, DictConfig) else layer
    values = values if isinstance(values, Mapping) else read_yaml(layer)
    names = {str(key).partition(".")[0] for key in values}
    theirs, ours = sorted(names & (keys.TOP_LEVEL - SHARED)), sorted(names & OURS)
    if len(theirs) > len(ours) > 0:
        origin = "" if isinstance(layer, Mapping) else f"{layer}: "
        raise UserError(
            f"{origin}{ours[0]} is not a key of the original; give it as an override or in a file of its own"
        )
    return values if theirs and not ours else None


class Translator:
    """Reads keys one at a time, since a config may refer to ones that it lacks, such as `wandb_name`."""

    def __init__(self, config: Mapping[Any, Any]) -> None:
        self.config = config if isinstance(config, DictConfig) else merge([config], {})

    def get(self, key: str, default: Any = None) -> Any:
        try:
            value = OmegaConf.select(self.config, key)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
        except OmegaConfBaseException as error:
            raise UserError(f"{key}: {str(error).splitlines()[0]}") from error
        if value is None and key in keys.VARIABLES:
            return self.get(keys.VARIABLES[key], default)
        return default if value is None else value

    def _renamed(self, table: Mapping[str, str], theirs: str = "", ours: str = "") -> Values:
        found = {new: value for old, new in table.items() if (value := self.get(theirs + old)) is not None}
        return {ours + key: keys.SPELLINGS.get(key, {}).get(str(value), value) for key, value in found.items()}

    def _only(self, key: str, *built: Any) -> None:
        if (value := self.get(key, built[0])) not in built:
            raise UserError(f"{key}={value} is not supported; only {' or '.join(map(str, built))} is")

    def _section(self, name: str) -> None:
        for key, built in keys.ONLY[name].items():
            self._only(f"{name}.{key}", built)

    def _transformer(self, name: str, ours: str, inputs: str, queries: str | None = None) -> Values:
        """`inputs` and `queries` are the kinds of position, hw or l, that the variant gives them."""
        self._section(name)
        self._only(f"{name}.context_type", "concat" if queries else "none")
        roles = {"rope_ctx": inputs, "rope": queries} if queries else {"rope": inputs}
        thetas = {}
        for prefix, kind in roles.items():
            self._only(f"{name}.rope_input_type" if prefix == "rope" else f"{name}.rope_ctx_type", kind)
            thetas[f"{prefix}_theta"] = "patch_theta" if kind == "hw" else "token_theta"
        return self._renamed(keys.TRANSFORMER | thetas, f"{name}.", ours)

    def tokenizer(self, ours: str = "") -> Values:
        """The keys of a `TokenizerConfig`."""
        variant = "1d" if self.get("Encoder.context_type") == "concat" else "2d"
        if self.get("Prologue"):
            self._only("share_semantic_codebook", False)
            self._section("SemanticQuantizer")
            variant = "prologue" if self.get("share_semantic_encoder", True) else "post"
        self._section("Quantizer")
        values = self._renamed(keys.TOKENIZER, ours=ours)
        if self.get("Prologue") is not None or self.get("Encoder.context_type"):
            values[f"{ours}variant"] = variant
        if (labelled := self.get("Encoder.use_label", None if self.get("ae_no_label") is None else True)) is not None:
            self._only("Decoder.use_label", labelled)
            values[f"{ours}condition"] = "none" if not labelled else "constant" if self.get("ae_no_label") else "label"
        values |= self._transformer("Encoder", f"{ours}encoder.", "hw", "l" if variant in ("1d", "prologue") else None)
        values |= self._transformer("Decoder", f"{ours}decoder.", *(("l", "hw") if variant == "1d" else ("hw",)))
        if variant == "post":
            self._only("semantic_input_type", "encoder_output")
            values |= self._transformer("SemanticEncoder", f"{ours}prologue_encoder.", "hw", "l")
        return values

    def prior(self, ours: str = "") -> Values:
        """The keys of a `PriorConfig`."""
        self._only("ARModel.conditional_injection", "llamagen", "dit")
        values = self._transformer("ARModel", ours, "l") | self._renamed(keys.PRIOR, ours=ours)
        if (labelled := self.get("ARModel.use_label")) is not None:
            by_norms = self.get("ARModel.conditional_injection") == "dit"
            values[f"{ours}condition"] = "none" if not labelled else "label" if by_norms else "constant"
            values[f"{ours}class_token"] = not by_norms
            values.setdefault(f"{ours}separator", False)
        return values

    def _optimizer(self, ours: str, betas: str) -> Values:
        values = self._renamed(keys.SCHEDULE, ours=f"{ours}.")
        if self.get("lr_scheduler") == "none":
            values[f"{ours}.warmup"] = 0
        if self.get(f"{betas}1") is not None:
            values[f"{ours}.betas"] = [self.get(f"{betas}1"), self.get(f"{betas}2", 0.99)]
        if (exempt := self.get("embedding_nowd")) is not None:
            values[f"{ours}.decay_embeddings"] = not exempt
        return values

    def _data_and_sampling(self) -> Values:
        values = self._renamed(keys.BOTH_STAGES)
        if self.get("semantic_cfg_schedule") or self.get("visual_cfg_schedule"):
            values["sampling.prologue_guidance"] = self.get("cfg", 1)
            values |= {"sampling.prologue_power": self.get("cfg_power", 1), "sampling.schedule": "constant"}
            values |= self._renamed(keys.TWO_SPANS)
        return values

    def trained_tokenizer(self) -> Values:
        """The keys of a `TrainConfig` that still matter after training."""
        return self._data_and_sampling() | self.tokenizer("model.") | self.prior("prior.")

    def trained_prior(self) -> Values:
        """Likewise, of a `PriorTrainConfig`."""
        return self._data_and_sampling() | self.prior("model.")

    def _either_stage(self, reference: str) -> Values:
        self._only("resume_train", False)
        self._only("eval_crop_type", "center")
        self._only("semantic_drop", 0)
        values = self._data_and_sampling()
        if (precision := self.get("precision")) is not None:
            values["run.precision"] = "bf16" if precision in ("bf16", "fp16") else "fp32"
        if phases := self.get("phases"):
            total = sum(phase.num_steps for phase in parse_phases(str(phases)))
            if early := self.get("exp_total_phase_steps"):
                values |= {"run.steps": early, "schedule_steps": total}
            elif reference == "sample_reference":
                values["run.steps"] = total
        if (path := self.get("eval_fid_ref_path")) and Path(path).is_file():
            values |= {f"eval.{reference}": path, "eval.features": "inception", "eval.fid_in_training": True}
            values |= {"eval.images": 50_000, "run.best_metric": "eval/fid" if self.get("save_best") else None}
        elif path:
            log.warning("eval_fid_ref_path: %s does not exist, so FID is left out", path)
        return values

    def tokenizer_stage(self) -> Values:
        """The keys of a `TrainConfig`."""
        self._section("GANLoss")
        self._only("crop_type", "random", "center")
        for key in ("weight_decay", "grad_clip"):
            self._only(f"{key}_dec", self.get(f"{key}_enc", 0.0))
        rates = [self.get(key) for key in ("lr_enc_min", "lr_dec", "lr_dec_min", "lr_enc")]
        if None not in rates and not math.isclose(rates[0] * rates[1], rates[2] * rates[3]):
            raise UserError("lr_dec_min must be the same share of lr_dec as lr_enc_min is of lr_enc")
        values = self._either_stage("reconstruction_reference") | self.tokenizer("model.") | self.prior("prior.")
        for name, betas in {
            "optimizer": "beta",
            "discriminator_optimizer": "beta",
            "prior_optimizer": "ar_beta",
        }.items():
            values |= self._optimizer(name, betas)
        values |= self._renamed(keys.PRIOR_OPTIMIZER | {"grad_clip_ar": "clip"}, ours="prior_optimizer.")
        values |= self._renamed(keys.TOKENIZER_STAGE | {"crop_type": "data.crop"})
        parts = {"enc": "encoder", "dec": "decoder", "gan": "discriminator", "ar": "prior"}
        if wanted := [part for flag, part in parts.items() if self.get(f"resume_{flag}")]:
            if not self.get("resume_ckpt_path"):
                raise UserError(f"resume_ckpt_path is empty, so the {wanted[0]} has nowhere to be loaded from")
            values |= {"init_parts": wanted, "run.init_from": self.get("resume_ckpt_path")}
        return values

    def prior_stage(self) -> Values:
        """The keys of a `PriorTrainConfig`."""
        self._only("crop_type", "ten_crop", "center", "random")
        values = self._either_stage("sample_reference") | self.prior("model.") | self._optimizer("optimizer", "ar_beta")
        values |= self._renamed(keys.PRIOR_OPTIMIZER, ours="optimizer.")
        values |= self._renamed({"continuous_training": "from_companion"})
        if crop := self.get("crop_type"):
            values["tokens.crops"] = crop.removesuffix("_crop")
            values |= {"data.crop": "random"} if crop == "random" else {}
        if path := self.get("resume_ckpt_path"):
            values |= {"run.init_from": path, "from_companion": False}
        if folder := self.get("pretoken_dir"):
            for key, split, kind in (
                ("source", "train", values.get("tokens.crops", "ten")),
                ("eval_source", "eval", "center"),
            ):
                names = [Path(folder) / f"{split}_pretoken{suffix}.npz" for suffix in (f"_{kind}crop", "")]
                missing = str(names[0]) if split == "train" else None
                values[f"tokens.{key}"] = next((str(name) for name in names if name.exists()), missing)
        return values
