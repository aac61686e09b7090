"""Runs tests/cuda/on_device, dealt out to a process for each core, plainly or under a sanitizer."""

import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nxrt.system.machine import usable_cpus
from scripts.validate_cuda.engines import first_gpu
from scripts.validate_cuda.job import Job, Unavailable

_TESTS = "tests/cuda/on_device"
_PYTEST = sys.executable, "-m", "pytest", "--tb=short", "--color=no", "-p", "no:cacheprovider"
_COUNTS = re.compile(r"\d+ (?:passed|failed|skipped|error).* in [\d.]+s")
_FINDINGS = re.compile(r"\w+ SUMMARY: .*")


def plain(job: Job) -> None:
    _run(job, wrapper=())


def sanitized(job: Job, tool: str) -> None:
    folders = os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/"), "bin")
    if not (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        raise Unavailable("compute-sanitizer is not on the PATH")
    # One test asks for more memory than there is, on purpose.
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # Each sanitizer that runs needs a port, and by default it tries only ten.
    wrapper += "--max-connections", str(4 * usable_cpus() + 10)
    if tool == "racecheck":
        wrapper += "--kernel-name", "kns=nxrt_"
    if job.is_mock:
        wrapper += "--require-cuda-init", "no"
    _run(job, wrapper)


def _run(job: Job, wrapper: Sequence[str]) -> None:
    first_gpu(job)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Other packages' plugins are slow to load.
    tests = _collect(job)
    count, lock = min(usable_cpus(), len(tests)), threading.Lock()

    def run_share(number: int) -> None:
        # Output is passed on line by line, so that the log has it if the time runs out.
        command, lines = [*wrapper, *_PYTEST, "-v", *tests[number::count]], []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with subprocess.Popen(command, **pipes) as process:
            for line in process.stdout:
                lines.append(line)
                sys.stderr.write(f"{number + 1}: {line}")
        with lock, job.attempting(part := f"process {number + 1} of {count}"):
            report_output(job, part, "".join(lines), process.returncode, bool(wrapper))

    with ThreadPoolExecutor(max(count, 1)) as pool:
        list(pool.map(run_share, range(count)))


def report_output(job: Job, part: str, output: str, code: int, is_sanitized: bool) -> None:
    """The exit status alone proves nothing: a sanitizer may give 0 when its target has died."""
    if is_sanitized and "Device not supported" in output:
        raise Unavailable("compute-sanitizer does not support this device")
    if is_sanitized and "test session starts" not in output:
        raise Unavailable("compute-sanitizer did not start the tests")
    counts, findings = _COUNTS.findall(output), _FINDINGS.findall(output)
    passed = not code and bool(counts) and not re.search("failed|error", counts[-1])
    if is_sanitized and not job.is_mock:
        passed = passed and bool(findings) and all("SUMMARY: 0 " in x for x in findings)
    failed = re.findall(r"^(?:FAILED|ERROR) \S+::(\S+)", output, re.MULTILINE)
    job.report(part, passed, "; ".join([*counts, *findings, f"exit status {code}", *failed[:5]]))


def _collect(job: Job) -> list[str]:
    """All but the tests of models that must be downloaded. A rehearsal leaves out the slow ones."""
    command = [*_PYTEST, "-q", "--collect-only", _TESTS, f"--ignore={_TESTS}/test_models.py"]
    command += ["-k", job.test_filter, "-m", "not slow" * job.is_mock]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    lines = listing.stdout.splitlines()
    if listing.returncode:  # The tests that it did find still run.
        print(listing.stdout)
        job.report("listing them", False, "".join(lines[-1:]) or "pytest did not start")
    return [line for line in lines if re.match(rf"{_TESTS}/\S+::", line)]
