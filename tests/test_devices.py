"""The real provider, on a device that shares no code with the CPU's: it computes with NumPy."""

import pytest

import nxrt
from nxrt.abi.backend import NAME_KEY
from nxrt.ep import sessions
from nxrt.options import Options
from tests import support
from tests.abi import fake

MODEL = support.parse(
    "g (float[N, 3] x) => (y) { a = Mul(x, w)  b = Neg(a)  c = Relu(b)  y = Sub(c, x) }",
    w=support.random(3),
)


class NumpyDevice:
    export = None

    def __init__(self, config):
        self.options = Options.from_session_config(config, config[NAME_KEY])
        self.partitions, self.runs = [], []

    def warm_up(self, graph):
        pass

    def refusals(self, graph):
        return {node: "it has no kernel" for node in graph.nodes if node.op_type not in fake.OPS}

    def build(self, graphs, user_ops):
        built = [fake.Compiled(graph, lambda: self.runs.append(1)) for graph in graphs]
        self.partitions += built
        return built

    def shared_compute(self):
        return None


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setattr(sessions, "_open_device", NumpyDevice)


def test_a_device_runs_what_it_does_not_refuse():
    session, provider = support.mixed_session(MODEL, claim="all")
    feeds = {"x": support.random(5, 3)}
    support.assert_close(session.run(None, feeds), support.on_ort(MODEL, feeds))
    assert support.assignment(session)[nxrt.get_ep_name()] == [["Mul", "Neg"], ["Sub"]]
    assert len(provider.device.runs) == 2


def test_its_reason_and_those_of_the_options_reach_the_user():
    with pytest.raises(Exception, match=r"(?s)is in the option exclude_ops.*it has no kernel"):
        nxrt.session(MODEL, support.session_options(), strict=True, exclude_ops="Neg")
