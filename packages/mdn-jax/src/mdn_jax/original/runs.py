"""A run folder of the original, as a `Posterior`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mdn_jax.data.floats import as_floats
from mdn_jax.data.supports import NAMED
from mdn_jax.models.observations import Layout, given_statistics
from mdn_jax.models.posterior import Posterior, Spec
from mdn_jax.models.scaling import identity_scaling
from mdn_jax.original.checkpoints import GENERATOR, SHARED, read_params
from mdn_jax.original.networks import OriginalNetworks, Tree
from trainkeel.errors import UserError
from trainkeel.io import PathLike, check_output, read_npz

log = logging.getLogger(__name__)
SUPPORTS = {"gaussian": "real", "gamma": "positive", "beta": "unit", "negative_binomial": "count"}


def load_original(
    run_dir: PathLike, *, x_mean: Any = None, x_std: Any = None, names: Sequence[str] | None = None
) -> Posterior:
    """Load a run of the original project, in any of its layouts.

    Args:
        x_mean: With `x_std`, the statistics by which the run's script standardised x. It never saved them.
        names: Of the parameters; by default theta_0, theta_1, ...
    """
    run = Path(run_dir)
    if not run.is_dir():
        raise FileNotFoundError(f"there is no run folder {run}")
    shared = run / "post_mdn" / SHARED
    weights = {"marginals": read_params(shared) if shared.is_dir() else _per_coordinate(run / "post_mdn")}
    if implicit := (run / "y_mdn" / "ckpt_0").is_dir():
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
    names = tuple(names or (f"theta_{j}" for j in range(d)))
    if len(set(names)) != d or len(names) != d:
        raise UserError(f"{run} has {d} parameters, which need {d} different names; got {', '.join(names)}")
    statistics = given_statistics(_statistic("x_mean", x_mean, 0, p), _statistic("x_std", x_std, 1, p))
    spec = Spec(names, tuple(NAMED[SUPPORTS[family]] for family in networks.families), Layout((p,)), networks)
    return Posterior(spec, weights | {"x": statistics, "theta": identity_scaling(d)._asdict()})


def import_original(
    path: PathLike, out: PathLike, *, statistics: PathLike | None = None, names: Sequence[str] | None = None
) -> Path:
    """Convert a run of the original to an export. `statistics` is an .npz with `x_mean` and `x_std`."""
    check_output(out, folder=True, inputs=[path, statistics])
    given = read_npz(statistics, ("x_mean", "x_std")) if statistics else {}
    return load_original(path, x_mean=given.get("x_mean"), x_std=given.get("x_std"), names=names).save(out)


def _per_coordinate(folder: Path) -> Tree:
    found = {path.name for path in folder.glob("ckpt_*") if re.fullmatch(r"ckpt_\d+", path.name)}
    if not found:
        raise UserError(f"{folder.parent} is not a run of the original: it has no {folder.name}/ckpt_0 or {SHARED}")
    return {name: read_params(folder / name) for name in (f"ckpt_{j}" for j in range(len(found)))}


def _identify(tree: Tree, implicit: bool) -> tuple[OriginalNetworks, int]:
    """The networks that these marginals belong to, and the width of x."""
    if "ckpt_0" in tree:
        return OriginalNetworks("separate", ("gaussian",) * len(tree), implicit), len(
            tree["ckpt_0"]["Dense_0"]["kernel"]
        )
    p = len(tree["Dense_0"]["kernel"])
    if "VmapDense_0" in tree:
        return OriginalNetworks("shared", ("gaussian",) * len(tree["VmapDense_0"]["kernel"]), implicit), p
    families = ("beta", "negative_binomial", "gamma") if "nb_logits" in tree else ("gaussian", "gamma", "beta")
    return OriginalNetworks("named", families, implicit), p


def _trial_draw(networks: OriginalNetworks, weights: Tree, x: jax.Array) -> Any:
    density = networks.density(weights, x)
    return jax.tree.map(lambda a: a[0], density).sample(jax.random.key(0), 1) if networks.implicit else density


def _statistic(name: str, given: Any, default: float, p: int) -> Any:
    values = np.full(p, default, float) if given is None else as_floats(given, name).ravel()
    if values.shape != (p,) or not np.isfinite(values).all():
        raise UserError(f"{name} must hold {p} finite numbers, one per column of x; it has {values.size}")
    return values
