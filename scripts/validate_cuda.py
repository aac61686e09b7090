"""Run the CUDA provider's tests and benchmarks on a real GPU:

    pip install -e '.[dev,cuda13,export]'
    python -m scripts.validate_cuda

docs/cuda.md has the commands for a driver that supports only CUDA 12.

The exit status is 0 if every check passed and 1 if one failed. It is 2, with the word
"unvalidated", if there is no GPU, or if nothing failed but a check could not run.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT

from nxrt.runtime import cuda
from nxrt.target import core_count

ROOT = Path(__file__).resolve().parents[1]
BANDWIDTH_TARGET = 0.8
_CHAIN_ELEMENTS = 1 << 28
_REPEATS = 60
_TESTS = "tests/cuda/on_device"
_NOT_SANITIZED = "test_driver", "test_models"
"""One needs the mock, and the other is too large for racecheck."""


class Unavailable(Exception):
    """A check lacks a tool."""


def _pytest(*arguments: str | Path, wrapper: Sequence[str] = ()) -> bool:
    command = [*wrapper, sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    environment = os.environ | {"NXRT_TEST_GPU": "hardware"}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=PIPE, stderr=STDOUT, text=True
    )
    lines = result.stdout.splitlines()
    print(*arguments, *(lines if result.returncode else lines[-2:]), sep="\n  ", flush=True)
    return result.returncode == 0


def _tests() -> bool:
    return _pytest(f"-n{core_count()}", _TESTS)


def _sanitized_tests(tool: str) -> bool:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        raise Unavailable("compute-sanitizer is not on the PATH")
    # One test asks for more memory than there is, on purpose.
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    if tool == "racecheck":
        wrapper += "--kernel-name", "kns=nxrt_"
    files = [x for x in sorted((ROOT / _TESTS).glob("test_*.py")) if x.stem not in _NOT_SANITIZED]
    with ThreadPoolExecutor(core_count()) as pool:
        return all(list(pool.map(partial(_pytest, wrapper=wrapper), files)))


def _bandwidth() -> bool:
    from benchmarks.cuda import chain_and_copy_seconds

    chain, copy = chain_and_copy_seconds(_CHAIN_ELEMENTS, _REPEATS)
    print(
        f"fused chain: {8 * _CHAIN_ELEMENTS / chain / 1e9:.0f} GB/s, {copy / chain:.0%} of a copy"
    )
    return copy / chain >= BANDWIDTH_TARGET


def _minilm(batch: int, length: int) -> bool:
    from benchmarks.cuda import run_seconds, torch_minilm_seconds
    from benchmarks.workloads.models import minilm, minilm_feeds

    feeds = minilm_feeds(batch, length)
    ours = run_seconds(str(minilm()), feeds, _REPEATS)
    print(f"MiniLM {batch}x{length}: nxrt {ours * 1e3:.2f} ms")
    try:
        theirs = torch_minilm_seconds(feeds, _REPEATS)
    except (ImportError, AssertionError) as error:  # PyTorch asserts that it was built for CUDA.
        raise Unavailable(f"no PyTorch for CUDA, or no transformers ({error})") from None
    print(f"MiniLM {batch}x{length}: PyTorch eager {theirs * 1e3:.2f} ms")
    return ours <= theirs


CHECKS: dict[str, Callable[[], bool]] = {
    "tests": _tests,
    "tests under memcheck": partial(_sanitized_tests, "memcheck"),
    "tests under racecheck": partial(_sanitized_tests, "racecheck"),
    f"a fused chain at {BANDWIDTH_TARGET:.0%} of copy bandwidth": _bandwidth,
    "MiniLM 1x128 as fast as PyTorch": partial(_minilm, 1, 128),
    "MiniLM 8x128 as fast as PyTorch": partial(_minilm, 8, 128),
}


def _outcome(check: Callable[[], bool]) -> str:
    try:
        return "passed" if check() else "FAILED"
    except Unavailable as error:
        return f"not run: {error}"
    except Exception as error:
        return f"FAILED: {error}"


def main() -> int:
    gpus = [device for device in cuda.devices() if not device.is_simulated]
    if not gpus:
        print(f"unvalidated: {'; '.join(cuda.missing()) or 'the only GPU is simulated'}")
        return 2
    outcomes = {name: _outcome(check) for name, check in CHECKS.items()}
    print(f"On {gpus[0].name}:", *(f"  {name}: {x}" for name, x in outcomes.items()), sep="\n")
    if any(outcome.startswith("FAILED") for outcome in outcomes.values()):
        return 1
    is_complete = set(outcomes.values()) == {"passed"}
    print("validated" if is_complete else "unvalidated: a check could not run")
    return 0 if is_complete else 2


if __name__ == "__main__":
    sys.exit(main())
