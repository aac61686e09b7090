"""Compares results with an oracle's, each element against a bound of its own.

    |got - wanted| <= tolerance * |wanted| + floor

The floor is 0 unless the element is a sum that cancels, whose rounding error follows the size of
its terms. A test may state that size. Otherwise it is measured, as in backward error analysis:
the floor is how far the oracle's own element moves when each float input is off by `tolerance`.
"""

import copy
import functools
import os

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_TRIALS = 16
"""An element can stay put by chance in one trial, but not in all. Most comparisons need two."""
_FIRST_EXACT_INPUT = {"Pow": 1, "Resize": 1, "Upsample": 1, "Range": 0, "OneHot": 0}
"""From this input on, an op's floats stay as they are: they set a shape, or must be whole."""


class Expected(list):
    """`oracle(model, feeds)`, which can be computed again from inputs that are slightly off.

    The model is a proto, a path, or None if the feeds are all that the oracle needs.
    """

    def __init__(self, oracle, model, feeds, results=None):
        super().__init__(oracle(model, feeds) if results is None else results)
        # A test may go on to change the model, as `onnx.save` does with external data.
        self.oracle, self.model, self.feeds = oracle, copy.deepcopy(model), copy.copy(feeds)

    def map(self, function):
        """`function(results)`, for a test that compares a part of them or converts them."""
        return Expected(
            lambda *x: function(self.oracle(*x)), self.model, self.feeds, function(self)
        )

    def perturbed(self, tolerance, seed):
        is_path = isinstance(self.model, str | os.PathLike)
        model = onnx.load(self.model) if is_path else copy.deepcopy(self.model)
        rng, graph = np.random.default_rng(seed), model.graph if model else onnx.GraphProto()
        exact = {
            name
            for node in graph.node
            if node.op_type in _FIRST_EXACT_INPUT
            for name in node.input[_FIRST_EXACT_INPUT[node.op_type] :]
        }

        def perturb(name, x):
            if name in exact or not isinstance(x, np.ndarray) or x.dtype.name not in TOLERANCES:
                return x
            with np.errstate(all="ignore"):
                factors = 1 + tolerance * rng.uniform(-1, 1, x.shape)
                return np.asarray(x.astype(np.float64) * factors).astype(x.dtype)

        for tensor in graph.initializer:
            if (x := perturb(tensor.name, old := numpy_helper.to_array(tensor))) is not old:
                tensor.CopyFrom(numpy_helper.from_array(x, tensor.name))
        return self.oracle(model, {name: perturb(name, x) for name, x in self.feeds.items()})


def an_oracle(function):
    """Makes a function of a model and its feeds return `Expected`."""
    return functools.wraps(function)(lambda model, feeds: Expected(function, model, feeds))


def a_reference(function):
    """Makes a function of a dict of inputs return `Expected`."""
    return functools.wraps(function)(lambda given: Expected(lambda _, x: function(x), None, given))


def product_terms(a, b):
    """For each element of `a @ b`, the L2 norm of its terms."""
    return np.sqrt(np.square(a, dtype=np.float64) @ np.square(b, dtype=np.float64))


def assert_close(actual, expected, tolerance=None, terms=0):
    """Types, shapes, integers, infinities and NaNs match exactly, and other floats closely.

    `terms` is the size of what is summed into an element: one number, or one for each element.
    """
    perturbed = functools.cache(expected.perturbed) if isinstance(expected, Expected) else None
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        wanted = np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        relative = TOLERANCES.get(got.dtype.name) if tolerance is None else tolerance
        if got.dtype.kind in "iub" or not relative:
            np.testing.assert_array_equal(got, wanted)
            continue
        smallest_normal = float(ml_dtypes.finfo(got.dtype).tiny)
        # Softmax gives 0 below 1.5 times the smallest normal number of its computing type.
        flushed = 1.5 * min(smallest_normal, float(np.finfo(np.float32).tiny))
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
        error = np.where((got == 0) & (abs(wanted) < flushed), 0, abs(got - wanted))
        bound = least = relative * np.maximum(abs(wanted), np.maximum(terms, smallest_normal))
        # An element on a step, such as Floor's, moves far. That must not excuse any error in it.
        most = relative * abs(wanted).max(initial=0)
        for seed in range(_TRIALS if perturbed else 0):
            if (error <= bound).all():
                break
            moved = abs(np.asarray(perturbed(relative, seed)[position], np.float64) - wanted)
            bound = np.fmax(bound, np.minimum(least + moved, most))
        wrong = np.argwhere(~(error <= bound))
        assert not len(wrong), f"output {position}, {len(wrong)} of {got.size} elements: " + (
            "; ".join(
                f"{got[at]} for {wanted[at]} ± {bound[at]:.1e} at {list(at)}"
                for at in map(tuple, wrong[:5].tolist())
            )
        )
