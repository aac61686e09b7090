"""A stranger's stored graph gets no further than the same graph would in an ONNX model."""

import contextlib
from unittest import mock

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.dtypes import DType
from nxrt.ep.sessions import intercepted
from nxrt.epcontext import validation
from nxrt.epcontext.validation import validate
from nxrt.graph import Graph, Node, ValueType
from nxrt.tools.models import DryProvider
from tests import support
from tests.conformance import cases
from tests.epcontext import format_1, models, released
from tests.epcontext.models import load

CODE = "__import__('os').abort()"


def node_of(graph, op_type):
    return next(node for node in graph["nodes"] if node["op"][1] == op_type)


def body_of(graph):
    return node_of(graph, "Loop")["attributes"]["body"]["graph"]


def retyped(graph, name, code):
    graph["types"][name][0] = code


def reading_an_unknown_value(graph):
    body_of(graph)["types"]["stray"] = [1, [4], ""]
    node_of(body_of(graph), "Neg")["inputs"] = ["stray"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: node_of(body_of(g), "Neg")["attributes"].update(alpha=1), "cannot have"),
        (lambda g: node_of(g, "Loop")["attributes"].update(body=CODE), "cannot have"),
        (lambda g: node_of(body_of(g), "Neg")["inputs"].append("next"), "too many"),
        (lambda g: node_of(body_of(g), "Add")["inputs"].pop(), "too few"),
        (lambda g: node_of(body_of(g), "Add").update(inputs=["moved", "i"]), "cannot be"),
        (lambda g: node_of(body_of(g), "Neg").update(inputs=["go"]), "cannot be"),
        (lambda g: node_of(body_of(g), "Neg").update(outputs=["next"]), "a second time"),
        (lambda g: node_of(body_of(g), "Neg").update(op=["", CODE, 1]), "no version 1"),
        (lambda g: node_of(g, "Loop").update(captures=[]), "which nothing gives"),
        (reading_an_unknown_value, "'stray', which nothing gives"),
        (lambda g: retyped(body_of(g), "next", None), "cannot be untyped"),
        (lambda g: retyped(body_of(g), "state", 11), "takes other inputs"),
        (lambda g: g["types"]["x"].__setitem__(1, [-4, -1]), "has the shape"),
    ],
)
def test_what_ort_would_refuse_is_refused(change, message):
    model = onnx.load(released.FOLDER / "loop.onnx")
    changed = models.resealed(model, lambda x, _: change(x["partitions"]["nxrt_0"]["graph"]))
    with pytest.raises(Exception, match=f"damaged.*{message}"):
        load(changed)


@pytest.mark.parametrize("value", [CODE, 2**70, [{"float": "0x1p0"}], {"constant": 0}])
def test_an_attribute_has_the_kind_of_its_schema(value):
    def change(index, body):
        node_of(index["partitions"]["nxrt_0"]["graph"], "LeakyRelu")["attributes"]["alpha"] = value

    with pytest.raises(Exception, match="cannot have the attribute 'alpha'"):
        load(models.resealed(onnx.load(format_1.PATH), change))


def test_no_kernel_writes_numbers_into_strings(tmp_path):
    model = models.embedded(models.DENSE, tmp_path)
    for value in (*model.graph.output, *model.graph.value_info):
        value.type.tensor_type.elem_type = onnx.TensorProto.STRING
    untyped = models.resealed(
        model, lambda x, _: retyped(x["partitions"]["nxrt_0"]["graph"], "y", None)
    )
    with pytest.raises(Exception, match="no tensor of numbers"):
        load(untyped)


def test_no_name_reaches_a_kernels_source(tmp_path):
    def change(index, body):
        graph = index["partitions"]["nxrt_0"]["graph"]
        graph["name"] = graph["types"]["x"][1][0] = f"\n{CODE}"
        for node in graph["nodes"]:
            node["name"] = f"'''\"\"\"\n{CODE}"

    with support.recorded_plans() as plans:
        session = load(models.resealed(models.embedded(models.DENSE, tmp_path), change))
    models.assert_computes(session, models.DENSE)
    kernels = [launch.closure for wave in plans[-1] for launch in wave]
    assert kernels and "abort" not in repr([each.kernel for each in kernels])


def test_halves_and_packed_weights_pass(tmp_path):
    model = support.parse(
        """g (float16[N, 4] x) => (float16[N, 4] y) {
            w = DequantizeLinear(packed, scale)
            product = MatMul(x, w)
            y = Add(product, x)
        }""",
        scale=np.float16(0.5),
    )
    model.graph.initializer.append(
        onnx.helper.make_tensor("packed", onnx.TensorProto.INT4, [4, 4], range(-8, 8))
    )
    feeds = {"x": support.random(3, 4, dtype=np.float16)}
    session = load(models.embedded(model, tmp_path, strict=True), stored_code="ignore")
    support.assert_close(session.run(None, feeds), support.on_reference(model, feeds))


def test_an_attribute_that_only_a_newer_ort_knows_passes():
    def graph(alpha):
        types = dict.fromkeys("xy", ValueType(DType.float32, None))
        node = Node("", "LeakyRelu", "", 16, ("x",), ("y",), {"alpha": alpha})
        return Graph([node], ("x",), ("y",), types, {})

    [schema, *_] = validation._schemas()["", "Relu"]
    with mock.patch.dict(validation._schemas(), {("", "LeakyRelu"): [schema]}):
        validate(graph(0.5))
        with pytest.raises(ValueError, match="cannot have the attribute"):
            validate(graph(CODE))


@pytest.mark.slow
def test_whatever_nxrt_claims_of_onnxs_node_tests_passes():
    graphs = []
    with intercepted(lambda real: DryProvider(real, graphs.append)):
        for case in cases.all_cases():
            with contextlib.suppress(Exception):  # ORT cannot load them all.
                nxrt.session(case.model, support.session_options(threads=1), claim="all")
    assert len(graphs) > 1000
    for graph in graphs:
        if not graph.is_subgraph:
            validate(graph)
