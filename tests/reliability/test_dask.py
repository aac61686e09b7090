"""The Dask example, on a cluster of two processes that listen on the loopback interface only."""

import pytest

from tests.abi import process


@pytest.mark.slow
def test_workers_get_the_model_and_its_op_and_compile_nothing(tmp_path):
    # As for any script, the workers cannot import the example: its code reaches them by value.
    process.run(f"""
        import os, runpy, psutil
        from distributed import Client
        example = runpy.run_path("examples/dask_batches.py", run_name="script")
        environment = {{"NXRT_CACHE_DIR": {str(tmp_path)!r}}}

        def state(dask_worker):
            from nxrt.jit import cache
            session = dask_worker.plugins["model"].session
            return session.get_providers()[0], str(cache.summary().folder), cache.summary().entries

        with example["local_cluster"](env=environment) as cluster, Client(cluster) as client:
            assert example["classify"](client) < 1e-4
            states, empty = list(client.run(state).values()), {str(tmp_path / "kernels")!r}
            assert states == 2 * [("NxrtExecutionProvider", empty, 0)], states
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            family = psutil.Process(), *psutil.Process().children(recursive=True)
            hosts = {{each.laddr.ip for member in family for each in member.net_connections()}}
            assert hosts == {{"127.0.0.1"}}, hosts
    """)


@pytest.mark.slow
def test_a_kernel_written_in_python_reaches_the_workers():
    process.run("""
        import runpy, tempfile, numpy as np, nxrt
        from distributed import Client
        from tests.extend.models import parse
        from tests.support import assert_close, random
        example = runpy.run_path("examples/dask_batches.py", run_name="script")

        @nxrt.kernel("my", "Reverse")
        def reverse(x, y):
            for i in range(x.size):
                y[i] = x[x.size - 1 - i]

        model = parse("g (float[N] x) => (float[N] y) { y = my.Reverse(x) }")
        with tempfile.TemporaryDirectory() as folder:
            [path] = nxrt.compile(model, f"{folder}/compiled.onnx", embed=True, strict=True)
            plugin = example["Model"](path.read_bytes(), [reverse])
        with example["local_cluster"]() as cluster, Client(cluster) as client:
            client.register_plugin(plugin)
            results = [
                client.submit(example["predict"], random(9), workers=[worker], pure=False).result()
                for worker in client.nthreads()
            ]
        assert_close(results, 2 * [random(9)[::-1]])
    """)
