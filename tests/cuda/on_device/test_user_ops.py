import math
from unittest import mock

import numpy as np
import pytest

import nxrt
from nxrt import custom_ops
from tests.cuda.on_device.support import check, cuda_session
from tests.extend.models import parse
from tests.support import random

MODEL = parse("g (float[N] x) => (float[N] y) { a = Neg(x) b = my.F(a) y = Abs(b) }")


@mock.patch.dict(custom_ops._defined)
def test_an_elementwise_function_fuses_with_its_neighbours():
    nxrt.elementwise("my", "F")(lambda x: math.tanh(x) if x > 0 else x / (1 + abs(x)))
    x = random(70)
    expected = abs(np.where(x < 0, np.tanh(x), x / (1 + abs(x))))
    assert len(check(MODEL, {"x": x}, oracle=lambda *_: [expected])) == 1


@mock.patch.dict(custom_ops._defined)
def test_a_kernel_over_arrays_is_declined_with_the_reason():
    nxrt.kernel("my", "F")(lambda x, y: None)
    with pytest.raises(Exception, match=r"F node .*no CUDA form"):
        cuda_session(MODEL)
