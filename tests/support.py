"""Builds small models, runs them through real ORT on nxrt, and compares them with an oracle."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import nxrt
from nxrt.compiler import pipeline
from nxrt.ep.sessions import intercepted
from tests.comparison import Expected, an_oracle, assert_close

IR_VERSION = 10
ORT_RELEASE = int(ort.__version__.split(".")[1])


def random(*shape, dtype=np.float32, seed=0):
    """Normal floats, small integers or bools. Equal arguments give equal values."""
    rng = np.random.default_rng([seed, *shape])
    kind = np.dtype(dtype).kind
    if kind in "iub":
        low, high = {"i": (-9, 10), "u": (0, 10), "b": (0, 2)}[kind]
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def parse(text, opset=21, **constants):
    """A model from ONNX's text syntax for a graph, with `constants` as its initializers."""
    imports = f'["" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: {imports}> {text}")
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for position, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type.lower()}{position}"
    return model


class Fixed:
    """Marks an input of `one_node` as an initializer."""

    def __init__(self, value):
        self.value = np.asarray(value)


def one_node(op_type, *inputs, outputs=1, opset=21, domain="", symbolic=False, **attributes):
    """A model of one node, and its feeds. An input is an array, `Fixed(array)`, or None."""
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    given = {name: value for name, value in zip(names, inputs, strict=True) if name}
    feeds = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "subject", domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None] * x.ndim if symbolic else x.shape,
            )
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x.value, name) for name, x in given.items() if name not in feeds],
    )
    imports = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), feeds


def session_options(threads=2, optimize=False):
    """ORT's optimiser is off unless asked for, so that nxrt sees the nodes as they are written."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def assignment(session):
    """The op types of each subgraph that ORT assigned, by provider."""
    found = {}
    for subgraph in session.get_provider_graph_assignment_info():
        found.setdefault(subgraph.ep_name, []).append([n.op_type for n in subgraph.get_nodes()])
    return found


def assert_all_on_nxrt(session):
    assert list(assignment(session)) == [nxrt.get_ep_name()], assignment(session)


def nxrt_session(model, threads=2, optimize=False, **provider_options):
    """A session that is proven to run every node on nxrt."""
    options = session_options(threads, optimize)
    session = nxrt.session(model, options, strict=True, **provider_options)
    assert_all_on_nxrt(session)
    return session


def mixed_session(model, threads=2, **provider_options):
    """A session in which ORT runs what nxrt declines, and nxrt's provider of that session."""
    providers = []
    with intercepted(lambda provider: providers.append(provider) or provider):
        session = nxrt.session(model, session_options(threads), **provider_options)
    return session, providers[-1]


def variant_counts(model, feed_sets):
    """For each partition that is built, its number of variants after these runs."""
    session, provider = mixed_session(model, claim="all")
    for feeds in feed_sets:
        session.run(None, feeds)
    return [len(partition.variants) for partition in provider.partitions]


@an_oracle
def on_ort(model, feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = ort.InferenceSession(source, session_options(), providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


@an_oracle
def on_reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def check(model, *feed_sets, oracle=on_ort, tolerance=None, terms=0, **options):
    """Run each set of feeds on one nxrt session, compare with the oracle, and give the session."""
    assert feed_sets
    session = nxrt_session(model, **options)
    for feeds in feed_sets:
        assert_close(session.run(None, feeds), Expected(oracle, model, feeds), tolerance, terms)
    return session


def without_plan_cache():
    return mock.patch("nxrt.epcontext.fingerprints.FEWEST_NODES", float("inf"))


@contextmanager
def recorded_plans():
    """Gives a list that gains the waves of each variant that is planned meanwhile."""
    plans, compile_for_cpu = [], pipeline.compile_for_cpu

    def record(*arguments):
        program, waves = compile_for_cpu(*arguments)
        plans.append(waves)
        return program, waves

    with mock.patch.object(pipeline, "compile_for_cpu", record), without_plan_cache():
        yield plans


def kernel_names(waves):
    return [launch.closure.kernel.name for wave in waves for launch in wave]
