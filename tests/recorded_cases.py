"""Replay recorded calls of a package's helpers.

A file is {"package": NAME, "cases": [...]}. A case has an "id", names a public attribute in "call", and gives "args"
and "kwargs". It is checked by "expect" (with "rtol" and "atol"), "dtype" or "raises", and "then" lists further steps
on its result, each a "method" or an "attr" with the same checks. Values are JSON, in which {"$torch": data},
{"$numpy": data} and {"$jax": data} (with a "dtype"), {"$tuple": [...]} and {"$call": name, ...} stand for objects.

    @pytest.mark.parametrize("case", load_cases("tokenizer_train"), ids=str)
    def test_recorded(case):
        case.check()
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pytest

DATA = Path(__file__).parent / "data"


def load_cases(folder: str) -> list["Case"]:
    """The cases of `tests/data/<folder>/cases.json`."""
    recorded = json.loads((DATA / folder / "cases.json").read_text(encoding="utf-8"))
    return [Case(recorded["package"], record) for record in recorded["cases"]]


@dataclass(frozen=True)
class Case:
    package: str
    record: dict[str, Any]

    def __str__(self) -> str:
        return str(self.record["id"])

    def check(self) -> None:
        result = self._step(getattr(import_module(self.package), self.record["call"]), self.record)
        for step in self.record.get("then", []):
            self._step(getattr(result, step.get("method") or step["attr"]), step)

    def _step(self, member: Any, step: dict[str, Any]) -> Any:
        args, kwargs = self._arguments(step)
        if "raises" in step:
            with pytest.raises(Exception) as caught:
                member(*args, **kwargs)
            assert step["raises"] in [kind.__name__ for kind in caught.type.__mro__], f"raised {caught.value!r}"
            return None
        result = member if "attr" in step else member(*args, **kwargs)
        if "expect" in step:
            self._compare(_plain(result), _plain(self._decode(step["expect"])), "result")
        if "dtype" in step:
            assert str(result.dtype).removeprefix("torch.") == step["dtype"], f"the dtype is {result.dtype}"
        return result

    def _arguments(self, step: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return self._decode(step.get("args", [])), self._decode(step.get("kwargs", {}))

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self._decode(item) for item in value]
            case {"$torch": data}:
                torch = import_module("torch")
                return torch.tensor(data, dtype=getattr(torch, value.get("dtype", "float32")))
            case {"$numpy": data}:
                return np.array(data, value.get("dtype", "float32"))
            case {"$jax": data}:
                return import_module("jax.numpy").array(data, value.get("dtype", "float32"))
            case {"$tuple": items}:
                return tuple(self._decode(items))
            case {"$call": name}:
                args, kwargs = self._arguments(value)
                return getattr(import_module(self.package), name)(*args, **kwargs)
            case dict():
                return {key: self._decode(item) for key, item in value.items()}
        return value

    def _compare(self, got: Any, want: Any, where: str) -> None:
        if isinstance(got, list) and isinstance(want, list):
            got, want = dict(enumerate(got)), dict(enumerate(want))
        elif isinstance(got, list) or isinstance(want, list):
            raise AssertionError(f"{where} is {got!r}, expected {want!r}")
        if isinstance(got, dict) and isinstance(want, dict):
            assert got.keys() == want.keys(), f"{where} has the entries {list(got)}, expected {list(want)}"
            for key in want:
                self._compare(got[key], want[key], f"{where}[{key!r}]")
            return
        if {type(got), type(want)} in ({float}, {float, int}, {float, bool}):
            same = np.isclose(got, want, self.record.get("rtol", 1e-5), self.record.get("atol", 1e-6), equal_nan=True)
        else:
            same = got == want
        assert same, f"{where} is {got!r}, expected {want!r}"


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples as lists, and keys as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
