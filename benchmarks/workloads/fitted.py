"""Models of scikit-learn, LightGBM and XGBoost, fitted on first use. They need the `ml` extra."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.sources import cached
from benchmarks.workload import Array, Random, Workload, draw

FEATURES = 28


def _data(rows: int = 20_000) -> tuple[Array, Array]:
    """Normal features, and ten noisy functions of them."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, FEATURES), np.float32)
    weights, noise = (
        generator.standard_normal((FEATURES, 10)),
        generator.standard_normal((rows, 10)),
    )
    return x, np.sin(x) @ weights + (x * np.roll(x, 1, 1)) @ weights[::-1] / 2 + noise


def _fit(name: str):
    from lightgbm import LGBMRegressor
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC
    from xgboost import XGBClassifier

    x, y = _data()
    sampling = {"max_features": 3, "random_state": 0}
    match name:
        case "lightgbm":
            return LGBMRegressor(n_estimators=300, num_leaves=63, verbose=-1).fit(x, y[:, 0])
        case "xgboost":
            return XGBClassifier(n_estimators=50, max_depth=6).fit(x, y.argmax(1))
        case "forest":
            labels = np.where(y[:, 0] > 0, "yes", "no")
            return RandomForestClassifier(100, max_depth=14, **sampling).fit(x, labels)
        case "million":
            return RandomForestRegressor(40, **sampling).fit(x, y[:, 0])
        case "svm":
            return SVC().fit(x[:2000], y[:2000, :3].argmax(1))
    steps = StandardScaler(), PCA(16), MLPClassifier((128, 64), max_iter=5, random_state=0)
    return make_pipeline(*steps).fit(x[:4000], y[:4000].argmax(1))


def estimator(name: str):
    path = cached(f"fitted-{name}", lambda x: x.write_bytes(pickle.dumps(_fit(name))), ".pickle")
    return pickle.loads(path.read_bytes())


def converted(name: str) -> Path:
    def write(path: Path) -> None:
        import onnxmltools
        import skl2onnx
        from onnxmltools.convert.common.data_types import FloatTensorType

        fitted, types = estimator(name), [("X", FloatTensorType([None, FEATURES]))]
        if name in ("lightgbm", "xgboost"):
            model = getattr(onnxmltools, f"convert_{name}")(fitted, initial_types=types)
        else:
            options = None if name == "million" else {"zipmap": False}
            model = skl2onnx.to_onnx(fitted, _data(1)[0], options=options)
        path.write_bytes(model.SerializeToString())

    return cached(f"fitted-{name}", write)


def feeds(rows: int) -> dict[str, Array]:
    return draw({"X": Random((rows, FEATURES))}, seed=1)


TARGETS = {
    "lightgbm": {1: 1.3, 16: 1.5, 256: 1.5, 10_000: 6},
    "xgboost": {1: None, 16: 1.5, 256: 1.5, 10_000: 4},
    "forest": {1: None, 16: 1.5, 256: 1.5, 10_000: 4},
    "million": {10_000: 4},
    "svm": {1000: 1.5},
    "pipeline": {10_000: 1.5},
}
WORKLOADS = [
    Workload(f"{name}-{rows}", partial(converted, name), partial(feeds, rows), target)
    for name, targets in TARGETS.items()
    for rows, target in targets.items()
]
