"""What nxrt does with each op, read from the registry and from ONNX's schemas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nxrt import custom_ops
from nxrt.dtypes import DType
from nxrt.ops import registry
from nxrt.ops.declined import REASONS

_SCHEMA_DOMAINS = ("", "ai.onnx.ml")
_OLDEST_OPSET = {"": 7}
_SCHEMA_NAMES = {DType.float32: "float", DType.float64: "double"}
_GROUPS = {
    "floats": ("float16", "bfloat16", "float32", "float64"),
    "integers": ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    "float8": ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"),
}


@dataclass(frozen=True)
class Row:
    domain: str
    op_type: str
    versions: tuple[int, ...]
    """The versions that lower. Empty if the op is declined."""
    dtypes: tuple[str, ...]
    """Empty for an op that ONNX has no schema for."""
    declined: str = ""
    """The reason, if no version lowers."""

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.op_type}".lstrip(".")


def _dtypes(schemas: Sequence[Any]) -> tuple[str, ...]:
    allowed = {name for schema in schemas for name in (schema.inputs or schema.outputs)[0].types}
    return tuple(str(t) for t in DType if f"tensor({_SCHEMA_NAMES.get(t, t)})" in allowed)


def _row(domain: str, op_type: str, schemas: Sequence[Any]) -> Row:
    entries = registry.OPS.get((domain, op_type))
    if not entries:
        name = f"{domain}.{op_type}".lstrip(".")
        return Row(domain, op_type, (), (), REASONS.get(name, "nxrt has no lowering for it"))
    if not schemas:
        return Row(domain, op_type, tuple(sorted(entry.since for entry in entries)), ())
    older = [s.since_version for s in schemas if s.since_version <= _OLDEST_OPSET.get(domain, 1)]
    first = max([min(entry.since for entry in entries), *older])
    lowered = [schema for schema in schemas if schema.since_version >= first]
    return Row(domain, op_type, tuple(sorted(s.since_version for s in lowered)), _dtypes(lowered))


def table() -> list[Row]:
    """Every op of the installed ONNX, of nxrt and of the user, by domain and name."""
    import onnx.defs

    schemas: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        is_known = schema.since_version <= registry.NEWEST_VERSION.get(schema.domain, 0)
        if schema.domain in _SCHEMA_DOMAINS and is_known:
            schemas[schema.domain, schema.name].append(schema)
    rows = {key: _row(*key, schemas[key]) for key in {*schemas, *registry.OPS}}
    for key in custom_ops.defined():
        if key not in rows or rows[key].declined:
            rows[key] = Row(*key, (1,), ())
    return [rows[key] for key in sorted(rows)]


def describe_types(dtypes: Sequence[str]) -> str:
    """Names whole families by one word."""
    if len(dtypes) == len(DType):
        return "all"
    families = [word for word, members in _GROUPS.items() if set(members) <= set(dtypes)]
    covered = {member for word in families for member in _GROUPS[word]}
    return ", ".join([*families, *(name for name in dtypes if name not in covered)])
