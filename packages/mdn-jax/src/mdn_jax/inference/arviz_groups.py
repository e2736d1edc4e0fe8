"""Builds ArviZ's data from arrays, for ArviZ 0 and 1 alike."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainkeel.errors import UserError, import_extra

RESERVED = ("chain", "draw", "observation")
Groups = dict[str, dict[str, Any]]


def require_netcdf() -> None:
    """Refuse a .nc output if a library that writes it is missing."""
    for module in ("arviz", "h5netcdf", "h5py"):
        import_extra(module, "mdn-jax", "arviz")


def parameter_group(values: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return draws [observations, draws, d] as one chain for each parameter. One observation gets no axis."""
    if clash := [name for name in names if name in RESERVED or "/" in name]:
        raise UserError(f"ArviZ cannot hold a parameter named {clash[0]}; save as .csv or .npz")
    return {name: values[..., j] if len(values) == 1 else values[..., j].T[None] for j, name in enumerate(names)}


def to_arviz(groups: Groups, labels: Sequence[str], columns: Sequence[str], categories: Mapping[str, Any]) -> Any:
    """Label the axes of the groups, in which the observed `x` is [observations, ..., columns]."""
    arviz = import_extra("arviz", "mdn-jax", "arviz")
    shape = np.shape(groups["observed_data"]["x"])
    axes = ["observation", *(["row"] if len(shape) == 3 else [f"axis_{i}" for i in range(1, len(shape) - 1)]), "column"]
    coords = {"observation": list(labels), "column": list(columns) or [f"x_{j}" for j in range(shape[-1])]}
    data_dims = {"x": axes[: len(shape)], "mask": axes[:2], "times": axes[:2], "misfit_p_value": axes[:1]}

    def convert(name: str, variables: Mapping[str, Any]) -> Any:
        # Each group is converted alone, since a parameter may be called x too.
        parameter_dims = {key: ["observation"] for key in variables if len(labels) != 1}
        options = {"coords": coords, "dims": parameter_dims if name in ("posterior", "prior") else data_dims}
        if arviz.__version__.startswith("0."):  # Python 3.11 can have no later one.
            return arviz.from_dict(**{name: variables}, **options)[name]
        return arviz.from_dict({name: variables}, **options)[name].to_dataset()

    datasets = {name: convert(name, variables) for name, variables in groups.items()}
    for name, own in categories.items():
        datasets["posterior"][name].attrs["categories"] = list(own)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return import_extra("xarray", "mdn-jax", "arviz").DataTree.from_dict(datasets)


def write_netcdf(data: Any, file: IO[bytes]) -> None:
    require_netcdf()
    with tempfile.TemporaryDirectory() as folder:  # ArviZ writes only to a file that it can name.
        data.to_netcdf(f"{folder}/draws.nc", engine="h5netcdf")
        with Path(folder, "draws.nc").open("rb") as written:
            shutil.copyfileobj(written, file)
