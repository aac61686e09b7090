"""Fits a scikit-learn pipeline, converts it to ONNX, and runs it on ORT and on nxrt.

    python examples/fit_and_serve.py

Needs the `ml` extra.
"""

import timeit
from functools import partial

import numpy as np
import onnxruntime as ort
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nxrt


def main() -> None:
    data = load_breast_cancer()
    x, labels = data.data.astype(np.float32), data.target_names[data.target]
    pipeline = make_pipeline(StandardScaler(), GradientBoostingClassifier(random_state=0))
    pipeline.fit(x[::2], labels[::2])

    # Without `zipmap`, the probabilities are an array. A dict for each row takes longer than trees.
    model = to_onnx(pipeline, x[:1], options={"zipmap": False}).SerializeToString()
    sessions = {
        "ORT": ort.InferenceSession(model, providers=["CPUExecutionProvider"]),
        "nxrt": nxrt.session(model, strict=True),
    }
    for name, session in sessions.items():
        run = partial(session.run, None, {"X": x[1::2]})
        accuracy = np.mean(run()[0] == labels[1::2])
        seconds = min(timeit.repeat(run, number=1, repeat=50))
        print(f"{name:4}  {accuracy:.1%} right, in {seconds * 1e6:.0f} microseconds")


if __name__ == "__main__":
    main()
