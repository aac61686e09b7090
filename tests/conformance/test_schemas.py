"""Each op's function against ONNX's schemas, in every version from opset 7 on."""

import inspect

import onnx.defs
import pytest

from nxrt.graph import Node
from nxrt.ops import registry
from nxrt.ops.declined import REASONS
from tests.conformance.cases import NEWEST_OPSET


def _schemas(domain="", opsets=range(7, NEWEST_OPSET + 1)):
    names = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == domain}
    found = (
        onnx.defs.get_schema(name, opset, domain)
        for name in sorted(names)
        for opset in opsets
        if onnx.defs.has(name, opset, domain)
    )
    return {f"{schema.name}-{schema.since_version}": schema for schema in found}


# ORT turns a Constant into an initializer before any provider sees it.
SCHEMAS = {
    key: schema for key, schema in _schemas().items() if schema.name not in ("Constant", *REASONS)
} | {
    key: schema
    for key, schema in _schemas("ai.onnx.ml", [1]).items()
    if (schema.domain, schema.name) in registry.OPS
}


@pytest.mark.parametrize("key", SCHEMAS)
def test_the_function_takes_every_input_and_attribute(key):
    schema = SCHEMAS[key]
    node = Node("", schema.name, schema.domain, schema.since_version, (), ())
    signature = registry.find(node).signature
    given = dict.fromkeys([*schema.attributes, *{"node"} & set(signature.parameters)])
    signature.bind_partial(*schema.inputs, **given)
    for name, attribute in schema.attributes.items():
        default = signature.parameters[name].default
        if attribute.default_value.type and default not in (None, (), inspect.Parameter.empty):
            wanted = onnx.helper.get_attribute_value(attribute.default_value)
            if isinstance(wanted, bytes):
                # GridSample calls the same mode "bilinear" before opset 20.
                assert default == wanted.decode().replace("bilinear", "linear"), name
            else:
                assert default == pytest.approx(wanted), name
