"""Bad indices and control values fail with the node's name, and the session lives on."""

import numpy as np
import pytest

from tests.support import Fixed, assert_close, nxrt_session, on_reference, one_node, random

X, IMAGE = random(4, 40), random(2, 3, 6, 6)
BOX = np.array([[0, 0, 4, 4]], np.float32)


def ints(*values):
    return np.array(values)


def assert_rejects(model, feeds, bad, message):
    session = nxrt_session(model)
    before = session.run(None, feeds)
    for value in bad:
        with pytest.raises(Exception, match=f"node 'subject': .*{message}"):
            session.run(None, feeds | value)
    assert_close(session.run(None, feeds), before, tolerance=0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "position", "limits", "attributes"),
    [
        ("Gather", [X, np.zeros(37, int)], 1, (-41, 40), {"axis": 1}),
        ("Gather", [X, ints(0, 1)], 1, (-5, 4), {}),
        ("GatherElements", [X, np.zeros((2, 40), int)], 1, (-5, 4), {}),
        ("GatherND", [X, ints([0, 0], [1, 1])], 1, (-41, 40), {}),
        ("ScatterElements", [X, np.zeros((4, 40), int), X], 1, (-5, 4), {"reduction": "add"}),
        ("ScatterND", [X, ints([0], [1]), X[:2]], 1, (-5, 4), {}),
        ("TensorScatter", [IMAGE, IMAGE[:, :, :2], ints(0, 4)], 2, (-1, 5), {"opset": 24}),
        ("ReverseSequence", [X, np.ones(40, int)], 1, (-1, 5), {}),
        ("MaxUnpool", [IMAGE, np.zeros(IMAGE.shape, int)], 1, (-1, 294), {"kernel_shape": [2, 2]}),
        ("RoiAlign", [IMAGE, BOX, ints(1)], 2, (-1, 2), {}),
    ],
)
def test_an_index_out_of_range(op_type, inputs, position, limits, attributes):
    model, feeds = one_node(op_type, *inputs, **attributes)
    bad = []
    for value in (*limits, 2**32, 2**63 - 1, -(2**63)):
        indices = inputs[position].copy()
        indices.flat[-1] = value
        bad.append({f"x{position}": indices})
    assert_rejects(model, feeds, bad, "out of range")


@pytest.mark.parametrize(
    ("op_type", "inputs", "bad", "message", "attributes"),
    [
        ("Pad", [X, ints(0, 0, 1, 1)], ints(-3, 0, -2, 0), "remove more", {}),
        ("Pad", [X, ints(0, 0, 1, 1)], ints(-4, 0, 1, 0), "empty axis 0", {"mode": "edge"}),
        ("Tile", [X, ints(1, 2)], ints(1, -1), "cannot be negative", {}),
        ("ConstantOfShape", [ints(1, 2)], ints(1, -1), "cannot be negative", {}),
        ("Range", [np.array(0), np.array(5), np.array(1)], np.array(0), "cannot be 0", {}),
        ("Range", [*np.float32([0, 5, 1])], np.array(np.nan, np.float32), "cannot count", {}),
        ("Resize", [X, None, np.float32([1, 2])], np.float32([1, -2]), "positive scales", {}),
        ("Resize", [X, None, None, ints(4, 8)], ints(4, -8), "cannot be negative", {}),
    ],
)
def test_a_bad_control_value(op_type, inputs, bad, message, attributes):
    model, feeds = one_node(op_type, *inputs, **attributes)
    assert_rejects(model, feeds, [{f"x{len(inputs) - 1}": bad}], message)


@pytest.mark.parametrize(
    ("op_type", "inputs", "bad", "message", "attributes"),
    [
        ("SpaceToDepth", [IMAGE], random(1, 1, 4, 5), "no multiple of 2", {"blocksize": 2}),
        ("GatherElements", [X, np.zeros((1, 40), int)], X[:, :39], "do not suit", {}),
        ("ScatterND", [X, Fixed([[0]]), X[:1]], random(4, 41), "updates has shape", {}),
        ("Resize", [X, None, None, Fixed([4, 8])], X[:, :0], "empty axis 1", {}),
        ("GridSample", [IMAGE, random(2, 3, 3, 2)], IMAGE[..., :0], "empty image", {}),
        ("ConvTranspose", [IMAGE, Fixed(random(3, 2, 2, 2))], IMAGE[:, :2], "input has shape", {}),
        ("AveragePool", [IMAGE], IMAGE[..., :1], "does not fit", {"kernel_shape": [3, 3]}),
    ],
)
def test_a_bad_shape(op_type, inputs, bad, message, attributes):
    model, feeds = one_node(op_type, *inputs, symbolic=True, **attributes)
    assert_rejects(model, feeds, [{"x0": bad}], message)


def test_a_region_that_would_take_forever():
    model, feeds = one_node("RoiAlign", IMAGE, BOX, ints(0))
    bad = [{"x1": np.float32([[0, 0, 4, edge]])} for edge in (1e30, np.inf, np.nan)]
    assert_rejects(model, feeds, bad, "too large")


def test_max_roi_pool_checks_the_image_and_clamps_the_region():
    model, feeds = one_node(
        "MaxRoiPool", IMAGE, np.float32([[1, -1e9, -1e9, 1e9, 1e9]]), pooled_shape=[1, 1]
    )
    bad = [{"x1": np.float32([[image, 0, 0, 4, 4]])} for image in (-1, 2, np.nan)]
    assert_rejects(model, feeds, bad, "out of range")
    assert_close(nxrt_session(model).run(None, feeds), [IMAGE[1:].max((2, 3), keepdims=True)])


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_wild_coordinates_spoil_only_their_own_samples(padding_mode):
    grid = random(2, 1, 9, 2)
    model, feeds = one_node("GridSample", IMAGE, grid, padding_mode=padding_mode)
    wild = grid.copy()
    wild[:, 0, :5, 0] = np.nan, np.inf, -np.inf, 1e30, -3e9
    [y], [expected] = (
        nxrt_session(model).run(None, feeds | {"x1": wild}),
        on_reference(model, feeds),
    )
    assert_close([y[..., 5:]], [expected[..., 5:]])
    if padding_mode == "zeros":  # As on ORT, a coordinate past all integers reads some pixel.
        assert np.isfinite(y).all() and not y[..., 4].any()
