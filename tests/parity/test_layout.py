"""Ops that move elements or describe shapes."""

import itertools

import numpy as np
import pytest

from tests.parity.sweep import (
    ODD_ENDS,
    SMALL_SIZES,
    between,
    compare,
    compare_models,
    fixed,
    ints,
    odd_shape,
    odd_tensor,
    odd_values,
    ort_session,
    pick,
    plain_values,
    seeded,
)
from tests.support import Fixed, nxrt_session, one_node, parse
from tests.versions import recent_kernels

pytestmark = recent_kernels


def tensors(name, rank, count=20, sizes=SMALL_SIZES):
    rng = seeded(name)
    return [(odd_tensor(rng, rank, sizes=sizes),) for _ in range(count)]


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("Identity", {}),
        ("Size", {}),
        ("Shape", {}),
        ("Shape", {"start": -5, "end": -1}),
        ("Shape", {"start": 2, "end": 1}),
        *(("Flatten", {"axis": axis}) for axis in (0, -1, 3)),
        ("Transpose", {}),
        ("Transpose", {"perm": [1, 0, 2]}),
        ("Squeeze", {}),
        ("Squeeze", {"axes": [0, -3], "opset": 11}),
        ("Unsqueeze", {"axes": [-1, 0], "opset": 11}),
        ("Slice", {"starts": [-9, 1], "ends": [2, 2**63 - 1], "axes": [2, 0], "opset": 9}),
        ("OptionalHasElement", {}),
        ("OptionalGetElement", {}),
    ],
    ids=str,
)
def test_one_input(op_type, node):
    compare(op_type, tensors(op_type, 3), **node)


@pytest.mark.parametrize("op_type", ["DepthToSpace", "SpaceToDepth"])
def test_blocks(op_type):
    compare(op_type, tensors(op_type, 4, 40, (0, 1, 2, 4, 4)), blocksize=2, least=8)


@pytest.mark.parametrize("allowzero", [0, 1, 2])
def test_reshape(allowzero):
    rng = seeded("Reshape")
    cases = [(odd_tensor(rng, 2, sizes=(0, 1, 2, 4)), between(rng, -1, 2, 2)) for _ in range(80)]
    compare("Reshape", cases, allowzero=allowzero, least=15)


@pytest.mark.parametrize("op_type", ["Squeeze", "Unsqueeze"])
def test_fed_axes_may_repeat_or_be_out_of_range(op_type):
    rng = seeded(op_type)
    x = [odd_tensor(rng, 2, sizes=(0, 1, 1, 1, 2)) for _ in range(36)]
    compare(op_type, [(each, between(rng, -3, 2, i % 3)) for i, each in enumerate(x)], least=10)


@pytest.mark.parametrize("op_type", ["Expand", "Tile"])
def test_copies(op_type):
    rng = seeded(op_type)
    compare(op_type, [(odd_tensor(rng, 2), between(rng, -1, 3, 2)) for _ in range(60)], least=10)


@pytest.mark.parametrize("upper", [0, 1])
def test_triangles(upper):
    rng = seeded("Trilu")
    cases = [(odd_values(rng, odd_shape(rng, 3)), odd_values(rng, (), np.int64)) for _ in range(40)]
    compare("Trilu", cases, upper=upper)


@pytest.mark.parametrize("node", [{"num_outputs": 3}, {"opset": 13}], ids=str)
def test_split_into_equal_parts(node):
    compare("Split", tensors("Split", 2, 30, range(10)), outputs=3, axis=-1, least=5, **node)


def test_split_by_fed_lengths():
    rng = seeded("Split")
    cases = [(odd_tensor(rng, 2), between(rng, -1, 2, 2)) for _ in range(80)]
    compare("Split", cases, outputs=2, least=5)


def is_set_by_ort(shapes, axis):
    """An empty part adds its length to ORT's result, but no elements."""
    shape = list(next((s for s in shapes if 0 not in s), shapes[0]))
    shape[axis] = sum(s[axis] for s in shapes)
    return np.prod(shape) == sum(map(np.prod, shapes))


@pytest.mark.parametrize("axis", [0, -1])
def test_concat_passes_over_empty_parts(axis):
    rng, shapes = seeded("Concat"), [(0, 0), (0, 3), (2, 0), (2, 3), (1, 3)]
    sets = [s for s in itertools.product(shapes, repeat=3) if is_set_by_ort(s, axis)]
    compare("Concat", [[plain_values(rng, s) for s in each] for each in sets], axis=axis, least=30)


def test_concat_to_a_constant_empty_start():
    new, start = plain_values(seeded("Concat"), (3, 4)), Fixed(np.zeros((0, 0), np.float32))
    compare("Concat", [(start, new), (start, new[:0])], axis=0)


def test_a_decoder_may_begin_with_an_empty_past_of_batch_one():
    model = parse("""g (float[1, p, 4] past, float[b, t, 4] new) => (float[?, ?, ?] y) {
        keys = Concat<axis = 1>(past, new)
        turned = Transpose<perm = [0, 2, 1]>(keys)
        y = MatMul(new, turned) }""")
    rng = seeded("past")
    compare_models(
        (model, {"past": plain_values(rng, (1, held, 4)), "new": plain_values(rng, (batch, 5, 4))})
        for held, batch in [(0, 3), (2, 1), (0, 1), (0, 2)]
    )


def test_pin_concat_leaves_no_element_unset():
    model, feeds = one_node("Concat", np.ones((2, 3)), np.ones((1, 0)), axis=0, symbolic=True)
    assert ort_session(model).run(None, feeds)[0].shape == (3, 3)
    with pytest.raises(Exception, match="cannot join shapes"):
        nxrt_session(model).run(None, feeds)


def slices(dtype, count):
    rng, ends = seeded("Slice"), ODD_ENDS if dtype is np.int64 else ODD_ENDS[:2]
    for _ in range(count):
        start, end, step = (odd_values(rng, 1, dtype, among=ends) for _ in range(3))
        axis = ints(pick(rng, (0, -1)), dtype=dtype)
        yield odd_tensor(rng, 2, sizes=(0, 1, 5, 5)), start, end, axis, step


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_slice(dtype):
    compare("Slice", slices(dtype, 400), least=300)


@pytest.mark.parametrize("end", ODD_ENDS)
@pytest.mark.parametrize("symbolic", [True, False])
def test_slice_backward_to_a_constant_end(end, symbolic):
    case = np.arange(5, dtype=np.float32), ints(-1), ints(end), ints(0), ints(-1)
    compare("Slice", fixed([case], 1, 2, 3, 4), symbolic=symbolic)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [False, True])
def test_slice_by_constants(optimize):
    compare("Slice", fixed(slices(np.int64, 40), 1, 2, 3, 4), optimize=optimize, least=30)
