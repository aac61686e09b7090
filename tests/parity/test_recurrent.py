"""RNN, GRU and LSTM against ORT's kernels."""

import numpy as np
import pytest

from tests.parity.sweep import compare, odd_values, pick, pin_difference, plain_values, seeded
from tests.support import Fixed
from tests.versions import since_1_32

GATES, HIDDEN, FEATURES = {"RNN": 1, "GRU": 3, "LSTM": 4}, 5, 3
TOLERANCE = 1e-4, 1e-5
slow = pytest.mark.slow
recent_rnn = since_1_32("RNN that stays in bounds for an empty sequence or a missing parameter")


def cases(name, sides, among, optional, count=12):
    """ORT's GRU and LSTM end the process on an empty input, so each has a step and a batch."""
    rng, rows = seeded(name, sides, among), GATES[name] * HIDDEN
    shapes = (rows, FEATURES), (rows, HIDDEN), (2 * rows,), (3 * HIDDEN,)
    w, r, bias, peepholes = (Fixed(plain_values(rng, (sides, *shape)) / 3) for shape in shapes)
    for _ in range(count):
        steps, batch = pick(rng, (1, 2, 5)), pick(rng, (1, 2, 7))
        x = odd_values(rng, (steps, batch, FEATURES), share=0.08, among=among)
        lengths = rng.integers(0, pick(rng, (0, steps, steps)) + 1, batch).astype(np.int32)
        h, c = plain_values(rng, (2, sides, batch, HIDDEN))
        yield (
            x,
            w,
            r,
            *[bias, lengths, h, c, peepholes][: optional * (5 if name == "LSTM" else 3)],
        )


def sweep(name, among=(np.nan, np.inf, -np.inf, 1e30, -0.0), optional=True, **attributes):
    inputs = cases(name, 1 + (attributes.get("direction") == "bidirectional"), among, optional)
    node = {"outputs": 2 + (name == "LSTM"), "hidden_size": HIDDEN, **attributes}
    compare(name, inputs, tolerance=TOLERANCE, least=12, **node)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("LSTM", {"direction": "bidirectional"}),
        pytest.param("RNN", {"clip": -1.0, "direction": "reverse"}, marks=recent_rnn),
        pytest.param("RNN", {"clip": 0.0}, marks=[slow, recent_rnn]),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ("LSTM", {"clip": 0.5, "input_forget": 2, "optional": False, "opset": 7}),
                ("GRU", {"direction": "bidirectional", "opset": 22}),
                ("GRU", {"clip": 0.5, "linear_before_reset": 2, "direction": "reverse"}),
                ("GRU", {"linear_before_reset": 1, "optional": False}),
                ("RNN", {"clip": 0.5, "optional": False}),
            ]
        ),
    ],
)
def test_nan_infinities_and_empty_sequences(name, attributes):
    sweep(name, **attributes)


@slow
@recent_rnn
@pytest.mark.parametrize(
    "activations",
    [["Relu", "HardSigmoid"], ["ThresholdedRelu", "LeakyRelu"], ["Elu", "Softsign"]],
)
def test_activations_of_a_nan(activations):
    sweep("RNN", among=(np.nan,), direction="bidirectional", activations=activations)


@pytest.mark.parametrize(
    ("name", "activations", "parameters"),
    [
        ("GRU", ["HardSigmoid", "ThresholdedRelu", "Affine", "Elu"], {}),
        pytest.param(
            "RNN", ["ScaledTanh", "Affine"], {"activation_alpha": [0.5]}, marks=[slow, recent_rnn]
        ),
        pytest.param(
            "LSTM",
            ["sigmoid", "LeakyRelu", "Softplus", "HardSigmoid", "Affine", "ScaledTanh"],
            {"activation_alpha": [0.5, 0.3, 0.7, 2.0], "activation_beta": [0.4]},
            marks=slow,
        ),
    ],
)
def test_missing_parameters_take_orts_defaults(name, activations, parameters):
    sweep(name, among=(0,), direction="bidirectional", activations=activations, **parameters)


@slow
def test_softplus_does_not_overflow():
    x, w = np.float32([[[100]]]), np.float32([[[1]]])
    pin_difference(
        "RNN", [x, w, w], hidden_size=1, activations=["Softplus"],
        ort_gives=x[None] * np.inf, nxrt_gives=x[None],
    )  # fmt: skip
