"""A request with new values compiles nothing, and gives what ORT gives."""

import ast
import contextlib
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import nxrt.ops
from nxrt.compiler.claim.declines import Claims
from nxrt.compiler.lowering import Feed, lower_graph
from nxrt.dtypes import DType
from nxrt.ep.claiming import Claimer
from nxrt.errors import NxrtError
from nxrt.shape.float_bits import from_bits
from nxrt.shape.reals import Real
from nxrt.tools.work import sizes_given
from tests.conformance.cases import all_cases
from tests.parity.sweep import EXACT, ORT_ERRORS, difference, ort_session, seeded
from tests.support import (
    Fixed,
    assert_all_on_nxrt,
    mixed_session,
    one_node,
    parse,
    random,
    session_options,
)


def assert_one_variant(model, feed_sets, tolerance=(1e-4, 1e-4), most=1):
    (ours, provider), theirs = mixed_session(model, claim="all"), ort_session(model)
    assert_all_on_nxrt(ours)
    for feeds in feed_sets:
        fault = difference(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], tolerance)
        assert fault is None, f"{fault} on {feeds}"
    [partition] = provider.partitions
    assert len(partition.variants) <= most
    return ours


def assert_one_variant_of(op_type, cases, tolerance=(1e-4, 1e-4), most=1, **node):
    runs = [one_node(op_type, *inputs, symbolic=True, **node) for inputs in cases]
    for value, x in zip(runs[0][0].graph.input, runs[0][1].values(), strict=True):
        if x.ndim == 1 and op_type in ("Resize", "Upsample", "Col2Im"):
            value.type.tensor_type.shape.dim[0].dim_value = x.size
    return assert_one_variant(runs[0][0], [feeds for _, feeds in runs], tolerance, most)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "node"),
    [
        (np.float32, {"mode": "linear"}),
        slow(np.float32, {"mode": "nearest"}),
        slow(np.float32, {"mode": "cubic", "antialias": 1}),
        slow(np.uint8, {"mode": "linear", "antialias": 1}),
    ],
)
def test_resize_by_fed_scales(dtype, node):
    """A scale of `new / old` gives `new` or `new - 1`, as float32 happens to round."""
    rng, cases = seeded("scales"), []
    for _ in range(60):
        old, new = rng.integers(8, 50, 2), rng.integers(50, 90, 2) // [1, 10] - [0, 2]
        x = random(1, 2, *old, dtype=dtype) * dtype(25 if dtype is np.uint8 else 1)
        cases.append((x, None, np.float32([1, 1, *(new / old)])))
    assert_one_variant_of("Resize", cases, EXACT if dtype is np.uint8 else (1e-4, 1e-4), **node)


@pytest.mark.slow
def test_resize_by_scales_from_the_shape_is_one_partition():
    model = parse(
        """g (float[1, 1, h, w] x) => (float[] y) {
            s = Shape<start=2>(x) f = Cast<to=1>(s) r = Div(side, f) k = Concat<axis=0>(ones, r)
            y = Resize<mode="linear">(x, "", k)
        }""",
        side=np.float32([61, 110]),
        ones=np.float32([1, 1]),
    )
    assert_one_variant(model, [{"x": random(1, 1, n, 100 - n)} for n in range(1, 60)])


@pytest.mark.slow
def test_a_constant_scale_rounds_every_length_in_one_variant():
    cases = [(random(1, n), None, Fixed(np.float32([1, 0.7]))) for n in range(2, 400)]
    assert_one_variant_of("Resize", cases, EXACT)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e30])
def test_a_bad_scale_is_an_error_of_its_run(scale):
    good = (random(1, 2, 3, 5), None, np.float32([1, 1, 2, 1.5]))
    session = assert_one_variant_of("Resize", [good], mode="linear")
    with pytest.raises(ORT_ERRORS, match=r"Resize node 'subject'.*scale"):
        session.run(None, {"x0": good[0], "x2": np.float32([1, 1, 2, scale])})


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64), slow(np.int16)])
def test_range_of_fed_numbers(dtype):
    """The limit lies on a step, or next to one."""
    rng, cases = seeded("range"), []
    for _ in range(200):
        start, delta = rng.uniform(-9, 9), rng.uniform(1, 3) * rng.choice([-1, 1])
        cases.append(tuple(map(dtype, (start, start + rng.integers(-2, 40) * delta, delta))))
    assert_one_variant_of("Range", cases, EXACT, most=1 + (dtype is np.int16))


@pytest.mark.parametrize("ends", [(0, 1, 0), (0, np.nan, 1), (0, np.inf, 1)])
def test_a_range_without_an_end_is_an_error(ends):
    session = assert_one_variant_of("Range", [tuple(np.float32([0, 1, 0.3]))])
    with pytest.raises(ORT_ERRORS, match=r"cannot count from 0\.0 to"):
        session.run(None, {f"x{i}": np.array(x, np.float32) for i, x in enumerate(ends)})


def test_every_float16_is_decoded():
    bits = np.arange(-(2**15), 2**15, 31, dtype=np.int16)
    bits = np.concatenate([bits, np.float16([np.inf, -np.inf, 65504]).view(np.int16)])
    decoded = [from_bits(Real.decoded(int(each), DType.float16).bits) for each in bits]
    np.testing.assert_array_equal(decoded, bits.view(np.float16))


