"""The packages that the validation needs, by pyproject.toml, and where their wheels are kept."""

import tomllib

from packaging.requirements import Requirement

from scripts.validate_cuda import ROOT

WHEELS = ROOT / ".wheels"
ADDED = WHEELS / "added.txt"
LEFT_OUT = "left-out.json"
"""A file among the wheels, which gives the reason for each package that is not there."""

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def of_nxrt() -> list[Requirement]:
    return list(map(Requirement, _PROJECT["dependencies"]))


def of_gpu_checks() -> list[Requirement]:
    """Without the extras of NVIDIA's packages: its compiler is too large to bring."""
    extras = _PROJECT["optional-dependencies"]
    cuda = [Requirement(f"{x.name}{x.specifier}") for x in map(Requirement, extras["cuda13"])]
    return cuda + [x for x in map(Requirement, extras["dev"]) if x.name == "pytest"]


def added() -> list[Requirement]:
    """Those that were given to `prepare --also`."""
    return list(map(Requirement, ADDED.read_text().splitlines())) if ADDED.exists() else []
