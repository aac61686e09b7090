"""Recurrences written as Scan and Loop, as exported state-space models have them."""

import numpy as np

from benchmarks.workload import Random, Workload, graph

STEPS, CHANNELS, STATE = 256, 256, 16

# One step of a selective scan: decay the state, add the input, and read the state out.
_STEP = """
    column = Unsqueeze(delta_t, last)
    exponent = Mul(column, a)
    decay = Exp(exponent)
    kept = Mul(decay, state)
    drive = Mul(delta_t, u_t)
    drive_column = Unsqueeze(drive, last)
    b_row = Unsqueeze(b_t, middle)
    added = Mul(drive_column, b_row)
    next = Add(kept, added)
    c_row = Unsqueeze(c_t, middle)
    weighted = Mul(next, c_row)
    y_t = ReduceSum<keepdims = 0>(weighted, last)
"""
_STATE = f"float[B, {CHANNELS}, {STATE}]"
_SCAN = f"""h, y = Scan(h0, delta, u, b, c) <num_scan_inputs = 4, body = step (
    {_STATE} state, float[B, {CHANNELS}] delta_t, float[B, {CHANNELS}] u_t,
    float[B, {STATE}] b_t, float[B, {STATE}] c_t) => (next, y_t) {{ {_STEP} }}>"""
_LOOP = f"""shape = Shape(u)
    steps = Gather(shape, first)
    h, y = Loop(steps, "", h0) <body = step (int64 t, bool on, {_STATE} state) => (go, next, y_t) {{
        go = Identity(on)
        delta_t = Gather(delta, t) u_t = Gather(u, t) b_t = Gather(b, t) c_t = Gather(c, t)
        {_STEP} }}>"""


def state_space(name: str, nodes: str, batch: int) -> Workload:
    wide, narrow = f"float[T, B, {CHANNELS}]", f"float[T, B, {STATE}]"
    text = f"""({_STATE} h0, {wide} delta, {wide} u, {narrow} b, {narrow} c)
        => ({_STATE} h, {wide} y) {{ {nodes} }}"""
    delta = np.random.default_rng(0).uniform(0.001, 0.1, (STEPS, batch, CHANNELS))
    inputs = {
        "h0": Random((batch, CHANNELS, STATE)),
        "delta": delta.astype(np.float32),
        "u": Random((STEPS, batch, CHANNELS)),
        "b": Random((STEPS, batch, STATE)),
        "c": Random((STEPS, batch, STATE)),
    }
    constants = {
        "a": -np.tile(np.arange(1, STATE + 1, dtype=np.float32), (CHANNELS, 1)),
        "middle": np.array([1]),
        "last": np.array([2]),
    } | ({"first": np.array(0)} if "first" in nodes else {})
    return graph(f"{name}-batch{batch}", text, inputs, constants, target=3.0)


WORKLOADS = [
    state_space(name, nodes, batch)
    for name, nodes in (("scan", _SCAN), ("loop", _LOOP))
    for batch in (1, 8)
]
