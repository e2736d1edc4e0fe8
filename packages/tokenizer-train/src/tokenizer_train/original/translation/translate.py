"""Translating the original project's config keys into ours. Only keys that the given config determines are set."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokenizer_train.original.translation import keys
from tokenizer_train.original.translation.yaml_files import merge
from tokenizer_train.phases.parsing import parse_phases
from trainkeel.errors import UserError

log = logging.getLogger(__name__)
Values = dict[str, Any]


def _condition(adaptive: bool, sees_label: bool) -> str:
    """Return our `condition` for norms that are adaptive or plain, and that see the label or the null class."""
    if not adaptive:
        return "none"
    return "label" if sees_label else "constant"


class Translator:
    """Translates one config of the original project.

    Keys are resolved one at a time, because a config may refer to keys that it lacks, such as `wandb_name`. In the
    methods, `ours` is a prefix for the keys that are returned, and `theirs` is a prefix for those that are read.
    """

    def __init__(self, config: Mapping[Any, Any]) -> None:
        self.config = config if isinstance(config, DictConfig) else merge([config], {})

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's resolved value, else that of the top-level variable for it, else the default."""
        try:
            value = OmegaConf.select(self.config, key)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
        except OmegaConfBaseException as error:
            raise UserError(f"{key}: {str(error).splitlines()[0]}") from error
        if value is None and key in keys.VARIABLES:
            return self.get(keys.VARIABLES[key], default)
        return default if value is None else value

    def _renamed(self, table: Mapping[str, str], theirs: str = "", ours: str = "") -> Values:
        """Return the values of the table's keys that the config sets, under our names and in our spelling."""
        values = {new: self.get(theirs + old) for old, new in table.items()}
        return {ours + key: keys.SPELLINGS.get(key, {}).get(str(x), x) for key, x in values.items() if x is not None}

    def _require(self, key: str, *supported: Any) -> None:
        """Refuse a key that is set to anything but a supported value."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise UserError(f"{key}={value} is not supported; only {' or '.join(map(str, supported))} is")

    def _check_section(self, name: str) -> None:
        for key, supported in keys.ONLY[name].items():
            self._require(f"{name}.{key}", supported)

    def _transformer(self, name: str, ours: str, inputs: str, queries: str | None = None) -> Values:
        """Translate a transformer's section. Its `inputs` and `queries` lie on a grid (`hw`) or on a line (`l`)."""
        self._check_section(name)
        self._require(f"{name}.context_type", "concat" if queries else "none")
        roles = {"rope_ctx": inputs, "rope": queries} if queries else {"rope": inputs}
        thetas = {}
        for prefix, kind in roles.items():
            self._require(f"{name}.rope_input_type" if prefix == "rope" else f"{name}.rope_ctx_type", kind)
            thetas[f"{prefix}_theta"] = "patch_theta" if kind == "hw" else "token_theta"
        return self._renamed(keys.TRANSFORMER | thetas, f"{name}.", ours)

    def tokenizer(self, ours: str = "") -> Values:
        """Return the keys of a `TokenizerConfig`."""
        variant = "1d" if self.get("Encoder.context_type") == "concat" else "2d"
        if self.get("Prologue"):
            self._require("share_semantic_codebook", False)
            self._check_section("SemanticQuantizer")
            variant = "prologue" if self.get("share_semantic_encoder", True) else "post"
        self._check_section("Quantizer")
        values = self._renamed(keys.TOKENIZER, ours=ours)
        if self.get("Prologue") is not None or self.get("Encoder.context_type"):
            values[f"{ours}variant"] = variant
        no_label = self.get("ae_no_label")
        adaptive = self.get("Encoder.use_label", None if no_label is None else True)
        if adaptive is not None:
            self._require("Decoder.use_label", adaptive)
            values[f"{ours}condition"] = _condition(adaptive, sees_label=not no_label)
        values |= self._transformer("Encoder", f"{ours}encoder.", "hw", "l" if variant in ("1d", "prologue") else None)
        decoder_positions = ("l", "hw") if variant == "1d" else ("hw",)
        values |= self._transformer("Decoder", f"{ours}decoder.", *decoder_positions)
        if variant == "post":
            self._require("semantic_input_type", "encoder_output")
            values |= self._transformer("SemanticEncoder", f"{ours}prologue_encoder.", "hw", "l")
        return values

    def prior(self, ours: str = "") -> Values:
        """Return the keys of a `PriorConfig`."""
        self._require("ARModel.conditional_injection", "llamagen", "dit")
        values = self._transformer("ARModel", ours, "l") | self._renamed(keys.PRIOR, ours=ours)
        adaptive = self.get("ARModel.use_label")
        if adaptive is not None:
            by_norms = self.get("ARModel.conditional_injection") == "dit"
            values[f"{ours}condition"] = _condition(adaptive, sees_label=by_norms)
            values[f"{ours}class_token"] = not by_norms
            values.setdefault(f"{ours}separator", False)
        return values

    def _optimizer(self, ours: str, betas: str) -> Values:
        """Translate the keys that all optimizers share. `betas` is the name of this one's β keys, without the digit."""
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
        """Return the keys of a `TrainConfig` that still matter after training."""
        return self._data_and_sampling() | self.tokenizer("model.") | self.prior("prior.")

    def trained_prior(self) -> Values:
        """Return the keys of a `PriorTrainConfig` that still matter after training."""
        return self._data_and_sampling() | self.prior("model.")

    def _either_stage(self, reference: str) -> Values:
        """Translate the training keys of both stages. `reference` is the stage's `eval.` key for the FID reference."""
        self._require("resume_train", False)
        self._require("eval_crop_type", "center")
        self._require("semantic_drop", 0)
        values = self._data_and_sampling()
        if (precision := self.get("precision")) is not None:
            values["run.precision"] = "bf16" if precision in ("bf16", "fp16") else "fp32"
        if phases := self.get("phases"):
            total = sum(phase.num_steps for phase in parse_phases(str(phases)))
            if early := self.get("exp_total_phase_steps"):
                values |= {"run.steps": early, "schedule_steps": total}
            elif reference == "sample_reference":  # Our stage 2 has no phases to take its length from.
                values["run.steps"] = total
        path = self.get("eval_fid_ref_path")
        if path and Path(path).is_file():
            values |= {f"eval.{reference}": path, "eval.features": "inception", "eval.fid_in_training": True}
            values |= {"eval.images": 50_000, "run.best_metric": "eval/fid" if self.get("save_best") else None}
        elif path:
            log.warning("eval_fid_ref_path: %s does not exist, so FID is left out", path)
        return values

    def tokenizer_stage(self) -> Values:
        """Return the keys of a `TrainConfig`."""
        self._check_section("GANLoss")
        self._require("crop_type", "random", "center")
        for key in ("weight_decay", "grad_clip"):
            self._require(f"{key}_dec", self.get(f"{key}_enc", 0.0))
        enc, enc_min, dec, dec_min = map(self.get, ("lr_enc", "lr_enc_min", "lr_dec", "lr_dec_min"))
        if None not in (enc, enc_min, dec, dec_min) and not math.isclose(enc_min * dec, dec_min * enc):
            raise UserError("lr_dec_min must be the same share of lr_dec as lr_enc_min is of lr_enc")
        values = self._either_stage("reconstruction_reference") | self.tokenizer("model.") | self.prior("prior.")
        values |= self._optimizer("optimizer", "beta")
        values |= self._optimizer("discriminator_optimizer", "beta")
        values |= self._optimizer("prior_optimizer", "ar_beta")
        values |= self._renamed(keys.PRIOR_OPTIMIZER | {"grad_clip_ar": "clip"}, ours="prior_optimizer.")
        values |= self._renamed(keys.TOKENIZER_STAGE | {"crop_type": "data.crop"})
        parts = {"enc": "encoder", "dec": "decoder", "gan": "discriminator", "ar": "prior"}
        wanted = [part for flag, part in parts.items() if self.get(f"resume_{flag}")]
        if wanted:
            if not self.get("resume_ckpt_path"):
                raise UserError(f"resume_ckpt_path is empty, so the {wanted[0]} has nowhere to be loaded from")
            values |= {"init_parts": wanted, "run.init_from": self.get("resume_ckpt_path")}
        return values

    def prior_stage(self) -> Values:
        """Return the keys of a `PriorTrainConfig`."""
        self._require("crop_type", "ten_crop", "center", "random")
        values = self._either_stage("sample_reference") | self.prior("model.") | self._optimizer("optimizer", "ar_beta")
        values |= self._renamed(keys.PRIOR_OPTIMIZER, ours="optimizer.")
        values |= self._renamed({"continuous_training": "from_companion"})
        if crop := self.get("crop_type"):
            values["tokens.crops"] = crop.removesuffix("_crop")
            if crop == "random":
                values["data.crop"] = "random"
        if path := self.get("resume_ckpt_path"):
            values |= {"run.init_from": path, "from_companion": False}
        if folder := self.get("pretoken_dir"):
            crops = values.get("tokens.crops", "ten")
            train = _find_token_file(folder, "train", crops)
            # A missing training file keeps its expected name, so that the error names it.
            values["tokens.source"] = train or str(Path(folder, f"train_pretoken_{crops}crop.npz"))
            values["tokens.eval_source"] = _find_token_file(folder, "eval", "center")
        return values


def _find_token_file(folder: str, split: str, crops: str) -> str | None:
    """Find a split's token file under either of the names that the original project gives it."""
    paths = [Path(folder, f"{split}_pretoken{suffix}.npz") for suffix in (f"_{crops}crop", "")]
    return next((str(path) for path in paths if path.exists()), None)
