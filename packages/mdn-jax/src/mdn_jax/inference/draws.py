"""Posterior draws with their names: the summary table, and the files that they are saved as."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.rows import as_rows
from trainkeel.errors import UserError, import_extra
from trainkeel.io import PathLike, atomic_file, check_output, csv_bytes

SUFFIXES, VERSION = (".csv", ".npz", ".nc"), 1
QUANTILES = {"5%": 0.05, "median": 0.5, "95%": 0.95}
SHOWN = 20  # The printed table stops after this many observations.


def require_netcdf() -> None:
    """Refuse a .nc output if a library that writes it is missing."""
    for module in ("arviz", "h5netcdf", "h5py"):
        import_extra(module, "mdn-jax", "arviz")


@dataclass(frozen=True)
class Draws:
    """Posterior draws for one or more observations. Printing them gives the summary table.

    Args:
        values: The draws, [observations, draws, parameters].
        names: The name of each parameter.
        labels: The label of each observation.
        x: The observations, [observations, ...].

    Example:
        >>> draws = Draws(np.arange(6.0).reshape(1, 3, 2), ("a", "b"), ("north",), np.zeros((1, 1)))
        >>> draws["b"].tolist()
        [[1.0, 3.0, 5.0]]
        >>> draws.summary()[0]["median"]
        2.0
    """

    values: NDArray[Any]
    names: tuple[str, ...]
    labels: tuple[str, ...]
    x: Any

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return the draws of one parameter, [observations, draws]."""
        return self.values[..., {name: j for j, name in enumerate(self.names)}[name]]

    def summary(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Summarise each parameter for each observation.

        Args:
            limit: Summarise only this many observations.

        Returns:
            Rows with the keys `observation`, `parameter`, `mean`, `sd`, `5%`, `median` and `95%`.
        """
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
        aligners = [str.ljust] * 2 + [str.rjust] * (len(widths) - 2)  # The two columns of text come first.
        text = ["  ".join(align(c, w) for align, c, w in zip(aligners, line, widths, strict=True)) for line in lines]
        if len(self.labels) > SHOWN:
            text.append(f"... and {len(self.labels) - SHOWN:,} more observations; --summary-out FILE writes all")
        return "\n".join(text)

    def save(self, path: PathLike) -> Path:
        """Write the draws.

        Args:
            path: A .csv file, which gets a row per draw, an .npz file, or an .nc file for ArviZ.

        Returns:
            The file that was written.

        Raises:
            UserError: If the suffix is another, or ArviZ is needed and missing.
        """
        path = check_output(path, *SUFFIXES)
        write = {".csv": self._write_csv, ".npz": self._write_npz, ".nc": self._write_netcdf}[path.suffix.lower()]
        with atomic_file(path) as file:
            write(file)
        return path

    def _write_csv(self, file: IO[bytes]) -> None:
        file.write(csv_bytes([["observation", "draw", *self.names]], "\n"))
        for label, draws in zip(self.labels, self.values, strict=True):
            # The label is part of the row's format, so it is quoted once and its % signs are doubled.
            start = csv_bytes([[label, ""]], "\n").decode().removesuffix("\n").replace("%", "%%")
            pattern = start + "%d" + ",%.9g" * len(self.names) + "\n"
            numbered = np.column_stack([np.arange(len(draws)), draws])
            file.write((pattern * len(draws) % tuple(numbered.ravel().tolist())).encode())

    def _write_npz(self, file: IO[bytes]) -> None:
        np.savez(file, version=VERSION, draws=self.values, names=self.names, observations=self.labels)

    def _write_netcdf(self, file: IO[bytes]) -> None:
        require_netcdf()
        with tempfile.TemporaryDirectory() as folder:  # ArviZ writes only to a file that it can name.
            self.to_arviz().to_netcdf(f"{folder}/draws.nc", engine="h5netcdf")
            with Path(folder, "draws.nc").open("rb") as written:
                shutil.copyfileobj(written, file)

    def save_summary(self, path: PathLike) -> Path:
        """Write the summary table.

        Args:
            path: A .csv file.

        Returns:
            The file that was written.
        """
        rows, path = self.summary(), check_output(path, ".csv")
        with atomic_file(path) as file:
            file.write(csv_bytes([list(rows[0]), *(list(row.values()) for row in rows)], "\n"))
        return path

    def to_arviz(self) -> Any:
        """Convert the draws to one ArviZ chain. Several observations get a further dimension, `observation`.

        Returns:
            A `DataTree` under ArviZ 1, and an `InferenceData` before it.

        Raises:
            UserError: If ArviZ is missing, or cannot hold a parameter's name.
        """
        if clash := [name for name in self.names if name in ("chain", "draw", "observation") or "/" in name]:
            raise UserError(f"ArviZ cannot hold a parameter named {clash[0]}; save as .csv or .npz")
        values, mask, times = as_rows(self.x)
        extras = {name: np.asarray(a, float) for name, a in (("mask", mask), ("times", times)) if a is not None}
        posterior = {name: self[name] for name in self.names}
        axes: dict[str, Any] = {}
        if len(self.labels) != 1:
            posterior = {name: draws.T[None] for name, draws in posterior.items()}
            axes = {"coords": {"observation": list(self.labels)}, "dims": {name: ["observation"] for name in posterior}}
        arviz = import_extra("arviz", "mdn-jax", "arviz")
        groups = {"posterior": posterior, "observed_data": {"x": np.asarray(values), **extras}}
        if arviz.__version__.startswith("0."):  # Python 3.11 can have no later one.
            return arviz.from_dict(**groups, **axes)
        return arviz.from_dict(groups, **axes)


def _shown(value: Any, sd: float) -> str:
    """Format a number to three digits of the standard deviation, and a text without control characters."""
    if isinstance(value, str):
        return "".join(character if character.isprintable() else " " for character in value)
    places = 2 - int(np.floor(np.log10(sd))) if sd > 0 else 0
    return f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e9 else f"{value:.5g}"
