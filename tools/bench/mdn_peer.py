"""sbi, as the peer of mdn-jax."""

import contextlib
import importlib
import sys
import tempfile
from typing import Any

import numpy as np

from mdn_jax import Simulations
from tools.bench.harness import use_peer

VERSION = "0.28.0"


def train_sbi(data: Simulations, estimator: str, seed: int, method: str = "NPE") -> Any:
    """Train sbi's NPE or NLE with its defaults, and return the posterior. The prior must be a box or log-normal."""
    import torch

    use_peer("sbi", f"sbi=={VERSION}", "nflows==0.14", "skorch", "tabulate", "zuko")
    inference, utils = (importlib.import_module(f"sbi.{name}") for name in ("inference", "utils"))
    torch.manual_seed(seed)
    low, high = torch.tensor([support[:2] for support in data.supports], dtype=torch.float32).T
    if high.isfinite().all():
        prior = utils.BoxUniform(low, high)
    else:
        logs = tensor(data.theta).log()
        prior = torch.distributions.Independent(torch.distributions.LogNormal(logs.mean(0), logs.std(0)), 1)
    # It prints to standard output, and writes logs into the current folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        trainer = getattr(inference, method)(prior, density_estimator=estimator, show_progress_bars=False)
        trainer.append_simulations(tensor(data.theta), tensor(data.x)).train()
        return trainer.build_posterior()


def tensor(array: Any) -> Any:
    import torch

    return torch.tensor(np.asarray(array), dtype=torch.float32)


def sbi_log_density(posterior: Any, data: Simulations) -> float:
    """Return the estimator's mean log density, without sbi's correction for mass that leaks out of the prior."""
    return float(posterior.posterior_estimator.log_prob(tensor(data.theta)[None], tensor(data.x)).detach().mean())


def sbi_sample(posterior: Any, x: Any, n: int, **options: Any) -> Any:
    return posterior.sample((n,), x=tensor(x), show_progress_bars=False, **options).numpy()
