"""`NXRT_DEBUG` writes every form of a partition as text."""

import re
from pathlib import Path

import numpy as np
import pytest

import nxrt
from tests.compiler.verifier import CHECKS
from tests.support import check, parse, random

MODEL = parse(
    "g (float[n, 64] x) => (y) { m = MatMul(x, w)  r = Relu(m)  y = Softmax(r) }", w=random(64, 32)
)


def test_each_pass_and_kernel_is_written_with_its_time(tmp_path, monkeypatch):
    check(MODEL, {"x": random(3, 64)})  # Cached kernels are written too.
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path / "new"))
    check(MODEL, {"x": random(3, 64)})
    [folder] = (tmp_path / "new").iterdir()
    texts = {x.relative_to(folder).as_posix(): x.read_text("utf-8") for x in folder.rglob("*.*")}
    names = [f"{number:02}-{name}" for number, name in enumerate(CHECKS, 1)]
    assert all(texts[f"{name}.txt"] for name in names)
    assert "t2: float32[n, 32] = MatMul(t0, t1" in texts["01-lower_graph.txt"]
    forms = {name[3:]: texts[f"{name}.txt"] for name in names}
    assert "in memory because it ends the epilogue of a product" in forms["fuse"]
    assert forms["form_waves"] == "wave 0: matmul_0\nwave 1: loops_0\n"
    assert forms["assemble"].count("LAUNCH") == 2
    assert texts["kernels/loops_0.py"].startswith("def loops(")
    assert "define " in texts["kernels/matmul_0.ll"]
    assert ".text" in texts["kernels/finish_tile_0.s"]
    timed = [line.split()[-1] for line in texts["times.txt"].splitlines()]
    assert timed == [*names, "kernels/matmul_0", "kernels/finish_tile_0", "kernels/loops_0"]


def test_bodies_attention_and_hand_written_kernels_are_listed(tmp_path, monkeypatch):
    text = """g (float[n, 8] x, bool c) => (y) {
        y = If(c) <
            then_branch = a () => (float[n, 8] u) {
                t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  u = MatMul(p, x)
            },
            else_branch = b () => (float[n, 8] v) { v = CumSum(x, axis) }
        >
    }"""
    model = parse(text, axis=1)
    model.graph.node[0].name = "../../\N{SNOWMAN}"
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path))
    check(model, {"x": random(3, 8), "c": np.array(True)})
    [folder] = tmp_path.iterdir()
    steps = "".join(path.read_text() for path in folder.glob("*-fuse.txt"))
    assert "logits = scores" in steps
    assert "Scan(input" in steps
    assert "\N{SNOWMAN}" in (folder / "00-graph.txt").read_text(encoding="utf-8")


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path / "file"))
    with pytest.raises(Exception, match="cannot write to the folder in NXRT_DEBUG"):
        check(MODEL, {"x": random(3, 64)})


def test_the_architecture_page_shows_real_dumps(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    [graph] = re.findall(r"```onnx\n(.*?)```", page, re.DOTALL)
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path))
    model = parse(graph, w=random(64, 32))
    for node in model.graph.node:
        node.name = ""
    nxrt.compile(model, tmp_path / "out.onnx", cpu="x86-64-v3", cores=2, strict=True)

    def numberless(text):  # The bytecode's addresses and registers follow every change of a cost.
        return re.sub(r"(?m)^ *\d+  |(?<=\br)\d+", "", text)

    dumped = numberless("".join(path.read_text() for path in tmp_path.glob("*/*.txt")))
    shown = numberless("".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))).splitlines()
    assert len(shown) > 40
    assert not [line for line in shown if line.removesuffix("...").strip() not in dumped]
