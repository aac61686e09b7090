"""Declares user-defined ops to ORT, which would otherwise refuse a model that has one.

ORT learns types but no shapes. In its callback for shapes an unknown rank reads as a scalar, and
it would fold constants on the strength of a wrong answer.
"""

from __future__ import annotations

from collections import defaultdict

from nxrt import custom_ops
from nxrt.abi.api import ort, write_word
from nxrt.abi.generated import OrtCustomOpInputOutputCharacteristic as Characteristic
from nxrt.abi.getters import result_of
from nxrt.abi.structs import Struct
from nxrt.custom_ops import Schema
from nxrt.dtypes import DType

_ANY_TYPE = 0
_TYPES = [dtype for dtype in DType if dtype is not DType.float8e8m0]


class CustomDomains:
    """The `OrtCustomOpDomain`s of users' ops. Never freed: any options may point to them."""

    def __init__(self, provider_name: str, factory: Struct, no_op: int) -> None:
        self._provider_name, self._no_op = provider_name, no_op
        self._domains: dict[tuple[Schema, ...], int] = {}
        self._ops: dict[Schema, list[Struct]] = {}
        factory.implement("GetNumCustomOpDomains", self._count, must_finish=True)
        factory.implement("GetCustomOpDomains", self._list, must_finish=True)

    def __contains__(self, domain: int) -> bool:
        return domain in self._domains.values()

    def _count(self, this: int, result: int) -> None:
        write_word(result, len(_by_domain()))

    def _list(self, this: int, result: int, capacity: int) -> None:
        for index, schemas in enumerate(_by_domain()[:capacity]):
            if schemas not in self._domains:
                self._domains[schemas] = self._create_domain(schemas)
            write_word(result, self._domains[schemas], index)

    def _create_domain(self, schemas: tuple[Schema, ...]) -> int:
        domain = result_of(ort.CreateCustomOpDomain, schemas[0].domain.encode())
        for schema in schemas:
            if schema not in self._ops:
                self._ops.setdefault(schema, [self._create_op(schema, x) for x in _TYPES])
            for op in self._ops[schema]:
                ort.CustomOpDomain_Add(domain, op.address)
        return domain

    def _create_op(self, schema: Schema, first: DType) -> Struct:
        """An `OrtCustomOp` for one type of the first input, from which ORT infers the outputs'."""
        op, outputs = Struct("OrtCustomOp", GetInputMemoryType=self._no_op), schema.types_for(first)
        op.answer("GetName", schema.op_type)
        # So ORT's CPU provider finds no kernel for a node that nxrt has declined, and says so.
        op.answer("GetExecutionProviderType", self._provider_name)
        op.answer("GetInputTypeCount", schema.input_count)
        op.answer("GetOutputTypeCount", len(outputs))
        for member, getter in {
            "GetInputType": lambda _, index: _ANY_TYPE if index else first.value,
            "GetOutputType": lambda _, index: outputs[index].value,
            "GetInputCharacteristic": lambda _, index: _characteristic(index),
            "GetOutputCharacteristic": lambda _, index: _characteristic(index),
        }.items():
            op.implement(member, getter, must_finish=True)
        return op


def _characteristic(index: int) -> int:
    return Characteristic.INPUT_OUTPUT_OPTIONAL if index else Characteristic.INPUT_OUTPUT_REQUIRED


def _by_domain() -> list[tuple[Schema, ...]]:
    groups: dict[str, list[Schema]] = defaultdict(list)
    for schema in custom_ops.new_schemas():
        groups[schema.domain].append(schema)
    return [tuple(group) for group in groups.values()]