@pytest.mark.parametrize(
    ("op_type", "rank", "node"),
    [
        slow("Conv", 1, {}),
        slow("Conv", 2, {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 3]}),
        slow("Conv", 2, {"dilations": [2, 2]}),
        slow("Conv", 1, {"auto_pad": "SAME_LOWER", "strides": [5]}),
        slow("ConvTranspose", 2, {"group": 2, "pads": [1, 0, 0, 1], "strides": [2, 3]}),
        slow("ConvTranspose", 1, {"dilations": [2], "strides": [3], "output_padding": [1]}),
    ],
)
def test_convolution_by_fed_weights_of_any_shape(op_type, rank, node):
    rng, cases, groups = seeded(op_type, rank), [], node.get("group", 1)
    for _ in range(20):
        batch, channels, filters = rng.integers([1, 1, 4], [3, 6, 20])
        sides = (filters, channels) if op_type == "Conv" else (channels, filters)
        weights = random(sides[0] * groups, sides[1], *rng.integers(1, 6, rank))
        x = random(batch, channels * groups, *rng.integers(9, 20, rank))
        cases.append((x, weights, random(filters * groups)))
    assert_one_variant_of(op_type, cases, **node)


@pytest.mark.slow
def test_few_filters_take_one_variant_each():
    cases = [(random(1, 2, 30), random(n, 2, 9 - n)) for n in (1, 3, 4, 7, 1)]
    assert_one_variant_of("Conv", cases, most=3)


@pytest.mark.slow
def test_col2im_of_fed_blocks():
    cases = [
        (random(2, 3 * a * b, (8 - a) * (7 - b)), np.array([7, 6]), np.array([a, b]))
        for a, b in itertools.product(range(1, 5), repeat=2)
    ]
    assert_one_variant_of("Col2Im", cases)


PINS = {
    "axes, which the rank bounds": {
        *("Unsqueeze", "Squeeze", "Slice", "Pad", "dft_by_input", "_axis", "_read_axes"),
    },
    "the width of an index tuple, which the rank bounds": {"GatherND", "ScatterND"},
    "a number of filters that is at most 3 in a group": {"convolve"},
    "a size that is fixed already": {
        "_interpolate",
        "_convolve_phases",
        "_by_phases",
        "_by_flipping",
    },
    "ends so far apart that their distance may not fit an int64": {"_range_length"},
}


def test_an_op_pins_only_what_has_few_values():
    found = {
        function.name
        for path in Path(nxrt.ops.__file__).parent.rglob("*.py")
        for function in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(function, ast.FunctionDef | ast.ClassDef)
        for x in ast.walk(function)
        if getattr(x, "id", getattr(x, "attr", "")) in ("pin", "ints_of", "value_of")
    }
    assert found == set().union(*PINS.values())


def graph_with_free_sizes(source):
    """Only the lengths of vectors are kept, since they may be ranks."""
    model, graphs = onnx.load_from_string(source), []
    for value in model.graph.input:
        if len(sizes := value.type.tensor_type.shape.dim) > 1:
            for size in sizes:
                size.Clear()
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")

    def capture(claimer, graph, refusal):
        graphs.append(graph)
        return Claims([], [], graph.types)

    # ORT may have no kernel of its own.
    with mock.patch.object(Claimer, "claim", capture), contextlib.suppress(*ORT_ERRORS):
        nxrt.session(model, session_options(threads=1))
    return graphs[0] if graphs else None


def new_requests(arrays):
    """Series of requests, in each of which one input's values change, or else one size."""
    steps = range(7, 12)
    for i, x in enumerate(arrays):
        if x.dtype.kind in "iuf" and x.size <= 16:
            yield [[*arrays[:i], (x + 1.03 * k).astype(x.dtype), *arrays[i + 1 :]] for k in steps]
    for size in {size for x in arrays if x.ndim > 1 for size in x.shape}:
        yield [
            [np.resize(x, [n + k * (n == size and x.ndim > 1) for n in x.shape]) for x in arrays]
            for k in steps
        ]


def count_variants(graph, requests):
    """Takes each request to the first lowering whose guards hold, as a run does."""
    variants = []
    for arrays in requests:
        bits = [x.reshape(-1).view(f"i{x.itemsize}") for x in arrays]
        feeds = [Feed(x.shape, each.item) for x, each in zip(arrays, bits, strict=True)]

        def symbol(atom, feeds=feeds):
            feed, index = feeds[atom.source[0]], atom.source[1]
            return feed.shape[index] if atom.op == "size" else feed.element(index)

        if not any(all(map(sizes_given(symbol), guards)) for guards in variants):
            try:
                variants.append(lower_graph(graph, feeds).guards)
            except NxrtError:  # The request is not valid for this op.
                continue
    return len(variants)


@pytest.mark.slow
def test_no_op_takes_a_variant_for_each_new_value():
    """Two of ONNX's node tests for each op."""
    cases = [x for x in all_cases() if "_expanded" not in x.name and len(x.model) < 2000]
    counts = {}
    for op_type, group in itertools.groupby(
        sorted(cases, key=lambda x: x.op_type), lambda x: x.op_type
    ):
        group = list(group)
        for case in {x.name: x for x in (group[0], group[-1])}.values():
            arrays, graph = case.data_sets[0][0], graph_with_free_sizes(case.model)
            if graph and not graph.constants and all(max(x.shape, default=0) < 99 for x in arrays):
                found = (count_variants(graph, series) for series in new_requests(arrays))
                counts[op_type] = max(counts.get(op_type, 0), *found, 0)
    assert {op_type: count for op_type, count in counts.items() if count > 2} == {}
    assert sum(map(bool, counts.values())) > 140
