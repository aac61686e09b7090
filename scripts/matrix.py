"""Runs the tests on each supported Python, with the oldest and the newest ONNX Runtime.

Arguments that are not listed here go to pytest. Without any, it runs the tests of `make test`.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = "3.11", "3.12", "3.13"
RUNTIMES = {"oldest": ["onnxruntime==1.24.1"], "newest": ["--upgrade-package", "onnxruntime"]}
FAST_TESTS = ["-n", "2", "-m", "not slow"]


def interpreter(version: str) -> str:
    """One of pyenv's, whose inactive versions uv does not see. Else uv finds or downloads it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return str(max(pyenv.glob(f"versions/{version}.*[0-9]/bin/python"), default=version))


def passes(version: str, runtime: str, pytest_arguments: list[str]) -> bool:
    folder = ROOT / ".venv-matrix" / f"{version}-{runtime}"
    python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    requirements = ["--editable", ".[dev,cuda13]", *RUNTIMES[runtime]]
    steps: list[list[str | Path]] = [
        [*uv, "venv", "--seed", "--allow-existing", "--python", interpreter(version), folder],
        [*uv, "pip", "install", "--python", python, *requirements],
        [python, "-c", "import sys, onnxruntime as o; print(sys.version, 'ORT', o.__version__)"],
        [python, "-m", "pytest", *pytest_arguments],
    ]
    # Every Python would accept the kernels of the first, and so never compile one.
    environment = os.environ | {"NXRT_CACHE_DIR": str(folder / "cache")}
    return all(subprocess.call(step, cwd=ROOT, env=environment) == 0 for step in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", action="append", help=f"default: {', '.join(PYTHONS)}")
    parser.add_argument("--ort", action="append", choices=RUNTIMES, help="default: both")
    chosen, rest = parser.parse_known_args()
    cells = itertools.product(chosen.python or PYTHONS, chosen.ort or RUNTIMES)
    results = {cell: passes(*cell, rest or FAST_TESTS) for cell in cells}
    for (version, runtime), passed in results.items():
        print(f"Python {version}, {runtime} ORT: {'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
