"""Loads a run folder of the original project as a `Posterior`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mdn_jax.data.floats import as_floats
from mdn_jax.data.supports import NAMED, default_names
from mdn_jax.models.observations import Layout, given_statistics
from mdn_jax.models.posterior import Posterior
from mdn_jax.models.scaling import Scaling
from mdn_jax.models.spec import Spec
from mdn_jax.original.checkpoints import GENERATOR, SHARED, read_params
from mdn_jax.original.networks import OriginalNetworks, Tree
from trainkeel.errors import UserError
from trainkeel.io import PathLike

log = logging.getLogger(__name__)
SUPPORTS = {"gaussian": "real", "gamma": "positive", "beta": "unit", "negative_binomial": "count"}


def load_original(
    run_dir: PathLike, *, x_mean: Any = None, x_std: Any = None, names: Sequence[str] | None = None
) -> Posterior:
    """Load a run of the original project, in any of its layouts.

    Args:
        run_dir: The folder that holds `post_mdn`.
        x_mean: The means by which the run's script standardised x. The script never saved them.
        x_std: The standard deviations by which it did so.
        names: The names of the parameters, by default theta_0, theta_1, ...

    Returns:
        The posterior.

    Raises:
        FileNotFoundError: If the folder or one of its checkpoints is missing.
        UserError: If the networks fit none of the layouts, or the names or statistics do not fit the networks.
    """
    run = Path(run_dir)
    if not run.is_dir():
        raise FileNotFoundError(f"there is no run folder {run}")
    shared = run / "post_mdn" / SHARED
    weights = {"marginals": read_params(shared) if shared.is_dir() else _per_coordinate(run / "post_mdn")}
    implicit = (run / "y_mdn" / "ckpt_0").is_dir()
    if implicit:
        weights["y_marginals"] = _per_coordinate(run / "y_mdn")
    if implicit or (run / GENERATOR).is_dir():
        weights["copula"] = read_params(run / GENERATOR)
    else:
        log.warning("%s has no %s, so its parameters are treated as independent", run, GENERATOR)
    weights = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), weights)
    try:
        networks, p = _identify(weights["marginals"], implicit)
        jax.eval_shape(lambda x: _trial_draw(networks, weights, x), jnp.zeros((1, p)))
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(f"the networks in {run} fit none of the original's layouts ({error!r:.150})") from error
    if "negative_binomial" in networks.families and (x_mean is None or x_std is None):
        log.warning("the script of count runs standardises x: without x_mean and x_std, x must be standardised already")
    d = len(networks.families)
    names = tuple(names or default_names(d))
    if len(set(names)) != d or len(names) != d:
        raise UserError(f"{run} has {d} parameters, which need {d} different names; got {', '.join(names)}")
    statistics = given_statistics(_statistic("x_mean", x_mean, 0, p), _statistic("x_std", x_std, 1, p))
    spec = Spec(names, tuple(NAMED[SUPPORTS[family]] for family in networks.families), Layout((p,)), networks)
    identity = Scaling(shift=np.zeros(d, np.float32), scale=np.ones(d, np.float32), heavy=np.zeros(d, np.float32))
    return Posterior(spec, weights | {"x": statistics, "theta": identity._asdict()})


def _per_coordinate(folder: Path) -> Tree:
    """Read the checkpoints ckpt_0, ckpt_1, ... in a folder."""
    found = {path.name for path in folder.glob("ckpt_*") if re.fullmatch(r"ckpt_\d+", path.name)}
    if not found:
        raise UserError(f"{folder.parent} is not a run of the original: it has no {folder.name}/ckpt_0 or {SHARED}")
    return {name: read_params(folder / name) for name in (f"ckpt_{j}" for j in range(len(found)))}


def _identify(tree: Tree, implicit: bool) -> tuple[OriginalNetworks, int]:
    """Return the networks that these marginals belong to, and the width of x."""
    p = len(tree.get("ckpt_0", tree)["Dense_0"]["kernel"])
    if "ckpt_0" in tree:
        return OriginalNetworks("separate", ("gaussian",) * len(tree), implicit), p
    if "VmapDense_0" in tree:
        return OriginalNetworks("shared", ("gaussian",) * len(tree["VmapDense_0"]["kernel"]), implicit), p
    families = ("beta", "negative_binomial", "gamma") if "nb_logits" in tree else ("gaussian", "gamma", "beta")
    return OriginalNetworks("named", families, implicit), p


def _trial_draw(networks: OriginalNetworks, weights: Tree, x: jax.Array) -> Any:
    """Run every network once, so that tracing finds shapes that do not fit."""
    density = networks.density(weights, x)
    return jax.tree.map(lambda a: a[0], density).sample(jax.random.key(0), 1) if networks.implicit else density


def _statistic(name: str, given: Any, default: float, p: int) -> Any:
    values = np.full(p, default, float) if given is None else as_floats(given, name).ravel()
    if values.shape != (p,) or not np.isfinite(values).all():
        raise UserError(f"{name} must hold {p} finite numbers, one per column of x; it has {values.size}")
    return values
