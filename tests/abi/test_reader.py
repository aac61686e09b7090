import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nxrt
from nxrt.dtypes import DType, SubByte
from nxrt.graph import ValueType
from tests.abi import fake


def offered(model):
    """The main graph as the provider sees it, and copies of its constants."""
    seen = []

    class Recorder(fake.FakeProvider):
        def claim(self, graph):
            constants = {name: each.read().copy() for name, each in graph.constants.items()}
            seen.append((graph, constants))
            return []

    with fake.installed(Recorder):
        nxrt.session(model, fake.unoptimised())
    return seen[-1]


def test_nodes_come_in_topological_order_with_their_versions():
    model = fake.parse("g (float[2] x) => (float[2] y) { y = Relu(a) [first] a = Neg(x) }")
    graph, _ = offered(model)
    assert [(node.name, node.op_type, node.domain, node.version) for node in graph.nodes] == [
        ("first", "Neg", "", 13),
        ("", "Relu", "", 14),
    ]
    assert (graph.name, graph.inputs, graph.outputs) == ("g", ("x",), ("y",))
    assert not graph.is_subgraph


def test_omitted_optionals_keep_their_position():
    graph, _ = offered(
        fake.parse("""g (float[2,4] x, float high, float[4] s) => (float[2,4] y, float[2,1] d) {
            c = Clip(x, "", high)
            y, "", d = LayerNormalization(c, s)
        }""")
    )
    assert graph.nodes[0].inputs == ("x", None, "high")
    assert graph.nodes[1].outputs == ("y", None, "d")
    assert set(graph.types) == {"x", "high", "s", "c", "y", "d"}


def test_declared_types():
    graph, _ = offered(
        fake.parse("""g (float[N,?,0,3] dims, int64 scalar, float16[] unranked, string[2] words,
                         seq(float[2]) list, int4[2] nibbles) => (int64 y) { y = Neg(scalar) }""")
    )
    assert {name: graph.types[name] for name in graph.inputs} == {
        "dims": ValueType(DType.float32, ("N", None, 0, 3)),
        "scalar": ValueType(DType.int64, ()),
        "unranked": ValueType(DType.float16, None),
        "words": ValueType(None, (2,), "a string tensor"),
        "list": ValueType(None, None, "a sequence"),
        "nibbles": ValueType(None, (2,), "an int4 tensor", SubByte.int4),
    }


def test_constants_and_overridable_initializers():
    graph, constants = offered(
        fake.parse("""g (float[2] x, float[2] default) => (float[2] y, string[1] t)
            <float[2] default = {1, 2}, float[2] w = {3, 4}, float s = {5}, float[0] e = {},
             string[1] text = {"a"}>
            { a = Sum(x, default, w, s) y = Concat<axis = 0>(a, e) t = Identity(text) }""")
    )
    assert graph.inputs == ("x", "default")
    assert {name: each.tolist() for name, each in constants.items()} == {
        "w": [3, 4],
        "s": 5,
        "e": [],
    }
    assert graph.types["text"].description == "a string tensor"
    with pytest.raises(RuntimeError, match="'w' was read after ORT took its graph back"):
        graph.constants["w"].read()


