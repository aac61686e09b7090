"""One property for every hand-written CPU kernel: it is right at any sizes and strides."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nxrt.ep.sessions import intercepted
from nxrt.tools.recording import _Recorder
from tests.comparison import Expected
from tests.kernels.cases import CASES
from tests.kernels.test_specs import SPECS
from tests.support import assert_close, nxrt_session
from tests.versions import recent_schema

BLOCKS = [factor << shift for factor in (1, 3, 9) for shift in range(11)]
"""Every vector, tile and block, on any CPU, has one of these sizes."""
EDGES = sorted({block + step for block in BLOCKS for step in (-1, 0, 1)})
_LARGEST_OTHER = 33
BENCHMARKS = {"multiply_adds", "reads"}
"""These measure the machine's peak rates. No graph launches them."""


def size_sets(sizes, rng):
    """Each size at each of its edges, while the others are small or at their usual value."""
    edges = {
        name: [n for n in EDGES if n in given] if isinstance(given, range) else given
        for name, given in sizes.items()
    }

    def other(name):
        if not isinstance(sizes[name], range):
            return sizes[name][0]
        return int(rng.choice([n for n in edges[name] if 0 < n <= _LARGEST_OTHER]))

    for name in sizes:
        for edge in edges[name]:
            yield {each: other(each) for each in sizes} | {name: edge}
    yield {name: max(edges[name]) for name in sizes}


# A layout gives the array to feed, and the nodes that make the operand from it. What lies between
# the operand's elements is NaN, which spoils any result that reads it.


def transposed(x, dims, position):
    return x, x.T, dims[::-1], ("Transpose", [])


def sliced(x, dims, position):
    dims = [n + 2 if isinstance(n, int) else n and f"{n}_padded" for n in dims]
    stored = np.pad(x, 1, constant_values=np.nan)
    return x, stored, dims, ("Slice", [[1] * x.ndim, [-1] * x.ndim])


def stepped(x, dims, position):
    """Every other element of the last axis, backwards."""
    *outer, n = dims
    stored = np.stack([np.full_like(x, np.nan), x[..., ::-1]], -1)
    stored = stored.reshape(*x.shape[:-1], 2 * x.shape[-1])
    dims = [*outer, 2 * n if isinstance(n, int) else n and f"{n}_doubled"]
    return x, stored, dims, ("Slice", [[-1], [-(2**62)], [-1], [-2]])


def broadcast(x, dims, position):
    axis = position % x.ndim
    stored = x.take([0], axis) if x.shape[axis] else x.sum(axis, keepdims=True)
    dims = [1 if d == axis else n for d, n in enumerate(dims)]
    return np.broadcast_to(stored, x.shape).copy(), stored, dims, ("Expand", None)


def with_views(model, feeds, layout):
    """The model with a view as each float operand, its feeds, and the operands' values."""
    viewing, fed, values = onnx.ModelProto(), {}, dict(feeds)
    viewing.CopyFrom(model)
    graph = viewing.graph
    for position, given in enumerate(model.graph.input):
        name, kind = given.name, given.type.tensor_type
        if feeds[name].dtype.kind != "f" or feeds[name].ndim < 2:
            continue
        dims = [
            d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in kind.shape.dim
        ]
        values[name], stored, dims, (op_type, bounds) = layout(feeds[name], dims, position)
        fed[f"{name}_stored"] = np.ascontiguousarray(stored)
        graph.input.append(helper.make_tensor_value_info(f"{name}_stored", kind.elem_type, dims))
        for node in graph.node:
            node.input[:] = [f"{name}_view" if x == name else x for x in node.input]
        arguments = [f"{name}_{i}" for i in range(1 if bounds is None else len(bounds))]
        graph.node.insert(
            0, helper.make_node(op_type, [f"{name}_stored", *arguments], [f"{name}_view"])
        )
        if bounds is None:
            graph.node.insert(0, helper.make_node("Shape", [name], arguments))
        else:
            graph.initializer.extend(map(numpy_helper.from_array, np.int64(bounds), arguments))
    return viewing, feeds | fed, values


def parameters():
    for name, case in CASES.items():
        strided = () if case.needs_unit_stride else (transposed, stepped, broadcast)
        for layout in (None, sliced, *strided):
            is_fast = layout is None or (case.reads_views and layout in (sliced, transposed))
            marks = [recent_schema] * case.is_recent + [pytest.mark.slow] * (not is_fast)
            label = f"{name}-{layout.__name__ if layout else 'dense'}"
            yield pytest.param(case, layout, marks=marks, id=label)


class Traced:
    """A session that tells which kernels had work to do in a run."""

    def __init__(self, model, precision="f32"):
        self.recorder = _Recorder()
        with intercepted(self.recorder.wrap):
            self.session = nxrt_session(model, precision=precision)

    def run(self, feeds):
        results = self.session.run(None, feeds)
        if self.recorder.visits[-1].variant is None:
            self.session.run(None, feeds)  # The run that plans a variant is not traced.
        variant, sizes = self.recorder.visits[-1].variant, self.recorder.sizes
        launches = [x for wave in variant.waves for x in wave] if variant else []
        ran = {x.closure.kernel.name for x in launches if sizes[variant](x.items)}
        sizes.clear()
        return results, ran


def test_every_hand_written_kernel_has_a_case():
    covered = {name for case in CASES.values() for name in case.kernels}
    others = "nxrt.kernels.specs.cuda", "nxrt.runtime.entry_points"
    described = {spec.unbound().kernel().name for spec in SPECS if spec.__module__ not in others}
    assert described == covered | BENCHMARKS


@pytest.mark.usefixtures("int16_on_any_cpu", "spare_adders")
@pytest.mark.parametrize(("case", "layout"), list(parameters()))
def test_a_kernel_agrees_with_its_oracle_at_every_edge(case, layout):
    sessions = {}
    for sizes in size_sets(case.sizes, np.random.default_rng(0)):
        model, feeds = case.build(**sizes)
        ours, fed, values = with_views(model, feeds, layout) if layout else (model, feeds, feeds)
        if (key := ours.SerializeToString()) not in sessions:
            sessions[key] = Traced(ours, case.precision)
        try:
            results, ran = sessions[key].run(fed)
            assert_close(results, Expected(case.oracle, model, values), case.tolerance)
            assert ran >= set(case.kernels) or 0 in sizes.values()
        except Exception as error:
            error.add_note(f"at {sizes}")
            raise
