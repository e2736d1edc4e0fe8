"""The cheap checks of what is built. tools/check_install.py installs it, which takes minutes."""

import ast
import email
import re
import shlex
import sys
import tarfile
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.processes import ROOT, run
from tools.check_install import STAGES, distribution, requirements
from trainkeel.errors import UserError, import_extra

PROJECTS = {p.parent.name: tomllib.loads(p.read_text())["project"] for p in ROOT.glob("packages/*/pyproject.toml")}
PACKAGES = sorted(PROJECTS)
# Modules whose distribution has another name.
PROVIDERS = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "google": "protobuf",
    "orbax": "orbax-checkpoint",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "trainkeel": "trainkeel-common",
    "yaml": "pyyaml",
}
# The core's parts that may import an extra's libraries directly.
BEHIND_EXTRAS = {"torch": ["torch"], "vision": ["torch", "vision"]}


def provider(module):
    top = module.partition(".")[0]
    return PROVIDERS.get(top, top.replace("_", "-"))


def names(needs):
    return {Requirement(need).name for need in needs}


def extras(package):
    return PROJECTS[package].get("optional-dependencies", {})


def nodes(package):
    for path in sorted(ROOT.glob(f"packages/{package}/src/**/*.py")):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def check_advice(package, extra):
    """A missing extra is answered with all of its libraries, and with none of ours."""
    with pytest.raises(UserError, match=rf"^no_such_library is not installed; for the extra {extra}, run: ") as error:
        import_extra("no_such_library", package, extra)
    pip, install, *needs = shlex.split(str(error.value).partition("run: ")[2])
    assert (pip, install) == ("pip", "install") and not names(needs) & set(map(distribution, PACKAGES))
    given, wanted = (set(map(Requirement, each)) for each in (needs, requirements(ROOT, package, [extra])))
    assert wanted - set(map(Requirement, requirements(ROOT, package, []))) <= given <= wanted


@pytest.mark.slow
def test_the_build_holds_every_file_and_its_metadata(tmp_path, monkeypatch):
    run([sys.executable, ROOT / "tools" / "hatch", "build", "--all", tmp_path])
    assert set(PACKAGES) == set(STAGES)
    for path in tmp_path.glob("*.whl"):  # An editable install's metadata may be older than pyproject.toml.
        monkeypatch.syspath_prepend(path)
    for package in PACKAGES:
        folder, stem = ROOT / "packages" / package, distribution(package).replace("-", "_")
        stem += f"-{PROJECTS[package]['version']}"
        found = (path for path in folder.glob("src/**/*") if path.is_file() and "__pycache__" not in path.parts)
        source = {str(path.relative_to(folder / "src")) for path in found if not path.name.startswith(".")}
        assert any(name.endswith("/py.typed") for name in source)
        with (
            zipfile.ZipFile(tmp_path / f"{stem}-py3-none-any.whl") as wheel,
            tarfile.open(tmp_path / f"{stem}.tar.gz") as sdist,
        ):
            assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source
            assert {f"{stem}/src/{name}" for name in source} <= set(sdist.getnames())
            for name in ("LICENSE", "NOTICE"):
                text = (ROOT / name).read_bytes()
                assert wheel.read(f"{stem}.dist-info/licenses/{name}") == text, f"copy {name} into {folder}"
                assert sdist.extractfile(f"{stem}/{name}").read() == text
            assert b".__main__:main" in wheel.read(f"{stem}.dist-info/entry_points.txt")
            about = email.message_from_string(wheel.read(f"{stem}.dist-info/METADATA").decode())
        assert all(about[key] for key in ("Summary", "Author", "Keywords", "License-Expression", "Requires-Python"))
        assert not any(Requirement(need).url for need in about.get_all("Requires-Dist"))
        assert "## Installing" in about.get_payload() and not re.search(r"\]\((?!https:)", about.get_payload())
        for extra in extras(package):
            check_advice(package, extra)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_import_is_declared(package):
    declared, missing = names(PROJECTS[package]["dependencies"]) | {distribution(package)}, set()
    for path, node in nodes(package):
        if isinstance(node, ast.Import | ast.ImportFrom):
            part = path.relative_to(ROOT).parts[4] if package == "common" else ""
            allowed = declared.union(*(names(extras(package)[extra]) for extra in BEHIND_EXTRAS.get(part, [])))
            for module in [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]:
                if module.partition(".")[0] not in sys.stdlib_module_names and provider(module) not in allowed:
                    missing.add(f"{path.name}: {module}")
    assert not missing


@pytest.mark.parametrize("package", PACKAGES)
def test_optional_imports_name_an_extra_that_brings_them(package):
    for path, node in nodes(package):
        match node:
            case ast.Call(ast.Name("import_extra"), [module, ast.Constant(owner), ast.Constant(extra)]):
                assert extra in extras(owner), path
                if isinstance(module, ast.Constant):
                    assert provider(module.value) in names(requirements(ROOT, owner, [extra])), path


@pytest.mark.parametrize("package", PACKAGES)
def test_every_library_has_a_lower_bound(package):
    assert all(">=" in need for need in requirements(ROOT, package, list(extras(package))))


def test_the_root_installs_every_package_from_its_folder():
    root = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(root["dependencies"]) == {f"{distribution(p)} @ {{root:uri}}/packages/{p}" for p in PACKAGES}


def test_without_metadata_the_answer_is_a_clone():
    with pytest.raises(UserError, match=r'run: pip install \./packages/common "\./packages/not-installed\[extra\]"$'):
        import_extra("no_such_library", "not-installed", "extra")


def test_no_page_installs_one_of_ours_by_name():
    ours = "|".join(["trainkeel", *map(distribution, PACKAGES)])
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")]:
        for command in re.findall(r"pip install[^`#\n]*", page.read_text()):
            assert not re.search(rf"\s['\"]?({ours})(?![\w-]|(\[.*?\])? @)", command), f"{page}: {command}"
