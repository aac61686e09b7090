"""What `nxrt.enable` or `nxrt exec` has asked for in this process."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

VARIABLE = "NXRT_EXEC"
"""The environment variable in which `nxrt exec` hands its settings down, as JSON."""


@dataclass(frozen=True, eq=False)
class Settings:
    options: dict[str, str] = field(default_factory=dict)
    """Provider options."""
    report: str | None = None
    """The file that gains a line for each session."""
    capture: str | None = None
    """The folder that gains each model and its first inputs."""
    start: str = "blocking"
    """Or "background", as for `nxrt.session`."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        return cls(**json.loads(text))


stack: list[Settings] = []
"""An entry for each call of `enable` that has not been undone."""


def current() -> Settings | None:
    """None while nxrt is off."""
    return next(iter(stack[-1:]), None)
