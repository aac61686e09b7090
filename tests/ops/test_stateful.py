"""GatedDeltaNet and the causal convolutions, against ORT, or NumPy where ORT has no kernel."""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.stateful_support import build, offsets_of, prepare, run, run_in_place
from tests.support import (
    ORT_RELEASE,
    Fixed,
    assert_close,
    check,
    nxrt_session,
    on_ort,
    random,
)

pytestmark = pytest.mark.skipif(ORT_RELEASE < 32, reason="these schemas are those of ORT 1.32")
slow = pytest.mark.slow

NET, CONV, VARLEN = "GatedDeltaNet", "CausalConvWithState", "VarlenCausalConvWithState"
KEY_HEADS, HEADS, DEPTH, WIDTH, CAPACITY = 2, 4, 19, 37, 4


def net(lengths=(5, 1, 9), dtype=np.float32, per_key=False, **changes):
    tokens, batch = sum(lengths), len(lengths)
    return {
        "query": random(tokens, KEY_HEADS, DEPTH, dtype=dtype),
        "key": random(tokens, KEY_HEADS, DEPTH, dtype=dtype, seed=1),
        "value": random(tokens, HEADS, WIDTH, dtype=dtype),
        "offsets": offsets_of(lengths),
        "decay": -abs(random(tokens, HEADS, *[DEPTH] * per_key, dtype=dtype)),
        "beta": random(tokens, HEADS, dtype=dtype, seed=1),
        "state": random(batch, HEADS, WIDTH, DEPTH),
        "qk_l2_norm": 1,
        "beta_activation": "sigmoid",
    } | changes


def capturing(*counts):
    return {"counts": np.int32(counts), "state_update_capacity": CAPACITY}


def gate(name, *bias_shape):
    return {"gate_activation": name, "a_log": random(HEADS), "dt_bias": random(*bias_shape, seed=2)}


def with_batch_axis(given, batch):
    names = [name for name in ("query", "key", "value", "decay", "beta") if given[name] is not None]
    split = {name: given[name].reshape(batch, -1, *given[name].shape[1:]) for name in names}
    return given | split | {"offsets": None}


def packed(given):
    parts = [given[name].reshape(len(given[name]), -1) for name in ("query", "key", "value")]
    return given | {"query": np.concatenate(parts, 1), "key": None, "value": None}


@pytest.mark.parametrize(
    "given",
    [
        net(**gate("softplus", HEADS), **capturing(2, 3, 99)),
        with_batch_axis(net((3, 3), state=None, scale=0.3), 2),
        packed(net(per_key=True, **gate("kda", HEADS * DEPTH), **capturing(4, -1, 0))),
        *(
            pytest.param(given, marks=slow)
            for given in (
                net((3, 3), offsets=None, update_rule="gated", beta=None, qk_l2_norm=0),
                net(update_rule="delta", decay=None, **capturing(1, 1, 2)),
                net(
                    update_rule="linear",
                    decay=None,
                    beta=None,
                    offsets=Fixed(offsets_of([15, 0, 0])),
                ),
                net(per_key=True, **gate("sigmoid", HEADS, DEPTH), gate_lower_bound=-2.0),
                net(per_key=True, **gate("qwen", HEADS)),
                with_batch_axis(packed(net((2, 2), np.float16)), 2),
            )
        ),
    ],
)
def test_delta_net_matches_ort(given):
    check(*build(NET, given))


def test_delta_net_serves_any_batch_in_one_session():
    cases = [((5, 1, 9), (1, 1, 3), 1), ((1,), (1,), 1), ((0, 7), (2, 2), 1), ((4, 2), (2, 2), 0)]
    built = [
        build(NET, net(lengths, active=np.int32([active]), **capturing(*counts)), symbolic=True)
        for lengths, counts, active in cases
    ]
    check(built[0][0], *(feeds for _, feeds in built))


def test_delta_net_in_bfloat16_rounds_only_its_output():
    given = net(dtype=ml_dtypes.bfloat16, **gate("softplus", HEADS), **capturing(2, 1, 4))
    wide = {n: given[n].astype(np.float32) for n in ("query", "key", "value", "decay", "beta")}
    (y, *states), wanted = run(NET, given), on_ort(*build(NET, given | wide))
    assert_close([y], wanted.map(lambda ys: [ys[0].astype(ml_dtypes.bfloat16)]), 2**-7)
    assert_close(states, wanted.map(lambda ys: ys[1:]))


