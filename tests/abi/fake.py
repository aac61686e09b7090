"""A provider that runs a few ops with NumPy, so that the ABI layer is tested on its own."""

import ctypes
import types
from collections import namedtuple
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime as ort

import nxrt
from nxrt.abi import api, guard, values
from nxrt.abi.backend import NAME_KEY
from nxrt.ep import sessions
from nxrt.options import Options

OPS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative}
Declined = namedtuple("Declined", "node reason")


class Compiled:
    state = 0xBEEF

    def __init__(self, graph, before_run):
        constants = {name: each.read().copy() for name, each in graph.constants.items()}

        def compute(this, state, context):
            assert state == Compiled.state
            before_run()
            known = dict(constants)
            for index, name in enumerate(graph.inputs):
                known[name] = read_input(context, index)
            for node in graph.nodes:
                known[node.outputs[0]] = OPS[node.op_type](*map(known.get, node.inputs))
            for index, name in enumerate(graph.outputs):
                write_output(context, index, np.asarray(known[name], order="C"))

        self._callback = guard.status_callback(compute, 3)
        self.compute = self._callback.address


def read_input(context, index):
    tensor = ctypes.c_size_t()
    api.ort.KernelContext_GetInput(context, index, ctypes.byref(tensor))
    return values.borrow_tensor(tensor.value, *values.tensor_layout(tensor.value))


def write_output(context, index, array):
    tensor, data = ctypes.c_void_p(), ctypes.c_void_p()
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    api.ort.KernelContext_GetOutput(context, index, shape, array.ndim, ctypes.byref(tensor))
    api.ort.GetTensorMutableData(tensor, ctypes.byref(data))
    ctypes.memmove(data, array.ctypes.data, array.nbytes)


class FakeProvider:
    """Claims each run of consecutive nodes that it knows."""

    def __init__(self, device, session_config, log):
        self.device, self.session_config, self.log = device, session_config, log
        self.declined, self.partitions = [], []

    def claim(self, graph):
        groups = [[]]
        self.declined, self.partitions = [], []
        for position, node in enumerate(graph.nodes):
            if node.op_type in OPS and not node.assigned_to:
                groups[-1].append(position)
            else:
                self.declined.append(Declined(node, "the fake does not know it"))
                groups.append([])
        return [group for group in groups if group]

    def compile(self, graphs):
        return [Compiled(graph, type(self).before_run) for graph in graphs]

    @staticmethod
    def before_run():
        """A hook for subclasses."""


def installed(provider_class=FakeProvider):
    """Meanwhile, sessions get this provider, with a device that has only its options."""
    return mock.patch.multiple(sessions, Provider=provider_class, _open_device=open_device)


def install(provider_class=FakeProvider):
    """Replaces nxrt's provider for the rest of the process."""
    installed(provider_class).start()


def open_device(config):
    options = Options.from_session_config(config, config[NAME_KEY])
    return types.SimpleNamespace(options=options)


def parse(graph, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {graph}')


def unoptimised():
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def plain_session(model, options=None, **provider_options):
    """A session made without `nxrt.session`, so with ORT's Python fallback on."""
    nxrt.register()
    options = options or ort.SessionOptions()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    options.add_provider_for_devices(devices, provider_options)
    return ort.InferenceSession(model.SerializeToString(), options)


NEGATE = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
X = np.array([1, -2, 3], np.float32)


def negates(session):
    return np.array_equal(session.run(None, {"x": X})[0], -X)
