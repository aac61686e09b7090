import numpy as np
import pytest
from onnx import TensorProto

from tests.support import (
    Fixed,
    check,
    nxrt_session,
    on_ort,
    on_reference,
    one_node,
    random,
    recorded_plans,
)
from tests.versions import since_1_32

LENGTHS = [1, 2, 3, 4, 7, 8, 11, 12, 13, 35, 49, 60, 64, 97, 400, 1021]
SAMPLE = 1
"""The size of a random sample. Some parts of a spectrum are sums that cancel for any signal."""
slow, real_inverse = pytest.mark.slow, since_1_32("inverse one-sided DFT")


@pytest.mark.parametrize(
    ("dtype", "parts", "inverse", "onesided"),
    [
        (np.float32, 2, 0, 0),
        (np.float32, 1, 0, 1),
        pytest.param(np.float64, 2, 1, 0, marks=slow),
        pytest.param(np.float32, 2, 1, 1, marks=[slow, real_inverse]),
    ],
)
def test_two_variants_serve_every_length(dtype, parts, inverse, onesided):
    options = {"inverse": inverse, "onesided": onesided}
    model, _ = one_node("DFT", random(1, 1, 1, dtype=dtype), symbolic=True, **options)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = parts
    lengths = LENGTHS[inverse * onesided :]
    feeds = [{"x0": random(rows, n, parts, dtype=dtype)} for n in lengths for rows in (0, 1, 11)]
    tolerance = 1e-14 if dtype == np.float64 else 2e-6
    with recorded_plans() as plans:
        check(model, *feeds, oracle=on_reference, tolerance=tolerance, terms=SAMPLE / max(LENGTHS))
    assert len(plans) == 2


@pytest.mark.parametrize(
    ("dtype", "length", "axis", "inverse", "onesided"),
    [
        (np.float32, 4, 0, 0, 0),
        (np.float16, 10, -2, 1, 0),
        pytest.param(np.float32, 9, 1, 1, 1, marks=real_inverse),
    ],
)
def test_length_and_axis(dtype, length, axis, inverse, onesided):
    x, options = random(6, 3, 5, 2, dtype=dtype), {"inverse": inverse, "onesided": onesided}
    check(*one_node("DFT", x, Fixed(length), Fixed(axis), **options), oracle=on_reference)
    check(*one_node("DFT", x, Fixed(length), opset=17, axis=axis, **options), oracle=on_reference)


@pytest.mark.parametrize("length", [20, 22, 37])
def test_the_first_and_middle_bins_of_a_real_signal_are_real(length):
    """Otherwise rounding decides whether a negative bin has a phase of pi or of -pi."""
    model, feeds = one_node("DFT", random(11, length, 1), symbolic=True, onesided=1)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 1
    [spectrum] = check(model, feeds, oracle=on_reference, terms=SAMPLE).run(None, feeds)
    assert not spectrum[:, [0] if length % 2 else [0, -1], 1].any()


@slow
def test_a_long_prime_length():
    """A quadratic method would take hours."""
    check(*one_node("DFT", random(1, 1_000_003, 2)), oracle=on_reference, tolerance=2e-6)


@pytest.mark.parametrize(
    ("parts", "windowed", "length"), [(1, True, 20), (2, False, 16), (1, True, 37)]
)
def test_stft(parts, windowed, length):
    window = Fixed(random(length)) if windowed else None
    inputs = random(2, 103, parts), np.array(5), window, Fixed(length)
    model, feeds = one_node("STFT", *inputs, onesided=int(parts == 1))
    session = check(model, feeds, feeds | {"x1": np.array(200)}, oracle=on_reference, terms=SAMPLE)
    with pytest.raises(Exception, match=r"STFT node 'subject'.*frame_step is 0"):
        session.run(None, feeds | {"x1": np.array(0)})


def test_a_silent_frame_has_a_phase():
    window = Fixed(np.hanning(21)[:20].astype(np.float32))
    model, feeds = one_node("STFT", np.full((1, 40, 1), -0.03, np.float32), Fixed(5), window)
    [spectrum] = check(model, feeds, oracle=on_reference, terms=0.03).run(None, feeds)
    assert spectrum.any(axis=-1).all()


def test_stft_of_a_signal_without_its_last_axis():
    model, feeds = one_node("STFT", random(2, 64), Fixed(4), Fixed(random(16)), symbolic=True)
    session = check(model, feeds, {"x0": random(1, 16)}, oracle=on_ort, terms=SAMPLE)
    with pytest.raises(Exception, match="a frame of 16 exceeds the 15 samples"):
        session.run(None, {"x0": random(1, 15)})


@pytest.mark.parametrize(
    ("name", "periodic", "code"),
    [
        ("HannWindow", 1, TensorProto.FLOAT),
        ("HammingWindow", 0, TensorProto.DOUBLE),
        ("BlackmanWindow", 0, TensorProto.FLOAT16),
    ],
)
def test_windows(name, periodic, code):
    model, _ = one_node(name, np.array(1), periodic=periodic, output_datatype=code)
    check(
        model,
        *({"x0": np.array(size)} for size in (0, 2 + (name[0] == "B"), 9, 400)),
        oracle=on_reference,
    )


def test_mel_filters():
    def feeds(filters, length, rate, low, high):
        values = *map(np.array, (filters, length, rate)), np.float32(low), np.float32(high)
        return {f"x{i}": np.asarray(value) for i, value in enumerate(values)}

    cases = [
        feeds(80, 400, 16000, 0, 8000),
        feeds(40, 2048, 44100, 20, 11025),
        feeds(1, 9, 8, 0, 3),
    ]
    session = check(one_node("MelWeightMatrix", *cases[0].values())[0], *cases)
    with pytest.raises(Exception, match=r"MelWeightMatrix node.*outside the spectrum"):
        session.run(None, feeds(8, 16, 8000, 0, 9000))


def test_bad_signals_are_named():
    session = nxrt_session(one_node("DFT", random(1, 4, 1), symbolic=True)[0])
    with pytest.raises(Exception, match=r"DFT node 'subject'.*the signal has shape"):
        session.run(None, {"x0": random(1, 4, 3)})
