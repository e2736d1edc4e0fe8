"""Install the committed packages in new virtual environments outside the checkout, and train each there.

pip installs ours, with the commands of docs/install.md. Their dependencies come first, from uv, which links them
from its cache: a copy of torch for each environment would take gigabytes. uv's settings, such as UV_CONSTRAINT and
UV_FIND_LINKS, choose among them.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WAYS = ["wheels", "git", "root"]
STAGES = {"common": 0, "tokenizer-train": 2, "lsgm-utils": 2, "mdn-jax": 1, "rl-tools": 1, "layered-flux": 1}
NEEDS_AN_EXTRA = "from trainkeel.errors import import_extra; import_extra('tifffile', 'common', 'vision')"


class Failure(Exception):
    pass


def distribution(package: str) -> str:
    return "trainkeel-common" if package == "common" else package


def requirements(clone: Path, package: str, extras: list[str]) -> set[str]:
    """Return the libraries that a package and the given extras require, including the core's."""
    project = tomllib.loads((clone / "packages" / package / "pyproject.toml").read_text())["project"]
    found = set[str]()
    for need in project["dependencies"] + [n for extra in extras for n in project["optional-dependencies"][extra]]:
        core = re.match(r"trainkeel-common(?:\[(.+)\])?", need)
        found |= requirements(clone, "common", core[1].split(",") if core[1] else []) if core else {need}
    return found


class Scratch:
    """A folder with a clone of HEAD, its wheels, the installers, and one environment at a time."""

    def __init__(self, folder: Path) -> None:
        self.clone, self.dist, self.venv, self.work = (folder / name for name in ("clone", "dist", "venv", "work"))
        self.python = self.venv / "bin" / "python"
        self.uv = folder / "installers" / "bin" / "uv"
        self.pip: list[str | Path] = [folder / "installers" / "bin" / "pip", "--python", self.python]
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "HATCH_ENV"))}
        # Every environment has the same path, so that they can share compiled bytecode.
        self.env = inherited | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "VIRTUAL_ENV": str(self.venv)}
        self.env["HATCH_DATA_DIR"] = str(folder / "hatch")
        self.work.mkdir()
        self.run(sys.executable, "-m", "venv", folder / "installers")
        self.run(self.pip[0], "install", "--upgrade", "pip", "uv", "hatch>=1.18")
        self.run("git", "clone", ROOT, self.clone)
        self.run(self.uv.with_name("hatch"), "build", "--all", self.dist, cwd=self.clone)

    def run(self, *command: str | Path, cwd: Path | None = None, status: int = 0) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(command, cwd=cwd or self.work, env=self.env, capture_output=True, text=True)
        if done.returncode != status:
            raise Failure(f"$ {shlex.join(map(str, command))}\n{(done.stdout + done.stderr)[-4000:]}")
        return done

    def install(self, way: str, packages: list[str], lowest: bool) -> dict[str, str]:
        """Make a new environment with the packages and the core. Returns the versions of what they declare."""
        for folder in (self.venv, self.work):
            shutil.rmtree(folder, ignore_errors=True)
        self.work.mkdir()
        needs = sorted({need for package in packages for need in requirements(self.clone, package, [])})
        self.run(self.uv, "venv", "--python", sys.executable, self.venv)
        self.run(self.uv, "pip", "install", "--resolution", "lowest-direct" if lowest else "highest", *needs)
        before = self.versions()
        self.run(*self.pip, "install", "--no-compile", *self.targets(way, sorted({"common", *packages})))
        self.run(self.uv, "pip", "check")
        if lowest and (changed := before.items() - self.versions().items()):
            raise Failure(f"pip replaced {sorted(changed)}")
        return {name: before[name] for name in (re.split(r"[<>=\[]", need)[0] for need in needs)}

    def targets(self, way: str, packages: list[str]) -> list[str]:
        url = f"git+{self.clone.as_uri()}"
        if way == "wheels":
            return [str(next(self.dist.glob(distribution(p).replace("-", "_") + "-*.whl"))) for p in packages]
        return [f"{distribution(p)} @ {url}#subdirectory=packages/{p}" for p in packages] if way == "git" else [url]

    def versions(self) -> dict[str, str]:
        listed = json.loads(self.run(self.uv, "pip", "list", "--format=json").stdout)
        return {entry["name"].lower().replace("_", "-"): entry["version"] for entry in listed}

    def train(self, package: str, preset: str) -> None:
        """Run every stage, then export the last."""
        command, out = self.venv / "bin" / package, f"{package}-1"
        self.run(command, "train", "--preset", preset, "--out", out)
        if STAGES[package] == 2:
            self.run(command, "train-prior", "--preset", preset, "--from", out, "--out", f"{package}-2")
            out = f"{package}-2"
        self.run(command, "export", out, "--out", f"{package}-export")
        self.run(self.venv / "bin" / "trainkeel", "inspect", f"{package}-export")
        if not (self.work / out / "report.html").exists():
            raise Failure(f"{package} wrote no report")
        if package == "layered-flux":  # Its weights and its page are package data, which a wheel can lack.
            self.run(command, "decompose", self.clone / "examples" / "poster.jpg", "--out", "split", "--format", "psd")

    def use_core(self) -> None:
        """Import all of the core, and follow its advice on a missing extra."""
        self.run(self.venv / "bin" / "trainkeel", "--help")
        self.run(self.python, "-c", "from trainkeel import *; from trainkeel.vision import *; open_images('sample')")
        advice = self.run(self.python, "-c", NEEDS_AN_EXTRA, status=1).stderr.rpartition("run: pip ")[2]
        self.run(*self.pip, *shlex.split(advice), "--no-compile")
        self.run(self.python, "-c", NEEDS_AN_EXTRA)

    def check(self, way: str, packages: list[str], preset: str, lowest: bool) -> None:
        versions = self.install(way, packages, lowest)
        print(" ", ", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
        if packages == ["common"]:
            self.use_core()
        for package in filter(STAGES.get, packages):
            self.train(package, preset)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", nargs="+", choices=WAYS, default=WAYS, help="where ours come from; default: each")
    parser.add_argument("--package", nargs="+", choices=STAGES, default=list(STAGES), help="the root installs all")
    parser.add_argument("--preset", default="demo")
    parser.add_argument("--lowest", action="store_true", help="take the oldest versions that the packages allow")
    args = parser.parse_args()
    alone = [[package] for package in args.package]
    cases = [(way, packages) for way in args.way for packages in ([list(STAGES)] if way == "root" else alone)]
    failed = 0
    with tempfile.TemporaryDirectory(prefix="trainkeel-install-") as folder:
        scratch = Scratch(Path(folder).resolve())
        for way, packages in cases:
            print(f"{way}: {', '.join(packages)}", flush=True)
            try:
                scratch.check(way, packages, args.preset, args.lowest)
            except Failure as failure:
                failed += 1
                print(f"  FAILED {failure}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
