"""Output for a console or a pipe that is not UTF-8, or for none at all."""

import contextlib
import io
import os
import subprocess
import sys

import onnx
import pytest

import nxrt
from nxrt.__main__ import main
from tests.abi.process import ROOT
from tests.activation.support import exec_command
from tests.support import parse

NAME = "é模\U0001f600"
SPELLINGS = {
    "ascii": r"\xe9\u6a21\U0001f600",
    "cp437": r"é\u6a21\U0001f600",
    "cp932": r"\xe9模\U0001f600",
    "cp1252": r"é\u6a21\U0001f600",
    "utf-8": NAME,
}


def named_model():
    model = parse("g (float[N] x) => (float[N] y) { a = Neg(x) \n y = Relu(a) }")
    model.graph.node[0].name = model.graph.node[1].output[0] = model.graph.output[0].name = NAME
    return model


def stream(encoding, is_terminal=False):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    file.isatty = lambda: is_terminal
    return file


def written(file):
    file.seek(0)
    return file.read()


@pytest.fixture(scope="module")
def reports():
    explained = nxrt.explain(model := named_model())
    profiled = nxrt.profile(model, threads=1, runs=1)
    return [explained.partitions[0].steps[0], profiled, nxrt.check(model), explained]


@pytest.mark.parametrize("encoding", SPELLINGS)
def test_reports_print_legibly_and_save_whole(reports, encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with contextlib.redirect_stdout(stream(encoding)) as file:
        print(*reports, sep="\n")
        reports[0].save(tmp_path / "step.txt")
    text = written(file)
    assert SPELLINGS[encoding] in text and NAME in (tmp_path / "step.txt").read_text("utf-8")
    # No symbol of ours is left, nor became an escape.
    rest = text.replace(SPELLINGS[encoding], "")
    assert (rest.isascii() and "\\" not in rest) == (encoding != "utf-8")


def test_columns_stay_aligned(reports):
    with contextlib.redirect_stdout(stream("ascii")):
        lines = str(reports[0]).splitlines()
    rule = next(line for line in lines if set(line) == {"-"})
    assert len(rule) >= len(next(line for line in lines if SPELLINGS["ascii"] in line))


@pytest.mark.parametrize(
    "line",
    [
        *("explain m.onnx", "run m.onnx", "run m.onnx --json", "check m.onnx", "ops Conv", "cache"),
        *("--help", "exec --help", "bench --help"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                "profile m.onnx --threads 1",
                "bench m.onnx --threads 1",
                "doctor",
                "compile m.onnx out.onnx",
            )
        ),
    ],
)
@pytest.mark.parametrize("place", ["pipe", "terminal", "nowhere"])
def test_each_command_prints(line, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(named_model(), "m.onnx")
    file = None if place == "nowhere" else stream("ascii", place == "terminal")
    monkeypatch.setattr(sys, "argv", ["nxrt", *line.split()])
    with contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        with pytest.raises(SystemExit) as end:
            sys.exit(main())
        assert end.value.code == 0 and (written(file) if file else not sys.stdout.close())


def test_the_report_of_exec_is_in_the_consoles_encoding(tmp_path):
    program = "import os, nxrt.activation.outcomes as o; "
    program += f"o.Outcome({NAME!r}, o.Settings.from_json(os.environ['NXRT_EXEC'])).ended()"
    command = exec_command("--report", sys.executable, "-c", program)
    environment = os.environ | {"PYTHONIOENCODING": "cp437"}
    done = subprocess.run(command, capture_output=True, cwd=ROOT, env=environment, check=True)
    assert SPELLINGS["cp437"] in done.stderr.decode("cp437")
