"""Translating the config that a run of the original leaves in .hydra/config.yaml."""

import re
from pathlib import Path
from typing import Any

from trainkeel.config import flatten, infer_types, read_yaml
from trainkeel.errors import UserError
from trainkeel.io import PathLike

# The keys of the encoder and the decoder: ours, and the original's.
CODER = {
    **{key: key for key in ("mlp_keys", "cnn_keys")},
    **{key: f"mlp.{key}" for key in ("layers", "units")},
    **{key: f"cnn.{key}" for key in ("depth", "mults")},
    "kernel": "cnn.kernel_size",
}
HEAD_KEYS = ("layers", "units", "outscale")
# The keys of the agent: ours, and the original's under `model.`.
AGENT = {
    "model.rep_loss": "rep_loss",
    **{f"model.{key}": f"rssm.{key}" for key in ("deter", "hidden", "stoch", "discrete", "blocks")},
    **{f"model.{key}_layers": f"rssm.{key}_layers" for key in ("dyn", "obs", "img")},
    "model.unimix": "rssm.unimix_ratio",
    "model.prototypes": "dreamer_pro.num_prototypes",
    "model.prototype_dim": "dreamer_pro.proto_dim",
    **{f"model.{part}.{key}": f"{part}.{CODER[key]}" for part in ("encoder", "decoder") for key in CODER},
    "model.decoder.bspace": "decoder.cnn.bspace",
    **{f"model.{head}.{key}": f"{head}.{key}" for head in ("reward", "cont", "actor", "critic") for key in HEAD_KEYS},
    **{f"model.{head}.bins": f"{head}.dist.bin_num" for head in ("reward", "critic")},
    **{f"model.actor.{key}": f"actor.dist.cont.{key}" for key in ("min_std", "max_std")},
    **{f"loss.{key}": key for key in ("kl_free", "imag_horizon", "horizon", "lamb")},
    "loss.entropy": "act_entropy",
    "loss.barlow_lambda": "r2dreamer.lambd",
    "loss.slow_rate": "slow_target_fraction",
    "loss.slow_every": "slow_target_update",
    **{f"loss.pro.{key}": f"dreamer_pro.{key}" for key in ("temperature", "sinkhorn_eps", "sinkhorn_iters")},
    "loss.pro.skip": "dreamer_pro.warm_up",
    "loss.pro.shift": "dreamer_pro.aug.max_delta",
    "loss.pro.slow_rate": "dreamer_pro.ema_update_fraction",
    "loss.pro.slow_every": "dreamer_pro.ema_update_every",
    "loss.pro.freeze": "dreamer_pro.freeze_prototypes_iters",
    **{f"optimizer.{key}": key for key in ("lr", "warmup", "eps", "agc")},
    "optimizer.agc_floor": "pmin",
}
# The keys of the run: ours, and the original's.
RUN = {
    "run.seed": "seed",
    "env.count": "env.env_num",
    "env.steps": "env.steps",
    "env.action_repeat": "env.action_repeat",
    "env.time_limit": "env.time_limit",
    "eval.episodes": "env.eval_episode_num",
    "batch_size": "batch_size",
    "replay.length": "batch_length",
    "replay.capacity": "buffer.max_size",
    "replay.train_ratio": "env.train_ratio",
}
# Options that change what the weights mean, and the one value that we implement.
REQUIRED = {
    r"model\..+\.act": "SiLU",
    r"model\.encoder\.cnn\.norm|model\.encoder\.mlp\.symlog_inputs": True,
    r"model\.(decoder\.mlp|reward|cont|actor|critic)\.symlog_inputs": False,
    r"model\.(reward|critic)\.dist\.name": "symexp_twohot",
    r"model\.cont\.dist\.name": "binary",
    r"model\.actor\.dist\.cont\.name": "bounded_normal",
    r"model\.decoder\.mlp_dist\.name": "symlog_mse",
    r"model\.decoder\.cnn_dist\.name": "mse",
    r"model\.dreamer_pro\.aug\.same_across_time": True,
}


class HydraConfig:
    """The original's config, indexed by dotted keys.

    References such as `${a.b}` are followed here and not by OmegaConf, so that a file cannot make a resolver run.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.values = Path(path), flatten(infer_types(read_yaml(path)))

    def __getitem__(self, key: str) -> Any:
        for _ in range(16):
            if key not in self.values:
                raise UserError(f"{self.path} lacks {key}; expected the .hydra/config.yaml of a run")
            value = self.values[key]
            reference = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
            if reference is None:
                return value
            key = reference[1]
        raise UserError(f"{self.path}: {key} refers to itself")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.values else default

    def agent_settings(self, multi_discrete: bool) -> dict[str, Any]:
        """Return the values of our `model`, `loss` and `optimizer` keys."""
        for pattern, known in REQUIRED.items():
            for key in self.values:
                if re.fullmatch(pattern, key) and self[key] != known:
                    raise UserError(f"{self.path}: {key}={self[key]} is not supported, only {known}")
        settings = {ours: self[f"model.{theirs}"] for ours, theirs in AGENT.items()}
        if self.get("model.decoder.cnn.units") != settings["model.decoder.units"]:
            raise UserError(f"{self.path}: model.decoder.cnn.units and .mlp.units differ, which is not supported")
        scales = (key for key in self.values if key.startswith("model.loss_scales."))
        settings |= {key.replace("model.loss_scales", "loss.scales"): self[key] for key in scales}
        unimix = self[f"model.actor.dist.{'multi_disc' if multi_discrete else 'disc'}.unimix_ratio"]
        return settings | {"model.actor.unimix": unimix, "optimizer.betas": [self["model.beta1"], self["model.beta2"]]}

    def run_settings(self) -> dict[str, Any]:
        """Return the values of our keys for collection, replay and evaluation."""
        return {ours: self[theirs] for ours, theirs in RUN.items() if theirs in self.values}
