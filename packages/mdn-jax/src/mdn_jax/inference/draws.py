"""Posterior draws with their names: the summary table, and the files that they are saved as."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.rows import as_rows
from mdn_jax.inference import arviz_groups
from trainkeel.errors import UserError, import_extra, suggestion
from trainkeel.io import PathLike, atomic_file, check_output, csv_bytes

SUFFIXES, VERSION = (".csv", ".npz", ".nc"), 1
QUANTILES = {"5%": 0.05, "median": 0.5, "95%": 0.95}
SHOWN = 20  # The printed table stops after this many observations.
BLOCK = 2**20  # The summary works on about this many values at a time.


def find_position(labels: Sequence[str], observation: int | str) -> int:
    """Return the position of an observation that is given by its position or by its label."""
    if isinstance(observation, str):
        if observation not in labels:
            raise UserError(f"there is no observation {observation}; {suggestion(observation, labels[:1000])}")
        return labels.index(observation)
    if not -len(labels) <= observation < len(labels):
        raise UserError(f"there is no observation at position {observation}; there are {len(labels)}")
    return observation


@dataclass(frozen=True, repr=False)
class Draws:
    """Posterior draws for one or more observations. Printing them gives the summary table.

    Args:
        values: The draws, [observations, draws, parameters].
        names: The name of each parameter.
        labels: The label of each observation.
        x: The observations, [observations, ...].
        misfit_p_value: For each observation, the share of simulations that are at least as unusual, [observations].
            A small one says that the simulator does not make such data. It is NaN for a model without the test.
        probabilities: For each categorical parameter, the probability of each label, [observations]. Its draws are
            the labels' numbers, from 0.
        columns: The names of the columns of x, if they are known.
        index: The row labels as pandas had them, if the observations were a data frame.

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
    misfit_p_value: NDArray[Any] | None = None
    probabilities: Mapping[str, Mapping[str, NDArray[Any]]] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    index: Any = None

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return the draws of one parameter, [observations, draws]."""
        if name not in self.names:
            raise KeyError(f"there is no parameter {name}; {suggestion(str(name), self.names)}")
        return self.values[..., self.names.index(name)]

    def summary(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Summarise each parameter for each observation.

        Args:
            limit: Summarise only this many observations.

        Returns:
            Rows with the keys `observation`, `parameter`, `mean`, `sd`, `5%`, `median` and `95%`, and from `infer`
            also `misfit_p_value`. A categorical parameter has a row for each label, such as `model=erlang`, whose
            `mean` is its probability.
        """
        return list(self._summary_rows(limit))

    def _summary_rows(self, limit: int | None = None) -> Iterator[dict[str, Any]]:
        count, size = len(self.labels[:limit]), max(BLOCK // self.values[0].size, 1)
        levels = np.array(list(QUANTILES.values()))
        for start in range(0, count, size):
            values = self.values[start : min(start + size, count)].astype(np.float64)
            quantiles = np.quantile(values, levels, 1, method="inverted_cdf")
            table = np.stack([values.mean(1), values.std(1), *quantiles], -1)  # [observations, parameters, 5]
            for i, own in enumerate(table.tolist(), start):
                misfit = {} if self.misfit_p_value is None else {"misfit_p_value": float(self.misfit_p_value[i])}
                for name, numbers in zip(self.names, own, strict=True):
                    for parameter, row in (self._indicators(name, i) or {name: numbers}).items():
                        statistics = dict(zip(("mean", "sd", *QUANTILES), row, strict=True))
                        yield {"observation": self.labels[i], "parameter": parameter, **statistics, **misfit}

    def _indicators(self, name: str, i: int) -> dict[str, list[float]]:
        """Summarise, for each label of a categorical parameter, the variable that is 1 for that label and else 0."""
        shares = {f"{name}={label}": float(p[i]) for label, p in self.probabilities.get(name, {}).items()}
        return {
            title: [p, (p * (1 - p)) ** 0.5, *(float(level > 1 - p) for level in QUANTILES.values())]
            for title, p in shares.items()
        }

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        rows = self.summary(SHOWN)
        lines = [list(rows[0]), *([_shown(key, value, row["sd"]) for key, value in row.items()] for row in rows)]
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
            if self.probabilities:
                file.write(csv_bytes(self._labelled_rows(label, draws), "\n"))
                continue
            # The label is part of the row's format, so it is quoted once and its % signs are doubled.
            start = csv_bytes([[label, ""]], "\n").decode().removesuffix("\n").replace("%", "%%")
            pattern = start + "%d" + ",%.9g" * len(self.names) + "\n"
            numbered = np.column_stack([np.arange(len(draws)), draws])
            file.write((pattern * len(draws) % tuple(numbered.ravel().tolist())).encode())

    def _labelled_rows(self, label: str, draws: NDArray[Any]) -> list[list[Any]]:
        """Return one observation's rows of the CSV file, with each category as its label."""
        columns: list[Any] = []
        for name, column in zip(self.names, draws.T.tolist(), strict=True):
            categories = list(self.probabilities.get(name, ()))
            columns.append([categories[int(value)] if categories else float(f"{value:.9g}") for value in column])
        return [[label, number, *cells] for number, cells in enumerate(zip(*columns, strict=True))]

    def _write_npz(self, file: IO[bytes]) -> None:
        extras: dict[str, Any] = {f"categories_{self.names.index(n)}": list(p) for n, p in self.probabilities.items()}
        if self.misfit_p_value is not None:
            extras["misfit_p_value"] = self.misfit_p_value
        np.savez(file, version=VERSION, draws=self.values, names=self.names, observations=self.labels, **extras)

    def _write_netcdf(self, file: IO[bytes]) -> None:
        arviz_groups.write_netcdf(self.to_arviz(), file)

    def save_summary(self, path: PathLike) -> Path:
        """Write the summary table.

        Args:
            path: A .csv file.

        Returns:
            The file that was written.
        """
        rows, path = self._summary_rows(), check_output(path, ".csv")
        with atomic_file(path) as file:
            file.write(csv_bytes([list(self.summary(1)[0])], "\n"))
            while block := list(islice(rows, 10_000)):
                file.write(csv_bytes([list(row.values()) for row in block], "\n"))
        return path

    def to_pandas(self) -> Any:
        """Convert the draws to a data frame, in which a categorical parameter has its labels.

        Returns:
            A column for each parameter, and a row for each `observation` and `draw`, which are its index.

        Raises:
            UserError: If pandas is missing.
        """
        pandas = import_extra("pandas", "mdn-jax", "pandas")
        observations = self.labels if self.index is None else self.index.to_flat_index()
        levels = {"observation": observations, "draw": range(self.values.shape[1])}
        index = pandas.MultiIndex.from_product(list(levels.values()), names=list(levels))
        frame = pandas.DataFrame(self.values.reshape(len(index), -1), index, list(self.names), copy=True)
        for name, labels in self.probabilities.items():
            frame[name] = pandas.Categorical.from_codes(frame[name].astype(int), list(labels))
        return frame

    def to_arviz(self) -> Any:
        """Convert the draws to one ArviZ chain. Several observations get a further dimension, `observation`.

        `observed_data` has x by `observation` and `column`, and the `misfit_p_value`. A categorical parameter has
        its labels in the attribute `categories`.

        Returns:
            A `DataTree` under ArviZ 1, and an `InferenceData` before it.

        Raises:
            UserError: If ArviZ is missing, or cannot hold a parameter's name.
        """
        values, mask, times = as_rows(self.x)
        extras = {"mask": mask, "times": times, "misfit_p_value": self.misfit_p_value}
        observed = {"x": np.asarray(values)} | {key: np.asarray(a, float) for key, a in extras.items() if a is not None}
        groups = {"posterior": arviz_groups.parameter_group(self.values, self.names), "observed_data": observed}
        return arviz_groups.to_arviz(groups, self.labels, self.columns, self.probabilities)


def _shown(key: str, value: Any, sd: float) -> str:
    """Format a number to three digits of the standard deviation, and a text without control characters."""
    if isinstance(value, str):
        return "".join(character if character.isprintable() else " " for character in value)
    if key == "misfit_p_value":
        return f"{value:.2g}"
    places = 2 - int(np.floor(np.log10(sd))) if sd > 0 else 0
    return f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e9 else f"{value:.5g}"
