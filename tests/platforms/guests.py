"""Installs a Python of another platform, with nxrt's dependencies, for an emulator to run."""

import hashlib
import shutil
import subprocess
import sys
import tomllib

from tests.abi.process import ROOT

_VERSION = "3.11"


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    assert not missing, f"install {' and '.join(missing)}: see docs/platforms.md"


def from_conda(conda_platform, name, package):
    """Installs a program beside the guest's others, once."""
    prefix = ROOT / ".venv-guests" / conda_platform / name
    if not (prefix / "conda-meta/history").exists():
        require("micromamba")
        create = ["micromamba", "create", "--yes", "--quiet", "--platform", conda_platform]
        subprocess.run([*create, "--prefix", prefix, "-c", "conda-forge", package], check=True)
    return prefix


def install(conda_platform, wheel_platform, *packages):
    """A folder that holds `python/` from conda-forge and `site/` from PyPI. It is kept."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [*project["dependencies"], *packages]
    digest = hashlib.sha256(repr(packages).encode()).hexdigest()
    folder = from_conda(conda_platform, "python", f"python={_VERSION}").parent
    if not (folder / digest).exists():
        fetch = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary", ":all:"]
        fetch += ["--python-platform", wheel_platform, "--python-version", _VERSION]
        subprocess.run([*fetch, "--target", folder / "site", *packages], check=True)
        if sys.version.startswith(_VERSION):
            _compile_bytecode(folder)
        (folder / digest).touch()
    return folder


def _compile_bytecode(folder):
    """Saves the emulator half a minute."""
    unused = r"/(tests?|pip|setuptools|idlelib|lib2to3|backend|transformers|gcc)/"
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-x", unused, folder], check=False)


def assert_succeeds(command, environment):
    """Gives the output."""
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
