"""nxrt beside another plugin provider, in one process and in one session."""

import os
import tempfile
from unittest import mock

import onnxruntime as ort

import nxrt
from nxrt.abi.backend import Backend
from nxrt.abi.factory import Library
from tests.abi.fake import FakeProvider
from tests.abi.process import isolated
from tests.reliability.models import check_three_parts, three_parts
from tests.support import assert_close, assignment, on_ort, parse, random, session_options

NXRT = nxrt.get_ep_name()
MODEL = parse("g (float[9] x) => (float[9] y) { a = Tanh(x) b = Neg(a) y = Softmax(b) }")


def placement(providers):
    """Runs the model on these providers, which are asked in order, and gives who ran what."""
    options, feeds = session_options(), {"x": random(9)}
    for name, provider_options in providers.items():
        device = next(each for each in ort.get_ep_devices() if each.ep_name == name)
        options.add_provider_for_devices([device], provider_options)
    session = ort.InferenceSession(MODEL.SerializeToString(), options, enable_fallback=0)
    assert_close(session.run(None, feeds), on_ort(MODEL, feeds))
    return assignment(session)


def share_with(other, path):
    nxrt.register()
    ort.register_execution_provider_library(other, path)
    split = {NXRT: [["Tanh"], ["Softmax"]], other: [["Neg"]]}
    assert placement({NXRT: {"claim": "all", "exclude_ops": "Neg"}, other: {}}) == split
    assert other in placement({other: {}, NXRT: {"claim": "all"}})
    nxrt.unregister()
    assert other in placement({other: {}})
    session = three_parts()
    ort.unregister_execution_provider_library(other)
    check_three_parts(session)


@isolated
def test_beside_a_second_library_written_in_python():
    backend = Backend("Other", "other", "1.0.0", lambda *arguments: FakeProvider(None, *arguments))
    # Windows deletes no library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with mock.patch.dict(os.environ, NXRT_CACHE_DIR=folder):
            path = Library([backend]).path
        assert path != nxrt.get_library_path()
        share_with("Other", path)