def prefix_of(given, accepted, names):
    """The call that takes only the first tokens of each sequence."""
    rows = np.concatenate(
        [a + np.arange(n) for a, n in zip(given["offsets"], accepted, strict=False)]
    )
    return given | {name: given[name][rows] for name in names} | {"offsets": offsets_of(accepted)}


@pytest.mark.parametrize("per_key", [False, pytest.param(True, marks=slow)])
def test_replaying_delta_net_equals_running_the_prefix(per_key):
    given = net(per_key=per_key, **gate("softplus", HEADS), **capturing(4, 4, 4))
    model, feeds = build(NET, given, symbolic=True)
    session = nxrt_session(model)
    update = session.run(None, feeds)[2]
    sizes = np.array([HEADS * (DEPTH if per_key else 1), KEY_HEADS * DEPTH]) * CAPACITY
    decays, keys, deltas = np.split(update, np.cumsum(sizes), axis=1)
    decays, deltas = (
        decays.reshape(3, CAPACITY, HEADS, 1, -1),
        deltas.reshape(3, -1, HEADS, WIDTH, 1),
    )
    keys = keys.reshape(3, CAPACITY, KEY_HEADS, 1, DEPTH).repeat(HEADS // KEY_HEADS, 2)
    for accepted in ([1, 1, 4], [3, 0, 2]):
        state = given["state"].copy()
        for row, count in enumerate(accepted):
            for step in range(count):
                state[row] = state[row] * decays[row, step] + deltas[row, step] * keys[row, step]
        prefix = prefix_of(given, accepted, ("query", "key", "value", "decay", "beta"))
        assert_close([state], on_ort(model, build(NET, prefix)[1]).map(lambda ys: [ys[1]]))


def varlen(lengths=(5, 1, 9), taps=4, dilation=1, dtype=np.float32, **changes):
    return {
        "x": random(sum(lengths), WIDTH + 2, dtype=dtype),
        "weight": random(WIDTH + 2, 1, taps, dtype=dtype),
        "offsets": offsets_of(lengths),
        "state": random(len(lengths), WIDTH + 2, (taps - 1) * dilation, dtype=dtype),
        "dilation": dilation,
    } | changes


@pytest.mark.parametrize(
    "given",
    [
        varlen(activation="silu", bias=random(WIDTH + 2), **capturing(2, 3, 99)),
        varlen(taps=3, dilation=3, **capturing(-1, 0, 4)),
        pytest.param(varlen(taps=1), marks=slow),
        pytest.param(varlen((1,), dtype=np.float16, activation="swish"), marks=slow),
    ],
)
def test_varlen_convolution_matches_ort(given):
    check(*build(VARLEN, given))


def test_replaying_a_convolution_equals_running_the_prefix():
    given = varlen(**capturing(4, 4, 4))
    model, feeds = build(VARLEN, given, symbolic=True)
    session = check(model, feeds)
    update = session.run(None, feeds)[2]
    for accepted in ([1, 1, 4], [3, 0, 2]):
        states = [
            np.concatenate([state, rows[:count].T], 1)[:, count:]
            for state, rows, count in zip(given["state"], update, accepted, strict=True)
        ]
        prefix = build(VARLEN, prefix_of(given, accepted, ["x"]))[1]
        np.testing.assert_array_equal(states, session.run(None, prefix)[1])


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, *(pytest.param(t, marks=slow) for t in (np.float16, np.float32))]
)
def test_dynamic_taps_round_at_every_step(dtype):
    deltas, mask = random(15, 4, 3, dtype=dtype), random(15, 1, dtype=dtype)
    given = varlen(taps=2, dtype=dtype, deltas=deltas, mask=mask, group_size=13, delta_offset=1)
    x, weight, deltas = given["x"], given["weight"][:, 0], deltas.repeat(13, 2)
    previous = np.roll(x, 1, 0)
    previous[given["offsets"][:-1]] = given["state"][..., 0]
    wanted = (weight[:, 1] + deltas[:, 1]) * x + (weight[:, 0] + deltas[:, 2]) * previous * mask
    assert_close(run(VARLEN, given)[:1], [wanted], tolerance=0)


