import html
import json
import os
import subprocess
import sys

import onnx
import pytest

import nxrt
from nxrt.tools.report import folding, layout
from tests.support import assert_close, assignment, on_ort, parse, random, session_options
from tests.tools import models

CPU, NXRT = "CPUExecutionProvider", nxrt.get_ep_name()


def with_function():
    return onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[N] x) => (float[N] y) { a = Sign(x) b = local.Twice(a) y = Abs(b) }
        <domain: "local", opset_import: ["": 21]>
        Twice (p) => (q) { n = Neg(p) q = Add(n, n) }"""
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (models.layer(), {}),
        (models.mixed(), {}),
        (models.mixed(), {"claim": "all"}),
        (models.chain(12), {"exclude_ops": "Neg", "claim": "all"}),
        (with_function(), {"exclude_ops": "Sign,Neg", "claim": "all"}),
    ],
)
def test_agrees_with_orts_assignment(model, options):
    found = nxrt.explain(model, session_options(optimize=True), **options)
    assigned = assignment(nxrt.session(model, session_options(optimize=True), **options))
    partitions = [sorted(node.op_type for node in x.nodes) for x in found.partitions]
    assert sorted(partitions) == sorted(map(sorted, assigned.get(NXRT, [])))
    left = [op_type for nodes in assigned.get(CPU, []) for op_type in nodes]
    assert sorted(node.op_type for node in found.declined) == sorted(left)
    assert found.failure is None


def test_a_partition_has_shapes_steps_and_a_workspace():
    text = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w) a = Relu(h) y = MatMul(a, v) }"
    model = parse(text, w=random(8, 16), v=random(16, 8))
    [partition] = nxrt.explain(model).partitions
    assert [(x.name, x.dtype, x.shape) for x in partition.inputs] == [("x", "float32", ("N", 8))]
    assert [str(x) for x in partition.outputs] == ["float32[N, 8]"]
    assert [step.name for step in partition.steps] == ["matmul N×8×16", "matmul N×16×8"]
    assert [step.nodes for step in partition.steps] == [("matmul0", "relu1"), ("matmul2",)]
    assert partition.workspace_bytes == "64*N"
    assert nxrt.explain(model, dims={"N": 5}).partitions[0].workspace_bytes == 320
    with pytest.raises(ValueError, match="no dimension 'M'; its free ones are 'N'"):
        nxrt.explain(model, dims={"M": 5})


def test_a_step_shows_its_code():
    [step] = nxrt.explain(models.chain(2)).partitions[0].steps
    compile(step.source, "step", "exec")
    assert "define" in step.llvm_ir and "fabs" in step.llvm_ir
    assert "\tret" in step.assembly
    assert "def matmul(" in nxrt.explain(models.layer()).partitions[0].steps[0].source


def test_a_step_shows_as_html_and_as_text():
    [step] = nxrt.explain(models.chain(2)).partitions[0].steps
    page = html.unescape(step._repr_html_())
    for part in step.listing, step.source, step.llvm_ir, step.assembly:
        assert max(part.expandtabs().splitlines(), key=len) in page
    assert "absolute(" in step.listing and step.source.splitlines()[0] in str(step)
    assert "\n" not in repr(step) and step.to_dict()["assembly"] == step.assembly


def test_dims_give_numbers_in_every_partition():
    text = """g (float[N, M] x) => (float[K, M] y) {
        a = Concat<axis = 0>(x, x) b = Abs(a) c = Sign(b) y = Neg(c) }"""
    options = {"exclude_ops": "Sign", "claim": "all"}
    last = nxrt.explain(parse(text), dims={"N": 3, "M": 5}, **options).partitions[-1]
    assert (last.steps[0].name, str(last.inputs[0]), last.flops) == ("loop 30", "float32[6, 5]", 30)
    partly = nxrt.explain(parse(text), dims={"N": 3}, **options).partitions[-1]
    assert (partly.steps[0].name, partly.outputs[0].shape, partly.flops) == (
        "loop 6*M",
        (6, "M"),
        None,
    )
    [step] = nxrt.explain(models.layer(), dims={"N": 5}).partitions[0].steps
    assert (
        step.name
        == "matmul 5×8×16"
        == nxrt.profile(models.layer(), dims={"N": 5}, runs=1).steps[0].name
    )


def test_explaining_compiles_nothing(tmp_path):
    script = """if True:
        import sys, nxrt
        assert not any(name.startswith("nxrt.tools") for name in sys.modules)
        from tests.tools import models
        for model in models.layer(), models.loop():
            assert nxrt.explain(model, claim="all")._repr_html_()
        assert not {"numba", "nxrt.jit.workers"} & set(sys.modules)"""
    environment = {**os.environ, "NXRT_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.glob("kernels/nxrt_*"))


@models.needs_bodies
def test_a_loop_is_claimed_whole_or_by_its_body():
    whole = nxrt.explain(models.loop(), claim="all")
    assert [[node.op_type for node in x.nodes] for x in whole.partitions] == [["Loop"]]
    assert not whole.declined and "def " in whole.partitions[0].steps[0].source

    inside = nxrt.explain(models.loop(), claim="all", exclude_ops="Neg")
    assert [node.op_type for node in inside.declined] == ["Loop", "Neg"]
    assert inside.declined[0].reason.startswith("in its body, Neg is in the option exclude_ops")
    assert "Abs" in [node.op_type for x in inside.partitions for node in x.nodes]


def test_unknown_ranks_point_back_to_their_cause():
    text = "g (float[N] x, int64[R] s) => (float[] y) { a = Reshape(x, s) b = Abs(a) y = Neg(b) }"
    first, *others = nxrt.explain(parse(text), exclude_ops="Reshape").declined
    assert first.op_type == "Reshape" and len(others) == 2
    assert all("after the declined Reshape node: declare" in x.reason for x in others)


def section(report):
    return str(report).partition("by root cause\n")[2].partition("\n\n")[0].splitlines()


def test_hundreds_of_declines_show_as_their_cause_with_names_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    model, name = models.chain(300), "/a/long/module" * 9 + "/Reshape_output_0"
    model.graph.input.append(onnx.helper.make_tensor_value_info("s", 7, ["R"]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.node[0].input[0] = name
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", ["v0", "s"], [name], "first"))
    found = nxrt.explain(model, exclude_ops="Reshape")
    assert [x.cause for x in found.declined] == [None] + ["first"] * 300
    assert "1 Reshape node 'first', and 300 more as a result" in " ".join(section(found))
    assert len(section(found)) <= 4 and any(f"its output {name!r} in" in x for x in section(found))
    assert html.escape(repr(name)) in found._repr_html_()


def test_an_input_of_unknown_rank_is_the_cause_of_all_that_follows():
    model = models.chain(30)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    head, advice = section(nxrt.explain(model))
    assert "and 29 more as a result" in head
    assert advice == "  the rank of 'v0' is unknown: declare its shape in the model"


def test_causes_that_differ_in_a_name_each_keep_it():
    outputs = ", ".join(f"float[] y{i}" for i in range(3))
    inputs = ", ".join(f"float[] x{i}" for i in range(3))
    body = " ".join(f"y{i} = Abs(x{i})" for i in range(3))
    head, *advice = section(nxrt.explain(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}")))
    assert head.startswith("3 Abs nodes") and sorted(x.split("'")[1] for x in advice) == [
        "x0",
        "x1",
        "x2",
    ]


def test_nodes_that_lose_at_a_border_follow_from_the_node_beyond_it():
    text = "g (float[1, 8, 64, 64] x) => (float[1, 8, 64, 64] y) {"
    text += (
        " a = MaxPool<kernel_shape = [1, 1]>(x) b = Abs(a) y = MaxPool<kernel_shape = [1, 1]>(b) }"
    )
    found = nxrt.explain(parse(text), exclude_ops="MaxPool")
    [follower] = (x for x in found.declined if x.cause)
    assert follower.op_type == "Abs" and follower.cause.startswith("maxpool")


def test_a_session_that_would_fail_is_still_explained():
    found = nxrt.explain(models.mixed(), strict=True)
    assert "explicitly disabled" in found.failure
    assert [node.name for node in found.declined] == ["cast1", "cast2"]


@pytest.mark.parametrize(
    ("options", "claimed"),
    [
        ({"include_ops": "Abs"}, {"Abs"}),
        ({"include_ops": ["Abs", "ai.onnx.Neg"], "exclude_ops": {"Abs"}}, {"Neg"}),
        ({"exclude_ops": "Neg, Sign", "claim": "all"}, {"Abs"}),
        ({"include_ops": []}, set()),
    ],
)
def test_op_filters_steer_the_claims(options, claimed):
    model, feeds = models.chain(6), {"v0": random(5)}
    session = nxrt.session(model, session_options(), **options)
    assert {op for nodes in assignment(session).get(NXRT, []) for op in nodes} == claimed
    assert_close(session.run(None, feeds), on_ort(model, feeds))


def test_mistakes_in_op_filters_are_reported():
    with pytest.raises(ValueError, match="with commas between them"):
        nxrt.session(models.chain(2), exclude_ops="Abs;Neg")
    with pytest.raises(Exception, match="Neg is in the option exclude_ops"):
        nxrt.session(models.chain(2), strict=True, exclude_ops="Neg")
    assert "ops that no node has: neg" in str(nxrt.explain(models.chain(2), exclude_ops="neg"))


def test_saves_in_each_format(tmp_path):
    found = nxrt.explain(models.mixed(), claim="all")
    for suffix in ("html", "json", "txt"):
        found.save(tmp_path / f"report.{suffix}")
    assert (tmp_path / "report.html").read_text().count("<svg") == 1
    assert "3 of 5 nodes claimed" in (tmp_path / "report.txt").read_text()
    data = json.loads((tmp_path / "report.json").read_text())
    assert [node["name"] for node in data["declined"]] == ["cast1", "cast2"]
    assert data["partitions"][1]["steps"][0]["op_types"] == ["Neg", "Abs"]
    with pytest.raises(ValueError, match=r"use \.html"):
        found.save(tmp_path / "report.pdf")


@pytest.mark.parametrize("options", [{}, {"exclude_ops": "Sign", "claim": "all"}])
def test_folding_keeps_every_node_and_points_forward(options):
    placed = nxrt.explain(models.chain(300), **options)._placed
    groups = folding.fold(folding.in_running_order(placed))
    assert 1 < len(groups) <= folding.MAX_GROUPS
    assert sorted(id(x) for group in groups for x in group) == sorted(map(id, placed))
    assert folding.edges(groups) == [(i, i + 1) for i in range(len(groups) - 1)]


def test_boxes_do_not_overlap_and_edges_go_down():
    pairs = abs(random(150, 2, dtype="int64") + 19 * random(150, 2, dtype="int64", seed=1)) % 60
    edges = sorted({(min(a, b), max(a, b)) for a, b in pairs.tolist() if a != b})
    spots = layout.arrange([30 + i % 7 * 10 for i in range(60)], edges)
    assert all(spots[a].row < spots[b].row for a, b in edges)
    for a in spots:
        assert a.x >= a.width / 2 - 1e-6
        rivals = (b for b in spots if b is not a and b.row == a.row)
        assert all(abs(a.x - b.x) > (a.width + b.width) / 2 for b in rivals)
