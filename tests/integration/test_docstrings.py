"""Every public name says what it takes and returns, and every example in a docstring runs."""

import ast
import doctest
import importlib
import re

import pytest

from tools.reference.names import exports
from tools.reference.packages import PACKAGES, ROOT

PUBLIC_MODULES = [module for package in PACKAGES for module in package.modules]
WITH_EXAMPLES = [
    ".".join(path.with_suffix("").relative_to(source).parts).removesuffix(".__init__")
    for source in sorted(ROOT.glob("packages/*/src"))
    for path in sorted(source.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def omissions(name, owner):
    """Yield one line for each thing that the docstring of `name`, or of one of its members, leaves out."""
    where = f"{owner}.{name.name}"
    for member in name.members:
        yield from omissions(member, where)
    if name.kind == "attribute" or (name.name.startswith("__") and name.name != "__call__"):
        return
    if not name.summary:
        yield f"{where} has no docstring"
        return
    if name.arguments and not name.name.endswith("Config"):  # The config pages describe the keys.
        for argument in ast.walk(name.arguments):
            if isinstance(argument, ast.arg) and not re.search(rf"^ +\**{argument.arg}:", name.docstring, re.M):
                yield f"{where} does not describe {argument.arg}"
    returns = name.returns and ast.unparse(name.returns) not in ("None", "NoReturn")
    if returns and not re.search("^(Returns|Yields):", name.docstring, re.M):
        yield f"{where} does not say what it returns"


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_say_what_they_take_and_return(module):
    found = [line for name in exports(module) for line in omissions(name, module)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("package", [package.modules[0] for package in PACKAGES])
def test_a_package_has_examples(package):
    assert sum("Example:" in name.docstring for name in exports(package)) >= 3


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for number, example in enumerate(doctest.DocTestFinder().find(importlib.import_module(module))):
        folder = tmp_path / str(number)
        folder.mkdir()
        monkeypatch.chdir(folder)
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
