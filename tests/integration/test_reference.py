"""The generated pages are current, and what was public still is."""

import importlib
import inspect

import pytest

from tools.reference.__main__ import FROZEN
from tools.reference.listing import breaks, listing
from tools.reference.names import exports
from tools.reference.packages import PACKAGES, ROOT
from tools.reference.pages import pages


def test_the_generated_pages_are_current():
    stale = [str(page.relative_to(ROOT)) for page, text in pages().items() if page.read_text("utf-8") != text]
    assert not stale, "run: tools/hatch run reference"


def test_every_line_of_the_frozen_listing_holds():
    frozen = FROZEN.read_text("utf-8").splitlines()
    assert {line.split()[0] for line in frozen} == {"class", "def", "attribute", "command", "key"}
    assert breaks(frozen, listing()) == []


def test_no_package_is_left_out():
    assert {package.modules[0] for package in PACKAGES} == {
        p.parent.name for p in ROOT.glob("packages/*/src/*/py.typed")
    }
    for package in PACKAGES:
        assert set(package.helpers.split()) <= {name.name for name in exports(package.modules[0])}


@pytest.mark.parametrize("module", [module for package in PACKAGES for module in package.modules])
def test_the_source_is_read_as_python_reads_it(module):
    imported, read = importlib.import_module(module), exports(module)
    assert {x.name for x in read} == {x for x in imported.__all__ if not inspect.ismodule(getattr(imported, x))}
    for name in (name for name in read if name.arguments):
        a, real = name.arguments, inspect.signature(getattr(imported, name.name)).parameters
        assert [x.arg for x in [*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg] if x] == list(real), (
            name.name
        )
        assert len(a.defaults) + sum(map(bool, a.kw_defaults)) == sum(x.default is not x.empty for x in real.values())


@pytest.mark.parametrize(
    ("old", "new", "holds"),
    [
        ("a, b=1", "a, b=1, c=2, *more, d=3, **options", True),
        ("a, b", "a, b=1", True),
        ("a, *, b=1, c=2", "a, c=2, *, b=1", True),
        ("a, /, *more", "b, *others", True),
        ("a, b=1", "a", False),
        ("a, b=1", "a, b", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, c=1", False),
        ("a, b=1", "a, c=2, b=1", False),
        ("a, b=1", "a, *, b=1", False),
        ("a", "a, /", False),
        ("a", "a, *, b", False),
        ("a, *more", "a, b=1, *more", False),
        ("a, **options", "a", False),
    ],
)
def test_a_signature_holds_while_it_takes_the_old_calls(old, new, holds):
    assert (not breaks([f"def m.f({old})"], [f"def m.f({new})"])) == holds


def test_additions_pass_and_losses_fail():
    frozen = ["class m.A", "attribute m.A.size", "command m train --out", "key m train lr = 0.1"]
    assert breaks(frozen, ["class m.A(a=1)", *frozen[1:], "command m train [--new]", "key m train new = 0"]) == []
    assert breaks(["command m split IN --model --out"], ["command m split IN --out"]) == []
    assert breaks(frozen, ["def m.A.size()", "command m train --new --out", "key m train lr = 0.2"]) == frozen
