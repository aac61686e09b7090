"""Provider options. Each is one field of `Options`, which names its valid values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from nxrt.errors import NxrtError

DISABLE_FALLBACK_KEY = "session.disable_cpu_ep_fallback"


class OptionError(NxrtError, ValueError):
    """An unknown provider option or value."""


def _one_of(default: str, *others: str) -> Any:
    return field(default=default, metadata={"values": (default, *others)})


@dataclass(frozen=True)
class Options:
    claim: Literal["auto", "all"] = _one_of("auto", "all")
    """Whether to leave to ORT the nodes that it would run faster, or take all that lower."""

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Options:
        valid = {option.name: option.metadata["values"] for option in fields(cls)}
        parsed: dict[str, Any] = {}
        for name, value in given.items():
            if name not in valid:
                raise OptionError(
                    f"unknown provider option {name!r}; valid options: {', '.join(valid)}"
                )
            if value not in valid[name]:
                raise OptionError(
                    f"unknown value {value!r} for the provider option {name!r}; "
                    f"valid values: {', '.join(valid[name])}"
                )
            parsed[name] = value
        return cls(**parsed)

    @classmethod
    def from_session_config(cls, config: Mapping[str, str], provider_name: str) -> Options:
        """Reads the options from where ORT puts them, among the session's config entries."""
        prefix = f"ep.{provider_name.lower()}."
        given = {key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)}
        options = cls.parse(given)
        if config.get(DISABLE_FALLBACK_KEY) == "1":
            return cls.parse({**given, "claim": "all"})
        return options
