from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import (
    ORT_RELEASE,
    Fixed,
    assert_close,
    check,
    nxrt_session,
    on_ort,
    on_reference,
    one_node,
    random,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(
    name, hidden, *, features=5, dtype=np.float32, ragged=True, peepholes=False, **attributes
):
    """A model with symbolic steps and batch, and a function that makes its feeds."""
    sides, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[name] * hidden
    order = (1, 0, 2) if attributes.get("layout") else (0, 1, 2)

    def weight(*shape):
        return Fixed(
            (random(sides, *shape, seed=len(shape)) / max(shape[-1], 1) ** 0.5).astype(dtype)
        )

    def inputs(steps, batch):
        lengths = np.random.default_rng(steps).integers(0, steps + 1, batch).astype(np.int32)
        lengths[:1] = steps
        states = [
            random(sides, batch, hidden, dtype=dtype, seed=i).transpose(order).copy()
            for i in (1, 2)
        ]
        return [
            random(steps, batch, features, dtype=dtype).transpose(order).copy(),
            *(weight(rows, features), weight(rows, hidden), weight(2 * rows)),
            lengths if ragged else None,
            *states[: 1 + (name == "LSTM")],
            *[weight(3 * hidden)] * peepholes,
        ]

    def build(steps, batch):
        options = {"outputs": 2 + (name == "LSTM"), "symbolic": True, "hidden_size": hidden}
        return one_node(name, *inputs(steps, batch), **options, **attributes)

    return build(1, 1)[0], lambda steps, batch: build(steps, batch)[1]


def on_ort_without_empty_sequences(model, feeds):
    """For a length of 0, ORT 1.24's RNN reads its last state from before its buffer."""
    lengths = feeds["x4"]
    results = on_ort(model, feeds | {"x4": np.maximum(lengths, 1)})
    return [y * (lengths > 0)[:, None] for y in results]


SIZES = [(1, 1), (2, 3), (7, 7), (4, 26)]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "hidden", "options"),
    [
        ("RNN", 1, {}),
        ("GRU", 21, {"direction": "bidirectional"}),
        ("GRU", 16, {"direction": "reverse", "linear_before_reset": 1}),
        ("LSTM", 37, {"direction": "bidirectional"}),
        ("LSTM", 9, {"peepholes": True, "clip": 0.7, "input_forget": 1}),
        pytest.param(
            "GRU",
            5,
            {"clip": 0.4, "linear_before_reset": 1, "direction": "bidirectional"},
            marks=slow,
        ),
        pytest.param("GRU", 5, {"clip": 0.4}, marks=slow),
        pytest.param(
            "RNN",
            19,
            {"clip": 0.4, "direction": "bidirectional", "activations": ["Relu", "Softsign"]},
            marks=slow,
        ),
    ],
)
def test_ragged_batches_follow_ort(name, hidden, options):
    model, feeds = recurrent(name, hidden, **options)
    oracle = on_ort if name != "RNN" or ORT_RELEASE >= 32 else on_ort_without_empty_sequences
    check(model, *(feeds(*size) for size in SIZES), oracle=oracle)


@slow
@pytest.mark.parametrize(
    "activations",
    [
        ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "Elu", "ScaledTanh"],
        ["Sigmoid", "Affine", "ThresholdedRelu", "HardSigmoid", "Softplus", "Elu"],
    ],
)
def test_activations_take_their_parameters_in_turn(activations):
    parameters = {"activation_alpha": [0.3, 0.1, 0.25, 0.7], "activation_beta": [0.4, 0.6]}
    model, feeds = recurrent(
        "LSTM", 7, direction="bidirectional", activations=activations, **parameters
    )
    check(model, feeds(4, 3))


@pytest.mark.parametrize(
    ("name", "dtype"), [("LSTM", np.float16), pytest.param("GRU", np.float64, marks=slow)]
)
def test_other_types_with_the_batch_first(name, dtype):
    model, feeds = recurrent(
        name, 19, dtype=dtype, ragged=False, layout=1, direction="bidirectional"
    )
    check(model, feeds(3, 7), feeds(1, 1), oracle=on_reference)


@pytest.mark.parametrize(("name", "threads"), [("LSTM", 2), ("GRU", 7)])
def test_threads_share_each_step(name, threads):
    model, feeds = recurrent(name, 272)
    cases = [feeds(40, 1), feeds(9, 30)]
    session = check(model, *cases, threads=threads)
    alone = nxrt_session(model, threads=1).run(None, cases[0])
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(session.run, [None] * 9, [cases[0]] * 9):
            assert_close(result, alone, tolerance=0)


def test_empty_inputs_and_bad_lengths():
    model, feeds = recurrent("LSTM", 37, direction="bidirectional")
    session = nxrt_session(model)
    assert [y.shape for y in session.run(None, feeds(3, 0))] == [(3, 2, 0, 37), *[(2, 0, 37)] * 2]
    y, *finals = session.run(None, feeds(0, 2))
    assert y.shape == (0, 2, 2, 37)
    assert_close(finals, [np.zeros((2, 2, 37), np.float32)] * 2)
    for length in (-1, 4):
        with pytest.raises(Exception, match=r"LSTM node 'subject'.*sequence length"):
            session.run(None, feeds(3, 1) | {"x4": np.array([length], np.int32)})
    assert_close(session.run(None, feeds(3, 1)), on_ort(model, feeds(3, 1)))