def test_external_weights_are_borrowed_read_only(tmp_path):
    weights = np.arange(1000, dtype=np.float32)
    model = fake.parse("g (float[1000] x) => (float[1000] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    borrowed = []

    class Borrower(fake.FakeProvider):
        def compile(self, graphs):
            first, second = graphs[0].constants["w"].read(), graphs[0].constants["w"].read()
            borrowed.append((graphs[0].inputs, np.shares_memory(first, second)))
            assert not first.flags.writeable
            return super().compile(graphs)

    with fake.installed(Borrower):
        session = nxrt.session(tmp_path / "m.onnx", strict=True)
    assert borrowed == [(("x",), True)]
    np.testing.assert_array_equal(session.run(None, {"x": weights})[0], 2 * weights)


def test_attributes_of_every_kind():
    model = fake.parse("""g (float[2,3] x, int64[1] n, int64[1] k) => (float[] y) {
        y = LeakyRelu<alpha = 0.25>(x)
        p = DepthToSpace<blocksize = 2, mode = "CRD">(image)
        f = ConstantOfShape<value = int32[1] {7}>(n)
        o = Optional<type = float[2]>()
    }""")
    keys, words = list(range(-50, 50)), ["", "é", *map(str, range(98))]
    floats = [0.5] * 100
    ml = {"domain": "ai.onnx.ml"}
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    model.graph.input.append(helper.make_tensor_value_info("image", 1, [1, 4, 1, 1]))
    model.graph.node.extend(
        [
            helper.make_node(
                "LabelEncoder", ["k"], ["w"], keys_int64s=keys, values_strings=words, **ml
            ),
            helper.make_node("Scaler", ["x"], ["s"], offset=floats, scale=floats, **ml),
        ]
    )
    model.graph.node[-2].attribute.append(helper.make_attribute("default_string", "long" * 100))
    graph, _ = offered(model)
    found = {node.op_type: node.attributes for node in graph.nodes}
    assert found["LeakyRelu"] == {"alpha": 0.25}
    assert found["DepthToSpace"] == {"blocksize": 2, "mode": "CRD"}
    assert found["Scaler"]["scale"] == tuple(floats)
    assert found["LabelEncoder"]["keys_int64s"] == tuple(keys)
    assert found["LabelEncoder"]["values_strings"] == tuple(words)
    assert found["LabelEncoder"]["default_string"] == "long" * 100
    assert found["Optional"] == {"type": None}
    fill = found["ConstantOfShape"]["value"]
    assert (fill.dtype, fill.shape, fill.read().tolist()) == (DType.int32, (1,), [7])


def test_an_empty_list_attribute():
    model = fake.parse("g (float[1,2] x) => (float[] y) { y = ReduceMax(x) }", opset=13)
    empty = helper.make_attribute("axes", [], attr_type=onnx.AttributeProto.INTS)
    model.graph.node[0].attribute.append(empty)
    assert offered(model)[0].nodes[0].attributes["axes"] == ()


def test_names_that_are_not_utf8_stay_distinct():
    model = fake.parse("g (float[3] x) => (float[3] y) { aQ = Neg(x) aR = Neg(aQ) y = Neg(aR) }")
    data = model.SerializeToString().replace(b"aQ", b"a\xfe").replace(b"aR", b"a\xff")
    graph, _ = offered(data)
    assert [node.outputs[0] for node in graph.nodes] == ["a\udcfe", "a\udcff", "y"]
    with fake.installed():
        assert fake.negates(nxrt.session(data, strict=True))


BRANCHES = fake.parse("""g (bool c, float[1] x, float[1] z, float[1] default) => (float[1] y)
    <float[1] outer = {2}, float[1] default = {5}> {
    n = Relu(x)
    y = If(c) <
        then_branch = yes () => (float[1] r) <float[1] inner = {10}> {
            a = Sub(z, n) b = Mul(a, outer) d = Sub(b, inner) r = Sub(d, default)
        },
        else_branch = no () => (float[1] i) { i = Identity(x) }>
}""")


def test_subgraphs_are_attributes_that_see_outer_constants():
    node = offered(BRANCHES)[0].nodes[1]
    assert set(node.implicit_inputs) == {"x", "z", "n", "outer", "default"}
    body = node.attributes["then_branch"]
    assert (body.name, body.inputs, body.outputs, body.is_subgraph) == ("yes", (), ("r",), True)
    assert set(body.constants) == {"outer", "inner"}
    assert body.types["n"] == ValueType(DType.float32, (1,))


def test_a_fused_body_gets_outer_values_in_the_order_of_the_kernel_context():
    seen = {}

    class Recorder(fake.FakeProvider):
        def claim(self, graph):
            seen[graph.name] = graph
            return super().claim(graph)

    with fake.installed(Recorder):
        session = nxrt.session(BRANCHES, fake.unoptimised())
    assert set(seen["yes"].inputs) == {"z", "n", "default"}
    [fused] = seen["g"].nodes[1].attributes["then_branch"].nodes
    assert fused.assigned_to == nxrt.get_ep_name()
    feeds = {"c": np.array(True), "x": np.float32([1]), "z": np.float32([100])}
    assert session.run(None, feeds)[0] == (100 - 1) * 2 - 10 - 5
    assert session.run(None, feeds | {"default": np.float32([0])})[0] == (100 - 1) * 2 - 10


def test_a_loop_body_lists_its_own_inputs_first():
    model = fake.parse("""g (int64 n, float[1] x, float[1] step) => (float[1] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
            on = Identity(go) w = Sub(step, v)
        }>
    }""")
    assert offered(model)[0].nodes[0].attributes["body"].inputs == ("i", "go", "v")
    with fake.installed():
        session = nxrt.session(model)
    feeds = {"n": np.array(3), "x": np.float32([1]), "step": np.float32([10])}
    assert session.run(None, feeds)[0] == 9


def test_fused_inputs_and_outputs_follow_the_kernel_context():
    model = fake.parse("""g (float a, float b, float c) => (float z, float r, float p) {
        p = Sub(c, a) q = Sub(b, p) r = Relu(q) z = Sub(r, p)
    }""")
    with fake.installed():
        session = nxrt.session(model, fake.unoptimised())
    feeds = {
        name: np.array(value, np.float32) for name, value in {"a": 1, "b": 100, "c": 10}.items()
    }
    assert session.run(None, feeds) == [82, 91, 9]


def test_a_constant_of_a_type_that_numpy_lacks_is_raw_bits():
    model = fake.parse("g (float[1] x) => (float[1] y) { f = Cast<to = 1>(w) y = Add(x, f) }")
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.BFLOAT16, [1], [1.0]))
    graph, constants = offered(model)
    assert (graph.constants["w"].dtype, constants["w"].tolist()) == (DType.bfloat16, [0x3F80])


def test_a_long_chain_and_a_wide_node():
    count = 3000
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(count))
    names = tuple(f"v{i}" for i in range(count + 1))
    graph, _ = offered(
        fake.parse(f"g (float[N] v0) => (float[N] y) {{ {chain} y = Sum({', '.join(names)}) }}")
    )
    assert [node.inputs for node in graph.nodes] == [*zip(names[:-1]), names]
    assert set(graph.types.values()) == {ValueType(DType.float32, ("N",))}


def test_an_attribute_without_a_value_is_zero():
    node = helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.5)
    node.attribute[0].ClearField("f")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([node], "g", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    assert offered(model)[0].nodes[0].attributes == {"alpha": 0.0}
