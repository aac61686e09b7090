"""Builds and runs the stateful and packed ops, whose inputs are many and mostly optional."""

import numpy as np
import onnxruntime as ort

import nxrt.backend
from tests.support import assert_all_on_nxrt, one_node, session_options

INPUTS = {
    "GatedDeltaNet": "query key value offsets decay beta state a_log dt_bias counts active",
    "CausalConvWithState": "x weight bias state",
    "VarlenCausalConvWithState": "x weight offsets bias state counts deltas mask",
    "PackedAttention": "x weights bias token_offset offsets attention_bias",
    "PackedMultiHeadAttention": "query key value bias token_offset offsets attention_bias",
    "PagedAttention": "query key value key_cache value_cache offsets pasts table cos sin slots "
    "sinks q_norm k_norm k_scale v_scale metadata",
}


def offsets_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def build(op_type, given, **options):
    """`given` holds inputs, by the names above, and attributes."""
    names = INPUTS[op_type].split()
    attributes = {name: value for name, value in given.items() if name not in names}
    options = {"outputs": 1 if op_type.startswith("Packed") else 3} | options | attributes
    inputs = [given.get(name) for name in names]
    return one_node(op_type, *inputs, domain="com.microsoft", **options)


def prepare(model):
    """Unlike a plain session, this takes and gives bfloat16."""
    prepared = nxrt.backend.prepare(model, sess_options=session_options())
    assert_all_on_nxrt(prepared.session)
    return prepared


def run(op_type, given, **options):
    model, feeds = build(op_type, given, **options)
    return list(prepare(model).run(feeds))


def run_in_place(session, feeds, shared):
    """Binds each output in `shared` to the array of an input, and gives the first output."""
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for output, name in shared.items():
        binding.bind_ortvalue_output(output, values[name])
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()
