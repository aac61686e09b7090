"""Supplies, from a folder of wheels, what this Python lacks or has in a version that is refused."""

import json
import platform
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from scripts.validate_cuda.requirements import LEFT_OUT

# Python ignores the .pth files in a folder of PYTHONPATH, and numba-cuda has one.
_SITE_CUSTOMIZE = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"


class Supply:
    def __init__(self, folder: Path) -> None:
        self.taken: dict[str, Path] = {}
        self._offered: dict[str, Path] = {}
        self._folder = folder
        note = folder / LEFT_OUT
        self._reasons: dict[str, str] = json.loads(note.read_text()) if note.exists() else {}
        supported = set(sys_tags())
        for wheel in folder.glob("*.whl"):
            name, _, _, tags = parse_wheel_filename(wheel.name)
            if tags & supported:
                self._offered[name] = wheel
            else:
                here = f"Python {platform.python_version()} on {platform.machine()}"
                self._reasons[name] = f"{wheel.name} is not for {here}"

    def require(self, wanted: Iterable[Requirement]) -> list[str]:
        """Takes the wheels that are needed, and says which requirements stay unmet, and why."""
        return [problem for requirement in wanted for problem in self._meet(requirement)]

    def unpack(self, site: Path) -> None:
        """Every process with `site` on its PYTHONPATH then sees the wheels that were taken."""
        for wheel in self.taken.values():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        if any(site.glob("*.pth")):
            (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)

    def _meet(self, requirement: Requirement) -> Iterator[str]:
        """An installed package is trusted to have what it needs. A wheel is not."""
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            return
        name, allowed = canonicalize_name(requirement.name), requirement.specifier
        present = _version(self.taken[name]) if name in self.taken else _installed(name)
        if present and allowed.contains(present, prereleases=True):
            return
        wheel = self._offered.get(name)
        if wheel and allowed.contains(_version(wheel), prereleases=True):
            self.taken[name] = wheel
            yield from self.require(_requirements(wheel))
            return
        absent = f"{self._folder} has no wheel of it: run python -m {__package__}.prepare"
        reason = f"its wheel is of {_version(wheel)}" if wheel else self._reasons.get(name, absent)
        yield f"{name}{allowed} is needed, this machine has {present or 'none'}, and {reason}"


def _installed(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _version(wheel: Path) -> str:
    return str(parse_wheel_filename(wheel.name)[1])


def _requirements(wheel: Path) -> list[Requirement]:
    [distribution] = metadata.distributions(path=[str(wheel)])
    return list(map(Requirement, distribution.requires or ()))
