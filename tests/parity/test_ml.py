"""The ops of `ai.onnx.ml`."""

import numpy as np
import pytest

from tests.parity.sweep import (
    between,
    compare,
    ints,
    odd_tensor,
    odd_values,
    pin_difference,
    seeded,
)

ML = {"domain": "ai.onnx.ml"}
NAN, INF = np.nan, np.inf
TABLE = np.float32(
    [[NAN, 1, 2], [1, NAN, 2], [INF, 1, 2], [0, 0, 0], [-1, -2, -3], [-1, 0, -2], [-INF] * 3]
)
LINEAR = {"coefficients": [1.0, 2, 3, -1, 0.5, 2, 0.25, -3, 1], "intercepts": [1.0, 2, 3]}
KERNEL = {"kernel_type": "RBF", "kernel_params": [0.1, 0, 3], "rho": [0.5]}
KERNEL["support_vectors"] = [1.0, 2, 3, -1, 0.5, 2]


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("Scaler", {"offset": [1.0, 2, 3], "scale": [2.0, 0, -4]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", {"threshold": -1.0}),
        ("Imputer", {"imputed_value_floats": [1.0, 2, 3], "replaced_value_float": NAN}),
        ("LinearRegressor", {"targets": 3, "post_transform": "LOGISTIC", **LINEAR}),
        ("FeatureVectorizer", {"inputdimensions": [4]}),
        ("SVMRegressor", {"n_supports": 2, "coefficients": [1.0, -2], **KERNEL}),
        (
            "SVMClassifier",
            {
                "classlabels_ints": [4, 7],
                "vectors_per_class": [1, 1],
                "outputs": 2,
                "coefficients": [1.0, -2],
                **KERNEL,
            },
        ),
        ("LinearClassifier", {"classlabels_ints": [4, 7, 9], "outputs": 2, **LINEAR}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("norm", ""),
)
def test_tables(op_type, node):
    compare(op_type, [(TABLE,), (TABLE[2:],), (TABLE[:0],), (TABLE[4],)], least=3, **node, **ML)


def test_one_hot_encoder():
    rng = seeded("OneHotEncoder")
    cases = [(between(rng, -2, 6, (rows, 2)),) for rows in (0, 1, 3, 17)]
    compare("OneHotEncoder", cases, cats_int64s=[5, -1, 2], least=3, **ML)


def test_an_imputer_of_another_width_uses_its_first_value():
    rng = seeded("Imputer")
    cases = [(odd_values(rng, (2, width), np.int64, 0.5, [0]),) for width in (0, 1, 3, 6)]
    compare("Imputer", cases, imputed_value_int64s=[1, 2, 3], least=4, **ML)


def test_a_scaler_rounds_integers_to_float32_first():
    compare("Scaler", [(ints(2**24 + 1, -5),)], offset=[2.0**24], scale=[1.0], **ML)


def test_array_feature_extractor():
    rng = seeded("ArrayFeatureExtractor")
    cases = [(odd_tensor(rng, 1 + i % 2), between(rng, 0, 2, (1, i % 3))) for i in range(60)]
    compare("ArrayFeatureExtractor", cases, least=5, **ML)


def test_pin_a_normalizer_does_not_overflow():
    theirs, ours = np.float32([NAN, NAN]), np.float32([0.6, 0.8])
    x = np.float32([3e30, 4e30])
    pin_difference("Normalizer", (x,), norm="L2", ort_gives=theirs, nxrt_gives=ours, **ML)


def test_pin_a_linear_model_needs_all_its_features():
    x, theirs = np.float32([[1]]), np.float32([[2, 4, 6]])
    node = {"targets": 3, **LINEAR, **ML}
    pin_difference("LinearRegressor", (x,), ort_gives=theirs, nxrt_gives=Exception, **node)
