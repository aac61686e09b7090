"""A large speech model that nxrt shares with ORT.

Its waveform is ill-conditioned: the vocoder takes the phase of rounding noise in silent frames.
So the model is checked in stages, each on what nxrt gave it: up to the transform, the transform
itself, and from there to the waveform.
"""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nxrt
from benchmarks import workloads
from nxrt.tools.bench.accuracy import relative_error
from tests.support import assignment, on_ort, session_options

pytestmark = pytest.mark.slow

GENERATOR = "/decoder/decoder/generator"
SOURCE, SPECTRUM, FEATURES = (
    f"{GENERATOR}/{name}_output_0" for name in ("Reshape_3", "STFT", "Concat_3")
)
BOUNDS = {
    "/encoder/text_encoder/lstm/LSTM_output_0": 1e-4,
    "/encoder/shared/LSTM_output_0": 1e-4,
    f"{GENERATOR}/ups.0/ConvTranspose_output_0": 1e-4,
    f"{GENERATOR}/m_source/l_sin_gen/CumSum_output_0": 1e-4,
    SOURCE: 2e-2,  # Sines of angles near 1e5, which float32 holds to 1e-2.
}


def parts(spectrum):
    """`relative_error` takes real tensors."""
    return [np.stack([spectrum.real, spectrum.imag])]


def test_kokoro_is_claimed_and_each_stage_agrees():
    workload = workloads.get("kokoro")
    model, feeds = onnx.load(workload.model()), workload.feeds()
    graph = model.graph
    graph.output.extend(map(helper.make_empty_tensor_value_info, [*BOUNDS, SPECTRUM, FEATURES]))
    names = [output.name for output in graph.output]
    session = nxrt.session(model, session_options(optimize=True))
    counts = {name: sum(map(len, parts)) for name, parts in assignment(session).items()}
    assert counts[nxrt.get_ep_name()] >= 0.95 * sum(counts.values())
    ours = dict(zip(names, session.run(None, feeds), strict=True))

    [stft] = [node for node in graph.node if node.op_type == "STFT"]
    [window] = [numpy_helper.to_array(x) for x in graph.initializer if x.name == stft.input[2]]
    frames = np.lib.stride_tricks.sliding_window_view(ours[SOURCE][0], window.size)[::5]
    spectrum = ours[SPECTRUM][0] @ [1, 1j]
    exact = np.fft.rfft(frames.astype(np.float64) * window)
    assert relative_error(parts(spectrum), parts(exact)) < 1e-6
    magnitude, phase = np.split(ours[FEATURES][0].T, 2, axis=1)
    assert relative_error(parts(magnitude * np.exp(1j * phase)), parts(spectrum)) < 1e-5

    [producer] = [node for node in graph.node if FEATURES in node.output]
    graph.node.remove(producer)
    graph.input.append(helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, None))
    theirs = dict(zip(names, on_ort(model, feeds | {FEATURES: ours[FEATURES]}), strict=True))
    for name, bound in (BOUNDS | {"waveform": 2e-4}).items():
        assert relative_error([ours[name]], [theirs[name]]) < bound, name
