"""What describes a posterior apart from its arrays, and how a checkpoint records that."""

from dataclasses import dataclass
from typing import Any, Protocol

from mdn_jax.data.supports import Support, default_names, encode_table
from mdn_jax.distributions.density import Density
from mdn_jax.models.ensemble import Ensemble
from mdn_jax.models.links import Link, Links
from mdn_jax.models.networks import Networks
from mdn_jax.models.observations import Layout, by_name
from trainkeel.config import to_dict

PACKAGE, VERSION = "mdn-jax", 2


class Architecture(Protocol):
    """What a posterior needs of its networks, which are this package's or the original project's."""

    @property
    def families(self) -> tuple[str, ...]: ...

    @property
    def has_log_prob(self) -> bool: ...

    def density(self, weights: dict[str, Any], x: Any) -> Density:
        """Return the density for scaled observations [B, ...]. Every array in it has that leading axis."""


@dataclass(frozen=True)
class Spec:
    """Everything about a posterior except its arrays. Posteriors with equal specs share their compiled code."""

    names: tuple[str, ...]
    supports: tuple[Support, ...]
    layout: Layout
    architecture: Architecture

    @property
    def links(self) -> Links:
        return Links(tuple(map(Link, self.supports, self.architecture.families)))


def describe(spec: Spec) -> dict[str, Any]:
    """Return the metadata that a checkpoint needs, besides the weights, to build the posterior again."""
    architecture = spec.architecture
    info = {"package": PACKAGE, "version": VERSION, "names": list(spec.names), "layout": to_dict(spec.layout)}
    info |= {"supports": [support.plain() for support in spec.supports], "families": list(architecture.families)}
    if isinstance(architecture, Ensemble):
        info["likelihood"] = {"columns": list(architecture.columns), "whole": list(architecture.whole)}
    if isinstance(architecture, Networks | Ensemble):
        return info | {"model": to_dict(architecture.config)}
    return info | {"original": to_dict(architecture)}


def in_parameter_order(theta: Any, spec: Spec) -> Any:
    """Match θ's columns by name, and number its labels. A data frame keeps its order if the model has no names."""
    names = spec.names
    if names == default_names(len(names)) and hasattr(theta, "iloc") and not set(names) <= set(theta.keys()):
        return theta
    return by_name(encode_table(theta, dict(zip(names, spec.supports, strict=True))), names, "theta")
