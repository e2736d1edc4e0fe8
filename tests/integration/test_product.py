"""What a newcomer meets first."""

import inspect
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.processes import ROOT, python, run

PACKAGES = {path.parent.name: path for path in sorted(ROOT.glob("packages/*/src/*/__main__.py"))}


@pytest.mark.parametrize("module", PACKAGES)
def test_help_imports_no_framework(module):
    done = run(python("-X", "importtime", "-m", module, "--help"))
    assert "commands:" in done.stdout
    assert not re.search(r"\| +(torch|jax|numpy|matplotlib|tensorboard)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("module", PACKAGES)
def test_every_public_name_imports_and_hides_no_module(module):
    package = __import__(module)
    names = {name for name in package.__all__ if not inspect.ismodule(getattr(package, name))}
    assert names and not {path.stem for path in PACKAGES[module].parent.iterdir()} & names


def test_the_core_needs_neither_torch_nor_jax():
    needs = tomllib.loads((ROOT / "packages" / "common" / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not re.search("torch|jax|accelerate", " ".join(needs))
    script = (
        "import sys; sys.modules.update(torch=None, jax=None); from trainkeel import *; from trainkeel.vision import *"
    )
    done = run(python("-c", f"{script}; print(len(open_images('sample'))); import trainkeel.torch"), status=1)
    assert done.stdout == "4000\n" and "for the extra torch, run: pip install" in done.stderr


def test_packages_pin_the_core_to_their_own_version():
    projects = [tomllib.loads(path.read_text())["project"] for path in ROOT.glob("packages/*/pyproject.toml")]
    pins = [need for project in projects for need in project["dependencies"] if need.startswith("trainkeel-common")]
    (version,) = {project["version"] for project in projects}
    assert len(pins) == len(projects) - 1 and all(pin.endswith(f"=={version}") for pin in pins)


@pytest.mark.slow
def test_the_demo_names_its_report_first_and_last(tmp_path):
    done = run(python(ROOT / "tools" / "demo.py", "--preset", "tiny", "--out", tmp_path))
    page = Path(done.stdout.splitlines()[-1]).read_text()
    assert all(f'alt="{name}' in page for name in ("loss/l2", "reconstructions", "samples"))
    assert '<a href="#s7">layers</a>' in page and '<section id="s7"><h2>layers</h2>' in page
    assert "A poster, split without boxes" in page and (tmp_path / "poster" / "layers.psd").exists()
    assert str(tmp_path / "report.html") in done.stderr.splitlines()[0]
    assert "refresh" not in page.partition("<style>")[0] and "The demo is running" not in page


def test_the_demos_page_fills_as_it_goes_and_outlives_a_failure(tmp_path, monkeypatch, capsys):
    from tools import demo

    pages = []

    def fail(module, words):
        pages.append((tmp_path / "report.html").read_text())
        return subprocess.CompletedProcess(words, 1, "", f"{module} broke\n")

    monkeypatch.setattr(demo, "run", fail)
    monkeypatch.setattr("sys.argv", ["demo", "--out", str(tmp_path), "--workers", "1"])
    assert demo.main() == 1
    assert len(pages) == 6  # The two priors have nothing to build on.
    assert all('http-equiv="refresh"' in page and "The demo is running" in page for page in pages)
    assert "<td>failed</td>" not in pages[0] and "<td>failed</td>" in pages[-1]
    last = (tmp_path / "report.html").read_text()
    assert 'http-equiv="refresh"' not in last and last.count("<td>failed</td>") == 6
    assert "mdn_jax broke" in capsys.readouterr().err


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            assert not anchor or anchor in anchors(target), f"{page}: {file}#{anchor}"
