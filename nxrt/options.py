"""Provider options. Each is one field of `Options`, which knows its valid values."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from nxrt.custom_ops import needs_nxrt
from nxrt.errors import NxrtError
from nxrt.graph import Node
from nxrt.target import LEVELS

DISABLE_FALLBACK_KEY = "session.disable_cpu_ep_fallback"
GUARD_PAGES = "NXRT_GUARD_PAGES"
DEVICE_OPTIONS = "device", "device_id"


class OptionError(NxrtError, ValueError):
    """An unknown provider option or value."""


def _parsed(default: object, parse: Callable[[str], object], valid: str) -> Any:
    """`parse` raises ValueError for a text that is not one of the `valid` values."""
    return field(default=default, metadata={"parse": parse, "valid": valid})


def _one_of(*values: str) -> Any:
    """The first is the default."""
    return _parsed(values[0], lambda text: values[values.index(text)], ", ".join(values))


def _op_types() -> Any:
    def parse(text: str) -> frozenset[str]:
        names = [name.strip() for name in text.split(",") if name.strip()]
        if not all(re.fullmatch(r"[\w.:-]+", name) for name in names):
            raise ValueError(text)
        return frozenset(names)

    return _parsed(None, parse, "op types with commas between them, as in Conv,com.microsoft.Gelu")


def _positive(text: str) -> int:
    if not 1 <= int(text) <= 4096:
        raise ValueError(text)
    return int(text)


def as_text(value: object) -> str:
    """ORT carries each option as a string."""
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(sorted(map(str, value)))
    return str(value)


def starts_in_background(start: object) -> bool:
    """`start` is no provider option: it decides how many sessions are made."""
    if start not in ("blocking", "background"):
        raise OptionError(f"unknown value {start!r} for start; valid values: blocking, background")
    return start == "background"


def names_of(node: Node) -> set[str]:
    """The names by which `include_ops` and `exclude_ops` can pick a node."""
    return {node.op_type, f"{node.domain or 'ai.onnx'}.{node.op_type}"}


@dataclass(frozen=True)
class Options:
    claim: Literal["auto", "all"] = _one_of("auto", "all")
    """Whether to leave to ORT the nodes that it would run faster, or take all that lower."""
    include_ops: frozenset[str] | None = _op_types()
    """If given, only these ops are claimed, and `claim` is "all" unless it is given too."""
    exclude_ops: frozenset[str] | None = _op_types()
    cpu: str | None = _parsed(None, str, "a CPU level, such as x86-64-v3")
    """The level to build for. Only a compiled model may be for one that cannot run here."""
    cores: int | None = _parsed(None, _positive, "a number from 1 to 4096")
    """How many cores to divide the work for, if not this machine's."""
    stored_code: Literal["trusted", "use", "ignore"] = _one_of("trusted", "use", "ignore")
    """When to run a compiled model's native code: if a trusted key signed it, always, or never."""
    precision: Literal["f32", "bf16", "i16"] = _one_of("f32", "bf16", "i16")
    """Whether float32 products with weights may run in bfloat16 or int16, where that is faster."""
    padding: Literal["keep", "skip"] = _one_of("keep", "skip")
    """Whether an output that shows the rows of masked tokens keeps them, or holds zeros there."""
    replacements: Literal["use", "ignore"] = _one_of("use", "ignore")
    """Whether a user's kernel for a built-in op takes that op's place."""

    def refusal(self, node: Node) -> str | None:
        """Why these options keep nxrt from a node, or from one inside its bodies, if they do."""
        if needs_nxrt(node):
            return None
        if self.include_ops is not None and self.include_ops.isdisjoint(names_of(node)):
            return f"{node.op_type} is not in the option include_ops: add it there"
        if self.exclude_ops and not self.exclude_ops.isdisjoint(names_of(node)):
            return f"{node.op_type} is in the option exclude_ops: remove it there"
        nodes = (each for body in node.bodies.values() for each in body.nodes)
        inner = (self.refusal(each) for each in nodes if not each.assigned_to)
        return next((f"in its body, {reason}" for reason in inner if reason), None)

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Options:
        valid = {option.name: option.metadata for option in fields(cls)}
        parsed: dict[str, Any] = {"claim": "all"} if "include_ops" in given else {}
        for name, value in given.items():
            if name not in valid:
                raise OptionError(
                    f"unknown provider option {name!r}; valid options: {', '.join(valid)}"
                )
            try:
                parsed[name] = valid[name]["parse"](value)
            except ValueError:
                raise OptionError(
                    f"unknown value {value!r} for the provider option {name!r}; "
                    f"valid values: {valid[name]['valid']}"
                ) from None
        return cls(**parsed)

    @classmethod
    def from_session_config(cls, config: Mapping[str, str], provider_name: str) -> Options:
        options = cls.parse(given_options(config, provider_name))
        if options.cpu is not None and options.cpu not in LEVELS:
            raise NxrtError(f"unknown CPU level {options.cpu!r}; valid levels: {', '.join(LEVELS)}")
        return replace(options, claim="all") if config.get(DISABLE_FALLBACK_KEY) == "1" else options


def check_session_options(given: Mapping[str, str]) -> None:
    """For the keywords of `nxrt.session`: provider options, and the two that pick a device."""
    if "device_id" in given and given.get("device") != "cuda":
        raise OptionError('device_id picks a GPU, so it needs device="cuda"')
    Options.parse({name: given[name] for name in given if name not in DEVICE_OPTIONS})


def given_options(config: Mapping[str, str], provider_name: str) -> dict[str, str]:
    """ORT keeps a provider's options among the session's config entries."""
    prefix = f"ep.{provider_name.lower()}."
    return {key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)}


def guarded_side() -> str:
    """Which end of each buffer touches a guard page. Empty unless that debug mode is on."""
    side = os.environ.get(GUARD_PAGES, "")
    if side not in ("", "after", "before"):
        raise NxrtError(f"unknown value {side!r} for {GUARD_PAGES}; valid values: after, before")
    return side