def conv(x, state, **changes):
    weights = {"weight": random(10, 1, 3), "bias": random(10)}
    return weights | {"x": random(*x), "state": state and random(*state, seed=1)} | changes


@pytest.mark.parametrize(
    "given",
    [
        conv((2, 10, 9), (2, 10, 2), activation="silu"),
        conv((2, 1, 2, 5), (2, 4, 2, 5), channels_last=1, dilation=2),
        pytest.param(conv((2, 10, 1), None), marks=slow),
    ],
)
def test_convolution_matches_ort(given):
    check(*build(CONV, given, outputs=2))


@pytest.mark.parametrize("length", [2, pytest.param(7, marks=slow)])
def test_a_state_window_holds_the_state_after_each_last_position(length):
    given = conv((2, 10, length), (4, 2, 10, 2), state_window=4)
    joined = np.concatenate([given["state"][-1], given["x"]], 2)
    ends = range(length - 3, length + 1)
    states = [joined[..., n : n + 2] if n > 0 else np.zeros((2, 10, 2), "f") for n in ends]
    plain = given | {"state": given["state"][-1], "state_window": 0}
    wanted = on_ort(*build(CONV, plain, outputs=2))[0]
    assert_close(run(CONV, given, outputs=2), [wanted, np.stack(states)])


@pytest.mark.parametrize("length", [3, pytest.param(6, marks=slow)])
def test_a_convolution_of_some_channels_keeps_a_longer_state_and_its_inputs(length):
    given = conv((2, length, 16), (2, 10, 5), channels_last=1, state_channels_last=0)
    given |= {"input_channels": 10, "input_channel_offset": 4, "state_length": 5}
    x, past = given["x"][..., 4:14], given["state"]
    plain = conv((1,), None) | {"x": x.transpose(0, 2, 1).copy(), "state": past[..., 3:].copy()}
    y = on_ort(*build(CONV, plain, outputs=2))[0].transpose(0, 2, 1)
    state = np.concatenate([past, plain["x"]], 2)[..., -5:]
    update = np.pad(x, [(0, 0), (0, CAPACITY), (0, 0)])[:, :CAPACITY]
    assert_close(run(CONV, given | {"state_update_capacity": CAPACITY}), [y, state, update])


@pytest.mark.parametrize(("op_type", "make", "name"), [(NET, net, "x6"), (VARLEN, varlen, "x4")])
def test_a_state_may_be_bound_to_its_own_result(op_type, make, name):
    model, feeds = build(op_type, make(), outputs=2)
    session = nxrt_session(model)
    for _ in range(2):
        wanted = on_ort(model, feeds)
        assert_close([run_in_place(session, feeds, {"y1": name}), feeds[name]], wanted)


@pytest.mark.parametrize(("op_type", "make"), [(NET, net), (VARLEN, varlen)])
def test_bad_offsets_name_the_node(op_type, make):
    model, feeds = build(op_type, make(), outputs=2)
    session = nxrt_session(model)
    for offsets in ([1, 5, 6, 15], [0, 6, 5, 15], [0, 5, 6, 14], [0, -9, 6, 15], [0, 5, 2**30, 15]):
        with pytest.raises(Exception, match=f"{op_type} node 'subject'.*must start at 0"):
            session.run(None, build(op_type, make(offsets=np.int32(offsets)))[1])
    assert_close(session.run(None, feeds), on_ort(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "given", "message"),
    [
        (CONV, conv((2, 10, 4, 4), None, ndim=2, weight=random(10, 1, 3, 3)), "attribute 'ndim'"),
        (NET, net(beta=None), "needs beta"),
        (NET, net(gate_activation="softplus"), "a_log and dt_bias"),
        (NET, net(state=random(2, HEADS, WIDTH, DEPTH)), "initial_state has shape"),
        (NET, net(state_update_capacity=2), "capture_count must be given"),
        (VARLEN, varlen(state=random(3, WIDTH + 2, 2)), "initial_state has shape"),
    ],
)
def test_what_cannot_run_is_declined_by_name(op_type, given, message):
    with pytest.raises(Exception, match=message):
        prepare(build(op_type, given, outputs=2)[0])
