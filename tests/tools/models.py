"""The models that the tests of the tools share."""

import numpy as np
import pytest
from onnx import helper

from tests.support import ORT_RELEASE, parse, random

needs_bodies = pytest.mark.skipif(ORT_RELEASE < 25, reason="ORT before 1.25 keeps loop bodies")

HOSTILE = "<img src=x onerror=alert(1)>\"'&$x$[/][bold]\x1b[31m\u202e\nimport os #\\"


def layer():
    text = "g (float[N, 8] x) => (float[N, 16] y) { h = MatMul(x, w) a = Add(h, b) y = Relu(a) }"
    return parse(text, w=random(8, 16), b=random(16))


def layer_output(x):
    return np.maximum(x @ random(8, 16) + random(16), 0)


def mixed():
    """ORT must run the two nodes in the middle, which handle strings."""
    return parse(
        """g (float[N, 4] x) => (float[N, 4] y) {
            a = Relu(x) text = Cast<to = 8>(a) b = Cast<to = 1>(text) c = Neg(b) y = Abs(c)
        }"""
    )


def chain(length):
    lines = " ".join(f"v{i + 1} = {('Abs', 'Neg', 'Sign')[i % 3]}(v{i})" for i in range(length))
    model = parse(f"g (float[N] v0) => (float[N] v{length}) {{ {lines} }}")
    for position, node in enumerate(model.graph.node):
        node.name = f"/block.{position // 50}/{node.name}"
    return model


def loop():
    return parse(
        """g (float[4] x) => (float[4] y) {
            y = Loop<body = b (int64 i, bool go, float[4] s) => (bool on, float[4] t) {
                on = Identity(go) n = Neg(s) t = Abs(n)
            }>(trips, "", x)
        }""",
        trips=np.int64(3),
    )


def with_hostile_names(model):
    graph = model.graph
    graph.name = HOSTILE
    for node in graph.node:
        node.name = f"{HOSTILE}/{node.name}"
        for names in (node.input, node.output):
            names[:] = [HOSTILE + name for name in names]
    for value in (*graph.input, *graph.output):
        value.name = HOSTILE + value.name
        value.type.tensor_type.shape.dim[0].dim_param = HOSTILE
    for constant in graph.initializer:
        constant.name = HOSTILE + constant.name
    helper.set_model_props(model, {HOSTILE: HOSTILE})
    return model
