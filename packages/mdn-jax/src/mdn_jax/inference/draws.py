"""Posterior draws with their names: the summary table, and the files that they are saved as."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.rows import Rows, values_of
from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, atomic_file, check_output, csv_bytes

SUFFIXES, VERSION = (".csv", ".npz", ".nc"), 1
QUANTILES = {"5%": 0.05, "median": 0.5, "95%": 0.95}
SHOWN = 20  # Observations in the printed table.


def require_netcdf() -> None:
    """Refuse a .nc output if a library that writes it is missing."""
    for module in ("arviz", "h5netcdf", "h5py"):
        import_extra(module, "mdn-jax", "arviz")


@dataclass(frozen=True)
class Draws:
    values: NDArray[Any]  # [observations, draws, parameters]
    names: tuple[str, ...]
    labels: tuple[str, ...]  # Of the observations.
    x: Any  # [observations, ...]

    def __getitem__(self, name: str) -> NDArray[Any]:
        """One parameter, [observations, draws]."""
        return self.values[..., {name: j for j, name in enumerate(self.names)}[name]]

    def summary(self, limit: int | None = None) -> list[dict[str, Any]]:
        """A row per observation and parameter, with the mean, the deviation, the median and the 90% interval."""
        values = self.values[:limit].astype(np.float64)
        columns = {"mean": values.mean(1), "sd": values.std(1)}
        columns |= zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), 1, method="inverted_cdf"), strict=True)
        return [
            {"observation": label, "parameter": name, **{key: float(column[i, j]) for key, column in columns.items()}}
            for i, label in enumerate(self.labels[:limit])
            for j, name in enumerate(self.names)
        ]

    def __str__(self) -> str:
        rows = self.summary(SHOWN)
        lines = [list(rows[0]), *([_shown(value, row["sd"]) for value in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = [
            "  ".join(cell.ljust(widths[j]) if j < 2 else cell.rjust(widths[j]) for j, cell in enumerate(line))
            for line in lines
        ]
        more = len(self.labels) - SHOWN
        return "\n".join(text + [f"... and {more:,} more observations; --summary-out FILE writes all"] * (more > 0))

    def save(self, path: PathLike) -> Path:
        """As .csv (a row per draw), .npz, or ArviZ's .nc."""
        path = check_output(path, *SUFFIXES)
        if path.suffix.lower() == ".nc":
            require_netcdf()
            with tempfile.TemporaryDirectory() as folder:  # ArviZ writes only to a file that it can name.
                self.to_arviz().to_netcdf(written := f"{folder}/draws.nc", engine="h5netcdf")
                with Path(written).open("rb") as source, atomic_file(path) as file:
                    shutil.copyfileobj(source, file)
            return path
        with atomic_file(path) as file:
            if path.suffix.lower() == ".npz":
                np.savez(file, version=VERSION, draws=self.values, names=self.names, observations=self.labels)
                return path
            file.write(csv_bytes([["observation", "draw", *self.names]], "\n"))
            pattern = ",".join(["%d", *["%.9g"] * len(self.names)])
            for label, draws in zip(self.labels, self.values, strict=True):
                start = csv_bytes([[label, ""]], "\n").decode().removesuffix("\n").replace("%", "%%")
                numbered = np.column_stack([np.arange(len(draws)), draws])
                file.write(((start + pattern + "\n") * len(draws) % tuple(numbered.ravel().tolist())).encode())
        return path

    def save_summary(self, path: PathLike) -> Path:
        rows, path = self.summary(), check_output(path, ".csv")
        with atomic_file(path) as file:
            file.write(csv_bytes([list(rows[0]), *(list(row.values()) for row in rows)], "\n"))
        return path

    def to_arviz(self) -> Any:
        """Return the draws as one chain: a `DataTree` under ArviZ 1, and an `InferenceData` before it.

        Several observations get a further dimension, `observation`.
        """
        if clash := [name for name in self.names if name in ("chain", "draw", "observation") or "/" in name]:
            raise UserError(f"ArviZ cannot hold a parameter named {clash[0]}; save as .csv or .npz")
        observed = {"x": np.asarray(values_of(self.x))}
        if isinstance(self.x, Rows):
            observed |= {
                name: np.asarray(a, float) for name in ("mask", "times") if (a := getattr(self.x, name)) is not None
            }
        posterior = {name: self[name] for name in self.names}
        axes: dict[str, Any] = {}
        if len(self.labels) != 1:
            posterior = {name: draws.T[None] for name, draws in posterior.items()}
            axes = {"coords": {"observation": list(self.labels)}, "dims": {name: ["observation"] for name in posterior}}
        arviz = import_extra("arviz", "mdn-jax", "arviz")
        groups = {"posterior": posterior, "observed_data": observed}
        if arviz.__version__.startswith("0."):  # Python 3.11 can have no later one.
            return arviz.from_dict(**groups, **axes)
        return arviz.from_dict(groups, **axes)


def _shown(value: Any, sd: float) -> str:
    """Numbers to three digits of the deviation, and text without control characters."""
    if isinstance(value, str):
        return "".join(character if character.isprintable() else " " for character in value)
    places = 2 - int(np.floor(np.log10(sd))) if sd > 0 else 0
    return f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e9 else f"{value:.5g}"
