"""Neither a thread's floating-point mode nor Numba's variables reach the cached code."""

import pytest

from tests.abi import process

_SCALES = """
    import numpy as np, onnxruntime as ort
    from tests.options.support import by_session, configured
    from tests.support import assert_all_on_nxrt, parse
    model = parse('''g (float[n] x) => (float[n] y, float[n] z) {{
        e = Cast<to=24>(x) y = Cast<to=1>(e) third = Div(one, three) z = Add(x, third) }}''',
        opset=24, one=np.float32([1]), three=np.float32([3]))
    x, entries = np.float32([2.0**-127, 0]), {{}}
    {prelude}
    session = by_session(model, configured(entries))
    assert_all_on_nxrt(session)
    y, z = session.run(None, {{"x": x}})
    print(y.view(np.uint32)[0], z.view(np.uint32)[1], (x * np.float32(1)).view(np.uint32)[0])
"""


def cached(folder):
    return {path.name: path.read_bytes() for path in (folder / "kernels").iterdir()}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """What an undisturbed process puts in the cache."""
    folder = tmp_path_factory.mktemp("cache")
    output = process.run(_SCALES.format(prelude=""), NXRT_CACHE_DIR=folder)
    assert output == f"{1 << 22} {0x3EAAAAAB} {1 << 22}"
    return cached(folder)


def test_flushing_denormals_changes_no_code_and_stays_on(usual, tmp_path):
    prelude = 'entries = {"session.set_denormal_as_zero": "1"}'
    output = process.run(_SCALES.format(prelude=prelude), NXRT_CACHE_DIR=tmp_path)
    assert output.split()[-1] == "0"
    assert cached(tmp_path) == usual


@pytest.mark.slow
def test_another_rounding_mode_changes_neither_code_nor_folded_constants(usual, tmp_path):
    # FE_TOWARDZERO on x86-64, on Arm and on Windows. Each refuses those of the others.
    prelude = "from nxrt.system import libc; assert 0 in map(libc.fesetround, [3072, 3 << 22, 768])"
    output = process.run(_SCALES.format(prelude=prelude), NXRT_CACHE_DIR=tmp_path)
    assert output.split()[1] == str(0x3EAAAAAB)
    assert cached(tmp_path) == usual


def test_numbas_debugging_variables_change_no_code(usual, tmp_path):
    names = "DISABLE_JIT", "DEBUG_JIT", "DEBUGINFO", "BOUNDSCHECK", "ENABLE_PROFILING"
    variables = {f"NUMBA_{name}": 1 for name in names}
    output = process.run(_SCALES.format(prelude=""), NXRT_CACHE_DIR=tmp_path, **variables)
    assert output == f"{1 << 22} {0x3EAAAAAB} {1 << 22}"
    assert cached(tmp_path) == usual


@pytest.mark.slow
def test_a_users_kernel_runs_with_numbas_jit_disabled():
    code = """
        import numba, numpy as np, nxrt, onnx
        from tests.support import nxrt_session, one_node

        @nxrt.kernel("my.ops", "Sorted", shape=lambda x: x)
        def in_order(x, y):
            y[:] = np.sort(x)

        model, feeds = one_node("Sorted", np.float32([3, 1, 2]), domain="my.ops")
        print(nxrt_session(model).run(None, feeds)[0], numba.config.DISABLE_JIT)
    """
    assert process.run(code, NUMBA_DISABLE_JIT=1) == "[1. 2. 3.] 1"
