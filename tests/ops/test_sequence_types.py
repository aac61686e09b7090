"""bfloat16, which ORT's kernels lack, and the CPUs that this machine is not."""

import ml_dtypes
import numpy as np
import pytest

import nxrt.backend
from nxrt.compiler.launch import closures_in
from nxrt.jit import cache
from nxrt.target import LEVELS
from tests.support import (
    Fixed,
    assert_close,
    nxrt_session,
    on_ort,
    one_node,
    random,
    recorded_plans,
)

CASES = {
    "Einsum": ([(5, 9), (7, 9)], [], {"equation": "ij,kj", "opset": 28}),
    "LSTM": ([(3, 2, 5), (1, 28, 5), (1, 28, 7)], [], {"hidden_size": 7, "outputs": 3}),
    "Attention": ([(1, 2, 9, 8)] * 3, [], {"is_causal": 1}),
    "RotaryEmbedding": ([(1, 2, 5, 8), (1, 5, 4), (1, 5, 4)], [], {"interleaved": 1}),
    "LinearAttention": (
        [(1, 3, 8)] * 3,
        [],
        {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2, "opset": 27},
    ),
    "DFT": ([(3, 12, 2)], [], {}),
    "CumSum": ([(9, 300)], [Fixed(1)], {}),
    "TopK": ([(3, 40)], [Fixed([4])], {"outputs": 2, "opset": 24}),
    "Det": ([(2, 3, 3)], [], {}),
}


def build(name, dtype):
    shapes, extras, options = CASES[name]
    values = [random(*shape, dtype=ml_dtypes.bfloat16, seed=i) for i, shape in enumerate(shapes)]
    return one_node(name, *(x.astype(dtype) for x in values), *extras, **{"opset": 23} | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_bfloat16_rounds_only_its_results(name):
    model, feeds = build(name, ml_dtypes.bfloat16)
    expected = on_ort(*build(name, np.float32))
    rounded = [y.astype(ml_dtypes.bfloat16) if y.dtype.kind == "f" else y for y in expected]
    assert_close(nxrt.backend.prepare(model).run(feeds), rounded, tolerance=2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v4", "armv8-a"])
def test_the_kernels_build_for_other_cpus(level):
    with recorded_plans() as plans:
        for name in ("LSTM", "LinearAttention", "DFT", "CumSum", "TopK", "Det"):
            nxrt_session(build(name, np.float32)[0])
    launches = (launch for waves in plans for wave in waves for launch in wave)
    kernels = {c.kernel for launch in launches for c in closures_in(launch.closure)}
    own = [k for k in kernels if k.spec and k.name != "matmul"]
    assert len(own) == 6
    for kernel in own:
        assert cache.object_code(kernel, LEVELS[level])
