"""Support vector machines and the encoders of ai.onnx.ml, against ORT."""

import numpy as np
import pytest

from tests.ops.ensembles import FEATURES, ml_model
from tests.support import check, nxrt_session, on_ort, parse, random

slow = pytest.mark.slow
VECTORS = 40
ROWS = [{"x": random(rows, FEATURES)} for rows in (1, 37)]


def machine(kernel, vectors, models):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.2, 0.5, 3.0],
        "support_vectors": random(vectors * FEATURES).tolist(),
        "coefficients": (random(vectors * models) / 8).tolist(),
    }


def classifier(classes, kernel, probabilities=False, **attributes):
    pairs = classes * (classes - 1) // 2
    attributes = {"classlabels_ints": range(3, 3 + classes), **attributes}
    if probabilities:
        attributes |= {"prob_a": [-1.5] * pairs, "prob_b": (random(pairs) / 4).tolist()}
    counts = [VECTORS + i for i in range(classes)]
    attributes |= machine(kernel, sum(counts), classes - 1) | {"vectors_per_class": counts}
    return ml_model("SVMClassifier", outputs=2, rho=(random(pairs) / 4).tolist(), **attributes)


@pytest.mark.parametrize(
    ("classes", "kernel", "attributes"),
    [
        (4, "RBF", {}),
        pytest.param(2, "POLY", {}, marks=slow),
        pytest.param(2, "LINEAR", {"post_transform": "LOGISTIC"}, marks=slow),
        pytest.param(3, "SIGMOID", {"post_transform": "SOFTMAX"}, marks=slow),
        pytest.param(2, "RBF", {"probabilities": True}, marks=slow),
    ],
)
def test_classifiers(classes, kernel, attributes):
    check(classifier(classes, kernel, **attributes), *ROWS, terms=10)


@slow
@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_without_support_vectors(classes):
    attributes = {"coefficients": random(classes * FEATURES).tolist(), "rho": [0.3]}
    attributes |= {"classlabels_strings": list("abc"[:classes]), "kernel_params": [0.0] * 3}
    check(ml_model("SVMClassifier", outputs=2, **attributes), *ROWS, terms=1)


@slow
@pytest.mark.parametrize(("kernel", "one_class"), [("RBF", 0), ("RBF", 1), ("POLY", 0)])
def test_regressors(kernel, one_class):
    attributes = machine(kernel, VECTORS, 1) | {"n_supports": VECTORS, "one_class": one_class}
    check(ml_model("SVMRegressor", rho=[0.1], **attributes), *ROWS, terms=10)


def test_lists_of_the_wrong_length_are_declined():
    model = classifier(3, "RBF", classlabels_ints=[1, 2, 3, 4])
    with pytest.raises(Exception, match="'subject': the lengths of its lists do not fit 4 classes"):
        nxrt_session(model)


def test_encoded_features_are_joined():
    model = parse("""g (float[n, 2] a, int64[n, 1] b) => (y) {
        hot = ai.onnx.ml.OneHotEncoder<cats_int64s = [2, -1, 0]>(a)
        code = ai.onnx.ml.LabelEncoder<keys_int64s = [7, -3, 1, 4, 0],
            values_floats = [1.5, 2.5, 3.5, 4.5, 5.5], default_float = 9.0>(b)
        y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [6, 2, 1]>(hot, code, a) }""")
    a = np.append(random(60) * 2, np.float32([np.inf, -0.0])).reshape(-1, 2)
    check(model, {"a": a, "b": np.arange(-15, 16)[:, None]})


@slow
@pytest.mark.parametrize("version", [2, 4])
def test_float_keys_become_strings(version):
    attributes = {"keys_floats": [0.0, np.nan, 2.5], "values_strings": ["zero", "none", "é"]}
    model = ml_model("LabelEncoder", version=version, shape=[None], **attributes)
    check(model, {"x": np.float32([2.5, np.nan, -0.0, 7, -np.inf])})


@slow
def test_the_first_label_encoder_names_classes():
    model = ml_model("LabelEncoder", np.int64, version=1, shape=[None], classes_strings=["a", "b"])
    check(model, {"x": np.arange(-1, 4)})


@slow
def test_an_unknown_category_is_an_error_where_zeros_are_forbidden():
    model = ml_model("OneHotEncoder", np.int64, shape=[None], cats_int64s=[4, 1, 9], zeros=0)
    session = check(model, {"x": np.array([9, 1, 4])})
    with pytest.raises(Exception, match="Unknown Category"):
        on_ort(model, {"x": np.array([9, 5])})
    with pytest.raises(Exception, match="'subject': a category is unknown"):
        session.run(None, {"x": np.array([9, 5])})
