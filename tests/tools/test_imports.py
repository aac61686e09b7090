"""`--import`, on every command."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from nxrt import custom_ops
from nxrt.tools.cli import main
from tests.extend.models import parse

SOURCE = """
import nxrt
from neighbour import GAIN
print("imported")
def helper(x):
    return GAIN * x
@nxrt.elementwise("my", "F", reference=helper)
def f(x):
    return helper(x)
if __name__ == "__main__":
    raise SystemExit("it ran as a script")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    onnx.save(parse("g (float[N] x) => (float[N] y) { y = my.F(x) }"), "m.onnx")
    Path("neighbour.py").write_text("GAIN = 3.0")
    for name in "my_ops.py", "my-ops.py", "random.py":
        Path(name).write_text(SOURCE)
    with mock.patch.dict(custom_ops._defined):
        yield
    for name in "my_ops", "neighbour", "bad":
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["my_ops.py", "my_ops", "./my-ops.py", "random.py"])
def test_a_file_or_a_module_defines_ops(name, capsys):
    np.save("x.npy", np.float32([1, 2]))
    assert main(["run", "m.onnx", "--import", name, "--strict", "-i", "x.npy", "--json"]) == 0
    output, errors = capsys.readouterr()
    assert json.loads(output)["outputs"][0]["first_values"] == [3, 6] and errors == "imported\n"


@pytest.mark.parametrize(
    "line",
    [
        "explain m.onnx --strict",
        "check m.onnx",
        "profile m.onnx --runs 1 --threads 1",
        "compile m.onnx out.onnx",
        "ops my.F",
        pytest.param("bench m.onnx --seconds 0.01", marks=pytest.mark.slow),
        pytest.param("bench my.F --shape 8 --seconds 0.01", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ["my_ops.py", "my-ops.py"])
def test_each_command_takes_it(line, name):
    Path("random.py").unlink()  # A worker starts in this folder.
    assert main(line.split()) != 0
    assert main([*line.split(), "--import", name]) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nope.py", None, "cannot read the file to import 'nope.py': No such file"),
        ("nope", None, "No module named 'nope'"),
        ("no pe", None, "neither a file nor the name of a module"),
        ("bad.py", b"def (", "SyntaxError: invalid syntax (bad.py, line 1)"),
        ("bad.py", b"\nraise ValueError('two\\nlines')", "bad.py, line 2)"),
        ("bad.py", b"import sys; sys.exit(0)", "SystemExit"),
        ("bad.py", b"import nxrt\nnxrt.kernel('my', 'F')(lambda x: 0)", "to fill ("),
        ("bad.bin", b"\0\xff", "cannot import 'bad.bin'"),
        ("bad.so", b"text", "cannot load the plugin"),
    ],
)
def test_a_bad_one_gives_one_line(name, content, message, capsys):
    if content:
        Path(name).write_bytes(content)
    assert main(["explain", "m.onnx", "--import", name]) == 2
    output, errors = capsys.readouterr()
    assert not output and message in errors and errors.count("\n") == 1


def test_no_output_replaces_an_imported_file():
    assert main(["run", "m.onnx", "--import", "my_ops.py", "--output", "my_ops.py"]) == 2
    assert Path("my_ops.py").read_text() == SOURCE
