"""Fourier transforms, their windows and mel filters."""

import numpy as np
import pytest

from tests.parity.sweep import compare, pick, pin_difference, plain_values, seeded
from tests.support import Fixed, nxrt_session, one_node
from tests.versions import since_1_32

slow = pytest.mark.slow
SUMS = (1e-4, 1e-4)


@since_1_32("transform of an empty signal")
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(2, 0, 0), *(pytest.param(*form, marks=slow) for form in [(1, 0, 1), (1, 1, 0), (2, 1, 1)])],
)
def test_dft(parts, inverse, onesided):
    rng = seeded("DFT")
    shapes = [(batch, length, parts) for batch in (0, 3) for length in (0, 1, 2, 3, 5, 9)]
    cases = [(plain_values(rng, shape),) for shape in shapes]
    compare("DFT", cases, inverse=inverse, onesided=onesided, tolerance=SUMS, least=10)


@slow
def test_dft_cuts_or_extends_the_signal():
    rng = seeded("dft_length")
    shapes = [(2, rng.integers(1, 9), 1) for _ in range(15)]
    cases = [(plain_values(rng, shape), np.array(pick(rng, (1, 4, 6, 11)))) for shape in shapes]
    compare("DFT", cases, tolerance=SUMS, least=15)


@slow
@pytest.mark.parametrize("length", [1, 7, 40])
def test_stft(length):
    rng, cases = seeded("STFT", length), []
    window = Fixed(plain_values(rng, (length,)))
    for _ in range(12):
        x = plain_values(rng, (pick(rng, (0, 1, 2)), length + pick(rng, (0, 1, 9)), 1))
        cases.append((x, np.array(pick(rng, (1, 3, 100))), window))
    compare("STFT", cases, tolerance=SUMS, least=12)


def test_a_frame_of_no_samples_is_an_error():
    inputs = np.ones((1, 8, 1), np.float32), Fixed(2), np.ones(4, np.float32)
    model, feeds = one_node("STFT", *inputs, symbolic=True)
    with pytest.raises(Exception, match=r"STFT node 'subject'.*at least one sample"):
        nxrt_session(model).run(None, feeds | {"x2": np.ones(0, np.float32)})


@slow
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op_type, periodic):
    cases = [(np.array(size),) for size in (0, 1, 2, 3, 8, 101)]
    compare(op_type, cases, periodic=periodic, least=6)


def test_mel_filters():
    rng, cases = seeded("mel"), []
    for _ in range(40):
        sizes = pick(rng, (0, 1, 8, 40)), pick(rng, (0, 1, 15, 16, 400)), 16000
        edges = pick(rng, (0, 20, 125, 5000)), pick(rng, (0, 100, 3800, 7999))
        cases.append((*map(np.int64, sizes), *map(np.float32, edges)))
    compare("MelWeightMatrix", cases, least=40)


@slow
@since_1_32("inverse of a one-sided spectrum")
def test_difference_a_short_spectrum_is_extended_with_zeros():
    inputs = [np.float32([[[0, 0], [4, 0]]]), Fixed(4)]
    wave = np.float32([1, 0, -1, 0]).reshape(1, 4, 1)
    pin_difference("DFT", inputs, ort_gives=wave, nxrt_gives=2 * wave, inverse=1, onesided=1)
