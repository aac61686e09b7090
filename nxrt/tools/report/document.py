"""The blocks of a report, which `terminal` draws as text and `markup` as HTML.

Strings here are plain text, unless a block says otherwise.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["plain", "strong", "faint", "good", "bad"]


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Meter:
    """A number with a bar, which is full at a `fraction` of 1."""

    text: str
    fraction: float


@dataclass(frozen=True)
class Link:
    """Text that leads to the `Folded` block with this anchor. A terminal shows the text."""

    text: str
    anchor: str


Cell = str | Text | Meter | Link


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Facts:
    """The headline figures, as (value, label)."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    """A title that starts with ">" marks a column of numbers."""
    rows: Sequence[Sequence[Cell]]
    spare: Sequence[str] = ()
    """The columns that a narrow terminal leaves out."""


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Figure:
    """Markup that is escaped already. A terminal leaves it out."""

    markup: str


@dataclass(frozen=True)
class Folded:
    """Detail that a page opens on a click. A terminal leaves it out."""

    summary: str
    blocks: Sequence[Block]
    anchor: str = ""
    is_open: bool = False


@dataclass(frozen=True)
class Verbatim:
    """An indented line that a terminal does not break, so that a name in it can be pasted."""

    text: str


Block = Text | Heading | Facts | Table | Code | Figure | Folded | Link | Verbatim


def new_anchor() -> str:
    """It is random, since a notebook holds many reports in one document."""
    return f"nxrt-{uuid.uuid4().hex[:12]}"
