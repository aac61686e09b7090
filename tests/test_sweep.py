"""The search for slow single ops."""

import json
from contextlib import closing

import numpy as np
import onnxruntime as ort
import pytest

from benchmarks.sweep.__main__ import main, report
from benchmarks.sweep.families import FAMILIES, draw_named
from benchmarks.sweep.race import Race, Result, difference
from nxrt.tools.bench import Engine


class Dying(Engine):
    name, package = "dying", "numpy"

    def load(self, path, threads):
        raise SystemExit("last words")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_name_gives_the_same_valid_draw_each_time(family):
    first, again, other = (draw_named(f"{family}:{seed}:0") for seed in (1, 1, 2))
    assert first.model() == again.model()
    assert str(first) == str(again) != str(other)
    session = ort.InferenceSession(first.model(), providers=["CPUExecutionProvider"])
    for a, b in zip(*(session.run(None, x.feeds()) for x in (first, again)), strict=True):
        np.testing.assert_array_equal(a, b)


def test_floats_may_differ_by_rounding_and_integers_not_at_all():
    x, n = np.ones(10**5, np.float32), np.arange(10**5)
    assert difference([x * 1.00001, n], [x, n]) is None
    assert "output 0 differs" in difference([x * 1.01, n], [x, n])
    assert "output 1 differs" in difference([x, np.maximum(n, 1)], [x, n])
    assert "output 0 differs" in difference([x.astype(float)], [x])


def test_the_report_counts_losses_and_names_the_worst():
    ratios = {"topk:0:0": 2.0, "topk:0:1": 0.5, "unary:0:0": 0.9}
    results = [
        Result(name, "Op", 1e-3, ratio, float(ratio != 0.9)) for name, ratio in ratios.items()
    ]
    lines = report([*results, Result("topk:0:2", "Op", 1e-3, fault="died")], 2).splitlines()
    assert lines[3].split() == ["all", "3", "0.97x", "0.50x", "2", "1", "1"]
    assert "topk:0:1" in lines[-3]
    assert lines[-2].endswith("(0% claimed)")
    assert lines[-1] == "FAULT topk:0:2 Op: died"


@pytest.mark.slow
def test_a_crash_costs_one_draw():
    with closing(Race(1, Dying())) as race:
        assert all("last words" in race.run("topk:0:1").fault for _ in range(2))


@pytest.mark.slow
def test_the_command_runs_a_named_draw(tmp_path, capsys):
    assert main(["topk:0:1", "--threads", "1", "--json", str(tmp_path / "log")]) == 0
    assert "TopK float32[248x98x2x5]" in capsys.readouterr().out
    assert json.loads((tmp_path / "log").read_text())["claimed"] == 1


@pytest.mark.parametrize("arguments", ["tpok", "topk:1", "--draws 0", "--json no/such/folder"])
def test_the_command_refuses_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
