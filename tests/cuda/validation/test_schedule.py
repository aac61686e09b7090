"""The script's budget, children, file and exit status, with stand-ins for its checks."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from scripts.validate_cuda import ROOT, checks, schedule
from tests.platforms.marks import only_on_linux

pytestmark = only_on_linux("the CUDA provider is validated on Linux")


def start(folder, *arguments, budget=1000, **variables):
    command = [sys.executable, "-m", "tests.cuda.validation.stand_ins", f"--output={folder}"]
    command += [f"--budget={budget}", *arguments]
    environment = os.environ | variables
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def saved(folder):
    [path] = folder.glob("*.json")
    content = json.loads(path.read_text())
    return content, {name: check["status"] for name, check in content["checks"].items()}


def run(folder, *arguments, **options):
    with start(folder, *arguments, **options) as process:
        lines = process.stdout.read().splitlines()
    return process.returncode, lines, *saved(folder)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failure_a_crash_and_a_hang_cost_only_their_own_checks(tmp_path):
    status, lines, content, statuses = run(tmp_path)
    assert (status, lines[-3], lines[-1]) == (1, "not run: hang", "FAILED: wrong crash")
    assert list(statuses.values()) == ["passed", "passed", "FAILED", "FAILED", "not run", "passed"]
    assert [x["status"] for x in content["checks"]["wrong"]["parts"]] == ["FAILED", "passed"]
    assert content["checks"]["fine"]["parts"][0]["figure"] == 7
    log = next(tmp_path.glob("*.log")).read_text()
    assert "[crash] last words" in log and "[crash] Fatal Python error" in log
    assert "[wrong] ValueError: off by one" in log and " in hang\n" in log


@pytest.mark.parametrize(
    ("arguments", "options", "status", "verdict", "fine"),
    [
        (["fine"], {}, 0, "the chosen checks passed", "passed"),
        (["fine", "--mock"], {}, 2, "[mock] unvalidated: a rehearsal", "rehearsed"),
        ([], {"NO_GPU": "1"}, 2, "unvalidated: a check could not run", "not run"),
        ([], {"budget": 0.001}, 2, "unvalidated: a check could not run", "not run"),
    ],
    ids=["named", "mock", "no GPU", "no time"],
)
def test_only_what_ran_on_a_gpu_passes(tmp_path, arguments, options, status, verdict, fine):
    found, lines, _, statuses = run(tmp_path, *arguments, **options)
    assert (found, statuses["fine"]) == (status, fine)
    assert lines[-1].startswith(verdict)
    assert any("passed" in line for line in lines) == (status == 0)


def test_a_kill_leaves_the_results_so_far_and_no_process(tmp_path):
    with start(tmp_path, "fine", "hang", "last", budget=1e8) as process:
        assert any("hang, one" in line for line in process.stdout)
        content, _ = saved(tmp_path)
        others = content["checks"]["hang"]["parts"][0]["processes"]
        assert all(map(is_alive, others))
        process.send_signal(signal.SIGKILL)
    content, statuses = saved(tmp_path)
    assert statuses == {"smoke": "passed", "fine": "passed", "hang": "not run", "last": "not run"}
    assert content["verdict"] == "unvalidated: the run did not finish"
    deadline = time.monotonic() + 30
    while any(map(is_alive, others)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_spare_time_is_shared_out_and_short_time_goes_to_the_first():
    assert [schedule.share(10, 30, left) for left in (80, 40, 20, 5)] == [20, 10, 10, 5]


def test_the_plan_is_in_order_and_fits_ten_minutes():
    firsts = [stage[0].name.partition("-")[0] for stage in schedule.stages(checks.select([]))]
    assert list(dict.fromkeys(firsts)) == ["smoke", "values", "speed", "threads", "sanitizer"]
    assert schedule.planned_seconds(checks.CHECKS) < 580
    chosen = [check.name for check in checks.select(["sanitizer", "threads-1"])]
    assert chosen == ["smoke", "threads-1", "sanitizer-memcheck", "sanitizer-racecheck"]
    with pytest.raises(ValueError, match="no check called 'sped'"):
        checks.select(["sped"])
