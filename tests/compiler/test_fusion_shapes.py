"""Seeded shapes, layouts and vector widths for each way that loops can be arranged."""

import dataclasses
import os

import numpy as np
import pytest

from nxrt import target
from nxrt.options import GUARD_PAGES
from tests.support import check, parse, random

SLOW_SEEDS = range(*map(int, os.environ.get("NXRT_SEEDS", "24:120").split(":")))
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 31, 33, 64, 70, 130, 301]
TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16}


def some_axes(rng, rank):
    return sorted(rng.choice(rank, rng.integers(1, rank + 1), replace=False).tolist())


def broadcast(rng, shape, dtype):
    other = [size if rng.random() < 0.5 else 1 for size in shape]
    return "b = Mul(a, other)", {"other": random(*other, dtype=dtype)}


def reduction(rng, shape, dtype):
    op = rng.choice(["Mean", "Max", "Min", "L2"])
    nodes, constants = broadcast(rng, shape, dtype)
    nodes = f"{nodes.replace('b =', 'scaled =')}  b = Reduce{op}(scaled, axes)"
    return nodes, constants | {"axes": some_axes(rng, len(shape))}


def softmax(rng, shape, dtype):
    return f"b = {rng.choice(['Softmax', 'LogSoftmax'])}<axis = {rng.integers(len(shape))}>(a)", {}


def centring(rng, shape, dtype):
    nodes = "soft = Sigmoid(a)  mean = ReduceMean(soft, axes)  near = Sub(soft, mean)"
    return f"{nodes}  b = Add(near, a)", {"axes": some_axes(rng, len(shape))}


def windows(rng, shape, dtype):
    rank = len(shape) - 2
    sizes = [int(rng.integers(1, min(size, 5) + 1)) for size in shape[2:]]
    pads = [int(rng.integers(size)) for size in sizes * 2]
    listed = f"kernel_shape = {sizes}, {pads = }, strides = {rng.integers(1, 4, rank).tolist()}"
    if dtype is np.float64 or rng.random() < 0.3:
        return f"b = MaxPool<{listed}>(a)", {}
    weights = random(shape[1] * int(rng.choice([1, 1, 2])), 1, *sizes, dtype=dtype)
    return f"b = Conv<group = {shape[1]}, {listed}>(a, w)", {"w": weights}


KINDS = [broadcast, reduction, softmax, centring, windows, reduction]


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_a_random_arrangement_agrees_with_ort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv(GUARD_PAGES, rng.choice(["before", "after"]))
    wider = dataclasses.replace(target.host(), vector_bytes=int(rng.choice([16, 32, 64])))
    monkeypatch.setattr(target, "host", lambda: wider)
    kind, element = KINDS[seed % len(KINDS)], rng.choice([*TYPES, "float", "float"])
    rank = int(rng.integers(3 if kind is windows else 1, 5))
    shape = rng.choice(SIZES, rank).tolist()
    while np.prod(shape) > 400_000:
        shape[rng.integers(rank)] = int(rng.choice(SIZES[:6]))
    before, after = (rng.permutation(rank).tolist() for _ in range(2))
    nodes, constants = kind(rng, [shape[d] for d in before], TYPES[element])
    is_symbolic = rng.random(rank) < 0.3
    is_symbolic[before[1:2]] &= kind is not windows
    sizes = ", ".join(f"n{d}" if is_symbolic[d] else str(size) for d, size in enumerate(shape))
    text = f"""g ({element}[{sizes}] x) => (y) {{
        a = Transpose<perm = {before}>(x)
        {nodes}
        y = Transpose<perm = {after}>(b)
    }}"""
    print(text, shape)
    tolerance = {"float": 1e-4, "double": 1e-9}.get(element)
    check(
        parse(text, **constants), {"x": random(*shape, dtype=TYPES[element])}, tolerance=tolerance
    )
