"""The registry of ops: finds the function that lowers a node to primitives.

An op is one function with the op's name. Inputs are positional, None when omitted; attributes
are keyword-only, with the specification's defaults. A keyword `node` receives the node itself.
An op that wraps another, as FusedConv wraps Conv, passes that one's attributes on in `**`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, TypeVar

from nxrt.errors import Decline
from nxrt.graph import Node
from nxrt.ops.declined import REASONS
from nxrt.primitives import Tensor
from nxrt.primitives.sub_byte import SubByteValue

Function = TypeVar("Function", bound=Callable[..., Any])

# A later version of an op may mean something else, so it is declined until someone has read it.
NEWEST_VERSION = {"": 28, "ai.onnx.ml": 5, "com.microsoft": 1}


def _is_optional(parameter: Parameter) -> bool:
    """True for a default of None, or for a `| None` input that precedes a required one."""
    return parameter.default is None or str(parameter.annotation).endswith("| None")


@dataclass(frozen=True)
class Op:
    since: int
    function: Callable[..., Any]
    wraps: Callable[..., Any] | None = None
    sub_byte: bool = False
    """Whether it takes values of fewer than 8 bits."""

    @functools.cached_property
    def signature(self) -> Signature:
        """The function's, with the attributes of `wraps` in place of its `**`."""
        parameters = list(inspect.signature(self.function).parameters.values())
        if self.wraps:
            inner = inspect.signature(self.wraps).parameters.values()
            parameters[-1:] = (each for each in inner if each.kind == Parameter.KEYWORD_ONLY)
        return Signature(parameters)

    def lower(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        parameters = self.signature.parameters
        attributes = dict(node.attributes)
        for name in attributes:
            if name not in parameters or parameters[name].kind != Parameter.KEYWORD_ONLY:
                raise Decline(f"its attribute {name!r} is not supported")
        if "node" in parameters:
            attributes["node"] = node
        for x in inputs:
            if isinstance(x, SubByteValue) and not self.sub_byte:
                raise Decline(f"it takes no {x.kind.name}: dequantize first")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        try:
            bound = self.signature.bind(*given, **attributes)
        except TypeError as error:
            raise Decline(f"its inputs or attributes are not supported: {error}") from None
        for name, value in bound.arguments.items():
            if value is None and not _is_optional(parameters[name]):
                raise Decline(f"its input {name!r} is missing")
        outputs = self.function(*given, **attributes)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)


OPS: dict[tuple[str, str], list[Op]] = {}


def op(
    name: str = "",
    *,
    since: int = 1,
    domain: str = "",
    sub_byte: bool = False,
    wraps: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function for the versions of an op from `since` until the next registered."""

    def register(function: Function) -> Function:
        versions = OPS.setdefault((domain, name or function.__name__), [])
        versions.append(Op(since, function, wraps, sub_byte))
        versions.sort(key=lambda entry: -entry.since)
        return function

    return register


def find(node: Node) -> Op:
    versions = OPS.get((node.domain, node.op_type))
    full_name = f"{node.domain}.{node.op_type}".lstrip(".")
    if not versions:
        raise Decline(REASONS.get(full_name, f"nxrt has no lowering for {full_name}"))
    if node.version <= NEWEST_VERSION.get(node.domain, node.version):
        for entry in versions:
            if entry.since <= node.version:
                return entry
    raise Decline(f"version {node.version} of {full_name} is not supported: change the opset")
