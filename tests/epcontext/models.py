"""Small models to compile, and ways to look into and alter the result."""

import io
import json

import numpy as np
import onnx
import onnxruntime as ort

import nxrt
from nxrt.epcontext import archive
from tests import support
from tests.abi import process
from tests.support import parse, random

KEY = f"ep_compatibility_info.{nxrt.get_ep_name()}"
WEIGHTS = random(96, 70)

DENSE = parse(
    """g (float[N, 96] x) => (float[N, 70] y) {
        product = MatMul(x, weights)
        y = Add(product, bias)
    }""",
    weights=WEIGHTS,
    bias=random(70),
)
# NonZero stays with ORT, between two partitions that share their weights.
MIXED = parse(
    """g (float[N, 96] x, float[N] score) => (float[K, 70] y, float[N, 70] whole) {
        keep = Greater(score, zero)
        whole = MatMul(x, weights)
        positions = NonZero(keep)
        rows = Squeeze(positions, axes)
        kept = Gather(x, rows)
        y = MatMul(kept, weights)
    }""",
    weights=WEIGHTS,
    zero=np.float32(0),
    axes=np.array([0]),
)


def feeds_for(model, rows):
    feeds = {"x": random(rows, 96), "score": random(rows)}
    return {each.name: feeds[each.name] for each in model.graph.input}


def load(compiled, config=(), **provider_options):
    """A session in which nxrt is proven to have taken every EPContext node."""
    options = support.session_options(optimize=True)
    for entry in dict(config).items():
        options.add_session_config_entry(*entry)
    session = nxrt.session(compiled, options, **provider_options)
    assigned = support.assignment(session)
    assert ["EPContext"] in assigned.pop(nxrt.get_ep_name())
    assert "EPContext" not in str(assigned)
    return session


def assert_computes(session, model, rows=(5, 1, 0, 33)):
    for feeds in (feeds_for(model, count) for count in rows):
        support.assert_close(session.run(None, feeds), support.on_ort(model, feeds))


def options_for_nxrt(config=(), **provider_options):
    nxrt.register()
    options = support.session_options()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    options.add_provider_for_devices(devices, provider_options)
    for entry in dict(config).items():
        options.add_session_config_entry(*entry)
    return options


def run_elsewhere(path, feeds, folder, **environment):
    """Runs in a new process with an empty cache. Gives the outputs, and the modules imported."""
    np.savez(folder / "feeds.npz", **feeds)
    script = f"""
        import sys, numpy as np, nxrt
        session = nxrt.session({str(path)!r})
        outputs = session.run(None, dict(np.load({str(folder / "feeds.npz")!r})))
        np.savez({str(folder / "outputs.npz")!r}, *outputs)
        print(*sys.modules)
    """
    modules = process.run(script, **{"NXRT_CACHE_DIR": folder / "empty"} | environment)
    with np.load(folder / "outputs.npz") as outputs:
        return list(outputs.values()), set(modules.split())


def attribute(node, name):
    return next(each for each in node.attribute if each.name == name)


def contexts(model):
    return [node for node in model.graph.node if node.op_type == "EPContext"]


def payload(model):
    return attribute(contexts(model)[0], "ep_cache_context").s


def with_payload(model, content, identity=None):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    attribute(contexts(changed)[0], "ep_cache_context").s = bytes(content)
    if identity:
        for node in contexts(changed):
            attribute(node, "notes").s = identity.encode()
    return changed


def split(content):
    """An archive's body and index, found as the documentation says."""
    size = int.from_bytes(content[16:24], "little")
    return content[64 : 64 + size], json.loads(content[64 + size :])


def resealed(model, change):
    """An embedded model after `change(index, body)`, with checksums that match again."""
    body, index = split(payload(model))
    body = bytearray(body)
    change(index, body)
    writer = archive.Writer(file := io.BytesIO())
    writer.add(bytes(body))
    identity = writer.finish(index)
    return with_payload(model, file.getvalue(), identity)


def embedded(model, folder, **options):
    [path] = nxrt.compile(model, folder / "embedded.onnx", embed=True, **options)
    return onnx.load(path)


def destroy_code(index, body):
    """Whatever still works afterwards has used nothing but the source."""
    spans = [index["code"], *(partition["code"] for partition in index["partitions"].values())]
    offset, size = index["code"]
    spans += json.loads(body[offset : offset + size])["kernels"].values()
    for offset, size in spans:
        body[offset : offset + size] = b"\xcc" * size
