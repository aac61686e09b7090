"""Batch inference on a Dask cluster: the model is compiled once, and every worker loads it.

    python examples/dask_batches.py [SCHEDULER_ADDRESS]

Needs the `dask` extra. Without an address, it starts two workers on this machine. Workers need the
same release of nxrt, but no shared folder: the model and its custom op travel in a plugin.
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort
from distributed import Client, LocalCluster, WorkerPlugin, get_worker
from onnx import numpy_helper

import nxrt

GRAPH = """<ir_version: 10, opset_import: ["" : 21, "example" : 1]>
classifier (float[N, 64] x) => (float[N, 10] probabilities) {
    hidden = MatMul(x, first)
    clipped = example.SoftClip(hidden)
    logits = MatMul(clipped, second)
    probabilities = Softmax(logits)
}"""


@nxrt.elementwise("example", "SoftClip")
def soft_clip(x):
    return x / math.sqrt(1 + x * x)


class Model(WorkerPlugin):
    """Gives a session to each worker, including those that join later."""

    name = "model"

    def __init__(self, compiled: bytes, ops: list) -> None:
        # An op registers itself in the process that unpickles it.
        self.compiled, self.ops = compiled, ops

    def setup(self, worker) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # Dask's threads share the session: a run holds no GIL.
        self.session = nxrt.session(self.compiled, options, strict=True)


def predict(batch: np.ndarray) -> np.ndarray:
    return get_worker().plugins[Model.name].session.run(None, {"x": batch})[0]


def compile_classifier(first: np.ndarray, second: np.ndarray) -> bytes:
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(numpy_helper.from_array(first, "first"))
    model.graph.initializer.append(numpy_helper.from_array(second, "second"))
    with tempfile.TemporaryDirectory() as folder:
        # If the workers' CPUs differ from this one, name the least of them: cpu="x86-64-v3".
        [path] = nxrt.compile(model, Path(folder, "classifier.onnx"), embed=True, strict=True)
        return path.read_bytes()


def classify(client: Client) -> float:
    """Runs batches of many sizes, and gives the largest difference from NumPy's results."""
    rng = np.random.default_rng(0)
    first, second = (rng.standard_normal(shape, np.float32) for shape in ((64, 96), (96, 10)))
    batches = [rng.standard_normal((rows, 64), np.float32) for rows in range(1, 400, 13)]

    client.register_plugin(Model(compile_classifier(first, second), [soft_clip]))
    probabilities = np.concatenate(client.gather(client.map(predict, batches)))

    hidden = np.concatenate(batches).astype(np.float64) @ first
    powers = np.exp(hidden / np.sqrt(1 + hidden**2) @ second)
    return float(np.abs(probabilities - powers / powers.sum(1, keepdims=True)).max())


def local_cluster(**settings) -> LocalCluster:
    return LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None, **settings
    )


def main() -> None:
    with Client(sys.argv[1] if sys.argv[1:] else local_cluster()) as client:
        difference = classify(client)
        print(f"{len(client.nthreads())} workers agree with NumPy to {difference:.1e}")
        if client.cluster:
            client.shutdown()


if __name__ == "__main__":
    main()
