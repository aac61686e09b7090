"""Proves the CUDA provider on a GPU, with no network and within a time budget.

The exit status is 0 if every chosen check passed and 1 if one failed. It is 2, with the word
"unvalidated", if there is no GPU, or if nothing failed but a check could not run.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from scripts.validate_cuda import ROOT, requirements, schedule
from scripts.validate_cuda.checks import CHECKS, SMOKE, Check, select
from scripts.validate_cuda.results import NOT_RUN, PASSED, Results
from scripts.validate_cuda.supply import Supply


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", help="names, or first words such as `speed` (all)")
    add("--list", action="store_true", help="show the checks and their shares of the budget")
    budget = schedule.planned_seconds(CHECKS)
    add("--budget", type=float, default=budget, help="seconds for the whole run (%(default)s)")
    add("--output", type=Path, default=ROOT / "build/validation", help="a folder (%(default)s)")
    add("--mock", action="store_true", help="rehearse on the mock driver, with small models")
    add(
        "-k", default="", metavar="EXPRESSION", help="run only the tests that match, as pytest does"
    )
    return parser


def _environment(site: str, is_mock: bool) -> dict[str, str]:
    paths = filter(None, (str(ROOT), site, os.environ.get("PYTHONPATH")))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "NUMBA_ENABLE_CUDASIM": "0",
        "NXRT_TEST_GPU": "mock" if is_mock else "hardware",
    }
    # A toolkit's NVVM is not where the loader looks.
    if (nvcc := shutil.which("nvcc")) and not environment.keys() & {"CUDA_HOME", "CUDA_PATH"}:
        environment["CUDA_HOME"] = str(Path(nvcc).resolve().parents[1])
    return environment


def main() -> int:
    began, parser = time.monotonic(), _parser()
    chosen = parser.parse_intermixed_args()
    try:
        checks = select(chosen.checks)
    except ValueError as error:
        parser.error(str(error))
    if not 0 < chosen.budget < math.inf:
        parser.error("the budget must be a number of seconds above 0")
    if chosen.list:
        for check in checks:
            print(f"{check.name:20} {check.seconds:4} s{' *'[check.is_parallel]} {check.about}")
        print("* These run at once.")
        return 0

    chosen.output.mkdir(parents=True, exist_ok=True)
    stem = f"{'mock' if chosen.mock else 'results'}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    results = Results(chosen.output / f"{stem}.json", [x.name for x in checks], chosen.mock)
    supply = Supply(requirements.WHEELS)
    unmet = supply.require(requirements.of_nxrt())
    unmet_for_gpu = unmet + supply.require(requirements.of_gpu_checks() + requirements.added())
    for problem in unmet_for_gpu:
        results.add(SMOKE.name, "packages", NOT_RUN, problem)
    if supply.taken:
        brought = ", ".join(" ".join(x.name.split("-")[:2]) for x in supply.taken.values())
        results.add(SMOKE.name, "wheels", PASSED, f"using {brought}")

    def obstacle(check: Check) -> str | None:
        if unmet_for_gpu if check.needs_gpu else unmet:
            return "a package is missing"
        # A hang in every check would spend the whole budget, so those run only when named.
        waits_for_smoke = check.needs_gpu and check is not SMOKE and not chosen.checks
        if waits_for_smoke and results.has_ended_badly(SMOKE.name):
            return "the smoke test did not pass"
        return None

    with tempfile.TemporaryDirectory(prefix="nxrt-wheels-") as site:
        if not unmet:
            supply.unpack(Path(site))
        environment = _environment(site, chosen.mock)
        options = {"is_mock": chosen.mock, "test_filter": chosen.k}
        schedule.run(checks, began + chosen.budget, results, environment, options, obstacle)
    return results.conclude(is_every_check=checks == CHECKS and not chosen.k)


if __name__ == "__main__":
    sys.exit(main())
